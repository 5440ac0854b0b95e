"""Reads a large query over further connections, in the caller's snapshot, wherever that gives the same rows.

The query is cut into numbered parts, whose rows in that order are the query's. A scan of one table has a part for
each range of its pages. Any other query is one part, which still leaves the caller's connection free to load.

The further connections take all their locks before the caller goes on, and give up if one is not to be had at once.
So they never wait for the caller, although the caller may wait for them.
"""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise

import psycopg
from psycopg import Cursor, sql
from psycopg.pq import TransactionStatus

from stoperator.db.connection import Connect, Connection
from stoperator.db.names import quoted
from stoperator.db.poolers import is_direct
from stoperator.db.query_plan import QueryPlan
from stoperator.db.session_state import SessionState
from stoperator.engine.host import cores

# Below this, opening the connections costs about as much as they save.
LEAST_BYTES = 16 << 20
PART_BYTES = 8 << 20
_CANCEL_SECONDS = 0.1
# Others get at least half of the free connections, and the run log gets one.
# A serializable transaction must do its own reading.
_CONNECTIONS_TO_SPARE = """
    SELECT least(
        current_setting('max_parallel_workers')::int,
        (least(
            current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int - count(datid),
            (SELECT nullif(rolconnlimit, -1) FROM pg_catalog.pg_roles WHERE rolname = %(login)s)
                - count(*) FILTER (WHERE usename = %(login)s),
            (SELECT nullif(datconnlimit, -1) FROM pg_catalog.pg_database WHERE datname = current_database())
                - count(*) FILTER (WHERE datname = current_database())) - 1) / 2,
        CASE WHEN current_setting('transaction_isolation') = 'serializable'
            OR current_setting('max_parallel_workers_per_gather') = '0' THEN 0 END)
    FROM pg_catalog.pg_stat_activity"""
_JOIN = """
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {};
    SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL lock_timeout = '100ms'"""
# PostgreSQL locks a table's large values only while it reads them, so that one wait remains, and is bounded.
# The caller times the export as a whole.
_AFTER_LOCKING = "SET LOCAL lock_timeout = '1min'; SET LOCAL statement_timeout = 0"
# libpq reads as much at once as its longest message had. In smaller reads, the threads spend their time on the GIL.
_LONG_MESSAGE = "SELECT pg_catalog.repeat('x', 200000)"
_FOR_PARTS = "SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL jit = off"

# Gets a connection, a part's number and its query.
Work = Callable[[Connection, int, str], None]
# Gets the first error if there was one, and a connection outside any transaction, which may be broken.
Ending = Callable[[Connection, Exception | None], None]


