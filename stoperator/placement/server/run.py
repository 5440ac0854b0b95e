"""A run as the backend sees it. Each relay brings one action.

feed or chunks      the input, through the relay's pipe or as files
part:N, then end    the input in numbered parts, from other backends; and whether those have succeeded
doubts              brings a verdict on some of a function's values, and waits for more to be tried
columns             waits for the columns that a function's results decide
binary, then text   the output, through the pipe, for COPY
wait                waits for chunks of output, which SQL reads from the file
abort               the call has raised an error
"""

import json
import os
import select
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from stoperator.engine import failures, files
from stoperator.engine.executor import LocalExecutor
from stoperator.engine.launch.choose import host_launcher
from stoperator.engine.plan import Plan
from stoperator.engine.pump import NAP_SECONDS, PIPE_BYTES, widen
from stoperator.engine.run import EngineRun
from stoperator.engine.spool import Outgoing, write_some
from stoperator.errors import Cancelled, with_sqlstate
from stoperator.guest.codec import rows
from stoperator.placement.replies import Replies, Reply, has_answer
from stoperator.placement.server import run_log, state, uploads
from stoperator.placement.server.backend import Backend
from stoperator.placement.server.chunks import BLOCK_BYTES, ChunkReader

# It becomes readable when the relay has left.
Relay = socket.socket | FileIO

_TICK_SECONDS = 0.05
_CHECK_SECONDS = 0.5
# The backend notices a cancel only between relays, and one that comes just as a relay starts does not end that relay.
_LONGEST_WAIT_SECONDS = 2


