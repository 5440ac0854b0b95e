"""`stoperator job`: pipelines of SQL and scripts."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from stoperator.cli.job_options import (
    HostOptions,
    JobName,
    JobNameOrFile,
    JobParameters,
    definition_named,
    is_file,
    parameters_of,
    with_host_options,
)
from stoperator.cli.options import FormatOption, OutputFormat, Url, option
from stoperator.errors import InvalidOption
from stoperator.terminal import say

job = typer.Typer(help="Define, check and run pipelines of SQL and scripts.", no_args_is_help=True)

Resume = Annotated[bool, typer.Option("--resume", help="Go on from the task that failed.")]
Restart = Annotated[
    bool, typer.Option("--restart", help="Run every task, although the failed run appended rows.")
]
OnlyTask = Annotated[str | None, option("NAME", "Run only this task.")]
Role = Annotated[str, typer.Argument(metavar="ROLE", help="The role's name.")]

_LISTING = """(
    SELECT project, name, tasks, schedule,
        CASE WHEN is_paused THEN 'paused' WHEN is_overdue THEN 'overdue' ELSE next_run_at::timestamp::text END AS next_run,
        date_trunc('second', last_run)::timestamp AS last_run, state, owner, array_to_string(tags, ',') AS tags, description
    FROM ({jobs}) AS jobs
    WHERE tags @> {tags}::text[] AND project = coalesce(sto._schema_named({project}), {project}, project)
    ORDER BY project, name)"""


@job.command(no_args_is_help=True)
def create(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The job's TOML file.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace your job of that name.")] = False,
    url: Url = None,
) -> None:
    """Store a job in the database, with its scripts."""
    from stoperator.jobs import catalog
    from stoperator.jobs.parser import read_job

    definition = read_job(file)
    with HostOptions(url=url).host().session() as connection:
        stored = catalog.create(connection, definition, replace)
    say(f"Stored job {stored.full_name}: {', '.join(task.name for task in stored.tasks)}.")


@job.command(no_args_is_help=True)
@with_host_options()
def run(
    options: HostOptions,
    name: JobName,
    parameter: JobParameters = None,
    resume: Resume = False,
    restart: Restart = False,
    task: OnlyTask = None,
) -> None:
    """Run a stored job on this machine, and wait for it."""
    from stoperator.cli.job_report import print_task_run
    from stoperator.jobs.runner import run_job

    if is_file(name):
        raise InvalidOption(
            "a job is run by its name, not from its file",
            hint=f"Store it first: stoperator job create --replace {shlex.quote(name)}",
        )
    host = options.host()
    done = run_job(
        host,
        name,
        parameters_of(parameter),
        resume=resume,
        restart=restart,
        task=task,
        on_task=print_task_run,
    )
    say(f"Job {name} succeeded. `stoperator runs {done.run_id[:8]}` shows its logs.")


@job.command(no_args_is_help=True)
def submit(
    name: JobName,
    parameter: JobParameters = None,
    resume: Resume = False,
    restart: Restart = False,
    task: OnlyTask = None,
    url: Url = None,
) -> None:
    """Queue a run for a worker, and print its id."""
    given = json.dumps(parameters_of(parameter), ensure_ascii=False)
    print(_value(url, "SELECT sto.submit_job(%s, %s, %s, %s, %s)", name, given, resume, restart, task))


@job.command(no_args_is_help=True)
def pause(name: JobName, url: Url = None) -> None:
    """Keep workers from starting a job. A run that has started goes on."""
    has_changed = _value(url, "SELECT sto.pause_job(%s)", name)
    say(f"Paused job {name}." if has_changed else f"Job {name} is paused already.")


@job.command(no_args_is_help=True)
def resume(name: JobName, url: Url = None) -> None:
    """End a job's pause. To go on with a failed run, use `job run --resume`."""
    has_changed = _value(url, "SELECT sto.resume_job(%s)", name)
    unpaused = f"Job {name} is not paused. To go on with a failed run, use `job run --resume`."
    say(f"Resumed job {name}." if has_changed else unpaused)


@job.command(no_args_is_help=True)
def grant(name: JobName, role: Role, url: Url = None) -> None:
    """Let a role submit a job, and do nothing else with it."""
    _value(url, "SELECT sto.grant_job(%s, %s)", name, role)
    say(f"{role} may submit job {name}.")


