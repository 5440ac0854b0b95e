"""The messages of the frames protocol.

A message is two lengths, a JSON header, and a payload of rows in COPY's binary format.

The engine's first header is {function, input, output, keys, prefix, zone, may_pause, inputs, amp, skips_failures}. It
gives the function's file and name, the input and output columns, the positions of the key columns, the type of any extra
field that the planner has put before each row, the session's time zone, and whether the rule in pace.py holds. Output
is null if the columns are to be inferred. Each named input is [name, whether it is broadcast, columns].

A later header is a list of pieces, each [rows, whether this is the instance's last piece, input]. The input is null for
rows of the source, which are the payload. Otherwise it is the number of a cogroup input, whose rows have come just
before, under the header {input}. An instance's cogroup pieces are its first. Broadcast rows have that header too, and
come before any piece.

The guest's headers are {pieces, layout}, where a piece is [rows, bytes, outcome]. The outcome is null while the
instance goes on, and then true or {kind, message, hint, value}. engine/results.py describes the layout.

A job's script sends and receives whole tables in messages of the same form. tasks/tables.py lists their headers.
"""

import json
import os
import struct
from collections.abc import Iterable, Sized
from typing import Any, BinaryIO, TypeVar

# The guest writes this to stderr when an instance ends, so that the engine can divide the log among the instances.
END_OF_LOG = b"\0stoperator\0"
# And this when it starts one, so that the engine can time it.
START_OF_LOG = b"\0started\0"
# Headers without a payload, from the guest and from the engine, and when the guest pauses. pace.py has the rule.
PAUSED, RESUME = "paused", "resume"
SLOW_INSTANCE_SECONDS = 0.1
SLOW_MESSAGE_SECONDS = 0.6
VALUE = "\0"

LENGTHS = struct.Struct("<QQ")
# The engine holds a whole message in memory, so the guest splits a larger payload, unless it is a single row.
LARGEST_PAYLOAD = 16 << 20

Part = TypeVar("Part", bound=Sized)


def take_over() -> tuple[BinaryIO, BinaryIO]:
    """Reserves stdin and stdout for the channel. The function then finds stdin empty, and its stdout goes to the log."""
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return open(source, "rb"), open(sink, "wb")


def pack_message(header: Any, *payload: Part) -> list[bytes | Part]:
    """The parts of one message, to be written one after another."""
    text = json.dumps(header).encode()
    return [LENGTHS.pack(len(text), sum(map(len, payload))) + text, *payload]


def read_message(stream: BinaryIO) -> tuple[Any, bytes] | None:
    lengths = stream.read(LENGTHS.size)
    if not lengths:
        return None
    header, payload = map(stream.read, LENGTHS.unpack(lengths))
    return json.loads(header), payload


class GuestError(Exception):
    """A failure that the guest detects, as opposed to an exception in the function. `kind` names the error class."""

    def __init__(self, kind: str, message: str, hint: str, value: str | None = None) -> None:
        """The engine puts `value` in place of VALUE in the message, after removing secrets from it and shortening it."""
        super().__init__(message)
        self.outcome = {"kind": kind, "message": message, "hint": hint, "value": value}


def inconsistent_names(names: Iterable[str]) -> GuestError:
    """The error for results with different column names, which makes it unsafe to match their columns by position."""
    return GuestError(
        "MalformedLine",
        f"the function returned the columns ({', '.join(names)}), and other names for other rows",
        "Give every result the declared names. Without returns, it gets a column for each name.",
    )
