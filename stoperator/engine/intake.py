"""The way in: exported rows, cut anywhere, become instances with input waiting in the spool."""

from collections.abc import Callable
from pathlib import Path

from stoperator.engine import failures, replay
from stoperator.engine.instance import Instance, Piece
from stoperator.engine.machine import size
from stoperator.engine.plan import Plan
from stoperator.engine.routing import router_for
from stoperator.engine.spool import Spool
from stoperator.engine.wire.encoder import Encoder
from stoperator.errors import Error, LimitExceeded


class Intake:
    def __init__(self, plan: Plan, spool: Spool, submit: Callable[[Instance], None]) -> None:
        self._plan = plan
        self._spool = spool
        self._submit = submit
        self._router = router_for(plan, self)
        self._partial_row = bytearray()
        self.row_count = 0
        self.instance_count = 0

    def start(self, files: Path) -> None:
        plan = self._plan
        # Frames carry COPY text as it is.
        self._encode = Encoder(plan.input, plan.wire).encode if plan.protocol == "lines" else bytes
        if plan.replay and plan.replay.keep:
            replay.keep_setting(plan, files, plan.replay.keep)

    def feed(self, data: bytes) -> None:
        cut = data.rfind(b"\n") + 1
        if cut:
            rows = b"".join([self._partial_row, memoryview(data)[:cut]])
            self._partial_row = bytearray()
            if len(rows) > self._plan.limits.line:
                self._check_length(max(map(len, rows.split(b"\n"))))
            self._router.route(rows)
        self._partial_row += data[cut:]
        self._check_length(len(self._partial_row))

    def end(self) -> None:
        self._router.end()

    def _check_length(self, length: int) -> None:
        if length > self._plan.limits.line:
            raise LimitExceeded(
                f"a source row is over the line limit of {size(self._plan.limits.line)}",
                hint="Leave out the large column, or raise it: sto.set_limit('line', ...).",
            )

    def open_instance(self, amp: int | None, key: list[str | None] | None) -> Instance:
        instance = Instance(self.instance_count, amp, key)
        if self._is_wanted(instance):
            self.instance_count += 1
            self._submit(instance)
        return instance

    def deliver(self, instance: Instance, rows: bytes, count: int) -> None:
        if not self._is_wanted(instance):
            return
        try:
            encoded = self._encode(rows)
        except Error as error:
            error.message = f"{failures.place_of(instance.origin, self._plan)}: {error.message}"
            raise
        self.row_count += count
        instance.rows_in += count
        if self._plan.replay and self._plan.replay.keep:
            replay.keep_input(encoded, self._plan.replay.keep)
        if instance.ended_at is None:
            instance.add_input(Piece(self._spool.append(encoded), count))

    def _is_wanted(self, instance: Instance) -> bool:
        return self._plan.replay is None or self._plan.replay.amp in (None, instance.amp)
