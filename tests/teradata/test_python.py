"""Teradata's statements through execute_sql and DataFrame.from_query."""

from datetime import date
from decimal import Decimal

import pandas as pd
import pytest

from stoperator import DataFrame, UntranslatableSql, copy_to_sql, create_context, execute_sql
from stoperator.teradata.recognition import is_teradata

SHOUT = "SELECT * FROM SCRIPT(ON people SCRIPT_COMMAND('sh ./Alice/shout.sh') RETURNS('Said VARCHAR(9)'))"


@pytest.mark.parametrize("placement", ["server", "client"])
def test_a_notebook(td, shared_url, tmp_path, placement):
    (tmp_path / "100%s.sh").write_text("tr a-z A-Z")
    with create_context(shared_url, placement=placement) as context:
        execute_sql("CREATE SCHEMA alice")
        copy_to_sql(pd.DataFrame({"Name": ["ann"]}), "People")
        context.execute("SET SESSION SEARCHUIFDBPATH = Alice;")
        execute_sql("CALL SYSUIF.REMOVE_FILE('100%', 1)", ignore_errors="ST102")
        context.execute(f"CALL SYSUIF.INSTALL_FILE('100%', 'shout.sh', 'cz!{tmp_path}/100%s.sh');")
        assert execute_sql(SHOUT).fetchall() == [("ANN",)]
        assert context.execute(f"{SHOUT} WHERE said LIKE 'a%'").scalar() == "ANN"
        frame = DataFrame.from_query(SHOUT + "; -- done")
        execute_sql(
            f"CREATE MULTISET TABLE kept AS ({SHOUT}) WITH DATA; SET SESSION SEARCHUIFDBPATH = public"
        )
        assert frame.to_pandas()["said"].tolist() == DataFrame("kept").to_pandas()["said"].tolist() == ["ANN"]


def test_parameters_reach_inside_the_on_clause(td, shared_url):
    values = ["it's %s ? \\ $on1$", -3, Decimal("1.50"), 0.1, date(2024, 2, 3), None, b"\0\xff"]
    query = (
        "SELECT * FROM SCRIPT(ON (SELECT ?, ?, ?, ?, ?, ?, ?) SCRIPT_COMMAND('cat # ?')) WHERE column2 = 0-?"
    )
    with create_context(shared_url):
        assert execute_sql(query, [*values, 3]).fetchall() == [tuple(values)]
        with pytest.raises(UntranslatableSql, match="7 parameters are given for 8 markers"):
            execute_sql(query, values)


def test_errors(td, shared_url):
    with create_context(shared_url):
        with pytest.raises(UntranslatableSql) as caught:
            DataFrame.from_query("SELECT *\nFROM SCRIPT(ON absent SCRIPT_COMMAND('cat'))")
        assert (caught.value.line, caught.value.column, caught.value.sqlstate) == (2, 16, "42P01")
        with pytest.raises(UntranslatableSql, match="one query"):
            DataFrame.from_query("CALL SYSUIF.REMOVE_FILE('a', 1)")


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 'SCRIPT(SCRIPT_COMMAND(''x''))', $a$ CALL SYSUIF.X() $a$, E'\\' hashamp()'",
        "SELECT 1 /* /* */ SET SESSION SEARCHUIFDBPATH = a */ -- HASHAMP()",
        'CREATE TABLE script (script_command text, "hashamp" int)',
        "INSERT INTO script (script_command) VALUES ('x')",
        "SELECT sto.hashamp(), sysuif.x FROM sysuif",
        "CREATE FUNCTION hashrow(int) RETURNS int RETURN 1",
        "CREATE DATABASE a",
    ],
)
def test_postgresql_is_not_taken_for_teradata(statement):
    assert not is_teradata(statement)
