"""The Python adapters: Domo's, data_snake's and DataStar's."""

import psycopg
import pytest

from stoperator import errors

# `refused(call, ...)` prints what a call raises, so that one start of pandas serves many cases.
REFUSED = """
def refused(call, *arguments):
    try:
        call(*arguments)
    except (ValueError, TypeError) as error:
        print(str(error).splitlines()[0])
    else:
        print("accepted")
"""
FILES = {"checks.py": REFUSED.encode()}


def test_domo_reads_named_inputs_and_prints_freely(db, task, rows):
    text = """
        import subprocess, sys
        from domomagic import *
        print("before\\tthe\\nread")
        both = read_dataframe("Store Totals").merge(read_dataframe(input_name="VENDORS"))
        subprocess.run("cat; echo child", shell=True)
        print("careful", file=sys.stderr)
        write_dataframe(both.groupby("name").agg({"total": ["sum", "max"]}))
        print("after")
    """
    db.execute("CREATE TABLE totals (store, total) AS VALUES (1, 5), (1, 7), (2, 1)")
    inputs = {"Store Totals": "totals", "vendors": "SELECT 1 AS store, 'Åsa' AS name;"}
    result = task(text, inputs=inputs, tags=["nightly"])
    assert rows() == [("Åsa", 12, 7)]
    assert [column.name for column in result.tables[0].columns] == ["name", "total_sum", "total_max"]
    logs = ("before\tthe\nread\nchild\nafter\n", "careful\n")
    assert result.logs[1:] == logs
    assert db.execute("SELECT stdout, stderr FROM sto.instances").fetchall() == [logs]
    record = "SELECT run_id::text, state, command, tags, rows_in, rows_out, stdout FROM sto.runs"
    assert db.execute(record).fetchall() == [
        (result.logs.run_id, "succeeded", "python3 main.py", ["nightly"], 4, 1, logs[0])
    ]


def test_domo_arrays_line_up_and_mistakes_are_named(task, rows):
    text = """
        import collections, numpy as np, pandas as pd
        from checks import refused
        from domomagic import *
        arrays = read_array_dict("a")
        assert type(arrays) is collections.OrderedDict and list(arrays) == ["x", "n", "word"]
        assert all(type(values) is np.ndarray for values in arrays.values())
        assert (read_array("x", "a") == arrays["x"]).all() and arrays["word"].tolist() == ["w", None]
        arrays["x"] *= 0
        assert read_array("x", "a").all()
        refused(read_dataframe)
        refused(read_dataframe, "c")
        refused(read_dataframe, "broken")
        refused(read_array, "y", "a")
        refused(write_array_dict, {"a": [1], "b": [1, 2]})
        refused(write_dataframe, [1])
        refused(write_dataframe, pd.DataFrame())
        refused(write_dataframe, pd.DataFrame([[1, 2]], columns=["a", "a"]))
        refused(write_dataframe, pd.DataFrame({"é" * 32: [1]}))
        write_array_dict({"n": arrays["n"], "big": [2**60 + 1, None], "s": pd.Series([1, 2], index=[7, 3])})
        refused(write_array_dict, {"a": [1]})
    """
    inputs = {
        "a": "SELECT random() + 1 AS x, * FROM (VALUES (1, 'w'), (NULL, NULL)) AS v(n, word)",
        "broken": "SELECT 1 / (n - 200000) FROM generate_series(1, 200000) AS n",
    }
    assert task(text, files=FILES, inputs=inputs).logs.stdout.splitlines() == [
        "the task has 2 inputs, and the script named none",
        "the task has no input 'c'",
        "input 'broken': division by zero",
        "the input has no column 'y'",
        "the arrays differ in length: {'a': 1, 'b': 2}",
        "a table must be a pandas DataFrame, and this is of type list",
        "the script wrote a table with no columns",
        'the script wrote two columns named "a"',
        f"'{'é' * 32}' cannot be the name of a column",
        "the script wrote its output twice",
    ]
    assert rows() == [(1, 2**60 + 1, 1), (None, None, 2)]


def test_data_snake_runs_as_main_with_workers_and_may_exit(task, rows):
    text = """\ufeffimport multiprocessing, sys\r
def double(n): return 2 * n\r
if __name__ == "__main__":\r
    with multiprocessing.get_context("spawn").Pool(1) as pool:\r
        OUTPUT_DATA = INPUT_DATA.assign(n=pool.map(double, INPUT_DATA.n.tolist()), arg=sys.argv[1])\r
    sys.exit(0)\r
"""
    task(text, inputs={"in": "SELECT 21 AS n"}, args=["$HOME; 'é'\r\n"])
    assert rows() == [(42, "$HOME; 'é'\r\n")]


def test_a_failure_shows_only_the_scripts_own_frames(db, task):
    heard = []
    with pytest.raises(errors.ScriptFailed) as raised:
        task("OUTPUT_DATA = 1\nprint('so far')\n1 / 0", on_logs=heard.append)
    [logs] = heard
    assert (logs.run_id, logs.stdout) == (raised.value.run_id, "so far\n")
    assert logs.stderr.count('File "') == 1 and 'main.py", line 3' in logs.stderr
    assert raised.value.message == "the script exited with status 1"
    assert db.execute("SELECT state, stdout FROM sto.runs").fetchall() == [("failed", "so far\n")]


