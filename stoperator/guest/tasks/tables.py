"""Reads and writes whole tables through the job's runner. R/channel.R sends the same messages.

A table is named by {input}, which is null for the only input or for the output, or by {project, table}.

    {call: "project", project}              ->  {project}
    {call: "describe", input}               ->  {input, columns: [{name, type, base, form, dates}]}
    {call: "read", NAME, is_binary}         ->  {columns}, then {rows} with binary COPY, ..., then {done}
    {call: "read", NAME, only, long_floats} ->  the same with COPY text
    {call: "write", NAME, columns}          ->  {bases, columns, is_declared, zone}: how each column is stored,
                                                or null to leave it out
      then {rows, format}, ..., {done}      ->  {done}; with {done: false} the write is abandoned

The format of written rows is "binary" or "text", and CSV if none is given.
In place of any reply the runner may send {error: {message, hint}}, which ends the call.
"""

from __future__ import annotations

import fcntl
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import pandas as pd
import pyarrow as pa

from ..channel import pack_message, read_message
from ..codec import dataframes, inference, rows, storage
from ..codec.inference import InputColumn
from ..codec.storage import UnfitValue, Values
from ..codec.types import TypedColumn, copy_block

_MOST_THREADS = 4

TableAddress = dict[str, Any]


class TableError(ValueError):
    """A table cannot be read or written."""


class StoredTable(NamedTuple):
    columns: list[TypedColumn]
    stored: list[pa.Array]

    def to_pandas(self) -> pd.DataFrame:
        table: pd.DataFrame = dataframes.FORMATS["pandas"].convert(self.columns, self.stored)
        return table


class _Exchange(NamedTuple):
    requests: BinaryIO
    replies: BinaryIO

    def send(self, header: dict[str, Any], *payload: rows.Buffer) -> None:
        self.requests.writelines(pack_message(header, *payload))
        self.requests.flush()

    def receive(self) -> tuple[dict[str, Any], bytes]:
        header, payload = read_message(self.replies) or ({"error": {"message": "the runner has gone"}}, b"")
        if error := header.get("error"):
            raise _explained(error)
        return header, payload


def _explained(error: dict[str, Any]) -> TableError:
    return TableError("\n".join(filter(None, [error["message"], error.get("hint")])))


@contextmanager
def _call(call: str, **request: Any) -> Iterator[_Exchange]:
    folder = os.environ["STO_CHANNEL"]
    with open(f"{folder}/turn", "rb") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        with open(f"{folder}/requests", "wb") as requests, open(f"{folder}/replies", "rb") as replies:
            exchange = _Exchange(requests, replies)
            exchange.send({"call": call, **request})
            yield exchange


def find_project(name: str) -> str:
    with _call("project", project=name) as call:
        return str(call.receive()[0]["project"])


# Each input is read only once, so that columns which the script reads one at a time line up.
_inputs: dict[str, StoredTable] = {}
# The columns that have been read, by name and then by input. A written column may take its type from one of them. Of
# the tables that are not inputs, only the latest column of each name is kept.
_seen: dict[str, dict[str | None, InputColumn]] = {}


def read_input(name: str | None) -> StoredTable:
    with _call("describe", input=name) as call:
        name = str(call.receive()[0]["input"])
    if name not in _inputs:
        _inputs[name] = read({"input": name})
    return _inputs[name]


def read(name: TableAddress) -> StoredTable:
    with _call("read", **name, is_binary=True) as call:
        columns = list(map(_column, call.receive()[0]["columns"]))
        blocks = iter(lambda: call.receive()[1], b"")
        pieces = rows.decode_stream(blocks, [column.codec.wire for column in columns])
        table = StoredTable(columns, rows.joined(pieces))
    for column, stored in zip(*table, strict=True):
        _seen.setdefault(column.name, {})[name.get("input")] = InputColumn(column, stored)
    return table


def _column(described: dict[str, Any]) -> TypedColumn:
    return TypedColumn(*(described[field] for field in TypedColumn._fields))


