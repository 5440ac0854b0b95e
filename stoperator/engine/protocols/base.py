"""What a protocol decides, and what it has to work with. The defaults are those of a script that reads lines."""

from __future__ import annotations

import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from stoperator.engine import failures
from stoperator.engine.amps import AmpContext, PrefetchWindow
from stoperator.engine.failures import OutputFault
from stoperator.engine.forks import keep_from_children, without_forks
from stoperator.engine.instance import Instance, Origin
from stoperator.engine.launch.launcher import Process
from stoperator.engine.output import Output, OutputBlock
from stoperator.engine.plan import Plan, PlanColumn
from stoperator.engine.pump import NextInput, Pump
from stoperator.engine.records import Record
from stoperator.engine.routers import TEXT_ROUTERS, Router
from stoperator.engine.splitters import Splitter, TextSplitter
from stoperator.engine.spool import Span, Spool
from stoperator.engine.stderr import Transcript
from stoperator.engine.warm.starter import Starter
from stoperator.engine.wire.escapes import as_printed
from stoperator.errors import BadValue, Error
from stoperator.guest.codec.buffers import Numbers
from stoperator.guest.codec.rows import Cutter
from stoperator.guest.codec.types import TypedColumn

_THREAD_COUNTS = [
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS",
    # LightGBM and scikit-learn ask joblib for the number of cores.
    "LOKY_MAX_CPU_COUNT",
]  # fmt: skip
_LISTED_FILES = 20
MOST_PREFETCHED = 4096


class ScriptProtocol(ABC):
    """Serves one run."""

    # By the plan's distribution.
    routers: ClassVar[Mapping[str, type[Router]]] = TEXT_ROUTERS
    splitter: ClassVar[type[Splitter]] = TextSplitter
    # Whether the processes that a command leaves behind may still print rows.
    awaits_output = True
    # Whether one process may serve several instances, under start => 'reuse'.
    allows_reuse = False
    # A file that may differ between the runs that share a warm interpreter.
    replaceable_file: str | None = None
    # How much work a Dask worker is sent ahead.
    remote_prefetch_seconds = 0.02
    # What an error calls a place in the output.
    output_unit = "row"
    bad_value_hint = "Print a value of that type or an empty field for NULL, or declare another type."
    # How to get a file or a module that the script lacks.
    file_remedy = "Install another, or ship it with --file or files=."
    module_note = "If it is a module of your own, install or ship its file."

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def serve(self, amp: Amp) -> None:
        """Runs the AMP's instances, on that AMP's thread."""

    def prepare(self, files: Path) -> Plan:
        """May add to the laid-out files, on the machine where the scripts run. Gives the plan for the launcher."""
        return self.plan

    def cutter(self) -> Cutter | LineCutter:
        """Finds the whole rows in the exported bytes."""
        return LineCutter()

    def encoder(self, columns: list[PlanColumn]) -> Callable[[Any], Any]:
        """Turns whole exported rows into what the script reads."""
        return memoryview

    def results(self, output: Output, spool: Spool) -> Results:
        return Results(self.plan, output)

    def remote_prefetch(self) -> PrefetchWindow:
        return PrefetchWindow(self.remote_prefetch_seconds, 2 * MOST_PREFETCHED)

    def variables(self, amp: int) -> dict[str, str]:
        """For the script's environment. They hold no secrets."""
        plan = self.plan
        return {
            **dict.fromkeys(_THREAD_COUNTS, str(plan.threads)),
            # In the C locale, awk and grep take any bytes.
            "LANG": "C.UTF-8" if plan.wire.charset == "utf-8" else "C",
            "PYTHONIOENCODING": plan.wire.codec,
            "STO_AMP": str(amp),
            "STO_AMPS": str(plan.amps),
            "STO_RUN_ID": plan.run_id,
        }

    def all_variables(self, amp: int) -> dict[str, str]:
        return {**self.variables(amp), **self.plan.access.secrets}

    def row_counts(self, rows_in: int, rows_out: int) -> Record:
        """For the run's record, given the rows that have passed through the engine."""
        return {"rows_in": rows_in, "rows_out": rows_out}

    def end(self) -> None:  # noqa: B027
        """Called once no script of the run is left, or will start."""

    def close(self) -> None:  # noqa: B027
        """Called as the run is closed."""

    def explained(self, error: Error, origin: Origin = None, stderr: str = "") -> Error:
        """The error as the caller gets it. `origin` is that of the instance that it concerns."""
        place = None if origin is None else self.place_of(origin)
        ready = failures.explained(error, self.plan, place, stderr, self.module_hint)
        ready.key = error.key if origin is None else failures.key_of(origin)
        return ready

    def output_error(self, fault: OutputFault) -> Error:
        return failures.of_output(fault, self.plan, self.output_unit)

    def refused_value(self, column: PlanColumn | TypedColumn, line: int, field: bytes, reason: str) -> Error:
        """PostgreSQL has refused this field of COPY text."""
        problem = f"is not a valid {column.type}"
        error = self.output_error(
            OutputFault(BadValue, line, problem, self.bad_value_hint, as_printed(field), column.name)
        )
        error.detail = failures.quoted_reason(reason, self.plan)
        return error

    def exit_error(self, status: int, stderr: str) -> Error | None:
        return failures.of_exit(status, stderr, self.plan, self._files_hint)

    def place_of(self, origin: Origin) -> str | None:
        return failures.place_of(origin, self.plan)

    def module_hint(self, module: str) -> str:
        if environment := self.plan.environment:
            return (
                f"Environment {environment.name!r} has no module {module}. Add its package to the requirements, "
                f"and run `stoperator env create {environment.name} -r requirements.txt --replace`. {self.module_note}"
            )
        return (
            f"To have {module}, put its package in an environment with `stoperator env create NAME PACKAGE`, "
            f"and call with environment => 'NAME'. {self.module_note}"
        )

    def visible_files(self) -> str:
        return f"the files on its file path ({', '.join(folder for folder, _ in self.plan.folders)})"

    def _files_hint(self) -> str:
        names = sorted({file.name for file in self.plan.files})
        listed = ", ".join(names[:_LISTED_FILES]) + ", ..." * (len(names) > _LISTED_FILES)
        return (
            f"Besides the system's programs, the script sees only {self.visible_files()}: "
            f"{listed or 'none'}. {self.file_remedy}"
        )


