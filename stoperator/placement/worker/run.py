"""A run as its worker sees it. Each message brings one action.

files           asks which files are missing here, or brings a part of one, and is all of its call
open            the plan, with the same question
parts, start    those files; `start` has the last of them
rows            the input
doubts, columns, wait, abort
                as on the server; the output that `wait` tells of is in the mailbox by then
"""

import json
import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import psycopg

from stoperator.engine.executor import LocalExecutor
from stoperator.engine.launch.choose import local_launcher
from stoperator.engine.run import EngineRun
from stoperator.engine.temporary import temporary_folder
from stoperator.errors import Cancelled, EngineUnavailable, Error
from stoperator.placement.records import TableRecordWriter
from stoperator.placement.replies import Replies, Reply, has_answer
from stoperator.placement.server.chunks import BLOCK_BYTES
from stoperator.placement.worker.host import CallHost, FileCaches
from stoperator.placement.worker.mailbox import CallClosed, Mailbox, Message

WORKER_STOPPED = EngineUnavailable("the worker was stopped in mid-run", hint="Run the call again.")

_TICK_SECONDS = 0.1
# Unless one chunk is longer.
_BATCH_BYTES = 4 << 20
# A caller that has not asked about a failed run for this long is interrupted.
_INTERRUPT_SECONDS = 0.5


