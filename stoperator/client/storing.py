"""Puts rows into a named table: new, appended or replaced, and all or nothing."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from stoperator.checks import check_choice
from stoperator.client.context import Context
from stoperator.client.declarations import Declared, column_types
from stoperator.client.download import to_arrow
from stoperator.client.relation import Relation, of_existing
from stoperator.client.upload import upload
from stoperator.db.names import TEMPORARY_SCHEMA, TableName, column_named, find_table, quoted, table_named
from stoperator.errors import ConflictingArguments, InvalidTarget


def store(
    context: Context,
    data: Any,
    table_name: str,
    *,
    schema_name: str | None,
    if_exists: str,
    temporary: bool,
    types: Mapping[str, Declared] | None,
) -> None:
    """`data` is a Relation, or anything that `upload` takes."""
    check_choice("if_exists", if_exists, ("append", "fail", "replace"))
    sql_types = column_types("types", types or {})
    with context.session() as session, session.transaction():
        wanted = table_named(session, table_name, schema_name)
        if temporary:
            if wanted.schema not in (None, TEMPORARY_SCHEMA):
                raise ConflictingArguments("a temporary table cannot be in a schema of your choice", 2061)
            wanted = wanted._replace(schema=TEMPORARY_SCHEMA)
        existing = find_table(session, wanted)
        if existing is None:
            _load(context, data, wanted, sql_types, create=True)
        elif if_exists == "fail":
            raise InvalidTarget(f"table {existing} exists", hint="Pass if_exists='append' or 'replace'.")
        elif if_exists == "append":
            _load(context, data, existing, sql_types, create=False)
        else:
            # Filled before the drop, since the new rows may come from the old table.
            schema = wanted.schema if existing.schema == TEMPORARY_SCHEMA else existing.schema
            fresh = TableName(schema, f"sto_replacement_{secrets.token_hex(8)}")
            _load(context, data, fresh, sql_types, create=True)
            session.execute(f"DROP TABLE {existing}")
            session.execute(f"ALTER TABLE {fresh} RENAME TO {quoted(existing.name)}")


def _load(context: Context, data: Any, table: TableName, types: dict[str, str], *, create: bool) -> None:
    if isinstance(data, Relation):
        types = {column_named(name, data.types): kind for name, kind in types.items()}
        types = {**data.types, **types}
        if data.context is context:
            _insert(data, table, types, create=create)
            return
        with data.context.session() as source:
            data = to_arrow(source, data.query)
    with context.session() as session:
        upload(session, table.identifier, data, types=types, create=create)


def _insert(rows: Relation, table: TableName, types: dict[str, str], *, create: bool) -> None:
    with rows.context.session() as session:
        if create:
            columns = ", ".join(f"{quoted(name)} {kind}" for name, kind in types.items())
            session.execute(f"CREATE TABLE {table} ({columns})")
        targets = of_existing(rows.context, table).types
        names = ", ".join(quoted(column_named(name, targets, owner="the table")) for name in types)
        values = ", ".join(_converted(name, rows.types[name], kind) for name, kind in types.items())
        session.execute(f"INSERT INTO {table} ({names}) SELECT {values} FROM ({rows.query}) AS stored")


def _converted(name: str, current: str, wanted: str) -> str:
    # Assignment turns anything into text, and refuses what is too long, which a cast would cut short.
    if wanted == current or "char" in wanted.lower():
        return quoted(name)
    return f"CAST({quoted(name)} AS {wanted})"
