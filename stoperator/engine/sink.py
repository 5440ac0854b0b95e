"""Where an instance's rows go: straight to the output, or aside while the instance may yet be skipped."""

import pickle

from stoperator.engine import failures
from stoperator.engine.amp import Amp
from stoperator.engine.instance import Instance
from stoperator.engine.spool import Span
from stoperator.engine.wire.decoder import Rows


class Sink:
    def __init__(self, amp: Amp, instance: Instance) -> None:
        self._amp = amp
        self._instance = instance
        self._place = failures.place_of(instance, amp.plan)
        self._held: list[Span] = []

    def write(self, rows: Rows) -> None:
        if not rows.text:
            return
        self._instance.rows_out += len(rows.lines)
        if self._amp.plan.skips_failures:
            self._held.append(self._amp.spool.append(pickle.dumps(rows)))
        else:
            self._amp.output.append(rows, self._place)

    def commit(self) -> None:
        for span in self._held:
            self._amp.output.append(pickle.loads(self._amp.spool.read(span)), self._place)
