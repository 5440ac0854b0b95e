"""A warm interpreter: imports a script's libraries once, then forks a child that runs it for each instance.

    python [FLAGS] forkserver.py SCRIPT [ARGUMENTS]

It stands alone and imports little, so that the script finds the interpreter as a cold start leaves it.
engine/warm/interpreter.py is the other end of the conversation.
"""

import sys

_AT_START = set(sys.modules)

import _socket  # noqa: E402
import ast  # noqa: E402
import atexit  # noqa: E402
import fcntl  # noqa: E402
import gc  # noqa: E402
import io  # noqa: E402
import os  # noqa: E402
import stat  # noqa: E402
import warnings  # noqa: E402

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# Importing these starts nothing that a child would miss. Using them may, so the server never does.
_LIBRARIES = {
    "cloudpickle", "dateutil", "joblib", "numpy", "pandas", "pyarrow", "pytz", "scipy", "sklearn", "statsmodels",
}  # fmt: skip
_UNSAFE = (
    "antigravity", "idlelib", "readline", "this", "tkinter", "turtle", "pyarrow.fs", "pyarrow.flight", "pyarrow.dataset",
)  # fmt: skip
# What these packages import when they first meet a DataFrame, which takes longer than a small model's fit.
_FOR_DATAFRAMES = [
    "pyarrow.pandas_compat", "narwhals._interchange.dataframe", "narwhals._namespace", "narwhals._pandas_like.namespace",
    "narwhals.stable.v2._namespace",
]  # fmt: skip


def is_safe(module: str) -> bool:
    package = module.partition(".")[0]
    return (package in _LIBRARIES or package in sys.stdlib_module_names) and not module.startswith(_UNSAFE)


def preload(script: ast.Module) -> None:
    """Only the leading imports, since any other statement may change what an import does."""
    for statement in script.body:
        match statement:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Import(names) if all(is_safe(alias.name) for alias in names):
                for alias in names:
                    __import__(alias.name)
            case ast.ImportFrom(str(module), names, 0) if all(
                is_safe(f"{module}.{alias.name}") for alias in names
            ):
                __import__(module, fromlist=[alias.name for alias in names])
            # A DataFrame function's script lists the modules that the function will need.
            case ast.Assign([ast.Name("__preload__")], listed):
                for module in filter(is_safe, ast.literal_eval(listed)):
                    __import__(module)
            case _:
                break
    for module in _FOR_DATAFRAMES:
        if {"pandas", module.partition(".")[0]} <= sys.modules.keys():
            try:  # noqa: SIM105
                __import__(module)
            except ImportError:
                pass


class WhenCleared:
    """Takes its steps when Python, on its way out, clears the module that holds it."""

    def __init__(self, *steps: "Callable[[], object]") -> None:
        self._steps = steps

    def __del__(self) -> None:
        for step in self._steps:
            step()


