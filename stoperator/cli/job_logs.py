"""A job's run or a task's, as `stoperator runs` shows it."""

import textwrap

from stoperator.cli.output import counted, print_facts
from stoperator.db.run_log import JobRunRecord, TaskRunRecord
from stoperator.terminal import say


def print_job_run(run: JobRunRecord, tasks: list[TaskRunRecord]) -> None:
    facts = {"Run": run["run_id"], "Job": f"{run['project']}.{run['job']}", "Host": run["host"]}
    parameters = "\n".join(f"{name} = {value}" for name, value in (run["parameters"] or {}).items())
    # The task's logs follow, and have the rest.
    cause = {"Error": run["error"].partition("\n")[0]} if run["task"] and run["error"] else {}
    print_facts(
        facts | _outcome(run) | cause | {"Parameters": parameters, "Not notified": run["notify_error"]}
    )
    for task in tasks:
        say(f"\n== {_name(task)}: {task['state']}, as run {str(task['task_run_id'])[:8]}")
        print_logs(task["job_log"], task["error_log"])


def print_task_run(task: TaskRunRecord) -> None:
    facts = {
        "Task": f"{_name(task)} ({task['kind']})",
        "Job": f"{task['project']}.{task['job']}, in its run {task['run_id']}",
        "Tags": ", ".join(task["tags"]),
        "Stored": task["rows"] is not None and counted(task["rows"]),
    }
    print_facts(facts | _outcome(task))
    print()
    print_logs(task["job_log"], task["error_log"])


def _name(task: TaskRunRecord) -> str:
    return task["task"] + f", attempt {task['attempt']}" * (task["attempt"] > 1)


def _outcome(run: JobRunRecord | TaskRunRecord) -> dict[str, object]:
    started, ended = run["started_at"], run["ended_at"]
    return {
        "State": run["state"],
        "Started": started and f"{started:%Y-%m-%d %H:%M:%S %Z}",
        "Took": started and ended and f"{(ended - started).total_seconds():.2f} s",
        "Error": run["error"],
    }


def print_logs(job_log: str | None, error_log: str | None) -> None:
    for title, log in (("Job log", job_log), ("Error log", error_log)):
        if log:
            say(f"{title}:\n{textwrap.indent(log.rstrip(), '  ')}")
