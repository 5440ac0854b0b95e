"""The --format option."""

from enum import StrEnum, auto
from typing import Annotated

import typer


class Format(StrEnum):
    table = auto()
    csv = auto()
    json = auto()


FormatOption = Annotated[
    Format, typer.Option("--format", help="table shows the first rows; csv and json, all.")
]
