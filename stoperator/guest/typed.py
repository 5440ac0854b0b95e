"""COPY text as pandas data. A column has its usual type unless that would change one of its values."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import time, timedelta
from decimal import Decimal
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

Column = dict[str, Any]

# All integers are 64 bits wide, so that arithmetic on them does not wrap round at two billion.
_PARSED = dict.fromkeys(["smallint", "integer", "bigint"], pa.int64()) | {
    "real": pa.float64(),
    "double precision": pa.float64(),
    "boolean": pa.bool_(),
}
_CAST = {
    "date": pa.date32(),
    "timestamp without time zone": pa.timestamp("us"),
    "timestamp with time zone": pa.timestamp("us", "UTC"),
}
_ESCAPES = {"\\t": "\t", "\\n": "\n", "\\r": "\r", "\\b": "\b", "\\f": "\f", "\\v": "\v"}
_INTERVAL = re.compile(r"(?:([+-]?\d+) days? ?)?(?:([+-]?)(\d+):(\d+):(\d+)(?:\.(\d+))?)?")
_ELEMENT = re.compile(r'"((?:[^"\\]|\\.)*)"|([^,{}]+)', re.DOTALL)
_FLOAT_DIGITS = 15


def parse(rows: bytes, columns: list[Column]) -> pa.Table:
    """Numbers and booleans are parsed here. The rest stays text until `to_pandas`."""
    names = [str(index) for index in range(len(columns))]
    types = {
        name: _PARSED.get(column["base"], pa.string()) for name, column in zip(names, columns, strict=True)
    }
    # A header line keeps Arrow from dropping a byte order mark that begins the first value.
    text = "\t".join(names).encode() + b"\n" + rows
    table = pyarrow.csv.read_csv(
        pa.py_buffer(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            null_values=["\\N"],
            strings_can_be_null=True,
            true_values=["t"],
            false_values=["f"],
        ),
    )
    if b"\\" not in rows or rows.count(b"\\") == sum(values.null_count for values in table.columns):
        return table
    return pa.table([_unescaped(v) if v.type == pa.string() else v for v in table.columns], names)


def _unescaped(values: pa.ChunkedArray) -> pa.ChunkedArray:
    # PostgreSQL's text never holds NUL, so it can stand in for a backslash.
    for escaped, character in {"\\\\": "\0", **_ESCAPES, "\0": "\\"}.items():
        values = pc.replace_substring(values, escaped, character)
    return values


def to_pandas(table: pa.Table, columns: list[Column]) -> tuple[pd.DataFrame, bool]:
    """Also tells whether every column has its usual type, as every part of the table then would."""
    converted = [
        _series(values, column["base"]) for values, column in zip(table.columns, columns, strict=True)
    ]
    frame = pd.DataFrame({index: series for index, (series, _) in enumerate(converted)}, copy=False)
    # Of objects, because pandas looks a name up at each access, and Arrow strings are slow at that.
    frame.columns = pd.Index([column["name"] for column in columns], dtype=object)
    return frame, all(is_usual for _, is_usual in converted)


def _series(values: pa.ChunkedArray, base: str) -> tuple[pd.Series[Any], bool]:
    if values.null_count and values.type in (pa.int64(), pa.bool_()):
        nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return values.to_pandas(types_mapper=nullable.get), False
    try:
        if base == "numeric" and not _fit_floats(values):
            return _objects(values, Decimal), False
        if base == "numeric" or base in _CAST:
            return _writable(values.cast(_CAST.get(base, pa.float64()))), True
        if base == "interval":
            return _writable(pa.array(_objects(values, _duration), pa.duration("us"))), True
        if read := _reader(base):
            return _objects(values, read), True
    except (ValueError, OverflowError):
        # Infinity, a date before year 1, an interval with months or an array of arrays.
        return _writable(values), False
    return _writable(values), True


def _writable(values: pa.Array) -> pd.Series[Any]:
    # Arrow lends its own memory read-only.
    series: pd.Series[Any] = values.to_pandas().copy()
    return series


def _fit_floats(values: pa.ChunkedArray) -> bool:
    def longest(texts: pa.ChunkedArray) -> int:
        return int(pc.max(pc.binary_length(texts)).as_py() or 0)

    if (written := longest(values)) <= _FLOAT_DIGITS:
        return True
    return (
        written < 300
        and longest(pc.replace_substring(pc.ascii_trim(values, "-0."), ".", "")) <= _FLOAT_DIGITS
    )


def _objects(values: pa.ChunkedArray, read: Callable[[str], Any]) -> pd.Series[Any]:
    return pd.Series([None if text is None else read(text) for text in values.to_pylist()], dtype=object)


def _reader(base: str) -> Callable[[str], Any] | None:
    elements: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(["smallint[]", "integer[]", "bigint[]"], int),
        **dict.fromkeys(["real[]", "double precision[]"], float),
        **dict.fromkeys(["text[]", "character varying[]"], str),
        "boolean[]": "t".__eq__,
    }
    if base in elements:
        return lambda text: _list(text, elements[base])
    others: dict[str, Callable[[str], Any]] = {
        "bytea": bytes.fromhex,
        "time without time zone": _time,
    }
    return others.get(base)


def _list(text: str, read: Callable[[str], Any]) -> list[Any]:
    if text.startswith(("{{", "[")):
        raise ValueError(text)
    return [
        None if bare == "NULL" else read(bare or re.sub(r"\\(.)", r"\1", quoted, flags=re.DOTALL))
        for quoted, bare in _ELEMENT.findall(text)
    ]


def _time(text: str) -> time:
    # From Python 3.14, the end of the day would be read as its start.
    if text.startswith("24"):
        raise ValueError(text)
    return time.fromisoformat(text)


def _duration(text: str) -> timedelta:
    if not (found := _INTERVAL.fullmatch(text)):
        raise ValueError(text)
    days, sign, hours, minutes, seconds, fraction = found.groups("0")
    clock = timedelta(
        hours=int(hours), minutes=int(minutes), seconds=int(seconds), microseconds=int(fraction.ljust(6, "0"))
    )
    return timedelta(days=int(days)) + (-clock if sign == "-" else clock)