@dataclass(kw_only=True)
class Amp(AmpContext):
    """An AMP on the machine where its scripts run."""

    protocol: ScriptProtocol
    starter: Starter
    # The part of the run's folder that its scripts see.
    folder: Path

    @contextmanager
    def script(
        self,
        next_input: NextInput,
        stderr: Transcript,
        log_pause: float = 0,
        inputs: Path | None = None,
    ) -> Iterator[Pump]:
        """Starts a process, which is gone after the block."""
        # The script would never see the end of its input while a child of our caller's held the pipe.
        with without_forks():
            process = self.starter.start(self.protocol.all_variables(self.number), inputs)
            keep_from_children(process.stdin)
        try:
            with closing(process):
                yield Pump(process, self.plan, self.wakeup, next_input, stderr, log_pause, self._note_memory)
        finally:
            self._note_memory(None, 0)

    def _note_memory(self, process: Process | None, memory: int) -> None:
        if self.slot:
            self.slot.note_memory(process, memory)

    @contextmanager
    def script_for(
        self, instance: Instance, next_input: NextInput, inputs: Path | None = None
    ) -> Iterator[Pump]:
        """A process that serves only this instance, and whose stderr, memory and exit status are the instance's."""
        stderr = Transcript(self.plan)
        with self.script(next_input, stderr, inputs=inputs) as pump:
            try:
                yield pump
            finally:
                instance.stderr_is_cut, instance.stderr = stderr.is_cut, stderr.take()
                instance.peak_memory, instance.exit_status = pump.peak_memory, pump.exit_status

    def check_time(self, instance: Instance, started_at: float, now: float) -> None:
        """By the monotonic clock. Waiting for the source is not the instance's time."""
        limit = self.plan.instance_timeout
        if limit and instance.input_is_complete and now - max(started_at, instance.input_ended_at) > limit:
            raise failures.past_instance_timeout(limit)

    def run_each(self, run: Callable[[Amp, Instance], None]) -> None:
        """Takes the instances one at a time. `run` raises an instance's failure."""
        while instance := self.take():
            instance.started_at, error = time.time(), None
            try:
                run(self, instance)
            except Error as raised:
                error = raised
            instance.ended_at, instance.start = time.time(), self.starter.how
            self.listener.instance_ended(instance, error)


class LineCutter:
    """For COPY's text, what the codec's Cutter is for binary rows."""

    def __init__(self) -> None:
        self._rest = bytearray()

    @property
    def pending_bytes(self) -> int:
        return len(self._rest)

    def cut(self, data: bytes, is_last: bool) -> tuple[bytes, Numbers]:
        size, rows = data.rfind(b"\n") + 1, b""
        if size:
            rows, self._rest = b"".join([self._rest, memoryview(data)[:size]]), bytearray()
        self._rest += data[size:]
        return rows, np.flatnonzero(np.frombuffer(rows, np.uint8) == ord("\n")) + 1


class InstanceOutput:
    """Passes on an instance's rows, or holds them back while the instance may yet be skipped."""

    def __init__(self, amp: Amp) -> None:
        self._amp = amp
        self._held: deque[Span] = deque()

    def write(self, block: OutputBlock) -> None:
        if self._amp.plan.skips_failures:
            self._held.append(self._amp.spool.append(block.pickled()))
        else:
            self._amp.listener.append(block)

    def commit(self) -> None:
        while self._held:
            self._amp.listener.append(pickle.loads(self._amp.spool.read(self._held.popleft())))


class Results:
    """Takes the rows of all instances to the run's output. A script's are COPY text already, and go straight there."""

    def __init__(self, plan: Plan, output: Output) -> None:
        self._plan = plan
        self._output = output
        # Of the inferred columns, those that keep the type of the input's.
        self.kept: set[str] = set()

    @property
    def columns(self) -> Sequence[PlanColumn | TypedColumn]:
        return self._plan.output

    @property
    def row_count(self) -> int:
        return self._output.row_count

    def append(self, block: OutputBlock) -> None:
        self._output.append(block)

    def is_undecided(self, instance: Instance) -> bool:
        """Whether an instance that has succeeded may still fail, because of another's result or PostgreSQL's verdict."""
        return False

    def decided(self) -> list[tuple[Instance, Error | None]]:
        """Gives the undecided instances whose fate has become known, each with its error if it has one."""
        return []

    def decide(self, stopping: threading.Event) -> list[tuple[Instance, Error | None]]:
        """Once every instance has ended, gives all those that are left."""
        return []

    def next_question(self, verdict: dict[str, Any] | None, seconds: float) -> bytes | None:
        """As in doubts.py."""
        return None

    def settle_columns(self) -> bool:
        """Makes `columns` final. False if they are unknown."""
        return True

    def write_waiting(self, stopping: threading.Event) -> None:
        """Writes the rows that have waited for the final columns."""

    def as_text(self, binary: bytes) -> bytes:
        """Some of the output's binary rows, as COPY text."""
        return binary
