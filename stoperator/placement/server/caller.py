"""Server placement, from Python: one call of sto.script_into."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg import sql

from stoperator.db.connection import Connection
from stoperator.engine.plan import Access
from stoperator.errors import ConflictingOptions, Error, PartitionsSkipped, translated_errors
from stoperator.placement.call import Call, Outcome, Progress
from stoperator.placement.server.sending import FILES, with_files

# A short call never opens the second connection.
_PROGRESS_SECONDS = 0.3


class ServerPlacement:
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect

    def run_into(
        self,
        connection: Connection,
        target: str,
        call: Call,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Outcome:
        if call.access != Access():
            raise ConflictingOptions(
                "network, folders and secrets can be granted in the call only where scripts run on your own machine",
                hint="On the server, name an authorization with auth. Or use client placement.",
            )
        statement = sql.SQL(
            "SELECT loaded, current_setting('sto.last_run') FROM sto.script_into({}, {}, files => {}) AS loaded"
        ).format(target, call.arguments(), FILES)
        with (
            translated_errors(),
            self._reporting(connection, on_progress),
            _warnings_of_skips(connection) as warnings,
            psycopg.RawCursor(connection) as cursor,
        ):
            rows, run_id = with_files(cursor, statement, call.files)
        return Outcome(run_id, rows, warnings[-1] if warnings else None)

    @contextmanager
    def _reporting(
        self, connection: Connection, on_progress: Callable[[Progress], None] | None
    ) -> Iterator[None]:
        if on_progress is None:
            yield
            return
        is_over = threading.Event()
        reporter = threading.Thread(
            target=self._report, args=[connection.info.backend_pid, on_progress, is_over]
        )
        reporter.start()
        try:
            yield
        finally:
            is_over.set()
            reporter.join()

    def _report(
        self, backend: int, on_progress: Callable[[Progress], None], is_over: threading.Event
    ) -> None:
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
        if notice.sqlstate == PartitionsSkipped.sqlstate:
            message = str(notice.message_primary)
            heard.append(PartitionsSkipped(message, detail=notice.message_detail, hint=notice.message_hint))

    connection.add_notice_handler(hear)
    try:
        yield heard
    finally:
        connection.remove_notice_handler(hear)