@job.command(no_args_is_help=True)
def revoke(name: JobName, role: Role, url: Url = None) -> None:
    """Undo `job grant`."""
    _value(url, "SELECT sto.revoke_job(%s, %s)", name, role)
    say(f"{role} has no grant to submit job {name}.")


def _value(url: str | None, query: str, *parameters: object) -> object:
    from stoperator.admin.connection import value

    with HostOptions(url=url).host().session() as connection:
        return value(connection, query, *parameters)


@job.command(no_args_is_help=True)
@with_host_options(without="write_folder")
def preview(
    options: HostOptions,
    name_or_file: JobNameOrFile,
    rows: Annotated[int, typer.Option(min=1, help="How many to take of each table, query or file.")] = 100,
    parameter: JobParameters = None,
) -> None:
    """Run a job on a sample and show what each task makes. No table and no project folder changes."""
    from stoperator.cli.job_report import print_previewed
    from stoperator.jobs.dry_run import preview

    host = options.host()
    preview(host, definition_named(host, name_or_file), parameters_of(parameter), rows, print_previewed)
    print("Nothing was changed.")


@job.command(no_args_is_help=True)
@with_host_options(without="placement")
def check(options: HostOptions, name_or_file: JobNameOrFile) -> None:
    """Find a job's mistakes without running anything."""
    from stoperator.jobs.dry_run import check

    host = options.host()
    definition = definition_named(host, name_or_file)
    findings = check(host, definition)
    findings.raise_mistakes()
    say(f"Found no mistake in job {definition.full_name}.")
    if findings.unchecked:
        names = ", ".join(findings.unchecked)
        say(f"Only a run makes what these tasks use, so `job preview` can tell more: {names}.")


@job.command(no_args_is_help=True)
def describe(name_or_file: JobNameOrFile, url: Url = None) -> None:
    """Show a job's tasks, parameters, script arguments and latest runs."""
    from stoperator.cli.job_report import print_definition, print_history
    from stoperator.jobs.parser import read_job

    if is_file(name_or_file):
        print_definition(read_job(Path(name_or_file)))
        return
    host = HostOptions(url=url).host()
    definition = definition_named(host, name_or_file)
    print_definition(definition)
    with host.session() as connection:
        print_history(connection, definition)


@job.command("list")
def list_jobs(
    project: Annotated[str | None, option("SCHEMA", "Only this project's.")] = None,
    tag: Annotated[list[str] | None, option("TAG", "Only those with this tag. Repeatable.", "--tag")] = None,
    format: FormatOption = OutputFormat.table,
    url: Url = None,
) -> None:
    """List your jobs."""
    from psycopg import sql

    from stoperator.cli.output import print_rows
    from stoperator.jobs.listing import JOBS

    with HostOptions(url=url).host().session() as connection:
        listing = sql.SQL(_LISTING).format(jobs=sql.SQL(JOBS), tags=tag or [], project=project)
        print_rows(connection, listing.as_string(connection), format)


@job.command(no_args_is_help=True)
def drop(
    name: JobName,
    if_exists: Annotated[bool, typer.Option("--if-exists", help="A missing job is no error.")] = False,
    url: Url = None,
) -> None:
    """Drop a job, with its runs and its project folder. Its tables stay."""
    from stoperator.jobs import catalog

    with HostOptions(url=url).host().session() as connection:
        existed = catalog.drop(connection, name, if_exists)
    say(f"Dropped job {name}." if existed else f"You have no job {name}.")


@job.command()
def templates() -> None:
    """List the working examples that `job new` starts from."""
    from stoperator.jobs.templates import templates

    for name, description in templates().items():
        print(f"{name:<17}{description}")


@job.command(no_args_is_help=True)
def new(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FOLDER]", help="Where to put it. It names the job too. Default: the template's name."
        ),
    ] = None,
    template: Annotated[str, option("NAME", "One of `job templates`. Default: transform.")] = "transform",
) -> None:
    """Start a job from a working example."""
    from stoperator.jobs.templates import new_job

    folder = folder or Path(template)
    file, name = shlex.quote(str(new_job(folder, template))), shlex.quote(folder.resolve().name)
    steps = [f"preview {file}", f"create {file}", f"run {name}"]
    say("\n  stoperator job ".join([f"Wrote {file}. Next:", *steps]))
