"""The frames protocol's bytes. A frame is two lengths, a JSON header and a payload.

The engine's first frame lists the columns. Each later one has pieces, [rows, is the instance's last],
and their rows as COPY text. The guest's frames have pieces, [rows, outcome], and their rows as CSV. An
outcome is null while the instance goes on, then true or {kind, message, hint}.

A job's script has whole tables in frames of the same form. tasks/tables.py has their headers.
"""

import json
import os
import struct
from typing import Any, BinaryIO

# Written to stderr when an instance ends, which tells whose each part of the log is, and who crashed.
END_OF_LOG = b"\0stoperator\0"

LENGTHS = struct.Struct("<QQ")
# The guest cuts a larger frame in two, unless it has one row. The engine holds a frame in memory.
LARGEST_PAYLOAD = 16 << 20


def take_over() -> tuple[BinaryIO, BinaryIO]:
    """Makes stdin and stdout the channel's alone. From now on stdin is empty, and stdout joins the log."""
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return open(source, "rb"), open(sink, "wb")


def frame(header: Any, *payload: bytes | memoryview) -> bytes:
    text = json.dumps(header).encode()
    return b"".join([LENGTHS.pack(len(text), sum(map(len, payload))), text, *payload])


def read_frame(stream: BinaryIO) -> tuple[Any, bytes] | None:
    lengths = stream.read(LENGTHS.size)
    if not lengths:
        return None
    header, payload = map(stream.read, LENGTHS.unpack(lengths))
    return json.loads(header), payload


class Refusal(Exception):
    """A mistake that is no exception of the function's own. `kind` names the error class."""

    def __init__(self, kind: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.outcome = {"kind": kind, "message": message, "hint": hint}
