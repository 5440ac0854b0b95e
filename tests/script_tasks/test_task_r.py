"""domomagic for R, and the output's declaration."""

import subprocess
from decimal import Decimal

import pytest
from support import require

from stoperator import errors

SALES = """SELECT 7 AS n, 1.50::numeric(5, 2) AS price, 'a' AS word, date '2024-01-02' AS day, true AS flag,
    timestamptz '2024-01-02 03:04:05+02' AS at, 9007199254740993 AS big"""


@pytest.fixture
def r(task):
    return lambda text, **options: task(f"library(domomagic)\n{text}", "R", **options)


def test_the_arguments_of_read_dataframe(r):
    text = """
        show <- function(...) cat(tryCatch(
          { table <- read.dataframe(...); paste0(names(table), ":", sapply(table, function(v) class(v)[1])) },
          error = function(error) strsplit(conditionMessage(error), "\\n")[[1]][1]), "\\n")
        few <- c("n", "word")
        show()
        show("sales", allIgnoredExcept = few, stringsAsFactors = TRUE, integersAsNumerics = FALSE)
        show(allIgnoredExcept = few, stringsAsFactors = TRUE, colClasses = c("integer", "character"))
        show(allIgnoredExcept = few, integersAsNumerics = FALSE, colClasses = c(word = "factor", n = "numeric"))
        show(allIgnoredExcept = few, colClasses = "character")
        show(colClasses = c("NULL", NA, "NULL", "POSIXct", "integer", "Date", "numeric"))
        show(allIgnoredExcept = c("n", "price", "word"), allVerbatimExcept = "price", stringsAsFactors = TRUE)
        show(allIgnoredExcept = "nope")
        show(colClasses = c(price = "integer"))
        show(colClasses = c(word = "Date"))
        show(input.name = "other")
        cat(format(read.dataframe()$at, tz = "UTC"), commandArgs(TRUE), "\\n")
        message("careful")
    """
    logs = r(text, inputs={"sales": SALES}, into=None, args=["--cutoff", "a b"]).logs
    assert [line.rstrip() for line in logs.stdout.splitlines()] == [
        "n:numeric price:numeric word:character day:Date flag:logical at:POSIXct big:character",
        "n:integer word:factor",
        "n:integer word:character",
        "n:numeric word:factor",
        "n:character word:character",
        "price:numeric day:POSIXct flag:integer at:Date big:numeric",
        "n:character price:numeric word:character",
        'allIgnoredExcept names "nope", which the input lacks',
        'column "price" holds 1.50, which is no integer',
        'column "word" holds a, which is no Date',
        "the task has no input 'other'",
        "2024-01-02 01:04:05 --cutoff a b",
    ]
    assert logs.stderr == "careful\n"


def test_verbatim_columns_get_their_types_back(r, rows, columns):
    text = """
        table <- read.dataframe(allVerbatimExcept = "n", allIgnoredExcept = c("n", "price", "big"))
        table <- rbind(table, data.frame(n = 0.5, price = "2.25", big = NA))
        write.dataframe(table)
    """
    r(text, inputs={"sales": SALES})
    assert columns() == {"n": "double precision", "price": "numeric(5,2)", "big": "bigint"}
    assert rows() == [(7, Decimal("1.50"), 2**53 + 1), (0.5, Decimal("2.25"), None)]


def test_a_matrix_is_written_by_name_or_else_by_position(r, rows, columns):
    r("write.dataframe(matrix(1:4, 2))")
    assert (rows(), list(columns())) == ([(1, 3), (2, 4)], ["column1", "column2"])
    r("write.dataframe(matrix(c(1, 2e9, 0.1, NaN), 2))", returns="a int, b numeric")
    assert [tuple(map(str, row)) for row in rows()] == [("1", "0.1"), ("2000000000", "NaN")]
    r("write.dataframe(cbind(b = 1, a = 2))", returns="a int, b int")
    assert rows() == [(2, 1)]


def test_a_data_table_is_a_data_frame(r, rows):
    require(
        subprocess.run(["sh", "-c", "Rscript -e 'library(data.table)'"]).returncode == 0, "R lacks data.table"
    )
    text = """
        library(data.table)
        write.dataframe(setDT(read.dataframe())[, .(total = sum(n), day = as.IDate(day[1])), by = word])
    """
    r(text, inputs={"sales": SALES})
    assert [tuple(map(str, row)) for row in rows()] == [("a", "7.0", "2024-01-02")]


@pytest.mark.parametrize(
    ("written", "kind", "message"),
    [
        (
            "a = 1, bb = 2",
            errors.InvalidReturns,
            'did not produce the declared column "b"\n(?s:.*)It wrote "bb"',
        ),
        ("a = 1.5, b = 2", errors.BadValue, 'row 1, column "a": .1.5. is not a whole number'),
        ("a = 1, b = 'long'", errors.BadValue, 'row 1, column "b"'),
        ("a = 3e9, b = 1", errors.BadValue, "out of range"),
        ("a = 1, b = I(list(1))", errors.ScriptFailed, 'column "b" is a list'),
    ],
)
def test_a_table_that_does_not_fit_fails_the_run(db, r, written, kind, message):
    with pytest.raises(kind, match=message) as raised:
        r(f"write.dataframe(data.frame({written}))", returns="a int, b varchar(2)")
    assert db.execute("SELECT run_id::text, state FROM sto.runs").fetchall() == [
        (raised.value.run_id, "failed")
    ]


def test_an_empty_result_needs_no_columns_if_they_are_declared(r, rows, columns):
    r("write.dataframe(data.frame())", inputs={"in": "SELECT 1.5::numeric(2, 1) AS n"}, columns_from="in")
    assert (rows(), columns()) == ([], {"n": "numeric(2,1)"})


def test_a_preview_reads_a_sample_and_shows_columns_that_differ(r, rows):
    text = "write.dataframe(transform(read.dataframe(), extra = TRUE))"
    inputs = {"in": "SELECT n FROM generate_series(1, 100) AS n ORDER BY n DESC"}
    [table] = r(text, inputs=inputs, returns="n int, absent text", sample_rows=2).tables
    assert table.inferred == [("n", "integer"), ("extra", "boolean")]
    assert rows() == [(100, None), (99, None)]
