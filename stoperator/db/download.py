"""A query's result as Arrow or pandas data, by binary COPY."""

from __future__ import annotations

from contextlib import closing
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

import pyarrow as pa
from psycopg import sql

from stoperator.db.connection import Connect, Connection
from stoperator.db.copy import copy_out
from stoperator.db.describe import query_columns
from stoperator.db.parallel_export import ParallelExport
from stoperator.db.settings import EXACT_TEXT, UTF8, settings, statement_seconds
from stoperator.errors import Cancelled, translated_errors
from stoperator.guest.codec import rows
from stoperator.guest.codec.buffers import TEXT
from stoperator.guest.codec.types import TypedColumn

if TYPE_CHECKING:
    import pandas as pd

# A cast to text would not do: inet's adds a mask. IS NULL would not do: it holds for a row of NULLs.
_PRINTED = "CASE WHEN num_nulls({0}) = 0 THEN concat({0}) END"


def to_arrow(connection: Connection, query: str | sql.Composable, connect: Connect | None = None) -> pa.Table:
    from stoperator.guest.codec import dataframes

    return dataframes.FORMATS["arrow"].convert(*download(connection, query, connect))


def to_pandas(
    connection: Connection, query: str | sql.Composable, connect: Connect | None = None
) -> pd.DataFrame:
    from stoperator.guest.codec import dataframes

    frame: pd.DataFrame = dataframes.FORMATS["pandas"].convert(*download(connection, query, connect))
    return frame.set_axis(list(frame.columns), axis=1)


def download(
    connection: Connection, query: str | sql.Composable, connect: Connect | None = None
) -> tuple[list[TypedColumn], list[pa.Array]]:
    """Runs `query` once, and gives its columns with all their values, as the codec stores them.

    With `connect`, a large table may be read over further connections.
    """
    with translated_errors(), settings(connection, UTF8):
        text = (query if isinstance(query, str) else query.as_string(connection)).rstrip("; \t\r\n")
        columns = query_columns(connection, text)
        wires = [column.codec.wire for column in columns]
        if TEXT in wires:
            names = [f"c{n}" for n in range(len(wires))]
            sent = [
                _PRINTED.format(name) if wire == TEXT else name
                for name, wire in zip(names, wires, strict=True)
            ]
            text = f"WITH result({', '.join(names)}) AS ({text}\n) SELECT {', '.join(sent)} FROM result"
        with settings(connection, EXACT_TEXT if TEXT in wires else {}):
            return columns, rows.joined(
                _in_parallel(connection, connect, text, wires) or _read(connection, text, wires)
            )


def _read(connection: Connection, query: str, wires: list[pa.DataType]) -> list[list[pa.Array]]:
    with closing(copy_out(connection, f"COPY ({query}\n) TO STDOUT (FORMAT binary)")) as blocks:
        return rows.decode_stream(blocks, wires)


def _in_parallel(
    connection: Connection, connect: Connect | None, query: str, wires: list[pa.DataType]
) -> list[list[pa.Array]] | None:
    parts: dict[int, list[list[pa.Array]]] = {}
    ending: SimpleQueue[Exception | None] = SimpleQueue()

    def read_part(other: Connection, number: int, part: str) -> None:
        parts[number] = _read(other, part, wires)

    with closing(ParallelExport(connection, connect, query)) as export:
        if not export.is_worthwhile:
            return None
        with connection.transaction():
            if not export.open(while_loading=False):
                return None
        export.start(read_part, lambda _, error: ending.put(error))
        try:
            error = ending.get(timeout=statement_seconds(connection) or None)
        except Empty:
            error = Cancelled("canceling statement due to statement timeout")
        if error:
            raise error
    return [piece for number in sorted(parts) for piece in parts[number]]
