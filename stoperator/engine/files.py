"""The files of a run: received into a cache by checksum, then laid out as the script will see them."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stoperator.engine.plan import Plan
from stoperator.errors import EngineUnavailable

UNUSED_SECONDS = 3600


class Part(NamedTuple):
    checksum: str
    start: int
    content: bytes


def read_header(lines: Iterator[bytes]) -> dict[str, Any]:
    """The first of sto._admit's lines."""
    header: dict[str, Any] = json.loads(bytes.fromhex(next(lines).decode()))
    return header


def read_parts(lines: Iterable[bytes]) -> Iterator[Part]:
    """The rest of them."""
    for line in lines:
        checksum, start, content = line.decode().split(" ")
        yield Part(checksum, int(start), bytes.fromhex(content))


def receive(plan: Plan, parts: Iterable[Part], cache: Path) -> None:
    """Store the parts, after which the cache has every file of the plan."""
    if not plan.files:
        return
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as arrivals:
        for checksum, start, content in parts:
            with open(os.open(Path(arrivals, checksum), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as part:
                part.seek(start)
                part.write(content)
        for checksum in {file.checksum for file in plan.files}:
            try:
                os.utime(cache / checksum)
            except FileNotFoundError:
                _admit(Path(arrivals, checksum), cache)


def _admit(arrived: Path, cache: Path) -> None:
    # An empty file has no parts.
    arrived.touch()
    with arrived.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != arrived.name:
            raise EngineUnavailable("a file did not reach the engine whole", hint="Run the call again.")
        # A crash must not leave a short file under a good name.
        if arrived.stat().st_size > 0:
            os.fsync(content.fileno())
    arrived.chmod(0o555)
    arrived.rename(cache / arrived.name)


def expire(cache: Path) -> None:
    for path in cache.glob("*"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def lay_out(plan: Plan, cache: Path, root: Path) -> None:
    """Put each file at <folder>/<name> and at <name>. Shipped files win, then earlier schemas."""
    shipped = [file for file in plan.files if file.schema is None]
    places = {}
    for spelling, schema in plan.folders:
        files = shipped + [file for file in plan.files if file.schema == schema]
        for folder in dict.fromkeys([spelling, schema]):
            if "/" not in folder and folder not in (".", ".."):
                places[root / folder] = files
    rank = {schema: index for index, (_, schema) in reversed(list(enumerate(plan.folders, 1)))}
    places[root] = sorted(plan.files, key=lambda file: rank.get(file.schema or "", 0))
    for place, files in places.items():
        place.mkdir(parents=True, exist_ok=True)
        for file in files:
            with suppress(FileExistsError):
                os.link(cache / file.checksum, place / file.name)
