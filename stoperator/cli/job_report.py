"""A job, a preview and a job's run, for a person."""

from __future__ import annotations

import json
import sys
from datetime import UTC, datetime

from psycopg import sql

from stoperator.cli.job_logs import print_logs
from stoperator.cli.options import OutputFormat
from stoperator.cli.output import counted, print_facts, print_rows
from stoperator.db.connection import Connection
from stoperator.db.names import match_name
from stoperator.errors import InvalidJob
from stoperator.jobs.definition import JobDefinition
from stoperator.jobs.dry_run import PreviewedTable, PreviewedTask
from stoperator.jobs.runner import TaskRun
from stoperator.jobs.schedule import next_tick
from stoperator.terminal import printable, say

_ERROR_LINES = 10
_HISTORY = """(
    SELECT left(run_id::text, 8) AS run, date_trunc('second', coalesce(started_at, submitted_at))::timestamp AS started,
        state, round(extract(epoch FROM ended_at - started_at), 2) AS seconds, cause, mode, task,
        split_part(error, E'\\n', 1) AS error
    FROM sto.job_runs WHERE job_id = {} ORDER BY submitted_at DESC LIMIT 5)"""


def print_task_run(task: TaskRun) -> None:
    stored = [f"{counted(rows)} into {table}" for table, rows in task.rows.items()]
    took = "done before" if task.seconds is None else f"{task.seconds:.1f} s"
    say(f"{task.name}: {', '.join([*stored, took])}")
    for line in task.error_log.splitlines()[-_ERROR_LINES:]:
        print(f"  {printable(line)}", file=sys.stderr)


def _schedule(schedule: str, timezone: str | None) -> str:
    try:
        return f"{schedule}, next at {next_tick(schedule, timezone, datetime.now(UTC)):%Y-%m-%d %H:%M %Z}"
    except InvalidJob as error:
        return str(error)


def print_definition(job: JobDefinition) -> None:
    parameters = [
        f"{name} ({kind}), " + ("required" if default is None else f"default {default}")
        for name, (kind, default) in job.parameters.items()
    ]
    print_facts(
        {
            "Job": job.name,
            "Project": job.project,
            "Description": job.description,
            "Notes": job.notes,
            "Tags": ", ".join(job.tags),
            "Schedule": job.schedule and _schedule(job.schedule, job.timezone),
            "Notify": ", ".join(job.notify),
            "Parameters": "\n".join(parameters),
        }
    )
    for number, task in enumerate(job.tasks, 1):
        print(f"\n{number}. {task.name}")
        keys = {key: _spelled(value) for key, value in task.given.items() if key != "name"}
        print_facts(keys | task.details(), indent="   ")


def _spelled(value: object) -> str:
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def print_history(connection: Connection, job: JobDefinition) -> None:
    print("\nLatest runs")
    print_rows(connection, sql.SQL(_HISTORY).format(job.id).as_string(connection), OutputFormat.table)


def print_previewed(connection: Connection, task: PreviewedTask) -> None:
    say(f"== {task.name}" + f": not run, since {task.skipped}" * bool(task.skipped))
    print_logs(task.job_log, task.error_log)
    for table in task.tables:
        say(f"Table {table.name}")
        _print_columns(table)
        print_rows(connection, table.relation, OutputFormat.table)
    print(flush=True)


def _print_columns(table: PreviewedTable) -> None:
    inferred = dict(table.inferred)
    if table.declared is None:
        print_facts(inferred, indent="  ")
        return
    compared = {}
    for name, kind in table.declared:
        found = match_name(name, inferred)
        compared[name] = f"declared {kind}, " + (
            f"inferred {inferred.pop(found)}" if found else "NOT PRODUCED"
        )
    print_facts(
        compared | {name: f"NOT DECLARED, inferred {kind}" for name, kind in inferred.items()}, indent="  "
    )
