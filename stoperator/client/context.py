"""A context is one database session. The functions here open contexts and keep track of the current one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, Self

import psycopg
import sqlalchemy

import stoperator
from stoperator.client.alchemy import SessionConnection, session_engine
from stoperator.client.checks import check_text, check_type
from stoperator.client.connecting import Connect, connector, is_url
from stoperator.client.errors import ConflictingArguments, NoContext
from stoperator.client.statements import Parameters, Statements
from stoperator.client.temporaries import Temporaries
from stoperator.errors import Error, PermissionDenied, SetupError, translated_errors
from stoperator.placement.call import Connection
from stoperator.placement.choose import placement_named
from stoperator.placement.copy_out import recover

# The Teradata errors that `ignore_errors` usually lists: no such table, and table exists.
_TERADATA_SQLSTATES = {3807: "42P01", 3803: "42P07"}


class _InThisContext:
    """A method that calls the module's function of the same name, with `ctx` filled in."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, context: Context | None, owner: type) -> Callable[..., Any]:
        return partial(getattr(stoperator, self._name), ctx=context)


class Context(sqlalchemy.Engine):
    """One session with PostgreSQL, which holds its settings and its temporary results.

    It is also a SQLAlchemy Engine. As with any Engine, `connect()` and `begin()` open further connections,
    which have their own transactions and do not see this session's temporary tables.

    >>> with create_context() as context:
    ...     context.execute("SELECT count(*) FROM barrier").scalar()
    1
    """

    _current: ClassVar[Context | None] = None

    DataFrame = _InThisContext()
    Script = _InThisContext()
    copy_to_sql = _InThisContext()
    create_environment = _InThisContext()
    execute_sql = _InThisContext()
    install_file = _InThisContext()
    list_environments = _InThisContext()
    list_files = _InThisContext()
    list_packages = _InThisContext()
    load_example_data = _InThisContext()
    remove_environment = _InThisContext()
    remove_file = _InThisContext()
    view_log = _InThisContext()

    def __init__(self, connect: Connect, placement: str = "server", dialect: str | None = None) -> None:
        connect_autocommit = partial(_open, connect, dialect, autocommit=True)
        self.placement_name = placement
        self.placement = placement_named(placement, connect_autocommit)
        self._session = connect_autocommit()
        weakref.finalize(self, self._session.close)
        self.temporaries = Temporaries(self._session)
        for_scripts = None if placement == "server" else self.temporaries
        self.statements = Statements(self._session, self.placement, for_scripts)
        self._connection = SessionConnection(session_engine(self._session), self.statements)
        self._displaced: Context | None = None
        self._outer: list[Context | None] = []

        info = self._session.info
        # Only for display, since `creator` does the connecting.
        url = sqlalchemy.URL.create("postgresql+psycopg", info.user, None, info.host, info.port, info.dbname)
        creator = partial(_open, connect, dialect, autocommit=False)
        engine = sqlalchemy.create_engine(url, creator=creator, poolclass=sqlalchemy.NullPool)
        super().__init__(engine.pool, engine.dialect, url)

    @property
    def closed(self) -> bool:
        return self._session.closed

    @contextmanager
    def session(self) -> Iterator[Connection]:
        """The session's psycopg connection, with its errors raised as ours."""
        if self.closed:
            raise NoContext(
                "the context is closed, and its temporary results are gone",
                hint="Open another with create_context(), and make the DataFrame again.",
            )
        try:
            with translated_errors():
                yield self._session
        except KeyboardInterrupt:
            recover(self._session)
            raise

    @property
    def connection(self) -> SessionConnection:
        """The session as a SQLAlchemy Connection, in autocommit."""
        with self.session():
            if self._connection.closed:
                self._connection = SessionConnection(self._connection.engine, self.statements)
        return self._connection

    def execute(self, statement: Any, parameters: Parameters = None) -> sqlalchemy.CursorResult[Any]:
        """Run SQL text or a SQLAlchemy statement in this session.

        >>> get_context().execute("SELECT ? + 1", [41]).scalar()
        42
        """
        return self.connection.execute(statement, parameters)

    def close(self) -> None:
        """Drop the temporary results and disconnect. An open transaction is rolled back."""
        # The server would drop them too, but only some time after close() has returned.
        with suppress(psycopg.Error):
            self._session.rollback()
            self._session.execute("DISCARD TEMP")
        self._session.close()
        if Context._current is self:
            Context._current = None

    def _make_current(self) -> Self:
        if Context._current is not self:
            self._displaced, Context._current = Context._current, self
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
            Context._current = outer

    def __repr__(self) -> str:
        return f"<Context {self.url}, {'closed' if self.closed else f'{self.placement_name} placement'}>"


def _open(connect: Connect, dialect: str | None, *, autocommit: bool) -> Connection:
    with translated_errors():
        connection = connect()
        connection.autocommit = True
        # A prepared statement fails once its table has been replaced by one with other columns.
        connection.prepare_threshold = None
        connection.execute("SET client_encoding = 'UTF8'")
        if dialect is not None:
            connection.execute("SELECT set_config('sto.dialect', sto._dialect(%s), false)", [dialect])
        connection.autocommit = autocommit
    return connection


