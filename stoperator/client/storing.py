"""Stores a DataFrame, pandas data, Arrow data or a file in a named table: all of it, or nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from stoperator.client.context import Context
from stoperator.client.declarations import Declared, column_types
from stoperator.client.download import to_arrow
from stoperator.client.relation import Relation
from stoperator.client.upload import _batches, is_text, upload
from stoperator.db.connection import Connection
from stoperator.db.names import column_named, match_name
from stoperator.db.publish import kept_types, publish, query_rows, target_named
from stoperator.db.rows import Rows, TableColumn
from stoperator.errors import InvalidSource
from stoperator.guest.csv_copy import column_type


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
    chosen = column_types("types", types or {})
    with context.session() as session, session.transaction():
        name = target_named(session, table_name, if_exists, schema_name, temporary)
        kept = kept_types(session, name, if_exists)
        if not isinstance(data, Relation):
            rows = data_rows(session, data, chosen, kept)
        elif data.context is context:
            chosen = _by_column(chosen, data.types)
            columns = [TableColumn(*column) for column in data.types.items()]
            rows = query_rows(
                session, data.query, columns, None if kept and if_exists == "append" else chosen
            )
        else:
            with data.context.session() as source:
                fetched = to_arrow(source, data.query)
            rows = data_rows(session, fetched, {**data.types, **_by_column(chosen, data.types)}, kept)
        if kept and if_exists == "append":
            # A caller's mistake, with the nearest name as its hint.
            for column in rows.columns:
                column_named(column.name, kept, "the table")
        publish(session, name, rows, if_exists)


def data_rows(connection: Connection, data: Any, chosen: Mapping[str, str], kept: Mapping[str, str]) -> Rows:
    """A column has the type that the table keeps, else the chosen one, else that of its values."""
    batches = _batches(data, [name for name, kind in {**chosen, **kept}.items() if is_text(kind)])
    if not batches.schema.names:
        raise InvalidSource("the data has no columns", hint="Give it at least one.")
    chosen = _by_column(chosen, batches.schema.names)
    columns = [
        TableColumn(own, kept[own])
        if (own := match_name(field.name, kept))
        else TableColumn(field.name, chosen.get(field.name) or column_type(field))
        for field in batches.schema
    ]
    return Rows(columns, partial(upload, connection, data=batches, create=False), may_read_target=False)


def _by_column(types: Mapping[str, str], columns: Collection[str]) -> dict[str, str]:
    return {column_named(name, columns): kind for name, kind in types.items()}
