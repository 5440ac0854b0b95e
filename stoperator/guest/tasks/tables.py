"""Whole tables, to and from the runner. R/channel.R speaks the same frames.

A table is named by {input}, which is null for the only input or for the output, or by {project, table}.

    {call: "project", project}              ->  {project}
    {call: "describe", input}               ->  {input, columns: [{name, type, base}]}
    {call: "read", NAME, only, long_floats} ->  {columns}, then {rows} with COPY text, ..., then {done}
    {call: "write", NAME, columns}          ->  {bases}: what each column is stored as, or null to leave it out
      then {rows} with CSV, ..., {done}     ->  {done}; with {done: false} the write is given up

With {done, is_binary} the rows were in COPY's binary format instead.
In place of any reply the runner may send {error: {message, hint}}, which ends the call.
"""

from __future__ import annotations

import fcntl
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import pandas as pd
import pyarrow as pa

from .. import csv_copy, typed
from ..channel import Refusal, frame, read_frame
from ..from_pandas import from_pandas
from . import binary, keeping

_SLICE_BYTES = 1 << 20
_MOST_THREADS = 4

Name = dict[str, Any]


class TableError(ValueError):
    """A table cannot be read or written."""


class Table(NamedTuple):
    columns: list[typed.Column]
    values: pa.Table

    def to_pandas(self) -> pd.DataFrame:
        return typed.to_pandas(self.values, self.columns)[0]


class _Call(NamedTuple):
    requests: BinaryIO
    replies: BinaryIO

    def send(self, header: dict[str, Any], *payload: memoryview) -> None:
        self.requests.write(frame(header, *payload))
        self.requests.flush()

    def receive(self) -> tuple[dict[str, Any], bytes]:
        header, payload = read_frame(self.replies) or ({"error": {"message": "the runner has gone"}}, b"")
        if error := header.get("error"):
            raise _explained(error)
        return header, payload


def _explained(error: dict[str, Any]) -> TableError:
    return TableError("\n".join(filter(None, [error["message"], error.get("hint")])))


@contextmanager
def _call(call: str, **request: Any) -> Iterator[_Call]:
    folder = os.environ["STO_CHANNEL"]
    with open(f"{folder}/turn", "rb") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        with open(f"{folder}/requests", "wb") as requests, open(f"{folder}/replies", "rb") as replies:
            made = _Call(requests, replies)
            made.send({"call": call, **request})
            yield made


def find_project(name: str) -> str:
    with _call("project", project=name) as call:
        return str(call.receive()[0]["project"])


# A query is run once, so that columns which are read one at a time line up.
_inputs: dict[str, Table] = {}


def read_input(name: str | None) -> Table:
    with _call("describe", input=name) as call:
        name = str(call.receive()[0]["input"])
    if name not in _inputs:
        _inputs[name] = read({"input": name})
    return _inputs[name]


def read(name: Name) -> Table:
    with _call("read", **name) as call:
        columns = call.receive()[0]["columns"]
        parts = [typed.parse(b"", columns)]
        while rows := call.receive()[1]:
            parts.append(typed.parse(rows, columns))
    table = Table(columns, pa.concat_tables(parts))
    keeping.remember(name.get("input"), columns, table.values)
    return table


def write(name: Name, data: Any) -> None:
    names, table = _as_arrow(data)
    columns = [
        {"name": given, "type": keeping.type_of(field, values)}
        for given, field, values in zip(names, table.schema, table.columns, strict=True)
    ]
    with _call("write", **name, columns=columns) as call:
        bases = call.receive()[0]["bases"]
        kept = table.select([place for place, base in enumerate(bases) if base])
        bases = list(filter(None, bases))
        stored = binary.stored(kept, bases)
        rows, encode = (kept, csv_copy.encode) if stored is None else (stored, binary.encode)
        is_whole = False
        try:
            for count, text in _encoded(rows, bases, encode) if bases else ():
                call.send({"rows": count}, text)
            is_whole = True
        except pa.ArrowException as error:
            raise TableError(f"the table cannot be written: {error}\nConvert it to plain types.") from None
        finally:
            call.send({"done": is_whole, "is_binary": stored is not None})
            call.receive()


def _encoded(
    table: pa.Table, bases: list[str], encode: Callable[..., memoryview]
) -> Iterator[tuple[int, memoryview]]:
    """On several cores, and only a few slices ahead."""
    waiting: deque[tuple[int, Future[memoryview]]] = deque()
    threads = min(pa.cpu_count(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        for rows in csv_copy.slices(table.to_batches(), _SLICE_BYTES):
            waiting.append((len(rows), pool.submit(encode, rows, bases)))
            if len(waiting) > threads:
                count, text = waiting.popleft()
                yield count, text.result()
        yield from ((count, text.result()) for count, text in waiting)


def _as_arrow(data: Any) -> tuple[list[str | None], pa.Table]:
    """Also gives the columns' names: None where pandas has only numbered them."""
    if isinstance(data, pd.Series):
        data = data.to_frame()
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"a table must be a pandas DataFrame, and this is of type {type(data).__name__}")
    is_numbered = isinstance(data.columns, pd.RangeIndex)
    if isinstance(data.columns, pd.MultiIndex):
        data = data.set_axis(["_".join(filter(None, map(str, parts))) for parts in data.columns], axis=1)
    # A named index, as groupby gives, is data.
    if keys := [name for name in data.index.names if name is not None and name not in data.columns]:
        data = data.reset_index(keys)
    try:
        table = from_pandas(data)
    except Refusal as refusal:
        raise _explained(refusal.outcome) from None
    return [None if is_numbered and name not in keys else str(name) for name in data.columns], table
