"""One process that runs the script again and again."""

import atexit
import gc
import io
import os
import sys

from .leaving import release

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Reuse:
    def __init__(self) -> None:
        atexit._clear()
        self._pid = os.getpid()
        self._is_first = True
        self._environment, self._folder = dict(os.environ), os.getcwd()
        self._arguments, self._search_path = list(sys.argv), list(sys.path)
        self._stdin, self._stdout, self._stderr = sys.stdin, sys.stdout, sys.stderr

    def begin_instance(self) -> None:
        os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment)
        sys.argv[:], sys.path[:] = self._arguments, self._search_path
        # stderr stays, because log handlers hold it.
        _set_streams(_reopened(self._stdin, "rb"), _reopened(self._stdout, "wb"))

    @property
    def can_go_on(self) -> bool:
        """Not in a child that the script has forked, nor once it has done away with stderr."""
        return os.getpid() == self._pid and sys.stderr is self._stderr and not sys.stderr.closed

    def end_instance(self) -> None:
        """Does for the script what Python's exit would."""
        if threading := sys.modules.get("threading"):
            for thread in threading.enumerate():
                if thread is not threading.current_thread() and not thread.daemon and not _is_pooled(thread):
                    thread.join()
        atexit._run_exitfuncs()
        atexit._clear()
        _flush(sys.stdout)
        # This closes the files that the script left open.
        release(vars(sys.modules["__main__"]))
        gc.collect()
        if self._is_first:
            # Or each collection would look over all that the script has imported.
            gc.freeze()
            self._is_first = False
        _flush(sys.stdout, sys.__stdout__, sys.stderr)
        if ctypes := sys.modules.get("ctypes"):
            ctypes.pythonapi.fflush(None)
        _set_streams(None, None)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nowhere, standard)
        # It has the number of a standard descriptor if the script closed one, as open(0) does.
        if nowhere > 2:
            os.close(nowhere)


def _is_pooled(thread: object) -> bool:
    """An executor's idle worker never ends by itself."""
    pools = ("concurrent.", "joblib.", "ThreadPoolExecutor")
    return type(thread).__module__.startswith(pools) or getattr(thread, "name", "").startswith(pools)


def _flush(*streams: "Any") -> None:
    for stream in streams:
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()


def _set_streams(stdin: object, stdout: object) -> None:
    vars(sys).update(stdin=stdin, __stdin__=stdin, stdout=stdout, __stdout__=stdout)


def _reopened(model: "Any", mode: str) -> "Any":
    stream: Any = open(model.fileno(), mode, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(stream, model.encoding, model.errors, "\n")
