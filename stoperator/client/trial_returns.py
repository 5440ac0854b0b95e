"""Proposes `returns` from what a script has printed."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime

# Of each instance's output. The engine leaves out the middle of a much longer one.
_SAMPLE_CHARACTERS = 100_000
# A leading zero makes an identifier.
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_DATE = r"\d{4}-\d\d-\d\d"
_TIMESTAMP = rf"{_DATE}[ T]\d\d:\d\d(:\d\d(\.\d{{1,6}})?)?"


def _matching(pattern: str) -> Callable[[str], object]:
    return re.compile(pattern, re.ASCII | re.IGNORECASE).fullmatch


def _whole(bits: int) -> Callable[[str], object]:
    return lambda text: len(text) < 21 and _matching(_WHOLE)(text) and abs(int(text)) < 1 << bits


def _moment(pattern: str) -> Callable[[str], object]:
    def is_moment(text: str) -> object:
        try:
            return _matching(pattern)(text) and datetime.fromisoformat(text)
        except ValueError:
            return False

    return is_moment


# The first type that holds every value of a column.
TYPES = {
    "integer": _whole(31),
    "bigint": _whole(63),
    "numeric": _matching(_WHOLE),
    "float8": _matching(r"[-+]?(((0|[1-9]\d{0,16})(\.\d*)?|\.\d+)(e[-+]?\d\d?)?|nan|inf(inity)?)"),
    "boolean": _matching("true|false"),
    "date": _moment(_DATE),
    "timestamp": _moment(_TIMESTAMP),
    "timestamptz": _moment(rf"{_TIMESTAMP}(Z|[-+]\d\d(:?\d\d)?)"),
}


def proposed_returns(outputs: Sequence[str], delimiter: str, quotechar: str) -> str:
    """Lines with an unusual number of fields are passed over here, and then named by the run itself."""
    rows = [row for output in outputs for row in _rows(output, delimiter, quotechar) if row not in ([], [""])]
    [(width, _)] = Counter(map(len, rows)).most_common(1) or [(1, 0)]
    columns = [{row[n].strip(" ") for row in rows if len(row) == width} - {""} for n in range(width)]
    return ", ".join(f"column{n} {_type_of(values)}" for n, values in enumerate(columns, 1))


def _rows(output: str, delimiter: str, quotechar: str) -> list[list[str]]:
    text = output[:_SAMPLE_CHARACTERS].rpartition("\n")[0] if len(output) > _SAMPLE_CHARACTERS else output
    if not quotechar:
        return [line.removesuffix("\r").split(delimiter) for line in text.split("\n")]
    try:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quotechar=quotechar))
    except csv.Error:
        return []


def _type_of(values: set[str]) -> str:
    return next((name for name, holds in TYPES.items() if values and all(map(holds, values))), "text")
