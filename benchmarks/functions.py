"""DataFrame functions and per-group scripts, against pandas over ADBC, joblib and PL/Python."""

import pickle
import site
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression

from benchmarks import adbc
from benchmarks.bench import Bench, Runners
from stoperator import DataFrame, create_context
from stoperator.engine.host import cores

GROUPS = """
    SELECT n % {groups} AS store, sin(n) AS x, n % {groups} * sin(n) + cos(n) AS y
    FROM generate_series(1, {rows}) AS n"""
FITTED = "store int, slope float8"
PLPYTHON = f"""
    CREATE FUNCTION fit(x float8[], y float8[]) RETURNS float8 LANGUAGE plpython3u AS $$
        import sys
        sys.path[:0] = [folder for folder in {site.getsitepackages()!r} if folder not in sys.path]
        import pandas as pd
        from sklearn.linear_model import LinearRegression
        group = pd.DataFrame({{"x": x, "y": y}})
        return float(round(LinearRegression().fit(group[["x"]], group.y).coef_[0], 6))
    $$"""
# A fresh interpreter for each of 1,000 partitions would take a quarter of an hour.
COLD_GROUPS = 10
COLD = f"(the script, cold, {COLD_GROUPS} groups)"
PLACEMENTS = {"server": "groupby.apply", "client": "groupby.apply, client placement"}


def fit(group: pd.DataFrame) -> dict[str, Any]:
    slope = LinearRegression().fit(group[["x"]], group.y).coef_[0]
    return {"store": group.store.iloc[0], "slope": round(slope, 6)}


def fit_copies(group: pd.DataFrame, count: int) -> None:
    for _ in range(count):
        fit(group)


def fit_forest(group: pd.DataFrame) -> dict[str, Any]:
    forest = RandomForestRegressor(10, random_state=0).fit(group[["x"]].to_numpy(), group.y)
    return {"forest": pickle.dumps(forest)}


