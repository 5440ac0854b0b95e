"""Where an instance's rows go: straight to the output, or aside while the instance may yet be skipped."""

from __future__ import annotations

import pickle
from collections import deque

from stoperator.engine.amp import Amp
from stoperator.engine.output import Block
from stoperator.engine.spool import Span


class Sink:
    def __init__(self, amp: Amp) -> None:
        self._amp = amp
        self._held: deque[Span] = deque()

    def write(self, block: Block) -> None:
        if self._amp.plan.skips_failures:
            self._held.append(self._amp.spool.append(pickle.dumps(block._replace(rows=bytes(block.rows)))))
        else:
            self._amp.output.append(block)

    def commit(self) -> None:
        while self._held:
            self._amp.output.append(pickle.loads(self._amp.spool.read(self._held.popleft())))
