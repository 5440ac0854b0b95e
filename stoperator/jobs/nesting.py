"""A job task. The inner job has a run of its own, with its own lock, project folder and /tmp."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stoperator.db.connection import Connection
from stoperator.errors import InvalidJob, TimeLimitExceeded
from stoperator.jobs.definition import Definition, Task
from stoperator.jobs.parameters import substituted
from stoperator.jobs.step import DEFAULT_TIMEOUT

_EARLIER_RUN = """
    SELECT state, started_at = (SELECT max(started_at) FROM sto.job_runs WHERE job_id = %(job)s)
    FROM sto.job_runs
    WHERE job_id = %(job)s AND parent_task = %(task)s
        AND parent_run_id IN (SELECT run_id FROM sto.job_runs WHERE first_run_id = %(first)s)
    ORDER BY started_at DESC LIMIT 1"""


@dataclass(frozen=True)
class Outer:
    """The job task that a run belongs to."""

    run_id: str | None
    task: Task
    # From the outermost job inwards.
    jobs: tuple[Definition, ...]
    deadline: float | None

    @classmethod
    def of(cls, run_id: str | None, job: Definition, task: Task, outer: Outer | None) -> Outer:
        timeout = task.get("timeout")
        return cls(
            run_id, task, (*(outer.jobs if outer else ()), job), timeout and time.monotonic() + timeout
        )

    def refuse_cycle(self, inner: Definition) -> None:
        if any((job.project, job.name.lower()) == (inner.project, inner.name.lower()) for job in self.jobs):
            circle = " runs ".join(job.name for job in (*self.jobs, inner))
            raise InvalidJob(f"job {inner.name} would run itself: {circle}", hint="Take one job task out.")

    def bounding(self, inner: Task) -> Task:
        """With the time that is left, and with the job task's size unless it has its own."""
        keys = {key: self.task.get(key) for key in ("memory", "cores") if key in self.task.keys} | dict(
            inner.keys
        )
        if self.deadline is not None:
            if (left := round(self.deadline - time.monotonic(), 2)) <= 0:
                raise TimeLimitExceeded(
                    f"task {self.task.name} of job {self.jobs[-1].name} has used up its timeout",
                    hint="Give it a longer one.",
                )
            if left < keys.get("timeout", DEFAULT_TIMEOUT):
                keys["timeout"] = left
        return replace(inner, keys=keys)


def inner_parameters(task: Task, texts: Mapping[str, str], inner: Definition) -> dict[str, str]:
    """Those that the task gives, and the outer run's of the same names."""
    shared = {name: text for name, text in texts.items() if name in inner.parameters}
    return shared | {name: substituted(word, texts) for name, word in task.get("parameters", {}).items()}


def mode_of_inner_run(connection: Connection, first_run_id: str, task: Task, inner: Definition) -> str | None:
    """None if it has succeeded already, as when the runner died just after it."""
    earlier = connection.execute(_EARLIER_RUN, {"job": inner.id, "task": task.name, "first": first_run_id})
    for state, is_latest in earlier:
        if state == "succeeded":
            return None
        if is_latest:
            return "resume"
    [(mode,)] = connection.execute("SELECT mode FROM sto.job_runs WHERE run_id = %s", [first_run_id])
    return str(mode)
