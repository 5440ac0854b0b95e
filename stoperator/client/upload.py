"""Load pandas data, Arrow data or a file into a table, by COPY."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
from psycopg import generators, sql

from stoperator.db.connection import Connection
from stoperator.db.names import column_named, quoted
from stoperator.db.settings import UTF8, settings
from stoperator.errors import BadValue, InvalidSource, InvalidTarget, translated_errors
from stoperator.guest.channel import Refusal
from stoperator.guest.csv_copy import column_type, encode, slices

if TYPE_CHECKING:
    import pandas as pd

# Small enough that the server parses one slice while we encode the next.
SLICE_BYTES = 256 * 1024
CSV = "FORMAT csv"

COLUMNS = """
    SELECT attname::text, atttypid::regtype::text FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
# For a type that has no empty value, the empty string is NULL.
NEVER_EMPTY = """
    SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
    WHERE attrelid = %s::regclass AND attname = ANY (%s)
      AND (typcategory IN ('A', 'B', 'D', 'I', 'N', 'R', 'T') OR typname IN ('uuid', 'json', 'jsonb'))
"""


def upload(
    connection: Connection,
    table: sql.Composable,
    data: pd.DataFrame | pa.Table | pa.RecordBatch | pa.RecordBatchReader | str | os.PathLike[str],
    *,
    types: Mapping[str, str] | None = None,
    create: bool = True,
    temporary: bool = False,
) -> int:
    """Load all of `data` or none of it, and return the row count.

    With `create` the table is made first, and `types` overrides the SQL types of the columns it names.
    Without, rows are appended by column name. A pandas index is left out, and pandas' NaN is NULL.
    """
    with translated_errors(), settings(connection, UTF8), connection.transaction():
        declared = dict(types or {}) if create else _columns(connection, table)
        batches = _batches(data, text_columns=[name for name, kind in declared.items() if is_text(kind)])
        if not batches.schema.names:
            raise InvalidSource("the data has no columns", hint="Give it at least one.")
        chosen = {column_named(name, batches.schema.names): kind for name, kind in (types or {}).items()}
        if create:
            _create(connection, table, batches.schema, chosen, temporary)
            targets = _columns(connection, table)
        else:
            targets = _matched(batches.schema.names, declared)
        blocks = (encode(rows, list(targets.values())) for rows in slices(batches, SLICE_BYTES))
        return _copy(connection, table, targets, blocks, CSV)


def is_text(sql_type: str) -> bool:
    return sql_type.lower().startswith(("text", "varchar", "char"))


def _batches(data: Any, text_columns: Collection[str]) -> pa.RecordBatchReader:
    if isinstance(data, str | os.PathLike):
        from stoperator.readers.options import Options
        from stoperator.readers.reader import read

        return read(Path(data), Options(text_columns=text_columns))
    if isinstance(data, pa.RecordBatchReader):
        return data
    if isinstance(data, pa.Table | pa.RecordBatch):
        return pa.table(data).to_reader()
    import pandas as pd

    from stoperator.guest.from_pandas import from_pandas

    if not isinstance(data, pd.DataFrame):
        raise InvalidSource(
            f"cannot load a value of type {type(data).__name__}",
            hint="Give a pandas DataFrame, Arrow data or the path of a file.",
        )
    try:
        return from_pandas(data).to_reader()
    except Refusal as refusal:
        raise BadValue(str(refusal), hint=refusal.outcome["hint"]) from None


def _columns(connection: Connection, table: sql.Composable) -> dict[str, str]:
    return dict(connection.execute(COLUMNS, [table.as_string(connection)]).fetchall())


def _create(
    connection: Connection,
    table: sql.Composable,
    schema: pa.Schema,
    types: Mapping[str, str],
    temporary: bool,
) -> None:
    columns = [
        sql.SQL(f"{quoted(field.name)} {types.get(field.name) or column_type(field)}") for field in schema
    ]
    statement = sql.SQL("CREATE TEMPORARY TABLE {} ({})" if temporary else "CREATE TABLE {} ({})")
    connection.execute(statement.format(table, sql.SQL(", ").join(columns)))


def _matched(names: list[str], columns: Mapping[str, str]) -> dict[str, str]:
    found = [column_named(name, columns, "the table") for name in names]
    if repeated := [name for name in found if found.count(name) > 1]:
        raise InvalidTarget(
            f'the data has two columns for "{repeated[0]}"', hint="Drop or rename one of them."
        )
    return {name: columns[name] for name in found}


def copy_in(
    connection: Connection, table: sql.Composable, names: list[str], blocks: Iterable[bytes], options: str
) -> int:
    """Append rows that are in one of COPY's formats already, by column name, and return their count."""
    with translated_errors(), settings(connection, UTF8), connection.transaction():
        return _copy(connection, table, _matched(names, _columns(connection, table)), blocks, options)


def _copy(
    connection: Connection,
    table: sql.Composable,
    names: Collection[str],
    blocks: Iterable[bytes | memoryview],
    options: str,
) -> int:
    columns = sql.SQL(", ").join(map(sql.Identifier, names))
    with connection.cursor() as cursor:
        [(never_empty,)] = cursor.execute(NEVER_EMPTY, [table.as_string(connection), list(names)])
        if never_empty and options == CSV:
            options += f", FORCE_NULL ({never_empty})"
        try:
            with cursor.copy(
                sql.SQL("COPY {} ({}) FROM STDIN ({})").format(table, columns, sql.SQL(options))
            ) as copy:
                for block in blocks:
                    copy.write(block)
                    # libpq would hold in memory all that the server has yet to take.
                    connection.wait(generators.send(connection.pgconn))
        except psycopg.DataError as error:
            raise BadValue(
                error.diag.message_primary or str(error),
                detail=error.diag.context,
                hint="Nothing was loaded. Correct the value, or give the column a type that holds it.",
            ) from None
        return cursor.rowcount
