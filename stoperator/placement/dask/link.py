"""One of Dask's own connections, straight from the caller to a worker, for a thread that must never block on it."""

import asyncio
import pickle
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

_TAKEN = "taken"
_CALLED_OFF = "called off"


class Link:
    """Dask buffers whatever is written, without limit. So a sender waits until its last message has been taken."""

    def __init__(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], None]) -> None:
        """`wake` is called after each change."""
        self._loop = loop
        self.wake = wake
        self._inbox: deque[bytes] = deque()
        self._outbox: asyncio.Queue[bytes | str] = asyncio.Queue()
        self._closing = asyncio.Event()
        self.is_clear = True
        self.is_called_off = False
        self.is_closed = False
        # Why it never opened.
        self.refusal: OSError | None = None

    @property
    def has_message(self) -> bool:
        return bool(self._inbox)

    def receive(self) -> Any:
        self._soon(self._outbox.put_nowait, _TAKEN)
        return pickle.loads(self._inbox.popleft())

    def send(self, message: object) -> None:
        self.is_clear = False
        self._soon(self._outbox.put_nowait, pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def call_off(self) -> None:
        self._soon(self._outbox.put_nowait, _CALLED_OFF)

    def close(self) -> None:
        self.is_closed = True
        self._soon(self._closing.set)
        self.wake()

    def _soon(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(action, *arguments)
        except RuntimeError:
            # The loop has ended with its client or worker.
            self.is_closed = True

    async def run(self, opening: Awaitable[Any]) -> None:
        """On the loop, until either end closes. `opening` gives Dask's comm."""
        tasks = [asyncio.create_task(self._read(opening)), asyncio.create_task(self._closing.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self.close()

    async def _read(self, opening: Awaitable[Any]) -> None:
        try:
            comm = await opening
        except OSError as error:
            self.refusal = error
            return
        writer = asyncio.create_task(self._write(comm))
        try:
            with suppress(OSError):
                while True:
                    self._hear(await comm.read())
        finally:
            writer.cancel()
            comm.abort()

    def _hear(self, message: bytes | str) -> None:
        if isinstance(message, bytes):
            self._inbox.append(message)
        elif message == _TAKEN:
            self.is_clear = True
        else:
            self.is_called_off = True
        self.wake()

    async def _write(self, comm: Any) -> None:
        try:
            with suppress(OSError):
                while True:
                    await comm.write(await self._outbox.get())
        finally:
            self._closing.set()
