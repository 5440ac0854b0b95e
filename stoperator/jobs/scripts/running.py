"""Runs a script task on the engine, and keeps what it wrote for the runner to publish."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from stoperator.jobs.scripts.task import Logs, ScriptResult, ScriptTask
from stoperator.placement.call import Connection


def run_script(
    connection: Connection,
    task: ScriptTask,
    connect: Callable[[], Connection] | None,
    on_logs: Callable[[Logs], None] | None = None,
) -> AbstractContextManager[ScriptResult]:
    """Entering runs the script to its end, and raises if it fails. It changes no table.

    `connection` is in autocommit mode, and may be in a transaction. `connect` opens another one, for the
    run log; without it the run leaves no record. `on_logs` hears the logs, of a failed script too.
    The record is closed when the block ends, as failed if the block raises.
    """
    raise NotImplementedError


def check_script(connection: Connection, task: ScriptTask) -> None:
    """Raises for a mistake that shows without running the script or looking at its tables."""
    raise NotImplementedError
