"""Rows wait on disk, so memory stays flat and neither PostgreSQL nor a script waits for the other."""

import errno
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from stoperator.engine.host import size
from stoperator.errors import SpoolFull

_DISK_CHECK_BYTES = 32 << 20
# Each system call hands the GIL to another thread, which is too dear for each small partition.
_BUFFER_BYTES = 64 << 10


class Span(NamedTuple):
    start: int
    length: int


@dataclass(frozen=True)
class FileRange:
    file: int
    start: int
    length: int

    def __len__(self) -> int:
        return self.length


Outgoing = bytes | memoryview | FileRange


def write_some(pipe: int, data: Outgoing) -> Outgoing:
    """Gives what the pipe had no room for. Raises BlockingIOError if it is full."""
    if not isinstance(data, FileRange):
        return memoryview(data)[os.write(pipe, data) :]
    if not (count := os.splice(data.file, pipe, data.length, data.start, flags=os.SPLICE_F_NONBLOCK)):
        raise BrokenPipeError("the spool has been discarded")
    return FileRange(data.file, data.start + count, data.length - count)


class DiskBudget:
    """The disk space of one run. With no limit set, it leaves free as much as it has taken."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder = folder
        self._limit = limit
        self._used = 0
        self._lock = threading.Lock()

    def spend(self, count: int) -> None:
        with self._lock:
            before, self._used = self._used, self._used + count
        if self._limit is not None:
            if self._used > self._limit:
                raise _exceeded(size(self._limit))
        elif (
            before // _DISK_CHECK_BYTES != self._used // _DISK_CHECK_BYTES
            and self._used > shutil.disk_usage(self._folder).free
        ):
            raise _exceeded("half of the free disk space")


def _exceeded(limit: str) -> SpoolFull:
    return SpoolFull(
        f"the run's input and output passed the spool limit of {limit}",
        hint="Send fewer rows or columns, free some disk space, or raise it: sto.set_limit('spool', ...).",
    )


def as_full_disk(error: Exception) -> SpoolFull | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SpoolFull(
            "the disk under the spool is full, so the run's files, input and output have no room",
            hint="Free some disk space, or send fewer rows or columns.",
        )
    return None


class Spool:
    """A file that many threads share. Without a name it vanishes with the process."""

    def __init__(self, folder: Path, budget: DiskBudget, name: str | None = None) -> None:
        self._file = (folder / name).open("w+b", 0) if name else TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._budget = budget
        self._lock = threading.Lock()
        self._unwritten = bytearray()
        self._window = (0, b"")
        self.size = 0

    def append(self, data: bytes | bytearray | memoryview) -> Span:
        self._budget.spend(len(data))
        with self._lock:
            span = Span(self.size, len(data))
            if len(self._unwritten) + len(data) >= _BUFFER_BYTES:
                self._write(data)
            else:
                self._unwritten += data
            self.size += len(data)
        return span

    def flush(self) -> None:
        """For a reader in another process."""
        with self._lock:
            self._write(b"")

    def overwrite(self, start: int, data: bytes) -> None:
        """Of bytes that have been flushed."""
        self._write_at(start, data)
        self._window = (0, b"")

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        self._write_at(self.size - len(self._unwritten), bytes(self._unwritten))
        self._write_at(self.size, data)
        self._unwritten.clear()

    def _write_at(self, start: int, data: bytes | bytearray | memoryview) -> None:
        done = 0
        while done < len(data):
            try:
                done += os.pwrite(self._file.fileno(), memoryview(data)[done:], start + done)
            except OSError as error:
                raise as_full_disk(error) or error from None

    def read(self, span: Span) -> bytes:
        with self._lock:
            if (inside := span.start - (self.size - len(self._unwritten))) >= 0:
                return bytes(self._unwritten[inside : inside + span.length])
            if inside + span.length > 0:
                self._write(b"")
        if span.length >= _BUFFER_BYTES // 16:
            return os.pread(self._file.fileno(), span.length, span.start)
        start, window = self._window
        if not start <= span.start <= start + len(window) - span.length:
            start, window = self._window = (
                span.start,
                os.pread(self._file.fileno(), _BUFFER_BYTES, span.start),
            )
        return window[span.start - start : span.start - start + span.length]

    def for_pipe(self, span: Span) -> Outgoing:
        """Like `read`, for `write_some`. Linux moves a long span from the file to a pipe without a copy."""
        if span.length < _BUFFER_BYTES or not hasattr(os, "splice"):
            return self.read(span)
        self.flush()
        return FileRange(self._file.fileno(), *span)

    def discard(self) -> None:
        """Gives the disk space back. What was written is lost."""
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()
