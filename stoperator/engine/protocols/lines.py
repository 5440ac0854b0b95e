"""The lines protocol: a process for each instance, with delimited rows on stdin and stdout."""

import time
from collections.abc import Callable
from functools import partial

from stoperator.engine import failures
from stoperator.engine.failures import OutputFault
from stoperator.engine.input_files import InputFiles
from stoperator.engine.instance import Instance
from stoperator.engine.output import OutputBlock
from stoperator.engine.plan import PlanColumn
from stoperator.engine.protocols.base import Amp, InstanceOutput, ScriptProtocol
from stoperator.engine.spool import Outgoing
from stoperator.engine.wire.decoder import Decoder
from stoperator.engine.wire.encoder import Encoder
from stoperator.errors import Error

# Checking costs little a row, but much a block.
_BLOCK_BYTES = 512 << 10
# A slow script's rows are checked and counted this soon all the same.
_PATIENCE_SECONDS = 0.2


class Lines(ScriptProtocol):
    allows_reuse = True
    output_unit = "line"

    def encoder(self, columns: list[PlanColumn]) -> Callable[[bytes], bytes]:
        return Encoder(columns, self.plan.wire).encode

    def serve(self, amp: Amp) -> None:
        amp.run_each(partial(_run, InputFiles(amp, amp.folder) if self.plan.inputs else None))

    def output_error(self, fault: OutputFault) -> Error:
        if fault.column is not None and fault.printed == "NA":
            fault.hint = (
                'R prints a missing value as NA, but NULL is an empty field. Give write.table na = "", '
                "or use data.table::fwrite."
            )
        return super().output_error(fault)


def _run(inputs: InputFiles | None, amp: Amp, instance: Instance) -> None:
    def next_input() -> list[Outgoing] | None:
        # This is read first, because the router adds the last rows before it sets it.
        is_complete = instance.input_is_complete
        if instance.input:
            return [amp.spool.for_pipe(instance.input.popleft().span)]
        return None if is_complete else []

    instance.wake = amp.wakeup.wake
    reader = _OutputReader(amp, instance)
    with amp.script_for(instance, next_input, inputs.lay_out(instance) if inputs else None) as pump:
        started_at = time.monotonic()
        for printed in pump.output(amp.stopping):
            reader.add(printed)
            if pump.exit_status is None:
                amp.check_time(instance, started_at, time.monotonic())
                reader.read_when_due()
    if pump.exit_status is None:
        return
    # The exit status counts before the last rows, because a script that dies leaves half a line.
    if error := amp.protocol.exit_error(pump.exit_status, instance.stderr):
        raise error
    reader.finish()


class _OutputReader:
    """Gathers an instance's output into blocks, and passes on their rows."""

    def __init__(self, amp: Amp, instance: Instance) -> None:
        self._plan = amp.plan
        self._protocol = amp.protocol
        self._decoder = Decoder(amp.plan.output, amp.plan.wire, amp.plan.limits.line)
        self._output = InstanceOutput(amp)
        self._instance = instance
        self._gathered = bytearray()
        self._due = time.monotonic() + _PATIENCE_SECONDS
        self._fault: Error | None = None

    def add(self, data: bytes) -> None:
        if self._fault is None:
            self._gathered += data

    def read_when_due(self) -> None:
        # A long line is looked at again only when it has grown by half, so its cost stays linear.
        is_enough = len(self._gathered) >= max(_BLOCK_BYTES, self._decoder.pending_bytes // 2)
        if is_enough or (len(self._gathered) > 1 and time.monotonic() >= self._due):
            self._read(final=False)
            self._due = time.monotonic() + _PATIENCE_SECONDS

    def finish(self) -> None:
        self._read(final=True)
        if self._fault:
            raise self._fault
        self._output.commit()

    def _read(self, final: bool) -> None:
        if self._fault:
            return
        data, self._gathered = bytes(self._gathered), bytearray()
        try:
            rows = self._decoder.decode(data, final)
            self._instance.rows_out += len(rows.lines)
            if rows.text:
                self._output.write(OutputBlock(rows.text, [(self._instance.origin, rows.lines)]))
        except OutputFault as fault:
            self._fault = self._protocol.output_error(fault)
            # A bad value fails even a skipping call, unless the script goes on to fail by itself.
            if not self._plan.skips_failures or failures.is_skippable(self._fault):
                raise self._fault from None
