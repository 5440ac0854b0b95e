"""A run's output rows, and where each came from."""

import io
import pickle
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from stoperator.engine.instance import Origin
from stoperator.engine.spool import DiskBudget, Outgoing, Span, Spool
from stoperator.engine.wire.fields import transposed

# SQL parses a chunk fastest while it fits the processor's cache.
_CHUNK_BYTES = 256 << 10


Origins = Sequence[tuple[Any, Sequence[int]]]


class OutputBlock(NamedTuple):
    rows: bytes | bytearray | memoryview
    # In turn, an instance's origin and the line number of each row that it has here.
    origins: Origins
    # For a function's results, as protocols/results.py has it. A script's rows are COPY text.
    layout: Any = None
    # The bytes of each origin, if there are several.
    sizes: Sequence[int] = ()

    @property
    def row_count(self) -> int:
        return sum(len(lines) for _, lines in self.origins)

    def pickled(self) -> bytes:
        """For keeping in a spool."""
        return pickle.dumps(self._replace(rows=bytes(self.rows)))

    def origins_between(self, start: int, stop: int) -> Origins:
        found = []
        for origin, lines in self.origins:
            if start < len(lines) and stop > 0:
                found.append((origin, lines[max(start, 0) : stop]))
            start, stop = start - len(lines), stop - len(lines)
        return found

    def origin_of(self, row: int) -> tuple[Origin, int]:
        [(origin, [line])] = self.origins_between(row, row + 1)
        return origin, line


class Output:
    """The file `output`, cut into chunks of whole rows: any that are binary first, and then COPY text."""

    def __init__(self, folder: Path, budget: DiskBudget) -> None:
        self._rows = Spool(folder, budget, "output")
        # On disk too, since it grows with the number of partitions. It is read only after an error.
        self._origins = Spool(folder, budget)
        self._origin_cuts = [0]
        self._changed = threading.Condition()
        self._is_finished = False
        self._is_by_column = False
        # Where each chunk starts, and the last one ends.
        self.cuts = [0]
        self.takes_binary = True
        self.binary_size = 0
        self.row_count = 0

    def append_binary(self, block: OutputBlock) -> bool:
        """Gives False, and adds nothing, once the output has turned to text."""
        with self._changed:
            if self.takes_binary:
                self.binary_size += len(block.rows)
                self._add(block)
            return self.takes_binary

    def append(self, block: OutputBlock) -> None:
        with self._changed:
            if self.takes_binary:
                self.takes_binary = False
                self.end_last_chunk()
            self._add(block)

    def _add(self, block: OutputBlock) -> None:
        self._rows.append(block.rows)
        self._origins.append(pickle.dumps(block.origins))
        self.row_count += block.row_count
        if self._rows.size - self.cuts[-1] >= _CHUNK_BYTES:
            self._cut()
            self._changed.notify_all()

    def end_last_chunk(self) -> None:
        with self._changed:
            if self._rows.size > self.cuts[-1]:
                self._cut()

    def finish(self) -> None:
        with self._changed:
            self._is_finished = True
            self._changed.notify_all()

    def arrange_by_column(self, as_text: Callable[[bytes], bytes]) -> None:
        """Lays out every chunk, past and to come, for SQL to parse. If some are binary, all get new places."""
        with self._changed:
            if self._is_by_column:
                return
            self.end_last_chunk()
            self._is_by_column, self.takes_binary = True, False
            if self.binary_size:
                spans, self.cuts = pairwise(self.cuts), [self._rows.size]
                for start, stop in spans:
                    chunk = self.read(start, stop)
                    self._rows.append(as_text(chunk) if start < self.binary_size else chunk)
                    self.cuts.append(self._rows.size)
                self._rows.flush()
            for start, stop in pairwise(self.cuts):
                self._transpose(start, stop)

    def _transpose(self, start: int, stop: int) -> None:
        self._rows.overwrite(start, transposed(self.read(start, stop)))

    def _cut(self) -> None:
        self._rows.flush()
        if self._is_by_column:
            self._transpose(self.cuts[-1], self._rows.size)
        self.cuts.append(self._rows.size)
        self._origin_cuts.append(self._origins.size)

    def wait(self, start: int, wanted: int, seconds: float) -> tuple[list[int], bool]:
        """Waits for `wanted` bytes past `start`. Gives the ends of the chunks there, and whether they are the last."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_finished or self.cuts[-1] >= start + wanted, seconds)
            return self.cuts[bisect_right(self.cuts, start) :], self._is_finished

    def read(self, start: int, stop: int) -> bytes:
        return self._rows.read(Span(start, stop - start))

    def for_pipe(self, start: int, stop: int) -> Outgoing:
        return self._rows.for_pipe(Span(start, stop - start))

    def trace(self, start: int, row: int) -> tuple[Origin, int, bytes]:
        """The instance, the line number and the text of a row of the chunk at `start`."""
        chunk = self.cuts.index(start)
        rows = self.read(start, self.cuts[chunk + 1])
        text = (transposed(rows) if self._is_by_column else rows).split(b"\n")[row]
        first, last = self._origin_cuts[chunk : chunk + 2]
        stored, origins = io.BytesIO(self._origins.read(Span(first, last - first))), []
        while stored.tell() < last - first:
            origins += pickle.load(stored)
        return *OutputBlock(rows, origins).origin_of(row), text

    def discard(self) -> None:
        """Gives a failed run's disk space back."""
        with self._changed:
            self.cuts = self.cuts[:1]
            self._rows.discard()
            self._origins.discard()

    def close(self) -> None:
        self._rows.close()
        self._origins.close()
