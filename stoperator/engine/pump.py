"""Moves bytes to and from one process. It never blocks on one pipe, so no order of reads and writes deadlocks."""

import fcntl
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from stoperator.engine import failures
from stoperator.engine.launch.launcher import Process, Usage
from stoperator.engine.plan import Plan
from stoperator.engine.spool import Outgoing, write_some
from stoperator.engine.stderr import Transcript

PIPE_BYTES = 1 << 20
# Past 64 MiB of pipes, Linux gives tiny ones to everything that the account runs.
_MOST_AMPS_WITH_WIDE_PIPES = 8
_FIRST_MEASUREMENT = 0.02
_MEASURE_EVERY = 0.1
# Five times what a measurement costs, so that measuring many AMPs leaves time to serve them.
_MEASURE_EVERY_PER_AMP = 0.003
# A script writes 8 KiB at a time. Letting its pipe fill a little saves most of our wake-ups.
NAP_SECONDS = 0.002
# How long the processes that a command has left holding its stdout may print nothing, while idle and at work.
IDLE_SECONDS = 10
BUSY_SECONDS = 600
# A daemon that only wakes now and then uses less of a core than this.
_IDLE_SHARE = 0.02

# Gives pieces for stdin: none when there is nothing yet, and None at the end.
NextInput = Callable[[], Sequence[Outgoing] | None]


def widen(pipe: int) -> None:
    with suppress(OSError, AttributeError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)


