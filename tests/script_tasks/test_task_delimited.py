"""Scala, shell and explicit commands: rows on stdin and stdout."""

import shutil
from datetime import date
from decimal import Decimal

import pytest
from manual import block_for
from support import require

from stoperator import Job, create_context, errors


def test_the_manuals_scala_in_a_job(database_url, rows, tmp_path):
    require(shutil.which("scala"), "scala is not installed")
    script = tmp_path / "double.scala"
    script.write_text(block_for(__file__, "scala") + 'Console.err.println(args(0) + "é")\n', "utf-8")
    keys = {"inputs": {"in": "VALUES ('åsa', 2.5)"}, "returns": "store text, total float8", "args": ["caf"]}
    with create_context(database_url):
        [done] = Job("j").add_task("t", script=script, into="result", **keys).execute().tasks
    assert (rows(), done.job_log, done.error_log) == ([("åsa", 5.0)], "", "café\n")


def test_with_a_quotechar_every_value_survives(db, task, rows):
    db.execute("CREATE TABLE sent (t, b) AS VALUES ('', '\\x00'::bytea), (NULL, NULL), (E'a,\"\\n\\\\N', '')")
    task("cat\r\n", "sh", inputs={"in": "sent"}, columns_from="in", delimiter=",", quotechar='"')
    assert rows() == rows("sent")


def test_a_value_that_would_be_misread_is_refused(task):
    with pytest.raises(errors.UnsendableValue, match="input 'in': column \"t\" holds the delimiter"):
        task(command="cat", inputs={"in": "SELECT E'a\\tb' AS t"})


def test_the_first_input_is_on_stdin_and_each_is_a_file(task, rows):
    inputs = {"z 'first'": "SELECT 1", "the other": "SELECT 2"}
    task(command='cat - "$STO_INPUTS/the other"', inputs=inputs, returns="n int")
    assert rows() == [(1,), (2,)]


def test_the_script_starts_even_without_rows(task, rows):
    task(command="wc -l", inputs={"in": "SELECT 1 WHERE false"}, returns="n int")
    assert rows() == [(0,)]


def test_a_target_prints_to_its_log(task):
    result = task(command="sed 's/^/got /'", inputs={"in": "SELECT 1"}, into=None)
    assert (result.tables, result.logs.stdout) == ([], "got 1\n")


@pytest.mark.parametrize("command", ["printf '%s\\n'\n", 'for word in "$@"; do echo "$word"; done'])
def test_arguments_stay_text(task, rows, command):
    args = ["$(id)", "a 'b' \"c\"", "*"]
    task(command=command, args=args, returns="word text")
    assert rows() == [(word,) for word in args]


def test_types_are_inferred_from_every_row(task, rows, columns):
    command = r"""seq 60000 | sed 's/$/\t1\t2024-01-02\t5\t/'; printf '3000000000\t0.5\t\t007\t\n'"""
    task(command=command)
    assert list(columns().items()) == [
        (f"column{n}", kind) for n, kind in enumerate(["bigint", "numeric", "date", "text", "text"], 1)
    ]
    assert (rows()[0], rows()[-1]) == (
        (1, 1, date(2024, 1, 2), "5", None),
        (3 * 10**9, 0.5, None, "007", None),
    )


def test_an_inferred_type_rounds_nothing(task, rows):
    task(command=r"printf '0.30000000000000004\t0.1234567890123456789\n'")
    assert rows() == [(Decimal("0.30000000000000004"), Decimal("0.1234567890123456789"))]


def test_missing_columns_are_an_error_or_null(task, rows):
    options = {"command": """echo '"1,5",2.50'""", "returns": "a text, b numeric, c int"}
    with pytest.raises(errors.MalformedLine, match='nothing for column "c"'):
        task(**options, delimiter=",", quotechar='"')
    task(**options, delimiter=",", quotechar='"', missing_columns="null")
    assert rows() == [("1,5", Decimal("2.50"), None)]


def test_no_rows_leave_nothing_to_infer(task):
    with pytest.raises(errors.InvalidReturns, match="printed no rows"):
        task(command="true")
