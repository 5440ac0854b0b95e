"""The engine's files in the data directory, which is its working directory. The SQL names the same paths."""

import fcntl
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from stoperator.engine import files
from stoperator.engine.environments import store
from stoperator.engine.records import Record, ending
from stoperator.errors import EngineUnavailable
from stoperator.placement.server import uploads
from stoperator.placement.server.relay import STATE

RUNS = Path(STATE, "runs")
WARM = Path(STATE, "warm")
BUILDS = Path(STATE, "environments")
FILE_CACHE = Path("stoperator/files")
# A cache for each role.
SHIPPED = Path("stoperator/shipped")
ENGINE_LOG = Path("stoperator/engine.log")

ENGINE_STOPPED = EngineUnavailable("the engine was stopped in mid-run", hint="Run the call again.")

# Listing sto.runs reads a file for each run.
_MOST_RUNS_A_ROLE = 20_000


def write_json(path: Path, content: Any) -> None:
    """A reader sees the old content or the new. ASCII, so that a database of any encoding can read it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content) + "\n")
    draft.replace(path)


class RunLog:
    """The journal of one run."""

    def __init__(self, folder: Path, run_id: str, run_folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{run_id}.json"
        # The caller chooses the id, and must not write over the record of an earlier run.
        self._path.with_suffix(".instances").touch(exist_ok=False)
        # For whoever finds the run abandoned.
        (run_folder / "record").symlink_to(self._path)

    def __call__(self, record: Record, instances: list[Record]) -> None:
        if instances:
            with self._path.with_suffix(".instances").open("a") as log:
                # A line each. Inside a string a quote is escaped, so this is found only between records.
                log.write(json.dumps(instances)[1:-1].replace('}, {"instance": ', '}\n{"instance": ') + "\n")
        write_json(self._path, record | {"placement": "server"})


def expire_runs(database_log: Path, retention: float) -> None:
    oldest = time.time() - retention
    for role_log in database_log.glob("*"):
        by_age = sorted(((_modified(path), path) for path in role_log.glob("*.json")), reverse=True)
        for rank, (modified, path) in enumerate(by_age):
            if modified < oldest or rank >= _MOST_RUNS_A_ROLE:
                path.with_suffix(".instances").unlink(missing_ok=True)
                path.unlink(missing_ok=True)


def expire_cached_files() -> None:
    # A run that is being opened may count on any of them.
    if not any(RUNS.glob("*/plan")):
        for cache in (FILE_CACHE, *SHIPPED.glob("*")):
            files.expire(cache)


def expire_builds(database_builds: Path, locks: list[str], seconds_ago: float) -> None:
    """`locks` were the catalog's a while ago, and lack any whose transaction had yet to commit."""
    store.sweep(database_builds, locks, seconds_ago + files.UNUSED_SECONDS)
    for builds in BUILDS.glob("*"):
        if not Path("base", builds.name).exists() and not any(Path("pg_tblspc").glob(f"*/*/{builds.name}")):
            store.sweep(builds, idle_seconds=0)


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def claim(run_folder: Path, wait: bool = True) -> int:
    """An engine holds this lock on a run's folder for as long as it has the run."""
    descriptor = os.open(run_folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def sweep_abandoned_runs() -> None:
    """Remove the runs whose engine has died, and those whose backend died before an engine had them."""
    uploads.sweep()
    for builds in BUILDS.glob("*"):
        store.sweep(builds)
    for folder in RUNS.glob("*"):
        with suppress(OSError):
            lock = claim(folder, wait=False)
            try:
                backend_lives = psutil.pid_exists(int(folder.name.partition("_")[0]))
                if (folder / "record").is_symlink() or not backend_lives:
                    _close_record(folder / "record")
                    shutil.rmtree(folder)
            finally:
                os.close(lock)


def _close_record(link: Path) -> None:
    with suppress(OSError, ValueError):
        path = link.readlink()
        record = json.loads(path.read_text())
        if record["state"] == "running":
            write_json(path, record | ending(ENGINE_STOPPED))
