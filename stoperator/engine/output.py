"""A run's output rows, and where each came from."""

import json
import threading
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path

from stoperator.engine.instance import Origin
from stoperator.engine.spool import Budget, Span, Spool
from stoperator.engine.wire.columns import transposed

# SQL parses a chunk fastest while it fits the processor's cache.
_CHUNK_BYTES = 256 << 10


class Output:
    """COPY text in the file `output`, cut into chunks of whole rows."""

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._rows = Spool(folder, budget, "output")
        # On disk too, since it grows with the number of partitions. It is read only after an error.
        self._origins = Spool(folder, budget)
        self._origin_cuts = [0]
        self._changed = threading.Condition()
        self._cuts = [0]
        self._is_finished = False
        self._is_by_column = False
        self.row_count = 0

    def append(self, rows: bytes, origins: Sequence[tuple[Origin, Sequence[int]]]) -> None:
        """`origins` gives, in turn, an instance and the line number of each row that it has here."""
        entries = [
            [origin, [lines.start, lines.stop] if isinstance(lines, range) else {"lines": lines}]
            for origin, lines in origins
        ]
        with self._changed:
            self._rows.append(rows)
            self._origins.append(json.dumps(entries).encode() + b"\n")
            self.row_count += sum(len(lines) for _, lines in origins)
            if self._rows.size - self._cuts[-1] >= _CHUNK_BYTES:
                self._cut()
                self._changed.notify_all()

    def end_last_chunk(self) -> None:
        with self._changed:
            if self._rows.size > self._cuts[-1]:
                self._cut()

    def finish(self) -> None:
        with self._changed:
            self._is_finished = True
            self._changed.notify_all()

    def arrange_by_column(self) -> None:
        """Every chunk, past and to come, for SQL to parse."""
        with self._changed:
            if not self._is_by_column:
                self._is_by_column = True
                for start, stop in pairwise(self._cuts):
                    self._transpose(start, stop)

    def _transpose(self, start: int, stop: int) -> None:
        self._rows.overwrite(start, transposed(self.read(start, stop)))

    def _cut(self) -> None:
        self._rows.flush()
        if self._is_by_column:
            self._transpose(self._cuts[-1], self._rows.size)
        self._cuts.append(self._rows.size)
        self._origin_cuts.append(self._origins.size)

    def wait(self, start: int, wanted: int, seconds: float) -> tuple[list[int], bool]:
        """Waits for `wanted` bytes past `start`. Gives the ends of the chunks there, and whether they are the last."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_finished or self._cuts[-1] >= start + wanted, seconds)
            return self._cuts[bisect_right(self._cuts, start) :], self._is_finished

    def read(self, start: int, stop: int) -> bytes:
        return self._rows.read(Span(start, stop - start))

    def trace(self, start: int, row: int) -> tuple[Origin, int, bytes]:
        """The instance, the line number and the text of a row of the chunk at `start`."""
        chunk = self._cuts.index(start)
        rows = self.read(start, self._cuts[chunk + 1])
        text = (transposed(rows) if self._is_by_column else rows).split(b"\n")[row]
        first, last = self._origin_cuts[chunk : chunk + 2]
        blocks = map(json.loads, self._origins.read(Span(first, last - first)).splitlines())
        for origin, numbering in chain.from_iterable(blocks):
            lines: Sequence[int] = numbering["lines"] if isinstance(numbering, dict) else range(*numbering)
            if row < len(lines):
                return origin, lines[row], text
            row -= len(lines)
        raise IndexError(row)

    def close(self) -> None:
        self._rows.close()
        self._origins.close()
