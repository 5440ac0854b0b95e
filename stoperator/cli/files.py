"""`stoperator files`: the files installed in the database."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from stoperator.cli.options import FormatOption, OutputFormat, Url
from stoperator.errors import UndefinedFile
from stoperator.readers.local_files import read_local
from stoperator.terminal import say

files = typer.Typer(help="List, install, replace, remove or show installed files. Alone, it lists.")

LocalFile = Annotated[Path, typer.Argument(metavar="FILE", help="Scripts find it under its base name.")]
Identifier = Annotated[str, typer.Argument(help="As `stoperator files` lists it.")]
NewIdentifier = Annotated[
    str | None, typer.Option("--identifier", metavar="NAME", help="Default: the name without its extension.")
]
Schema = Annotated[
    str | None, typer.Option("--schema", metavar="NAME", help="Default: the first on the file path.")
]
Binary = Annotated[bool, typer.Option("--binary", help="Keep every byte. Text loses any BOM and CRLF.")]

LISTING = """(
    SELECT schema, identifier, file_name, size, is_binary, owner,
        date_trunc('second', installed_at) AS installed_at
    FROM sto.files ORDER BY schema, identifier
)"""
CONTENT = """
    SELECT content FROM sto.files
    WHERE lower(identifier) = lower(%s) AND schema = (
        SELECT schema FROM sto._path_schemas(coalesce(quote_ident(%s), sto.file_path()), sto._current_role())
        LIMIT 1)
"""


@files.callback(invoke_without_command=True)
def _alone(context: typer.Context, format: FormatOption = OutputFormat.table, url: Url = None) -> None:
    context.obj = url
    if context.invoked_subcommand is None:
        list_files(context, format, url)


@files.command("list")
def list_files(context: typer.Context, format: FormatOption = OutputFormat.table, url: Url = None) -> None:
    """List the files of every schema that you may use."""
    from stoperator.cli.output import print_rows
    from stoperator.cli.session import session

    with session(url or context.obj) as connection:
        print_rows(connection, LISTING, format)


@files.command()
def install(
    context: typer.Context,
    file: LocalFile,
    identifier: NewIdentifier = None,
    schema: Schema = None,
    binary: Binary = False,
    url: Url = None,
) -> None:
    """Install a file. It is an error if its identifier or name is taken."""
    _store("install_file", "Installed", url or context.obj, file, identifier, schema, binary)


@files.command()
def replace(
    context: typer.Context,
    file: LocalFile,
    identifier: NewIdentifier = None,
    schema: Schema = None,
    binary: Binary = False,
    url: Url = None,
) -> None:
    """Replace a file, or install it if it is absent."""
    _store("replace_file", "Stored", url or context.obj, file, identifier, schema, binary)


@files.command()
def remove(context: typer.Context, identifier: Identifier, schema: Schema = None, url: Url = None) -> None:
    """Remove a file. Runs under way keep their copy."""
    _fetch(url or context.obj, "SELECT sto.remove_file(%s, schema => %s)", [identifier, schema])
    say(f"Removed {identifier}.")


@files.command("get", help="The same as show.")
@files.command()
def show(context: typer.Context, identifier: Identifier, schema: Schema = None, url: Url = None) -> None:
    """Print a file's content, byte for byte when it is redirected."""
    from stoperator.cli.output import write

    rows = _fetch(url or context.obj, CONTENT, [identifier, schema])
    if not rows:
        raise UndefinedFile(
            f"no file {identifier!r} is installed in that schema",
            hint="`stoperator files` lists identifiers and schemas. Name another schema with --schema.",
        )
    write(rows[0])


def _store(
    function: str,
    done: str,
    url: str | None,
    file: Path,
    identifier: str | None,
    schema: str | None,
    binary: bool,
) -> None:
    identifier = file.stem if identifier is None else identifier
    query = f"SELECT sto.{function}(%s, %s, %b, schema => %s, is_binary => %s)"
    _fetch(url, query, [identifier, file.name, read_local(file), schema, binary])
    say(f"{done} {file.name} as {identifier}.")


def _fetch(url: str | None, query: str, parameters: Sequence[object]) -> list[Any]:
    from stoperator.cli.session import session

    with session(url) as connection:
        return connection.execute(query, parameters, binary=True).fetchall()
