"""Jobs, from Python. stoperator.jobs needs Unix, so it is imported late, and this module loads on Windows too."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pandas as pd

from stoperator.admin.connection import value
from stoperator.api.base_context import BaseContext, with_operator
from stoperator.checks import FilePath, require_unix
from stoperator.db.connection import Connection
from stoperator.db.download import to_pandas

if TYPE_CHECKING:
    from stoperator.jobs.definition import JobDefinition, TaskDefinition
    from stoperator.jobs.host import JobHost
    from stoperator.jobs.runner import JobRun


class TaskPreview(NamedTuple):
    # The sample of each table that the task would write.
    tables: dict[str, pd.DataFrame]
    job_log: str
    error_log: str
    # Why it was not run, if it was not.
    skipped: str | None


class Job:
    """A pipeline of tasks. Its keywords, and those of `add_task`, are the keys of a job's TOML file.

    It runs in sessions of its own, so it sees neither the context's temporary tables nor its open transaction.

    >>> job = Job("count", parameters={"least": 1})
    >>> job = job.add_task("ids", sql="SELECT id FROM barrier WHERE id >= :least", into="ids")
    >>> job.check()
    >>> job.preview(rows=5)["ids"].tables["ids"].shape
    (1, 1)
    >>> job.execute({"least": 2}).tasks[0].rows
    {'ids': 0}
    >>> drop_job("count")
    True
    """

    def __init__(self, name: str, *, ctx: BaseContext | None = None, **settings: Any) -> None:
        _require_unix()
        from stoperator.jobs.parser import job_of

        self._job = job_of({"name": name, **settings})
        self._tasks: list[TaskDefinition] = []
        self._context = ctx

    @classmethod
    def from_file(cls, path: FilePath, *, ctx: BaseContext | None = None) -> Self:
        """The job that a TOML file defines."""
        _require_unix()
        from stoperator.jobs.parser import read_job

        read = read_job(Path(path).expanduser())
        job = cls(read.name, ctx=ctx)
        job._job, job._tasks = read, list(read.tasks)
        return job

    def add_task(self, name: str, **settings: Any) -> Self:
        """Add a task, and give the job. Its files are read now, relative to the working folder."""
        from stoperator.jobs.parser import local_task

        self._tasks.append(local_task({"name": name, **settings}, len(self._tasks), Path.cwd()))
        return self

    def create(self, replace: bool = False) -> None:
        """Store it in the catalog, where `run_job`, the command line and workers find it."""
        self._store(replace, to_run=False)

    def execute(
        self,
        parameters: Mapping[str, object] | None = None,
        *,
        resume: bool = False,
        restart: bool = False,
        task: str | None = None,
    ) -> JobRun:
        """Store it, in place of any job of yours with this name, and run it here. A task's failure raises JobFailed."""
        self._store(replacing=True, to_run=True)
        name = f"{self._job.project}.{self._job.name}"
        return run_job(name, parameters, resume=resume, restart=restart, task=task, ctx=self._context)

    def check(self) -> None:
        """Raise InvalidJob with all the mistakes that show without running anything."""
        from stoperator.jobs import dry_run

        dry_run.check(_host(self._context), self._definition()).raise_mistakes()

    def preview(
        self, rows: int = 100, parameters: Mapping[str, object] | None = None
    ) -> dict[str, TaskPreview]:
        """Run it on a sample, change nothing, and give what each task made."""
        from stoperator.jobs import dry_run

        previews = {}

        def keep(connection: Connection, task: dry_run.PreviewedTask) -> None:
            tables = {
                table.name: to_pandas(connection, f"SELECT * FROM {table.relation}") for table in task.tables
            }
            previews[task.name] = TaskPreview(tables, task.job_log, task.error_log, task.skipped)

        dry_run.preview(_host(self._context), self._definition(), parameters or {}, rows, keep)
        return previews

    def _store(self, replacing: bool, to_run: bool) -> None:
        from stoperator.jobs import catalog

        job = self._definition()
        with _host(self._context).session() as connection:
            catalog.create(connection, job, replacing, to_run)

    def _definition(self) -> JobDefinition:
        from stoperator.jobs.parser import with_tasks

        return with_tasks(self._job, self._tasks)

    def __repr__(self) -> str:
        return f"<Job {self._job.name}: {', '.join(task.name for task in self._tasks) or 'no tasks'}>"


