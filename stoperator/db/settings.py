"""Session settings that hold for one transfer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from psycopg import Cursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from stoperator.db.connection import Connection

UTF8 = {"client_encoding": "UTF8"}
# Under these settings, a value's text is exact and means the same to every reader.
EXACT_TEXT = {"DateStyle": "ISO", "extra_float_digits": "3", "bytea_output": "hex"}


@contextmanager
def settings(connection: Connection, wanted: Mapping[str, str]) -> Iterator[None]:
    changes = {
        name: value for name, value in wanted.items() if connection.info.parameter_status(name) != value
    }
    local = not connection.autocommit or connection.info.transaction_status != TransactionStatus.IDLE
    before = {name: _swap(connection, name, value, local) for name, value in changes.items()}
    try:
        yield
    finally:
        # A failed transaction restores them by rolling back.
        if connection.info.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS):
            for name, value in before.items():
                _swap(connection, name, value, local)


def _swap(connection: Connection, name: str, value: str, local: bool) -> str:
    query = "SELECT current_setting(%s), set_config(%s, %s, %s)"
    [(before, _)] = connection.execute(query, [name, name, value, local])
    # psycopg gives bytes under SQL_ASCII.
    return before.decode() if isinstance(before, bytes) else str(before)


def statement_seconds(connection: Connection) -> float:
    """The session's statement_timeout, or 0 if it has none."""
    query = "SELECT extract(epoch FROM current_setting('statement_timeout')::interval)"
    [(seconds,)] = Cursor(connection, row_factory=tuple_row).execute(query)
    return float(seconds)
