"""An sql task: statements, of which the last may be a query for `into`."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from stoperator.db.publish import staged
from stoperator.db.rows import WrittenTable
from stoperator.errors import from_psycopg
from stoperator.jobs.statements import Statement, split
from stoperator.jobs.step import Step

_SHOWN_CHARACTERS = 300
# A table that is created or truncated gets a new file, so the rows of a file that was there before were appended.
_FILES = (
    "SELECT ARRAY(SELECT relfilenode FROM pg_catalog.pg_class WHERE relkind = 'r' AND relpersistence <> 't')"
)
_HAS_APPENDED = """
    SELECT NOT current_setting('track_counts')::boolean OR EXISTS (
        SELECT FROM pg_catalog.pg_class
        WHERE relfilenode IN (SELECT unnest(%s::oid[])) AND relnamespace <> 'sto'::regnamespace
            AND pg_stat_get_xact_tuples_inserted(oid) > 0)"""


@contextmanager
def work(step: Step) -> Iterator[list[WrittenTable]]:
    """Its transaction stays open while the table is published."""
    statements = split(step.task.get("sql"))
    query = statements.pop() if step.task.get("into") else None
    target = query and step.target()
    with step.connection.transaction():
        [(files,)] = step.connection.execute(_FILES)
        for statement in statements:
            with quoting(statement):
                step.job_log.append(f"{step.execute(statement).statusmessage}\n")
        tables = []
        if query and target:
            with quoting(query):
                tables.append(staged(step.connection, step.stage(query), target))
        if statements or (query and query.words[0] == "with"):
            [(step.has_appended,)] = step.connection.execute(_HAS_APPENDED, [files])
        yield tables


@contextmanager
def quoting(statement: Statement) -> Iterator[None]:
    """An error says which statement it was."""
    try:
        yield
    except psycopg.Error as error:
        ours, text = from_psycopg(error), " ".join(str(statement).split())
        shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
        ours.detail = "\n".join(filter(None, [f"In: {shown}", ours.detail]))
        raise ours from None
