"""A column that passes through a script keeps its type, which pandas may lack: uuid, numeric(12, 2), an enum."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from .. import csv_copy, typed

# By column name, then by input. Of the tables that are no input, only the latest is kept.
_seen: dict[str, dict[str | None, tuple[typed.Column, pa.ChunkedArray]]] = {}


def remember(source: str | None, columns: list[typed.Column], table: pa.Table) -> None:
    for column, values in zip(columns, table.columns, strict=True):
        _seen.setdefault(column["name"], {})[source] = (column, values)


def type_of(field: pa.Field, values: pa.ChunkedArray) -> str:
    own = csv_copy.column_type(field)
    for column, read in _seen.get(field.name, {}).values():
        if column["type"] == own:
            return own
        # pandas has no type for a column without values, or makes it float.
        is_blank = values.null_count == len(values) and (values.type == pa.null() or len(values) > 0)
        if is_blank or _are_among(values, read, column["base"]):
            return str(column["type"])
    return own


def _are_among(values: pa.ChunkedArray, read: pa.ChunkedArray, base: str) -> bool:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if not _could_pass(values, read, base):
        return False
    try:
        read = read.cast(values.type)
        return bool(values.equals(read) or pc.all(pc.is_in(values.drop_null(), read), min_count=0).as_py())
    except pa.ArrowException:
        return False


def _could_pass(values: pa.ChunkedArray, read: pa.ChunkedArray, base: str) -> bool:
    """Whether the values are still of the kind that the script was given. Text that it has parsed is not."""
    kind = values.type
    if pa.types.is_floating(kind):
        # NumPy makes floats of integers around a NULL.
        is_padded = pa.types.is_integer(read.type) and values.null_count > 0
        return is_padded or base in ("numeric", "real")
    if pa.types.is_timestamp(kind):
        return base == f"timestamp {'with' if kind.tz else 'without'} time zone"
    if pa.types.is_integer(kind):
        return bool(pa.types.is_integer(read.type))
    return kind in (pa.string(), pa.large_string()) and read.type == pa.string()
