"""`stoperator sql`: runs, checks or translates files of Teradata SQL."""

import io
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from stoperator.cli.options import FormatOption, OutputFormat, PlacementOption, Url
from stoperator.errors import ConflictingOptions, InputFileError, InvalidOption, SetupError
from stoperator.readers.local_files import read_local


def sql(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="SQL, BTEQ or FastLoad files. Default, or -: stdin."),
    ] = None,
    command: Annotated[
        list[str] | None,
        typer.Option("--command", "-c", metavar="SQL", help="Statements, to run after any files."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Run nothing, and list what each statement would be.")
    ] = False,
    translate: Annotated[
        bool, typer.Option("--print", help="Run nothing, and write the PostgreSQL.")
    ] = False,
    format: FormatOption = OutputFormat.table,
    stop_on_error: Annotated[bool, typer.Option("--stop-on-error", help="End at the first failure.")] = False,
    map_path: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Read files under OLD from NEW. Repeatable.")
    ] = None,
    database: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Teradata database to start in.")
    ] = None,
    encoding: Annotated[
        str, typer.Option(metavar="NAME", help="Of the SQL and of FastLoad's data.")
    ] = "utf-8-sig",
    dialect: Annotated[
        str | None, typer.Option(metavar="NAME", help="teradata, for its dates, floats and empty AMPs.")
    ] = None,
    environment: Annotated[
        str | None, typer.Option(metavar="NAME", help="The scripts' Python environment.")
    ] = None,
    amps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of AMPs. Default: the cores.")
    ] = None,
    placement: PlacementOption = None,
    url: Url = None,
) -> None:
    """Run Teradata SQL, BTEQ or FastLoad, and print each result."""

    from stoperator.admin.url import database_url
    from stoperator.cli import sql_modes
    from stoperator.cli.session import session, warn
    from stoperator.db.connection import open_connection
    from stoperator.db.names import quoted
    from stoperator.placement.choose import session_placement
    from stoperator.teradata.context import TranslationOptions

    if check and translate:
        raise ConflictingOptions("--check and --print exclude each other", hint="Give one of them.")
    paths = files or ([] if command else [Path("-")])
    texts = [sql_modes.SqlFile(str(path), _read(path, encoding), path.parent) for path in paths]
    texts += [sql_modes.SqlFile("-c", text, Path()) for text in command or []]
    if database is not None:
        texts.insert(0, sql_modes.SqlFile("--database", f"DATABASE {quoted(database)}", Path()))
    given = {"dialect": dialect, "environment": environment, "amps": amps}
    options = TranslationOptions(
        {name: value for name, value in given.items() if value is not None},
        paths=dict(map(_mapping, map_path or [])),
    )
    if check or translate:
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(session(url, needs_sto=False))
            except SetupError as error:
                connection = None
                warn(f"{error.message}, so only the tables that the files make are known")
            status = (sql_modes.check if check else sql_modes.translate)(texts, options, connection)
    else:
        address = database_url(url)
        with session(address, needs_sto=False) as connection:
            runner = session_placement(placement, connection, lambda: open_connection(address))
            status = sql_modes.run(
                texts,
                options,
                connection,
                runner,
                format=format,
                encoding=encoding,
                stop_on_error=stop_on_error,
            )
    raise typer.Exit(status)


def _read(path: Path, encoding: str) -> str:
    content = sys.stdin.buffer.read() if str(path) == "-" else read_local(path)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise InputFileError(
            f"cannot read {path}: {error}",
            hint="Save it as UTF-8, or name its encoding, as in --encoding cp1252.",
        ) from None


def _mapping(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not old or not new:
        raise InvalidOption(
            f"--map-path cannot be {text!r}", hint="Write OLD=NEW, as in /home/ann/scripts=./scripts."
        )
    return old, new
