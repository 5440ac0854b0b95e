"""The `stoperator` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from stoperator.checks import require_unix
from stoperator.cli import admin, console, demo, env, files, job, run, runs, sandbox, sql, test, worker
from stoperator.engine.garbage import collecting_seldom
from stoperator.errors import Error
from stoperator.terminal import printable

app = typer.Typer(
    help="Teradata's SCRIPT table operator, on PostgreSQL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("stoperator", version("stoperator"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(demo.demo)
app.command()(console.console)
app.command(no_args_is_help=True)(run.run)
app.command(no_args_is_help=True)(test.test)
app.add_typer(sandbox.sandbox, name="sandbox")
app.command()(runs.runs)
app.command()(runs.cancel)
app.command()(runs.replay)
app.command()(sql.sql)
app.add_typer(job.job, name="job")
app.command()(worker.worker)
app.add_typer(files.files, name="files")
app.add_typer(env.env, name="env")
app.add_typer(admin.server, name="server")
app.command(context_settings=admin.PSQL_SETTINGS)(admin.psql)
app.command()(admin.install)
app.command()(admin.uninstall)
app.command()(admin.doctor)


def _run() -> None:
    try:
        with collecting_seldom():
            app(prog_name="stoperator")
    except ModuleNotFoundError as error:
        # Each command imports what it needs, such as fcntl, only when it runs.
        if error.name in sys.stdlib_module_names:
            require_unix("this command")
        raise


def main() -> None:
    # Otherwise Python looks over all of pandas once more as it exits, which takes a tenth of a second.
    atexit.register(gc.freeze)
    # Users' text may hold what the locale lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except Error as error:
        # teradataml's numbers mean nothing on the command line.
        print(f"Error: {printable(error.text())}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
