"""The `stoperator` command."""

import re
import sys

import typer

from stoperator.errors import Error

app = typer.Typer(
    help="Teradata's SCRIPT table operator, on PostgreSQL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _group() -> None:
    pass


def harmless(text: str) -> str:
    """Spell out the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def main() -> None:
    try:
        app(prog_name="stoperator")
    except Error as error:
        print(f"Error: {harmless(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
