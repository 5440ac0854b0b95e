"""Relays that are only the shell which COPY starts anyway. They spare a small call the start of several Pythons.

sto._relay writes their side. The shell puts its pipe on descriptor 5, writes "PID ACTION RUN_FOLDER" to one named pipe,
and reads another, to which nothing is ever written. A signal tells it the answer. If the engine is missing or dies,
that read ends, and the shell becomes relay.py. Only Linux lets us open another process's pipe.
"""

import ctypes
import hashlib
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from stoperator import resources
from stoperator.placement.server.relay import STATE, WRITING_ACTIONS, engine_name
from stoperator.placement.server.run import has_left

# A shell cannot trap a signal that PostgreSQL ignores. The last one does no harm to the Python that the shell becomes.
_SUCCEED, _FAIL, _START_PYTHON = signal.SIGUSR1, signal.SIGALRM, signal.SIGWINCH
_REPEAT_SECONDS = 0.02
_PIDFD_OPEN = 434

# Gets the action, the run's folder, the pipe and the relay, and gives whether that is to succeed.
Serve = Callable[[str, str, int, FileIO], bool]


class ShellRelays:
    def __init__(self) -> None:
        """Raises OSError where they cannot work."""
        _watched(os.getpid()).close()
        self._engine = engine_name(sys.executable)
        name = hashlib.sha256(os.fsencode(f"{sys.executable} {resources.RELAY}")).hexdigest()[:16]
        # In this order, so that a shell whose request we can read is sure to wait. Both stay open until we exit.
        _open_fifo(f"{STATE}/{name}.life")
        self._requests = _open_fifo(f"{STATE}/{name}.requests")
        self._unread = b""

    def fileno(self) -> int:
        return self._requests

    @property
    def is_outdated(self) -> bool:
        """After an upgrade the shells use the same named pipes, but are for another engine."""
        with suppress(OSError):
            return engine_name(sys.executable) != self._engine
        return True

    def take_requests(self) -> list[str]:
        with suppress(BlockingIOError):
            self._unread += os.read(self._requests, 1 << 16)
        *requests, self._unread = self._unread.split(b"\n")
        return [request.decode() for request in requests]

    def answer(self, request: str, serve: Serve) -> None:
        pid, action, folder = request.split(" ")
        with suppress(ProcessLookupError, FileNotFoundError), _watched(int(pid)) as shell:
            # It may have been cancelled, and its id have gone to another process.
            if f"{action} {folder}".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                answer = _START_PYTHON
                try:
                    if not self.is_outdated and (pipe := _pipe_of(pid, action)):
                        answer = _FAIL
                        with pipe:
                            answer = _SUCCEED if serve(action, folder, pipe.fileno(), shell) else _FAIL
                finally:
                    _tell(int(pid), shell, answer)


def _open_fifo(path: str) -> int:
    with suppress(FileExistsError):
        os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _pipe_of(pid: str, action: str) -> FileIO | None:
    with suppress(OSError):
        return FileIO(f"/proc/{pid}/fd/5", "w" if action in WRITING_ACTIONS else "r")
    return None


def _watched(pid: int) -> FileIO:
    """It becomes readable when the process ends. conda's Pythons are built without os.pidfd_open."""
    if sys.platform != "linux":
        raise OSError("only Linux has this system call")
    if (descriptor := ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_OPEN, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open")
    return FileIO(descriptor)


def _tell(pid: int, shell: FileIO, answer: signal.Signals) -> None:
    """Again and again, since a shell overlooks a signal that comes just before it reads."""
    seconds = 0.0
    while not has_left(shell, seconds):
        os.kill(pid, answer)
        seconds = _REPEAT_SECONDS
