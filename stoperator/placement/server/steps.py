"""One run on the server, taken through the steps of sto._step, and fed by a parallel export where that can be."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

import psycopg
from psycopg import sql

from stoperator.db.connection import Connection
from stoperator.db.copy import recover
from stoperator.db.parallel_export import ParallelExport
from stoperator.db.planner import CallPlan, Cursor
from stoperator.errors import Cancelled, Error, from_psycopg, translated_errors
from stoperator.placement.server.sending import FILES, with_files

_MAY_RELAY = "SELECT sto._may_run_programs(sto._current_role()) AND NOT sto._uses_workers()"
_RELAYS = "SELECT sto._relay(sto._ticket(), $1, action) FROM pg_catalog.unnest($2::text[]) AS action"
_CANCEL_SECONDS = 0.1


class Steps:
    def __init__(self, cursor: Cursor, plan: CallPlan, files: Mapping[str, bytes]) -> None:
        self._cursor, self.plan, self._files = cursor, plan, files
        self.run_id = str(uuid4())
        # What sto._finish has given.
        self.ending: dict[str, Any] = {}
        self._is_over = threading.Event()

    def take_all(self, target: str) -> int:
        """In one statement, as sto.script_into does. Gives the number of rows."""
        return int(self._first("all", target)["rows"])

    @contextmanager
    def running(self, export: ParallelExport) -> Iterator[None]:
        """A transaction, in which the block loads the output."""
        with closing(export), self._ending_on_error(), self._cursor.connection.transaction():
            try:
                if (
                    export.is_worthwhile
                    and self._cursor.execute(_MAY_RELAY).fetchall()[0][0]
                    and export.open()
                ):
                    self._first("open")
                    self._start(export)
                    self._next("doubts")
                else:
                    self._first("begin")
                yield
                self.ending = self._next("finish")
            finally:
                self._is_over.set()

    def await_columns(self) -> None:
        if not self.plan.output:
            self.plan = self.plan.with_output(self._cursor, self._next("columns")["columns"])

    def load(self, table: str) -> int:
        return int(self._next("load", table)["rows"])

    def _first(self, step: str, target: str | None = None) -> Any:
        query = sql.SQL("SELECT sto._step({}, {}, {}, {}, {})::text")
        [answer] = with_files(
            self._cursor, query.format(self.plan.json, self.run_id, step, target, FILES), self._files
        )
        return json.loads(answer)

    def _next(self, step: str, target: str | None = None) -> Any:
        query = "SELECT sto._step($1, $2, $3, $4)::text"
        [(answer,)] = self._cursor.execute(query, [self.plan.json, self.run_id, step, target])
        return json.loads(answer)

    def _start(self, export: ParallelExport) -> None:
        """Each part goes from its backend straight to the engine."""
        actions = ["end", *(f"part:{number}" for number in range(len(export.parts)))]
        end, *relays = (relay for (relay,) in self._cursor.execute(_RELAYS, [self.run_id, actions]))

        def send_part(connection: Connection, number: int, query: str) -> None:
            connection.execute(self.plan.export_statement(query, relays[number]), prepare=False)

        export.start(send_part, partial(self._end_parts, end))

    def _end_parts(self, relay: str, connection: Connection, error: Exception | None) -> None:
        """The engine ends the input, or fails the run and with it the caller's statement."""
        message = {}
        if error:
            cause = from_psycopg(error) if isinstance(error, psycopg.Error) else Error(repr(error))
            message = {name: getattr(cause, name) for name in ("message", "detail", "hint")}
            message["sqlstate"] = cause.sqlstate or Cancelled.sqlstate
        try:
            telling = sql.SQL("COPY (SELECT {}) TO PROGRAM {}")
            connection.execute(telling.format(json.dumps(message).encode().hex(), relay), prepare=False)
        except psycopg.Error:
            # The caller would wait for the rest of the input until the run's timeout.
            while not self._is_over.wait(_CANCEL_SECONDS):
                with suppress(psycopg.Error):
                    self._cursor.connection.cancel_safe()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Ends a run that no step has. If the engine has cancelled a statement between steps, this raises why."""
        connection = self._cursor.connection
        try:
            with translated_errors():
                yield
        except BaseException as error:
            if not isinstance(error, Error):
                recover(connection)
                reason: Error = Cancelled(f"the caller was stopped by {type(error).__name__}")
            else:
                reason = error
            if not connection.broken:
                # Of a run that has ended, sto._fail would take an error in a program for the loss of the engine.
                ending = "SELECT sto._fail($1, $2, $3, $4, NULL) WHERE sto._is_running(sto._ticket(), $2)"
                code = reason.sqlstate or Cancelled.sqlstate
                self._cursor.execute(ending, [self.plan.json, self.run_id, code, reason.message])
            raise
