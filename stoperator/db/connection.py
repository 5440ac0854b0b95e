"""Opens connections. Every one of ours comes from `open_connection`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import psycopg

from stoperator.db.poolers import require_own_backend

Connection = psycopg.Connection[Any]
Connect = Callable[[], Connection]

_opened: WeakSet[Connection] = WeakSet()


def open_connection(address: str | Connect, **keywords: Any) -> Connection:
    """In autocommit and UTF-8, with a backend of its own.

    `address` is a URL, over which libpq's `keywords` win, or a function that connects.
    """
    keywords = {"fallback_application_name": "stoperator", **keywords, "client_encoding": "UTF8"}
    connect = partial(psycopg.connect, address, **keywords) if isinstance(address, str) else address
    connection = connect()
    _opened.add(connection)
    try:
        connection.autocommit = True
        # A prepared statement fails once its table has been replaced by one with other columns.
        connection.prepare_threshold = None
        require_own_backend(connection, connect)
        if connection.info.encoding != "utf-8":
            connection.execute("SET client_encoding = 'UTF8'")
    except BaseException:
        connection.close()
        raise
    return connection


def _let_go_of_sockets() -> None:
    """So that a forked child can neither write to its parent's sessions, nor keep them open after its death."""
    for connection in _opened:
        # Closing the connection would tell the server to end the session.
        with suppress(psycopg.OperationalError), open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _opened.clear()


os.register_at_fork(after_in_child=_let_go_of_sockets)
