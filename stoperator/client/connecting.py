"""The ways of naming a database, each reduced to a function that opens a connection to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import psycopg
import sqlalchemy

from stoperator.admin.embedded import database_url
from stoperator.checks import check_type
from stoperator.db.connection import Connection
from stoperator.errors import ConflictingArguments, WrongValue, translated_errors

Connect = Callable[[], Connection]


def is_url(text: str) -> bool:
    """Tell a URL or a libpq `key=value` string from a host name."""
    return "://" in text or "=" in text


def connector(url: str | None, engine: sqlalchemy.Engine | None, keywords: Mapping[str, Any]) -> Connect:
    """`keywords` are libpq's, and win over the URL."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if engine is not None:
        if url or keywords:
            raise ConflictingArguments("give either tdsqlengine or the connection's details, not both", 2061)
        return _engine_connector(engine)
    if url is None and "host" in keywords:
        return partial(psycopg.connect, **keywords)
    url = database_url(url)
    if url.startswith("postgresql+"):
        return partial(psycopg.connect, **_libpq_keywords(sqlalchemy.make_url(url)) | keywords)
    return partial(psycopg.connect, url, **keywords)


def open_connection(connect: Connect, dialect: str | None, *, autocommit: bool) -> Connection:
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


def _engine_connector(engine: sqlalchemy.Engine) -> Connect:
    check_type("tdsqlengine", engine, sqlalchemy.Engine, "a SQLAlchemy Engine")
    if engine.name != "postgresql":
        raise WrongValue(f"tdsqlengine must connect to PostgreSQL, not to {engine.name}", 2007)
    if engine.driver != "psycopg":
        return partial(psycopg.connect, **_libpq_keywords(engine.url))

    # Taken from the engine's pool, so that its `connect_args`, `creator` and events apply.
    def connect() -> Connection:
        pooled = engine.raw_connection()
        pooled.detach()
        return cast(Connection, pooled.dbapi_connection)

    return connect


def _libpq_keywords(url: sqlalchemy.URL) -> dict[str, Any]:
    return url.translate_connect_args(username="user", database="dbname") | dict(url.query)
