"""The resident engine: serves relays, each in a thread, and leaves when idle or when PostgreSQL stops."""

import logging
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from stoperator.engine.warm.pool import POOL
from stoperator.placement.server import state
from stoperator.placement.server.backend import is_alive
from stoperator.placement.server.relay import SUCCESS
from stoperator.placement.server.run import Relay, ServerRun
from stoperator.placement.server.shell_relays import ShellRelays

_IDLE_SECONDS = 300
_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 1
_EXPIRY_SECONDS = 60


class Engine:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._postmaster = psutil.Process(int(Path("postmaster.pid").read_text().split()[0]))
        self._keeper = os.getppid()
        self._runs: dict[str, ServerRun] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._stopping = threading.Event()
        self._cache_is_due = 0.0
        self._shells: ShellRelays | None = None
        with suppress(OSError):
            self._shells = ShellRelays()

    def serve(self) -> None:
        POOL.folder = state.WARM
        signal.signal(signal.SIGTERM, lambda *_: self._stopping.set())
        sources: list[socket.socket | ShellRelays] = [self._listener, *filter(None, [self._shells])]
        last_busy, last_sweep = time.monotonic(), 0.0
        while True:
            ready = select.select(sources, [], [], _TICK_SECONDS)[0]
            now = time.monotonic()
            if ready or self._runs:
                last_busy = now
            # This comes before a relay is taken, so that the first call after a restart goes to a new engine.
            if self._should_leave(idle_seconds=now - last_busy):
                break
            if self._listener in ready:
                _in_thread(self._answer, self._listener.accept()[0])
            if self._shells and self._shells in ready:
                for request in self._shells.take_requests():
                    _in_thread(self._shells.answer, request, self._serve)
            if now - last_sweep > _SWEEP_SECONDS:
                state.sweep_abandoned_runs()
                last_sweep = now
        self._stopping.set()
        self._listener.close()
        deadline = time.monotonic() + 2
        while self._runs and time.monotonic() < deadline:
            time.sleep(0.01)
        POOL.empty()

    def _should_leave(self, idle_seconds: float) -> bool:
        is_orphaned = os.getppid() != self._keeper or not is_alive(self._postmaster)
        is_replaced = bool(self._shells and not self._runs and self._shells.is_outdated)
        return self._stopping.is_set() or is_orphaned or is_replaced or idle_seconds > _IDLE_SECONDS

    def _answer(self, relay: socket.socket) -> None:
        # The relay may have been cancelled.
        with relay, suppress(ConnectionError):
            relay.sendall(SUCCESS)
            request, pipes, _, _ = socket.recv_fds(relay, 1024, 1)
            if pipes:
                with open(pipes[0], "rb", 0) as pipe:
                    action, folder = request.decode().split(" ")
                    succeeded = self._serve(action, folder, pipe.fileno(), relay)
                if succeeded:
                    relay.sendall(SUCCESS)

    def _serve(self, action: str, folder: str, pipe: int, relay: Relay) -> bool:
        try:
            return self._run_in(folder).serve(action, pipe, relay)
        except FileNotFoundError:
            # The run has been cleared away.
            pass
        except Exception:
            logging.exception("a relay's request failed")
        return False

    def _run_in(self, folder: str) -> ServerRun:
        # After a cancel, the next relay may come while the run is still being opened.
        with self._opening.setdefault(folder, threading.Lock()):
            try:
                if folder not in self._runs:
                    self._runs[folder] = ServerRun(Path(folder), self._stopping)
                    _in_thread(self._watch, folder)
                return self._runs[folder]
            except FileNotFoundError:
                # A run without its plan was a dead engine's. Its caller is about to remove the folder.
                state.sweep_abandoned_runs()
                raise
            finally:
                self._opening.pop(folder, None)

    def _watch(self, folder: str) -> None:
        run, opened_at = self._runs[folder], time.monotonic()
        try:
            run.watch()
        finally:
            del self._runs[folder]
        state.expire_builds(run.builds, run.locks, time.monotonic() - opened_at)
        run.log.expire()
        if time.monotonic() >= self._cache_is_due:
            self._cache_is_due = time.monotonic() + _EXPIRY_SECONDS
            state.expire_cached_files()


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
