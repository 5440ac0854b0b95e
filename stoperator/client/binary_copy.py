"""PostgreSQL's binary COPY format as Arrow arrays, a column at a time. No session setting changes it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Positions = NDArray[np.int64]

FILE_HEADER_BYTES = 19
FIELD_COUNT_BYTES = 2
DAYS_FROM_1970_TO_2000 = 10_957
MICROSECONDS_A_DAY = 86_400_000_000
INTERVAL = np.dtype([("time", ">i8"), ("days", ">i4"), ("months", ">i4")])


@dataclass(frozen=True)
class Codec:
    """A type's form on the wire. `finish` sees the whole column, whose values may decide its Arrow type."""

    wire: pa.DataType
    finish: Callable[[pa.ChunkedArray], pa.ChunkedArray] = lambda column: column


def split_rows(
    block: bytearray, sizes: list[int], codecs: Sequence[Codec], first: bool
) -> Iterator[pa.Array]:
    """Each column of a block of rows, in its wire type."""
    ends = np.cumsum(np.fromiter(sizes, np.int64, len(sizes)))
    positions = np.concatenate([[FILE_HEADER_BYTES if first else 0], ends[:-1]]) + FIELD_COUNT_BYTES
    # The trailer is a field count with no fields.
    positions = positions[positions < ends]
    for codec in codecs:
        column, positions = _fields(block, positions, codec.wire)
        yield column


def _fields(block: bytes | bytearray, positions: Positions, wire: pa.DataType) -> tuple[pa.Array, Positions]:
    """The fields whose length words are at `positions`, and where each ends."""
    lengths = _gather(block, positions, np.dtype(">i4"))
    nulls = lengths < 0
    starts = positions + 4
    ends = starts + np.maximum(lengths, 0)
    if nulls.all():
        return pa.nulls(len(positions), wire), ends
    mask = nulls if nulls.any() else None
    if wire in (pa.binary(), pa.string()):
        # Seen as one array, the block alternates between our fields and all that lies between them.
        offsets = np.column_stack([starts, ends]).astype(np.int32).ravel()
        pieces = pa.Array.from_buffers(
            wire, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(block)]
        )
        return pieces.take(pa.array(np.arange(0, len(offsets), 2), mask=mask)), ends
    values = _gather(block, starts if mask is None else np.where(nulls, 0, starts), wire.to_pandas_dtype())
    return pa.array(values, mask=mask), ends


def _gather(block: bytes | bytearray, positions: Positions, kind: Any) -> NDArray[Any]:
    stored = np.dtype(kind).newbyteorder(">")
    at_every_byte = np.ndarray(max(len(block) - stored.itemsize + 1, 0), stored, block, strides=(1,))
    return at_every_byte[positions].astype(stored.newbyteorder("="))


def _moments(kind: pa.DataType, shift: int, column: pa.ChunkedArray) -> pa.ChunkedArray:
    limits = np.iinfo(column.type.to_pandas_dtype())
    return _cast_or_spell(column, kind, shift, {limits.min: "-infinity", limits.max: "infinity"})


def _cast_or_spell(
    column: pa.ChunkedArray, kind: pa.DataType, shift: int, odd: dict[int, str]
) -> pa.ChunkedArray:
    """A column that holds a value which Arrow's type lacks becomes text, so that nothing is lost."""
    found = pc.index_in(column, pa.array(odd.keys(), column.type))
    offset = pa.scalar(shift, column.type)
    if found.null_count == len(found):
        return pc.add_checked(column, offset).cast(kind)
    ordinary = pc.add_checked(pc.if_else(found.is_null(), column, None), offset).cast(kind)
    return pc.coalesce(pa.array(odd.values()).take(found), ordinary.cast(pa.string()))


