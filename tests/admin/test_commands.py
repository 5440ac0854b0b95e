import signal
import subprocess
import sys
from importlib.metadata import version

import psutil
from psycopg.conninfo import conninfo_to_dict
from support import STOPERATOR, run, wait_until

from stoperator.admin.locks import lock_out_administrators


def test_arguments_input_and_exit_status_pass_through(cli, role_url):
    assert cli("psql", "-XAt", "--set", "word=hello", input="SELECT :'word'").stdout == "hello\n"
    assert cli("psql", "-X", "-v", "ON_ERROR_STOP=1", input="SELECT 1/0").returncode == 3
    user = conninfo_to_dict(role_url())["user"]
    assert cli("psql", "-XAt", "-U", user, "-c", "SELECT user").stdout == f"{user}\n"


def test_ctrl_c_cancels_the_query_and_the_password_stays_out_of_sight(database_url, db):
    url = f"{database_url}&password=sesame&keepalives=1"
    command = [STOPERATOR, "psql", "--url", url, "-Xc", "SELECT pg_sleep(60)"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as psql:
        sleeping = (
            "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
        )
        wait_until(lambda: db.execute(sleeping).rowcount)
        assert "sesame" not in " ".join(psutil.Process(psql.pid).cmdline())
        psql.send_signal(signal.SIGINT)
        assert "canceling statement due to user request" in psql.communicate()[1]


def test_the_embedded_server_lives_as_long_as_psql(own, made, stoperator):
    assert (
        stoperator("psql", "-XAt", input="SELECT pg_sleep(0.3); SELECT 'still up'").stdout == "\nstill up\n"
    )
    wait_until(lambda: own.status().pid is None)


def test_errors_are_plain_and_cannot_steer_the_terminal(stoperator):
    result = stoperator("psql", "--url", "[red]\x1b[2J")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: the database URL is malformed\n")
    assert "[red]\\x1b[2J" in result.stderr


def test_ctrl_c_ends_our_own_commands_quietly(database_url, db):
    with db.transaction():
        lock_out_administrators(db)
        command = [STOPERATOR, "install", "--url", database_url]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
            wait_until(lambda: db.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
            waiting.send_signal(signal.SIGINT)
            assert (waiting.communicate()[1].strip(), waiting.returncode) == ("", 130)


def test_the_version_is_shown(cli):
    assert cli("--version", check=True).stdout == f"stoperator {version('stoperator')}\n"


def test_help_loads_no_heavy_library():
    imports = run(sys.executable, "-X", "importtime", "-m", "stoperator", "--help", check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert loaded.isdisjoint({"duckdb", "numpy", "pandas", "psycopg", "pyarrow", "rattler", "sqlalchemy"})
