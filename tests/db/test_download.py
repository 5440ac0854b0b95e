import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import psycopg
import pyarrow as pa
import pytest

from stoperator.db.download import to_arrow, to_pandas
from stoperator.errors import DatabaseError, InvalidSource

ODD_SETTINGS = """
    SET DateStyle = 'SQL, DMY'; SET extra_float_digits = -10; SET client_encoding = LATIN1;
    SET bytea_output = escape; SET IntervalStyle = sql_standard; SET TimeZone = 'Asia/Kolkata'
"""

VALUES = {
    "true": True,
    "(-32768)::int2": -32768,
    "7": 7,
    "9223372036854775807": 2**63 - 1,
    "0.1::float8 + 0.2::float8": 0.1 + 0.2,
    "'-infinity'::float8": -math.inf,
    "1.5::real": 1.5,
    "12345678901234567890.12345678901234567890123": Decimal("12345678901234567890.12345678901234567890123"),
    "(-0.5)::numeric(10, 2)": Decimal("-0.50"),
    "''": "",
    "'NA'": "NA",
    r"U&'\65e5\000a\005c.'": "日\n\\.",
    "'a'::char(3)": "a  ",
    r"'\x00ff'::bytea": b"\0\xff",
    "'01/02/2024'::date": date(2024, 2, 1),
    "'0001-01-01'::date": date.min,
    "'1999-12-31 23:59:59.999999'::timestamp": datetime(1999, 12, 31, 23, 59, 59, 999999),
    "'2024-01-01 05:30'::timestamptz": datetime(2024, 1, 1, tzinfo=UTC),
    "'23:59:59.5'::time": time(23, 59, 59, 500000),
    "make_interval(days => -1, hours => 2)": timedelta(hours=-22),
    "'1 month 2 days'::interval": "1 mon 2 days",
    "'00000000-0000-0000-0000-00000000000a'::uuid": "00000000-0000-0000-0000-00000000000a",
    "'[1.10]'::jsonb": "[1.10]",
    "'10.0.0.1'::inet": "10.0.0.1",
    "ARRAY[1, NULL]": [1, None],
    "'{}'::text[]": [],
    "ARRAY[[1.5, 2], [3, NULL]]": [[Decimal("1.5"), 2], [3, None]],
    "ARRAY['2024-02-01'::date]": [date(2024, 2, 1)],
    "daterange('01/02/2024', NULL)": "[2024-02-01,)",
    "point(1.0 / 3, 0)": "(0.3333333333333333,0)",
    "'2024-02-01'::day": date(2024, 2, 1),
    "'sad'::mood": "sad",
}


def column(db, values, kind):
    return f"SELECT unnest({psycopg.sql.Literal(values).as_string(db)}::{kind}[]) AS x"


def test_values_survive_odd_settings_which_stay_in_force(db):
    db.execute("CREATE DOMAIN day AS date; CREATE TYPE mood AS ENUM ('sad');" + ODD_SETTINGS)
    for expression, value in VALUES.items():
        query = f"SELECT CASE WHEN n = 2 THEN {expression} END AS x FROM generate_series(1, 3) n"
        assert to_arrow(db, query)["x"].to_pylist() == [None, value, None], expression
        assert to_pandas(db, query).x.isna().tolist() == [True, False, True], expression
        assert to_arrow(db, query + " LIMIT 1")["x"].to_pylist() == [None], expression
        assert to_pandas(db, query + " LIMIT 0").shape == (0, 1), expression
    shown = db.execute("SELECT current_setting('DateStyle'), current_setting('client_encoding')")
    assert shown.fetchall() == [("SQL, DMY", "LATIN1")]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("date", ["2024-01-31", "infinity", None, "-infinity"]),
        ("timestamp", ["2024-01-31 10:00:00", "infinity", "0044-03-15 01:02:03.5 BC"]),
        ("time", ["24:00:00", "10:00:00"]),
        ("interval", ["-1 years -2 mons +3 days -04:05:06.5", "1 day", "00:00:00"]),
        ("numeric", ["NaN", "1.50", "Infinity", None]),
        ("numeric", ["1" * 80]),
    ],
)
def test_a_value_that_arrow_lacks_turns_its_column_into_text(db, kind, values):
    assert to_arrow(db, column(db, values, kind))["x"].to_pylist() == values