class _Written(NamedTuple):
    name: str | None
    values: Values
    type: str = "text"
    # If all the values come from an input column: that column, with the values as it stored them.
    passed: InputColumn | None = None
    # Why no type could be inferred. That is an error only if no type is declared.
    fault: UnfitValue | None = None


def write(name: TableAddress, data: Any) -> None:
    written = [_described(*column) for column in _columns_of(data)]
    with _call(
        "write", **name, columns=[{"name": column.name, "type": column.type} for column in written]
    ) as call:
        reply = call.receive()[0]
        kept = [
            (column, _column(place)) for column, place in zip(written, reply["columns"], strict=True) if place
        ]
        is_whole = False
        try:
            for column in written:
                if column.fault and not reply["is_declared"]:
                    raise column.fault
            for count, (is_binary, block) in _encoded(kept, reply["zone"]) if kept else ():
                call.send({"rows": count, "format": "binary" if is_binary else "text"}, block)
            is_whole = True
        except UnfitValue as unfit:
            raise TableError(f"{unfit}\n{unfit.hint}") from None
        finally:
            call.send({"done": is_whole})
            call.receive()


def _described(name: str | None, values: Values) -> _Written:
    """Infers a column's type. One that passes through keeps its input type, which pandas may lack, as it does uuid."""
    try:
        guess = inference.guess(values, str(name))
    except UnfitValue as fault:
        return _Written(name, values, fault=fault)
    # In an empty table, the script may have converted the column to floats on purpose.
    is_new = guess.own == "double precision" and storage.count_of(values) == 0
    for given in _seen.get(str(name), {}).values():
        if is_new and given.column.codec.name not in ("real", "numeric"):
            continue
        # numpy turns integers into floats when one of them is NULL.
        if (stored := inference.passed_through(values, guess, given, takes_floats=True)) is not None:
            return _Written(name, values, given.column.type, given._replace(stored=stored))
    return _Written(name, values, guess.form)


def _encoded(
    columns: list[tuple[_Written, TypedColumn]], zone: str
) -> Iterator[tuple[int, tuple[bool, rows.Buffer]]]:
    """Encodes slices of the table on several cores, but only a few slices ahead of the consumer."""
    places = [place for _, place in columns]

    def encode(first: int, some: list[Values]) -> tuple[bool, rows.Buffer]:
        stop = first + storage.count_of(some[0])
        stored = [
            column.passed.stored[first:stop]
            if column.passed and column.passed.column.form == place.form
            else storage.store(values, place, zone, first)
            for (column, place), values in zip(columns, some, strict=True)
        ]
        return copy_block(places, stored, True)

    waiting: deque[tuple[int, Future[tuple[bool, rows.Buffer]]]] = deque()
    threads, first = min(pa.cpu_count(), _MOST_THREADS), 0
    with ThreadPoolExecutor(threads) as pool:
        for some in storage.slices([column.values for column, _ in columns]):
            waiting.append((storage.count_of(some[0]), pool.submit(encode, first, some)))
            first += waiting[-1][0]
            if len(waiting) > threads:
                count, block = waiting.popleft()
                yield count, block.result()
        yield from ((count, block.result()) for count, block in waiting)


def _columns_of(data: Any) -> list[tuple[str | None, Values]]:
    """The names and values of a table's columns. A name is None where pandas has only numbered the column."""
    if (table := dataframes.as_arrow(data)) is not None:
        return list(zip(table.column_names, dataframes.columns_of(table), strict=True))
    if isinstance(data, pd.Series):
        data = data.to_frame()
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"a table must be a pandas DataFrame, and this is of type {type(data).__name__}")
    # A named index, as groupby gives, is data.
    columns = [level for level in dataframes.index_columns(data) if level[0]]
    columns += zip(dataframes.names_of(data.columns), dataframes.columns_of(data), strict=True)
    return [(name, storage.simplified(values)) for name, values in columns]
