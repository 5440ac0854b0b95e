"""Forks a child for each instance, at the request of engine/warm/interpreter.py."""

import _socket
import ast
import fcntl
import gc
import os
import stat
import sys
import warnings

from . import entry_points, huge_pages
from .imports import preload
from .learning import Learner
from .reuse import Hooks, Reuse
from .shutdown import Exit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_SIGKILL = 9


class ForkServer:
    def __init__(self, at_start: set[str]) -> None:
        """`at_start` names the modules that a cold start would also have loaded."""
        self._own_module = sys.modules["__main__"]
        self._control = _connect(os.path.dirname(sys.argv.pop(0)))
        self._path = os.path.join(os.getcwd(), sys.argv[0])
        self._loader = type(self._own_module.__loader__)("__main__", self._path)  # type: ignore[call-arg]
        self._hooks = Hooks()
        self._exit = Exit(at_start, self._loader)
        self._reuse: Reuse | None = None
        self._child = 0

    def prepare(self) -> None:
        """Compiles the script and loads its libraries. Raises or exits if a fork would differ from a cold start."""
        with open(self._path, "rb") as source, warnings.catch_warnings(record=True) as raised:
            script = ast.parse(source.read(), self._path)
            self.code: CodeType = compile(script, self._path, "exec", dont_inherit=True)
        # The script must not find this package, or the module that only it needs.
        del sys.path[0]
        for name in [name for name in sys.modules if name.partition(".")[0] in (__package__, "mmap")]:
            del sys.modules[name]
        # Imports make many objects and little garbage, so collecting during them is wasted time.
        gc.disable()
        preload(script)
        entry_points.remember()
        self._learner = Learner()
        self._exit.note_libraries(self._learner)
        folder = os.path.dirname(os.path.realpath(self._path))
        if raised or any(name.removesuffix(".py") in self._exit.libraries for name in os.listdir(folder)):
            sys.exit()
        self._folder = folder
        self._scratch = _Scratch([os.environ["TMPDIR"], *self._receive()[0]])
        self._become_ready()

    def _learn(self) -> None:
        gc.disable()
        self._learner.learn()
        if not self._scratch.empty():
            sys.exit()
        self._become_ready()

    def _become_ready(self) -> None:
        # The engine takes anything printed as a reason not to use us.
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()
        # This empties Python's lists of free objects, which would lead each child to write all over our memory.
        gc.collect()
        gc.enable()
        # Without ctypes there is no large library either.
        if ctypes := self._learner.loaded("ctypes"):
            huge_pages.collapse(ctypes)
        self._control.send(b"ready")

    def _receive(self) -> "tuple[Any, list[int]]":
        message, attached, _, _ = self._control.recvmsg(65536, _socket.CMSG_LEN(12))
        if not message:
            os._exit(0)
        return ast.literal_eval(message.decode()), [
            pipe for _, _, pipes in attached for pipe in memoryview(pipes).cast("i")
        ]

    def next_instance(self) -> None:
        """Serves requests until an instance is to start. Returns only in the process that must run it."""
        while True:
            request, pipes = self._receive()
            if request == "empty":
                self._kill_orphans()
                has_news = not self._reuse and self._learner.read_notes()
                self._control.send(b"clean" + b" news" * has_news if self._scratch.empty() else b"dirty")
            elif request == "learn":
                self._learn()
            elif request == "leave":
                os._exit(0)
            elif self._reuse or self._fork(request["reuse"]):
                self._take_over(pipes, request["variables"])
                return
            else:
                for pipe in pipes:
                    os.close(pipe)
                _, status, used = os.wait4(self._child, 0)
                code = os.waitstatus_to_exitcode(status)
                self._control.send(
                    b"exited %d %d" % (code if code >= 0 else 128 - code, used.ru_maxrss * 1024)
                )

    def _kill_orphans(self) -> None:
        """Kills the processes that the last child left behind, which the engine cannot find without confinement."""
        if self._child:
            try:  # noqa: SIM105
                os.killpg(self._child, _SIGKILL)
            except OSError:
                pass
            self._child = 0

    def _fork(self, reuse: bool) -> bool:
        with warnings.catch_warnings():
            # Python warns about pyarrow's and OpenBLAS's idle threads, but both libraries prepare for a fork.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._child = os.fork()
        if self._child:
            return False
        os.setpgid(0, 0)
        sys.path.insert(0, self._folder)
        # Otherwise every instance would draw the same random numbers.
        if random := self._learner.loaded("numpy.random"):
            random.seed()
        self._learner.begin_notes()
        if reuse:
            self._reuse = Reuse(self._hooks)
        else:
            self._hooks.stop()
            self._control.close()
        return True

    def _take_over(self, pipes: list[int], variables: dict[str, str]) -> None:
        for standard, pipe in enumerate(pipes):
            os.dup2(pipe, standard)
            os.close(pipe)
        if self._reuse:
            self._reuse.begin_instance()
        os.environ.update(variables)

    def fresh_main(self) -> "dict[str, Any]":
        main = type(sys)("__main__")
        vars(main).update(__file__=self._path, __loader__=self._loader, __builtins__=sys.modules["builtins"])
        # Older versions of Python also give __main__ these attributes.
        older: dict[str, Any] = {"__cached__": None, "__annotations__": {}}
        vars(main).update({name: older[name] for name in older if name in vars(self._own_module)})
        # A walk over sys.modules would write to a page for each module, and so copy it.
        sys.modules.update({alias: main for alias in ("__main__", "__mp_main__") if alias in sys.modules})
        return vars(main)

    def finish(self, code: "Any") -> None:
        """Exits with the script's exit code, unless the process can be reused."""
        self._exit.has_succeeded = code is None or (isinstance(code, int) and code == 0)
        if not (self._exit.has_succeeded and self._reuse and self._reuse.end_instance()):
            raise SystemExit(code)
        self._control.send(b"returned 0 0")


class _Scratch:
    """Remembers what the script's writable folders held before any script ran."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._original = dict(self._entries())

    def _entries(self) -> list[tuple[str, tuple[int, int, int]]]:
        entries = [(folder, os.lstat(folder)) for folder in self._folders]
        for folder, status in entries:
            if stat.S_ISDIR(status.st_mode):
                inside = [(entry.path, entry.stat(follow_symlinks=False)) for entry in os.scandir(folder)]
                # An entry on another device is a mounted folder with users' data, which must not be emptied.
                entries += [entry for entry in inside if entry[1].st_dev == status.st_dev]
        return [
            (path, (s.st_ino, s.st_mode, 0 if stat.S_ISDIR(s.st_mode) else s.st_ctime_ns))
            for path, s in entries
        ]

    def empty(self) -> bool:
        """Removes what the last instance left. Gives whether the folders are now as they first were."""
        try:
            kept = {}
            for path, identity in reversed(self._entries()):
                if path in self._original:
                    kept[path] = identity
                else:
                    (os.rmdir if stat.S_ISDIR(identity[1]) else os.unlink)(path)
        except OSError:
            return False
        return kept == self._original


def _connect(folder: str) -> _socket.socket:
    # The path goes through a descriptor, because a socket's path may have only 108 bytes.
    descriptor = os.open(folder, os.O_RDONLY)
    low = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    low.connect(f"/proc/self/fd/{descriptor}/control")
    os.close(descriptor)
    # The socket moves to a high descriptor, so that the script's files get the numbers that a cold start gives them.
    control = _socket.socket(fileno=fcntl.fcntl(low.fileno(), fcntl.F_DUPFD_CLOEXEC, 200))
    low.close()
    return control
