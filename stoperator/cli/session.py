"""The connection of a command that works as the user, with PostgreSQL's warnings shown."""

from __future__ import annotations

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from stoperator.admin.connection import Connection, connected_as_user
from stoperator.admin.url import database_url
from stoperator.db.installation import require_usable
from stoperator.errors import InvalidOption
from stoperator.terminal import printable


@contextmanager
def session(url: str | None, needs_sto: bool = True) -> Iterator[Connection]:
    # PostgreSQL would not notice that we had died, and the scripts would run on.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.showwarning = warn  # type: ignore[assignment]
    with connected_as_user(database_url(url)) as connection:
        connection.add_notice_handler(_show)
        if needs_sto:
            require_usable(connection)
        try:
            yield connection
        except UnicodeEncodeError as error:
            raise InvalidOption(f"an argument is not valid UTF-8: {error.object[:200]!a}") from None


def warn(message: object, *_: object) -> None:
    """Also fit to be `warnings.showwarning`."""
    print(f"Warning: {printable(str(message))}", file=sys.stderr)


def _show(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        warn("\n".join(filter(None, [notice.message_primary, notice.message_detail, notice.message_hint])))
