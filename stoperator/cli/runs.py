"""`stoperator runs`, `cancel` and `replay`: seeing what ran, stopping it, and running one instance again."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from stoperator.cli.options import OutputFormat, Url
from stoperator.readers.local_files import shipped

_RESULT_TABLE = "pg_temp.stoperator_replay"


class _State(StrEnum):
    waiting = auto()
    running = auto()
    succeeded = auto()
    partial = auto()
    failed = auto()
    cancelled = auto()


def runs(
    run: Annotated[str | None, typer.Argument(help="Show this run: its id, or the start of it.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only runs with this tag. Repeatable.")] = None,
    state: Annotated[_State | None, typer.Option(help="Only runs in this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the latest to list.")] = 20,
    format: Annotated[OutputFormat, typer.Option(help="How to print the list.")] = OutputFormat.table,
    url: Url = None,
) -> None:
    """List your runs and task runs, or show one. That gives its logs, slowest partitions and the load on each AMP."""
    from stoperator.cli.run_report import print_list, print_opened
    from stoperator.cli.session import session
    from stoperator.db.run_log import list_runs, open_run

    with session(url) as connection:
        if run is None:
            listed = list_runs(
                connection, limit=limit, states=[state.value] if state else None, tags=tag or []
            )
            print_list(connection, listed, format)
        else:
            print_opened(connection, open_run(connection, run))


def cancel(
    run: Annotated[str, typer.Argument(help="The run's id, or the start of it.")], url: Url = None
) -> None:
    """Stop a script's run or a job's, wherever it runs."""
    from stoperator.cli.session import session
    from stoperator.db.run_log import cancel

    with session(url) as connection:
        print("The run will stop." if cancel(connection, run) else "The run has ended already.")


def replay(
    run: Annotated[str, typer.Argument(help="The run's id, or the start of it.")],
    key: Annotated[
        str | None,
        typer.Option(help="The partition's key, or the AMP's number. Default: the first that failed."),
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="Leave the input, files and command in this folder.")
    ] = None,
    file: Annotated[
        list[Path] | None, typer.Option(help="A script that the run shipped. Repeatable.")
    ] = None,
    binary_file: Annotated[list[Path] | None, typer.Option(help="Likewise, byte for byte.")] = None,
    format: Annotated[OutputFormat, typer.Option(help="How to print the rows.")] = OutputFormat.table,
    url: Url = None,
) -> None:
    """Repeat one instance of a run on this machine. It reads the source's rows as they are now."""
    import sys

    from stoperator.cli.output import print_rows
    from stoperator.cli.session import session, warn
    from stoperator.db.run_log import find_script_run
    from stoperator.placement.client import ClientPlacement
    from stoperator.sandbox import replay
    from stoperator.terminal import printable, say_on_stderr

    files = shipped(file or [], binary_file or [])
    with session(url) as connection:
        logged = find_script_run(connection, run)
        record, instance = logged.record, replay.find_instance(logged, key)
        call = replay.call_of(record, instance, files, keep)
        replay.restore_settings(connection, record)
        for difference in replay.changes(connection, record, files):
            warn(difference)
        try:
            outcome = ClientPlacement(None).run_into(connection, _RESULT_TABLE, call)
        finally:
            if keep and (keep / "run").exists():
                say_on_stderr(f"{keep / 'run'} repeats the command on {keep / 'input'}.")
        print(printable(outcome.stderr), end="", file=sys.stderr)
        print_rows(connection, _RESULT_TABLE, format)