def run_job(
    name: str,
    parameters: Mapping[str, object] | None = None,
    *,
    resume: bool = False,
    restart: bool = False,
    task: str | None = None,
    network: bool = False,
    read_folders: Sequence[FilePath] = (),
    write_folders: Sequence[FilePath] = (),
    secrets: Sequence[str] = (),
    ctx: BaseContext | None = None,
) -> JobRun:
    """Run a stored job here, or only one `task` of it.

    The last four grant what it asks for, if it was created on another machine.

    >>> Job("one").add_task("one", sql="SELECT 1 AS n", into="one").create()
    >>> [task.name for task in run_job("one").tasks]
    ['one']
    >>> drop_job("one")
    True
    """
    _require_unix()
    from stoperator.jobs import runner

    host = _host(ctx, network, read_folders, write_folders, secrets)
    return runner.run_job(host, name, parameters or {}, resume=resume, restart=restart, task=task)


def submit_job(
    name: str,
    parameters: Mapping[str, object] | None = None,
    *,
    resume: bool = False,
    restart: bool = False,
    task: str | None = None,
    ctx: BaseContext | None = None,
) -> str:
    """Queue a run for a worker, and give its id in `sto.job_runs`.

    >>> Job("later").add_task("one", sql="SELECT 1").create()
    >>> cancel_run(submit_job("later"))
    True
    """
    given = json.dumps(dict(parameters or {}), ensure_ascii=False, default=str)
    return str(_value(ctx, "SELECT sto.submit_job(%s, %s, %s, %s, %s)", name, given, resume, restart, task))


def pause_job(name: str, *, ctx: BaseContext | None = None) -> bool:
    """Keep workers from starting a job, until `resume_job`. False if it was paused already.

    >>> Job("resting", schedule="@daily").add_task("one", sql="SELECT 1").create()
    >>> pause_job("resting")
    True
    """
    return bool(_value(ctx, "SELECT sto.pause_job(%s)", name))


def resume_job(name: str, *, ctx: BaseContext | None = None) -> bool:
    """End a job's pause. False if it had none. To go on with a failed run, use `run_job(name, resume=True)`.

    >>> Job("awake", schedule="@daily").add_task("one", sql="SELECT 1").create()
    >>> resume_job("awake")
    False
    """
    return bool(_value(ctx, "SELECT sto.resume_job(%s)", name))


def grant_job(name: str, role: str, *, ctx: BaseContext | None = None) -> None:
    """Let a role submit a job, and do nothing else with it.

    >>> Job("shared").add_task("one", sql="SELECT 1").create()
    >>> grant_job("shared", "sto_user")
    """
    _value(ctx, "SELECT sto.grant_job(%s, %s)", name, role)


def revoke_job(name: str, role: str, *, ctx: BaseContext | None = None) -> None:
    """Undo `grant_job`.

    >>> Job("private").add_task("one", sql="SELECT 1").create()
    >>> revoke_job("private", "sto_user")
    """
    _value(ctx, "SELECT sto.revoke_job(%s, %s)", name, role)


def _value(ctx: BaseContext | None, query: str, *parameters: object) -> object:
    with with_operator(ctx).session() as session:
        return value(session, query, *parameters)


def drop_job(name: str, if_exists: bool = False, *, ctx: BaseContext | None = None) -> bool:
    """Drop a job with its runs and its project folder, and say whether it existed. Its tables stay.

    >>> drop_job("absent", if_exists=True)
    False
    """
    _require_unix()
    from stoperator.jobs import catalog

    with with_operator(ctx).session() as session:
        return catalog.drop(session, name, if_exists)


def _require_unix() -> None:
    require_unix("a job", "Run it on a Linux machine, or in WSL.")


def _host(
    ctx: BaseContext | None,
    network: bool = False,
    read_folders: Sequence[FilePath] = (),
    write_folders: Sequence[FilePath] = (),
    secrets: Sequence[str] = (),
) -> JobHost:
    from stoperator.jobs.grants import Grants
    from stoperator.jobs.host import JobHost

    grants = Grants.of(network, read_folders, write_folders, secrets)
    context = with_operator(ctx)
    placement = None if context.placement.runs_in_database else context.placement
    return JobHost(context.open_session, placement, grants.resolved())
