"""Serves the queue of one role's jobs, and submits those whose schedule has come round."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from croniter import croniter

from stoperator.db.connection import Connection
from stoperator.errors import Error
from stoperator.jobs.runner import OnTask, carry_out
from stoperator.jobs.step import Site

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 5.0


def next_tick(schedule: str, timezone: str | None, after: datetime) -> datetime:
    """As in cron, a time of day that comes twice, when the clocks go back, counts once."""
    zone = ZoneInfo(timezone) if timezone else UTC
    ticks = croniter(schedule, after.astimezone(zone))
    is_hourly = ticks.expanded[1] == ["*"]
    while True:
        tick: datetime = ticks.get_next(datetime).astimezone(UTC).astimezone(zone)
        if is_hourly or not tick.fold:
            return tick


class Worker:
    def __init__(self, site: Site, say: Callable[[str], None], on_task: OnTask) -> None:
        self._site, self._say, self._on_task = site, say, on_task
        self.failures = 0

    def serve(self) -> None:
        """For ever. It outlasts a restart of the database."""
        while True:
            try:
                self._run_next(wait=True)
            except Error as error:
                self._say(f"cannot reach the queue, and will try again: {error.message}")
                time.sleep(_RETRY_SECONDS)

    def drain(self) -> None:
        """Run what is due or waiting now."""
        with self._site.session() as connection:
            self._submit_due(connection)
        while self._run_next(wait=False):
            pass

    def _run_next(self, wait: bool) -> bool:
        with self._site.session() as control:
            while True:
                if wait:
                    self._submit_due(control)
                [(run_id,)] = control.execute(
                    "SELECT sto._claim_run(sto._ticket(), %s)::text", [socket.gethostname()]
                )
                if run_id:
                    self._run(control, run_id)
                if run_id or not wait:
                    return bool(run_id)
                time.sleep(_POLL_SECONDS)

    def _run(self, control: Connection, run_id: str) -> None:
        query = "SELECT project || '.' || job, error FROM sto.job_runs WHERE run_id = %s"
        name, failure = control.execute(query, [run_id]).fetchone() or (run_id, "its job has been dropped")
        if not failure:
            self._say(f"{name} started, as run {run_id}")
            try:
                carry_out(self._site, control, run_id, self._on_task)
            except Exception as error:
                # Whatever one job does, the others are still served.
                failure = str(error) if isinstance(error, Error) else repr(error)
        self.failures += bool(failure)
        self._say(f"{name} failed: {failure}" if failure else f"{name} succeeded")

    def _submit_due(self, connection: Connection) -> None:
        """By the database's clock. Ticks that passed while no worker ran make one run."""
        scheduled = connection.execute(
            """SELECT job_id, schedule, timezone, scheduled_until, now() FROM sto.jobs
            WHERE schedule IS NOT NULL AND owner = current_user"""
        )
        for job_id, schedule, timezone, until, now in scheduled.fetchall():
            try:
                is_due = next_tick(schedule, timezone, until) <= now
            except (ValueError, KeyError):
                # Its run fails, and says what is wrong with the schedule on this machine.
                is_due = until.date() < now.date()
            if is_due:
                connection.execute("SELECT sto._submit_tick(sto._ticket(), %s, %s)", [job_id, until])
