"""Faults from outside a run. Each strikes many calls at once: every way of calling, in every phase."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path

import psutil
import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from safety.harness import Mark, can_confine, connect, engines, lines, spool_files, value
from support import require, run, wait_until

from stoperator.admin.account import server_account
from stoperator.admin.embedded import EmbeddedServer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ordinary roles need Linux")

# `gate` waits for a lock that the test holds.
SCHEMA = """
    CREATE FUNCTION gate(n int) RETURNS int LANGUAGE sql AS 'SELECT n FROM pg_advisory_xact_lock_shared(1)';
    CREATE TABLE plain (n int);
    CREATE TABLE gated (n int, m int DEFAULT gate(1));
    GRANT ALL ON plain, gated TO PUBLIC"""
# The target, the source, and whether the backend ends up at the gate.
PHASES = {
    "export": (
        "plain",
        "SELECT CASE n WHEN 50000 THEN gate(n) ELSE n END FROM generate_series(1, 99999) n",
        True,
    ),
    "load": ("plain", "SELECT 1", False),
    "stuck load": ("gated", "SELECT 1", True),
}
STUBBORN = "trap '' INT TERM HUP; seq 1000000001 1000130000; sleep 1000"
CLIENT_PROGRAM = """
import sys, psycopg
from stoperator.errors import Error
from stoperator.db.call import Call
from stoperator.placement.client import ClientPlacement
url, target, source, command = sys.argv[1:]
connect = lambda: psycopg.connect(url, autocommit=True)
try:
    ClientPlacement(connect).run_into(connect(), target, Call(source, command, {"returns": "n int", "amps": 1}))
except KeyboardInterrupt:
    sys.exit("57014")
except Error as error:
    sys.exit(error.sqlstate or "lost")
