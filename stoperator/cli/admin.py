"""Commands that look after the database: server, psql, install, uninstall and doctor."""

import sys
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from stoperator.cli.options import Url
from stoperator.terminal import say

if TYPE_CHECKING:
    from stoperator.admin.hazards import Finding

server = typer.Typer(help="Manage the embedded PostgreSQL server.", no_args_is_help=True)

# Arguments that we do not know are psql's.
PSQL_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def _report(finding: "Finding") -> None:
    label = f"{'warning' if finding.is_warning else 'ok':<9}{finding.link:<13}"
    say(label + textwrap.indent(finding.text, " " * len(label)).lstrip())


@server.command()
def start() -> None:
    """Start it, and keep it up until `server stop`."""
    from stoperator.admin.embedded import embedded_server

    url = embedded_server().start_pinned()
    say(f"The embedded server stays up until `stoperator server stop`.\n{url}")


@server.command()
def stop() -> None:
    """Stop it now, even if programs are using it. Its data stays."""
    from stoperator.admin.embedded import embedded_server

    was_running = embedded_server().shut_down()
    say("The embedded server has stopped." if was_running else "The embedded server is not running.")


@server.command()
def status() -> None:
    """Say whether it runs. Exits 3 if not, as pg_ctl does."""
    from stoperator.admin.embedded import embedded_server

    embedded = embedded_server()
    found = embedded.status()
    if found.pid:
        until = "`stoperator server stop`" if found.is_pinned else "the last program using it ends"
        say(f"Running (pid {found.pid}) until {until}.\nURL: {embedded.url()}")
    else:
        say("Stopped.")
    if found.major_version:
        say(f"PostgreSQL {found.major_version}: {embedded.bin}\nData: {embedded.data}\nLog: {embedded.log}")
    raise typer.Exit(0 if found.pid else 3)


@server.command()
def url() -> None:
    """Print its libpq URI. If it is not running, first do as `server start`."""
    from stoperator.admin.embedded import embedded_server

    embedded = embedded_server()
    if embedded.status().pid:
        print(embedded.acquire())
    else:
        print(embedded.start_pinned())
        print("Started the embedded server. It stays up until `stoperator server stop`.", file=sys.stderr)


def psql(context: typer.Context, url: Url = None) -> None:
    """Open psql on the database. Other arguments go to psql."""
    from stoperator.admin.psql import exec_psql

    exec_psql(url, context.args)


def install(
    url: Url = None,
    client_only: Annotated[
        bool, typer.Option("--client-only", help="Run scripts on clients alone. Needs no superuser.")
    ] = False,
    worker: Annotated[
        bool, typer.Option("--worker", help="Have workers run the scripts of SQL calls. Needs no superuser.")
    ] = False,
    loopback: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="For --worker: how the database reaches itself, such as 'host=10.0.0.5 port=5432'."
            " Default: as --url does.",
        ),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The interpreter that the server runs. Default: this one."),
    ] = None,
    bubblewrap: Annotated[
        str | None, typer.Option(metavar="PATH", help="The bwrap that confines scripts. Default: from PATH.")
    ] = None,
    allow_replication: Annotated[
        bool,
        typer.Option("--allow-replication", help="Go on even if logical replication carries sto's tables."),
    ] = False,
) -> None:
    """Install the sto schema into a database, or upgrade it."""
    from stoperator.admin import mailbox
    from stoperator.admin.connection import connected
    from stoperator.admin.hazards import hazards
    from stoperator.admin.install import install
    from stoperator.admin.server_host import require_reachable_python
    from stoperator.admin.url import database_url

    url = database_url(url)
    installation = install(
        url,
        client_only=client_only,
        worker=worker,
        loopback=loopback,
        python=python,
        bubblewrap=bubblewrap,
        allow_replication=allow_replication,
    )
    say("Schema sto is installed" + (", for client placement only." if client_only else "."))
    with connected(url) as connection:
        for finding in hazards(connection):
            _report(finding)
        if installation.loopback:
            for finding in mailbox.links(connection):
                _report(finding)
            say(mailbox.NEXT_STEPS)
        if not installation.python:
            return
        require_reachable_python(connection, installation)
    say(f"The server runs scripts with {installation.python}.")
    if not installation.bubblewrap:
        say("Without bubblewrap 0.8 or later they run unconfined, and for superusers only.")


def uninstall(
    url: Url = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also drop files, jobs, and views and columns that need sto.")
    ] = False,
) -> None:
    """Remove the sto schema from a database."""
    from stoperator.admin.uninstall import uninstall
    from stoperator.admin.url import database_url

    removal = uninstall(database_url(url), force=force)
    say("Schema sto is removed." if removal.was_installed else "Schema sto is not installed here.")
    if removal.kept_roles:
        say(f"These roles are still in use, or not yours to drop: {', '.join(removal.kept_roles)}.")


def doctor(url: Url = None) -> None:
    """Check each link from the connection to a confined script. Exits 1, with the remedy, at a broken one."""
    from stoperator.admin.doctor import examine

    for finding in examine(url):
        _report(finding)
