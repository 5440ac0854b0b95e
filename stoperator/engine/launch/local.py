"""A process tree on the engine's own host."""

import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from stoperator.engine.launch.launcher import Usage
from stoperator.engine.launch.shell import Waiting

_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024
# What a file costs the scratch limit besides its content, so that empty ones cannot fill the machine.
BYTES_A_FILE = 1024
_NICENESS = 5
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")

# Bubblewrap keeps its stdout open to the end, so the command's stdout is passed apart, as descriptor $1. Bubblewrap's own
# is a socket, on which the shell tells us that the command has exited. The shell then stays until we close the socket.
WAITING = Waiting("exec 4>&1 >&$1-;", "echo >&4; read -u 4;")


class LocalProcess:
    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        memory_limit: int,
        scratch_is_full: Callable[[list[int]], bool],
        cwd: Path | str = "/",
        pass_fds: Sequence[int] = (),
        clean_up: Callable[[], None] = lambda: None,
        scratch_memory: Callable[[list[int]], int] = lambda pids: 0,
    ) -> None:
        """`arguments` end with a command line that has WAITING."""
        pipe = subprocess.PIPE
        self._shell, shells_end = socket.socketpair()
        read_end, write_end = os.pipe()
        stdout = open(read_end, "rb", buffering=0)  # noqa: SIM115
        with shells_end, open(high_descriptor(write_end), "wb") as output:
            # Killing bubblewrap by its pid in its first milliseconds leaves an orphan; killing its group does not.
            self._popen = subprocess.Popen(
                [*arguments, str(output.fileno())], stdin=pipe, stdout=shells_end.fileno(), stderr=pipe, bufsize=0,
                env=environment, cwd=cwd, pass_fds=[*pass_fds, output.fileno()], start_new_session=True,
            )  # fmt: skip
        assert self._popen.stdin and self._popen.stderr
        self._shell.setblocking(False)
        self._pipes = (self._popen.stdin, stdout, self._popen.stderr)
        self.stdin, self.stdout, self.stderr = (pipe.fileno() for pipe in self._pipes)
        self.pid = self._popen.pid
        _lower_priority(self.pid)
        self._memory_limit = memory_limit
        self.scratch_is_full = scratch_is_full
        self._scratch_memory = scratch_memory
        self._clean_up = clean_up
        self._largest_child = 0

    def close_stdin(self) -> None:
        self._pipes[0].close()

    def output_has_ended(self) -> None:
        with suppress(OSError):
            self._shell.shutdown(socket.SHUT_WR)

    def _command_has_exited(self) -> bool:
        try:
            return bool(self._shell.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def exit_status(self) -> int | None:
        if self._popen.returncode is None:
            self._reap(os.WNOHANG)
        return self._popen.returncode

    def _reap(self, options: int) -> None:
        pid, status, used = os.wait4(self.pid, options)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            self._popen.returncode = code if code >= 0 else 128 - code
            self._largest_child = used.ru_maxrss
            self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _with_orphans(self) -> list[int]:
        """Without confinement an orphan is nobody's descendant, and it takes a look at every process to find."""
        found = descendants(self.pid)
        for pid in set(psutil.pids()).difference(found, [self.pid]):
            with suppress(OSError):
                if os.getsid(pid) == self.pid:
                    found.append(pid)
        return found

    def usage(self, ignored: Collection[int] = (), has_exited: bool = False) -> Usage:
        """`has_exited` is for a command that the shell did not start."""
        has_exited = has_exited or self._command_has_exited()
        pids = self._with_orphans() if has_exited else descendants(self.pid)
        tasks, seconds = 0, 0.0
        resident = {}
        for pid in set(pids).difference(ignored):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                tasks += process.num_threads()
                resident[process] = process.memory_info().rss
                if has_exited:
                    # The process's own time, and that of its children that have ended.
                    seconds += sum(process.cpu_times()[:4])
        memory = sum(resident.values())
        if memory > self._memory_limit and sys.platform == "linux":
            # Forked workers share pages. Counting those once is slow, so it is done only when it matters.
            memory = _proportional_memory(resident)
            # The processes are read one after another while they change, so a second look must agree.
            if memory > self._memory_limit:
                memory = _proportional_memory(resident)
        # Our own shell does not count. If any processes are ignored, it is one of those.
        tasks = max(tasks - (not ignored), 0)
        leftover_seconds = seconds if has_exited else None
        return Usage(memory, tasks, self.scratch_is_full(pids), leftover_seconds, self._scratch_memory(pids))

    def exact_memory(self) -> int:
        resident, pids = {}, descendants(self.pid)
        for pid in pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                resident[process] = process.memory_info().rss
        memory = _proportional_memory(resident) if sys.platform == "linux" else sum(resident.values())
        return memory + self._scratch_memory(pids)

    def final_memory(self) -> int:
        # A child starts out with the peak of the process that spawned it, so a lower figure says nothing.
        ours = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return self._largest_child * _RUSAGE_UNIT if self._largest_child > ours else 0

    def close(self) -> None:
        if self._popen.returncode is None:
            # Without confinement, a child in a session of its own would outlive the group.
            strays = self._with_orphans()
            self._kill_group()
            for pid in strays:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            self._reap(0)
        for pipe in self._pipes:
            pipe.close()
        self._shell.close()
        self._clean_up()


def high_descriptor(descriptor: int) -> int:
    """Moves the descriptor above those that a shell's commands use."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 10)
    os.close(descriptor)
    return moved


def _lower_priority(group: int) -> None:
    """Scripts yield to PostgreSQL, which cannot spread its part of a run over cores, and other sessions wait on it."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, group, _NICENESS)
    # Where Linux shares the processor out by session, only this counts.
    with suppress(OSError):
        Path(f"/proc/{group}/autogroup").write_text(str(_NICENESS))


def _proportional_memory(resident: Mapping[psutil.Process, int]) -> int:
    """The processes' memory, with each shared page counted once."""
    total = 0
    for process, size in resident.items():
        try:
            if not _is_being_spawned(process):
                total += process.memory_full_info().pss
        except psutil.AccessDenied:
            total += size
        except psutil.Error:
            pass
    return total


def _is_being_spawned(process: psutil.Process) -> bool:
    """Between vfork and exec a child has its parent's very memory, and the kernel credits each with all of it."""
    parent = psutil.Process(process.ppid())
    return bool(parent.memory_info() == process.memory_info())


def descendants(pid: int) -> list[int]:
    """Parents come before their children. psutil reads every process on the host, so Linux is asked directly."""
    if not _KERNEL_LISTS_CHILDREN:
        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        return []
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with suppress(OSError), open(f"/proc/{parent}/task/{thread}/children", "rb", 0) as children:
                    found.extend(map(int, children.read().split()))
    return found[1:]
