"""Loads a run's output over the caller's connection, while the scripts still run."""

import json
import select
from collections.abc import Iterator
from typing import Any

import psycopg

from stoperator.engine.records import Record
from stoperator.engine.run import Run
from stoperator.errors import Error

_TICK_SECONDS = 0.1
# libpq may have read an error while it wrote, so a COPY whose rows pause this long is ended to find out.
_QUIET_TICKS = 10


def json_text(record: Record) -> str:
    """Without \\u escapes, which a SQL_ASCII database refuses."""
    return json.dumps(record, ensure_ascii=False)


def load(cursor: psycopg.RawCursor[Any], planned: Record, target: Record, run: Run) -> int:
    if run.failure:
        raise run.failure
    if target["create"]:
        cursor.execute(target["create"])
    chunks = _chunks(run)
    if not target["takes_copy"]:
        [(rows,)] = cursor.execute(
            "SELECT sto._parse_query($1, 'SELECT sto._chunk_text($1)')", [json_text(planned)]
        )
        return sum(
            cursor.execute(f"{target['insert']} {rows}", [chunk]).rowcount for chunk in chunks if chunk
        )
    loaded = 0
    is_interrupted = True
    server = select.poll()
    server.register(cursor.connection.pgconn.socket, select.POLLIN)
    while is_interrupted:
        is_interrupted = False
        with cursor.copy(f"{target['copy']} STDIN {planned['copy_options']}") as copy:
            quiet_ticks = None
            for chunk in chunks:
                copy.write(chunk)
                quiet_ticks = 1 if chunk else quiet_ticks and quiet_ticks + 1
                # libpq reports an error only once the COPY ends. If this was a notice, another COPY goes on.
                if is_interrupted := bool(server.poll(0)) or quiet_ticks == _QUIET_TICKS:
                    break
        loaded += cursor.rowcount
    return loaded


def _chunks(run: Run) -> Iterator[bytes]:
    """Empty ones mark the time while there is no output."""
    start, done = 0, False
    while not done:
        cuts, done = run.output.wait(start, 1, _TICK_SECONDS)
        for stop in cuts or [start]:
            if run.failure:
                raise run.failure
            yield run.output.read(start, stop)
            start = stop


def blame_bad_value(cursor: psycopg.RawCursor[Any], planned: Record, run: Run, error: Error) -> bool:
    """If the load failed on a value that PostgreSQL refuses, make that the run's failure."""
    if cursor.connection.broken:
        return False
    [(is_suspect,)] = cursor.execute("SELECT sto._may_be_bad_value($1, $2)", [error.sqlstate, error.datatype])
    start = 0
    for stop in run.output.wait(0, 0, 0)[0] if is_suspect and run.has_all_input else []:
        chunk = run.output.read(start, stop)
        [(found,)] = cursor.execute("SELECT sto._find_bad_value($1, $2)", [json_text(planned), chunk])
        if found:
            run.blame(start, found["row"], found["column"], found["reason"])
            return True
        start = stop
    return False
