"""Server placement, from Python: a call of sto.script, or the steps of sto.script_into."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg import sql

from stoperator.db.call import Call
from stoperator.db.connection import Connection
from stoperator.db.parallel_export import ParallelExport
from stoperator.db.planner import Cursor, plan_call, raw_cursor
from stoperator.db.read_only import Consume, consume_rows
from stoperator.db.rows import Rows, declared
from stoperator.engine.plan import Access
from stoperator.errors import (
    ConflictingOptions,
    Error,
    PartitionsSkipped,
    from_report,
    translated_errors,
)
from stoperator.placement.base import OnProgress, Outcome, Progress
from stoperator.placement.server.sending import FILES, send_files
from stoperator.placement.server.steps import Steps

# A short call never opens the second connection.
_PROGRESS_SECONDS = 0.3


class ServerPlacement:
    name = "server"
    runs_in_database = True

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def run_into(
        self,
        connection: Connection,
        target: str,
        call: Call,
        on_progress: OnProgress | None = None,
    ) -> Outcome:
        with self._calling(connection, call, on_progress) as (cursor, warnings):
            steps = Steps(cursor, plan_call(connection, call, target), call.files)
            export = ParallelExport(connection, self._connect, steps.plan.export_query)
            if export.is_worthwhile:
                # Before any script starts, so that an unfit table is refused at once.
                steps.plan.target(cursor, target)
                with steps.running(export):
                    rows = steps.load(target)
            else:
                rows = steps.take_all(target)
        return Outcome(steps.run_id, rows, warnings[-1] if warnings else None)

    def run(
        self,
        connection: Connection,
        call: Call,
        store: Callable[[Rows], int],
        on_progress: OnProgress | None = None,
    ) -> Outcome:
        with self._calling(connection, call, on_progress) as (cursor, warnings):
            steps = Steps(cursor, plan_call(connection, call), call.files)
            with steps.running(ParallelExport(connection, self._connect, steps.plan.export_query)):
                steps.await_columns()
                rows = store(steps.plan.rows(steps.load))
        return Outcome(steps.run_id, rows, warnings[-1] if warnings else None, **steps.ending)

    def read(
        self, connection: Connection, call: Call, consume: Consume, on_progress: OnProgress | None = None
    ) -> Outcome:
        with self._calling(connection, call, on_progress) as (cursor, warnings), connection.transaction():
            columns = declared(plan_call(connection, call).output_columns)
            query = sql.SQL("SELECT * FROM sto.script({}, files => {}) AS output({})").format(
                call.arguments(), FILES, sql.SQL(columns)
            )
            parameters = send_files(cursor, call.files)
            rows = consume_rows(connection, query.as_string(connection), parameters, columns, consume)
            [(run_id,)] = cursor.execute("SELECT pg_catalog.current_setting('sto.last_run')")
        return Outcome(run_id, rows, warnings[-1] if warnings else None)

    @contextmanager
    def _calling(
        self, connection: Connection, call: Call, on_progress: OnProgress | None
    ) -> Iterator[tuple[Cursor, list[PartitionsSkipped]]]:
        if call.access != Access():
            raise ConflictingOptions(
                "network, folders and secrets can be granted in the call only where scripts run on your own machine",
                hint="On the server, name an authorization with auth. Or use client placement.",
            )
        with (
            translated_errors(),
            self._reporting(connection, on_progress),
            _warnings_of_skips(connection) as warnings,
            raw_cursor(connection) as cursor,
        ):
            yield cursor, warnings

    @contextmanager
    def _reporting(self, connection: Connection, on_progress: OnProgress | None) -> Iterator[None]:
        if on_progress is None:
            yield
            return
        # A pooler makes up the process id that libpq knows.
        [(backend,)] = connection.execute("SELECT pg_catalog.pg_backend_pid()")
        is_over = threading.Event()
        reporter = threading.Thread(target=self._report, args=[backend, on_progress, is_over])
        reporter.start()
        try:
            yield
        finally:
            is_over.set()
            reporter.join()

    def _report(self, backend: int, on_progress: OnProgress, is_over: threading.Event) -> None:
        if is_over.wait(_PROGRESS_SECONDS):
            return
        # Progress is a courtesy, so a server with no connection to spare does not fail the run.
        with suppress(psycopg.Error, Error), self._connect() as second:
            while not is_over.is_set():
                query = "SELECT rows_in, rows_out, instances_done, instances FROM sto._progress(sto._ticket(), %s)"
                for row in second.execute(query, [backend]):
                    on_progress(Progress(*row))
                is_over.wait(_PROGRESS_SECONDS)


@contextmanager
def _warnings_of_skips(connection: Connection) -> Iterator[list[PartitionsSkipped]]:
    heard: list[PartitionsSkipped] = []

    def hear(notice: psycopg.errors.Diagnostic) -> None:
        if isinstance(warning := from_report(notice, notice.sqlstate), PartitionsSkipped):
            heard.append(warning)

    connection.add_notice_handler(hear)
    try:
        yield heard
    finally:
        connection.remove_notice_handler(hear)
