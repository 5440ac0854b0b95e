"""Client placement that calls a function in the caller's own thread, where a debugger can follow it.

The rows take the usual way, through the planner, the engine and the guest.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from typing import BinaryIO

from stoperator.db.connection import Connection
from stoperator.db.parallel_export import ParallelExport
from stoperator.db.planner import CallPlan, Cursor
from stoperator.engine.launch.launcher import Usage
from stoperator.engine.plan import Environment, Plan
from stoperator.engine.run import EngineRun
from stoperator.errors import Cancelled
from stoperator.guest import functions
from stoperator.guest.function_file import Function
from stoperator.guest.generators import restored
from stoperator.placement.client import ClientPlacement, exported, feed
from stoperator.placement.output import answer_questions

_BLOCK_BYTES = 1 << 20


class LocalPlacement(ClientPlacement):
    """Serves one call, which must have one AMP and no environment."""

    name = "local"

    def __init__(self, connect: Callable[[], Connection], function: Function) -> None:
        self._launcher = _Launcher()
        super().__init__(connect, lambda plan: self._launcher)
        self._function = function
        # The first that the function or its setup has raised.
        self.exception: Exception | None = None

    def _parallel_export(self, connection: Connection, plan: CallPlan) -> ParallelExport:
        """None, since this thread is busy with the function, and cannot load meanwhile."""
        return ParallelExport(connection, None, None)

    def _feed(self, cursor: Cursor, plan: CallPlan, run: EngineRun) -> None:
        """The engine takes rows only as fast as they are used, and this thread cannot do both at once."""
        with TemporaryFile() as rows, ThreadPoolExecutor(1) as feeder:
            rows.writelines(exported(cursor.connection, plan))
            rows.seek(0)
            feeder.submit(feed, run, (block for block in iter(partial(rows.read, _BLOCK_BYTES), b"")))
            try:
                while not answer_questions(cursor, plan, run):
                    while not self._launcher.started.empty():
                        self._serve(self._launcher.started.get())
            except BaseException as error:
                # The feeder may be waiting for room.
                run.abort(Cancelled(f"the caller was stopped by {type(error).__name__}"))
                raise
            finally:
                while not self._launcher.started.empty():
                    self._launcher.started.get().close_guests_ends()

    def _serve(self, process: "_Process") -> None:
        with process.guests_ends() as (stream, sink, stderr):
            log = _Log(stderr)
            with restored(self._function.generators), _working_in(self._launcher.files):
                functions.serve(stream, sink, lambda file, name: self._function, log)
            self.exception = self.exception or log.exception


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """The function finds the call's files as it would in a process of its own."""
    sys.path.append(str(folder))
    try:
        with chdir(folder):
            yield
    finally:
        sys.path.remove(str(folder))


class _Log(functions.Log):
    """Prints go to the caller's own stdout. The run log gets only the tracebacks."""

    def __init__(self, stderr: BinaryIO) -> None:
        self._stderr = stderr
        self.exception: Exception | None = None

    def add_exception(self, error: Exception, text: str) -> None:
        self.exception = self.exception or error
        self._stderr.write(text.encode(errors="backslashreplace"))

    def flush(self) -> None:
        self._stderr.flush()

    def mark(self, mark: bytes) -> None:
        self._stderr.write(mark)
        self._stderr.flush()


class _Launcher:
    unconfined_reason: str | None = "local=True runs the function in the caller's own process"

    def __init__(self) -> None:
        self.started: SimpleQueue[_Process] = SimpleQueue()

    def provide(
        self, plan: Plan, folder: Path, stopping: threading.Event
    ) -> AbstractContextManager[Environment]:
        raise AssertionError("a local call has no environment")

    def prepare(self, plan: Plan, folder: Path) -> None:
        self.files = folder / "files"

    def start(self, variables: Mapping[str, str], inputs: Path | None = None) -> "_Process":
        self.started.put(process := _Process())
        return process


class _Process:
    """To the engine, the caller's thread looks like a process."""

    stdin: int
    stdout: int
    stderr: int

    def __init__(self) -> None:
        (stdin, self.stdin), (self.stdout, stdout), (self.stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._guests = open(stdin, "rb"), open(stdout, "wb"), open(stderr, "wb")  # noqa: SIM115
        self._open = {self.stdin, self.stdout, self.stderr}
        self._status: int | None = None
        self._is_closed = False

    @contextmanager
    def guests_ends(self) -> Iterator[tuple[BinaryIO, BinaryIO, BinaryIO]]:
        try:
            yield self._guests
            self._status = 0
        except SystemExit as ending:
            self._status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        except Exception:
            # The engine ends a process by closing its pipes, perhaps in the middle of a message.
            if not self._is_closed:
                raise
        finally:
            self.close_guests_ends()

    def close_guests_ends(self) -> None:
        for pipe in self._guests:
            with suppress(BrokenPipeError):
                pipe.close()

    def close_stdin(self) -> None:
        self._open.remove(self.stdin)
        os.close(self.stdin)

    def output_has_ended(self) -> None:
        pass

    def exit_status(self) -> int | None:
        return self._status

    def usage(self) -> Usage:
        return Usage(0, 0, False)

    def exact_memory(self) -> int:
        return 0

    def final_memory(self) -> int:
        return 0

    def close(self) -> None:
        self._is_closed = True
        while self._open:
            os.close(self._open.pop())
