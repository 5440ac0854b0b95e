"""Tells a connection that keeps its backend from one that a pooler moves between transactions.

No pooler announces its mode, so we watch what it does, with queries that change nothing.
"""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import psycopg

from stoperator.errors import SetupError

# The SET changes nothing, but after one RDS Proxy keeps a client on its backend.
_VISIT = """
    SET application_name FROM CURRENT;
    SELECT pid, pg_catalog.split_part(virtualtransaction, '/', 2)::pg_catalog.int8
    FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() LIMIT 1
"""
# An idle backend now and then starts a transaction of its own, to keep its caches current.
_ATTEMPTS = 8
_QUEUED_SECONDS = 1.0
# A job opens many connections. But a pooler's mode can be changed, and a worker runs for months.
_TRUSTED_SECONDS = 60.0

_trusted_until: dict[tuple[object, ...], float] = {}


class _Visit(NamedTuple):
    backend: int
    # A backend numbers its transactions, so a gap shows that it has served somebody else.
    transaction: int


def is_direct(connection: psycopg.Connection[Any]) -> bool:
    """Whether the backend itself greeted us. A pooler makes up the process id in its greeting."""
    with psycopg.Cursor(connection, row_factory=psycopg.rows.scalar_row) as cursor:
        backend = cursor.execute("SELECT pg_catalog.pg_backend_pid()").fetchone()
    return bool(backend == connection.info.backend_pid)


def require_own_backend(
    connection: psycopg.Connection[Any], connect: Callable[[], psycopg.Connection[Any]]
) -> None:
    """`connect` opens another connection to the same address, which only a pooled one needs."""
    info = connection.info
    address = (info.host, info.hostaddr, info.port, info.dbname, info.user)
    if is_direct(connection) or time.monotonic() < _trusted_until.get(address, 0):
        return
    if not _keeps_backend(connection, connect):
        raise SetupError(
            f"{info.host}, port {info.port}, is a pooler in transaction or statement mode",
            detail="It passes a session's settings, temporary tables and locks on to its other clients.",
            hint="Use the database's direct address, or a pooler in session mode. On Neon, take -pooler out of"
            " the host name. On Supabase, use port 5432 instead of 6543.",
        )
    _trusted_until[address] = time.monotonic() + _TRUSTED_SECONDS


def _keeps_backend(ours: psycopg.Connection[Any], connect: Callable[[], psycopg.Connection[Any]]) -> bool:
    """Two clients take turns: ours, the other, ours, ours, the other.

    If no third client used their backends meanwhile, both were free at our second and third turn. Ours had
    been free for longer at the second, and for less long at the third. So a pooler that hands out free
    backends in either order cannot have given us the same one both times.
    """
    for _ in range(_ATTEMPTS):
        with closing(connect()) as other:
            other.autocommit = True
            started = time.monotonic()
            our_visits = [_visit(ours)]
            # If the other is left in the queue while our backend is idle, that backend is kept for us.
            is_served = _is_served(other, _QUEUED_SECONDS + 10 * (time.monotonic() - started))
            other_visits = [_visit(other)] if is_served else []
            our_visits += [_visit(ours), _visit(ours)]
            other_visits += [_visit(other)] if is_served else []
        our_backends, other_backends = ({v.backend for v in visits} for visits in (our_visits, other_visits))
        if len(our_backends) > 1 or len(other_backends) > 1 or our_backends == other_backends:
            return False
        if _has_no_gap(our_visits) and _has_no_gap(other_visits):
            return True
    return False


def _has_no_gap(visits: list[_Visit]) -> bool:
    return not visits or visits[-1].transaction - visits[0].transaction == len(visits) - 1


def _visit(connection: psycopg.Connection[Any]) -> _Visit:
    with psycopg.Cursor(connection, row_factory=psycopg.rows.args_row(_Visit)) as cursor:
        cursor.execute(_VISIT, prepare=False).nextset()
        [visit] = cursor
    return visit


def _is_served(connection: psycopg.Connection[Any], seconds: float) -> bool:
    """A session pooler whose backends are all taken makes a client wait for minutes."""
    connection.pgconn.send_query(b"SELECT")
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        while connection.pgconn.is_busy():
            if not selector.select(seconds):
                return False
            connection.pgconn.consume_input()
    list(iter(connection.pgconn.get_result, None))
    return True
