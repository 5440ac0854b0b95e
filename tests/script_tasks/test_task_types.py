"""What a script only reads and writes comes back the same, in value and in type."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from psycopg import sql

COPIES = {
    "dataframe": ("py", "from domomagic import *\nwrite_dataframe(read_dataframe())"),
    "arrays": ("py", "from domomagic import *\nwrite_array_dict(read_array_dict())"),
    "R": ("R", "library(domomagic)\nwrite.dataframe(read.dataframe())"),
    "R verbatim": (
        "R",
        "library(domomagic)\nwrite.dataframe(read.dataframe(allVerbatimExcept = character()))",
    ),
}
# Each column also gets NULLs.
VALUES = {
    "words": ("text", ["", " ", "NA", "NULL", r"\N", r"\.", "a\tb\nc\r\\n", 'é "世界", 😀', "007"]),
    "marked": ("text", ["\ufeffbom"]),
    "short": ("varchar(5)", ["abc", ""]),
    "padded": ("char(3)", ["a"]),
    "small": ("smallint", ["-32768", "32767"]),
    "whole": ("integer", ["-2147483648", "2147483647", "100000"]),
    "big": ("bigint", ["9007199254740991", "-1000000000000000"]),
    "huge": ("bigint", ["9223372036854775807", "-9223372036854775808", "9007199254740993"]),
    "price": ("numeric(12,2)", ["0.10", "-9999999999.99", "100000.00"]),
    "exact": ("numeric", ["0.1234567890123456789012345", "123456789012345678901234567890"]),
    "single": ("real", ["0.1", "3.4e38", "-1e-40"]),
    "double": ("float8", ["0.1", "1.7976931348623157e308", "5e-324", "-Infinity", "0.30000000000000004"]),
    "flag": ("boolean", ["t", "f"]),
    "day": ("date", ["2024-02-29", "0001-01-01", "9999-12-31"]),
    "far day": ("date", ["infinity", "0044-03-15 BC", "2020-01-01"]),
    "moment": ("timestamp", ["2024-03-31 02:30:00.000001", "1969-12-31 23:59:59.999999"]),
    "last moment": ("timestamp", ["9999-12-31 23:59:59.999999"]),
    "instant": ("timestamptz", ["2024-10-27 02:30:00.5+02", "2024-10-27 02:30:00+01"]),
    "old instant": ("timestamptz", ["1880-01-01 00:00:00+00"]),
    "clock": ("time", ["23:59:59.5"]),
    "span": ("interval", ["26:00:00.5", "-00:00:01"]),
    "months": ("interval", ["1 year 2 mons"]),
    "key": ("uuid", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    "document": ("jsonb", ['{"a": [1, "\\\\"]}', "null"]),
    "bytes": ("bytea", ["\\x00ff", "\\x"]),
    "list": ("bigint[]", ["{1,NULL}", "{}"]),
    "mood": ("mood", ["glad"]),
    "nothing": ("integer", []),
    'Odd "name", é😀\t\\; DROP %s': ("integer", ["1"]),
}


@pytest.fixture
def sent(db):
    db.execute("CREATE TYPE mood AS ENUM ('glad')")
    db.execute("SET TimeZone = 'America/St_Johns'; SET DateStyle = 'SQL, DMY'; SET extra_float_digits = 0")
    selected = [
        sql.SQL("({}::text[])[n]::{} AS {}").format(values, sql.SQL(kind), sql.Identifier(name))
        for name, (kind, values) in VALUES.items()
    ]
    statement = "CREATE TABLE sent AS SELECT {} FROM generate_series(1, 10) AS n"
    db.execute(sql.SQL(statement).format(sql.SQL(", ").join(selected)))


def texts(db, table):
    db.execute("SET extra_float_digits = 1")
    return [row for (row,) in db.execute(f"SELECT json_each_text(to_json(t))::text FROM {table} AS t")]


@pytest.mark.parametrize("copy", COPIES)
def test_every_type_survives(db, sent, task, columns, copy):
    language, text = COPIES[copy]
    task(text, language, inputs={"in": "sent"})
    assert columns() == columns("sent")
    assert texts(db, "result") == texts(db, "sent")


@pytest.mark.parametrize("copy", ["dataframe", "R"])
def test_an_empty_table_keeps_its_columns(sent, task, rows, columns, copy):
    language, text = COPIES[copy]
    task(text, language, inputs={"in": "SELECT * FROM sent WHERE false"})
    assert (rows(), columns()) == ([], columns("sent"))


@pytest.mark.parametrize("copy", ["dataframe", "R"])
def test_one_column_keeps_null_apart_from_empty_text(task, rows, copy):
    language, text = COPIES[copy]
    task(text, language, inputs={"in": "VALUES (E'\\uFEFF'), (''), (NULL), ('\\.'), (''), (NULL)"})
    assert rows() == [("\ufeff",), ("",), (None,), ("\\.",), ("",), (None,)]


@pytest.mark.parametrize("copy", ["dataframe", "R"])
def test_many_frames_of_floats_are_exact(db, task, copy):
    db.execute(
        """CREATE TABLE sent AS SELECT n, sin(n) * 10 ^ (n % 80 - 40) AS x, (n / 7.0)::numeric(15, 6) AS y
        FROM generate_series(1, 60000) AS n"""
    )
    language, text = COPIES[copy]
    task(text, language, inputs={"in": "sent"})
    assert db.execute("SELECT count(*) FROM sent NATURAL JOIN result").fetchone() == (60000,)


def test_a_changed_column_is_not_forced_into_its_old_type(task, rows, columns):
    text = """
        OUTPUT_DATA = INPUT_DATA.assign(price=INPUT_DATA.price / 8, n=INPUT_DATA.n * 2**31, code="longer")
    """
    task(
        text, inputs={"in": "SELECT 1.00::numeric(5, 2) AS price, 2 AS n, 'a'::varchar(1) AS code, 5 AS kept"}
    )
    assert columns() == {"price": "double precision", "n": "bigint", "code": "text", "kept": "integer"}
    assert rows() == [(0.125, 2**32, "longer", 5)]


def test_new_python_columns_get_their_types(task, rows, columns):
    text = """
        import datetime, decimal, pandas as pd
        OUTPUT_DATA = pd.DataFrame({
            "big": [2**63 - 1], "exact": [decimal.Decimal("1.10")], "day": [datetime.date(2024, 1, 2)],
            "at": [pd.Timestamp("2024-01-01 09:00", tz="Asia/Tokyo")], "span": [pd.Timedelta(days=1)],
            "kind": pd.Categorical(["a"]), "tags": [["x", "y"]], "doc": [{"a": 1}], "nan": [float("nan")], 2024: [True],
        })
    """
    task(text)
    assert list(columns().values()) == [
        "bigint", "numeric", "date", "timestamp with time zone", "interval", "text", "text[]", "jsonb",
        "double precision", "boolean",
    ]  # fmt: skip
    assert rows() == [
        (
            2**63 - 1,
            Decimal("1.10"),
            date(2024, 1, 2),
            datetime(2024, 1, 1, tzinfo=UTC),
            timedelta(1),
            "a",
            ["x", "y"],
            {"a": 1},
            None,
            True,
        )
    ]


def test_new_r_columns_get_their_types(task, rows, columns):
    text = """
        library(domomagic)
        table <- data.frame(
          n = c(1L, NA), x = c(1 / 3, NA), flag = c(TRUE, NA), kind = factor(c("é", NA)),
          day = as.Date(c("2024-01-02", NA)),
          at = as.POSIXct(c("2024-01-01 09:00", NA), tz = "Asia/Tokyo"), span = as.difftime(c(1, NA), units = "days"))
        table$scaled <- scale(c(1, NA), FALSE, 2)
        write.dataframe(table)
    """
    task(text, "R")
    assert list(columns().values()) == [
        "integer", "double precision", "boolean", "text", "date", "timestamp with time zone", "interval",
        "double precision",
    ]  # fmt: skip
    first = (1, 1 / 3, True, "é", date(2024, 1, 2), datetime(2024, 1, 1, tzinfo=UTC), timedelta(1), 0.5)
    assert rows() == [first, (None,) * 8]