def _intervals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    parts = np.frombuffer(b"".join(column.fill_null(bytes(INTERVAL.itemsize)).to_pylist()), INTERVAL)
    nulls = column.is_null().to_numpy()
    if parts["months"].any():
        values = [(months, days, time * 1000) for time, days, months in parts.tolist()]
        return pa.chunked_array([pa.array(values, pa.month_day_nano_interval(), mask=nulls)])
    days = pc.multiply_checked(pa.array(parts["days"].astype(np.int64), mask=nulls), MICROSECONDS_A_DAY)
    return pa.chunked_array([pc.add_checked(days, parts["time"].astype(np.int64)).cast(pa.duration("us"))])


def decimals(precision: int | None, scale: int | None, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numerics, from their text. They stay text if no decimal type holds them: NaN, or over 76 digits."""
    if precision is None or scale is None or not 0 <= scale <= precision:
        length, point = pc.binary_length(column), pc.find_substring(column, ".")
        whole = pc.if_else(pc.less(point, 0), length, point)
        scale = max((pc.max(pc.subtract(length, whole)).as_py() or 0) - 1, 0)
        precision = (pc.max(whole).as_py() or 1) + scale
    try:
        return column.cast((pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale))
    except ValueError:
        return column


def arrays_of(element: Codec) -> Codec:
    return Codec(pa.binary(), partial(_lists, element))


def _lists(element: Codec, column: pa.ChunkedArray) -> pa.ChunkedArray:
    shapes: list[tuple[int, ...]] = []
    elements = bytearray()
    for value in column.to_pylist():
        dimensions = int.from_bytes(value[:4]) if value else 0
        shapes.append(struct.unpack_from(f">{2 * dimensions}i", value, 12)[::2] if dimensions else ())
        elements += value[12 + 8 * dimensions :] if value else b""
    depths = {len(shape) for shape in shapes} - {0}
    if len(depths) > 1:
        raise ValueError("its arrays differ in their number of dimensions")
    positions = np.fromiter(_length_words(elements), np.int64)
    values = element.finish(
        pa.chunked_array([_fields(elements, positions, element.wire)[0]])
    ).combine_chunks()
    for depth in range(max(depths, default=1) - 1, 0, -1):
        counts = [np.full(np.prod(shape[:depth]), shape[depth]) for shape in shapes if shape]
        values = pa.ListArray.from_arrays(np.cumsum(np.concatenate([[0], *counts])), values)
    offsets = np.cumsum([0, *(shape[0] if shape else 0 for shape in shapes)])
    return pa.chunked_array(
        [pa.ListArray.from_arrays(offsets, values, mask=column.is_null().combine_chunks())]
    )


def _length_words(fields: bytearray) -> Iterator[int]:
    position = 0
    while position < len(fields):
        yield position
        position += 4 + max(struct.unpack_from(">i", fields, position)[0], 0)


TEXT = Codec(pa.string())
_EPOCH_SHIFT = DAYS_FROM_1970_TO_2000 * MICROSECONDS_A_DAY

CODECS = {
    "bool": Codec(pa.bool_()),
    "int2": Codec(pa.int16()),
    "int4": Codec(pa.int32()),
    "int8": Codec(pa.int64()),
    "oid": Codec(pa.uint32()),
    "float4": Codec(pa.float32()),
    "float8": Codec(pa.float64()),
    "bytea": Codec(pa.binary()),
    "date": Codec(pa.int32(), partial(_moments, pa.date32(), DAYS_FROM_1970_TO_2000)),
    "timestamp": Codec(pa.int64(), partial(_moments, pa.timestamp("us"), _EPOCH_SHIFT)),
    "timestamptz": Codec(pa.int64(), partial(_moments, pa.timestamp("us", "UTC"), _EPOCH_SHIFT)),
    "time": Codec(
        pa.int64(),
        partial(_cast_or_spell, kind=pa.time64("us"), shift=0, odd={MICROSECONDS_A_DAY: "24:00:00"}),
    ),
    "interval": Codec(pa.binary(), _intervals),
    **dict.fromkeys(["text", "varchar", "bpchar", "name", "json"], TEXT),
}