def test_pandas_types_keep_every_value(db):
    def series(values, kind):
        return to_pandas(db, column(db, values, kind)).x

    assert series([1, 2], "int8").dtype == "int64"
    assert series([2**63 - 1, None], "int8").tolist() == [2**63 - 1, pd.NA]
    assert series([True, None], "bool").dtype == "boolean"
    assert series([1.5, None], "float8").dtype == "float64"
    assert (series([50000], "int4") ** 2).tolist() == [2_500_000_000]
    assert series([0.1, 16777216.0, 1.2345678, 1.5e12], "real").tolist() == [0.1, 16777216, 1.2345678, 1.5e12]
    assert series(["0.1", "-0.25", "Infinity"], "numeric").tolist() == [0.1, -0.25, math.inf]
    assert series(["0.1234567890123456", None], "numeric").tolist() == [Decimal("0.1234567890123456"), None]
    assert series(["2024-01-31"], "date").tolist() == [date(2024, 1, 31)]
    assert series(["10000-01-01"], "date").tolist() == ["10000-01-01"]
    assert to_pandas(db, "SELECT array['0044-03-15 BC'::date] AS x").x[0] == ["0044-03-15 BC"]


def test_many_blocks_and_a_huge_field(db):
    query = "SELECT n, CASE n WHEN 5 THEN repeat('x', 20000000) ELSE n::text END AS t"
    table = to_arrow(db, f"{query} FROM generate_series(1, 100000) n ORDER BY n DESC")
    assert table["n"].to_pylist() == list(range(100000, 0, -1))
    assert table["t"].to_pylist() == ["x" * 20000000 if n == 5 else str(n) for n in range(100000, 0, -1)]


def test_names_may_repeat_and_a_query_may_end_in_a_comment_or_semicolon(db):
    for ending in (" -- 100%", ";\n"):
        frame = to_pandas(db, 'SELECT 1 AS "a{}", 2.5 AS "a{}"' + ending)
        assert (list(frame.columns), frame.values.tolist()) == (["a{}", "a{}"], [[1, 2.5]])


def test_no_rows_keep_their_types(db):
    table = to_arrow(db, "SELECT 1, 1::numeric(9, 2), now() WHERE false")
    assert table.schema.types == [pa.int32(), pa.decimal128(9, 2), pa.timestamp("us", "UTC")]


def test_side_effects_happen_once(db):
    db.execute("CREATE TABLE t (n serial, x numeric)")
    assert to_arrow(db, "INSERT INTO t (x) VALUES (1) RETURNING *").to_pylist() == [{"n": 1, "x": 1}]
    assert to_arrow(db, "WITH i AS (INSERT INTO t (x) VALUES (1) RETURNING n) TABLE i")["n"][0].as_py() == 2
    assert db.execute("SELECT count(*) FROM t").fetchone() == (2,)


def test_settings_are_restored_inside_a_transaction(db):
    with db.transaction():
        db.execute("SET LOCAL DateStyle = German")
        to_arrow(db, "SELECT point(1, 2)")
        assert db.info.parameter_status("DateStyle").startswith("German")
    assert db.info.parameter_status("DateStyle").startswith("ISO")


@pytest.mark.parametrize(
    ("query", "mistake"),
    [
        ("TABLE missing", DatabaseError),
        ("SELECT 1; SELECT 2", DatabaseError),
        ("SELECT point(1 / n, 0) FROM generate_series(0, 1) n", DatabaseError),
        ("CREATE TABLE t ()", InvalidSource),
    ],
)
def test_mistakes_leave_the_connection_usable(db, query, mistake):
    with pytest.raises(mistake):
        to_arrow(db, query)
    assert to_arrow(db, "SELECT 1 AS x").to_pydict() == {"x": [1]}
