"""The frames protocol: one process an AMP, which serves many instances. guest/channel.py has the format."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from stoperator import errors
from stoperator.engine import failures
from stoperator.engine.amps import PrefetchWindow
from stoperator.engine.instance import InputPiece, Instance
from stoperator.engine.output import Output, OutputBlock
from stoperator.engine.plan import Plan
from stoperator.engine.protocols import guest_files
from stoperator.engine.protocols.base import MOST_PREFETCHED, Amp, InstanceOutput, ScriptProtocol
from stoperator.engine.protocols.results import FunctionResults, layout_of
from stoperator.engine.pump import Pump
from stoperator.engine.routers import BINARY_ROUTERS
from stoperator.engine.splitters import BinarySplitter
from stoperator.engine.spool import Outgoing, Span, Spool
from stoperator.engine.stderr import Transcript
from stoperator.guest import channel, function_file
from stoperator.guest.codec.rows import Cutter
from stoperator.guest.codec.types import codec_of

_MESSAGE_BYTES = 2 << 20
# Each instance marks its end in the log, and waking for each would cost more than a small group does.
_LOG_PAUSE_SECONDS = 0.025
_PREFETCH_SECONDS = 0.2
# By then the guest is sure to pause, even if the end of the instance is in a part of the log that we have not read.
_SURELY_SLOW_SECONDS = channel.SLOW_INSTANCE_SECONDS + 2 * _LOG_PAUSE_SECONDS
# Otherwise glibc gives each batch's memory back, and the next pays for every page again.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class Frames(ScriptProtocol):
    routers = BINARY_ROUTERS
    splitter = BinarySplitter
    # The messages say for themselves where they end, and a function's children have no part in them.
    awaits_output = False
    # Only forked children read it, so a warm interpreter serves any function.
    replaceable_file = function_file.SHIPPED
    # It must also cover what the worker's AMP takes ahead.
    remote_prefetch_seconds = 1.5 * _PREFETCH_SECONDS
    bad_value_hint = "Return a value of that type or None, or declare another type."
    module_note = "A DataFrame function needs pandas, pyarrow and cloudpickle there too."

    def prepare(self, files: Path) -> Plan:
        return guest_files.lay_out(self.plan, files)

    def cutter(self) -> Cutter:
        prefix = [codec_of(self.plan.prefix).wire] if self.plan.prefix else []
        for_inputs = [codec_of("bytea").wire, codec_of("smallint").wire] if self.plan.inputs else []
        return Cutter(prefix + [column.codec.wire for column in self.plan.typed_input] + for_inputs)

    def results(self, output: Output, spool: Spool) -> FunctionResults:
        return FunctionResults(self, output, spool)

    def variables(self, amp: int) -> dict[str, str]:
        return super().variables(amp) | _KEEPING_MEMORY

    def serve(self, amp: Amp) -> None:
        while not amp.stopping.is_set() and (first := amp.take()):
            _FunctionProcess(amp, first).serve()


@dataclass(slots=True)
class _OpenInstance:
    instance: Instance
    # Set only while some of the instance's rows have come, and its outcome has not.
    output: InstanceOutput | None = None
    # The input is kept, because another instance's crash may lose this one's results.
    sent: list[InputPiece] = field(default_factory=list)

    def rewound(self) -> Instance:
        """The instance as it was before it was sent."""
        self.instance.input.extendleft(reversed(self.sent))
        self.instance.rows_out, self.instance.other_names = 0, None
        return self.instance


def _joined(spans: list[Span]) -> Iterator[Span]:
    """Small partitions lie end to end, and are read at once."""
    start = stop = 0
    for span in spans:
        if span.start != stop:
            yield Span(start, stop - start)
            start = span.start
        stop = span.start + span.length
    yield Span(start, stop - start)


class _Logs(Transcript):
    """Cuts the process's log where each instance ends."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.ended: deque[tuple[str, float]] = deque()
        # When we saw the start of the instance that is running, by the monotonic clock.
        self.running_since: float | None = None

    def add(self, data: bytes) -> None:
        start, end = data.rfind(channel.START_OF_LOG), data.rfind(channel.END_OF_LOG)
        if start != end:
            self.running_since = time.monotonic() if start > end else None
        *whole, rest = data.replace(channel.START_OF_LOG, b"").split(channel.END_OF_LOG)
        now = time.time()
        for index, part in enumerate(whole):
            if part or index == 0:
                super().add(part)
                self.ended.append((self.take(), now))
            else:
                self.ended.append(("", now))
        super().add(rest)


