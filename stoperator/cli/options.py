"""Options that several commands share."""

from enum import StrEnum, auto
from typing import Annotated, Any

import typer

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The database, as a libpq URI. Default: STOPERATOR_URL, else the embedded server.",
        show_default=False,
    ),
]


class OutputFormat(StrEnum):
    table = auto()
    csv = auto()
    json = auto()


FormatOption = Annotated[
    OutputFormat, typer.Option("--format", help="table shows the first rows; csv and json, all.")
]


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


PlacementOption = Annotated[
    str | None,
    option(
        "WHERE",
        "Where scripts run: server, client or dask://HOST:PORT. Default: the server, if it has an engine.",
    ),
]