def predict(rows: pd.DataFrame, model: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(y=pickle.loads(model.forest.iloc[0]).predict(rows[["x"]].to_numpy()))


def import_and_predict(rows: pd.DataFrame, model: pd.DataFrame) -> pd.DataFrame:
    import sklearn.ensemble  # noqa: F401

    return predict(rows, model)


def total(group: pd.DataFrame) -> dict[str, Any]:
    return {"store": group.store.iloc[0], "total": group.n.sum()}


def _in_both(bench: Bench, stack: ExitStack, table: str, function: Any, returns: str) -> Runners:
    def apply(data: DataFrame) -> None:
        data.groupby("store").apply(function, returns, into="result")

    contexts = {name: stack.enter_context(create_context(bench.url, placement=name)) for name in PLACEMENTS}
    return {PLACEMENTS[name]: partial(apply, context.DataFrame(table)) for name, context in contexts.items()}


def _each_start(bench: Bench, script: str, table: str, returns: str) -> Runners:
    def run(start: str, source: str = table, target: str = "result") -> None:
        call = "SELECT sto.script_into(%s, %s, %s, returns => %s, partition_by => 'store', start => %s)"
        bench.db.execute(call, [target, source, f"python3 {script}", returns, start])

    return {
        "the script": partial(run, "auto"),
        "the script, reused": partial(run, "reuse"),
        COLD: partial(
            run, "cold", f"SELECT * FROM {table} WHERE store < {COLD_GROUPS}", f"cold_{script[:-3]}"
        ),
    }


def _against_cold(
    bench: Bench, times: dict[str, float], count: int, warm: float, reused: float | None
) -> None:
    times["cold starts"] = times[COLD] * count / min(COLD_GROUPS, count)
    bench.target(times, "the script", "cold starts", warm)
    bench.target(times, "the script, reused", "cold starts", reused)


def fits(bench: Bench) -> None:
    count, db = bench.scaled(1000), bench.db
    table = bench.table("groups", GROUPS.format(groups=count, rows=count * 200))
    sample = adbc.read(bench.url, f"{table} WHERE store = 0")
    parallel = Parallel(n_jobs=cores())

    def with_joblib() -> None:
        groups = adbc.read(bench.url, table).groupby("store")
        adbc.write(bench.url, pd.DataFrame(parallel(delayed(fit)(group) for _, group in groups)))

    with ExitStack() as stack:
        runners: Runners = {
            **_in_both(bench, stack, table, fit, FITTED),
            "joblib": with_joblib,
            "(the bare fits)": lambda: parallel(
                delayed(fit_copies)(sample, count // cores()) for _ in range(cores())
            ),
            **_each_start(bench, "fit.py", table, FITTED),
        }
        if bench.has_plpython:
            db.execute(PLPYTHON)
            query = f"SELECT store, fit(array_agg(x), array_agg(y)) AS slope FROM {table} GROUP BY store"
            runners["PL/Python"] = partial(db.execute, f"CREATE TABLE result AS {query}")
        times = bench.race(f"{count:,} groups of 200 rows, a scikit-learn fit each", runners, bench.digest)
    for ours in PLACEMENTS.values():
        bench.target(times, ours, "joblib", 1.2)
    _against_cold(bench, times, count, warm=50, reused=200)


def regressions(bench: Bench) -> None:
    """A script that warm starts were not tuned to."""
    count = bench.scaled(1000)
    table = bench.table("groups", GROUPS.format(groups=count, rows=count * 200))
    runners = _each_start(
        bench, "regression.py", table, "store int, term text, estimate float8, error float8"
    )
    times = bench.race(f"{count:,} groups of 200 rows, a statsmodels regression each", runners, bench.digest)
    _against_cold(bench, times, count, warm=35, reused=None)


def scoring(bench: Bench) -> None:
    count = bench.scaled(840)
    table = bench.table("to_score", GROUPS.format(groups=count, rows=count * 100))
    with create_context(bench.url):
        training = DataFrame.from_query(GROUPS.format(groups=count, rows=count * 110))
        training.groupby("store").apply(fit_forest, "store int, forest bytea", into="forests")
    [(size,)] = bench.db.execute("SELECT avg(length(forest)) FROM forests")
    parallel = Parallel(n_jobs=cores())

    def with_cogroup(data: DataFrame, function: Any = import_and_predict) -> None:
        data.groupby("store").apply(function, "*", cogroup={"model": "forests"}, into="result")

    def with_pandas(in_parallel: bool) -> None:
        models = adbc.read(bench.url, "forests").groupby("store")
        pairs = (
            (rows, models.get_group(store)) for store, rows in adbc.read(bench.url, table).groupby("store")
        )
        scored = (
            parallel(delayed(predict)(*pair) for pair in pairs) if in_parallel else starmap(predict, pairs)
        )
        adbc.write(bench.url, pd.concat(scored))

    with ExitStack() as stack:
        runners: dict[str, Callable[..., Any]] = {
            name: partial(
                with_cogroup, stack.enter_context(create_context(bench.url, placement=where)).DataFrame(table)
            )
            for where, name in PLACEMENTS.items()
        }
        runners["groupby.apply, without the import"] = partial(runners[PLACEMENTS["server"]], predict)
        runners |= {"joblib": partial(with_pandas, True), "pandas on one core": partial(with_pandas, False)}
        title = f"{count * 100:,} rows scored by {count:,} random forests of {size / 1000:.0f} kB"
        times = bench.race(title, runners, bench.digest)
    for ours in PLACEMENTS.values():
        bench.target(times, ours, "joblib", 1)


def small_groups(bench: Bench) -> None:
    count = bench.scaled(100_000)
    table = bench.table("small", f"SELECT n % {count} AS store, n FROM generate_series(1, {count * 10}) AS n")

    def with_pandas() -> None:
        totals = adbc.read(bench.url, table).groupby("store")[["store", "n"]].apply(total)
        adbc.write(bench.url, pd.DataFrame(totals.tolist()))

    with ExitStack() as stack:
        runners: Runners = {
            **_in_both(bench, stack, table, total, "store int, total bigint"),
            "pandas over ADBC": with_pandas,
        }
        times = bench.race(f"{count:,} groups of 10 rows, a trivial function", runners, bench.digest)
    for ours in PLACEMENTS.values():
        bench.target(times, ours, "pandas over ADBC", 1.6)


def model(bench: Bench) -> None:
    """What a captured object adds to a call. Each round has a new one, which no cache holds."""

    def seconds(data: DataFrame, weights: Any) -> float:
        started = time.perf_counter()
        data.map_batches(lambda batch: batch.assign(n=weights[batch.n]), "n float8")
        return time.perf_counter() - started

    size = bench.scaled(100_000_000)
    print(f"\nA function that captures {size / 1e6:.0f} MB")
    for placement in PLACEMENTS:
        with create_context(bench.url, placement=placement):
            data = DataFrame.from_query("SELECT generate_series(0, 9) AS n")
            without = min(seconds(data, np.zeros(10)) for _ in range(3))
            models = (np.random.default_rng().random(size // 8) for _ in range(bench.rounds))
            first, again = (
                np.min([[seconds(data, weights) for _ in range(2)] for weights in models], axis=0) - without
            )
        bench.misses += first > 2 or again > 0.5
        print(
            f"  {placement}: adds {first:.2f} s to the first call (target 2), and {again:.2f} s to the next (0.5)"
        )
