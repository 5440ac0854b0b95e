"""One run: a plan and rows in, rows and a record out."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoperator.engine import failures, files, protocols, records
from stoperator.engine.amps import AmpContext, AmpPool, InstanceQueue
from stoperator.engine.executor import Executor
from stoperator.engine.input import RunInput
from stoperator.engine.instance import Instance
from stoperator.engine.output import Output, OutputBlock
from stoperator.engine.parts import PartOrder
from stoperator.engine.plan import Plan
from stoperator.engine.protocols.base import Results, ScriptProtocol
from stoperator.engine.pump import WakeupPipe
from stoperator.engine.scheduler import SCHEDULER, ScheduledRun, Slot
from stoperator.engine.spool import DiskBudget, Spool
from stoperator.errors import (
    Cancelled,
    Error,
    InvalidReturns,
    PartitionsSkipped,
    SpoolFull,
    TimeLimitExceeded,
)

# Within the run's folder, the part that its scripts may see.
SCRIPT_FOLDER = "script"
_PROGRESS_SECONDS = 0.25
# From this part of its timeout, a run's waiting is named as a cause.
_NOTABLE_WAIT = 0.1
_BUSY_HINT = "sto.runs shows the runs that have the server's AMPs."
_MOMENT_SECONDS = 0.005
_NO_COLUMNS = InvalidReturns(
    "the function returned no rows, so its columns are unknown",
    hint="Declare them, for example: returns='store int, slope float8'.",
)


class EngineRun:
    """Call `start`, `feed` the exported rows, then `end_input`; read `output` meanwhile or afterwards.

    An export that comes in parts goes to `parts` in place of `feed`.

    No method raises. Once the output is finished every process is gone, the record is written, and
    `failure` tells whether the rows count.
    """

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        writer: records.RecordWriter,
        executor: Executor,
        protocol: ScriptProtocol | None = None,
    ) -> None:
        """The protocol is the one that the plan names, unless it is given."""
        self.plan = plan
        self.protocol = protocol or protocols.for_plan(plan)
        self._executor = executor
        self.failure: Error | None = None
        self.recorder = records.Recorder(plan.description, writer)
        self._folder = folder
        self._disk = DiskBudget(folder, plan.limits.spool)
        self.output = Output(folder, self._disk)
        self._spools: list[Spool] = []
        self._spool = self.new_spool()
        self._results = self.protocol.results(self.output, self._spool)
        # Set once `columns` is final, or never will be.
        self.has_columns = threading.Event()
        self._schedule = ScheduledRun(SCHEDULER, plan.owner, plan.totals, self._fail) if plan.totals else None
        self._amps = AmpPool(plan.amps, self._work, self._schedule)
        self._input = RunInput(self.protocol, self._spool, self._amps.submit)
        self.parts = PartOrder(self.feed, self._end_part)
        self.has_all_input = False
        self._is_late = False
        self._first_skipped: Error | None = None
        # Kept only for a refresh. An AMP's key is None.
        self.skipped_keys: list[list[str | None] | None] = []
        # Of the instances that were stopped, the one that had started first.
        self._oldest_stopped: Instance | None = None
        self._failing = threading.Lock()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)

    def start(self, parts: Iterable[bytes], cache: Path) -> None:
        """`parts` are those of the plan's files that `cache` lacks."""
        folder, note = self._folder / SCRIPT_FOLDER, self.recorder.note
        with self._failing_on_error():
            if self.plan.refusal:
                raise self.plan.refusal
            files.receive(self.plan, files.read_parts(parts), cache)
            files.lay_out(self.plan, cache, folder / "files")
            self._input.start(folder / "files")
            if environment := self.plan.environment:
                note({"environment": environment.name, "environment_lock": environment.lock})
            self._executor.open(self.protocol, folder, cache, note)
        if self._schedule:
            SCHEDULER.join(self._schedule)
        self._supervisor.start()

    def feed(self, data: bytes) -> None:
        if not self.failure:
            with self._failing_on_error():
                self._input.feed(data)

    def _end_part(self) -> None:
        with self._failing_on_error():
            self._input.end_part()

    def end_input(self) -> None:
        """Only the caller knows that the source did not fail, so until now no script has seen its input end."""
        if not self.failure and not self.has_all_input:
            with self._failing_on_error():
                self._input.end()
                self.has_all_input = True
                self._amps.close()

    def abort(self, error: Error) -> None:
        """Fail the run for a reason outside it, unless it has failed already, and wait until it is over."""
        self._fail(error)
        self.wait()
        self.write_last_record()

    def wait(self) -> None:
        """Returns once the output is finished."""
        self._supervisor.join()

    def write_last_record(self) -> None:
        """The run does this as it ends. Call it again if the outcome or the row counts change afterwards."""
        self._write_record(is_over=True)

    def new_spool(self, path: Path | None = None) -> Spool:
        """A file that counts against the run's spool limit, and is closed with the run."""
        spool = Spool(path.parent, self._disk, path.name) if path else Spool(self._folder, self._disk)
        self._spools.append(spool)
        return spool

    @property
    def columns(self) -> list[tuple[str, str | None]]:
        """The names and types that a function's results have. None stands for the type of the input's column."""
        kept = self._results.kept
        return [
            (column.name, None if column.name in kept else column.type) for column in self._results.columns
        ]

    def arrange_by_column(self) -> None:
        """Lays out the output for SQL to parse."""
        with self._failing_on_error():
            self.output.arrange_by_column(self._results.as_text)

    def fail_on_bad_value(self, start: int, row: int, column: int, reason: str) -> None:
        """PostgreSQL has refused this value of the chunk at `start`."""
        origin, line, text = self.output.trace(start, row)
        error = self.protocol.refused_value(
            self._results.columns[column], line, text.split(b"\t")[column], reason
        )
        self.failure = self.protocol.explained(error, origin)
        self.write_last_record()

    def next_question(self, verdict: dict[str, Any] | None, seconds: float) -> bytes | None:
        """A chunk for sto._find_bad_value, given its verdict on the last one. None if no other has come in time.

        If the plan `has_doubts`, the caller must ask from the end of the input until the run `has_columns`.
        """
        with self._failing_on_error():
            if question := self._results.next_question(verdict, seconds):
                return question
        # Once the last one has been settled, the columns are a moment away.
        self.has_columns.wait(_MOMENT_SECONDS)
        return None

    def close(self) -> None:
        self.parts.close()
        self._executor.close()
        self.protocol.close()
        for spool in self._spools:
            spool.close()
        self.output.close()

    @property
    def warning(self) -> PartitionsSkipped | None:
        if self._first_skipped is None:
            return None
        warning = PartitionsSkipped(
            f"{self.recorder.record['instances_failed']} of {self._input.instance_count} "
            f"{self._instances_noun} failed and were skipped",
            detail=f"The first was {self._first_skipped.message}\n{self._first_skipped.detail}",
            hint=f"SELECT key, error FROM sto.instances WHERE run_id = '{self.plan.run_id}' AND state = 'failed'",
        )
        warning.run_id = self._first_skipped.run_id
        return warning

    @property
    def _instances_noun(self) -> str:
        return "partitions" if self.plan.distribution == "partition" else "AMPs"

    def instance_ended(self, instance: Instance, error: Error | None) -> None:
        instance.input.clear()
        if error is None and instance.exit_status == 0:
            try:
                if self._results.is_undecided(instance):
                    return
            except Error as conflict:
                self._fail(conflict)
        self._record(instance, error)

    def append(self, block: OutputBlock) -> None:
        # What goes wrong between results is no fault of the instance that happens to be running.
        with self._failing_on_error():
            self._results.append(block)

    def _record(self, instance: Instance, error: Error | None) -> None:
        if error is None:
            was_stopped = instance.exit_status is None
            self.recorder.add(instance, "stopped" if was_stopped else "succeeded", None)
            if was_stopped and instance.input_is_complete:
                self._note_stopped(instance)
        else:
            if self.recorder.record.get("confined"):
                error.hint = failures.hidden_path_hint(error, instance.stderr, self.plan) or error.hint
            error = self.protocol.explained(error, instance.origin, instance.stderr)
            self.recorder.add(instance, "failed", error)
            if failures.is_skipped(error, self.plan):
                self._first_skipped = self._first_skipped or error
                if self.plan.is_partial:
                    self.skipped_keys.append(instance.key)
            else:
                self._stop_with(error)
        # The log is on the same disk.
        if instance.stderr:
            self._disk.spend(len(instance.stderr))

    def _note_stopped(self, instance: Instance) -> None:
        with self._failing:
            oldest = self._oldest_stopped or instance
            self._oldest_stopped = min(oldest, instance, key=lambda stopped: stopped.started_at or 0)

    def _work(self, number: int, wakeup: WakeupPipe, queue: InstanceQueue, slot: Slot | None) -> None:
        stopping = self._amps.stopping
        with self._failing_on_error():
            self._executor.serve(
                AmpContext(
                    number, self.plan, self._spool, self._input.broadcast, self, stopping, wakeup, queue, slot
                )
            )

    def _supervise(self) -> None:
        deadline = time.monotonic() + self.plan.limits.timeout
        self._write_record(is_over=False)
        while not self._amps.wait(min(_PROGRESS_SECONDS, max(deadline - time.monotonic(), 0.01))):
            if time.monotonic() >= deadline and not self.failure:
                # The failure comes once the AMPs have said which instances they were in.
                self._is_late = True
                self._amps.stop()
            elif error := self._queue_error():
                self._fail(error)
            with self._failing_on_error():
                for instance, refusal in self._results.decided():
                    self._record(instance, refusal)
            self._write_record(is_over=False)
        if self._is_late:
            self._stop_with(self._timeout_error())
        if self._schedule:
            SCHEDULER.leave(self._schedule)
        self.protocol.end()
        with self._failing_on_error():
            if not self.failure:
                self._settle(self._results)
            self.output.end_last_chunk()
        if isinstance(self.failure, SpoolFull):
            self._free_the_disk()
        self.has_columns.set()
        self.write_last_record()
        self.output.finish()

    def _timeout_error(self) -> Error:
        timeout, waited = self.plan.limits.timeout, self._schedule.waited_seconds if self._schedule else 0
        message = f"the run passed its timeout of {timeout:g} seconds"
        hint = "Raise timeout, or find the slow part in sto.instances."
        if waited >= timeout * _NOTABLE_WAIT:
            message += f", after waiting {waited:.3g} of them for other runs"
            hint = f"Raise timeout. {_BUSY_HINT}"
        if (stuck := self._oldest_stopped) is None:
            return self.protocol.explained(TimeLimitExceeded(message, hint=hint))
        if stuck.key is not None:
            seconds = (stuck.ended_at or 0) - (stuck.started_at or 0)
            message += f", when this partition had been running for {seconds:.1f} seconds"
            hint += " To lose only slow partitions, give instance_timeout and on_error => 'skip'."
        return self.protocol.explained(TimeLimitExceeded(message, hint=hint), stuck.origin, stuck.stderr)

    def _queue_error(self) -> Error | None:
        schedule = self._schedule
        if schedule and schedule.has_waited_too_long and (limit := schedule.waiting_for):
            return TimeLimitExceeded(
                f"the run found no room under the {limit} limit "
                f"within the queue_timeout of {schedule.totals.queue_timeout:g} seconds",
                hint=f"Call again later, or raise either with sto.set_limit. {_BUSY_HINT}",
            )
        return None

    def _free_the_disk(self) -> None:
        """The record and the reply that tell of a full disk need room on it."""
        with self._failing_on_error():
            self.output.discard()
            self._spool.discard()

    def _settle(self, results: Results) -> None:
        for instance, error in results.decide(self._amps.stopping):
            self._record(instance, error)
        count = self._input.instance_count
        if (
            self._first_skipped
            and self.recorder.record["instances_failed"] == count
            and not self.plan.is_partial
        ):
            if count > 1:
                self._first_skipped.message += f" (all {count} {self._instances_noun} failed)"
            self._stop_with(self._first_skipped)
        if not results.settle_columns():
            self._stop_with(self._first_skipped or self.protocol.explained(_NO_COLUMNS))
        self.has_columns.set()
        results.write_waiting(self._amps.stopping)

    def _write_record(self, is_over: bool) -> None:
        changes = self.protocol.row_counts(self._input.row_count, self._results.row_count)
        if self.has_all_input:
            changes["instances"] = self._input.instance_count
        if self._schedule:
            changes["waiting_for"] = self._schedule.waiting_for
            changes["waited_seconds"] = round(self._schedule.waited_seconds, 3)
        if is_over and self.failure:
            changes |= records.ending(self.failure)
        elif is_over:
            changes |= {
                "state": "partial" if self._first_skipped else "succeeded",
                "ended_at": records.timestamp(),
            }
        with self._failing_on_error():
            self.recorder.write(**changes)

    def _fail(self, error: Error) -> None:
        # After the timeout, whatever is cancelled was stopped by it.
        if not (self._is_late and isinstance(error, Cancelled)):
            self._stop_with(self.protocol.explained(error))

    def _stop_with(self, failure: Error) -> None:
        with self._failing:
            self.failure = self.failure or failure
        self._amps.stop()
        self.parts.stop()

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(failures.of_engine(error, self.plan))
