"""Reads a job's TOML file, and says on which line a mistake is."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoperator.errors import InputFileError, InvalidJob
from stoperator.jobs.attaching import attached
from stoperator.jobs.definition import Definition, Task, definition_of, job_keys, task_of
from stoperator.jobs.values import Mistake, Place, at

FILE = "job.toml"


def read_job(path: Path) -> Definition:
    """`path` may be the folder of a job.toml."""
    path = path / FILE if os.path.isdir(path) else path
    try:
        text = path.read_text("utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise InputFileError(
            f"cannot read {path}: {error.strerror}", hint="Name a job's TOML file."
        ) from None
    except UnicodeDecodeError:
        raise InputFileError(f"{path} is not UTF-8 text", hint="Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidJob(
            f"{path} is not valid TOML: {error}",
            hint="Put straight quotes around text: '''three''' for several lines, 'single' ones for backslashes.",
        ) from None
    try:
        return _definition(document, path.absolute().parent)
    except Mistake as mistake:
        line = _line(text.split("\n"), mistake.place)
        raise InvalidJob(
            f"{path}{f', line {line}' * bool(line)}: {mistake.message}", hint=mistake.hint
        ) from None


def local_task(given: Mapping[str, Any], index: int, folder: Path) -> Task:
    with at("task", index, prefix=f"task {given.get('name', index + 1)}: "):
        return attached(task_of(given), folder)


def _definition(document: dict[str, Any], folder: Path) -> Definition:
    listed = document.pop("task", [])
    job = job_keys(document)
    if not isinstance(listed, list) or not all(isinstance(task, dict) for task in listed):
        with at("task"):
            raise Mistake(
                "each task must start with the line [[task]]", hint="Write it with double brackets."
            )
    return definition_of(job, [local_task(task, index, folder) for index, task in enumerate(listed)])


def _line(lines: list[str], place: Place) -> int | None:
    """tomllib keeps no positions. A key is on the last line that spells it and is preceded by a document without it."""
    if not place:
        return None
    key = next(part for part in reversed(place) if isinstance(part, str))
    for index in reversed(range(len(lines))):
        if key in lines[index] and _is_document_without("\n".join(lines[:index]), place):
            return index + 1
    return _line(lines, place[:-1])


def _is_document_without(text: str, place: Place) -> bool:
    try:
        found: Any = tomllib.loads(text)
        for part in place:
            found = found[part]
    except LookupError:
        return True
    except (tomllib.TOMLDecodeError, TypeError):
        return False
    return False
