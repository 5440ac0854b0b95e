"""Stored columns to and from COPY's formats.

A binary row is its number of fields in 16 bits, and then each field's length in 32 and its bytes. NULL has
the length -1. Nothing gives a row's own length, so the ends of the rows have to be found.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from . import buffers
from .buffers import BYTES, TEXT, Mask, Numbers, array, content_of, nulls_of, numbers_of, offsets_of

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"
# COPY's options.
BINARY, AS_TEXT = "FORMAT binary", "FORMAT text"

# Up to this many rows, such as false starts and the last, partial row, a Python loop is quicker than numpy.
_FEW_ROWS = 32
# A backslash is written in octal. Every backslash in the text then starts an escape, so SQL can undo each kind of
# escape separately.
_ESCAPES = {"\\": "\\134", "\t": "\\t", "\n": "\\n", "\r": "\\r"}

Buffer = bytes | bytearray | memoryview


def width_of(wire: pa.DataType) -> int | None:
    return None if wire.id in (BYTES.id, TEXT.id) else int(wire.byte_width)


class _ColumnGroup(NamedTuple):
    """Either adjacent columns of fixed width, which form one numpy record in rows without NULLs, or one other column."""

    wires: list[pa.DataType]
    # The record has a length and a value for each column. It is None for a column of variable width.
    record: np.dtype[Any] | None
    widths: Sequence[int] = ()

    def records(self, data: Buffer, positions: Numbers) -> tuple[Numbers, Mask]:
        """Reads a record at each position. The mask is false where a NULL or the end of the data spoils the record."""
        assert self.record is not None
        view = buffers.at_every_byte(data, f"V{self.record.itemsize}")
        if not len(view):
            return np.zeros(len(positions), self.record), np.zeros(len(positions), bool)
        records = view[np.minimum(positions, len(view) - 1)].view(self.record)
        are_valid = positions < len(view)
        for place, width in enumerate(self.widths):
            are_valid &= records[f"length{place}"] == int.from_bytes(width.to_bytes(4, "big"), sys.byteorder)
        return records, are_valid


@lru_cache(maxsize=64)
def _column_groups(wires: tuple[pa.DataType, ...]) -> list[_ColumnGroup]:
    groups = []
    for is_fixed, alike in groupby(wires, lambda wire: bool(width_of(wire))):
        if not is_fixed:
            groups += [_ColumnGroup([wire], None) for wire in alike]
            continue
        fixed = list(alike)
        fields = (
            [(f"length{place}", "u4"), (f"value{place}", buffers.dtype_of(wire).newbyteorder(">"))]
            for place, wire in enumerate(fixed)
        )
        groups.append(
            _ColumnGroup(
                fixed, np.dtype(list(chain.from_iterable(fields))), [wire.byte_width for wire in fixed]
            )
        )
    return groups


class _EvenRows(NamedTuple):
    """Rows with no NULL, in which each column has one length, as numbers and vectors have. They need no search."""

    # A line of bytes for each whole row.
    matrix: Numbers
    # Where each value stands in its row.
    places: list[slice]

    @classmethod
    def of(cls, data: Buffer, wires: Sequence[pa.DataType]) -> _EvenRows | None:
        size, places = 2, []
        for wire in wires:
            length = int.from_bytes(data[size : size + 4], "big")
            places.append(slice(size + 4, size := size + 4 + length))
            if size * _FEW_ROWS > len(data) or length != (width_of(wire) or length):
                return None
        marks = np.append([0, 1], np.add.outer([place.start - 4 for place in places], np.arange(4)))
        whole = np.frombuffer(data, np.uint8)
        matrix, rest = whole[: len(whole) // size * size].reshape(-1, size), len(whole) % size
        wanted = matrix[0, marks]
        # The last row, which may be partial, tells most uneven rows at once.
        begun = marks[marks < (rest or size)]
        if (
            int.from_bytes(data[:2], "big") != len(wires)
            or (whole[begun - (rest or size)] != whole[begun]).any()
        ):
            return None
        # A byte is the same in all rows if their AND and their OR are. numpy is quick only on long lines.
        lines = matrix[: len(matrix) // _FEW_ROWS * _FEW_ROWS].reshape(-1, size * _FEW_ROWS)
        extremes = [combined.reduce(lines).reshape(-1, size) for combined in (np.bitwise_and, np.bitwise_or)]
        are_even = (np.concatenate([*extremes, matrix[-_FEW_ROWS:]])[:, marks] == wanted).all()
        return cls(matrix, places) if are_even else None

    @property
    def ends(self) -> Numbers:
        size = self.matrix.shape[1]
        return np.arange(size, self.matrix.size + 1, size)

    def column(self, place: slice, wire: pa.DataType) -> pa.Array:
        if not width_of(wire):
            return buffers.records(self.matrix[:, place].copy()).view(wire)
        kind = buffers.dtype_of(wire)
        return array(self.matrix[:, place].view(kind.newbyteorder(">"))[:, 0].astype(kind))


def row_ends(data: Buffer, wires: Sequence[pa.DataType]) -> Numbers:
    """Finds the end of each whole row at the start of `data`.

    Every position that looks like the start of a row is walked at once. The true rows are the chain that leads from
    position 0.
    """
    if len(data) < 6:
        return np.zeros(0, np.int64)
    if even := _EvenRows.of(data, wires):
        return even.ends
    count = int.from_bytes(len(wires).to_bytes(2, "big"), sys.byteorder)
    found = (
        2 * np.flatnonzero(np.frombuffer(data, np.uint16, (len(data) - 4 - shift) // 2, shift) == count)
        + shift
        for shift in (0, 1)
    )
    starts = np.sort(np.concatenate(list(found)), kind="stable")
    # Most false starts fail on the length of their first field.
    starts = starts[_walked(data, starts + 2, wires[:1]) >= 0]
    ends: Numbers = starts + 2
    for group in _column_groups(tuple(wires)):
        if group.record is None or len(starts) * group.record.itemsize > 2 * len(data):
            ends = _walked(data, ends, group.wires)
        else:
            others = np.flatnonzero(~group.records(data, ends)[1])
            if len(others) > _FEW_ROWS:
                walked = _walked(data, ends[others], group.wires)
            else:
                walked = np.array([_walked_one(data, end, group.widths) for end in ends[others].tolist()])
            ends += group.record.itemsize
            ends[others] = walked
        if ends.min(initial=0) < 0:
            starts, ends = starts[ends >= 0], ends[ends >= 0]
    if not len(starts) or starts[0]:
        return ends[:0]
    return ends if (starts[1:] == ends[:-1]).all() else ends[_chain(starts, ends)]


def _walked(data: Buffer, positions: Numbers, wires: Sequence[pa.DataType]) -> Numbers:
    """Where the fields that start at each position end, or -1 if the bytes there cannot be such fields."""
    lengths = buffers.at_every_byte(data, "i4")
    ends, fits = positions.copy(), np.ones(len(positions), bool)
    for wire in wires:
        length = lengths[np.minimum(ends, len(lengths) - 1)].astype(np.int64)
        width = width_of(wire)
        fits &= (length == width) | (length == -1) if width else length >= -1
        ends += np.maximum(length, 0, out=length)
        ends += 4
    return np.where(fits & (ends <= len(data)), ends, -1)


def _walked_one(data: Buffer, position: int, widths: Sequence[int]) -> int:
    for width in widths:
        length = int.from_bytes(data[position : position + 4], "big", signed=True)
        if length not in (-1, width):
            return -1
        position += 4 + max(length, 0)
    return position if position <= len(data) else -1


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

    def cut(self, data: Buffer, is_last: bool = False) -> tuple[memoryview, Numbers]:
        """Adds data to the stream, and gives the rows that are now whole and where each ends."""
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        block = memoryview(data)[skipped:]
        if self._rest:
            self._rest += block
            # A long row is scanned again only when its bytes have doubled, so its cost stays linear.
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


def decode_stream(blocks: Iterable[Buffer], wires: Sequence[pa.DataType]) -> list[list[pa.Array]]:
    """Decodes all that a binary COPY has sent. Gives one or more pieces, each with its stored columns."""
    cutter, pieces = Cutter(wires), []
    for block in chain(blocks, [None]):
        data, ends = cutter.cut(block or b"", is_last=block is None)
        pieces.append(decode(data, wires, ends))
    return pieces


def joined(pieces: list[list[pa.Array]]) -> list[pa.Array]:
    """It empties the pieces a column at a time, so that only one column is in memory twice."""
    return [pa.concat_arrays([piece.pop(0) for piece in pieces]) for _ in range(len(pieces[0]))]


def decode(data: Buffer, wires: Sequence[pa.DataType], ends: Numbers | None = None) -> list[pa.Array]:
    """Decodes whole rows into stored columns."""
    ends = row_ends(data, wires) if ends is None else ends
    if (ends[-1] if len(ends) else 0) != len(data):
        raise ValueError("the rows do not have the columns that were announced")
    if even := _EvenRows.of(data, wires):
        return list(map(even.column, even.places, wires))
    positions, columns = np.append(0, ends)[:-1] + 2, []
    for group in _column_groups(tuple(wires)):
        if group.record is not None:
            records, are_valid = group.records(data, positions)
            if are_valid.all():
                values = (records[f"value{place}"] for place in range(len(group.wires)))
                columns += [array(numbers.astype(numbers.dtype.newbyteorder("="))) for numbers in values]
                positions += group.record.itemsize
                continue
        for wire in group.wires:
            column, positions = read_fields(data, positions, wire)
            columns.append(column)
    return columns


def read_fields(data: Buffer | Numbers, positions: Numbers, wire: pa.DataType) -> tuple[pa.Array, Numbers]:
    """The fields whose lengths are at `positions`, and where each ends."""
    lengths = buffers.gather(data, positions, "i4")
    nulls = lengths < 0 if lengths.min(initial=0) < 0 else None
    starts = positions + 4
    ends = starts + (lengths if nulls is None else np.maximum(lengths, 0))
    if width_of(wire):
        return array(buffers.gather(data, starts, buffers.dtype_of(wire), nulls), nulls), ends
    return buffers.cut_out(data, starts, ends, nulls).view(wire), ends


def encode(columns: Sequence[pa.Array]) -> tuple[memoryview, Callable[[Numbers], Numbers]]:
    """Gives binary rows, and a function that maps row numbers to byte positions. Text is written unchanged."""
    data, positions = fields(columns, len(columns).to_bytes(2, "big"))
    return data.data, positions


def fields(columns: Sequence[pa.Array], prefix: bytes = b"") -> tuple[Numbers, Callable[[Numbers], Numbers]]:
    """Like `encode`, but each row starts with `prefix` in place of the number of fields."""
    count, parts = len(columns[0]), []
    # Parts of fixed width are packed into one record, which leaves Arrow few parts to join.
    layout: list[tuple[DTypeLike, Numbers | int]] = [(">i2", int.from_bytes(prefix, "big"))] if prefix else []
    for column in columns:
        width, nulls = width_of(column.type), nulls_of(column)
        if width:
            value = (buffers.dtype_of(column.type), numbers_of(column))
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
    # This is twice as fast as Arrow's own join.
    order = np.arange(count * len(parts)).reshape(len(parts), count).T.ravel()
    whole = pa.concat_arrays(parts).take(array(order))
    return content_of(whole), offsets_of(whole)[:: len(parts)].__getitem__


def _laid_out(layout: Sequence[tuple[Any, Numbers | int]], count: int) -> Numbers:
    record = np.zeros((), [(f"f{n}", np.dtype(kind).newbyteorder(">")) for n, (kind, _) in enumerate(layout)])
    for n, (_, value) in enumerate(layout):
        if isinstance(value, int):
            record[f"f{n}"] = value
    items = np.frombuffer(bytearray(record.tobytes()) * count, record.dtype)
    for n, (_, values) in enumerate(layout):
        if not isinstance(values, int):
            items[f"f{n}"] = values
    return items


def framed(blocks: Iterable[Buffer], options: str) -> Iterator[Buffer]:
    """Adds the header and trailer that a binary COPY needs. Text needs neither."""
    return chain([HEADER], blocks, [TRAILER]) if options == BINARY else iter(blocks)


def as_text(columns: Sequence[pa.Array]) -> bytes:
    """Writes columns of text in COPY's text format."""
    tab, null = buffers.scalar("\t"), "\\N"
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
