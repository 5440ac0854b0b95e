"""One warm interpreter, in a confinement of its own. guest/forking/server.py is the other end."""

from __future__ import annotations

import copy
import os
import select
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from stoperator.engine.files import link
from stoperator.engine.launch.bubblewrap import BubblewrapLauncher
from stoperator.engine.launch.launcher import Usage
from stoperator.engine.launch.local import LocalProcess, descendants
from stoperator.engine.launch.plain import PlainLauncher
from stoperator.engine.launch.shell import INPUTS
from stoperator.engine.plan import Plan
from stoperator.resources import PACKAGE

HostLauncher = BubblewrapLauncher | PlainLauncher

FORK_SERVER = "forkserver.py"

_TICK_SECONDS = 0.05
# An interpreter that takes longer than this to answer is not worth keeping.
_PATIENCE_SECONDS = 2
_IMPORT_SECONDS = 60


class WarmInterpreter:
    def __init__(self, folder: Path) -> None:
        """Owns `folder`, since it outlives the run that starts it."""
        self._folder = folder
        # It has links to the named inputs of the instance that is running.
        self._inputs = folder / INPUTS
        self._resources = ExitStack()
        self._resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self._is_reusing = False
        # Whether it may import what its instances have imported, and whether it is doing so now.
        self.learns = True
        self._is_importing = True
        self._memory = 0

    def start(
        self,
        plan: Plan,
        launcher: HostLauncher,
        files: Path,
        variables: Mapping[str, str],
        stopping: threading.Event,
    ) -> bool:
        """`plan` has the server's command. Gives whether a fork will do what a cold start does."""
        _mirror(files, self._folder / "files", link)
        launcher = copy.copy(launcher)
        launcher.prepare(plan, self._folder)
        shutil.copy(PACKAGE / "guest" / FORK_SERVER, self._folder / "bin")
        _mirror(PACKAGE / "guest" / "forking", self._folder / "bin" / "forking", shutil.copy2)
        with _listener(self._folder / "bin") as listener:
            self.host = self._resources.enter_context(
                closing(self._launch(launcher, variables, self._inputs if plan.inputs else None))
            )
            if not self._await(listener, stopping):
                return False
            self._control = self._resources.enter_context(listener.accept()[0])
        self._control.settimeout(_PATIENCE_SECONDS)
        self._send(["/dev/shm"] if launcher.unconfined_reason is None else [])
        return self.await_imports(stopping)

    def await_imports(self, stopping: threading.Event) -> bool:
        """Gives whether a fork will still do what a cold start does."""
        if self._is_importing:
            if not self._await(self._control, stopping) or self._receive() != ["ready"]:
                return False
            self.own_pids = set(descendants(self.host.pid))
            self._memory, self._is_importing = self.memory, False
        return True

    @property
    def memory(self) -> int:
        return self.host.usage().memory if self._is_importing else self._memory

    def replace_file(self, file: Path) -> None:
        """In each folder that has one of its name. Its forks reach them through symbolic links."""
        for own in list((self._folder / "files").rglob(file.name)):
            own.unlink()
            link(file, own)

    def _launch(
        self, launcher: HostLauncher, variables: Mapping[str, str], inputs: Path | None
    ) -> LocalProcess:
        """From a thread that lasts as long as we do: the confinement dies with the thread that started it."""
        started: Future[LocalProcess] = Future()
        is_closed = threading.Event()
        self._resources.callback(is_closed.set)

        def keep() -> None:
            try:
                started.set_result(launcher.start(variables, inputs))
            except Exception as error:
                started.set_exception(error)
            is_closed.wait()

        threading.Thread(target=keep, name="warm interpreter", daemon=True).start()
        return started.result()

    def _await(self, endpoint: socket.socket, stopping: threading.Event) -> bool:
        """False too if it prints or ends: a cold start then shows the user what it had to say."""
        poll = select.poll()
        for descriptor in (endpoint.fileno(), self.host.stdout, self.host.stderr):
            poll.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + _IMPORT_SECONDS
        while not stopping.is_set() and time.monotonic() < deadline:
            if ready := poll.poll(_TICK_SECONDS * 1000):
                return [descriptor for descriptor, _ in ready] == [endpoint.fileno()]
        return False

    def fork(self, variables: Mapping[str, str], inputs: Path | None, reuse: bool) -> ForkedProcess:
        if inputs:
            shutil.copytree(inputs, self._inputs, copy_function=os.link)
        self._is_reusing = reuse
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._send({"variables": dict(variables), "reuse": reuse}, [stdin, stdout, stderr])
        for pipe in (stdin, stdout, stderr):
            os.close(pipe)
        return ForkedProcess(self, to_stdin, from_stdout, from_stderr)

    def ending(self) -> tuple[int, int] | None:
        """The instance's exit status and peak memory, once it has ended."""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        if not poll.poll(0):
            return None
        match self._receive():
            case ["returned" | "exited" as how, status, peak] if status.isdigit() and peak.isdigit():
                self._is_reusing = how == "returned"
                return int(status), int(peak)
        return 128 + signal.SIGKILL, 0

    def end_instance(self) -> bool:
        """Kills what the instance has left running. Gives whether its files had room."""
        pids = descendants(self.host.pid)
        # A reused process stays only if there is nothing else.
        if len(set(pids) - self.own_pids) > int(self._is_reusing):
            self._leave()
            self._kill_strays()
        return not self.host.scratch_is_full(pids)

    def tidy(self) -> bool:
        """Empties the scratch folders and the inputs. Gives whether the interpreter is fit for another instance."""
        if self._is_importing:
            return True
        shutil.rmtree(self._inputs, ignore_errors=True)
        self._send("empty")
        answer = self._receive()
        if self.learns and answer == ["clean", "news"]:
            # Nobody waits for this until the next instance, which may be in another call.
            self._is_importing = True
            self._send("learn")
        return answer[:1] == ["clean"]

    def end_reuse(self) -> bool:
        """Gives whether the interpreter is fit for another run."""
        self._leave()
        return self._is_importing or (self._kill_strays() and self.tidy())

    def _leave(self) -> None:
        if self._is_reusing:
            self._is_reusing = False
            self._send("leave")
            self._receive()

    def _kill_strays(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (strays := set(descendants(self.host.pid)) - self.own_pids) and time.monotonic() < deadline:
            for pid in strays:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.001)
        if strays:
            self._control.shutdown(socket.SHUT_RDWR)
        return not strays

    def _send(self, request: object, pipes: list[int] | None = None) -> None:
        # A dead interpreter shows in the answer.
        with suppress(OSError):
            socket.send_fds(self._control, [repr(request).encode()], pipes or [], socket.MSG_NOSIGNAL)

    def _receive(self) -> list[str]:
        try:
            return self._control.recv(256).decode("ascii", "replace").split()
        except OSError:
            return []

    def close(self) -> None:
        self._resources.close()


