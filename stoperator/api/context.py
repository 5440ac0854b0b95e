"""Context, and teradataml's functions that open one, keep track of the current one, and run SQL in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import psycopg
import sqlalchemy

from stoperator.api.base_context import BaseContext, context_or_current
from stoperator.api.connectors import connector, is_url
from stoperator.api.dataframe import DataFrame
from stoperator.api.environments import (
    create_environment,
    list_environments,
    list_packages,
    remove_environment,
)
from stoperator.api.files import install_file, list_files, remove_file
from stoperator.api.log import view_log
from stoperator.api.operators import create_operator
from stoperator.api.script import Script
from stoperator.api.session_connection import SessionConnection
from stoperator.api.statements import StatementParameters
from stoperator.api.tables import copy_to_sql, db_drop_table, db_list_tables, load_example_data
from stoperator.checks import check_text, check_type
from stoperator.errors import TERADATA_NUMBERS, ConflictingArguments, Error

if TYPE_CHECKING:
    from distributed import Client

_Result = TypeVar("_Result")


def execute_sql(
    statement: str,
    parameters: StatementParameters = None,
    ignore_errors: str | int | Sequence[str | int] | None = None,
    *,
    ctx: BaseContext | None = None,
) -> psycopg.Cursor[Any]:
    """Run SQL and return psycopg's cursor. It commits at once, unless you have run BEGIN.

    Markers are `?`, `%s` or `%(name)s`. A list of rows runs the statement for each, all or nothing.
    `ignore_errors` lists SQLSTATEs to pass over. Teradata's SCRIPT queries and SYSUIF calls are translated.

    >>> execute_sql("SELECT name FROM barrier WHERE id = ?", [1]).fetchall()
    [('Old Macdonald Had A Farm',)]
    """
    codes = [ignore_errors] if isinstance(ignore_errors, str | int) else ignore_errors or []
    ignored = {*codes, *(state for state, number in TERADATA_NUMBERS.items() if number in codes)} - {None}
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


class _WithContext(Generic[_Result]):
    """Makes a function a method, which passes the context as `ctx`."""

    def __init__(self, function: Callable[..., _Result]) -> None:
        self._function = function

    def __get__(self, context: BaseContext | None, owner: type) -> Callable[..., _Result]:
        return partial(self._function, ctx=context)


class _FrameMaker:
    """The class DataFrame, with a context filled in."""

    def __init__(self, context: BaseContext) -> None:
        self._context = context
        self.from_table = partial(DataFrame.from_table, ctx=context)
        self.from_query = partial(DataFrame.from_query, ctx=context)

    def __call__(self, *arguments: Any, **keywords: Any) -> DataFrame:
        return DataFrame(*arguments, ctx=self._context, **keywords)


class Context(BaseContext):
    """One session with PostgreSQL, which holds its settings and its temporary results.

    It is also a SQLAlchemy Engine. As with any Engine, `connect()` and `begin()` open further connections,
    which have their own transactions and do not see this session's temporary tables. In a Teradata context
    they use this session.
    Threads that share a context take turns, and a forked process gets a session of its own.

    >>> with create_context() as context:
    ...     context.execute("SELECT count(*) FROM barrier").scalar()
    1
    """

    Script = _WithContext(Script)
    copy_to_sql = _WithContext(copy_to_sql)
    create_environment = _WithContext(create_environment)
    db_drop_table = _WithContext(db_drop_table)
    db_list_tables = _WithContext(db_list_tables)
    execute_sql = _WithContext(execute_sql)
    install_file = _WithContext(install_file)
    list_environments = _WithContext(list_environments)
    list_files = _WithContext(list_files)
    list_packages = _WithContext(list_packages)
    load_example_data = _WithContext(load_example_data)
    remove_environment = _WithContext(remove_environment)
    remove_file = _WithContext(remove_file)
    view_log = _WithContext(view_log)
    create_operator = _WithContext(create_operator)

    @property
    def DataFrame(self) -> _FrameMaker:
        return _FrameMaker(self)

    # Jobs are imported on first use, since they take long to load and need a Unix system.
    @property
    def Job(self) -> Callable[..., Any]:
        from stoperator.api.job import Job

        return partial(Job, ctx=self)

    @property
    def run_job(self) -> Callable[..., Any]:
        from stoperator.api.job import run_job

        return partial(run_job, ctx=self)

    @property
    def drop_job(self) -> Callable[..., bool]:
        from stoperator.api.job import drop_job

        return partial(drop_job, ctx=self)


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
    placement: str | Client | None = None,
    dialect: str | None = None,
    sql_dialect: str = "postgresql",
    environment: str | None = None,
    **libpq_keywords: Any,
) -> Context:
    """Connect, and make the new context the current one. Earlier ones stay open while they are in use.

    The first argument is a URL or a host. With neither, the database is STOPERATOR_URL, else the embedded
    server. Scripts run on the database's host, or on this machine if the installation is client-only.
    `placement` chooses: "server", "client", a Dask client or "dask://host:port". Other keywords, such as `port`
    and `sslmode`, go to libpq. `temp_database_name`, `logmech`, `logdata` and `url_encode` have no effect on
    PostgreSQL.

    With `sql_dialect="teradata"`, every statement, filter and key has Teradata's meaning, and `dialect` defaults
    to "teradata". `environment` is that of every script and function that names no other.

    >>> with create_context(dialect="teradata"):
    ...     execute_sql("SHOW sto.dialect").fetchone()
    ('teradata',)
    """
    for name, value in {"host": host, "url": url, "dialect": dialect, "environment": environment}.items():
        if value is not None:
            check_text(name, value)
    if host and is_url(host):
        if url:
            raise ConflictingArguments("the URL is given twice, as the first argument and as url", 2061)
        url, host = host, None
    keywords = {"host": host, "user": username, "password": password, "dbname": database} | libpq_keywords
    return Context(
        connector(url, tdsqlengine, keywords), placement, dialect, sql_dialect, environment
    )._make_current()


def get_context() -> Context | None:
    """The current context, or None.

    >>> get_context().execute("SET SESSION SEARCHUIFDBPATH = public;").close()
    """
    return cast(Context | None, BaseContext._current)


def get_connection() -> SessionConnection | None:
    """The current context's session as a SQLAlchemy Connection, or None. It sees the temporary results.

    >>> pandas.read_sql("SELECT name FROM barrier", get_connection())
                           name
    0  Old Macdonald Had A Farm
    """
    return BaseContext._current.connection if BaseContext._current else None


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
    if BaseContext._current:
        BaseContext._current.close()
    return True
