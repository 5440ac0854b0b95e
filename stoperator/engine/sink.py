"""Where an instance's rows go: straight to the output, or aside while the instance may yet be skipped."""

from __future__ import annotations

import pickle

from stoperator.engine.amp import Amp
from stoperator.engine.instance import Instance
from stoperator.engine.spool import Span
from stoperator.engine.wire.decoder import Rows


class Sink:
    def __init__(self, amp: Amp, instance: Instance) -> None:
        self._amp = amp
        self._instance = instance
        self._held: list[Span] = []

    def write(self, rows: Rows) -> None:
        if not rows.text:
            return
        self._instance.rows_out += len(rows.lines)
        if self._amp.plan.skips_failures:
            self._held.append(self._amp.spool.append(pickle.dumps(rows)))
        else:
            self._amp.output.append(rows.text, [(self._instance.origin, rows.lines)])

    def commit(self) -> None:
        for span in self._held:
            rows = pickle.loads(self._amp.spool.read(span))
            self._amp.output.append(rows.text, [(self._instance.origin, rows.lines)])

    @staticmethod
    def share(counts: list[tuple[Sink, int]], rows: Rows) -> None:
        """Writes a block that holds so many rows of each sink in turn, and numbers them by row."""
        if sum(count for _, count in counts) != len(rows.lines):
            raise ValueError("a frame's rows differ from its header")
        if not rows.text:
            return
        amp = counts[0][0]._amp
        if amp.plan.skips_failures:
            texts, first = rows.text.split(b"\n"), 0
            for sink, count in counts:
                sink.write(Rows(b"\n".join([*texts[first : first + count], b""]), sink._next_rows(count)))
                first += count
        else:
            origins = []
            for sink, count in counts:
                origins.append((sink._instance.origin, sink._next_rows(count)))
                sink._instance.rows_out += count
            amp.output.append(rows.text, origins)

    def _next_rows(self, count: int) -> range:
        return range(self._instance.rows_out + 1, self._instance.rows_out + 1 + count)
