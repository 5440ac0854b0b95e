"""A vectorised function from table to table, against DuckDB's postgres extension, ADBC and connectorx with polars."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import adbc_driver_postgresql.dbapi as adbc_driver
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import psutil

from benchmarks import adbc
from benchmarks.bench import Bench, Runners
from benchmarks.shapes import engine_processes, with_peak_memory
from stoperator import create_context
from stoperator.engine.host import cores

FEATURES = [f"x{n}" for n in range(30)]


class Shape(NamedTuple):
    rows: int
    columns: str
    in_pandas: Callable[[pd.DataFrame], pd.DataFrame]
    in_polars: Callable[[pl.DataFrame], pl.DataFrame]
    # What must be equal in all the results, whose types may differ.
    compared: str
    returns: str = "*"
    # Our least speed against the best peer's.
    target: float | None = None


SHAPES = {
    "mixed": Shape(
        2_000_000,
        "n % 1000 AS store, date '2020-01-01' + n % 1500 AS day, sin(n) AS a, cos(n) AS b, md5(n::text) AS label",
        lambda rows: rows.assign(a=rows.a * rows.b, label=rows.label.str.upper()),
        lambda rows: rows.with_columns(a=pl.col("a") * pl.col("b"), label=pl.col("label").str.to_uppercase()),
        "id, store, day::date, a, b, label",
        target=1.6,
    ),
    "wide": Shape(
        500_000,
        ", ".join(f"sin(n + {place}) AS {name}" for place, name in enumerate(FEATURES)),
        lambda rows: pd.DataFrame({"id": rows.id, "score": rows[FEATURES].to_numpy() @ np.ones(len(FEATURES))}),
        lambda rows: rows.select("id", score=pl.sum_horizontal(FEATURES)),
        "id, round(score::numeric, 4)",
        "id bigint, score float8",
        target=1.1,
    ),
    "vectors": Shape(
        20_000,
        "ARRAY(SELECT sin(n * 384 + i)::real FROM generate_series(1, 384) AS i) AS v",
        lambda rows: rows.assign(v=rows.v * 2),
        lambda rows: rows.with_columns(v=pl.col("v") * 2),
        "id, v::real[]",
        target=1.3,
    ),
    "long text": Shape(
        100_000,
        "repeat(md5(n::text), 50) AS body",
        lambda rows: rows.assign(body=rows.body.str.upper()),
        lambda rows: rows.with_columns(body=pl.col("body").str.to_uppercase()),
        "id, body",
    ),
    "mostly NULL": Shape(
        1_000_000,
        ", ".join(
            f"CASE n % 20 WHEN {place} THEN {value} END AS c{place}"
            for place, value in enumerate(["n", "sin(n)", "'v' || n"] * 5)
        ),
        lambda rows: rows.assign(c1=rows.c1 * 2),
        lambda rows: rows.with_columns(c1=pl.col("c1") * 2),
        "id, c0::int, c1, c2, c12::int, c13, c14",
    ),
    "numeric": Shape(
        1_000_000,
        ", ".join(f"(n % {size} / 100.0)::numeric(12, 2) AS p{n}" for n, size in enumerate([997, 99991, 10**6, 313])),
        lambda rows: rows.assign(p0=(rows.p0.astype(float) + rows.p1.astype(float)).round(2)),
        lambda rows: rows.with_columns(p0=pl.col("p0") + pl.col("p1")),
        "id, p0::numeric(12, 2), p1::numeric(12, 2), p2::numeric(12, 2), p3::numeric(12, 2)",
    ),
    "timestamps": Shape(
        1_000_000,
        "timestamp '2020-01-01' + n * interval '1.5 s' AS t, timestamptz '2020-01-01Z' + n * interval '1 min' AS z, "
        "date '2020-01-01' + n % 1500 AS d",
        lambda rows: rows.assign(t=rows.t + pd.Timedelta(hours=1)),
        lambda rows: rows.with_columns(t=pl.col("t") + pl.duration(hours=1)),
        "id, t, z, d::date",
    ),
    "jsonb": Shape(
        500_000,
        "jsonb_build_object('n', n, 'name', md5(n::text), 'tags', jsonb_build_array(n % 7, 'x')) AS doc",
        lambda rows: rows.assign(id=rows.id + 1),
        lambda rows: rows.with_columns(id=pl.col("id") + 1),
        "id, doc::jsonb",
        # ADBC stores the documents as text, which spares PostgreSQL the parsing, so all do.
        "id bigint, doc text",
    ),
}  # fmt: skip


def with_duckdb(database: Any, bench: Bench, table: str, shape: Shape) -> None:
    database.execute("CALL pg_clear_cache()")
    database.register("made", shape.in_pandas(database.sql(f"FROM pg.{table}").df()))
    bench.db.execute(
        f"CREATE TABLE result (LIKE {table})"
        if shape.returns == "*"
        else f"CREATE TABLE result ({shape.returns})"
    )
    database.execute("CALL pg_clear_cache(); INSERT INTO pg.result FROM made")
    database.unregister("made")


def read_polars(bench: Bench, table: str) -> pl.DataFrame:
    # connectorx needs even a Unix socket in the host's place.
    info = bench.db.info
    url = f"postgresql://{info.user}:{quote(info.password)}@{quote(info.host, safe='')}:{info.port}/{info.dbname}"
    return pl.read_database_uri(f"SELECT * FROM {table}", url, partition_on="id", partition_num=cores())


def with_polars(bench: Bench, table: str, shape: Shape) -> None:
    rows = read_polars(bench, table)
    with adbc_driver.connect(bench.url) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("result", shape.in_polars(rows).to_arrow())
        connection.commit()


def attached_duckdb(bench: Bench, stack: ExitStack) -> Any:
    try:
        database = stack.enter_context(duckdb.connect())
        database.execute(f"LOAD postgres; ATTACH '{bench.url}' AS pg (TYPE postgres)")
    except duckdb.Error:
        print("DuckDB is left out. Its postgres extension comes with: INSTALL postgres")
        return None
    return database


def peers(bench: Bench, stack: ExitStack, table: str, shape: Shape) -> Runners:
    """Those that are installed and can do the work. Only DuckDB's writes numeric and jsonb as such."""
    candidates: Runners = {
        "ADBC with pandas": lambda: adbc.write(bench.url, shape.in_pandas(adbc.read(bench.url, table))),
        "connectorx with polars": partial(with_polars, bench, table, shape),
    }
    if database := attached_duckdb(bench, stack):
        candidates["DuckDB with pandas"] = partial(with_duckdb, database, bench, table, shape)
    working = {}
    for name, peer in candidates.items():
        try:
            peer()
            working[name] = peer
        except Exception as error:
            print(f"{name} is left out: {str(error).splitlines()[0]}")
        bench.db.execute("DROP TABLE IF EXISTS result")
    return working


