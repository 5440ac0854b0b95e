"""Options that several commands share."""

from typing import Annotated

import typer

PLACEMENTS = "server, client or dask://HOST:PORT"

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The database, as a libpq URI. Default: STOPERATOR_URL, else the embedded server.",
        show_default=False,
    ),
]