def test_datastar_reads_and_writes_tables_of_projects(db, task, rows):
    db.execute('CREATE SCHEMA "My Project"; CREATE TABLE "My Project"."Orders" AS SELECT 1 AS n')
    text = """
        from datastar import *
        from checks import refused
        sandbox = Project.connect_to("my project").get_sandbox()
        sandbox.write_table(sandbox.read_table("orders") + 1, "ORDERS")
        sandbox.write_table(sandbox.read_table("Orders") * 10, "Orders")
        Project.connect_to("public").get_sandbox().write_table(pd.DataFrame({"a": ["b"]}), 'x"; DROP TABLE y; --')
        refused(sandbox.read_table, "SELECT 1")
        refused(Project.connect_to, "nowhere")
        refused(Project.connect_to, "sto")
        refused(Project.connect_to, "pg_catalog")
        refused(Project("PG_CATALOG").get_sandbox().read_table, "pg_authid")
    """
    result = task(text, files=FILES, into=None, reads_any_table=True, writes_any_table=True)
    assert [table.name for table in result.tables] == [
        ("My Project", "Orders"),
        ("public", 'x"; DROP TABLE y; --'),
    ]
    assert (rows('"My Project"."Orders"'), rows('"x""; DROP TABLE y; --"')) == ([(20,)], [("b",)])
    assert result.logs.stdout.splitlines() == [
        "project 'My Project' has no table 'SELECT 1'",
        "schema 'nowhere' does not exist",
        "schema 'sto' is no project",
        *["schema 'pg_catalog' is no project"] * 2,
    ]


def test_a_transformation_reaches_only_its_own_tables(db, task, rows):
    db.execute("CREATE TABLE given AS SELECT 1 AS n; CREATE TABLE other AS SELECT 2 AS n")
    text = """
        from datastar import *
        from checks import refused
        sandbox = Project.connect_to("public").get_sandbox()
        given = sandbox.read_table("given")
        refused(sandbox.read_table, "other")
        refused(sandbox.write_table, given, "other")
        sandbox.write_table(given, "result")
    """
    result = task(text, files=FILES, inputs={"in": "given"}, returns="n text")
    assert result.logs.stdout.splitlines() == [
        'the script may read only its inputs, and "public"."other" is not one',
        'the script may write only its output, and "public"."other" is not that',
    ]
    assert (rows(), rows("other")) == ([("1",)], [(2,)])


def test_a_script_has_only_the_runners_rights(db, task, role_url):
    db.execute("CREATE TABLE private AS SELECT 1 AS n")
    text = "from datastar import *\nProject.connect_to('public').get_sandbox().read_table('private')"
    with (
        psycopg.connect(role_url("sto_user"), autocommit=True) as connection,
        pytest.raises(errors.PermissionDenied, match="permission denied for table private"),
    ):
        task(text, connection=connection, into=None, reads_any_table=True)


def test_declared_columns_are_matched_by_name_and_checked(task, rows, columns):
    text = """
        import pandas as pd
        from checks import refused
        from domomagic import write_dataframe
        refused(write_dataframe, pd.DataFrame({"n": [1], "scor": [1]}))
        refused(write_dataframe, pd.DataFrame({"n": [1], "N": [1]}))
        refused(write_dataframe, pd.DataFrame({"day": ["2024-01-01", "03/02/24"]}))
        refused(write_dataframe, pd.DataFrame({"n": [1.0, 2.0**60], "day": "2024-01-01"}))
        write_dataframe(pd.DataFrame({"DAY": ["2024-01-02", ""], "n": [1e15, None]}))
    """
    options = {"returns": "*, day date, score real", "columns_from": "b", "missing_columns": "null"}
    inputs = {"a": "SELECT 1", "b": "SELECT 1::bigint AS n"}
    result = task(text, files=FILES, inputs=inputs, **options)
    assert [line[:60] for line in result.logs.stdout.splitlines()] == [
        'the script wrote the undeclared column "scor"',
        'the script wrote two columns for "n"',
        "row 2, column \"day\": '03/02/24' is an ambiguous date",
        'row 2, column "n": 1.152921504606847e+18 is an integer of 2^',
    ]
    assert columns() == {"n": "bigint", "day": "date", "score": "real"}
    assert [tuple(map(str, row)) for row in rows()] == [(str(10**15), "2024-01-02", "None"), ("None",) * 3]


def test_a_command_may_start_a_script_with_an_adapter(task, rows):
    files = {"step.py": b"from domomagic import *\nprint('hi')\nwrite_dataframe(read_dataframe())"}
    result = task(command="echo start && python3 step.py", files=files, inputs={"in": "SELECT E'a\\tb' AS t"})
    assert (rows(), result.logs.stdout) == ([("a\tb",)], "start\nhi\n")
