"""Fitting models, storing them and scoring with them, with the user's own code."""

import importlib
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from stoperator import DataFrame, errors, execute_sql

OWN_PACKAGE = {
    "__init__.py": "RATE = 1\n",
    "features.py": """
        import functools
        from dataclasses import dataclass
        from typing import TypeVar

        T = TypeVar("T")

        @functools.cache
        def steps(n: T):
            return 0 if n == 0 else 1 + steps(n - 1)

        @dataclass
        class Scaler:
            factor: float

            @functools.cached_property
            def twice(self):
                return 2 * self.factor

            def predict(self, x):
                from . import late
                return late.shift(x * self.twice)
    """,
    "late.py": "import shop\ndef shift(x):\n    return x + shop.RATE\n",
}
NOTEBOOK = """
import functools, pickle, sys
import stoperator

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

class Mean:
    def fit(self, values):
        self.mean = values.mean()
        return self

    def predict(self):
        return self.mean + fibonacci(30)

def fit(group):
    model = Mean().fit(group.n)
    return {"model": model, "by_hand": pickle.dumps(model)}

stoperator.create_context(sys.argv[1])
fitted = stoperator.DataFrame.from_query("SELECT 1 AS k, generate_series(1, 3) AS n").groupby("k").apply(fit, into="means")
[by_hand] = fitted.to_pandas().by_hand
assert type(pickle.loads(by_hand)) is Mean
predict = Mean.predict
assert type(pickle.loads(fitted.to_pandas().model[0])) is Mean and Mean.predict is predict
score = lambda row: isinstance(pickle.loads(row.by_hand[0]), Mean)
assert fitted.map_batches(score, amps=1).to_pandas().column1.tolist() == [True]
"""


def stored(frame):
    return sorted(execute_sql(frame.show_query()).fetchall())


def loaded_elsewhere(content, expression, tmp_path):
    """In a process that has only the libraries."""
    code = f"import pickle, sys; model = pickle.load(sys.stdin.buffer); print({expression}, 'stoperator' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-I", "-c", code], input=content, capture_output=True, cwd=tmp_path
    )
    return done.stdout.decode().strip() or done.stderr.decode()


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (folder := tmp_path / "own" / "shop").mkdir(parents=True)
    for name, text in OWN_PACKAGE.items():
        (folder / name).write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module("shop.features")
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_a_model_for_each_group_is_stored_and_loaded(context, sales):
    # One estimator serves every group, so each must be pickled before the next is fitted.
    def fit(group, model):
        return model.fit(group[["day"]].to_numpy(), group.amount * group.name)

    groups = sales().groupby("store")
    for returns in ("store int, model bytea", None):
        models = groups.apply(fit, returns, setup=LinearRegression, amps=1)
        assert models.dtypes.tolist() == ["integer", "bytea"]
        slopes = [pickle.loads(model).coef_[0] for _, model in stored(models)]
        assert slopes == pytest.approx([1.5 * store for store in range(5)])


def test_what_a_bytea_column_takes(context):
    pickled = [
        {"a": [1]},
        [1, 2],
        (1, "x"),
        {3},
        7,
        0.5,
        "text",
        True,
        np.arange(3),
        pd.DataFrame({"a": [1]}),
    ]
    as_they_are = [
        (b"raw", b"raw"),
        (bytearray(b"x"), b"x"),
        ("\\x00ff", b"\0\xff"),
        (None, None),
        (np.nan, None),
    ]
    values = pickled + [value for value, _ in as_they_are]
    groups = DataFrame.from_query(f"SELECT generate_series(0, {len(values) - 1}) AS k").groupby("k")
    for function in (
        lambda group: {"v": values[group.name]},
        lambda group: pd.DataFrame({"k": [group.name], "v": pd.Series([values[group.name]], dtype=object)}),
    ):
        found = [value for _, value in stored(groups.apply(function, "k int, v bytea", amps=1))]
        assert [repr(pickle.loads(value)) for value in found[: len(pickled)]] == list(map(repr, pickled))
        assert found[len(pickled) :] == [value for _, value in as_they_are]
    one = DataFrame.from_query("SELECT 1 AS k").groupby("k")
    assert stored(one.apply(lambda group: {"v": [b"a", b"b"]}, "k int, v bytea")) == [(1, b"a"), (1, b"b")]
    with pytest.raises(errors.BadValue, match="returned a generator that cannot be pickled"):
        one.apply(lambda group: {"v": (n for n in "a")}, "k int, v bytea")
    with pytest.raises(errors.BadValue, match="is a method, for which PostgreSQL has no type"):
        one.apply(lambda group: {"mean": group.k.mean})


