"""Finds what a call leaves behind, and holds the fixtures that the tests of failures share."""

import json
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest
from support import unique, wait_until

from stoperator.engine.launch.bubblewrap import why_unusable
from stoperator.placement.server.relay import engine_name

HOLD_40MB = "python3 -Sc 'import time; held = b\"x\" * (40 << 20); time.sleep(1000)'"


def connect(url, **options):
    return psycopg.connect(url, autocommit=True, **options)


def value(connection, query, parameters=None):
    return connection.execute(query, parameters).fetchone()[0]


def lines(connection, command, source=None, **options):
    """What one instance prints."""
    options = {"amps": 1, "delimiter": "\x01"} | options
    named = "".join(f", {name} => %s" for name in options)
    query = f"SELECT * FROM sto.script_as(NULL::text, %s, %s{named})"
    return [line for (line,) in connection.execute(query, [source, command, *options.values()])]


def request(connection, command="echo 1", source=None, **changes):
    """The planner's request, with any part forged."""
    planned = "SELECT sto._plan('public', %s, %s, returns => 'n int', amps => 1)->'request'"
    return json.dumps(value(connection, planned, [source, command]) | changes)


@contextmanager
def limits(db, **values):
    try:
        for name, limit in values.items():
            db.execute("SELECT sto.set_limit(%s, %s)", [name, str(limit)])
        yield
    finally:
        for name in values:
            db.execute("SELECT sto.set_limit(%s, NULL)", [name])


@contextmanager
def bubblewrap_at(db, path):
    installed = value(db, "SELECT bubblewrap FROM sto._installation")
    db.execute("UPDATE sto._installation SET bubblewrap = %s", [path])
    try:
        yield
    finally:
        db.execute("UPDATE sto._installation SET bubblewrap = %s", [installed])


def can_confine(db):
    return why_unusable(value(db, "SELECT bubblewrap FROM sto._installation")) is None


class Mark:
    """Tags a command, so that its processes are found even after they have lost their parents."""

    def __init__(self):
        self.word = unique("mark")
        self._older = set(psutil.process_iter())

    def on(self, command):
        return f"export MARK={self.word}\n{command}"

    def processes(self, name=None):
        found = []
        for process in set(psutil.process_iter()) - self._older:
            with suppress(psutil.Error):
                if name not in (None, process.name()):
                    continue
                words = process.cmdline()
                is_shell = words[:1] and Path(words[0]).name in ("bwrap", "bash")
                if (is_shell and self.word in "".join(words)) or process.environ().get("MARK") == self.word:
                    found.append(process)
        return found


def engines(server):
    """The resident processes: the keeper, then the engine. Another Python, as some tests install, has its own."""
    command = ["stoperator.placement.server.resident", engine_name(sys.executable)]
    parents = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_resident = process.cmdline()[-2:] == command
            if is_resident and server.data.samefile(process.cwd()):
                parents[process] = process.parent()
    return sorted(parents, key=lambda process: parents[process] in parents)


def spool_files(server):
    """Named ones, and those that the engine holds open without a name."""
    runs = server.data / "pgsql_tmp_stoperator" / "runs"
    found = list(runs.glob("*"))
    for process in engines(server):
        with suppress(OSError):
            found += [
                path
                for fd in Path(f"/proc/{process.pid}/fd").iterdir()
                if runs in (path := fd.readlink()).parents
            ]
    return found


class Checked:
    """An operator whose every call must leave no process and no file, and a connection that works."""

    def __init__(self, operator, db, server, client_folder):
        self.db = db
        self.run_into = operator.run_into
        self.execute = operator.execute
        self._operator = operator
        self._server = server
        self._client_folder = client_folder

    def rows(self, source, command, **options):
        mark = Mark()
        try:
            return self._operator.rows(source, mark.on(command), **options)
        finally:
            wait_until(lambda: not mark.processes())
            wait_until(lambda: not spool_files(self._server))
            assert [path for path in self._client_folder.iterdir() if "-files-" not in path.name] == []
            assert self._operator.rows("SELECT 7", "cat") == [(7,)]

    def error(self, kind, source, command, **options):
        with pytest.raises(kind) as raised:
            self.rows(source, command, **{"returns": "n int", "amps": 1} | options)
        assert raised.type is kind
        return raised.value


# For what the planner and the load decide. Docker and Dask share both with client placement.
DATABASE_WAYS = pytest.mark.parametrize("way", ["superuser", "ordinary", "client"], indirect=True)
# For how a process is measured, which the placement has no part in.
EACH_LAUNCHER_ONCE = pytest.mark.parametrize(
    ("way", "checked"),
    [("superuser", "confined"), ("docker", "confined"), ("superuser", "plain")],
    indirect=True,
)
# Each way of tests/behaviour/conftest.py, and one more without confinement.
EVERY_LAUNCHER = pytest.mark.parametrize(
    ("way", "checked"),
    [
        ("superuser", "confined"),
        ("ordinary", "confined"),
        ("client", "confined"),
        ("docker", "confined"),
        ("dask", "confined"),
        ("superuser", "plain"),
    ],
    indirect=True,
)


@pytest.fixture
def checked(request, operator, server, shared_database, tmp_path, monkeypatch):
    db = shared_database.db
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    installed = value(db, "SELECT bubblewrap FROM sto._installation")
    with bubblewrap_at(db, None if request.param == "plain" else installed):
        yield Checked(operator, db, server, tmp_path)