class Scratch:
    """The folders that a script may write in, and what they held before any script ran."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._original = dict(self._entries())

    def _entries(self) -> list[tuple[str, tuple[int, int, int]]]:
        entries = [(folder, os.lstat(folder)) for folder in self._folders]
        for folder, status in entries:
            if stat.S_ISDIR(status.st_mode):
                inside = [(entry.path, entry.stat(follow_symlinks=False)) for entry in os.scandir(folder)]
                # Another device is a mounted folder, which is somebody's data.
                entries += [entry for entry in inside if entry[1].st_dev == status.st_dev]
        return [
            (path, (s.st_ino, s.st_mode, 0 if stat.S_ISDIR(s.st_mode) else s.st_ctime_ns))
            for path, s in entries
        ]

    def empty(self) -> bool:
        """Whether they are as they were."""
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


class Server:
    def __init__(self) -> None:
        self._own_module = sys.modules["__main__"]
        self._control = self._connect()
        del sys.argv[0]
        self._arguments = list(sys.argv)
        self._path = os.path.join(os.getcwd(), sys.argv[0])
        self._loader = type(self._own_module.__loader__)("__main__", self._path)  # type: ignore[call-arg]
        self._is_reusing = False
        self._has_succeeded = False
        self._libraries: dict[str, object] = {}

    def _connect(self) -> _socket.socket:
        # Through a descriptor, because a socket's path may have only 108 bytes.
        folder = os.open(os.path.dirname(__file__), os.O_RDONLY)
        low = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        low.connect(f"/proc/self/fd/{folder}/control")
        os.close(folder)
        # Out of the way, so that a script's first file gets the number that it would have had.
        control = _socket.socket(fileno=fcntl.fcntl(low.fileno(), fcntl.F_DUPFD_CLOEXEC, 200))
        low.close()
        return control

    def prepare(self) -> None:
        """Raises or exits if a fork would differ from a cold start."""
        with open(self._path, "rb") as source, warnings.catch_warnings(record=True) as raised:
            script = ast.parse(source.read(), self._path)
            self.code: CodeType = compile(script, self._path, "exec", dont_inherit=True)
        # Registered before any library's hook, so that it runs after them all.
        atexit.register(self._spare_libraries)
        del sys.path[0]
        preload(script)
        self._libraries = {name: module for name, module in sys.modules.items() if name not in _AT_START}
        folder = os.path.dirname(os.path.realpath(self._path))
        if raised or any(name.removesuffix(".py") in self._libraries for name in os.listdir(folder)):
            sys.exit()
        sys.path.insert(0, folder)
        sys.stdout.flush()
        self._scratch = Scratch([os.environ["TMPDIR"], *self._receive()[0]])
        gc.freeze()
        self._control.send(b"ready")

    def _spare_libraries(self) -> None:
        """A child exits as Python always does, but need not take pandas apart, which is most of the cost."""
        # Another library may count on the whole of Python's exit.
        is_known = all(
            map(is_safe, sys.modules.keys() - self._libraries.keys() - _AT_START - {"__mp_main__"})
        )
        if self._has_succeeded and is_known and "ctypes" in self._libraries and _flushes_standard_streams():
            # sys is cleared last. What Python does after that only frees memory, slowly.
            leave = sys.modules["ctypes"].CDLL(None).exit
            vars(sys)["short_exit"] = WhenCleared(
                gc.collect, sys.stdout.flush, sys.stderr.flush, lambda: leave(0)
            )
        for name in self._libraries:
            sys.modules.pop(name, None)
        self._epilogue = sys.modules["epilogue of a fork"] = type(sys)("epilogue")
        vars(self._epilogue)["release"] = WhenCleared(self._release_survivors)

    def _release_survivors(self) -> None:
        """What a spared library still holds of the script's would never be closed."""
        for survivor in gc.get_objects():
            if type(survivor) is dict and survivor.get("__loader__") is self._loader:
                survivor.clear()
        for survivor in gc.get_objects():
            if type(survivor) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                _flushes(survivor)

    def _receive(self) -> "tuple[Any, list[int]]":
        message, attached, _, _ = self._control.recvmsg(65536, _socket.CMSG_LEN(12))
        if not message:
            os._exit(0)
        return ast.literal_eval(message.decode()), [
            pipe for _, _, pipes in attached for pipe in memoryview(pipes).cast("i")
        ]

    def next_instance(self) -> None:
        """Returns in a process whose turn it is to run the script."""
        while True:
            request, pipes = self._receive()
            if request == "empty":
                self._control.send(b"clean" if self._scratch.empty() else b"dirty")
            elif request == "leave":
                os._exit(0)
            elif self._is_reusing or self._fork(request["reuse"]):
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

    def _fork(self, reuse: bool) -> bool:
        with warnings.catch_warnings():
            # About pyarrow's and OpenBLAS's idle threads, which both prepare for a fork.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._child = os.fork()
        if self._child:
            return False
        os.setpgid(0, 0)
        # Otherwise every instance would draw the same random numbers.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        self._is_reusing = reuse
        if reuse:
            atexit._clear()
            self._environment, self._folder, self._search_path = dict(os.environ), os.getcwd(), list(sys.path)
        else:
            self._control.close()
        return True

    def _take_over(self, pipes: list[int], variables: dict[str, str]) -> None:
        for standard, pipe in enumerate(pipes):
            os.dup2(pipe, standard)
            os.close(pipe)
        if self._is_reusing:
            self._reset()
        os.environ.update(variables)

    def _reset(self) -> None:
        os.chdir(self._folder)
        os.environ.clear()
        os.environ.update(self._environment)
        sys.argv[:], sys.path[:] = self._arguments, self._search_path
        # stderr stays, because log handlers hold it.
        sys.stdin, sys.stdout, sys.stderr = _reopened(0, "rb"), _reopened(1, "wb"), sys.__stderr__

    def fresh_main(self) -> "dict[str, Any]":
        main = type(sys)("__main__")
        vars(main).update(__file__=self._path, __loader__=self._loader, __builtins__=sys.modules["builtins"])
        # Older Pythons have these too.
        older: dict[str, Any] = {"__cached__": None, "__annotations__": {}}
        vars(main).update({name: older[name] for name in older if name in vars(self._own_module)})
        for alias in {"__main__", "__mp_main__"} & set(sys.modules):
            sys.modules[alias] = main
        return vars(main)

    def finish(self, code: "Any") -> None:
        """Leaves the interpreter with the script's exit code, unless it is being reused."""
        self._has_succeeded = code is None or (isinstance(code, int) and code == 0)
        if not (self._is_reusing and self._has_succeeded):
            raise SystemExit(code)
        if threading := sys.modules.get("threading"):
            for thread in threading.enumerate():
                if thread is not threading.current_thread() and not thread.daemon and not _is_pooled(thread):
                    thread.join()
        atexit._run_exitfuncs()
        atexit._clear()
        _flush(sys.stdout)
        # Dropping the script's globals closes the files that it left open.
        vars(sys.modules["__main__"]).clear()
        _flush(sys.stdout)
        _flush(sys.stderr)
        sys.stdin = sys.stdout = None
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nowhere, standard)
        os.close(nowhere)
        self._control.send(b"returned 0 0")