class WorkerRun:
    def __init__(
        self, call: int, worker_id: str, mailbox: Mailbox, host: CallHost, caches: FileCaches
    ) -> None:
        self._call, self._worker_id = call, worker_id
        self._mailbox, self._host, self._caches = mailbox, host, caches
        self._has_mail = threading.Event()
        self._has_mail.set()
        self._ending: Error | None = None
        # Chunks of input, and None for their end. While one waits here, the next stays in the mailbox.
        self._input: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._has_all_input = False
        # A message that came in place of the files.
        self._pending: Message | None = None
        self._failed_at: float | None = None
        self._has_interrupted = False
        # Where each chunk of the last batch of output starts, and where it ends.
        self._batch = [0]
        # Where the next one starts and stops, if it is in the mailbox already.
        self._posted_ahead: list[int] = []
        # The number of the last message whose verdict the run has had.
        self._judged = 0

    def wake(self) -> None:
        self._has_mail.set()

    def end(self, reason: Error) -> None:
        """From any thread, for a run that its caller will not close."""
        self._ending = self._ending or reason
        self.wake()

    def serve(self) -> None:
        """Returns when the run is over and gone."""
        try:
            with ExitStack() as stack:
                self._open(stack)
        except CallClosed:
            pass
        except psycopg.OperationalError:
            self._ending = WORKER_STOPPED
        except Exception:
            logging.getLogger("stoperator").exception("a call failed")
            self._ending = WORKER_STOPPED
        if self._ending:
            with suppress(psycopg.Error):
                self._mailbox.end(self._call)

    def _open(self, stack: ExitStack) -> None:
        first = self._mailbox.take(self._call, True)
        if first is None or first.action not in ("files", "open"):
            # The call was ours before the connection was lost.
            self._ending = WORKER_STOPPED
            return
        described, _, part = first.content.partition(b"\n")
        header = json.loads(described)
        missing, is_full = self._caches.missing(header), not self._caches.keep_upload(header, part)
        self._mailbox.answer(
            self._call, first, {"missing": missing, "is_full": is_full, "worker": self._worker_id}
        )
        while first.action == "files":
            self._next_message(_TICK_SECONDS)
        self._start(header, bool(missing), stack)
        feeder = threading.Thread(target=self._feed, daemon=True)
        feeder.start()
        try:
            self._converse()
        except CallClosed:
            if self._ending or self._run.recorder.record["state"] == "running":
                self._run.abort(self._ending or Cancelled("the caller gave up the run"))
        except BaseException:
            self._run.abort(WORKER_STOPPED)
            raise
        finally:
            self._input.put(None)
            feeder.join()
            self._run.wait()

    def _start(self, header: dict[str, Any], awaits_files: bool, stack: ExitStack) -> None:
        refusal = None
        try:
            executor = self._host.executor(stack)
        except Error as error:
            # Such as a cluster that is out of reach. The run then fails like any other.
            executor, refusal = LocalExecutor(local_launcher), error
        plan = self._host.plan(header, executor.slots)
        parts = self._parts() if awaits_files else iter(())
        plan = self._caches.take(replace(plan, refusal=plan.refusal or refusal), header, parts)
        folder = stack.enter_context(temporary_folder())
        writer = TableRecordWriter(
            plan.run_id, float(header["limits"]["run_log"]), self._mailbox.write_records
        )
        self._run = stack.enter_context(closing(EngineRun(plan, folder, writer, executor)))
        self._replies = Replies(self._run)
        self._run.arrange_by_column()
        self._run.start((), folder / "cache")

    def _parts(self) -> Iterator[bytes]:
        """They end early if the call does, and then the files are not whole."""
        with suppress(CallClosed):
            while True:
                if (message := self._next_message(_TICK_SECONDS)) is None:
                    continue
                if message.action not in ("parts", "start"):
                    self._pending = message
                    return
                yield message.content
                if message.action == "start":
                    return
        self.wake()

    def _next_message(self, seconds: float) -> Message | None:
        if not self._has_mail.wait(seconds):
            return None
        self._has_mail.clear()
        if self._ending:
            raise CallClosed
        message = self._mailbox.take(self._call, self._input.empty() or self._has_all_input)
        if message and not message.is_last:
            self.wake()
        return message

    def _converse(self) -> None:
        message = self._pending
        while True:
            # A question stays until it has an answer, or the caller has given up on it.
            if message and self._handle(message):
                message = None
            if self._run.failure:
                self._tell_caller()
            message = self._next_message(0 if message else _TICK_SECONDS) or message

    def _handle(self, message: Message) -> bool:
        """Gives whether the message has been dealt with."""
        if message.action == "abort":
            self._has_interrupted = True
            self._mailbox.answer(self._call, message, self._abort(json.loads(message.content)))
        elif message.action == "rows":
            if not self._has_all_input:
                self._input.put(message.content)
        elif not self._run.failure:
            if not self._has_all_input:
                self._has_all_input = True
                self._input.put(None)
            reply = self._reply_to(message)
            if self._run.failure or not has_answer(reply):
                return False
            self._mailbox.answer(self._call, message, reply)
            if reply["cuts"]:
                self._post_ahead(reply["cuts"][-1])
        return True

    def _feed(self) -> None:
        while (chunk := self._input.get()) is not None:
            self.wake()
            for start in range(0, len(chunk), BLOCK_BYTES):
                self._run.feed(chunk[start : start + BLOCK_BYTES])
        self._run.end_input()

    def _reply_to(self, message: Message) -> Reply:
        asked = json.loads(message.content)
        if message.action == "columns":
            return self._replies.columns()
        if message.action == "doubts":
            is_new, self._judged = message.number > self._judged, message.number
            return self._replies.doubts(asked["verdict"] if is_new else None)
        return self._next_batch(asked["start"])

    def _next_batch(self, start: int) -> Reply:
        is_posted = self._posted_ahead[:1] == [start]
        size = self._posted_ahead[1] - start if is_posted else _BATCH_BYTES
        reply = self._replies.output(start, size)
        start, stop = reply["cuts"][0], reply["cuts"][-1]
        if has_answer(reply) and not self._run.failure:
            self._batch, self._posted_ahead = reply["cuts"], []
            if start < stop and not is_posted:
                self._mailbox.post_output(self._call, start, self._run.output.read(start, stop), start)
        return reply

    def _post_ahead(self, start: int) -> None:
        """Posts the next batch while the caller loads this one, if the scripts are that far."""
        ready, is_finished = self._run.output.wait(start, _BATCH_BYTES, 0)
        cuts = [cut for cut in ready if cut - start <= _BATCH_BYTES]
        if cuts and (is_finished or cuts != ready) and not self._run.failure:
            self._mailbox.post_output(
                self._call, start, self._run.output.read(start, cuts[-1]), self._batch[0]
            )
            self._posted_ahead = [start, cuts[-1]]

    def _abort(self, message: dict[str, Any]) -> Reply:
        reply = self._replies.abort(message)
        # Rows are converted as they come, so a bad value is in the last batch.
        return reply | {"cuts": [cut for cut in reply["cuts"] if cut in self._batch]}

    def _tell_caller(self) -> None:
        if self._has_interrupted:
            return
        if self._failed_at is None:
            # The caller's error is to come with the whole record.
            self._run.wait()
            self._failed_at = time.monotonic()
            self._replies.has_told_caller = True
            self._mailbox.report_failure(self._call, False)
        elif time.monotonic() > self._failed_at + _INTERRUPT_SECONDS:
            self._has_interrupted = True
            self._mailbox.report_failure(self._call, True)