def test_setup_runs_once_in_each_process_and_its_failure_ends_the_run(context, sales):
    def count(group, calls):
        calls.append(group.name)
        return len(calls)

    groups = sales().groupby("store")
    assert sorted(n for _, n in stored(groups.apply(count, setup=list, amps=1))) == [1, 2, 3, 4, 5]
    with pytest.raises(errors.FunctionUnavailable, match=r"(?s)setup raised ZeroDivisionError.*1 / 0"):
        groups.apply(count, setup=lambda: 1 / 0, on_error="skip", amps=1)
    with pytest.raises(errors.WrongType, match="setup must be callable"):
        groups.apply(count, setup=[])


def test_own_modules_can_be_imported_and_their_classes_pickled(context, sales, shop, tmp_path):
    sys.modules["shop"].RATE = 100

    def fit(group):
        import shop.late
        from shop.features import Scaler, steps

        model = Scaler(steps(int(group.name)))
        again = pickle.loads(pickle.dumps(model))
        return {"model": model, "score": again.predict(1) + shop.late.shift(0)}

    assert "shop.late" not in sys.modules
    found = stored(sales().groupby("store").apply(fit, amps=1))
    assert [score for _, _, score in found] == [200 + 2 * store for store in range(5)]
    assert loaded_elsewhere(found[3][1], "model.twice", tmp_path) == "6 False"


def test_a_notebooks_classes_and_cached_functions_go_along(context, database_url, tmp_path):
    subprocess.run([sys.executable, "-c", NOTEBOOK, database_url], check=True)
    [(model,)] = execute_sql("SELECT model FROM means").fetchall()
    assert loaded_elsewhere(model, "model.predict()", tmp_path) == "832042.0 False"


def test_a_folder_is_shipped_whole(either_placement, tmp_path):
    folder = tmp_path / "tiny model"
    (folder / "layers").mkdir(parents=True)
    (folder / "layers" / "weights.txt").write_bytes(b"1\r\n2")
    (folder / ".token").write_text("secret")
    (folder / "again").symlink_to(folder)
    (tmp_path / "blob").write_text("linked")
    (folder / "config").symlink_to(tmp_path / "blob")

    def load():
        from pathlib import Path

        return {str(path): path.read_bytes() for path in Path("tiny model").rglob("*") if path.is_file()}

    data = DataFrame.from_query("SELECT 1")
    found = data.map_batches(lambda batch, files: list(files.items()), setup=load, files=folder, amps=1)
    assert stored(found) == [("tiny model/config", b"linked"), ("tiny model/layers/weights.txt", b"1\r\n2")]
    (tmp_path / "empty").mkdir()
    with pytest.raises(errors.WrongValue, match="no files to ship"):
        data.map_batches(len, files=tmp_path / "empty")


def test_a_library_that_a_function_only_unpickles_is_ready_for_its_next_call(context):
    def has_to_import(batch, stored=b"cgraphlib\nTopologicalSorter\n."):
        ran = []
        sys.addaudithook(lambda event, details: event == "exec" and ran.append(details[0].co_filename))
        return sys.modules[pickle.loads(stored).__module__].__file__ in ran

    data = DataFrame.from_query("SELECT 1")
    results = [data.map_batches(has_to_import, "ran boolean", amps=1).to_pandas().ran[0] for _ in range(2)]
    assert results == [True, False]
