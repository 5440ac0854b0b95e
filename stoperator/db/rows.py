"""Rows that are ready to go into a table, wherever they are now."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from psycopg import sql

from stoperator.db.names import TableName


class TableColumn(NamedTuple):
    name: str
    # As PostgreSQL spells it, and safe to put in SQL.
    type: str


@dataclass(frozen=True)
class WrittenTable:
    name: TableName
    # The declared ones, if any. Otherwise the same as `inferred`.
    columns: list[TableColumn]
    # What the script produced.
    inferred: list[TableColumn]
    # Copies the rows into a table that has `columns`, with those very types, and counts them. It runs on the runner's
    # connection, in whatever transaction is open, any number of times until the `run_script` block ends.
    fill: Callable[[sql.Composable], int]
