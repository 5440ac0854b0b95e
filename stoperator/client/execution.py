"""Runs a Call in a context, or wraps it in a view."""

from __future__ import annotations

import inspect
import warnings
from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from psycopg import sql

from stoperator.client.context import Context
from stoperator.client.progress import progress_bar
from stoperator.client.relation import Relation, of_existing
from stoperator.client.runs import Run
from stoperator.errors import ConflictingArguments, Error
from stoperator.placement.call import Call


def run_now(context: Context, call: Call, on_run: Callable[[Run], None]) -> Relation:
    """Run into a temporary table. `on_run` hears of the run whether it succeeds or fails."""
    with context.session() as session, progress_bar(call.command) as on_progress:
        result = context.temporaries.reserve("TABLE")
        try:
            outcome = context.placement.run_into(session, str(result.table), call, on_progress)
        except Error as error:
            if error.run_id:
                on_run(Run(error.run_id, ctx=context))
            raise
    on_run(Run(outcome.run_id, ctx=context))
    if outcome.warning:
        warnings.warn(outcome.warning, stacklevel=_frames_of_ours() + 1)
    return of_existing(context, result.table)


def _frames_of_ours() -> int:
    """From our caller up, so that a warning names the user's own line."""
    packages = (entry.frame.f_globals.get("__name__", "").split(".")[0] for entry in inspect.stack(0)[1:])
    return len(list(takewhile("stoperator".__eq__, packages)))


def as_view(context: Context, call: Call) -> Relation:
    """A temporary view that runs the script at each read."""
    if context.placement_name != "server":
        raise ConflictingArguments(
            "output_style='VIEW' needs server placement: PostgreSQL runs a view's script itself, "
            f"and under placement={context.placement_name!r} only this program can",
            hint="Leave out output_style, and the script runs once, into a table.",
        )
    query = as_query(context, call)
    with context.session() as session:
        result = context.temporaries.reserve("VIEW", needs=context.temporaries.claim_those_in(query))
        session.execute(f"CREATE VIEW {result.table} AS {query}")
    return of_existing(context, result.table)


def as_query(context: Context, call: Call) -> str:
    """The call as a SELECT. It states the file path and dialect, so no reader's settings change it."""
    with context.session() as session:
        [(columns, file_path, dialect)] = session.execute(
            "SELECT sto.output_columns(%s, %s), sto.file_path(), sto._dialect(NULL)",
            [call.source, call.options.get("returns")],
        )
    given = {name: value for name, value in call.options.items() if value is not None}
    if call.files:
        # Base64 has no backslash, so no setting changes how it is read.
        contents = [
            sql.SQL("decode({}, 'base64')").format(b64encode(content).decode())
            for content in call.files.values()
        ]
        given["files"] = sql.SQL("sto._shipped(ARRAY[{}], ARRAY[{}])").format(
            sql.SQL(", ").join(map(sql.Literal, call.files)), sql.SQL(", ").join(contents)
        )
    stated = replace(call, options={"file_path": file_path, "dialect": dialect} | given)
    query = sql.SQL("SELECT * FROM sto.script({}) AS result({})")
    return query.format(stated.arguments(), sql.SQL(columns)).as_string()