class WakeupPipe:
    """Wakes a pump from another thread."""

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        # A write to a closed descriptor could reach whatever has taken its number.
        self._lock = threading.Lock()
        self._is_closed = False

    def wake(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if not self._is_closed:
                os.write(self._writer, b"!")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            os.close(self.reader)
            os.close(self._writer)


class Pump:
    def __init__(
        self,
        process: Process,
        plan: Plan,
        wakeup: WakeupPipe,
        next_input: NextInput,
        transcript: Transcript,
        log_pause: float = 0,
        on_memory: Callable[[Process, int], None] = lambda process, memory: None,
    ) -> None:
        """After a little stderr, more of it does not wake us for `log_pause` seconds."""
        self._log_pause, self._log_due = log_pause, 0.0
        self._process = process
        self._on_memory = on_memory
        self._limits = plan.limits
        self._wakeup = wakeup
        self._next_input = next_input
        self._unwritten: deque[Outgoing] | None = deque()
        self._readable = {process.stdout, process.stderr}
        self._naps = plan.amps <= _MOST_AMPS_WITH_WIDE_PIPES
        self._amps = plan.amps
        self._started = time.monotonic()
        self._measure_at = self._started + self._pause(_FIRST_MEASUREMENT)
        self._exit_wait = 0.0001
        self._transcript = transcript
        # When rows last moved, or the command was last seen to run.
        self._moved_at = self._started
        # When the processes that the command left behind were last seen at work, and their processor time then.
        self._worked_at, self._leftover_seconds = self._started, 0.0
        self.peak_memory: int | None = None
        # Set once the process has ended and all its output has been given.
        self.exit_status: int | None = None
        for pipe in (process.stdin, process.stdout, process.stderr):
            os.set_blocking(pipe, False)
        if self._naps:
            widen(process.stdin)
            widen(process.stdout)
            widen(process.stderr)
        if not plan.awaits_output:
            process.output_has_ended()

    def output(self, stopping: threading.Event) -> Iterator[bytes]:
        """What each step gives, until the process has ended or `stopping` is set."""
        while self.exit_status is None and not stopping.is_set():
            yield self.step()

    def step(self) -> bytes:
        """Waits a moment at most, and gives what came from stdout. Raises if a limit is passed."""
        self._write()
        ready = self._wait()
        if self._wakeup.reader in ready:
            os.read(self._wakeup.reader, 4096)
        output = self._read(self._process.stdout) if self._process.stdout in ready else b""
        # Afterwards, so that whatever was logged before this output has been seen.
        logged = self._read(self._process.stderr) if output or self._process.stderr in ready else b""
        self._transcript.add(logged)
        now = time.monotonic()
        # The script may be waiting for rows that we do not have yet.
        if output or (self._unwritten is not None and not self._unwritten):
            self._moved_at = now
        may_have_ended = now >= self._measure_at or not self._readable
        if may_have_ended and (status := self._process.exit_status()) is not None:
            return output + self._end(status)
        if now >= self._measure_at:
            usage = self._process.usage()
            self._measure(usage)
            self._on_memory(self._process, usage.memory + usage.other_memory)
            self._check_leftovers(usage.leftover_seconds, now)
            self._measure_at = now + self._pause(min(now - self._started, _MEASURE_EVERY))
        if self._log_pause and self._naps and not output:
            if 0 < len(logged) < PIPE_BYTES // 16:
                self._log_due = now + self._log_pause
        elif (
            self._naps
            and 0 < len(output) + len(logged) < PIPE_BYTES // 16
            and now - self._started > _MEASURE_EVERY
        ):
            time.sleep(NAP_SECONDS)
        return output

    def _pause(self, wanted: float) -> float:
        """The threads are counted too, since an AMP that has no work has none."""
        return max(wanted, min(self._amps, threading.active_count()) * _MEASURE_EVERY_PER_AMP)

    def _wait(self) -> set[int]:
        if not self._readable:
            # The pipes close a moment before the process can be reaped.
            time.sleep(self._exit_wait)
            self._exit_wait = min(self._exit_wait * 1.5, _MEASURE_EVERY / 10)
            return set()
        poll = select.poll()
        now, due = time.monotonic(), self._measure_at
        for pipe in (self._wakeup.reader, *self._readable):
            if pipe == self._process.stderr and now < self._log_due:
                # With no events asked for, poll still reports that the pipe has closed.
                poll.register(pipe, 0)
                due = min(due, self._log_due)
            else:
                poll.register(pipe, select.POLLIN)
        if self._unwritten:
            poll.register(self._process.stdin, select.POLLOUT)
        return {pipe for pipe, _ in poll.poll(max(due - now, 0) * 1000)}

    def _write(self) -> None:
        budget = PIPE_BYTES
        try:
            while self._unwritten is not None:
                if not self._unwritten:
                    data = self._next_input()
                    if data is None:
                        self._close_stdin()
                    if not data:
                        return
                    self._unwritten.extend(data)
                if budget <= 0:
                    return
                rest = write_some(self._process.stdin, self._unwritten[0])
                budget -= len(self._unwritten.popleft()) - len(rest)
                if rest:
                    self._unwritten.appendleft(rest)
                self._moved_at = time.monotonic()
        except BlockingIOError:
            pass
        except (BrokenPipeError, ConnectionResetError):
            # Not reading everything is the script's right. Its exit status decides.
            self._close_stdin()

    def _close_stdin(self) -> None:
        self._unwritten = None
        self._process.close_stdin()

    def _read(self, pipe: int) -> bytes:
        try:
            data = os.read(pipe, PIPE_BYTES)
        except BlockingIOError:
            return b""
        if not data:
            self._readable.discard(pipe)
            if pipe == self._process.stdout:
                self._process.output_has_ended()
        return data

    def _end(self, status: int) -> bytes:
        """One read empties a pipe. Its end may never come, if an unconfined daemon holds it."""
        self._transcript.add(self._read(self._process.stderr))
        output = self._read(self._process.stdout)
        self.exit_status = status
        self._measure(Usage(self._process.final_memory(), 0, False))
        return output

    def _check_leftovers(self, seconds: float | None, now: float) -> None:
        """Nobody can know whether processes left behind will ever print, so giving up on them is a failure."""
        if seconds is None:
            self._moved_at = now
        elif abs(seconds - self._leftover_seconds) > IDLE_SECONDS * _IDLE_SHARE:
            self._worked_at, self._leftover_seconds = now, seconds
        if now - self._moved_at > min(BUSY_SECONDS, max(self._worked_at - self._moved_at, 0) + IDLE_SECONDS):
            raise failures.output_left_open(now - self._moved_at)

    def _measure(self, usage: Usage) -> None:
        self.peak_memory = max(self.peak_memory or 0, usage.memory) or None
        if error := failures.of_usage(usage, self._limits):
            raise error
