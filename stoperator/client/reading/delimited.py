"""CSV and TSV."""

from __future__ import annotations

from itertools import islice
from pathlib import Path
from typing import TextIO

from duckdb import DuckDBPyConnection

from stoperator.client.reading.dates import as_dates
from stoperator.client.reading.duck import LONGEST_ROW_BYTES, copy_text, make_room, quoted
from stoperator.client.reading.layout import Layout, find_layout
from stoperator.client.reading.numbers import as_numbers
from stoperator.client.reading.options import Options, spelled
from stoperator.client.reading.values import Column, Reading, as_boolean
from stoperator.errors import InputFileError

HEAD_LINES = 200

PROBLEMS = {
    "MISSING COLUMNS": "has fewer than {} fields",
    "TOO MANY COLUMNS": "has more than {} fields",
    "UNQUOTED VALUE": "has a quote that is not closed, or not doubled",
    "LINE SIZE OVER MAXIMUM": f"is longer than {LONGEST_ROW_BYTES >> 20} MiB",
}


def load_delimited(
    database: DuckDBPyConnection, text: TextIO, spool: Path, options: Options
) -> list[tuple[str, Reading]]:
    """Fill the table `cells`, and say how to read each of the file's columns from it."""
    head = list(islice(text, HEAD_LINES + (options.skip_rows or 0)))
    layout = find_layout(head, options)
    make_room(database, len(layout.names), copy_text(head[layout.lines_before_data :], text, spool))
    _parse(database, spool, layout, options)

    every = [Column(database, name or f"column{n}", f"c{n}") for n, name in enumerate(layout.names, 1)]
    # Spreadsheets add empty columns at the edges.
    columns = [
        column
        for column, name in zip(every, layout.names, strict=True)
        if name or options.header is False or column.first is not None
    ]
    typed = [column for column in columns if not options.keeps_text(column.name)]
    numbers = as_numbers(typed, options.decimal, layout.delimiter)
    readings = {c: numbers.get(c) or as_boolean(c) or as_dates(c, options.date_order) for c in typed}
    return [(column.name, readings.get(column) or column.as_text()) for column in columns]


def _parse(database: DuckDBPyConnection, body: Path, layout: Layout, options: Options) -> None:
    names = [f"c{n}" for n, _ in enumerate(layout.names, 1)]
    database.execute(f"""
        CREATE TABLE cells AS FROM read_csv(
            {quoted(str(body))}, auto_detect = false, header = false,
            columns = {dict.fromkeys(names, "VARCHAR")}, delim = {quoted(layout.delimiter)},
            quote = {quoted(options.quote)}, escape = {quoted(options.quote)},
            max_line_size = {LONGEST_ROW_BYTES}, buffer_size = {LONGEST_ROW_BYTES}, store_rejects = true)
        WHERE {" OR ".join(f"trim({name}) <> ''" for name in names)}
    """)
    # An empty row may have any number of fields.
    blank = quoted(f" \t\n{layout.delimiter}")
    rejected = f"SELECT line, error_type, csv_line FROM reject_errors WHERE trim(csv_line, {blank}) <> ''"
    if found := database.sql(f"{rejected} ORDER BY line LIMIT 1").fetchall():
        [(row, kind, line)] = found
        problem = PROBLEMS.get(kind, "cannot be read").format(len(names))
        raise InputFileError(
            f"row {layout.rows_before_data + row} {problem}: {line.strip()[:80]!r}",
            hint=f"Correct the row. It was read with {spelled('delimiter', layout.delimiter)} "
            f"and {spelled('quote', options.quote)}; an empty quote turns quoting off.",
        )
