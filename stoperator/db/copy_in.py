"""Writes to a COPY FROM STDIN, and waits while the server lags."""

from psycopg import Copy, generators

# libpq holds in memory all that the server has yet to take, and moves the rest up after each send.
_PIECE_BYTES = 128 << 10


def send(copy: Copy, data: bytes | bytearray | memoryview) -> None:
    view = memoryview(data)
    for start in range(0, len(view), _PIECE_BYTES):
        copy.write(view[start : start + _PIECE_BYTES])
        copy.connection.wait(generators.send(copy.connection.pgconn))
