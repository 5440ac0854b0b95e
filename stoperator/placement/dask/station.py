"""What stoperator keeps on a Dask worker between runs: a door for callers, their files, and warm interpreters."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distributed import Worker

from stoperator.engine import files
from stoperator.engine.warm.pool import POOL
from stoperator.placement.dask.link import Link
from stoperator.placement.dask.messages import NAME

_opening = threading.Lock()


class Station:
    @staticmethod
    def of(worker: Worker) -> Station:
        with _opening:
            if NAME not in worker.extensions:
                # Dask may be going through the old dict.
                worker.extensions = worker.extensions | {NAME: Station(worker)}
        station: Station = worker.extensions[NAME]
        return station

    def __init__(self, worker: Worker) -> None:
        # Dask removes it with the worker, or after one that was killed.
        self.folder = Path(worker.local_directory, NAME).absolute()
        self.cache = self.folder / "files"
        self.cache.mkdir(parents=True)
        self.folder.chmod(0o700)
        POOL.folder = self.folder / "warm"
        self._loop = worker.loop.asyncio_loop
        self._lock = threading.Lock()
        self._expected: dict[str, Link] = {}
        self._links: set[Link] = set()
        # The checksums that some task has claimed.
        self._claimed: set[str] = set()
        worker.handlers[NAME] = self._answer

    @contextmanager
    def expecting(self, key: str, wake: Callable[[], None]) -> Iterator[Link]:
        """A link that opens when the caller asks for this task."""
        link = self._expected[key] = Link(self._loop, wake)
        self._links.add(link)
        try:
            yield link
        finally:
            self._expected.pop(key, None)
            self._links.remove(link)
            link.close()

    async def _answer(self, comm: Any, key: str) -> None:
        if link := self._expected.pop(key, None):
            await link.run(asyncio.sleep(0, comm))
        comm.abort()

    @contextmanager
    def claiming(self, checksums: set[str], pause: Callable[[], None]) -> Iterator[set[str]]:
        """Gives those that the cache lacks. A task that needs any of them meanwhile waits, and so each comes once."""
        while (missing := self._claim(checksums)) is None:
            pause()
        try:
            yield missing
        finally:
            with self._lock:
                self._claimed -= missing
            for link in list(self._links):
                link.wake()

    def _claim(self, checksums: set[str]) -> set[str] | None:
        with self._lock:
            if checksums & self._claimed:
                return None
            missing = {checksum for checksum in checksums if not files.is_fit(self.cache / checksum)}
            for checksum in checksums - missing:
                files.seal(self.cache / checksum)
            if not self._claimed:
                files.expire(self.cache)
            self._claimed |= missing
            return missing

    def close(self) -> None:
        """Dask calls this as the worker closes, and then waits for its tasks."""
        for link in list(self._links):
            link.close()
        POOL.empty()
        POOL.folder = None
