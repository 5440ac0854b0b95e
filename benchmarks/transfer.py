"""`to_pandas` and `copy_to_sql`, against pandas and ADBC."""

from functools import partial

import pandas as pd
import psycopg
import sqlalchemy

from benchmarks import adbc
from benchmarks.bench import Bench, Runners
from stoperator import DataFrame, copy_to_sql, create_context


def frame_digest(frame: pd.DataFrame) -> int:
    """pandas gives numerics as floats and ADBC as text."""
    comparable = frame.astype({"price": str, "store": "int64"}).astype({"price": float})
    return int(pd.util.hash_pandas_object(comparable, index=False).sum())


def transfer(bench: Bench) -> None:
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=partial(psycopg.connect, bench.url))
    rows = f"{bench.scaled(2_000_000):,} rows"
    with create_context(bench.url):
        sales = DataFrame(bench.sales)
        readers: Runners = {
            "to_pandas": sales.to_pandas,
            "ADBC": partial(adbc.read, bench.url, bench.sales),
            "pandas": partial(pd.read_sql, f"SELECT * FROM {bench.sales}", engine),
        }
        times = bench.race(f"{rows} into pandas", readers, frame_digest)
        bench.target(times, "to_pandas", "pandas", 5)
        bench.target(times, "to_pandas", "ADBC", 1 / 1.5)
        frame = sales.to_pandas()
        writers: Runners = {
            "copy_to_sql": partial(copy_to_sql, frame, "result"),
            "ADBC": partial(adbc.write, bench.url, frame),
            "pandas": partial(
                frame.to_sql, "result", engine, index=False, dtype={"price": sqlalchemy.Numeric(12, 2)}
            ),
        }
        digest = partial(bench.digest, row="(id, store, day, score, price::numeric(12, 2), label)")
        times = bench.race(f"{rows} from pandas", writers, digest)
        bench.target(times, "copy_to_sql", "pandas", 5)
        bench.target(times, "copy_to_sql", "ADBC", 1 / 1.5)
    engine.dispose()
