"""Arrow data as PostgreSQL types, and as the CSV that COPY reads."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# A field's metadata may name its PostgreSQL type, where Arrow has none like it.
TYPE_KEY = b"postgresql_type"

_TYPES = {
    "boolean": [pa.bool_()],
    "smallint": [pa.int8(), pa.uint8(), pa.int16()],
    "integer": [pa.uint16(), pa.int32()],
    "bigint": [pa.uint32(), pa.int64()],
    "numeric(20)": [pa.uint64()],
    "real": [pa.float16(), pa.float32()],
    "double precision": [pa.float64()],
    "text": [pa.string(), pa.large_string(), pa.string_view(), pa.null()],
    "bytea": [pa.binary(), pa.large_binary(), pa.binary_view()],
    "date": [pa.date32(), pa.date64()],
}
_MINUTE = 60_000_000
_INTEGERS = ("smallint", "integer", "bigint")
# Whatever `column_type` gives.
KNOWN_TYPE = re.compile(
    rf"({'|'.join(map(re.escape, _TYPES))}|numeric(\([0-9]{{1,2}}, [0-9]{{1,2}}\))?"
    r"|timestamp(tz)?|time|interval|uuid|jsonb)(\[\])?"
)


def column_type(field: pa.Field) -> str:
    stated = (field.metadata or {}).get(TYPE_KEY, b"").decode()
    # Metadata may come from a stranger's Parquet file, so it never reaches SQL unchecked.
    return stated if stated in ("numeric", "jsonb", "uuid") else _sql_type(field.type)


def _sql_type(kind: pa.DataType) -> str:
    if isinstance(kind, pa.BaseExtensionType):
        named = {"arrow.uuid": "uuid", "arrow.json": "jsonb"}
        return named.get(kind.extension_name) or _sql_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _sql_type(kind.value_type)
    if pa.types.is_decimal(kind):
        return f"numeric({kind.precision}, {kind.scale})" if 0 <= kind.scale <= kind.precision else "numeric"
    if pa.types.is_timestamp(kind):
        return "timestamptz" if kind.tz else "timestamp"
    if pa.types.is_time(kind):
        return "time"
    if pa.types.is_duration(kind) or pa.types.is_interval(kind):
        return "interval"
    if pa.types.is_fixed_size_binary(kind):
        return "bytea"
    if pa.types.is_nested(kind):
        # PostgreSQL's arrays cannot be ragged, so only flat lists become arrays.
        flat = hasattr(kind, "value_type") and not pa.types.is_nested(kind.value_type)
        return f"{_sql_type(kind.value_type)}[]" if flat else "jsonb"
    return next((name for name, kinds in _TYPES.items() if kind in kinds), "text")


def encode(
    batch: pa.RecordBatch, targets: Sequence[str], delimiter: str = ",", spare_quotes: bool = False
) -> memoryview:
    """The rows as CSV for columns of the types `targets`.

    Arrow quotes all text, so '' differs from NULL and a lone `\\.` cannot end the load. The engine
    escapes the latter itself, and reads faster with `spare_quotes`.
    """
    columns = list(map(_writable, batch.columns, targets))
    rows = pa.RecordBatch.from_arrays(columns, names=batch.schema.names)
    if spare_quotes and not any(map(_has_empty_text, columns)):
        # Arrow refuses if some value needs them.
        with suppress(pa.ArrowInvalid):
            return _written(rows, delimiter=delimiter, quoting_style="none")
    return _written(rows, delimiter=delimiter)


def slices(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Of about `size` bytes each."""
    for batch in batches:
        step = max(1, len(batch) * size // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step)


def _has_empty_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string()) and pc.min(pc.binary_length(column)).as_py() == 0


def _written(rows: pa.RecordBatch, **options: str) -> memoryview:
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(rows, sink, pyarrow.csv.WriteOptions(include_header=False, **options))
    return memoryview(sink.getvalue()).cast("B")


def _writable(column: pa.Array, target: str) -> pa.Array:
    kind = column.type
    source = _sql_type(kind)
    if pa.types.is_dictionary(kind):
        return _writable(column.dictionary_decode(), target)
    if isinstance(kind, pa.BaseExtensionType) and source != "uuid":
        return _writable(column.storage, target)
    if pa.types.is_nested(kind):
        return _spelled(column, _array_text if target.endswith("[]") else json_text)
    if pa.types.is_duration(kind):
        return _durations(column)
    if source in ("bytea", "interval", "uuid"):
        return _spelled(column, _value_text)
    if source == "timestamptz":
        # Arrow would print the zone's offset without its seconds.
        return column.cast(pa.timestamp(kind.unit, "UTC"))
    if pa.types.is_boolean(kind) and target in _INTEGERS:
        return column.cast(pa.int8())
    if pa.types.is_floating(kind) and target in _INTEGERS:
        # pandas turns integers into floats around a NULL, and Arrow prints large ones with an exponent.
        exact = pc.and_(pc.equal(pc.trunc(column), column), pc.less(pc.abs(column), 2.0**53))
        return column.cast(pa.int64()) if pc.all(exact).as_py() else column
    return column.cast(pa.large_string()) if kind == pa.string_view() else column


def _durations(column: pa.Array) -> pa.Array:
    """In minutes and a rest, because PostgreSQL 14 takes only 32 bits for each number."""
    counts, unit = column.cast(pa.int64()), column.type.unit
    if unit == "ns":
        counts, unit = pc.divide(counts, 1000), "us"
    a_minute = {"s": 60, "ms": 60_000, "us": _MINUTE}[unit]
    minutes = pc.divide(counts, a_minute)
    rest = pc.subtract(counts, pc.multiply(minutes, a_minute))
    return pc.binary_join_element_wise(minutes.cast(pa.string()), "min", rest.cast(pa.string()), unit, " ")


def _spelled(column: pa.Array, spell: Callable[[object], str]) -> pa.Array:
    return pa.array(
        [None if value is None else spell(value) for value in column.to_pylist()], pa.large_string()
    )


def _value_text(value: object) -> str:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, pa.MonthDayNano):
        return f"{value.months:+} months {value.days:+} days {_clock(value.nanoseconds // 1000)}"
    if isinstance(value, timedelta):
        return _clock(value // timedelta(microseconds=1))
    return str(value)


def _clock(microseconds: int) -> str:
    return "{:+} min {:+} us".format(*divmod(microseconds, _MINUTE))


def _array_text(value: object) -> str:
    if isinstance(value, list):
        return "{" + ",".join(map(_array_text, value)) + "}"
    if value is None:
        return "NULL"
    return '"' + _value_text(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


def json_text(value: object) -> str:
    return json.dumps(value, default=_value_text, ensure_ascii=False)
