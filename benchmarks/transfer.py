"""Times `to_pandas` and `copy_to_sql` against pandas and ADBC.

    pip install -e '.[bench]'
    python benchmarks/transfer.py [ROWS] [--rounds N] [--url URL]

Exits 1 if a target is missed: at least 5 times as fast as pandas, and within 1.5 times ADBC's time.
"""

import argparse
import gc
import secrets
import time
from collections.abc import Callable
from functools import partial

import adbc_driver_postgresql.dbapi as adbc
import pandas as pd
import psycopg
import pyarrow as pa
import sqlalchemy

from stoperator import DataFrame, copy_to_sql, create_context
from stoperator.admin.embedded import database_url

ROWS = """
    SELECT n::bigint AS id, n % 1000 AS store, date '2020-01-01' + n % 1500 AS day, sin(n) * 100 AS score,
        (n % 1000000 / 100.0)::numeric(12, 2) AS price, md5(n::text) AS label
    FROM generate_series(1, {rows}) AS n
"""
# pandas gives numerics as floats and ADBC as text, so frames are compared after a cast to these.
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "store": pa.int32(),
        "day": pa.date32(),
        "score": pa.float64(),
        "price": pa.decimal128(12, 2),
        "label": pa.string(),
    }
)


def race(
    title: str, runners: dict[str, Callable[[], object]], check: Callable[[object], bool], rounds: int
) -> bool:
    """Take turns, so that a busy moment of the machine falls on all alike, and keep each one's best."""
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            gc.collect()
            clock, processor = time.perf_counter(), time.process_time()
            result = runner()
            timings[name].append((time.perf_counter() - clock, time.process_time() - processor))
            if not check(result):
                raise SystemExit(f"{title}: the rows from {name} differ from the source")
            del result
    best = {name: min(taken) for name, taken in timings.items()}
    print(title)
    for name, (seconds, processor) in best.items():
        print(f"  {name:<11}{seconds:7.2f} s  ({processor:.2f} s of client CPU)")
    faster, slower = best["pandas"][0] / best["stoperator"][0], best["stoperator"][0] / best["ADBC"][0]
    print(f"  {faster:.1f} times as fast as pandas (target: at least 5)")
    print(f"  {slower:.2f} times ADBC's time (target: at most 1.5)")
    return faster >= 5 and slower <= 1.5


def comparable(frame: pd.DataFrame) -> pa.Table:
    table = pa.Table.from_pandas(frame.astype({"price": str}), preserve_index=False)
    return table.cast(SCHEMA).sort_by("id")


def measure(url: str, db: psycopg.Connection, schema: str, rounds: int) -> bool:
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=partial(psycopg.connect, url))
    query = f"SELECT * FROM {schema}.source"
    with create_context(url), adbc.connect(url) as arrow, engine.connect() as alchemy:
        frame = DataFrame.from_query(query).to_pandas()
        expected = comparable(frame)

        def adbc_read() -> pd.DataFrame:
            with arrow.cursor() as cursor:
                cursor.execute(query)
                # ADBC's numeric is an extension type, for which pandas would make an object a row.
                table = cursor.fetch_arrow_table()
                price = pa.chunked_array(getattr(chunk, "storage", chunk) for chunk in table["price"].chunks)
                result = table.set_column(4, "price", price).to_pandas()
            arrow.commit()
            return result

        def adbc_write() -> None:
            with arrow.cursor() as cursor:
                cursor.adbc_ingest("copy", pa.Table.from_pandas(frame), db_schema_name=schema)
            arrow.commit()

        def pandas_read() -> pd.DataFrame:
            with alchemy.begin():
                return pd.read_sql(query, alchemy)

        def pandas_write() -> None:
            frame.to_sql(
                "copy", alchemy, schema=schema, index=False, dtype={"price": sqlalchemy.Numeric(12, 2)}
            )

        def copy_is_equal(_: object) -> bool:
            source, copy = f"TABLE {schema}.source", f"TABLE {schema}.copy"
            differences = f"({source} EXCEPT ALL {copy}) UNION ALL ({copy} EXCEPT ALL {source})"
            [(equal,)] = db.execute(f"SELECT NOT EXISTS ({differences})")
            db.execute(f"DROP TABLE {schema}.copy")
            return equal

        readers = {
            "stoperator": lambda: DataFrame.from_query(query).to_pandas(),
            "ADBC": adbc_read,
            "pandas": pandas_read,
        }
        writers = {
            "stoperator": partial(copy_to_sql, frame, "copy", schema_name=schema),
            "ADBC": adbc_write,
            "pandas": pandas_write,
        }
        read = race("to_pandas", readers, lambda result: comparable(result).equals(expected), rounds)
        return race("copy_to_sql", writers, copy_is_equal, rounds) and read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", type=int, nargs="?", default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--url", help="default: STOPERATOR_URL, else the embedded server")
    arguments = parser.parse_args()
    url = database_url(arguments.url)
    schema = f"benchmark_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(f"CREATE SCHEMA {schema}")
        try:
            db.execute(f"CREATE TABLE {schema}.source AS {ROWS.format(rows=arguments.rows)}")
            db.execute(f"VACUUM ANALYZE {schema}.source")
            print(f"{arguments.rows:,} rows, best of {arguments.rounds}")
            met = measure(url, db, schema, arguments.rounds)
        finally:
            db.execute(f"DROP SCHEMA {schema} CASCADE")
    raise SystemExit(0 if met else 1)


if __name__ == "__main__":
    main()
