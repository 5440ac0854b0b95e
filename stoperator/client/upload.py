"""Load pandas data, Arrow data or a file into a table, by COPY."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
from psycopg import sql

from stoperator.client.names import column_named, quoted
from stoperator.client.settings import UTF8, settings
from stoperator.errors import BadValue, InvalidSource, InvalidTarget, translated_errors
from stoperator.guest.channel import Refusal
from stoperator.guest.csv_copy import column_type, encode
from stoperator.placement.call import Connection

if TYPE_CHECKING:
    import pandas as pd

# Small enough that the server parses one slice while we encode the next.
SLICE_BYTES = 256 * 1024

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
        batches = _batches(data, text_columns=[name for name, kind in declared.items() if _is_text(kind)])
        if not batches.schema.names:
            raise InvalidSource("the data has no columns", hint="Give it at least one.")
        chosen = {column_named(name, batches.schema.names): kind for name, kind in (types or {}).items()}
        if create:
            _create(connection, table, batches.schema, chosen, temporary)
            targets = _columns(connection, table)
        else:
            targets = _matched(batches.schema.names, declared)
        return _copy(connection, table, targets, batches)


def _is_text(sql_type: str) -> bool:
    return sql_type.lower().startswith(("text", "varchar", "char"))


def _batches(data: Any, text_columns: Collection[str]) -> pa.RecordBatchReader:
    if isinstance(data, str | os.PathLike):
        from stoperator.client.reader import read
        from stoperator.client.reading.options import Options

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


def _copy(
    connection: Connection, table: sql.Composable, targets: Mapping[str, str], batches: pa.RecordBatchReader
) -> int:
    names = sql.SQL(", ").join(map(sql.Identifier, targets))
    with connection.cursor() as cursor:
        [(never_empty,)] = cursor.execute(NEVER_EMPTY, [table.as_string(connection), list(targets)])
        options = sql.SQL(f"FORMAT csv, FORCE_NULL ({never_empty})" if never_empty else "FORMAT csv")
        try:
            with cursor.copy(sql.SQL("COPY {} ({}) FROM STDIN ({})").format(table, names, options)) as copy:
                for rows in _slices(batches):
                    copy.write(encode(rows, list(targets.values())))
        except psycopg.DataError as error:
            raise BadValue(
                error.diag.message_primary or str(error),
                detail=error.diag.context,
                hint="Nothing was loaded. Correct the value, or give the column a type that holds it.",
            ) from None
        return cursor.rowcount


def _slices(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        step = max(1, len(batch) * SLICE_BYTES // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step)