"""


class OwnServer(EmbeddedServer):
    """One that we may restart, and that also listens on the loopback, behind a password."""

    def set_up(self):
        self.password = secrets.token_hex()
        with connect(self.acquire()) as db:
            require(can_confine(db), "ordinary roles need bubblewrap")
            db.execute(SCHEMA)
            db.execute(f"ALTER ROLE postgres PASSWORD '{self.password}'")
            db.execute(f"CREATE ROLE ordinary LOGIN PASSWORD '{self.password}' IN ROLE sto_user")
            db.execute("CREATE DATABASE unconfined TEMPLATE stoperator")
        with connect(self.url("unconfined")) as db:
            db.execute("UPDATE sto._installation SET bubblewrap = NULL")
        self.release()
        (self.data / "pg_hba.conf").write_text(
            "local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._make_socket_folder(server_account(self.data))
        self.control("start")

    def control(self, *action):
        settings = f"-h 127.0.0.1 -p {self.port} -k {self.socket_folder} -c fsync=off"
        pg_ctl = [self.bin / "pg_ctl", "-D", self.data, "-l", self.data / "log.txt", "-o", settings]
        run(*server_account(self.data).prefix, *pg_ctl, *action, cwd="/", check=True)

    def address(self, database="stoperator", user="postgres", **more):
        return make_conninfo(self.url(database, user), port=self.port, password=self.password, **more)


@pytest.fixture(scope="module")
def own():
    home = Path(tempfile.mkdtemp(prefix="sto-", dir="/tmp")).resolve()
    server = OwnServer(home)
    try:
        server.set_up()
        yield server
    finally:
        server.stop()
        shutil.rmtree(home)


class Caller:
    """A call from a program of its own, which has its mark as its application_name."""

    def __init__(self, server, way, phase, client_folder, **settings):
        self.way, self.phase, self.mark = way, phase, Mark()
        target, source, self._stops_at_gate = PHASES[phase]
        self.database = "unconfined" if way == "plain" else "stoperator"
        role = "ordinary" if way in ("ordinary", "client") else "postgres"
        url = server.address(self.database, role, application_name=self.mark.word, **settings)
        command = self.mark.on(STUBBORN)
        if way == "client":
            program = [sys.executable, "-c", CLIENT_PROGRAM, url, target, source, command]
        else:
            call = f"SELECT sto.script_into('{target}', '{source}', $${command}$$, 'n int', amps => 1)"
            program = [server.bin / "psql", "-X", "-v", "VERBOSITY=sqlstate", "-c", call, url]
        variables = {
            "TMPDIR": str(client_folder),
            "PATH": str(Path(shutil.which("bwrap") or "/usr/bin/").parent),
        }
        self.program = subprocess.Popen(program, stderr=subprocess.PIPE, text=True, env=variables)

    def is_in_phase(self, db):
        assert self.program.poll() is None, self.program.stderr.read()
        waits = (
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s AND wait_event = 'advisory'"
        )
        if self._stops_at_gate and not value(db, waits, [self.mark.word]):
            return False
        return self.mark.processes("sleep")

    def error(self):
        return self.program.communicate(timeout=30)[1]


class Calls:
    def __init__(self, server, client_folder):
        self._server, self._client_folder = server, client_folder
        self.callers = []
        self.gates = [connect(server.address(database)) for database in ("stoperator", "unconfined")]
        self.db = self.gates[0]
        for gate in self.gates:
            gate.execute("SELECT pg_advisory_lock(1)")

    def start(self, calls, **settings):
        self.callers = [Caller(self._server, *call, self._client_folder, **settings) for call in calls]

    def reach_their_phases(self):
        for caller in self.callers:
            wait_until(lambda: caller.is_in_phase(self.db))  # noqa: B023

    def signal_backends(self, function):
        calling = "application_name = ANY (%s) AND query !~ '_write_records'"
        self.db.execute(f"SELECT {function}(pid) FROM pg_stat_activity WHERE {calling}", [self._names()])

    def lose_their_processes(self):
        wait_until(lambda: not any(caller.mark.processes() for caller in self.callers))

    def lose_their_files(self):
        wait_until(lambda: not spool_files(self._server) and not list(self._client_folder.iterdir()))

    def fail_with(self, *sqlstates):
        errors = {(caller.way, caller.phase): caller.error() for caller in self.callers}
        assert {
            call: said for call, said in errors.items() if not any(code in said for code in sqlstates)
        } == {}

    def leave_the_database_working(self, *states):
        for database in {caller.database for caller in self.callers}:
            with connect(self._server.address(database)) as db:
                assert lines(db, "cat", "SELECT 1") == ["1"]
                assert value(db, "SELECT (SELECT count(*) FROM plain) + (SELECT count(*) FROM gated)") == 0
                for caller in self.callers:
                    if caller.database == database and caller.way != "client":
                        state = "SELECT state FROM sto.runs WHERE strpos(command, %s) > 0"
                        assert value(db, state, [caller.mark.word]) in states

    def end(self, *sqlstates, states=("cancelled",)):
        self.lose_their_processes()
        self.lose_their_files()
        self.fail_with(*sqlstates)
        self.leave_the_database_working(*states)

    def close(self):
        for caller in self.callers:
            caller.program.kill()
            caller.program.wait()
            caller.program.stderr.close()
        for gate in self.gates:
            gate.close()

    def _names(self):
        return [caller.mark.word for caller in self.callers]


@pytest.fixture
def calls(own, tmp_path):
    with closing(Calls(own, tmp_path)) as made:
        yield made


ON_THE_SERVER = [*product(["superuser", "ordinary"], PHASES), ("plain", "export"), ("plain", "load")]
IN_THE_CLIENT = [("client", "export"), ("client", "load")]
# A quiet client load is many short statements, and one cancel may fall between two.
CANCELLABLE = [*ON_THE_SERVER, ("client", "export"), ("client", "stuck load")]


def test_ctrl_c(calls):
    calls.start(ON_THE_SERVER + IN_THE_CLIENT)
    calls.reach_their_phases()
    for caller in calls.callers:
        caller.program.send_signal(signal.SIGINT)
    calls.end("57014")


def test_pg_cancel_backend(calls):
    calls.start(CANCELLABLE)
    calls.reach_their_phases()
    calls.signal_backends("pg_cancel_backend")
    calls.end("57014")


def test_statement_timeout(calls):
    calls.start([*CANCELLABLE, ("client", "load")], options="-c statement_timeout=2s")
    calls.fail_with("57014")
    calls.lose_their_processes()
    calls.lose_their_files()
    calls.leave_the_database_working("cancelled")


def test_pg_terminate_backend(calls):
    calls.start(ON_THE_SERVER + IN_THE_CLIENT)
    calls.reach_their_phases()
    calls.signal_backends("pg_terminate_backend")
    calls.end("57P01", "lost")


@pytest.mark.parametrize("settings", [{}, {"host": "127.0.0.1"}], ids=["unix", "tcp"])
def test_a_vanished_client(calls, settings):
    calls.start(ON_THE_SERVER, **settings)
    calls.reach_their_phases()
    for caller in calls.callers:
        caller.program.kill()
    calls.end("")


def test_a_killed_client_takes_its_scripts_and_files_along(calls):
    calls.start([("client", "load")])
    calls.reach_their_phases()
    for caller in calls.callers:
        caller.program.kill()
    calls.lose_their_processes()
    calls.lose_their_files()


@pytest.mark.parametrize("victims", ["engine", "keeper", "engine and keeper"])
def test_a_killed_engine(calls, own, victims):
    calls.start(ON_THE_SERVER)
    calls.reach_their_phases()
    keeper, engine = engines(own)
    chosen = [process for name, process in [("keeper", keeper), ("engine", engine)] if name in victims]
    # Stopped first, so that neither can clear up after the other.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in chosen:
            process.send_signal(number)
    calls.lose_their_processes()
    for gate in calls.gates:
        gate.close()
    calls.end("ST501", states=["failed"])
    assert not {keeper, engine} & set(engines(own))


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart(calls, own, mode):
    calls.start(ON_THE_SERVER + IN_THE_CLIENT)
    calls.reach_their_phases()
    before = engines(own)
    own.control("restart", "-m", mode)
    with connect(own.address()) as db:
        assert lines(db, "echo at once") == ["at once"]
    calls.end("57P01", "lost", states=["cancelled", "failed"])
    wait_until(lambda: not set(before) & set(engines(own)))


def test_the_engine_leaves_when_postgresql_stops(own):
    with connect(own.address()) as db:
        lines(db, "true")
    assert len(engines(own)) == 2
    own.control("stop")
    wait_until(lambda: not engines(own))
    own.control("start")


@pytest.mark.parametrize("role", ["postgres", "ordinary"])
def test_a_cancel_at_any_moment_is_a_cancel_and_leaves_nothing(own, role):
    mark = Mark()
    with connect(own.address(user=role)) as connection:
        for command, source in [("cat", "SELECT 1"), ("sleep 1000", None)]:
            for milliseconds in range(2, 70, 5):
                try:
                    with connection.transaction():
                        connection.execute(f"SET LOCAL statement_timeout = {milliseconds}")
                        assert lines(connection, mark.on(command), source) == ["1"]
                except psycopg.errors.QueryCanceled:
                    pass
        wait_until(lambda: not mark.processes() and not spool_files(own))


def test_the_relay_is_a_shell_where_it_can_be_and_otherwise_a_python(own):
    def relays():
        """While a script runs. Its output goes by COPY, so a relay is there throughout."""
        mark = Mark()
        call = thread.submit(connection.execute, into, [mark.on("cat; exec sleep 1000")])
        [script] = wait_until(lambda: mark.processes("sleep"))
        found = wait_until(lambda: [child.cmdline()[1:2] for child in backend.children()])
        script.kill()
        assert "killed" in str(call.exception(30)).lower()
        assert lines(connection, "cat", "SELECT generate_series(1, 3)") == ["1", "2", "3"]
        return found

    into = "SELECT sto.script_into('pg_temp.t', 'SELECT 1 AS n', %s, amps => 1)"
    with connect(own.address()) as connection, ThreadPoolExecutor(1) as thread:
        backend = psutil.Process(connection.info.backend_pid)
        lines(connection, "true")
        assert relays() == [["-c"]]
        for pipe in own.data.glob("pgsql_tmp_stoperator/*.requests"):
            pipe.unlink()
        assert relays() == [["-IS"]]
    engines(own)[0].terminate()
    wait_until(lambda: not engines(own))


def test_a_cancel_that_misses_the_relay_still_counts(own):
    mark = Mark()
    with connect(own.address()) as connection, ThreadPoolExecutor(1) as thread:
        call = thread.submit(lines, connection, mark.on("sleep 1000"), None)
        wait_until(mark.processes)
        # To the backend alone, and not to its process group.
        os.kill(connection.info.backend_pid, signal.SIGINT)
        assert isinstance(call.exception(30), psycopg.errors.QueryCanceled)
        assert lines(connection, "sleep 2.2; cat", "SELECT 1") == ["1"]


@pytest.mark.parametrize("role", ["postgres", "ordinary"])
def test_a_backend_may_die_at_any_moment(own, role):
    mark = Mark()
    with connect(own.address()) as db:
        lines(db, "true")
        for milliseconds in range(10, 130, 20):
            with connect(own.address(user=role)) as victim:
                terminate = f"SELECT pg_terminate_backend({victim.info.backend_pid})"
                killer = threading.Timer(milliseconds / 1000, db.execute, [terminate])
                killer.start()
                with pytest.raises(psycopg.OperationalError):
                    lines(victim, mark.on("cat; sleep 1000"), "SELECT 1")
                killer.join()
        wait_until(lambda: not mark.processes() and not spool_files(own))
        assert lines(db, "echo alive") == ["alive"]
