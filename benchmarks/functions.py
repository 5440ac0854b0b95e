"""DataFrame functions and per-group scripts, against pandas over ADBC, joblib and PL/Python."""

import site
from functools import partial
from typing import Any

import pandas as pd
from joblib import Parallel, delayed
from sklearn.linear_model import LinearRegression

from benchmarks import adbc
from benchmarks.bench import Bench, Runners
from stoperator import DataFrame, create_context
from stoperator.engine.machine import cores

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


def score(batch: pd.DataFrame) -> pd.DataFrame:
    return batch.assign(score=batch.score * 2 + 1, label=batch.label.str.upper())


def fit(group: pd.DataFrame) -> dict[str, Any]:
    slope = LinearRegression().fit(group[["x"]], group.y).coef_[0]
    return {"store": group.store.iloc[0], "slope": round(slope, 6)}


def fit_copies(group: pd.DataFrame, count: int) -> None:
    for _ in range(count):
        fit(group)


def total(group: pd.DataFrame) -> dict[str, Any]:
    return {"store": group.store.iloc[0], "total": group.n.sum()}


def batches(bench: Bench) -> None:
    with create_context(bench.url):
        sales = DataFrame(bench.sales)
        runners: Runners = {
            "map_batches": partial(sales.map_batches, score, returns="*"),
            "pandas over ADBC": lambda: adbc.write(bench.url, score(adbc.read(bench.url, bench.sales))),
        }
        digest = partial(bench.digest, row="(id, store, day, score, price::numeric(12, 2), label)")
        times = bench.race(f"{bench.scaled(2_000_000):,} rows through a vectorised function", runners, digest)
    bench.target(times, "map_batches", "pandas over ADBC", 1)


def fits(bench: Bench) -> None:
    count, db = bench.scaled(1000), bench.db
    table = bench.table("groups", GROUPS.format(groups=count, rows=count * 200))
    sample = adbc.read(bench.url, f"{table} WHERE store = 0")
    parallel = Parallel(n_jobs=cores())

    def with_joblib() -> None:
        groups = adbc.read(bench.url, table).groupby("store")
        adbc.write(bench.url, pd.DataFrame(parallel(delayed(fit)(group) for _, group in groups)))

    def script(start: str, source: str = table, target: str = "result") -> None:
        call = "SELECT sto.script_into(%s, %s, 'python3 fit.py', returns => %s, partition_by => 'store', start => %s)"
        db.execute(call, [target, source, FITTED, start])

    cold = f"(the script, cold, {COLD_GROUPS} groups)"
    with create_context(bench.url):
        runners: Runners = {
            "groupby.apply": partial(DataFrame(table).groupby("store").apply, fit, FITTED),
            "joblib": with_joblib,
            "(the bare fits)": lambda: parallel(
                delayed(fit_copies)(sample, count // cores()) for _ in range(cores())
            ),
            "the script": partial(script, "auto"),
            "the script, reused": partial(script, "reuse"),
            cold: partial(script, "cold", f"SELECT * FROM {table} WHERE store < {COLD_GROUPS}", "cold"),
        }
        if bench.has_plpython:
            db.execute(PLPYTHON)
            query = f"SELECT store, fit(array_agg(x), array_agg(y)) AS slope FROM {table} GROUP BY store"
            runners["PL/Python"] = partial(db.execute, f"CREATE TABLE result AS {query}")
        times = bench.race(f"{count:,} groups of 200 rows, a scikit-learn fit each", runners, bench.digest)
    times["cold starts"] = times[cold] * count / min(COLD_GROUPS, count)
    bench.target(
        times, "groupby.apply", min({"joblib", "PL/Python"} & set(times), key=times.__getitem__), 1.3
    )
    bench.target(times, "groupby.apply", "(the bare fits)", 1 / 1.3)
    bench.target(times, "the script", "cold starts", 20)
    bench.target(times, "the script, reused", "cold starts", 200)


def small_groups(bench: Bench) -> None:
    count = bench.scaled(100_000)
    table = bench.table("small", f"SELECT n % {count} AS store, n FROM generate_series(1, {count * 10}) AS n")

    def with_pandas() -> None:
        totals = adbc.read(bench.url, table).groupby("store")[["store", "n"]].apply(total)
        adbc.write(bench.url, pd.DataFrame(totals.tolist()))

    with create_context(bench.url):
        runners: Runners = {
            "groupby.apply": partial(
                DataFrame(table).groupby("store").apply, total, "store int, total bigint"
            ),
            "pandas over ADBC": with_pandas,
        }
        times = bench.race(f"{count:,} groups of 10 rows, a trivial function", runners, bench.digest)
    bench.target(times, "groupby.apply", "pandas over ADBC", 1)