class ParallelExport:
    def __init__(self, connection: Connection, connect: Connect | None, query: str | None) -> None:
        """Make it before the caller's transaction begins, and close it after that has ended."""
        self._caller, self._connect, self._query = connection, connect, query or ""
        self._connections: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._is_stopped = False
        self.parts = [self._query]
        # An open transaction may have writes that no snapshot shows, or a savepoint, under which none can be exported.
        is_idle = connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE
        self.is_worthwhile = bool(connect and query and is_idle and self._is_large())

    def _is_large(self) -> bool:
        try:
            plan = QueryPlan.of(self._caller, self._query, with_estimates=True)
            return plan.gives_at_least(self._caller, LEAST_BYTES)
        except (psycopg.ProgrammingError, psycopg.DataError, UnicodeError):
            # The caller's own export will report it.
            return False

    def open(self, while_loading: bool = True) -> bool:
        """Call it first in the caller's transaction. False means that the caller must export the rows itself."""
        if not self.is_worthwhile:
            return False
        caller = self._caller
        # Its locks come before the snapshot, in which a table that was rewritten later would seem empty.
        plan = QueryPlan.of(caller, self._query)
        [(spare,)] = Cursor(caller).execute(_CONNECTIONS_TO_SPARE, {"login": caller.info.user})
        # A pooler may keep a further client waiting for minutes.
        if spare < 1 or not is_direct(caller) or not plan.is_same_in_any_session(caller):
            return False
        [(snapshot,)] = Cursor(caller).execute("SELECT pg_catalog.pg_export_snapshot()")
        # A load keeps one core busy.
        most = min(spare, max(cores() - while_loading, 1))
        if most > 1:
            self.parts = _parts(caller, self._query, most)
        if len(self.parts) > 1 or while_loading:
            join = partial(self._join, plan, SessionState.of(caller, plan.settings), snapshot)
            with ThreadPoolExecutor(most) as pool:
                for joining in [pool.submit(join) for _ in self.parts[:most]]:
                    # It calls the user's own function to connect, which may raise anything.
                    with suppress(Exception):
                        joining.result()
        return bool(self._connections)

    def _join(self, plan: QueryPlan, state: SessionState, snapshot: str) -> None:
        assert self._connect
        with ExitStack() as unless_fit:
            connection = unless_fit.enter_context(closing(self._connect()))
            has_settings = state.apply(connection)
            connection.execute(sql.SQL(_JOIN).format(snapshot))
            if has_settings and QueryPlan.of(connection, self._query) == plan:
                connection.execute(_AFTER_LOCKING)
                if len(self.parts) > 1:
                    connection.execute(f"{_FOR_PARTS}; {_LONG_MESSAGE}")
                self._connections.append(connection)
                unless_fit.pop_all()

    def start(self, work: Work, end: Ending) -> None:
        """Does the parts in the background, and then calls `end`. After an error it calls `end` at once."""
        waiting, working = enumerate(self.parts), set(self._connections)

        def next_part() -> tuple[int, str] | None:
            with self._lock:
                return None if self._is_stopped else next(waiting, None)

        def serve(connection: Connection) -> None:
            error = None
            try:
                for number, query in iter(next_part, None):
                    work(connection, number, query)
            except Exception as raised:
                error = raised
            # The caller may be waiting for its locks.
            with suppress(psycopg.Error):
                connection.rollback()
            with self._lock:
                working.remove(connection)
                must_end = not self._is_stopped and bool(error or not working)
                self._is_stopped |= must_end
            if must_end:
                end(connection, error)

        self._threads = [threading.Thread(target=serve, args=[c], daemon=True) for c in self._connections]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Cancels what is left. Work that waits for anything but its connection must have been told to end."""
        with self._lock:
            self._is_stopped = True
        while running := [thread for thread in self._threads if thread.is_alive()]:
            for connection in self._connections:
                if connection.info.transaction_status == TransactionStatus.ACTIVE:
                    with suppress(psycopg.Error):
                        connection.cancel_safe()
            running[0].join(_CANCEL_SECONDS)
        for connection in self._connections:
            connection.close()


def _parts(connection: Connection, query: str, connections: int) -> list[str]:
    """A WITH query that has some of the table's pages takes the table's name. The plans must show that it worked."""
    with suppress(psycopg.ProgrammingError), connection.transaction(force_rollback=True):
        connection.execute(_FOR_PARTS)
        whole = QueryPlan.of(connection, f"SELECT * FROM ({query}\n) AS part")
        if len(whole.nodes) > 1 or whole.root["Node Type"] != "Seq Scan":
            return [query]
        schema, name, alias = (whole.root[field] for field in ("Schema", "Relation Name", "Alias"))
        unqualified = re.sub(rf"{_spellings(schema)}\s*\.\s*(?={_spellings(name)})", "", query)
        [table] = whole.tables(connection)
        # As many for each connection, so that they finish together.
        count = connections * math.ceil(table.size / PART_BYTES / connections)
        cuts = sorted({table.pages * n // count for n in range(count + 1)} if count else ())
        parts = [
            f"WITH {quoted(name)} AS NOT MATERIALIZED (SELECT * FROM ONLY {quoted(schema)}.{quoted(name)}"
            f" AS {quoted(alias)} WHERE ctid >= '({first},0)' AND ctid < '({stop},0)')"
            f" SELECT * FROM ({unqualified}\n) AS part"
            for first, stop in pairwise(cuts)
        ]
        if len(parts) > 1:
            part = QueryPlan.of(connection, parts[0]).root
            if part.pop("TID Cond", None) and part | {"Node Type": "Seq Scan"} == whole.root:
                return parts
    return [query]


def _spellings(name: str) -> str:
    """A pattern for the name, quoted or not."""
    return rf"(?:{re.escape(quoted(name))}|(?<![\w$])(?i:{re.escape(name)})(?![\w$]))"
