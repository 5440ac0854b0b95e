"""Rows in COPY's binary format, which PostgreSQL loads in two thirds of CSV's time. Only for the plain types."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_DAYS_FROM_1970_TO_2000 = 10_957
_INTEGERS = {"smallint": pa.int16(), "integer": pa.int32(), "bigint": pa.int64()}
_TEXTS = ("text", "character varying")
_TIMESTAMPS = {
    "timestamp": False,
    "timestamp without time zone": False,
    "timestamptz": True,
    "timestamp with time zone": True,
}
# A numeric has digits of base 10,000. Three and one for the fraction hold what a float can tell apart.
_DIGIT = 10_000
_NUMERIC = np.dtype(
    [("count", ">i2"), ("weight", ">i2"), ("sign", ">i2"), ("scale", ">i2"), ("digits", ">i2", 4)]
)
_NEGATIVE = 0x4000
_NULL = b"\xff" * 4


def stored(table: pa.Table, bases: list[str]) -> pa.Table | None:
    """The values as PostgreSQL counts them. None if any needs its text parsed, or would be changed."""
    try:
        columns = list(map(_stored, table.columns, bases))
    except pa.ArrowException:
        return None
    return None if any(values is None for values in columns) else pa.table(columns, table.column_names)


def _stored(values: pa.ChunkedArray, base: str) -> pa.ChunkedArray | None:
    kind = values.type
    if base in _INTEGERS and pa.types.is_integer(kind):
        return values.cast(_INTEGERS[base])
    if base in _TEXTS and kind in (pa.string(), pa.large_string()):
        return values.cast(pa.large_binary())
    if base == "double precision" and kind == pa.float64():
        return values
    if base == "boolean" and kind == pa.bool_():
        return values.cast(pa.int8())
    if base == "date" and kind == pa.date32():
        return pc.subtract_checked(values.cast(pa.int32()), pa.scalar(_DAYS_FROM_1970_TO_2000, pa.int32()))
    if pa.types.is_timestamp(kind) and _TIMESTAMPS.get(base) == bool(kind.tz):
        microseconds = values.cast(pa.timestamp("us", kind.tz)).cast(pa.int64())
        return pc.subtract_checked(microseconds, _DAYS_FROM_1970_TO_2000 * 86_400_000_000)
    if base.partition("(")[0] == "numeric" and kind == pa.float64():
        units = pc.round(pc.multiply(values, _DIGIT))
        is_exact = pc.and_(pc.equal(pc.divide(units, _DIGIT), values), pc.less(pc.abs(units), 1e15))
        return units if pc.all(is_exact, min_count=0).as_py() else None
    return None


def encode(batch: pa.RecordBatch, bases: list[str]) -> memoryview:
    """Takes what `stored` gave. The runner adds the format's header."""
    count, nothing = (pa.scalar(part, pa.large_binary()) for part in (len(bases).to_bytes(2, "big"), b""))
    rows = pc.binary_join_element_wise(
        count, *map(_fields, batch.columns, bases), nothing, null_handling="replace", null_replacement=_NULL
    )
    return memoryview(rows.buffers()[2]).cast("B")[: pc.sum(pc.binary_length(rows)).as_py()]


def _fields(values: pa.Array, base: str) -> pa.Array:
    """Each value after its length, or null."""
    if values.type == pa.large_binary():
        lengths = pc.binary_length(values).fill_null(0).to_numpy().astype(">i4")
        return pc.binary_join_element_wise(_as_bytes(lengths, None), values, pa.scalar(b"", values.type))
    numbers = values.fill_null(0).to_numpy()
    content = _numerics(numbers) if base.startswith("numeric") else numbers
    fields = np.empty(len(values), [("length", ">i4"), ("content", content.dtype.newbyteorder(">"))])
    fields["length"], fields["content"] = content.itemsize, content
    is_valid = np.packbits(values.is_valid().to_numpy(zero_copy_only=False), bitorder="little")
    return _as_bytes(fields, pa.py_buffer(is_valid))


def _as_bytes(items: NDArray[Any], validity: pa.Buffer | None) -> pa.Array:
    offsets = np.arange(len(items) + 1, dtype=np.int64) * items.itemsize
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(items.view(np.uint8))]
    return pa.Array.from_buffers(pa.large_binary(), len(items), buffers)


def _numerics(units: NDArray[Any]) -> NDArray[Any]:
    """From ten-thousandths."""
    size = np.abs(units).astype(np.int64)
    numerics = np.empty(len(units), _NUMERIC)
    numerics["count"], numerics["weight"], numerics["sign"] = 4, 2, (units < 0) * _NEGATIVE
    numerics["scale"] = sum(size % 10**places > 0 for places in range(1, 5))
    for place in range(4):
        numerics["digits"][:, place] = size // _DIGIT ** (3 - place) % _DIGIT
    return numerics
