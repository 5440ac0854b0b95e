"""The frames protocol's bytes. A frame is two lengths, a JSON header and a payload of rows in COPY's binary format.

The engine's first frame is {input, output, prefix, zone}: the columns, with no output if it is to be inferred; the
type of a field that the planner has put before each row, if any; and the session's time zone. Each later one has
pieces, [rows, is the instance's last].

The guest's frames are {pieces, layout}. A piece is [rows, bytes, outcome], and an outcome is null while the instance
goes on, then true or {kind, message, hint, value}. engine/results.py describes the layout.

A job's script has whole tables in frames of the same form. tasks/tables.py has their headers.
"""

import json
import os
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

# Written to stderr when an instance ends, which tells whose each part of the log is, and who crashed.
END_OF_LOG = b"\0stoperator\0"
# The shipped file that holds the function. Only a fork reads it, so one warm interpreter serves any function.
FUNCTION_FILE = "stoperator_function.pickle"
VALUE = "\0"

LENGTHS = struct.Struct("<QQ")
# The guest cuts a larger frame up, unless it has one row. The engine holds a frame in memory.
LARGEST_PAYLOAD = 16 << 20


def take_over() -> tuple[BinaryIO, BinaryIO]:
    """Makes stdin and stdout the channel's alone. From now on stdin is empty, and stdout joins the log."""
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return open(source, "rb"), open(sink, "wb")


def frame(header: Any, *payload: bytes | bytearray | memoryview) -> list[bytes | bytearray | memoryview]:
    """In parts, to be written one after another."""
    text = json.dumps(header).encode()
    return [LENGTHS.pack(len(text), sum(map(len, payload))) + text, *payload]


def read_frame(stream: BinaryIO) -> tuple[Any, bytes] | None:
    lengths = stream.read(LENGTHS.size)
    if not lengths:
        return None
    header, payload = map(stream.read, LENGTHS.unpack(lengths))
    return json.loads(header), payload


class Refusal(Exception):
    """A mistake that is no exception of the function's own. `kind` names the error class."""

    def __init__(self, kind: str, message: str, hint: str, value: str | None = None) -> None:
        """`value` goes in place of VALUE, once the engine has removed any secrets and shortened it."""
        super().__init__(message)
        self.outcome = {"kind": kind, "message": message, "hint": hint, "value": value}


def renamed(names: Iterable[str]) -> Refusal:
    """Columns go by position only if no result has shown that their names matter."""
    return Refusal(
        "MalformedLine",
        f"the function returned the columns ({', '.join(names)}), and other names for other rows",
        "Give every result the declared names. Without returns, it gets a column for each name.",
    )
