"""`into=` writes a result straight into a table."""

import pytest

import stoperator
from stoperator import DataFrame, Script, errors, execute_sql


def doubled(batch):
    return batch.assign(n=batch.n * 2)


def numbers(table):
    return [n for (n,) in execute_sql(f"SELECT n FROM {table} ORDER BY n")]


@pytest.fixture(params=["server", "client", "ordinary role"])
def source(request, database_url, db, role_url):
    db.execute("GRANT CREATE ON SCHEMA public TO PUBLIC")
    url = role_url("sto_user") if request.param == "ordinary role" else database_url
    with stoperator.create_context(url, placement="client" if request.param == "client" else "server"):
        execute_sql("CREATE TABLE t AS SELECT generate_series(1, 2) AS n")
        yield DataFrame("t")


@pytest.mark.parametrize("returns", ["n int", None])
def test_a_table_is_made_appended_to_and_replaced(source, returns):
    assert source.map_batches(doubled, returns, into="u").show_query().endswith('"public"."u"')
    with pytest.raises(errors.InvalidTarget, match="exists"):
        source.map_batches(doubled, returns, into="u")
    execute_sql("CREATE VIEW v AS TABLE u; CREATE INDEX ON u (n)")
    source.map_batches(doubled, returns, into="u", if_exists="append")
    assert numbers("v") == [2, 2, 4, 4]
    DataFrame("u").map_batches(doubled, returns, into="u", if_exists="replace")
    assert numbers("v") == [4, 4, 8, 8]
    assert execute_sql("SELECT count(*) FROM pg_indexes WHERE tablename = 'u'").fetchone() == (1,)


def test_a_script_takes_into_too(source):
    Script(source, script_command="sed s/$/0/", returns="*").execute_script(into="t", if_exists="replace")
    assert numbers("t") == [10, 20]


def test_a_failure_changes_nothing_and_is_logged(source):
    execute_sql("ALTER TABLE t ADD CHECK (n < 4)")
    for function, returns, if_exists, mistake in (
        (lambda batch: 1 / 0, "*", "replace", errors.ScriptFailed),
        (doubled, "*", "replace", errors.DatabaseError),
        (lambda batch: batch / 2, None, "append", errors.BadValue),
        (lambda batch: {"other": 1}, None, "append", errors.InvalidTarget),
    ):
        with pytest.raises(mistake):
            source.map_batches(function, returns, into="t", if_exists=if_exists)
    assert numbers("t") == [1, 2]
    assert execute_sql("SELECT state FROM sto.runs").fetchall() == [("failed",)] * 4