def table_of(bench: Bench, name: str, shape: Shape, times: int = 1) -> str:
    query = f"SELECT n::bigint AS id, {shape.columns} FROM generate_series(1, {bench.scaled(shape.rows) * times}) AS n"
    return bench.table(f"{name.lower().replace(' ', '_')}_{times}", query)


def tables(bench: Bench, names: list[str]) -> None:
    for name in names:
        shape = SHAPES[name]
        table = table_of(bench, name, shape)
        with ExitStack() as stack:
            ours: Runners = {}
            for placement in ("server", "client"):
                data = stack.enter_context(create_context(bench.url, placement=placement)).DataFrame(table)
                ours[f"{placement} placement"] = partial(into_result, data, shape.in_pandas, shape.returns)
                ours[f"{placement} placement, no returns"] = partial(into_result, data, shape.in_pandas, None)
            others = peers(bench, stack, table, shape)
            digest = partial(bench.digest, row=f"({shape.compared})")
            times = bench.race(f"{name}, {bench.scaled(shape.rows):,} rows", ours | others, digest)
        for placement in ("server placement", "client placement"):
            bench.target(times, placement, min(others, key=times.__getitem__), shape.target)
        bench.db.execute(f"DROP TABLE {table}")


def downloads(bench: Bench) -> None:
    def digest(frame: pd.DataFrame) -> Any:
        """The peers differ in their types and their order of rows."""
        last = frame.sort_values("id").iloc[:, -1].tolist()
        return frame.shape, frame.id.sum(), np.array(last).tobytes()

    for name in list(SHAPES)[:3]:
        table = table_of(bench, name, SHAPES[name])
        with ExitStack() as stack:
            others: Runners = {
                "ADBC": partial(adbc.read, bench.url, table),
                "connectorx": lambda table=table: read_polars(bench, table).to_pandas(),
            }
            if database := attached_duckdb(bench, stack):
                others["DuckDB"] = lambda database=database, table=table: database.sql(
                    f"FROM pg.{table}"
                ).df()
            ours = {"to_pandas": stack.enter_context(create_context(bench.url)).DataFrame(table).to_pandas}
            times = bench.race(f"{name}, into pandas", ours | others, digest)
        bench.target(times, "to_pandas", min(others, key=times.__getitem__), 1)
        bench.db.execute(f"DROP TABLE {table}")


def into_result(data: Any, function: Any, returns: str | None) -> None:
    data.map_batches(function, returns, into="result")


def growth(bench: Bench) -> None:
    """The caller's own memory counts in client placement, and the functions' processes in both."""
    shape = SHAPES["mixed"]
    print("\nGrowth of map_batches on the mixed table. Memory is that of the engine, and of an AMP's process")
    for times in (1, 10):
        table = table_of(bench, "mixed", shape, times)
        for placement, returns in (("server", "*"), ("server", None), ("client", "*")):
            with create_context(bench.url, placement=placement) as context:
                into_result(context.DataFrame(table).head(1), shape.in_pandas, returns)
                bench.db.execute("DROP TABLE result")
                engine = engine_processes(bench) if placement == "server" else [psutil.Process()]
                call = partial(into_result, context.DataFrame(table), shape.in_pandas, returns)
                seconds, peak = with_peak_memory(call, engine)
            [(amp,)] = bench.db.execute("SELECT peak_memory FROM sto.runs ORDER BY started_at DESC LIMIT 1")
            title = (
                f"{bench.scaled(shape.rows) * times:,} rows, {placement}{'' if returns else ', no returns'}"
            )
            print(f"  {title:<44}{seconds:9.3f} s   {peak / 1e6:.0f} MB, and {amp / 1e6:.0f} MB", flush=True)
            bench.db.execute("DROP TABLE result")
        bench.db.execute(f"DROP TABLE {table}")
