"""COPY in large blocks, in both directions."""

from __future__ import annotations

import selectors
import time
from collections.abc import Generator, Iterator
from contextlib import suppress

import psycopg
from psycopg import Copy, generators, pq, sql

from stoperator.db.connection import Connection
from stoperator.errors import translated_errors

BLOCK_BYTES = 512 << 10
# A slow query's rows are passed on after this long a silence, without waiting for a full block.
_PATIENCE_SECONDS = 0.05
# PostgreSQL sends 8 KiB at a time, and waking for each costs both sides a third more. A socket holds this long's worth.
_NAP_SECONDS = 0.0002


def copy_out(connection: Connection, statement: str | sql.Composable) -> Generator[bytes, None, None]:
    """Run a COPY TO STDOUT and yield blocks of whole rows. Closing the generator cancels the statement.

    It reads through libpq, because psycopg's own iterator takes a whole core.
    """
    text = statement if isinstance(statement, str) else statement.as_string(connection)
    with translated_errors():
        try:
            with connection.cursor() as cursor, cursor.copy(text), selectors.DefaultSelector() as socket:
                yield from _receive(connection, socket)
        finally:
            recover(connection)


def _receive(connection: Connection, socket: selectors.BaseSelector) -> Iterator[bytes]:
    pgconn = connection.pgconn
    next_row = pgconn.get_copy_data
    socket.register(pgconn.socket, selectors.EVENT_READ)
    block = bytearray()
    while True:
        size, row = next_row(1)
        while size > 0:
            block += row
            size, row = next_row(1)
        if size < 0:
            break
        is_ready = socket.select(0)
        if not is_ready:
            time.sleep(_NAP_SECONDS)
            # TLS may hold bytes that it has read already, of which the socket tells nothing.
            is_ready = socket.select(_PATIENCE_SECONDS)
        if len(block) >= BLOCK_BYTES or (block and not is_ready):
            yield bytes(block)
            block.clear()
        pgconn.consume_input()
    for result in list(iter(pgconn.get_result, None)):
        if result.status != pq.ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(result, connection.info.encoding)
    if block:
        yield bytes(block)


def recover(connection: Connection) -> None:
    """Cancels and drains a statement still in progress. psycopg does so only if Ctrl-C comes while it waits."""
    pgconn = connection.pgconn
    if pgconn.transaction_status != pq.TransactionStatus.ACTIVE:
        return
    # A failure here would hide the error that brought us here.
    with suppress(psycopg.Error):
        connection.cancel_safe()
    with suppress(psycopg.Error):
        for result in iter(pgconn.get_result, None):
            if result.status == pq.ExecStatus.COPY_IN:
                pgconn.put_copy_end(b"cancelled")
            while result.status == pq.ExecStatus.COPY_OUT and pgconn.get_copy_data(0)[0] > 0:
                pass


# libpq holds in memory all that the server has yet to take, and moves the rest up after each send.
_PIECE_BYTES = 128 << 10


def send(copy: Copy, data: bytes | bytearray | memoryview) -> None:
    """Writes to a COPY FROM STDIN, and waits while the server lags."""
    view = memoryview(data)
    for start in range(0, len(view), _PIECE_BYTES):
        copy.write(view[start : start + _PIECE_BYTES])
        copy.connection.wait(generators.send(copy.connection.pgconn))
