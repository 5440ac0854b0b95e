"""The rows of one instance after another, as the engine sends them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import pandas as pd
import pyarrow as pa

from .channel import read_frame
from .codec import rows
from .codec.dataframes import FORMATS, Format, as_it_is
from .codec.types import Column, codec_of

_SLICES_ARE_SAFE = int(pd.__version__.partition(".")[0]) >= 3


class Source(NamedTuple):
    columns: list[Column]
    format: Format
    # The type of the planner's field before each row, if there is one.
    prefix: str | None
    # The places of the columns that make the groups.
    keys: list[int]


class Block:
    """Rows that are converted once for all the small groups among them."""

    def __init__(self, source: Source, stored: list[pa.Array], prefixes: pa.Array | None = None) -> None:
        self.source = source
        self.stored = stored
        self.prefixes = prefixes

    @cached_property
    def _converted(self) -> tuple[Any, list[Any], list[int]]:
        """The table, its columns, and the places of those whose type is unusual."""
        columns, form = self.source.columns, self.source.format
        found = [
            form.array(column.codec, values) for column, values in zip(columns, self.stored, strict=True)
        ]
        arrays = [array for array, _ in found]
        unusual = [place for place, (_, is_usual) in enumerate(found) if not is_usual]
        return form.table([column.name for column in columns], arrays), arrays, unusual

    def table(self, start: int, stop: int) -> Any:
        """Its types depend on these rows alone."""
        columns, form = self.source.columns, self.source.format
        if 2 * (stop - start) > len(self.stored[0]):
            return form.convert(columns, [values[start:stop] for values in self.stored])
        whole, arrays, unusual = self._converted
        own = {
            place: form.array(columns[place].codec, self.stored[place][start:stop])[0] for place in unusual
        }
        if form is not FORMATS["pandas"]:
            if not own:
                return whole[start:stop]
            parts = [own[place] if place in own else array[start:stop] for place, array in enumerate(arrays)]
            return form.table([column.name for column in columns], parts)
        # A third of the cost of iloc and reset_index. From pandas 3, a slice is copied when it is changed.
        group = whole[start:stop] if _SLICES_ARE_SAFE else whole[start:stop].copy()
        group.index = whole.index[: stop - start]
        for place, array in own.items():
            group.isetitem(place, as_it_is(array.copy()))
        return group

    def key(self, group: pd.DataFrame, start: int) -> Any:
        """As pandas names a group."""
        if 2 * len(group) > len(self.stored[0]) or self._keys is None:
            key = [group.iloc[:1, place].tolist()[0] for place in self.source.keys]
        else:
            key = [values[start] for values in self._keys]
        return key[0] if len(key) == 1 else tuple(key)

    @cached_property
    def _keys(self) -> list[list[Any]] | None:
        whole, _, unusual = self._converted
        if set(unusual) & set(self.source.keys):
            return None
        return [whole.iloc[:, place].tolist() for place in self.source.keys]


class Span(NamedTuple):
    block: Block
    start: int
    stop: int

    def table(self) -> Any:
        return self.block.table(self.start, self.stop)


# A span of an instance's rows, and whether it is the last.
_Piece = tuple[Block, int, int, bool]


class Reader:
    """One instance's rows. Iterate over it for chunks, or `read()` them all."""

    def __init__(self, pieces: Iterator[_Piece], first: _Piece, chunk_size: int) -> None:
        self._pieces = pieces
        self._piece = first
        self.chunksize = chunk_size
        # What `read` has given, if anyone has asked for that to be kept.
        self.history: list[Span] | None = None

    @property
    def prefix(self) -> Any:
        """That of the next row."""
        block, start, stop, _ = self._piece
        return block.prefixes[start].as_py() if block.prefixes is not None and start < stop else None

    def take(self, count: int | None = None) -> Span:
        """The next `count` rows, or all that are left."""
        taken = []
        while True:
            block, start, stop, is_last = self._piece
            end = stop if count is None else min(stop, start + count)
            taken.append(Span(block, start, end))
            self._piece = (block, end, stop, is_last)
            count = None if count is None else count - (end - start)
            if is_last or count == 0:
                break
            self._piece = next(self._pieces)
        if len(taken) == 1:
            return taken[0]
        places = range(len(block.stored))
        stored = [
            pa.concat_arrays([part.stored[n][start:stop] for part, start, stop in taken]) for n in places
        ]
        return Span(Block(block.source, stored), 0, len(stored[0]))

    def spans(self) -> Iterator[Span]:
        while (span := self.take(self.chunksize)).start < span.stop:
            yield span

    def read(self, nrows: int | None = None) -> Any:
        """The next `nrows` rows, or all that are left."""
        span = self.take(nrows)
        if self.history is not None:
            self.history.append(span)
        return span.table()

    def get_chunk(self, size: int | None = None) -> Any:
        chunk = self.read(size or self.chunksize)
        if len(chunk) == 0:
            raise StopIteration
        return chunk

    def __next__(self) -> Any:
        return self.get_chunk()

    def __iter__(self) -> Reader:
        return self

    def skip_the_rest(self) -> None:
        while not self._piece[-1]:
            self._piece = next(self._pieces)


def readers(
    stream: BinaryIO, source: Source, chunk_size: int, before_waiting: Callable[[], None]
) -> Iterator[Reader]:
    wires = [column.codec.wire for column in source.columns]
    prefix = [codec_of(source.prefix).wire] if source.prefix else []

    def receive() -> Iterator[_Piece]:
        while True:
            before_waiting()
            if (received := read_frame(stream)) is None:
                return
            stored = rows.decode(received[1], prefix + wires)
            block, start = Block(source, stored[len(prefix) :], stored[0] if prefix else None), 0
            for count, is_last in received[0]:
                yield block, start, start + count, is_last
                start += count

    pieces = receive()
    for first in pieces:
        reader = Reader(pieces, first, chunk_size)
        yield reader
        reader.skip_the_rest()
