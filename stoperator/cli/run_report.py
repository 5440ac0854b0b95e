"""Runs, for a person: the list, and of one run what happened, where the time went, and what the scripts said."""

from collections.abc import Mapping, Sequence

from psycopg import sql

from stoperator.cli.job_logs import print_job_run, print_task_run
from stoperator.cli.options import OutputFormat
from stoperator.cli.output import TABLE_ROWS, print_facts, print_rows
from stoperator.db.connection import Connection
from stoperator.db.run_log import AmpLoad, InstanceRecord, ListedRun, LoggedRun, OpenedRun, RunRecord, name_of
from stoperator.engine.host import size
from stoperator.terminal import say

_BAR_WIDTH = 20
_SLOWEST = 5
_STDERR_INSTANCES = 5
_STDERR_LINES = 40
_LISTED = {
    "run": "text", "started": "timestamp", "state": "text", "seconds": "numeric(12, 2)", "rows_in": "bigint",
    "rows_out": "bigint", "failed": "bigint", "tags": "text", "command": "text",
}  # fmt: skip


def print_list(connection: Connection, runs: list[ListedRun], format: OutputFormat) -> None:
    rows = [
        (
            str(run.id)[: 8 if format is OutputFormat.table else None],
            run.started_at.replace(microsecond=0, tzinfo=None),
            run.state,
            run.seconds,
            run.rows_in,
            run.rows_out,
            run.failed,
            ",".join(run.tags or []),
            run.command,
        )
        for run in runs
    ]
    _print_values(connection, _LISTED, rows, format)


def print_opened(connection: Connection, opened: OpenedRun) -> None:
    if opened.job_run:
        print_job_run(opened.job_run, opened.task_runs)
        return
    for task in opened.task_runs:
        print_task_run(task)
    # A script task's logs say all that its run would.
    if opened.script_run and all(task["kind"] == "operator" for task in opened.task_runs):
        _print_script_run(connection, opened.script_run)


def _print_script_run(connection: Connection, run: LoggedRun) -> None:
    _print_facts(run.record)
    _print_amps(run.amp_loads)
    if failed := run.failed(TABLE_ROWS):
        count = run.record["instances_failed"]
        print("\nFailed" + f", the first {len(failed)} of {count:,}" * (count > len(failed)))
        columns = {"key": "text", "exit_status": "int", "error": "text"}
        _print_values(connection, columns, [(name_of(i), i["exit_status"], i["error"]) for i in failed])
    slowest = run.slowest(_SLOWEST)
    if any(instance["key"] is not None for instance in slowest):
        print("\nSlowest partitions")
        columns = {
            "key": "text",
            "seconds": "numeric(12, 2)",
            "rows_in": "bigint",
            "rows_out": "bigint",
            "memory": "text",
        }
        _print_values(connection, columns, [_cost_of(instance) for instance in slowest])
    _print_stderr(run)


def _cost_of(instance: InstanceRecord) -> tuple[object, ...]:
    seconds = (instance["ended_at"] - instance["started_at"]).total_seconds()
    memory = instance["peak_memory"]
    return (
        instance["key"],
        seconds,
        instance["rows_in"],
        instance["rows_out"],
        size(memory) if memory else None,
    )


def _print_values(
    connection: Connection,
    types: Mapping[str, str],
    rows: Sequence[Sequence[object]],
    format: OutputFormat = OutputFormat.table,
) -> None:
    """PostgreSQL spells the values, as it does for every other command."""
    arrays = sql.SQL(", ").join(
        sql.SQL("{}::{}[]").format([row[place] for row in rows], sql.SQL(kind))
        for place, kind in enumerate(types.values())
    )
    relation = sql.SQL("(SELECT * FROM unnest({}) AS listed({}))").format(arrays, sql.SQL(", ".join(types)))
    print_rows(connection, relation.as_string(connection), format)


def _print_facts(run: RunRecord) -> None:
    ended = run["ended_at"]
    confinement = "unconfined" if run["confined"] is False else "confined"
    facts = {
        "Run": run["run_id"],
        "State": " for ".join(filter(None, [run["state"], run["waiting_for"]])),
        "Error": run["error"],
        "Note": run["note"],
        "Command": run["command"],
        "Source": run["source"],
        "Tags": ", ".join(run["tags"]),
        "Role": run["role"],
        "Where": ": ".join(
            filter(None, [f"{run['placement']} placement, {confinement}", run["unconfined_reason"]])
        ),
        "Python": run["environment"] and f"environment {run['environment']}, lock {run['environment_lock']}",
        "Started": f"{run['started_at']:%Y-%m-%d %H:%M:%S %Z}",
        "Took": ended and f"{(ended - run['started_at']).total_seconds():.2f} s",
        "Waited": run["waited_seconds"] and f"{run['waited_seconds']:.2f} s",
        "Rows": f"{run['rows_in']:,} in, {run['rows_out']:,} out",
        "Instances": f"{run['instances_done']:,} ended, {run['instances_failed']:,} failed",
        "Memory": run["peak_memory"] and f"{size(run['peak_memory'])} at the peak of one instance",
    }
    print_facts(facts)


def _print_amps(loads: list[AmpLoad]) -> None:
    most_seconds = max(load.seconds for load in loads) or 1
    most_rows = max(load.rows_in for load in loads) or 1
    print(f"\n{'AMP':>4}  {'Time':<{_BAR_WIDTH + 12}}Rows in")
    for amp, (seconds, rows) in enumerate(loads):
        print(
            f"{amp:>4}  {_bar(seconds / most_seconds)}{seconds:>8.2f} s  {_bar(rows / most_rows)}{rows:>12,}"
        )


def _bar(share: float) -> str:
    return ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")


def _print_stderr(run: LoggedRun) -> None:
    shown = run.with_stderr(_STDERR_INSTANCES)
    for instance in shown:
        lines = (instance["stderr"] or "").splitlines()
        extent = f", the last {_STDERR_LINES} of {len(lines):,} lines" if len(lines) > _STDERR_LINES else ""
        say(f"\nstderr of {name_of(instance)}{extent}:\n  " + "\n  ".join(lines[-_STDERR_LINES:]))
    if shown and run.stderr_count > len(shown):
        print(f"\nsto.instances has the stderr of {run.stderr_count - len(shown):,} more.")
