"""How any part of the translator gives up on a statement."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from sqlglot import exp

REWRITE = "Rewrite this part, or run the statement as PostgreSQL."


class Refusal(Exception):
    """`offset` is a place in the statement. Left out, it becomes that of the node being translated."""

    def __init__(
        self, message: str, hint: str = REWRITE, *, offset: int | None = None, sqlstate: str | None = None
    ) -> None:
        super().__init__(message)
        self.hint = hint
        self.offset = offset
        self.sqlstate = sqlstate


@contextmanager
def at(place: exp.Expr | int) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.offset is None:
            refusal.offset = place if isinstance(place, int) else _start(place)
        raise


def _start(node: exp.Expr) -> int | None:
    return min((part.meta["start"] for part in node.walk() if "start" in part.meta), default=None)


def expect_only(node: exp.Expr, *understood: str) -> None:
    """sqlglot reads the clauses of every dialect, and none of them may be dropped unnoticed."""
    for name, given in node.args.items():
        if given and name not in understood:
            part = given[0] if isinstance(given, list) else given
            with at(node), at(part if isinstance(part, exp.Expr) else node):
                raise Refusal(f"{name.strip('_').upper()} is not supported in {node.key.upper()}")


class Unchecked(Refusal):
    """The translation depends on a table that a file which is only being read has not made."""

    def __init__(self) -> None:
        super().__init__(
            "this depends on the columns of a table that is neither in the file nor in the database",
            "Create the table first, or name the file that creates it before this one.",
        )
