"""Stored columns to and from COPY's formats.

A binary row is its number of fields in 16 bits, and then each field's length in 32 and its bytes. NULL has
the length -1. Nothing gives a row's own length, so the ends of the rows have to be found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import buffers
from .buffers import BYTES, TEXT, Numbers, array, content_of, nulls_of, numbers_of, offsets_of

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"
# COPY's options.
BINARY, AS_TEXT = "FORMAT binary", "FORMAT text"

# A backslash is in octal, so that every one in the text starts an escape, and SQL can undo them one by one.
_ESCAPES = {"\\": "\\134", "\t": "\\t", "\n": "\\n", "\r": "\\r"}

Data = bytes | bytearray | memoryview


def width_of(wire: pa.DataType) -> int | None:
    return None if wire in (BYTES, TEXT) else int(wire.byte_width)


def row_ends(data: Data, wires: Sequence[pa.DataType]) -> Numbers:
    """Those of the whole rows that `data` starts with.

    Every place that looks like a row's start is walked at once. The rows are the chain that leads from the first.
    """
    octets = np.frombuffer(data, np.uint8)
    lengths = buffers.at_every_byte(data, "i4")
    if len(octets) < 6:
        return np.zeros(0, np.int64)
    high, low = divmod(len(wires), 256)
    starts = np.flatnonzero((octets[1:-4] == low) & (octets[:-5] == high))
    ends, fits = starts + 2, np.ones(len(starts), bool)
    for wire in wires:
        fits &= ends < len(lengths)
        length = lengths[np.minimum(ends, len(lengths) - 1)].astype(np.int64)
        width = width_of(wire)
        fits &= (length == width) | (length == -1) if width else length >= -1
        ends += np.maximum(length, 0, out=length)
        ends += 4
        if np.count_nonzero(fits) < 0.9 * len(fits):
            starts, ends, fits = starts[fits], ends[fits], fits[fits]
    fits &= ends <= len(octets)
    starts, ends = starts[fits], ends[fits]
    if not len(starts) or starts[0]:
        return ends[:0]
    return ends if (starts[1:] == ends[:-1]).all() else ends[_chain(starts, ends)]


def _chain(starts: Numbers, ends: Numbers) -> list[int]:
    following = np.searchsorted(starts, ends)
    following[starts[np.minimum(following, len(starts) - 1)] != ends] = 0
    found, links = [0], following.tolist()
    while link := links[found[-1]]:
        found.append(link)
    return found


class Cutter:
    """Cuts a COPY's binary stream, which arrives in any pieces, into whole rows."""

    def __init__(self, wires: Sequence[pa.DataType]) -> None:
        self._wires = wires
        self._to_skip = len(HEADER)
        self._rest = bytearray()
        self._wanted = 0

    @property
    def pending_bytes(self) -> int:
        return len(self._rest)

    def cut(self, data: Data, is_last: bool = False) -> tuple[memoryview, Numbers]:
        """The rows that are now whole, and where each ends."""
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        block = memoryview(data)[skipped:]
        if self._rest:
            self._rest += block
            # A long row is looked at again only when it has doubled, so its cost stays linear.
            if len(self._rest) < self._wanted and not is_last:
                return block[:0], np.zeros(0, np.int64)
            block = memoryview(self._rest)
        ends = row_ends(block, self._wires)
        size = int(ends[-1]) if len(ends) else 0
        self._rest = bytearray(block[size:])
        self._wanted = 2 * len(self._rest)
        if is_last and self._rest not in (b"", TRAILER):
            raise ValueError("the rows do not have the columns that were planned")
        return block[:size], ends


def decode_stream(blocks: Iterable[Data], wires: Sequence[pa.DataType]) -> list[pa.Array]:
    """All that a binary COPY has sent."""
    cutter, pieces = Cutter(wires), []
    for block in chain(blocks, [None]):
        data, ends = cutter.cut(block or b"", is_last=block is None)
        pieces.append(decode(data, wires, ends))
    # A column at a time, so that only one is in memory twice.
    return [pa.concat_arrays([piece.pop(0) for piece in pieces]) for _ in wires]


