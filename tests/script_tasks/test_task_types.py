"""What a script only reads and writes comes back the same, in value and in type."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import corpus
import pytest

COPIES = {
    "dataframe": ("py", "from domomagic import *\nwrite_dataframe(read_dataframe())"),
    "arrays": ("py", "from domomagic import *\nwrite_array_dict(read_array_dict())"),
    "R": ("R", "library(domomagic)\nwrite.dataframe(read.dataframe())"),
    "R verbatim": (
        "R",
        "library(domomagic)\nwrite.dataframe(read.dataframe(allVerbatimExcept = character()))",
    ),
}
# A domain is not kept, since a join's NULLs could fail its checks.
AS_BASE = {"cost": "numeric"}


@pytest.fixture
def sent(db):
    db.execute(corpus.SETUP)
    corpus.create(db, "sent")
    db.execute(corpus.ODD_SETTINGS)


def texts(db, table):
    db.execute(corpus.PLAIN_SETTINGS)
    return corpus.printed(db, f"TABLE {table}")


@pytest.mark.parametrize("copy", COPIES)
def test_every_type_survives(db, sent, task, columns, copy):
    language, text = COPIES[copy]
    if copy == "R":
        # It holds 1.50 as 1.5.
        db.execute("UPDATE sent SET loose = trim_scale(loose)")
    task(text, language, inputs={"in": "sent"})
    assert columns() == columns("sent") | AS_BASE
    assert texts(db, "result") == texts(db, "sent")


@pytest.mark.parametrize("copy", ["dataframe", "R"])
def test_an_empty_table_keeps_its_columns(sent, task, rows, columns, copy):
    language, text = COPIES[copy]
    task(text, language, inputs={"in": "SELECT * FROM sent WHERE false"})
    assert (rows(), columns()) == ([], columns("sent") | AS_BASE)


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
