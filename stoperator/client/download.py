"""A query's result as Arrow or pandas data, by binary COPY."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import generators, pq, sql

from stoperator.client.binary_copy import CODECS, TEXT, Codec, arrays_of, decimals, split_rows
from stoperator.db.connection import Connection
from stoperator.db.copy_out import copy_rows
from stoperator.db.settings import EXACT_TEXT, UTF8, settings
from stoperator.errors import BadValue, InvalidSource, translated_errors

if TYPE_CHECKING:
    import pandas as pd

# Large enough to hide numpy's cost per call, small enough to stay in the processor's cache.
BLOCK_BYTES = 1024 * 1024
# A cast to text would not do: inet's adds a mask. IS NULL would not do: it holds for a row of NULLs.
PRINTED = "CASE WHEN num_nulls({0}) = 0 THEN concat({0}) END"
PYTHON_DAYS = range(-719_162, 2_932_897)


@dataclass(frozen=True)
class _Column:
    name: str
    codec: Codec
    # How the server should send it.
    expression: str = "{0}"
    is_numeric: bool = False


def to_arrow(connection: Connection, query: str | sql.Composable) -> pa.Table:
    """Run `query` once and return all its rows. Types that Arrow lacks, such as uuid, come as text."""
    columns, values = _download(connection, query)
    return pa.Table.from_arrays(values, names=[column.name for column in columns])


def to_pandas(connection: Connection, query: str | sql.Composable) -> pd.DataFrame:
    """Like `to_arrow`. A column has its usual numpy type unless that would change one of its values."""
    import pandas as pd

    columns, values = _download(connection, query)
    frame = pd.DataFrame(dict(enumerate(map(_series, columns, values))), copy=False)
    frame.columns = pd.Index([column.name for column in columns])
    return frame


def _download(
    connection: Connection, query: str | sql.Composable
) -> tuple[list[_Column], list[pa.ChunkedArray]]:
    with translated_errors(), settings(connection, UTF8):
        text = (query if isinstance(query, str) else query.as_string(connection)).rstrip("; \t\r\n")
        columns = _describe(connection, text)
        codecs = [column.codec for column in columns]
        printed = any(column.expression == PRINTED for column in columns)
        with (
            settings(connection, EXACT_TEXT if printed else {}),
            closing(copy_rows(connection, _copy_statement(text, columns), BLOCK_BYTES)) as blocks,
        ):
            pieces = [list(split_rows(*rows, codecs, first=index == 0)) for index, rows in enumerate(blocks)]
    return columns, list(map(_finish, columns, zip(*pieces, strict=True)))


def _describe(connection: Connection, query: str) -> list[_Column]:
    """The query's columns, without running it. PostgreSQL reports a domain as its base type."""
    pgconn = connection.pgconn
    with connection.lock:
        for send in (
            partial(pgconn.send_prepare, b"", query.encode()),
            partial(pgconn.send_describe_prepared, b""),
        ):
            send()
            [result] = connection.wait(generators.execute(pgconn))
            if result.status != pq.ExecStatus.COMMAND_OK:
                raise psycopg.errors.error_from_result(result)
    if not result.nfields:
        raise InvalidSource("the statement returns no columns", hint="Give a query, or add RETURNING.")
    return [
        _column((result.fname(index) or b"").decode(), result.ftype(index), result.fmod(index))
        for index in range(result.nfields)
    ]


def _column(name: str, oid: int, modifier: int) -> _Column:
    known = psycopg.postgres.types.get(oid)
    if known is None:
        return _Column(name, TEXT, PRINTED)
    is_array = oid == known.array_oid
    if known.name in CODECS:
        codec, expression = CODECS[known.name], "{0}"
    elif known.name in ("numeric", "uuid", "jsonb"):
        codec, expression = TEXT, "{0}::text[]" if is_array else "{0}::text"
    else:
        return _Column(name, TEXT, PRINTED)
    if known.name == "numeric":
        codec = Codec(
            pa.string(), partial(decimals, known.get_precision(modifier), known.get_scale(modifier))
        )
    if is_array:
        return _Column(name, arrays_of(codec), expression)
    return _Column(name, codec, expression, is_numeric=known.name == "numeric")


def _copy_statement(query: str, columns: list[_Column]) -> str:
    names = [f"c{index}" for index in range(len(columns))]
    sent = [column.expression.format(name) for column, name in zip(columns, names, strict=True)]
    if sent != names:
        query = f"WITH result({', '.join(names)}) AS ({query}\n) SELECT {', '.join(sent)} FROM result"
    return f"COPY ({query}\n) TO STDOUT (FORMAT binary)"


def _finish(column: _Column, pieces: tuple[pa.Array, ...]) -> pa.ChunkedArray:
    try:
        return column.codec.finish(pa.chunked_array(pieces))
    except (ValueError, OverflowError) as error:
        raise BadValue(
            f'column "{column.name}" does not fit an Arrow type: {error}',
            hint="Cast it to text in the query.",
        ) from None


def _series(column: _Column, values: pa.ChunkedArray) -> pd.Series[Any]:
    import pandas as pd

    kind = values.type
    if column.is_numeric and pa.types.is_string(kind):
        return pd.Series([text and Decimal(text) for text in values.to_pylist()], dtype=object)
    if pa.types.is_list(kind):
        return pd.Series(values.to_pylist(), dtype=object)
    options: dict[str, Any] = {}
    holds_nan_and_null = (
        pa.types.is_floating(kind) and values.null_count and pc.any(pc.is_nan(values)).as_py()
    )
    if pa.types.is_decimal(kind) or holds_nan_and_null:
        options["types_mapper"] = pd.ArrowDtype
    elif values.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        nullable = pd.array(pa.array([], kind).to_numpy(zero_copy_only=False)).dtype
        options["types_mapper"] = {kind: nullable}.get
    elif pa.types.is_date(kind):
        extremes = pc.min_max(values.cast(pa.int32())).as_py().values()
        options["date_as_object"] = all(day is None or day in PYTHON_DAYS for day in extremes)
    series: pd.Series[Any] = values.to_pandas(**options)
    return series
