"""Managed PostgreSQL: no superuser, no CREATEROLE, and no engine on the server."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from support import STOPERATOR, run, unique, wait_until

import stoperator
from stoperator import DataFrame, Script, errors


@pytest.fixture
def managed_url(server, new_database):
    admin_url, role = new_database(installed=False), unique("managed")
    database = conninfo_to_dict(admin_url)["dbname"]
    with psycopg.connect(admin_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN; GRANT CREATE ON DATABASE {database} TO {role}")
    url = server.url(database, role)
    installed = run(STOPERATOR, "install", "--client-only", "--url", url)
    assert installed.returncode == 0, installed.stderr
    with psycopg.connect(url, autocommit=True) as own:
        own.execute(f"CREATE SCHEMA {role}")
    return url


def test_the_whole_client_works_with_only_create_on_the_database(managed_url, tmp_path):
    (tmp_path / "sum.awk").write_text('{ total += $2 } END { print $1 "\\t" total }')
    with stoperator.create_context(managed_url):
        stoperator.copy_to_sql(pd.DataFrame({"k": [1, 1, 2], "n": [3, 4, 5]}), "numbers")
        stoperator.install_file("sum", tmp_path / "sum.awk")
        numbers = DataFrame("numbers")
        script = Script(numbers, script_command="awk -f sum.awk", returns="*", data_partition_column="k")
        assert script.execute_script().sort("k").to_pandas().to_numpy().tolist() == [[1, 7], [2, 5]]
        assert (script.last_run.placement, script.last_run.rows_in) == ("client", 3)
        largest = numbers.groupby("k").apply(lambda group: group.nlargest(1, "n"))
        assert largest.sort("k").to_pandas().to_numpy().tolist() == [[1, 4], [2, 5]]
        with pytest.raises(errors.Error, match="needs server placement"):
            script.execute_script("VIEW")
        with pytest.raises(errors.ClientOnly, match="no engine"):
            stoperator.execute_sql("SELECT sto.script_into('copy', 'numbers', 'cat')")
    printed = run(
        STOPERATOR,
        "run",
        "--url",
        managed_url,
        "--source",
        "numbers",
        "--amps",
        "1",
        "--format",
        "csv",
        "cat",
    )
    assert printed.stdout == "k,n\n1,3\n1,4\n2,5\n"


def test_the_owner_has_user_environments_without_any_role_of_ours(managed_url, tmp_path, monkeypatch):
    monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path))
    (tmp_path / "note").write_text("kept")
    with stoperator.create_context(managed_url) as context:
        environment = stoperator.create_env("own")
        environment.install_file(tmp_path / "note")
        assert environment.files["File"].tolist() == ["note"]
        stoperator.remove_env("own")
        assert context.execute("SELECT to_regnamespace('env_own')").scalar() is None


def test_server_placement_that_is_asked_for_is_not_replaced(managed_url):
    with stoperator.create_context(managed_url, placement="server"), pytest.raises(errors.ClientOnly):
        Script(script_command="true", returns="n int").execute_script()


def test_a_context_opens_for_a_role_that_may_run_no_script(new_database, role_url):
    for url in (new_database(installed=False), role_url("sto_monitor")):
        with stoperator.create_context(url) as context:
            assert context.execute("SELECT 1").scalar() == 1


def test_a_server_installation_can_become_client_only(cli):
    assert cli("install", "--client-only").returncode == 0
    call = ["--returns", "n int", "--amps", "1", "--format", "csv", "echo 1"]
    assert cli("run", "--network", *call).stdout == "n\n1\n"
    assert "has no engine" in cli("run", "--placement", "server", *call).stderr


def test_the_user_grants_things_in_the_call(database_url, tmp_path):
    (tmp_path / "note").write_text("read\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = f"""cat {tmp_path}/note; echo $TOKEN; echo "using $TOKEN" >&2
            (: </dev/tcp/127.0.0.1/{listener.getsockname()[1]}) 2>/dev/null && echo reached; true"""
        grants = {"network": True, "read_folders": [tmp_path], "secrets": {"TOKEN": "hunter2"}}
        granted = Script(script_command=command, returns="line text", amps=1, **grants)
        with stoperator.create_context(database_url, placement="client"):
            assert granted.execute_script().to_pandas().line.tolist() == ["read", "hunter2", "reached"]
            assert granted.last_run.stderr == "using [secret]\n"
            plain = Script(script_command=command, returns="line text", amps=1)
            assert plain.execute_script().to_pandas().line.isna().tolist() == [True]
        with (
            stoperator.create_context(database_url),
            pytest.raises(errors.ConflictingOptions, match="authorization"),
        ):
            granted.execute_script()


def test_the_command_line_grants_them_too(cli, tmp_path):
    call = [
        "run",
        "--placement",
        "client",
        "--returns",
        "n int",
        "--amps",
        "1",
        "--write-folder",
        tmp_path,
        "--secret",
        "TOKEN",
    ]
    assert cli(*call, f"echo $TOKEN > {tmp_path}/out", env={"TOKEN": "t"}).returncode == 0
    assert (tmp_path / "out").read_text() == "t\n"
    assert "TOKEN is not set" in cli(*call, "true").stderr


def test_another_session_can_cancel_a_quiet_script(db, database_url):
    with stoperator.create_context(database_url, placement="client"), ThreadPoolExecutor() as threads:
        [(backend,)] = stoperator.execute_sql("SELECT pg_backend_pid()")
        call = threads.submit(Script(script_command="sleep 100", returns="n int", amps=1).execute_script)
        cancel = (
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE pid = %s AND query LIKE '%%pg_sleep%%'"
        )
        wait_until(lambda: db.execute(cancel, [backend]) and call.done())
        assert isinstance(call.exception(), errors.Cancelled)


def test_the_run_of_a_client_that_died_does_not_stay_running(db):
    db.execute(
        """SELECT sto._write_records(sto._ticket(), gen_random_uuid(), '{"state": "running"}', '[]')"""
    )
    assert db.execute("SELECT state FROM sto.runs").fetchall() == [("running",)]
    db.execute("UPDATE sto._run_records SET updated_at = now() - interval '1 hour'")
    assert db.execute("SELECT state, ended_at < now() FROM sto.runs").fetchall() == [("cancelled", True)]
