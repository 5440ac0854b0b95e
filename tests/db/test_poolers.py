"""Through a real PgBouncer."""

import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pandas as pd
import psycopg
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from support import ROOT, STOPERATOR, require, wait_until

from stoperator import DataFrame, Job, Script, SetupError, create_context, execute_sql
from stoperator.admin.account import server_account
from stoperator.admin.doctor import examine
from stoperator.admin.install import install
from stoperator.admin.uninstall import uninstall
from stoperator.db import parallel_export, poolers
from stoperator.db.call import Call
from stoperator.db.connection import open_connection
from stoperator.placement.server.caller import ServerPlacement

PGBOUNCER = shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
REFUSAL = r"(?s)transaction or statement mode.*direct address"
LEFTOVERS = """
    SELECT name || '=' || setting FROM pg_settings
    WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
    UNION ALL SELECT name FROM unnest('{sto._amps,sto._types,sto.dialect}'::text[]) AS name
        WHERE current_setting(name, true) <> ''
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT statement FROM pg_cursors
    UNION ALL SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
"""


@pytest.fixture
def pooled(server, database_url):
    """Starts a PgBouncer with these settings, and gives a URL's counterpart through it."""
    require(PGBOUNCER, "needs pgbouncer")
    account = server_account(server.data)

    def start(mode, url=database_url, **settings):
        target = conninfo_to_dict(url)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        settings = {"pool_mode": mode, "unix_socket_dir": folder, "auth_type": "any"} | settings
        lines = ["[databases]", f"{target['dbname']} = {make_conninfo(**target)}", "[pgbouncer]"]
        (folder / "ini").write_text("\n".join([*lines, *(f"{k} = {v}" for k, v in settings.items())]))
        account.own(folder)
        process = stack.enter_context(subprocess.Popen([*account.prefix, PGBOUNCER, "-q", folder / "ini"]))
        stack.callback(process.kill)
        through = make_conninfo(url, host=str(folder), port=6432)
        wait_until(lambda: process.poll() or psycopg.pq.PGconn.ping(through.encode()) == psycopg.pq.Ping.OK)
        return through

    with ExitStack() as stack:
        yield start


def client(url):
    return psycopg.connect(url, autocommit=True, prepare_threshold=None)


@contextmanager
def busy_clients(url, count):
    is_over = threading.Event()

    def work():
        with client(url) as connection:
            while not is_over.is_set():
                assert connection.execute(LEFTOVERS).fetchall() == []

    with ThreadPoolExecutor(count + 1) as pool:
        workers = [pool.submit(work) for _ in range(count)]
        try:
            yield
        finally:
            is_over.set()
        for worker in workers:
            worker.result()


@pytest.mark.parametrize("others", [0, 3])
@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("transaction", {}),
        ("transaction", {"server_round_robin": 1}),
        ("transaction", {"default_pool_size": 1}),
        ("transaction", {"server_reset_query_always": 1}),
        ("statement", {}),
    ],
    ids=str,
)
def test_a_pooler_that_shares_backends_is_always_refused(pooled, mode, settings, others):
    url = pooled(mode, **settings)
    with ThreadPoolExecutor(3) as pool, client(url) as first, client(url) as second, client(url) as third:
        # Fills the pool, so that it has idle backends to choose from.
        list(pool.map(lambda connection: connection.execute("SELECT pg_sleep(0.02)"), [first, second, third]))
    with busy_clients(url, others):
        for _ in range(15):
            with pytest.raises(SetupError, match=REFUSAL):
                open_connection(url)


def test_other_clients_cannot_make_a_shared_backend_look_like_ours(pooled, monkeypatch):
    """Before each visit, they put on top of the pool the backend that this connection had last time."""
    url, visit, backends = pooled("transaction"), poolers._visit, {}

    def arranged_visit(connection):
        with client(url) as first, client(url) as second:
            pids = {
                other.execute("BEGIN").execute("SELECT pg_backend_pid()").fetchone()[0]: other
                for other in (first, second)
            }
            wanted = backends.setdefault(connection, max(pids) if backends else min(pids))
            for pid in sorted(pids, key=wanted.__eq__):
                pids[pid].execute("COMMIT")
        found = visit(connection)
        assert found.backend == wanted
        return found

    monkeypatch.setattr(poolers, "_visit", arranged_visit)
    with pytest.raises(SetupError, match=REFUSAL):
        open_connection(url)
    assert len(backends) == 1 + poolers._ATTEMPTS


def test_every_way_in_is_refused_and_leaves_nothing(pooled, cli, db, tmp_path):
    url = pooled("transaction", default_pool_size=1)
    (tmp_path / "job.toml").write_text('name = "one"\n[[task]]\nname = "one"\nsql = "SELECT 1"\ninto = "one"')
    commands = (
        "install, uninstall, doctor, demo, run true, runs, replay 0, sql -c SELECT, worker --once, job list,"
        " job run one, job create job.toml, files list, files install job.toml, env list, env create one six"
    )
    for command in commands.split(","):
        done = cli(*command.split(), "--url", url, cwd=tmp_path)
        assert (done.returncode, "direct address" in done.stderr) == (1, True), (command, done.stderr)
    engine = sqlalchemy.create_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(url))
    for arguments in ({"url": url, "dialect": "teradata"}, conninfo_to_dict(url), {"tdsqlengine": engine}):
        with pytest.raises(SetupError, match=REFUSAL):
            create_context(**arguments)
    with client(url) as other:
        assert other.execute(LEFTOVERS).fetchall() == []


