"""A script task, as `jobs.scripts` takes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from stoperator.jobs import catalog, machine
from stoperator.jobs.parameters import substituted
from stoperator.jobs.scripts.running import run_script
from stoperator.jobs.scripts.task import Logs, ScriptTask, WrittenTable
from stoperator.jobs.step import Step

_PASSED_ON = (
    "script", "command", "returns", "columns_from", "missing_columns", "delimiter", "quotechar",
    "timeout", "cores", "environment", "requirements",
)  # fmt: skip


@contextmanager
def work(step: Step) -> Iterator[list[WrittenTable]]:
    def keep(logs: Logs) -> None:
        step.script_run_id = logs.run_id
        step.job_log.append(logs.stdout)
        step.error_log.append(logs.stderr)

    assert step.folders
    catalog.require_script_grants(step.connection, step.task)
    step.reach.require(machine.asked_by(step.connection, step.task))
    inputs = {name: step.source(source) for name, source in step.task.get("inputs", {}).items()}
    task = replace(
        script_task(step, inputs),
        access=machine.auth_of(step.connection, step.task).access(),
        project_folder=step.folders.project,
        tmp_folder=step.folders.tmp,
    )
    with run_script(step.connection, task, step.site.connect, keep) as result:
        step.folders.check_size(step.connection)
        yield result.tables


def script_task(step: Step, inputs: Mapping[str, str]) -> ScriptTask:
    task = step.task
    [(is_source, is_target)] = step.connection.execute(
        "SELECT sto._may_script(sto._current_role(), 'source'), sto._may_script(sto._current_role(), 'target')"
    )
    return ScriptTask(
        **{key: task.get(key) for key in _PASSED_ON if key in task.keys},
        files=task.files,
        args=[substituted(word, step.texts) for word in task.get("args", ())],
        parameters=step.texts,
        inputs=inputs,
        into=step.target() if task.get("into") else None,
        project=step.job.project,
        reads_any_table=is_source,
        writes_any_table=is_target,
        memory_limit=task.get("memory"),
        tags=step.tags,
        sample_rows=step.sample,
        stand_ins=step.stand_ins,
    )
