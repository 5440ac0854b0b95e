"""The built environments of a host, a folder each.

A folder counts once it has its pins, which are written last. Whoever builds or removes it holds an exclusive
lock on it, and whoever uses it a shared one. The kernel drops the locks of a process that dies.
"""

import fcntl
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import platformdirs

from stoperator.engine.environments import recipe

# sto._draft_environment reads it too.
_PINS = "pins.txt"
WAIT_SECONDS = 0.05


class Hold:
    """A lock on a folder, for as long as this object lives."""

    def __init__(self, folder: Path, kind: int) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(descriptor), folder.stat()):
                raise FileNotFoundError(folder)
        except OSError:
            self.release()
            raise


def personal() -> Path:
    """For an engine on the user's own machine."""
    home = os.environ.get("STOPERATOR_HOME") or platformdirs.user_cache_path("stoperator")
    return Path(home).expanduser().resolve() / "environments"


def obtain(folder: Path, pins: str, fill: Callable[[], None], stopping: threading.Event) -> Hold:
    """Of all who ask for a folder at once, one fills it. If that one gives up, another takes over."""
    while not stopping.is_set():
        if (folder / _PINS).exists():
            if hold := _try(folder, fcntl.LOCK_SH):
                os.utime(folder)
                return hold
        else:
            folder.mkdir(parents=True, exist_ok=True)
            if hold := _try(folder, fcntl.LOCK_EX):
                try:
                    _build(folder, pins, fill)
                finally:
                    hold.release()
                continue
        stopping.wait(WAIT_SECONDS)
    raise recipe.stopped()


def sweep(store: Path, wanted: Collection[str] = (), idle_seconds: float = float("inf")) -> None:
    """Remove what a dead builder has left, and idle builds whose locks are not wanted."""
    for folder in store.glob("*-*"):
        with suppress(FileNotFoundError):
            is_idle = folder.name.partition("-")[0] not in wanted and _age(folder) > idle_seconds
            if (is_idle or not (folder / _PINS).exists()) and (hold := _try(folder, fcntl.LOCK_EX)):
                # Again, since its builder may have finished meanwhile.
                if is_idle or not (folder / _PINS).exists():
                    _remove(folder)
                hold.release()


def _age(folder: Path) -> float:
    return time.time() - folder.stat().st_mtime


def _try(folder: Path, kind: int) -> Hold | None:
    try:
        return Hold(folder, kind)
    except (BlockingIOError, FileNotFoundError):
        return None


def _build(folder: Path, pins: str, fill: Callable[[], None]) -> None:
    if (folder / _PINS).exists():
        return
    try:
        for leftover in folder.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        fill()
        (folder / "draft").write_text(pins, "utf-8")
        _flush(folder)
        (folder / "draft").rename(folder / _PINS)
    except BaseException:
        _remove(folder)
        raise


def _remove(folder: Path) -> None:
    (folder / _PINS).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _flush(folder: Path) -> None:
    """A power cut must not leave empty modules in a folder that counts."""

    def flush(path: Path) -> None:
        if not path.is_symlink() and path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())

    # Many at once share the file system's commits.
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(flush, folder.rglob("*")))