def test_connections_are_opened_in_one_place():
    sources = (ROOT / "stoperator").rglob("*.py")
    assert [path.name for path in sources if "psycopg.connect" in path.read_text()] == ["connection.py"]


def test_a_session_pooler_serves_everything(pooled, new_database):
    url = pooled("session", new_database(installed=False))
    install(url)
    connection, *_, last = examine(url)
    assert (connection.text.endswith("pooler in session mode, or a proxy"), last.link) == (
        True,
        "confinement",
    )
    for placement in ("server", "client"):
        with create_context(url, placement=placement):
            result = Script(pd.DataFrame({"n": [7]}), script_command="cat", returns="n int").execute_script()
            assert result.to_pandas().n.tolist() == [7]
    with create_context(url):
        Job("one").add_task("one", sql="SELECT 'é' AS word", into="one").execute()
        assert DataFrame("one").to_pandas().word.tolist() == ["é"]
    assert uninstall(url, force=True).was_installed


def test_progress_is_heard_through_a_session_pooler(pooled):
    url, heard = pooled("session"), []
    with open_connection(url) as connection:
        call = Call("SELECT 1", "sleep 1.5; cat", {"returns": "n int", "amps": 1})
        ServerPlacement(lambda: open_connection(url)).run_into(connection, "pg_temp.t", call, heard.append)
    assert heard


def test_a_session_pooler_is_never_refused_beside_busy_clients(pooled, monkeypatch):
    monkeypatch.setattr(poolers, "_TRUSTED_SECONDS", 0)
    url = pooled("session")
    with busy_clients(url, 3):
        for _ in range(15):
            with open_connection(url) as connection:
                assert not poolers.is_direct(connection)


def test_a_session_pooler_with_one_backend_left(pooled, monkeypatch):
    monkeypatch.setattr(poolers, "_QUEUED_SECONDS", 0.05)
    with create_context(pooled("session", default_pool_size=1)):
        assert execute_sql("SELECT 1").fetchone() == (1,)


def test_a_plain_proxy_is_direct_and_needs_no_second_connection(database_url):
    target = conninfo_to_dict(database_url)

    def relay():
        with listener.accept()[0] as near, socket.socket(socket.AF_UNIX) as far, suppress(ConnectionError):
            listener.close()
            far.connect(f"{target['host']}/.s.PGSQL.{target['port']}")
            while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if ready is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        url = make_conninfo(database_url, host="127.0.0.1", port=listener.getsockname()[1], sslmode="disable")
        pool.submit(relay)
        assert next(examine(url)).text.endswith(": direct")


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize("is_superuser", [True, False])
def test_plain_sql_works_and_leaves_nothing(pooled, db, database_url, role_url, mode, is_superuser):
    db.execute("SELECT sto.create_operator('echo', 'cat', returns => 'n int')")
    db.execute(
        "CREATE TABLE t (n int); GRANT ALL ON t TO PUBLIC; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO PUBLIC"
    )
    url = pooled(mode, database_url if is_superuser else role_url("sto_user"), default_pool_size=2)

    def call(n):
        source = f"'SELECT {n} AS n'"
        with client(url) as connection:
            for form in (
                f"sto.script({source}, 'cat') AS t(n int)",
                f"sto.script_as(NULL::t, {source}, 'cat')",
                f"echo({source})",
            ):
                assert connection.execute(f"SELECT * FROM {form}").fetchall() == [(n,)]
            connection.execute(f"SELECT sto.script_into('t', {source}, 'cat')")
            with pytest.raises(psycopg.DatabaseError, match="status 3"):
                connection.execute(f"SELECT sto.script_into('t', {source}, 'cat; exit 3')")

    with busy_clients(url, 1), ThreadPoolExecutor(2) as pool:
        list(pool.map(call, [1, 2]))
    assert db.execute("SELECT n FROM t ORDER BY n").fetchall() == [(1,), (2,)]


def test_psql_works(pooled, cli):
    query = "SELECT * FROM sto.script('SELECT 7', 'cat') AS t(n int)"
    assert cli("psql", "--url", pooled("transaction"), "-XAtc", query, env={}).stdout == "7\n"


def test_a_job_submitted_through_a_transaction_pooler_wakes_a_worker_behind_a_session_pooler(
    pooled, context, db
):
    Job("one").add_task("one", sql="SELECT 1").create()
    command = [STOPERATOR, "worker", "--url", pooled("session")]
    with subprocess.Popen(command) as worker, client(pooled("transaction")) as caller:
        try:
            wait_until(lambda: caller.execute("SELECT FROM sto.workers WHERE state = 'idle'").rowcount)
            for count in (1, 2):
                caller.execute("SELECT sto.submit_job('one')")
                done = "SELECT FROM sto.job_runs WHERE state = 'succeeded'"
                wait_until(lambda n=count, done=done: db.execute(done).rowcount == n, 10)
        finally:
            worker.terminate()


def test_a_large_source_takes_no_more_of_a_poolers_backends(pooled, db, monkeypatch):
    """A further connection would wait for one until the pooler gave up."""
    monkeypatch.setattr(parallel_export, "LEAST_BYTES", 1000)
    monkeypatch.setattr(parallel_export, "PART_BYTES", 10_000)
    db.execute("CREATE TABLE big AS SELECT generate_series(1, 5000) AS n")
    with create_context(pooled("session", default_pool_size=1, query_wait_timeout=0)):
        assert len(DataFrame("big").to_pandas()) == 5000
