"""Stores the records of a run whose engine is in this process, in the run log's tables."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

import psycopg

from stoperator.db.connection import Connection
from stoperator.engine.records import Packer, Record, obey_cancel
from stoperator.errors import Error
from stoperator.placement.base import OnProgress, Progress
from stoperator.terminal import printable

# Whatever the role's defaults, a write must not be refused as read-only, or conflict with another run's.
# Nor is a record worth a wait for the disk or for a standby.
_OPENING = """
    SELECT pg_catalog.pg_is_in_recovery(), value FROM sto.limits,
        pg_catalog.set_config('default_transaction_read_only', 'off', false) AS writable,
        pg_catalog.set_config('default_transaction_isolation', 'read committed', false) AS isolation,
        pg_catalog.set_config('synchronous_commit', 'off', false) AS unhurried
    WHERE name = 'run_log'"""


@cache
def _say_unconfined(reason: str) -> None:
    """Once in a process. It is logged, because a warning that a filter makes an error would fail the run."""
    logging.getLogger("stoperator").warning(
        "Scripts run unconfined, and can do all that their account can: %s", printable(reason)
    )


def _say_unlogged(run_id: str, error: Exception) -> None:
    """The rows are right all the same, so this does not fail the call."""
    logging.getLogger("stoperator").warning("run %s is not in the run log: %s", run_id, error)


# Takes a run's id, its record, full batches and a list of files. Tells whether sto.cancel_run has asked for its end.
Send = Callable[[str, Record, list[Record], str | None], bool]


class TableRecordWriter:
    def __init__(self, run_id: str, log_bytes: float, send: Send) -> None:
        self._run_id, self._send = run_id, send
        self._packer = Packer(log_bytes)
        self._has_sent_files = self._has_complained = False

    def __call__(self, record: Record, instances: list[Record]) -> None:
        stored, batches = self._packer.pack(record, instances)
        file_list = None if self._has_sent_files else self._packer.file_list
        try:
            is_cancelled = self._send(self._run_id, stored, batches, file_list)
        except (psycopg.Error, Error) as error:
            self._packer.lose(batches)
            if not self._has_complained:
                _say_unlogged(self._run_id, error)
            self._has_complained = True
            return
        self._has_sent_files = True
        if is_cancelled:
            obey_cancel(record)


class ClientRecordWriter:
    """Writes over a second connection, so that a record outlives the call's rollback."""

    run_id: str

    def __init__(
        self,
        placement: str,
        connect: Callable[[], Connection] | None,
        on_progress: OnProgress | None,
        on_instances: Callable[[list[Record]], None] | None,
    ) -> None:
        self._placement = placement
        self._connect = connect
        self._on_progress = on_progress
        self._on_instances = on_instances
        self._connection: Connection | None = None
        self._tables: TableRecordWriter | None = None
        self._interrupt: Callable[[], None] | None = None
        self._interrupting = threading.Lock()

    @contextmanager
    def on_failure(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """The source may be a long way from its next row when the run fails."""
        self._interrupt = interrupt
        try:
            yield
        finally:
            with self._interrupting:
                self._interrupt = None

    def __call__(self, record: Record, instances: list[Record]) -> None:
        with self._interrupting, suppress(psycopg.Error):
            if self._interrupt and record["state"] in ("failed", "cancelled"):
                self._interrupt()
        if (reason := record.get("unconfined_reason")) and self._placement != "local":
            _say_unconfined(reason)
        if self._on_instances:
            self._on_instances(instances)
        if self._on_progress:
            done = record["instances_done"]
            self._on_progress(Progress(record["rows_in"], record["rows_out"], done, record.get("instances")))
        if connect := self._connect:
            self._connect = None
            self._open(connect)
        if self._tables:
            self._tables(record | {"placement": self._placement}, instances)

    def _open(self, connect: Callable[[], Connection]) -> None:
        try:
            self._connection = connect()
            [(is_standby, log_bytes)] = self._connection.execute(_OPENING)
        except (psycopg.Error, Error) as error:
            _say_unlogged(self.run_id, error)
            return
        # A standby's tables cannot be written, which is no fault to warn of.
        if not is_standby:
            self._tables = TableRecordWriter(self.run_id, float(log_bytes), partial(_send, self._connection))

    def close(self) -> None:
        if self._connection:
            self._connection.close()


def _send(
    connection: Connection, run_id: str, record: Record, batches: list[Record], files: str | None
) -> bool:
    [(is_cancelled,)] = connection.execute(
        "SELECT sto._write_records(sto._ticket(), %s, sto._parse_json(%s), sto._parse_json(%s), %s)",
        [run_id, json.dumps(record), json.dumps(batches), files],
    )
    return bool(is_cancelled)