def decode(data: Data, wires: Sequence[pa.DataType], ends: Numbers | None = None) -> list[pa.Array]:
    """Takes whole rows."""
    ends = row_ends(data, wires) if ends is None else ends
    if (ends[-1] if len(ends) else 0) != len(data):
        raise ValueError("the rows do not have the columns that were announced")
    positions, columns = np.append(0, ends)[:-1] + 2, []
    for wire in wires:
        column, positions = read_fields(data, positions, wire)
        columns.append(column)
    return columns


def read_fields(data: Data | Numbers, positions: Numbers, wire: pa.DataType) -> tuple[pa.Array, Numbers]:
    """The fields whose lengths are at `positions`, and where each ends."""
    lengths = buffers.gather(data, positions, "i4")
    nulls = lengths < 0 if lengths.min(initial=0) < 0 else None
    starts = positions + 4
    ends = starts + (lengths if nulls is None else np.maximum(lengths, 0))
    if width_of(wire):
        return array(buffers.gather(data, starts, wire.to_pandas_dtype(), nulls), nulls), ends
    return buffers.cut_out(data, starts, ends, nulls).view(wire), ends


def encode(columns: Sequence[pa.Array]) -> tuple[memoryview, Callable[[Numbers], Numbers]]:
    """Binary rows, and a function that gives the positions of rows in them. Text is written as it is."""
    data, positions = fields(columns, len(columns).to_bytes(2, "big"))
    return data.data, positions


def fields(columns: Sequence[pa.Array], prefix: bytes = b"") -> tuple[Numbers, Callable[[Numbers], Numbers]]:
    """Row by row: the prefix, and then each value after its length."""
    count, parts = len(columns[0]), []
    # What has one width in every row is laid out together, which leaves Arrow few parts to join.
    layout: list[tuple[str, Numbers | int]] = [(">i2", int.from_bytes(prefix))] if prefix else []
    for column in columns:
        width, nulls = width_of(column.type), nulls_of(column)
        if width:
            value = (column.type.to_pandas_dtype(), numbers_of(column))
            if nulls is None:
                layout += [(">i4", width), value]
                continue
            lengths, rest = np.where(nulls, -1, width), buffers.records(_laid_out([value], count), nulls)
        else:
            lengths, rest = np.diff(offsets_of(column)), column.view(BYTES)
            if nulls is not None:
                lengths[nulls] = -1
        parts += [buffers.records(_laid_out([*layout, (">i4", lengths)], count)), rest]
        layout = []
    if layout:
        last = _laid_out(layout, count)
        if not parts:
            return last.view(np.uint8), lambda rows: rows * last.itemsize
        parts.append(buffers.records(last))
    whole = pc.binary_join_element_wise(*parts, pa.scalar(b"", BYTES), null_handling="replace")
    return content_of(whole), offsets_of(whole).__getitem__


def _laid_out(layout: Sequence[tuple[str, Numbers | int]], count: int) -> Numbers:
    items = np.empty(
        count, [(f"f{n}", np.dtype(kind).newbyteorder(">")) for n, (kind, _) in enumerate(layout)]
    )
    for n, (_, values) in enumerate(layout):
        items[f"f{n}"] = values
    return items


def framed(blocks: Iterable[Data], options: str) -> Iterator[Data]:
    """All that a COPY with these options must be sent."""
    return chain([HEADER], blocks, [TRAILER]) if options == BINARY else iter(blocks)


def as_text(columns: Sequence[pa.Array]) -> bytes:
    """COPY's text format, from columns of text."""
    tab, null = pa.scalar("\t", TEXT), "\\N"
    lines = pc.binary_join_element_wise(
        *map(_escaped, columns), tab, null_handling="replace", null_replacement=null
    )
    return content_of(buffers.joined(lines, "\n")).tobytes()


def _escaped(texts: pa.Array) -> pa.Array:
    content = content_of(texts).tobytes()
    for character, escape in _ESCAPES.items():
        if character.encode() in content:
            texts = pc.replace_substring(texts, character, escape)
    return texts
