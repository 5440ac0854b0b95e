"""COPY text by column: a line for each column, and a field for each row. SQL parses that twice as fast."""

import numpy as np

from stoperator.engine.wire import values
from stoperator.guest.codec.buffers import offsets_of


def separators(text: np.ndarray) -> np.ndarray:
    # Tab is 9 and LF is 10.
    return np.flatnonzero(text - np.uint8(9) <= 1)


def transposed(lines: bytes) -> bytes:
    """Of the same length. Takes rows to columns, and columns back to rows."""
    width = lines.count(b"\t", 0, lines.index(b"\n")) + 1
    offsets = np.concatenate([[0], separators(np.frombuffer(lines, np.uint8)) + 1])
    order = np.arange(len(offsets) - 1).reshape(-1, width).T
    fields = values.take(values.strings(lines, offsets), order.ravel())
    text = np.frombuffer(fields.buffers()[2], np.uint8, len(lines)).copy()
    ends = (offsets_of(fields)[1:] - 1).reshape(width, -1)
    text[ends] = ord("\t")
    text[ends[:, -1]] = ord("\n")
    return text.tobytes()