def _is_pooled(thread: object) -> bool:
    """An executor's idle worker never ends by itself."""
    pools = ("concurrent.", "joblib.", "ThreadPoolExecutor")
    return type(thread).__module__.startswith(pools) or getattr(thread, "name", "").startswith(pools)


def _flushes(stream: "Any") -> bool:
    try:
        stream.flush()
    except Exception:
        return False
    return True


def _flushes_standard_streams() -> bool:
    """Otherwise Python has something to say, and its own exit status."""
    return (
        (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
        and _flushes(sys.stdout)
        and _flushes(sys.stderr)
    )


def _exit_code(ending: BaseException) -> object:
    if isinstance(ending, SystemExit):
        return ending.code
    frames = ending.__traceback__ and ending.__traceback__.tb_next
    sys.excepthook(type(ending), ending.with_traceback(frames), frames)
    return 130 if isinstance(ending, KeyboardInterrupt) else 1


def _flush(stream: "Any") -> None:
    if stream is not None and not stream.closed:
        stream.flush()


def _reopened(descriptor: int, mode: str) -> "Any":
    model: Any = sys.__stdin__ if descriptor == 0 else sys.__stdout__
    stream: Any = open(descriptor, mode, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(stream, model.encoding, model.errors, "\n")


if __name__ == "__main__":
    server = Server()
    server.prepare()
    while True:
        server.next_instance()
        # Not the exception itself, whose traceback would keep the script's files open.
        code = None
        try:
            exec(server.code, server.fresh_main())
        except BaseException as error:
            code = _exit_code(error)
        server.finish(code)
