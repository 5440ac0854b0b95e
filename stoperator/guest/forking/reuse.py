"""Lets one process run the script for one instance after another.

If only a real exit would end an instance as Python ends a program, the process exits, and the next instance gets a
new process.
"""

import _thread
import atexit
import fcntl
import gc
import io
import os
import stat
import sys

from .shutdown import flush_c_streams, flushes, release

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Hook = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Hooks:
    """Tracks exit hooks until `stop` is called, since atexit can neither list its hooks nor run only some of them."""

    def __init__(self) -> None:
        self._register, self._unregister = atexit.register, atexit.unregister
        vars(atexit).update(register=self.register, unregister=self.unregister)
        # A hook that a library registers on import cleans up that import, so it runs only when the process ends.
        self._at_process_exit: list[Hook] = []
        self._at_instance_end: list[Hook] = []
        # The script's working folder and the folder that holds its file. Empty until the script runs.
        self.own_folders: tuple[str, ...] = ()
        # False once a user's own module has registered a hook. That module would not register the hook again for the
        # next instance, so the process cannot be reused.
        self.can_run_early = True

    def stop(self) -> None:
        vars(atexit).update(register=self._register, unregister=self._unregister)

    def register(self, function: "Callable[..., Any]", /, *arguments: object, **named: object) -> object:
        self._register(function, *arguments, **named)
        frame, is_import = sys._getframe().f_back, not self.own_folders
        while frame and not is_import and frame.f_globals.get("__name__") != "__main__":
            is_import = frame.f_code.co_name == "<module>"
            if self._is_own(frame.f_code.co_filename):
                self.can_run_early = False
            frame = frame.f_back
        (self._at_process_exit if is_import else self._at_instance_end).append((function, arguments, named))
        return function

    def _is_own(self, file: str) -> bool:
        return not file.startswith("<") and os.path.abspath(file).startswith(self.own_folders)

    def unregister(self, function: "Callable[..., Any]", /) -> None:
        self._unregister(function)
        for hooks in self._at_process_exit, self._at_instance_end:
            hooks[:] = [hook for hook in hooks if hook[0] != function]

    def begin_instance(self) -> None:
        """Resets weakref.finalize, which registers its hook only once, and stops working after that hook has run."""
        if weakref := sys.modules.get("weakref"):
            weakref.finalize._registered_with_atexit = weakref.finalize._shutdown = False

    def end_instance(self) -> None:
        weakref = sys.modules.get("weakref")
        if weakref and weakref.finalize._registered_with_atexit:
            self._at_instance_end[:0] = [
                hook for hook in self._at_process_exit if hook[0] == weakref.finalize._exitfunc
            ]
        if self._at_instance_end:
            self._replace(self._at_instance_end)
            atexit._run_exitfuncs()
            self._replace(self._at_process_exit)
            self._at_instance_end = []
        # The handlers are only flushed. logging's own hook would also close them.
        if logging := sys.modules.get("logging"):
            for reference in reversed(logging._handlerList):
                flushes(reference())

    def _replace(self, hooks: "list[Hook]") -> None:
        atexit._clear()
        for function, arguments, named in hooks:
            self._register(function, *arguments, **named)


class Reuse:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._pid = os.getpid()
        self._is_first = True
        self._environment, self._folder = dict(os.environ), os.getcwd()
        self._arguments, self._search_path = list(sys.argv), list(sys.path)
        hooks.own_folders = (self._folder + os.sep, sys.path[0] + os.sep)
        self._stdout: Any = sys.stdout
        self._stderr = sys.stderr
        self._stdin_settings, self._stdout_settings = _settings(sys.stdin), _settings(sys.stdout)

    def begin_instance(self) -> None:
        os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment)
        sys.argv[:], sys.path[:] = self._arguments, self._search_path
        self._hooks.begin_instance()
        # The same stdout is kept if possible, because log handlers and the user's modules hold references to it.
        if not flushes(self._stdout) or _settings(self._stdout) != self._stdout_settings:
            self._stdout = _opened(1, "wb", self._stdout_settings)
        _set_streams(_opened(0, "rb", self._stdin_settings), self._stdout)

    def end_instance(self) -> bool:
        """Cleans up after the script as Python's exit would. Gives False if the process must really exit instead."""
        if not (self._hooks.can_run_early and self._is_alone()):
            return False
        self._hooks.end_instance()
        if not (self._is_alone() and flushes(sys.stdout)):
            return False
        # This closes the files that the script left open.
        release(vars(sys.modules["__main__"]))
        gc.collect()
        if self._is_first:
            # Otherwise each later collection would scan all that the script has imported.
            gc.freeze()
            self._is_first = False
        for stream in sys.stdout, self._stdout, sys.stderr:
            flushes(stream)
        if not self._is_alone() or any(map(_is_output, set(os.listdir("/proc/self/fd")) - {"1", "2"})):
            return False
        flush_c_streams()
        _set_streams(None, None)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nowhere, standard)
        # The descriptor is 0, 1 or 2 if the script closed one of those, as open(0) does, and then must stay open.
        if nowhere > 2:
            os.close(nowhere)
        return True

    def _is_alone(self) -> bool:
        """Whether the process has no other thread, no child and its original stderr, and was not forked by the script."""
        if os.getpid() != self._pid or _thread._count() or sys.stderr is not self._stderr:
            return False
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return flushes(sys.stderr)
        return False


def _is_output(descriptor: str) -> bool:
    """Whether the descriptor is a file or a pipe that is open for writing, and so may have text in a buffer."""
    try:
        mode, flags = os.fstat(int(descriptor)).st_mode, fcntl.fcntl(int(descriptor), fcntl.F_GETFL)
    except OSError:
        return False
    return flags & os.O_ACCMODE == os.O_WRONLY and (stat.S_ISREG(mode) or stat.S_ISFIFO(mode))


def _set_streams(stdin: object, stdout: object) -> None:
    vars(sys).update(stdin=stdin, __stdin__=stdin, stdout=stdout, __stdout__=stdout)


def _settings(stream: "Any") -> "dict[str, Any]":
    return {name: getattr(stream, name) for name in ("encoding", "errors", "line_buffering", "write_through")}


def _opened(descriptor: int, mode: str, settings: "dict[str, Any]") -> "Any":
    is_unbuffered = mode == "wb" and settings["write_through"]
    stream: Any = open(descriptor, mode, 0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(stream, newline="\n", **settings)