class ServerRun:
    def __init__(self, folder: Path, stopping: threading.Event) -> None:
        """Takes over the run whose plan SQL has written into `folder`."""
        self._folder = folder
        self._stopping = stopping
        self._lock = state.claim(folder)
        try:
            with (folder / "plan").open("rb") as lines:
                try:
                    header = files.read_header(lines)
                except (StopIteration, ValueError):
                    raise FileNotFoundError("the call was cancelled while it wrote its plan") from None
                self._backend = Backend(header["backend_pid"], header["client_port"])
                self.builds, self.locks = Path(header["builds"]["folder"]), header["builds"]["locks"]
                # It may hold secrets.
                (folder / "plan").unlink()
                plan = uploads.take(Plan.from_json(header), header, folder)
                self.log = run_log.RunLog(header, plan, folder)
                hidden = _hidden_paths(header["hidden"])
                executor = LocalExecutor(
                    lambda plan: host_launcher(plan, header["bubblewrap"], hidden, self.builds)
                )
                self.run = EngineRun(plan, folder.absolute(), self.log, executor)
                self._has_parts = bool(header["request"].get("has_parts"))
                if not header["request"].get("by_copy"):
                    self.run.arrange_by_column()
                self.run.start(lines, state.FILE_CACHE)
        except BaseException:
            os.close(self._lock)
            raise
        self._chunks: ChunkReader | None = None
        # The relay whose pipe is being fed to the run.
        self._feeder: Relay | None = None
        self._replies = Replies(self.run)
        # Held while a relay is served, so that the run is not closed under it.
        self._busy = threading.Lock()
        self._is_aborted = False

    def serve(self, action: str, pipe: int, relay: Relay) -> bool:
        """Gives whether the relay is to succeed."""
        # These come beside the caller's own relays.
        if action == "end":
            return self._end_parts(pipe)
        if action.startswith("part:"):
            self.run.parts.add(int(action.removeprefix("part:")), self._part(pipe, relay))
            return not self.run.failure
        actions: dict[str, Callable[[int, Relay], bool]] = {
            "feed": self._feed,
            "chunks": self._take_chunks,
            "doubts": self._doubts,
            "columns": self._columns,
            "binary": partial(self._stream, is_binary=True),
            "text": self._stream,
            "wait": self._wait,
            "abort": self._abort,
        }
        with self._busy:
            try:
                if actions[action](pipe, relay):
                    return True
            except OSError as error:
                # Such as no room on the disk for the reply.
                self.run.abort(failures.of_engine(error, self.run.plan))
            if self.run.failure and not has_left(relay):
                self._replies.has_told_caller = True
                # The backend may be busy with a slow source or trigger, and not look at its pipe. It is inside
                # this COPY until we answer, so the cancel cannot hit another statement.
                if action in ("feed", "binary", "text"):
                    self._interrupt_caller()
            return False

    def _interrupt_caller(self) -> None:
        """SQL then asks for the run's failure, and raises that instead. A stopping engine could not answer."""
        if not self._stopping.is_set():
            self._replies.has_told_caller = True
            self._backend.cancel()

    def _take_chunks(self, pipe: int, relay: Relay) -> bool:
        """Starts to read the chunks that SQL writes, and waits until there is room for more."""
        if _message(pipe) is None:
            return False
        self._chunks = self._chunks or ChunkReader(self._folder / "chunks", self.run)
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while self._chunks.is_behind() and not self.run.failure and time.monotonic() < deadline:
            if has_left(relay, NAP_SECONDS):
                return False
        return not self.run.failure

    def _end_input(self) -> None:
        if self._chunks:
            self._chunks.end()
        elif not self._has_parts:
            self.run.end_input()

    def _part(self, pipe: int, relay: Relay) -> Iterator[bytes]:
        yield from self._blocks(pipe, relay)
        # Its last row may be cut short.
        if has_left(relay):
            self.run.abort(Cancelled("the export was cancelled"))

    def _end_parts(self, pipe: int) -> bool:
        if (message := _message(pipe)) is None:
            return False
        if message:
            self.run.abort(with_sqlstate(**message))
        else:
            self.run.end_input()
        return True

    def _feed(self, pipe: int, relay: Relay) -> bool:
        self._feeder = relay
        try:
            for block in self._blocks(pipe, relay):
                self.run.feed(block)
            return not (self.run.failure or has_left(relay))
        finally:
            self._feeder = None

    def _blocks(self, pipe: int, relay: Relay) -> Iterator[bytes]:
        """Until the pipe ends, the relay leaves or the run fails."""
        widen(pipe)
        pieces: list[bytes] = []
        due = time.monotonic() + _TICK_SECONDS
        total = 0
        while not self.run.failure:
            ready = _poll({pipe: select.POLLIN, relay.fileno(): select.POLLIN}, _TICK_SECONDS)
            if relay.fileno() in ready:
                return
            if data := os.read(pipe, PIPE_BYTES) if ready else b"":
                pieces.append(data)
            total += len(data)
            is_over = bool(ready) and not data
            if pieces and (is_over or sum(map(len, pieces)) >= BLOCK_BYTES or time.monotonic() >= due):
                yield b"".join(pieces)
                pieces.clear()
                due = time.monotonic() + _TICK_SECONDS
            if is_over:
                return
            if len(data) < PIPE_BYTES // 4 and total > PIPE_BYTES // 16:
                time.sleep(NAP_SECONDS)

    def _wait(self, pipe: int, relay: Relay) -> bool:
        if (message := _message(pipe)) is None:
            return False
        self._end_input()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not has_left(relay):
            reply = self._replies.output(message["start"])
            if self.run.failure:
                break
            if has_answer(reply) or time.monotonic() >= deadline:
                self._reply(reply)
                return True
        return False

    def _doubts(self, pipe: int, relay: Relay) -> bool:
        if (message := _message(pipe)) is None:
            return False
        self._end_input()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        reply = self._replies.doubts(message["verdict"])
        while not has_answer(reply) and time.monotonic() < deadline:
            if has_left(relay):
                return False
            reply = self._replies.doubts(None)
        self._reply(reply)
        return not self.run.failure

    def _columns(self, pipe: int, relay: Relay) -> bool:
        if _message(pipe) is None:
            return False
        self._end_input()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not has_answer(reply := self._replies.columns()) and time.monotonic() < deadline:
            if has_left(relay):
                return False
        self._reply(reply)
        return not self.run.failure

    def _stream(self, pipe: int, relay: Relay, is_binary: bool = False) -> bool:
        """A binary stream ends where the output turns to text."""
        self._end_input()
        widen(pipe)
        os.set_blocking(pipe, False)
        output, done = self.run.output, False
        if is_binary and not self._write_all(pipe, rows.HEADER, relay):
            return False
        while not done:
            cuts, done = output.wait(self._replies.handed_out, 1, _TICK_SECONDS)
            # With no events asked for, the pipe reports only that PostgreSQL has stopped reading.
            if self.run.failure or _poll({pipe: 0, relay.fileno(): select.POLLIN}, 0):
                return False
            for cut in cuts:
                if is_binary and cut > output.binary_size:
                    self._reply(self._replies.state(False))
                    return self._write_all(pipe, rows.TRAILER, relay)
                start, self._replies.handed_out = self._replies.handed_out, cut
                if not self._write_all(pipe, output.for_pipe(start, cut), relay):
                    return False
        self._reply(self._replies.state(done))
        return not is_binary or self._write_all(pipe, rows.TRAILER, relay)

    def _write_all(self, pipe: int, rest: Outgoing, relay: Relay) -> bool:
        while rest and not self.run.failure:
            try:
                rest = write_some(pipe, rest)
            except BlockingIOError:
                # PostgreSQL reads 64 KiB at a time, and waking for each would cost more than the writing.
                time.sleep(NAP_SECONDS)
                if relay.fileno() in _poll(
                    {pipe: select.POLLOUT, relay.fileno(): select.POLLIN}, _TICK_SECONDS
                ):
                    return False
            except BrokenPipeError:
                return False
        return not rest

    def _abort(self, pipe: int, relay: Relay) -> bool:
        self._is_aborted = True
        message = _message(pipe)
        if message is None:
            return False
        # On a full disk, this makes room for the record and the reply.
        shutil.rmtree(self._folder / "chunks", ignore_errors=True)
        self._reply(self._replies.abort(message))
        return True

    def _reply(self, reply: Reply) -> None:
        # The backend sees the old reply or the new. It is ASCII, so that a database of any encoding can read it.
        draft = self._folder / "reply.draft"
        draft.write_text(json.dumps(reply))
        draft.replace(self._folder / "reply")

    def watch(self) -> None:
        """Returns when the run is over and gone: the caller has removed its folder, or cannot any more."""
        check_at = time.monotonic() + _CHECK_SECONDS
        while True:
            self._stopping.wait(_TICK_SECONDS)
            # In this order, because a backend may finish the run and exit between the two.
            is_alive = self._backend.is_alive()
            if not (self._folder / "record").is_symlink():
                if self.run.recorder.record["state"] == "running":
                    self.run.abort(Cancelled("the caller gave up the run"))
                break
            if not is_alive or self._stopping.is_set():
                self.run.abort(Cancelled("the session ended") if not is_alive else run_log.ENGINE_STOPPED)
                break
            if time.monotonic() >= check_at:
                if not self.run.failure and self._backend.has_lost_its_client():
                    self.run.abort(Cancelled("the client went away"))
                if self._has_lost_its_feeder():
                    self._is_aborted = True
                    self.run.abort(Cancelled("the call was cancelled"))
                if self.run.failure:
                    self._tell_caller()
                check_at = time.monotonic() + _CHECK_SECONDS
        with self._busy:
            if self._chunks:
                self._chunks.close()
            self.run.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            os.close(self._lock)

    def _has_lost_its_feeder(self) -> bool:
        """A feed that waits for AMPs does not see its relay die of a cancel, and the backend is stuck in the full pipe."""
        # ValueError: the feed has just ended, and the relay is closed.
        with suppress(ValueError):
            return (relay := self._feeder) is not None and has_left(relay) and relay is self._feeder
        return False

    def _tell_caller(self) -> None:
        """Between relays the backend reads the source or loads rows, and may not ask after the run for hours."""
        if self._busy.acquire(blocking=False):
            if not (self._replies.has_told_caller or self._is_aborted):
                self._interrupt_caller()
            self._busy.release()


def _hidden_paths(settings: list[str]) -> list[Path]:
    """What scripts must not see: PostgreSQL's data, wherever it lies, and its configuration, log and sockets."""
    *socket_folders, config_file, hba_file, log_folder = (Path(path.strip(' "')) for path in settings)
    sockets = [path for folder in socket_folders for path in folder.glob(".s.PGSQL.*")]
    data = [Path(), Path("pg_wal"), *Path("pg_tblspc").glob("*")]
    return [*data, config_file, hba_file, log_folder, *sockets]


def _poll(events: dict[int, int], seconds: float) -> set[int]:
    poll = select.poll()
    for descriptor, mask in events.items():
        poll.register(descriptor, mask)
    return {descriptor for descriptor, _ in poll.poll(seconds * 1000)}


def has_left(relay: Relay, within_seconds: float = 0) -> bool:
    return bool(_poll({relay.fileno(): select.POLLIN}, within_seconds))


def _message(pipe: int) -> Any:
    """What sto._ask has sent, or None if it was cancelled first. Closing the pipe unread would fail its COPY."""
    with open(pipe, closefd=False) as sent:
        line = sent.read()
    return json.loads(bytes.fromhex(line)) if line.endswith("\n") else None