class _FunctionProcess:
    def __init__(self, amp: Amp, first: Instance) -> None:
        self._amp = amp
        # Sent or being sent, and not yet answered.
        self._open: deque[_OpenInstance] = deque()
        self._sending: _OpenInstance | None = None
        self._begin(first)
        self._logs = _Logs(amp.plan)
        plan = amp.plan
        self._may_pause = plan.distribution == "partition" and plan.amps > 1
        # Whether we have given instances back, and the guest has yet to say that it has paused.
        self._awaits_pause = False
        # Whether the guest has gone on to those all the same, because its log reached us late.
        self._is_out_of_step = False
        zone = plan.description["settings"]["TimeZone"]
        # Goes before the next rows.
        self._greeting: list[Any] = channel.pack_message(
            {
                "function": plan.function,
                "input": plan.typed_input,
                "output": plan.typed_output or None,
                "keys": plan.key_columns,
                "prefix": plan.prefix,
                "zone": zone,
                "may_pause": self._may_pause,
                "inputs": [
                    [named.name, named.is_broadcast, [column.typed for column in named.columns]]
                    for named in plan.inputs
                ],
                "amp": amp.number,
                "skips_failures": plan.skips_failures,
            }
        )
        self._unsent_broadcast = deque(amp.broadcast)
        self._received = bytearray()
        self._window = PrefetchWindow(_PREFETCH_SECONDS, MOST_PREFETCHED)
        self._last_end = time.time()
        self._pump: Pump

    def serve(self) -> None:
        amp, error = self._amp, None
        with amp.script(self._next_message, self._logs, _LOG_PAUSE_SECONDS) as self._pump:
            try:
                read_at = time.monotonic()
                for data in self._pump.output(amp.stopping):
                    self._receive(data)
                    self._watch_running(read_at)
                    if self._is_out_of_step:
                        break
                    self._note_ahead()
                    read_at = time.monotonic()
            except errors.Error as raised:
                error = raised
        if self._open:
            self._lose_instances(error)
        amp.queue.note_ahead(amp.number, False)

    def _note_ahead(self) -> None:
        """Only instances after the running one can be given back while the process lives."""
        self._amp.queue.note_ahead(self._amp.number, len(self._open) > len(self._logs.ended) + 1)

    def _watch_running(self, read_at: float) -> None:
        """What the guest had logged shortly before `read_at` has been read."""
        since, place = self._logs.running_since, len(self._logs.ended)
        if since is None or self._pump.exit_status is not None:
            return
        if place >= len(self._open):
            self._is_out_of_step |= self._awaits_pause and not self._open
            return
        self._amp.check_time(self._open[place].instance, since, read_at - _LOG_PAUSE_SECONDS)
        if self._may_pause and read_at - since > _SURELY_SLOW_SECONDS and len(self._open) > place + 1:
            self._awaits_pause = True
            self._give_back(place + 1)

    def _give_back(self, kept: int) -> None:
        later = [self._open.pop().rewound() for _ in range(len(self._open) - kept)]
        self._sending = None
        self._amp.give_back(later[::-1])

    def _resume(self) -> None:
        """The guest has answered for every instance that it has run, and drops the rest."""
        self._give_back(kept=0)
        self._awaits_pause = False
        self._greeting = channel.pack_message(channel.RESUME)
        self._window = PrefetchWindow(_PREFETCH_SECONDS, MOST_PREFETCHED)

    def _lose_instances(self, error: errors.Error | None) -> None:
        """The process has gone. The instance that it was in fails, and the others start again."""
        culprit = self._open[min(len(self._logs.ended), len(self._open) - 1)]
        self._open.remove(culprit)
        self._amp.queue.give_back([entry.rewound() for entry in self._open])
        if self._logs.running_since:
            self._last_end = time.time() - (time.monotonic() - self._logs.running_since)
        stderr, status = self._logs.take(), self._pump.exit_status
        if error is None and status is not None:
            error = self._amp.protocol.exit_error(status, stderr) or errors.ScriptFailed(
                "the function ended its process", hint="Return None for no rows, instead of exiting."
            )
        self._end(culprit, error, status, stderr, time.time())

    def _next_message(self) -> list[Outgoing] | None:
        if self._unsent_broadcast:
            piece = self._unsent_broadcast.popleft()
            return self._packed(({"input": piece.input}, [piece.span]))
        pieces, size = [], 0
        # By input, with None for the source.
        spans: dict[int | None, list[Span]] = defaultdict(list)
        # Topping up by halves keeps messages large.
        ahead = self._amp.queue.fair_part(self._window.ahead)
        room = ahead - len(self._open) if len(self._open) <= ahead // 2 and not self._awaits_pause else 0
        while size < _MESSAGE_BYTES:
            if self._sending is None:
                if room <= 0 or not self._take_instance():
                    break
                room -= 1
            assert self._sending is not None
            instance = self._sending.instance
            # This is read first, because the router adds the last rows before it sets it.
            is_last = instance.input_is_complete and len(instance.input) <= 1
            if instance.input:
                piece = instance.input.popleft()
                self._sending.sent.append(piece)
                spans[piece.input].append(piece.span)
                size += piece.span.length
                pieces.append([piece.rows, is_last, piece.input])
            elif is_last:
                pieces.append([0, True, None])
            else:
                break
            if is_last:
                self._sending = None
        self._note_ahead()
        if pieces:
            of_source = spans.pop(None, [])
            return self._packed(*(({"input": n}, rows) for n, rows in spans.items()), (pieces, of_source))
        is_over = self._sending is None and self._amp.takes_no_more
        return None if is_over else []

    def _packed(self, *messages: tuple[Any, list[Span]]) -> list[Outgoing]:
        """Each message is a header and its rows."""
        parts, self._greeting = self._greeting, []
        for header, spans in messages:
            parts.extend(channel.pack_message(header, *map(self._amp.spool.for_pipe, _joined(spans))))
        # Each piece costs a system call.
        runs = groupby(parts, type)
        return [piece for kind, run in runs for piece in ([b"".join(run)] if kind is bytes else run)]

    def _take_instance(self) -> bool:
        if self._open and self._open[-1].instance.goes_alone:
            return False
        if instance := self._amp.take(wait=False):
            self._begin(instance)
        return instance is not None

    def _begin(self, instance: Instance) -> None:
        instance.wake = self._amp.wakeup.wake
        self._sending = _OpenInstance(instance)
        self._open.append(self._sending)

    def _receive(self, data: bytes) -> None:
        self._received += data
        while len(self._received) >= channel.LENGTHS.size and not self._is_out_of_step:
            size = channel.LENGTHS.size + sum(channel.LENGTHS.unpack_from(self._received))
            if size > self._amp.plan.limits.line + 2 * channel.LARGEST_PAYLOAD:
                raise errors.LimitExceeded(
                    "a row of the result is over the line limit",
                    hint="Return smaller values, or raise it: sto.set_limit('line', ...).",
                )
            if len(self._received) < size:
                return
            # The message keeps its buffer, so that its rows are not copied.
            whole, self._received = memoryview(self._received)[:size], self._received[size:]
            start = size - channel.LENGTHS.unpack_from(whole)[1]
            header = json.loads(whole[channel.LENGTHS.size : start].tobytes())
            if header == channel.PAUSED:
                self._resume()
            elif self._open:
                self._accept(header, whole[start:])
            else:
                self._is_out_of_step = True

    def _accept(self, header: dict[str, Any], payload: memoryview) -> None:
        entries, entry = iter(self._open), None
        layout = header["layout"] and layout_of(
            header["layout"], self._amp.plan, self._open[0].instance.number
        )
        origins, sizes, ended = [], [], []
        for count, size, outcome in header["pieces"]:
            if not (entry := entry or next(entries, None)):
                self._is_out_of_step = True
                break
            instance = entry.instance
            if count and layout.other_names is not None:
                instance.other_names = layout.other_names
            origins.append((instance.origin, range(instance.rows_out + 1, instance.rows_out + 1 + count)))
            sizes.append(size)
            instance.rows_out += count
            if outcome:
                if outcome is True and entry.output:
                    entry.output.commit()
                ended.append((len(origins), outcome))
                entry = None
        # The instances that have ended need no holding back, and one that has failed sends no more rows.
        cut = ended[-1][0] if ended else 0
        size = sum(sizes[:cut])
        if layout and cut:
            self._amp.listener.append(OutputBlock(payload[:size], origins[:cut], layout, sizes[:cut]))
        if layout and entry:
            entry.output = entry.output or InstanceOutput(self._amp)
            entry.output.write(OutputBlock(payload[size:], origins[cut:], layout, sizes[cut:]))
        for _, outcome in ended:
            self._finish(self._open.popleft(), outcome)

    def _finish(self, entry: _OpenInstance, outcome: Any) -> None:
        stderr, ended_at = (
            self._logs.ended.popleft() if self._logs.ended else (self._logs.take(), time.time())
        )
        if outcome is True:
            self._end(entry, None, 0, stderr, ended_at)
        else:
            self._end(entry, failures.of_function(outcome, self._amp.plan), 1, stderr, ended_at)
        self._window.note_ended(1, ended_at)

    def _end(
        self, entry: _OpenInstance, error: errors.Error | None, status: int | None, stderr: str, at: float
    ) -> None:
        instance = entry.instance
        instance.started_at, instance.ended_at, self._last_end = self._last_end, at, at
        instance.exit_status, instance.stderr, instance.peak_memory = status, stderr, self._pump.peak_memory
        instance.start = self._amp.starter.how
        self._amp.listener.instance_ended(instance, error)
