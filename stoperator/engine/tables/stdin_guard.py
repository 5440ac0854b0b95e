"""The stdin of a script that must ask for its inputs. Until it has, an end of file would pass for no rows."""

import os
import select
import threading
from contextlib import suppress
from pathlib import Path

from stoperator.errors import InvalidSource

NAME = "stdin"


class StdinGuard:
    """A named pipe with one byte in it. A reader takes that, and then waits until it is stopped."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        os.mkfifo(self._path, 0o600)
        self._pipe: int | None = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        os.write(self._pipe, b" ")
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raises if the script has read it."""
        with self._lock:
            if self._pipe is None:
                # Whoever opens /dev/stdin waits for a writer.
                with suppress(OSError):
                    os.close(os.open(self._path, os.O_WRONLY | os.O_NONBLOCK))
                return
            poll = select.poll()
            poll.register(self._pipe, select.POLLIN)
            if not poll.poll(0):
                raise InvalidSource(
                    "the script read its stdin, but has its inputs through domomagic, datastar or INPUT_DATA",
                    hint='For rows on stdin, start it with a command and give delimiter = "\\t". '
                    "If the reader is a program that needs no input, add </dev/null to it.",
                )

    def lift(self) -> None:
        """From now on it is empty, unless it has been read already."""
        with self._lock, suppress(BlockingIOError):
            if self._pipe is not None:
                os.read(self._pipe, 1)
                self.close()

    def close(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None
