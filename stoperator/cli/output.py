"""Results on standard output: a table or a list of facts for people, or CSV or JSON for programs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO

from rich.cells import cell_len

from stoperator.cli.options import OutputFormat
from stoperator.db.connection import Connection
from stoperator.db.copy import copy_out
from stoperator.db.first_rows import ShownColumn, first_rows
from stoperator.db.settings import EXACT_TEXT, settings
from stoperator.terminal import on_one_line, printable, say

TABLE_ROWS = 100
CELL_CHARACTERS = 120
_BLOCK_BYTES = 1 << 20


def print_rows(connection: Connection, relation: str, format: OutputFormat) -> None:
    """`relation` is a table's name or a query in brackets. It is read more than once."""
    printer = RowPrinter(connection, format, write)
    printer.add(relation)
    printer.end()


@contextmanager
def printing_on_success(connection: Connection, format: OutputFormat) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes relations. Their rows are printed when the block ends, unless it raises."""
    with SpooledTemporaryFile(_BLOCK_BYTES) as held:
        printer = RowPrinter(connection, format, partial(_hold, held))
        yield printer.add
        printer.end()
        held.seek(0)
        # Whole lines, so that no character is cut in two.
        write(iter(lambda: held.read(_BLOCK_BYTES) + held.readline(), b""))


def _hold(file: IO[bytes], blocks: Iterable[bytes]) -> None:
    # writelines would keep them all in memory before it moves to the disk.
    for block in blocks:
        file.write(block)


class RowPrinter:
    """Prints one or more relations with the same columns as one."""

    def __init__(
        self, connection: Connection, format: OutputFormat, out: Callable[[Iterable[bytes]], None]
    ) -> None:
        self._connection, self._format, self._out = connection, format, out
        self._has_begun = False
        self._columns: list[ShownColumn] = []
        self._first_rows: list[Sequence[str]] = []
        self._count = 0

    def add(self, relation: str) -> None:
        with settings(self._connection, EXACT_TEXT):
            if self._format is OutputFormat.table:
                self._keep_first_rows(relation)
            elif self._format is OutputFormat.csv:
                statement = f"COPY (SELECT * FROM {relation} AS r) TO STDOUT (FORMAT csv, HEADER {not self._has_begun})"
                with closing(copy_out(self._connection, statement)) as blocks:
                    self._out(blocks)
                self._has_begun = True
            else:
                # JSON holds neither control character, so this CSV is each object as it is, a line each.
                objects = f"SELECT translate(row_to_json(r.*)::text, E'\\r\\n', '  ') FROM {relation} AS r"
                statement = f"COPY ({objects}) TO STDOUT (FORMAT csv, DELIMITER E'\\x01', QUOTE E'\\x02')"
                with closing(copy_out(self._connection, statement)) as blocks:
                    self._out(self._as_json_items(blocks))

    def end(self) -> None:
        if self._format is OutputFormat.table:
            table = _table(self._columns, self._first_rows, self._count)
            self._out([table.encode(sys.stdout.encoding, "backslashreplace")])
        elif self._format is OutputFormat.json:
            self._out([b"\n]\n" if self._has_begun else b"[\n]\n"])

    def _as_json_items(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            yield (b",\n" if self._has_begun else b"[\n") + block[:-1].replace(b"\n", b",\n")
            self._has_begun = True

    def _keep_first_rows(self, relation: str) -> None:
        if (room := TABLE_ROWS - len(self._first_rows)) > 0:
            self._columns, rows = first_rows(self._connection, relation, room, CELL_CHARACTERS + 1)
            self._first_rows += [[value or "" for value in row] for row in rows]
        [(count,)] = self._connection.execute(f"SELECT count(*) FROM {relation} AS r")
        self._count += count


def print_facts(facts: Mapping[str, object], indent: str = "") -> None:
    shown = {label: str(value).strip() for label, value in facts.items() if value}
    width = max(map(len, shown), default=0) + 2
    for label, value in shown.items():
        say(f"{indent}{label:<{width}}" + value.replace("\n", "\n" + indent + " " * width))


def write(blocks: Iterable[bytes]) -> None:
    """Byte for byte, unless a terminal would obey the bytes."""
    sys.stdout.flush()
    for block in blocks:
        shown = printable(block.decode(errors="backslashreplace")).encode() if sys.stdout.isatty() else block
        sys.stdout.buffer.write(shown)
        sys.stdout.buffer.flush()


def _table(columns: Sequence[ShownColumn], rows: Sequence[Sequence[str]], total: int) -> str:
    header, *body = [list(map(_cell, row)) for row in [[column.name for column in columns], *rows]]
    widths = [max(map(cell_len, column)) for column in zip(header, *body, strict=True)]
    to_right = [column.is_number for column in columns]

    def line(row: Sequence[str]) -> str:
        return (" " + " | ".join(map(_padded, row, widths, to_right))).rstrip()

    footer = counted(total)
    if total > len(body):
        footer = f"the first {len(body)} of {footer}; --format csv prints all"
    rule = "+".join("-" * (width + 2) for width in widths)
    return "\n".join([line(header), rule, *map(line, body), f"({footer})\n"])


def counted(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def _cell(text: str) -> str:
    cut = text if len(text) <= CELL_CHARACTERS else text[: CELL_CHARACTERS - 3] + "..."
    return on_one_line(cut)


def _padded(cell: str, width: int, to_right: bool) -> str:
    padding = " " * (width - cell_len(cell))
    return padding + cell if to_right else cell + padding
