"""The rows of one instance after another, as the engine sends them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import BinaryIO, NamedTuple

import pandas as pd
import pyarrow as pa

from . import typed
from .channel import read_frame

_SLICES_ARE_SAFE = int(pd.__version__.partition(".")[0]) >= 3


class _Block:
    """One frame's rows, converted once for all the small groups in it."""

    def __init__(self, rows: bytes, columns: list[typed.Column]) -> None:
        self.table = typed.parse(rows, columns)
        self._columns = columns

    @cached_property
    def frame(self) -> pd.DataFrame | None:
        """None if some column's type is unusual: a group's types must not depend on its neighbours."""
        frame, is_usual = typed.to_pandas(self.table, self._columns)
        return frame if is_usual else None


class _Piece(NamedTuple):
    block: _Block
    start: int
    stop: int
    is_last: bool


class Reader:
    """One instance's rows. Iterate over it for chunks, or `read()` them all."""

    def __init__(
        self, pieces: Iterator[_Piece], first: _Piece, columns: list[typed.Column], chunk_size: int
    ) -> None:
        self._pieces = pieces
        self._columns = columns
        self._piece = first
        self.chunksize = chunk_size

    def read(self, nrows: int | None = None) -> pd.DataFrame:
        """The next `nrows` rows, or all that are left."""
        taken = []
        while True:
            block, start, stop, is_last = self._piece
            count = stop - start if nrows is None else min(stop - start, nrows)
            taken.append((block, start, count))
            self._piece = _Piece(block, start + count, stop, is_last)
            nrows = None if nrows is None else nrows - count
            if is_last or nrows == 0:
                break
            self._piece = next(self._pieces)
        if len(taken) == 1 and count < len(block.table) and (frame := block.frame) is not None:
            # A third of the cost of iloc and reset_index. From pandas 3, a slice is copied when it is changed.
            group = frame[start : start + count]
            group.index = frame.index[:count]
            return group if _SLICES_ARE_SAFE else group.copy()
        table = pa.concat_tables(block.table.slice(start, count) for block, start, count in taken)
        return typed.to_pandas(table, self._columns)[0]

    def get_chunk(self, size: int | None = None) -> pd.DataFrame:
        chunk = self.read(size or self.chunksize)
        if len(chunk) == 0:
            raise StopIteration
        return chunk

    def __next__(self) -> pd.DataFrame:
        return self.get_chunk()

    def __iter__(self) -> Reader:
        return self

    def skip_the_rest(self) -> None:
        while not self._piece.is_last:
            self._piece = next(self._pieces)


def readers(
    stream: BinaryIO, columns: list[typed.Column], chunk_size: int, before_waiting: Callable[[], None]
) -> Iterator[Reader]:
    def receive() -> Iterator[_Piece]:
        while True:
            before_waiting()
            if (received := read_frame(stream)) is None:
                return
            block, start = _Block(received[1], columns), 0
            for count, is_last in received[0]:
                yield _Piece(block, start, start + count, is_last)
                start += count

    pieces = receive()
    for first in pieces:
        reader = Reader(pieces, first, columns, chunk_size)
        yield reader
        reader.skip_the_rest()
