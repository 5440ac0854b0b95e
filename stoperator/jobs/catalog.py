"""Jobs as the database keeps them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from psycopg.rows import dict_row

from stoperator.db.connection import Connection
from stoperator.db.names import quoted
from stoperator.errors import InvalidJob, UndefinedObject
from stoperator.jobs import keys
from stoperator.jobs.definition import Definition, Task, definition_of, job_keys, task_of
from stoperator.jobs.values import at


def store(connection: Connection, job: Definition, replacing: bool) -> Definition:
    """Gives it with its id, and with its project spelled as the schema is."""
    document = {key: getattr(job, key) for key in keys.JOB} | {
        "parameters": {name: parameter._asdict() for name, parameter in job.parameters.items()},
        "tasks": [{"kind": task.kind, "definition": task.keys} for task in job.tasks],
    }
    with connection.transaction():
        [(job_id,)] = connection.execute(
            "SELECT sto._store_job(sto._ticket(), %s, %s)::text",
            [json.dumps(document, ensure_ascii=False), replacing],
        )
        for task in job.tasks:
            for name, content in task.files.items():
                connection.execute(
                    "SELECT sto._store_task_file(sto._ticket(), %s, %s, %s, %b)",
                    [job_id, task.name, name, content],
                )
        stored = replace(in_project(connection, job), id=job_id)
        refuse_cycles(connection, stored)
    return stored


def in_project(connection: Connection, job: Definition) -> Definition:
    [(schema,)] = connection.execute("SELECT sto._schema_named(%s)", [job.project])
    if schema is None:
        raise UndefinedObject(
            f"there is no schema {job.project!r} to be the job's project", hint="Make it with CREATE SCHEMA."
        )
    return replace(job, project=schema)


def named(connection: Connection, name: str) -> Definition:
    [(job_id,)] = connection.execute("SELECT sto._job_named(%s)::text", [name])
    return load(connection, job_id)


def nested_name(project: str, name: str) -> str:
    """A job task's bare name is in its own job's project."""
    return name if "." in name else f"{project if project.islower() else quoted(project)}.{name}"


def load(connection: Connection, job_id: str) -> Definition:
    """The connection is idle, so that a job is never read half before and half after it is replaced."""
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        files: dict[str, dict[str, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        query = "SELECT task, file_name, content FROM sto._task_files(sto._ticket(), %s)"
        for task, name, content in connection.execute(query, [job_id], binary=True):
            files[task][name] += content
        query = f"SELECT {', '.join(keys.JOB)} FROM sto.jobs WHERE job_id = %s"
        [job] = connection.cursor(row_factory=dict_row).execute(query, [job_id])
        query = "SELECT name, definition FROM sto.tasks WHERE job_id = %s ORDER BY position"
        tasks = connection.execute(query, [job_id]).fetchall()
    # Checked where they are followed, so that a job opens even if its schedule is no longer accepted.
    timing = {key: job.pop(key) for key in ("schedule", "timezone")}
    # Checked anew, since any author can store anything.
    with at(prefix=f"job {job['name']}: "):
        checked = [
            replace(task_of(given), files={file: bytes(content) for file, content in files[name].items()})
            for name, given in tasks
        ]
        return replace(definition_of(job_keys(job), checked), id=job_id, **timing)


def require_owner(connection: Connection, job: Definition) -> None:
    """For a check or a preview of a stored job, whose SQL reaches the database as that of a run does."""
    if job.id:
        connection.execute("SELECT sto._require_own_job(sto._ticket(), %s)", [job.id])


def require_script_grants(connection: Connection, task: Task) -> None:
    connection.execute(
        "SELECT sto._check_script_grants(sto._current_role(), %s, %s)",
        [task.kind, json.dumps(task.keys, ensure_ascii=False)],
    )


def refuse_cycles(connection: Connection, job: Definition) -> None:
    """`job` counts in place of any stored one of its name."""
    nested: dict[tuple[str, str], list[str]] = defaultdict(list)
    for project, name, written in connection.execute(
        "SELECT project, lower(job), definition->>'job' FROM sto.tasks WHERE kind = 'job' AND definition->>'job' <> ''"
    ):
        nested[project, name].append(written)
    start = (job.project, job.name.lower())
    nested[start] = [task.get("job") for task in job.tasks if task.kind == "job"]

    def below(outer: tuple[str, str]) -> Iterator[tuple[str, str]]:
        for written in nested.pop(outer, ()):
            project, _, name = nested_name(outer[0], written).rpartition(".")
            [(schema,)] = connection.execute("SELECT sto._schema_named(%s)", [project])
            yield schema or project, name.lower()

    paths = [[start]]
    while paths:
        path = paths.pop()
        for inner in below(path[-1]):
            if inner == start:
                circle = " runs ".join(name for _, name in [*path, inner])
                raise InvalidJob(f"job {job.name} would run itself: {circle}", hint="Take one job task out.")
            paths.append([*path, inner])
