"""A context's database session, with its temporary results and its placement. Everything else in `api` uses one."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import sqlalchemy

from stoperator.api.connectors import open_session
from stoperator.api.session_connection import SessionConnection, SessionConnections
from stoperator.api.statements import StatementParameters, Statements
from stoperator.checks import check_choice, check_type
from stoperator.db.connection import Connect, Connection
from stoperator.db.installation import require_usable
from stoperator.db.shared_connection import SharedConnection
from stoperator.db.temporaries import Temporaries
from stoperator.errors import NoContext, WrongValue
from stoperator.placement.choose import session_placement

if TYPE_CHECKING:
    from distributed import Client


class BaseContext(sqlalchemy.Engine):
    """All of a Context but its shortcuts to the classes and functions that use it."""

    _current: ClassVar[BaseContext | None] = None

    def __init__(
        self,
        connect: Connect,
        placement: str | Client | None = None,
        dialect: str | None = None,
        sql_dialect: str = "postgresql",
        environment: str | None = None,
    ) -> None:
        check_choice("sql_dialect", sql_dialect, ("postgresql", "teradata"))
        is_teradata = sql_dialect == "teradata"
        dialect = dialect or ("teradata" if is_teradata else None)
        # That of every script and function that names no other.
        self.environment = environment
        connect_autocommit = partial(open_session, connect, dialect, autocommit=True)
        # Opens a further psycopg connection like the session's.
        self.open_session = connect_autocommit
        self._session = SharedConnection(connect_autocommit)
        weakref.finalize(self, self._session.disconnect)
        with self.session() as session:
            self.placement = session_placement(placement, session, connect_autocommit)
            info = session.info
        self.temporaries = Temporaries(self._session)
        for_scripts = None if self.placement.runs_in_database else self.temporaries
        self.statements = Statements(self._session, self.placement, for_scripts, is_teradata, environment)
        self._connections = SessionConnections(self._session, self.statements)
        self._displaced: BaseContext | None = None
        self._outer: list[BaseContext | None] = []

        # Only for display, since `creator` does the connecting.
        url = sqlalchemy.URL.create("postgresql+psycopg", info.user, None, info.host, info.port, info.dbname)
        creator = partial(open_session, connect, dialect, autocommit=False)
        engine = sqlalchemy.create_engine(url, creator=creator, poolclass=sqlalchemy.NullPool)
        super().__init__(engine.pool, engine.dialect, url)

    @property
    def closed(self) -> bool:
        return self._session.closed

    def session(self) -> AbstractContextManager[Connection]:
        """The session's psycopg connection, for this thread alone, with its errors raised as ours."""
        return self._session.use()

    @property
    def connection(self) -> SessionConnection:
        """The session as a SQLAlchemy Connection, in autocommit."""
        return self._connections.of_this_thread()

    def connect(self) -> sqlalchemy.Connection:
        """A Teradata context has one session, so that its DATABASE and its volatile tables hold on every route."""
        return self._connections.another() if self.statements.is_teradata else super().connect()

    @contextmanager
    def begin(self) -> Iterator[sqlalchemy.Connection]:
        if self.statements.is_teradata:
            with self.session() as session, session.transaction(), self.connect() as connection:
                yield connection
        else:
            with super().begin() as connection:
                yield connection

    def raw_connection(self) -> sqlalchemy.PoolProxiedConnection:
        if self.statements.is_teradata:
            raise WrongValue(
                "a Teradata context has no raw connection, since nothing would translate its SQL",
                hint="Use execute_sql, which gives a cursor, or pass the context itself to pandas.",
            )
        return super().raw_connection()

    def execute(self, statement: Any, parameters: StatementParameters = None) -> sqlalchemy.CursorResult[Any]:
        """Run SQL text or a SQLAlchemy statement in this session.

        >>> get_context().execute("SELECT ? + 1", [41]).scalar()
        42
        """
        return self.connection.execute(statement, parameters)

    def close(self) -> None:
        """Drop the temporary results and disconnect. An open transaction is rolled back."""
        self._session.close()
        if BaseContext._current is self:
            BaseContext._current = None

    def _make_current(self) -> Self:
        if BaseContext._current is not self:
            self._displaced, BaseContext._current = BaseContext._current, self
            # Only a `with` on this context needs the one before it. A longer chain would keep them all open.
            if self._displaced:
                self._displaced._displaced = None
        return self

    def __enter__(self) -> Self:
        self._outer.append(self._make_current()._displaced)
        return self

    def __exit__(self, *exception: object) -> None:
        outer = self._outer.pop()
        self.close()
        if outer and not outer.closed:
            BaseContext._current = outer

    def __repr__(self) -> str:
        return f"<Context {self.url}, {'closed' if self.closed else f'{self.placement.name} placement'}>"


def context_or_current(ctx: BaseContext | None) -> BaseContext:
    context = ctx or BaseContext._current
    if context is None:
        raise NoContext("no context is open", hint="Call create_context() first.")
    check_type("ctx", context, BaseContext, "a context")
    return context


def with_operator(ctx: BaseContext | None) -> BaseContext:
    """Like `context_or_current`, for calls that need the schema `sto`."""
    context = context_or_current(ctx)
    with context.session() as session:
        require_usable(session)
    return context
