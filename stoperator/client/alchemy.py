"""Where SQLAlchemy meets the client: its statements as plain SQL, and its Connection on our session."""

from __future__ import annotations

from functools import partial
from typing import Any

import psycopg
import sqlalchemy
from psycopg import sql
from sqlalchemy.dialects.postgresql.base import PGCompiler, PGDialect
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.types import NullType, TypeEngine

from stoperator.client.statements import Statements
from stoperator.db.connection import Connection
from stoperator.db.copy_out import recover
from stoperator.errors import WrongValue, from_psycopg


class _LiteralCompiler(PGCompiler):
    """Leaves quoting to psycopg, which has a literal for every value that it can send."""

    def render_literal_bindparam(
        self, bindparam: sqlalchemy.BindParameter[Any], *args: Any, **kw: Any
    ) -> Any:
        # SQLAlchemy would write NULL.
        if bindparam.required:
            raise WrongValue(f"the query's parameter {bindparam.key!r} has no value", hint="Give it one.")
        return super().render_literal_bindparam(bindparam, *args, **kw)  # type: ignore[no-untyped-call]

    def render_literal_value(self, value: Any, type_: TypeEngine[Any]) -> str:
        process = type_.dialect_impl(self.dialect).bind_processor(self.dialect)
        return sql.Literal(process(value) if process else value).as_string()


class _TextDialect(PGDialect):
    statement_compiler = _LiteralCompiler
    supports_native_decimal = True


# Under the named style, a percent sign is not doubled.
DIALECT = _TextDialect(paramstyle="named")  # type: ignore[no-untyped-call]


def sql_text(statement: sqlalchemy.ClauseElement) -> str:
    """The statement with its values written in, since the operator takes its source as text."""
    try:
        return str(statement.compile(dialect=DIALECT, compile_kwargs={"literal_binds": True}))
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise WrongValue(f"the query cannot be written as SQL: {error.__cause__ or error}") from error


def verbatim(query: str) -> sqlalchemy.TextClause:
    """SQL in which a colon starts no parameter."""
    return sqlalchemy.text(query.replace(":", r"\:"))


def type_named(name: str) -> TypeEngine[Any]:
    """SQLAlchemy's type for one of PostgreSQL's, which tells it what `+` and `/` mean."""
    kind: type[TypeEngine[Any]] = DIALECT.ischema_names.get(name, NullType)
    return kind()


class SessionConnection(sqlalchemy.Connection):
    """A SQLAlchemy Connection that also takes SQL as a str, as teradataml's users expect."""

    def __init__(self, engine: sqlalchemy.Engine, statements: Statements) -> None:
        super().__init__(engine)
        self.statements = statements

    def execute(self, statement: Any, parameters: Any = None, **options: Any) -> sqlalchemy.CursorResult[Any]:
        if not isinstance(statement, str):
            return super().execute(statement, parameters, **options)
        text, values, is_batch = self.statements.prepare(statement, parameters)
        if values is None:
            return self.exec_driver_sql(text, execution_options={"no_parameters": True})
        if is_batch:
            return self.exec_driver_sql(text, [_row(row) for row in values])
        return self.exec_driver_sql(text, [_row(values)])


def _row(values: Any) -> Any:
    return tuple(values) if isinstance(values, list) else values


def session_engine(session: Connection) -> sqlalchemy.Engine:
    """An Engine whose one connection is `session`."""
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: session,
        poolclass=sqlalchemy.StaticPool,
        pool_reset_on_return=None,
        isolation_level="AUTOCOMMIT",
    )
    sqlalchemy.event.listen(engine, "handle_error", partial(_keep_session_and_translate, session))
    return engine


def _keep_session_and_translate(session: Connection, failure: ExceptionContext) -> None:
    # SQLAlchemy would close the connection on Ctrl-C, and the results with it.
    failure.is_disconnect = False
    if isinstance(failure.original_exception, KeyboardInterrupt):
        recover(session)
    if isinstance(failure.original_exception, psycopg.Error):
        raise from_psycopg(failure.original_exception)
