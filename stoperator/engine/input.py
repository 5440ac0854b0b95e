"""The way in: exported rows, cut anywhere, become instances with input waiting in the spool."""

import shlex
import shutil
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from stoperator.engine import failures, input_files
from stoperator.engine.host import size
from stoperator.engine.instance import InputPiece, Instance
from stoperator.engine.launch.shell import INPUTS, write_python_commands
from stoperator.engine.plan import Plan
from stoperator.engine.protocols.base import ScriptProtocol
from stoperator.engine.splitters import InputRows
from stoperator.engine.spool import Span, Spool
from stoperator.errors import Error, LimitExceeded
from stoperator.guest.codec.buffers import Numbers


class RunInput:
    def __init__(self, protocol: ScriptProtocol, spool: Spool, submit: Callable[[Instance], None]) -> None:
        self._protocol = protocol
        self._plan = plan = protocol.plan
        self._spool = spool
        self._submit = submit
        self._router = protocol.routers[plan.distribution](plan, self)
        self._cutter = protocol.cutter()
        self._splitter = protocol.splitter(plan) if plan.inputs else None
        self._has_cogroups = not all(named.is_broadcast for named in plan.inputs)
        # A partition's cogroup rows follow its own, so it is held back until the next one begins.
        self._held: deque[Instance] = deque()
        self._cogroup_pieces: list[InputPiece] = []
        self._rows_released = 0
        # It is whole before the first instance opens.
        self.broadcast: list[InputPiece] = []
        # Of the source.
        self.row_count = 0
        self.instance_count = 0

    def start(self, files: Path) -> None:
        for named in self._plan.inputs:
            input_files.check_name(named.name)
        self._encode = self._protocol.encoder(self._plan.input)
        self._input_encoders = [self._protocol.encoder(named.columns) for named in self._plan.inputs]
        if (replay := self._plan.replay) and replay.keep:
            _keep_setting(self._plan, self._protocol.variables(replay.amp or 0), files, replay.keep)

    def feed(self, data: bytes, is_last: bool = False) -> None:
        rows, ends = self._cutter.cut(data, is_last)
        if len(ends):
            if len(rows) > self._plan.limits.line:
                self._check_length(int(np.diff(ends, prepend=0).max()) - 1)
            if self._splitter:
                self._route_with_inputs(*self._splitter.split(rows, ends))
            else:
                self._router.route(rows, ends)
        self._check_length(self._cutter.pending_bytes)

    def end_part(self) -> None:
        """What is fed next is another COPY's stream, with a header of its own."""
        self.feed(b"", is_last=True)
        self._cutter = self._protocol.cutter()

    def end(self) -> None:
        self.end_part()
        self._router.end()
        while self._held:
            self._release()

    def _route_with_inputs(self, rows: Any, ends: Numbers, found: list[InputRows]) -> None:
        rows_before, cogrouped = self.row_count, []
        for part in found:
            if not self._plan.inputs[part.input].is_broadcast:
                cogrouped.append(part)
            elif part.after or self.instance_count:
                raise ValueError("a broadcast row came after a row of the source")
            else:
                self.broadcast.append(self._spooled(part, None))
        if len(ends):
            self._router.route(rows, ends)
        for part in cogrouped:
            while self._rows_released + self._held[0].rows_in < rows_before + part.after:
                self._release()
            self._cogroup_pieces.append(self._spooled(part, self._held[0]))
        while len(self._held) > 1:
            self._release()

    def _spooled(self, part: InputRows, instance: Instance | None) -> InputPiece:
        name = self._plan.inputs[part.input].name
        try:
            encoded = self._input_encoders[part.input](part.rows)
        except Error as error:
            error.message = f"input {name!r}: {error.message}"
            raise failures.placed(error, instance.origin, self._plan) if instance else error from None
        self._keep_for_replay(f"{INPUTS}/{name}", encoded)
        return InputPiece(self._spool.append(encoded), part.row_count, part.input)

    def _release(self) -> None:
        instance = self._held.popleft()
        instance.input.extendleft(reversed(self._cogroup_pieces))
        self._cogroup_pieces = []
        self._rows_released += instance.rows_in
        self._submit(instance)

    def _keep_for_replay(self, file: str, encoded: bytes) -> None:
        if self._plan.replay and self._plan.replay.keep:
            with (self._plan.replay.keep / file).open("ab") as kept:
                kept.write(encoded)

    def _check_length(self, length: int) -> None:
        if length > self._plan.limits.line:
            row = "a row of the source or of an input" if self._splitter else "a source row"
            raise LimitExceeded(
                f"{row} is over the line limit of {size(self._plan.limits.line)}",
                hint="Leave out the large column, or raise it: sto.set_limit('line', ...).",
            )

    def open_instance(self, amp: int | None, key: list[str | None] | None) -> Instance:
        instance = Instance(self.instance_count, amp, key)
        if self._is_wanted(instance):
            self.instance_count += 1
            (self._held.append if self._has_cogroups else self._submit)(instance)
        return instance

    def deliver(self, instance: Instance, rows: bytes | memoryview, count: int) -> None:
        if not self._is_wanted(instance):
            return
        try:
            encoded = self._encode(rows)
        except Error as error:
            raise failures.placed(error, instance.origin, self._plan) from None
        self._keep_for_replay("input", encoded)
        self.assign(instance, self._spool.append(encoded) if instance.ended_at is None else Span(0, 0), count)

    def keep(self, rows: memoryview) -> int:
        return self._spool.append(rows).start

    def assign(self, instance: Instance, span: Span, count: int) -> None:
        self.row_count += count
        instance.rows_in += count
        if instance.ended_at is None:
            instance.add_input(InputPiece(span, count))

    def _is_wanted(self, instance: Instance) -> bool:
        return self._plan.replay is None or self._plan.replay.amp in (None, instance.amp)


def _keep_setting(plan: Plan, variables: dict[str, str], files: Path, folder: Path) -> None:
    """Leaves a replayed instance's setting in a folder, for a debugger.

    work/ is the script's folder, `input` its stdin, inputs/ its named inputs, and `run` repeats the command, unconfined.
    """
    shutil.copytree(files, folder / "work")
    for path in (folder / "work").rglob("*"):
        path.chmod(0o755)
    write_python_commands(folder)
    (folder / "input").touch()
    (folder / "command").write_text(plan.command + "\n")
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    if plan.inputs:
        (folder / INPUTS).mkdir()
        for named in plan.inputs:
            (folder / INPUTS / named.name).touch()
        exports += f'export STO_INPUTS="$kept/{INPUTS}"\n'
    (folder / "run").write_text(
        '#!/usr/bin/env bash\nkept=$(cd "$(dirname "$0")" && pwd)\nexport PATH="$kept/bin:$PATH"\n'
        f'{exports}cd "$kept/work" && exec bash "$kept/command" <"$kept/input"\n'
    )
    (folder / "run").chmod(0o755)
