"""`stoperator env`: named Python environments."""

from pathlib import Path
from typing import Annotated

import typer

from stoperator.cli.options import FormatOption, OutputFormat, PlacementOption, Url, option
from stoperator.terminal import say

env = typer.Typer(help="Create, list or remove Python environments for scripts.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Calls choose it with --environment.")]

LISTING = """(
    SELECT name, python, (SELECT count(*) FROM sto.environment_packages WHERE environment = name) AS packages,
        lock, owner, date_trunc('second', created_at) AS created_at
    FROM sto.environments ORDER BY name
)"""


@env.command(no_args_is_help=True)
def create(
    name: Name,
    packages: Annotated[
        list[str] | None, typer.Argument(metavar="[PACKAGE]...", help="A requirement, such as 'pandas<3'.")
    ] = None,
    requirements: Annotated[
        list[Path] | None, typer.Option("--requirements", "-r", metavar="FILE", help="A requirements file.")
    ] = None,
    python: Annotated[str | None, option("VERSION", "Such as 3.12. Default: the engine's own.")] = None,
    auth: Annotated[str | None, option("NAME", "Its secrets and folders serve builds on the server.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Resolve it anew if it exists.")] = False,
    placement: PlacementOption = None,
    url: Url = None,
) -> None:
    """Resolve requirements to exact versions, build them where scripts run, and store the pins."""
    from rich.console import Console

    from stoperator.admin.url import database_url
    from stoperator.api import environments
    from stoperator.cli.session import session
    from stoperator.db.connection import open_connection
    from stoperator.placement.choose import session_placement
    from stoperator.readers.local_files import read_requirements

    text = "\n".join([*map(read_requirements, requirements or []), *(packages or [])])
    address = database_url(url)
    with session(address) as connection, Console(stderr=True).status("Resolving and building"):
        runner = session_placement(placement, connection, lambda: open_connection(address))
        lock = environments.create(connection, runner, name, text, python, auth, replace)
    print(f"Created {name}, with the lock {lock[:12]}.")


@env.command("list")
def list_environments(format: FormatOption = OutputFormat.table, url: Url = None) -> None:
    """List the environments."""
    from stoperator.cli.output import print_rows
    from stoperator.cli.session import session

    with session(url) as connection:
        print_rows(connection, LISTING, format)


@env.command(no_args_is_help=True)
def packages(name: Name, format: FormatOption = OutputFormat.table, url: Url = None) -> None:
    """List the packages that an environment pins."""
    from stoperator.api.environments import packages_query
    from stoperator.cli.output import print_rows
    from stoperator.cli.session import session

    with session(url) as connection:
        print_rows(connection, f"({packages_query(connection, name)})", format)


@env.command(no_args_is_help=True)
def remove(name: Name, url: Url = None) -> None:
    """Remove an environment. Runs under way keep their build."""
    from stoperator.cli.session import session

    with session(url) as connection:
        connection.execute("SELECT sto.remove_environment(%s)", [name])
    say(f"Removed {name}.")
