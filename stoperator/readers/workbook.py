"""Excel and OpenDocument workbooks. A sheet becomes CSV, so its titles, blank rows and types are as in any file."""

from __future__ import annotations

import csv
import io
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from stoperator.db.names import match_name
from stoperator.errors import InputFileError
from stoperator.readers.delimited import NUMBER_CELL
from stoperator.readers.options import Options, spelled


def filled_sheets(path: Path) -> list[str]:
    """The visible ones that have a value."""
    with _opened(path) as book:
        return list(_filled(book))


def as_csv(path: Path, options: Options) -> tuple[TextIO, Options]:
    """Also gives the options that read it."""
    with _opened(path) as book:
        listed = f"Its sheets are: {', '.join(book.sheet_names)}."
        if options.sheet is None:
            sheets = _filled(book)
        elif name := match_name(options.sheet, book.sheet_names):
            sheets = {name: _sheet(book, name)}
        else:
            raise InputFileError(f"it has no sheet {options.sheet!r}", hint=listed)
        if len(sheets) > 1:
            choice = spelled("sheet", next(iter(sheets)))
            raise InputFileError("it has several sheets", hint=f"Choose one, as in {choice}. {listed}")
        text = io.StringIO(newline=None)
        for sheet in sheets.values():
            rows = (list(map(_cell, row)) for row in sheet.to_python(skip_empty_area=False))
            # The csv module would write a lone empty cell as the empty string.
            csv.writer(text, delimiter="\t").writerows([] if row == [""] else row for row in rows)
    text.seek(0)
    return text, replace(options, delimiter="\t", quote='"')


def _opened(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        content = io.BytesIO(file.read())
    return CalamineWorkbook.from_filelike(
        _repacked(content) if content.getvalue().startswith(b"PK") else content
    )


def _repacked(archive: io.BytesIO) -> io.BytesIO:
    """Calamine refuses a zip whose two headers for a file disagree, as some writers' do on the time."""
    copy = io.BytesIO()
    with (
        zipfile.ZipFile(archive) as old,
        zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in dict.fromkeys(old.namelist()):
            with old.open(name) as source, new.open(name, "w") as target:
                shutil.copyfileobj(source, target)
    copy.seek(0)
    return copy


def _filled(book: CalamineWorkbook) -> dict[str, CalamineSheet]:
    visible = (sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible)
    return {name: sheet for name in visible if (sheet := _sheet(book, name)).start}


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _cell(value: object) -> object:
    if not isinstance(value, float):
        return value
    # A workbook keeps every number as a float.
    return int(value) if value.is_integer() and abs(value) < 2**53 else f"{NUMBER_CELL}{value}"
