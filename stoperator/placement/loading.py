"""Loads a run's output over the caller's connection, while the scripts still run."""

import json
import select
import time
from typing import Any

import psycopg

from stoperator.engine.records import Record
from stoperator.engine.run import Run
from stoperator.errors import Cancelled, Error

_STAGE = "pg_temp.stoperator_stage"
_LONGEST_WAIT_SECONDS = 0.25
# A COPY holds back cancels and errors while it waits for rows, so it is ended when they pause this long.
_QUIET_SECONDS = 1


def json_text(record: Record) -> str:
    """Without \\u escapes, which a SQL_ASCII database refuses."""
    return json.dumps(record, ensure_ascii=False)


def load(cursor: psycopg.RawCursor[Any], planned: Record, target: Record, run: Run) -> int:
    """Inside a transaction. To its triggers, rules and constraints, the target gets one statement."""
    if run.failure:
        raise run.failure
    if target["create"]:
        cursor.execute(target["create"])
    if target["create"] or (target["takes_copy"] and not _has_triggers(cursor, target["name"])):
        return _copy(cursor, f"{target['copy']} STDIN {planned['copy_options']}", run)
    columns = ", ".join(f"c{n} {column.type}" for n, column in enumerate(run.plan.output))
    cursor.execute(f"CREATE TABLE {_STAGE} ({columns})")
    _copy(cursor, f"COPY {_STAGE} FROM STDIN {planned['copy_options']}", run)
    loaded = cursor.execute(f"{target['insert']} TABLE {_STAGE}").rowcount
    cursor.execute(f"DROP TABLE {_STAGE}")
    return loaded


def _has_triggers(cursor: psycopg.RawCursor[Any], table: str) -> bool:
    """Foreign keys and deferrable constraints count."""
    query = "SELECT relhastriggers FROM pg_catalog.pg_class WHERE oid = $1::text::regclass"
    [(has_triggers,)] = cursor.execute(query, [table])
    return bool(has_triggers)


def _copy(cursor: psycopg.RawCursor[Any], statement: str, run: Run) -> int:
    chunks = _Chunks(cursor, run)
    loaded = 0
    server = select.poll()
    server.register(cursor.connection.pgconn.socket, select.POLLIN)
    while chunks.await_more():
        with cursor.copy(statement) as copy:
            # libpq reports an error only once the COPY ends. If the server sent a notice, another COPY goes on.
            copy.write(chunks.take())
            while not server.poll(0) and chunks.come_within(_QUIET_SECONDS):
                copy.write(chunks.take())
        loaded += cursor.rowcount
    return loaded


class _Chunks:
    def __init__(self, cursor: psycopg.RawCursor[Any], run: Run) -> None:
        self._cursor = cursor
        self._run = run
        self._start = 0
        self._cuts: list[int] = []
        self._is_done = False
        [(seconds,)] = cursor.execute(
            "SELECT extract(epoch FROM current_setting('statement_timeout')::interval)"
        )
        self._deadline = time.monotonic() + float(seconds or "inf")

    def come_within(self, seconds: float) -> bool:
        self._cuts, self._is_done = self._run.output.wait(self._start, 1, seconds)
        if self._run.failure:
            raise self._run.failure
        return bool(self._cuts)

    def await_more(self) -> bool:
        """False after the last. It waits inside statements, since only there does PostgreSQL heed a cancel."""
        started = time.monotonic()
        while (now := time.monotonic()) < self._deadline:
            if self.come_within(0) or self._is_done:
                return bool(self._cuts)
            # Short waits at first, so that a quick script is not kept waiting.
            self._cursor.execute("SELECT pg_sleep($1)", [min((now - started) / 16, _LONGEST_WAIT_SECONDS)])
        raise Cancelled("canceling the run due to statement timeout")

    def take(self) -> bytes:
        start, self._start = self._start, self._cuts[0]
        return self._run.output.read(start, self._start)


def blame_bad_value(cursor: psycopg.RawCursor[Any], planned: Record, run: Run, error: Error) -> bool:
    """If the load failed on a value that PostgreSQL refuses, make that the run's failure."""
    if cursor.connection.broken:
        return False
    [(is_suspect,)] = cursor.execute("SELECT sto._may_be_bad_value($1, $2)", [error.sqlstate, error.datatype])
    if not (is_suspect and run.has_all_input):
        return False
    run.output.arrange_by_column()
    start = 0
    for stop in run.output.wait(0, 0, 0)[0]:
        chunk = run.output.read(start, stop)
        [(found,)] = cursor.execute("SELECT sto._find_bad_value($1, $2)", [json_text(planned), chunk])
        if found:
            run.blame(start, found["row"], found["column"], found["reason"])
            return True
        start = stop
    return False