def create_context(
    host: str | None = None,
    username: str | None = None,
    password: str | None = None,
    tdsqlengine: sqlalchemy.Engine | None = None,
    temp_database_name: str | None = None,
    logmech: str | None = None,
    logdata: str | None = None,
    database: str | None = None,
    url_encode: bool = True,
    *,
    url: str | None = None,
    placement: str = "server",
    dialect: str | None = None,
    **libpq_keywords: Any,
) -> Context:
    """Connect, and make the new context the current one. Earlier ones stay open while they are in use.

    The first argument is a URL or a host. With neither, the database is STOPERATOR_URL, else the embedded
    server. Scripts run on the database's host, or with `placement="client"` on this machine. Other keywords,
    such as `port` and `sslmode`, go to libpq. `temp_database_name`, `logmech`, `logdata` and `url_encode`
    have no effect on PostgreSQL.

    >>> with create_context(dialect="teradata"):
    ...     execute_sql("SHOW sto.dialect").fetchone()
    ('teradata',)
    """
    for name, value in {"host": host, "url": url, "placement": placement, "dialect": dialect}.items():
        if value is not None:
            check_text(name, value)
    if host and is_url(host):
        if url:
            raise ConflictingArguments("the URL is given twice, as the first argument and as url", 2061)
        url, host = host, None
    keywords = {"host": host, "user": username, "password": password, "dbname": database} | libpq_keywords
    return Context(connector(url, tdsqlengine, keywords), placement, dialect)._make_current()


def get_context() -> Context | None:
    """The current context, or None.

    >>> get_context().execute("SET SESSION SEARCHUIFDBPATH = public;").close()
    """
    return Context._current


def get_connection() -> SessionConnection | None:
    """The current context's session as a SQLAlchemy Connection, or None. It sees the temporary results.

    >>> pandas.read_sql("SELECT name FROM barrier", get_connection())
                           name
    0  Old Macdonald Had A Farm
    """
    return Context._current.connection if Context._current else None


def set_context(tdsqlengine: sqlalchemy.Engine, temp_database_name: str | None = None) -> Context:
    """Make a context the current one, or open one through a SQLAlchemy Engine.

    >>> first, second = create_context(), create_context()
    >>> set_context(first) is get_context()
    True
    """
    check_type("tdsqlengine", tdsqlengine, sqlalchemy.Engine, "a context or a SQLAlchemy Engine")
    if isinstance(tdsqlengine, Context):
        return tdsqlengine._make_current()
    return create_context(tdsqlengine=tdsqlengine)


def remove_context() -> bool:
    """Close the current context, which drops its temporary results. Installed files stay.

    >>> remove_context(), get_context()
    (True, None)
    """
    if Context._current:
        Context._current.close()
    return True


def context_or_current(ctx: Context | None) -> Context:
    context = ctx or Context._current
    if context is None:
        raise NoContext("no context is open", hint="Call create_context() first.")
    check_type("ctx", context, Context, "a context")
    return context


def with_operator(ctx: Context | None) -> Context:
    """Like `context_or_current`, for calls that need the schema `sto`."""
    context = context_or_current(ctx)
    with context.session() as session:
        [(usable, role)] = session.execute(
            "SELECT has_schema_privilege(to_regnamespace('sto'), 'USAGE'), quote_ident(current_user)"
        )
    if usable is None:
        raise SetupError("schema sto is not installed in this database", hint="Run `stoperator install`.")
    if not usable:
        raise PermissionDenied(
            f"role {role} may not use stoperator",
            hint=f"Ask for: GRANT sto_user TO {role}. To install files too, it needs sto_author.",
        )
    return context


def execute_sql(
    statement: str,
    parameters: Parameters = None,
    ignore_errors: str | int | Sequence[str | int] | None = None,
    *,
    ctx: Context | None = None,
) -> psycopg.Cursor[Any]:
    """Run SQL and return psycopg's cursor. It commits at once, unless you have run BEGIN.

    Markers are `?`, `%s` or `%(name)s`. A list of rows runs the statement for each, all or nothing.
    `ignore_errors` lists SQLSTATEs to pass over. Teradata's SCRIPT queries and SYSUIF calls are translated.

    >>> execute_sql("SELECT name FROM barrier WHERE id = ?", [1]).fetchall()
    [('Old Macdonald Had A Farm',)]
    """
    codes = [ignore_errors] if isinstance(ignore_errors, str | int) else ignore_errors or []
    ignored = {_TERADATA_SQLSTATES.get(code) if isinstance(code, int) else code for code in codes} - {None}
    context = context_or_current(ctx)
    with context.session() as session:
        cursor = session.cursor()
        try:
            text, values, is_batch = context.statements.prepare(statement, parameters)
            if is_batch:
                with session.transaction():
                    cursor.executemany(text, values)
            else:
                cursor.execute(text, values)
        except (psycopg.Error, Error) as error:
            if error.sqlstate not in ignored:
                raise
    return cursor
