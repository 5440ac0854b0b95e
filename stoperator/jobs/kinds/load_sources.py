"""Turns what `load` names into local files that the reader takes."""

from __future__ import annotations

import csv
import tempfile
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit
from urllib.request import urlopen

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from stoperator.client.reader import JSON, PARQUET, SPREADSHEETS
from stoperator.errors import InputFileError
from stoperator.jobs import machine
from stoperator.jobs.attaching import is_url
from stoperator.jobs.machine import Reach
from stoperator.jobs.step import DEFAULT_TIMEOUT, Step
from stoperator.jobs.values import suggestion

_TABLES = (".csv", ".tsv", *JSON, *PARQUET, *SPREADSHEETS)
# How long a server may say nothing.
_PATIENCE_SECONDS = 300
_BY_MEDIA_TYPE = {"application/json": ".json", "application/x-ndjson": ".jsonl"}


class Source(NamedTuple):
    path: Path
    # For messages.
    name: str
    # For its table, if the task names none.
    title: str
    # The reader's, where they are known.
    options: dict[str, Any]


def sources_of(step: Step, scratch: Path) -> Iterator[Source]:
    named = step.task.get("load")
    step.reach.require(machine.asked_by(step.connection, step.task))
    if is_url(named):
        # A query often holds a token.
        files = {_download(step, named, scratch): named.partition("?")[0]}
    else:
        # Spelled as it was checked, since link/.. is not where it seems to be.
        [checked] = Reach.of(read_folders=[named]).read_folders
        files = {path: str(path) for path in local_files(Path(checked))}
        step.reach.require(Reach.of(read_folders=files))
    for path, name in files.items():
        source = Source(path, name, Path(path.name.lower().removesuffix(".gz")).stem, {})
        yield from _sheets(step, source, scratch) if _ending(path) in SPREADSHEETS else [source]


def local_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        # Excel keeps a ~$ file beside an open workbook.
        listed = [file for file in sorted(path.iterdir()) if not file.name.startswith((".", "~$"))]
    except OSError as error:
        raise InputFileError(
            f"cannot read {path}: {error.strerror}", hint="It must be on the machine that runs the job."
        ) from None
    if files := [file for file in listed if _ending(file) in _TABLES and file.is_file()]:
        return files
    raise InputFileError(
        f"{path} has no file to load", hint=f"A folder's files must end in {', '.join(_TABLES)}."
    )


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _download(step: Step, url: str, scratch: Path) -> Path:
    cannot = f"cannot fetch {url.partition('?')[0]}"
    if not url.lower().startswith(("http://", "https://")):
        raise InputFileError(f"{cannot}: only http and https are fetched")
    name = Path(unquote(urlsplit(url).path)).name.strip(".")[-100:] or "data"
    patience = min(step.task.get("timeout", DEFAULT_TIMEOUT), _PATIENCE_SECONDS)
    try:
        with urlopen(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=patience) as response:
            media_type = response.headers.get_content_type()
            path = scratch / (
                name if _ending(Path(name)) in _TABLES else name + _BY_MEDIA_TYPE.get(media_type, "")
            )
            with path.open("w+b") as file:
                while block := response.read1(1 << 20):
                    step.check_time()
                    file.write(block)
                file.seek(0)
                if media_type == "text/html" and file.read(1024).lstrip().startswith(b"<"):
                    raise ValueError("it is a web page, not a table")
            if response.length:
                raise ValueError(f"the server stopped with {response.length:,} bytes still to send")
    except (OSError, HTTPException, ValueError) as error:
        raise InputFileError(f"{cannot}: {error}", hint="Check that the URL gives the file itself.") from None
    return path


def _sheets(step: Step, book: Source, scratch: Path) -> list[Source]:
    """Each as CSV, so that titles, blank rows and types are dealt with as in any other file."""
    try:
        workbook = CalamineWorkbook.from_path(book.path)
        names = [
            sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
        ]
        if wanted := step.task.get("sheet"):
            names = [name for name in workbook.sheet_names if name.lower() == wanted.lower()]
        sheets = {name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except (CalamineError, OSError) as error:
        raise InputFileError(
            f"cannot read {book.name}: {error}", hint="Save it again as .xlsx, or as CSV."
        ) from None
    sheets = {name: rows for name, rows in sheets.items() if rows}
    listed = f"Its sheets are: {', '.join(workbook.sheet_names)}."
    if not sheets:
        hint = suggestion(wanted, workbook.sheet_names, listed)
        raise InputFileError(f"{book.name} has no sheet {f'{wanted!r} ' * bool(wanted)}with rows", hint=hint)
    if len(sheets) > 1 and step.task.get("into"):
        raise InputFileError(f"{book.name} has several sheets", hint=f"Choose one with sheet. {listed}")
    options = {"delimiter": ",", "quote": '"', "encoding": "utf-8", "decimal": "."}
    return [
        Source(
            _as_csv(rows, scratch),
            f"{book.name}, sheet {name}",
            book.title + f" {name}" * (len(sheets) > 1),
            options,
        )
        for name, rows in sheets.items()
    ]


def _as_csv(rows: list[list[Any]], scratch: Path) -> Path:
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", newline="", suffix=".csv", dir=scratch, delete=False
    ) as file:
        csv.writer(file).writerows([_cell(value) for value in row] for row in rows)
    return Path(file.name)


def _cell(value: object) -> object:
    # A workbook keeps every number as a float.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
