"""Loads a run's output over the caller's connection, while the scripts still run."""

from __future__ import annotations

import json
import math
import select
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from stoperator.db.copy import send
from stoperator.db.planner import CallPlan, Cursor, Target
from stoperator.db.read_only import Consume, consume_rows
from stoperator.db.rows import declared
from stoperator.db.settings import statement_seconds
from stoperator.engine.run import EngineRun
from stoperator.errors import Cancelled, Error
from stoperator.guest.codec import rows

_STAGE = "pg_temp.stoperator_stage"
_LONGEST_WAIT_SECONDS = 0.25
_BATCH_CHUNKS = 8
# A COPY holds back cancels and errors while it waits for rows, so it is ended when they pause this long.
_QUIET_SECONDS = 1


def load(cursor: Cursor, plan: CallPlan, target: Target, run: EngineRun) -> int:
    """Needs a transaction. A target with triggers or rules is loaded in one statement, by way of a temporary table."""
    if run.failure:
        raise run.failure
    target = target.created(cursor)
    if target.takes_copy and not _has_triggers(cursor, target.name):
        return _copy(cursor, f"{target.copy} STDIN", plan, run)
    columns = ", ".join(f"c{n} {column.type}" for n, column in enumerate(plan.output))
    cursor.execute(f"CREATE TABLE {_STAGE} ({columns})")
    _copy(cursor, f"COPY {_STAGE} FROM STDIN", plan, run)
    loaded = cursor.execute(f"{target.insert} TABLE {_STAGE}").rowcount
    cursor.execute(f"DROP TABLE {_STAGE}")
    return loaded


def parse(cursor: Cursor, plan: CallPlan, consume: Consume, run: EngineRun) -> int:
    """Like `load`, with no table: `consume` gets the rows a batch at a time, and at least once."""
    if run.failure:
        raise run.failure
    run.arrange_by_column()
    [(query,)] = cursor.execute(
        "SELECT sto._parse_query($1, 'SELECT pg_catalog.unnest($1::pg_catalog.bytea[])')", [plan.json]
    )
    columns, chunks = declared(plan.output_columns), _Chunks(cursor, run)
    count = consume_rows(cursor.connection, query, [[]], columns, consume)
    while chunks.await_more():
        count += consume_rows(cursor.connection, query, [chunks.take_batch()], columns, consume)
    return count


def _has_triggers(cursor: Cursor, table: str) -> bool:
    """Foreign keys and deferrable constraints count."""
    query = "SELECT relhastriggers FROM pg_catalog.pg_class WHERE oid = $1::text::regclass"
    [(has_triggers,)] = cursor.execute(query, [table])
    return bool(has_triggers)


def _copy(cursor: Cursor, statement: str, plan: CallPlan, run: EngineRun) -> int:
    chunks = _Chunks(cursor, run)
    loaded = 0
    server = select.poll()
    server.register(cursor.connection.pgconn.socket, select.POLLIN)
    while chunks.await_more():
        is_binary = chunks.is_binary
        with cursor.copy(f"{statement} {f'({rows.BINARY})' if is_binary else plan.load_options}") as copy:
            for block in rows.framed(chunks.while_alike(server), rows.BINARY if is_binary else rows.AS_TEXT):
                send(copy, block)
        loaded += cursor.rowcount
    return loaded


class _Chunks:
    def __init__(self, cursor: Cursor, run: EngineRun) -> None:
        self._cursor = cursor
        self._run = run
        self._start = 0
        self._cuts: list[int] = []
        self._is_done = False
        self._deadline = time.monotonic() + (statement_seconds(cursor.connection) or math.inf)

    def come_within(self, seconds: float) -> bool:
        self._cuts, self._is_done = self._run.output.wait(self._start, 1, seconds)
        if self._run.failure:
            raise self._run.failure
        return bool(self._cuts)

    def await_more(self) -> bool:
        """Waits for another chunk, and gives False if none will come."""
        self.await_that(lambda: self.come_within(0) or self._is_done)
        return bool(self._cuts)

    def await_that(self, is_over: Callable[[], bool]) -> None:
        """Waits inside pg_sleep, since only there does PostgreSQL heed a cancel."""
        started = time.monotonic()
        while (now := time.monotonic()) < self._deadline:
            if is_over():
                return
            # Short waits at first, so that a quick script is not kept waiting.
            self._cursor.execute("SELECT pg_sleep($1)", [min((now - started) / 16, _LONGEST_WAIT_SECONDS)])
        raise Cancelled("canceling the run due to statement timeout")

    @property
    def is_binary(self) -> bool:
        return self._cuts[0] <= self._run.output.binary_size

    def while_alike(self, server: select.poll) -> Iterator[bytes]:
        """libpq reports an error only once the COPY ends. If the server has sent a notice, another COPY goes on."""
        is_binary = self.is_binary
        yield self._take()
        while not server.poll(0) and self.come_within(_QUIET_SECONDS) and self.is_binary == is_binary:
            yield self._take()

    def take_batch(self) -> list[bytes]:
        cuts = [self._start, *self._cuts[:_BATCH_CHUNKS]]
        self._start = cuts[-1]
        return [self._run.output.read(start, stop) for start, stop in pairwise(cuts)]

    def _take(self) -> bytes:
        start, self._start = self._start, self._cuts[0]
        return self._run.output.read(start, self._start)


def settle_doubts(cursor: Cursor, plan: CallPlan, run: EngineRun) -> None:
    """Has PostgreSQL try the values that only it can judge, until the run has ended."""
    if run.plan.has_doubts:
        _Chunks(cursor, run).await_that(partial(answer_questions, cursor, plan, run))


def answer_questions(cursor: Cursor, plan: CallPlan, run: EngineRun) -> bool:
    """Those that the run has now. Gives whether no more will come."""
    verdict = None
    while question := run.next_question(verdict, 0):
        verdict = _find_bad_value(cursor, plan, question)
    return run.has_columns.is_set()


def _find_bad_value(cursor: Cursor, plan: CallPlan, chunk: bytes) -> dict[str, Any] | None:
    [(found,)] = cursor.execute("SELECT sto._find_bad_value($1, $2)::text", [plan.json, chunk])
    return json.loads(found) if found else None


def await_columns(cursor: Cursor, run: EngineRun) -> list[tuple[str, str | None]]:
    _Chunks(cursor, run).await_that(run.has_columns.is_set)
    if run.failure:
        raise run.failure
    return run.columns


def locate_bad_value(cursor: Cursor, plan: CallPlan, run: EngineRun, error: Error) -> bool:
    """If the load failed on a value that PostgreSQL refuses, make that the run's failure."""
    if cursor.connection.broken:
        return False
    [(is_suspect,)] = cursor.execute("SELECT sto._may_be_bad_value($1, $2)", [error.sqlstate, error.datatype])
    if not (is_suspect and len(run.output.cuts) > 1):
        return False
    run.arrange_by_column()
    if not plan.output:
        plan = plan.with_output(cursor, run.columns)
    for start, stop in pairwise(run.output.cuts):
        if found := _find_bad_value(cursor, plan, run.output.read(start, stop)):
            run.fail_on_bad_value(start, found["row"], found["column"], found["reason"])
            return True
    return False