class ForkedProcess:
    """One instance in a warm interpreter, as a launcher's Process."""

    def __init__(self, interpreter: WarmInterpreter, stdin: int, stdout: int, stderr: int) -> None:
        self._interpreter = interpreter
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self._open = {stdin, stdout, stderr}
        self._ending: tuple[int, int] | None = None
        self._awaits_output = True
        self._is_over = False
        self.left_it_fit = False

    def close_stdin(self) -> None:
        self._open.remove(self.stdin)
        os.close(self.stdin)

    def output_has_ended(self) -> None:
        self._awaits_output = False

    def exit_status(self) -> int | None:
        self._ending = self._ending or self._interpreter.ending()
        if self._ending is None or (self._ending[0] == 0 and self._awaits_output):
            return None
        self._is_over = True
        # With its scratch full, it counts as running, so that the next measurement names the limit.
        return self._ending[0] if self._interpreter.end_instance() else None

    def usage(self) -> Usage:
        usage = self._interpreter.host.usage(self._interpreter.own_pids, has_exited=self._ending is not None)
        return usage._replace(other_memory=usage.other_memory + self._interpreter.memory)

    def exact_memory(self) -> int:
        return self._interpreter.host.exact_memory()

    def final_memory(self) -> int:
        return self._ending[1] if self._ending else 0

    def close(self) -> None:
        self.left_it_fit = self._is_over and self._interpreter.tidy()
        if not self.left_it_fit:
            self._interpreter.close()
        while self._open:
            os.close(self._open.pop())


def _mirror(source: Path, target: Path, place: Callable[[Path, Path], object]) -> None:
    """Not shutil.copytree, which turns an error such as a full disk into text."""
    target.mkdir()
    for path in source.iterdir():
        if path.is_dir():
            _mirror(path, target / path.name, place)
        else:
            place(path, target / path.name)


def _listener(folder: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    # Through a descriptor, because a socket's path may have only 108 bytes.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        listener.bind(f"/proc/self/fd/{descriptor}/control")
    finally:
        os.close(descriptor)
    listener.listen()
    return listener
