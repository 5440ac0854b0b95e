"""The type of a column of text. Every value has a say, and a column stays text unless all of them agree."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from duckdb import DuckDBPyConnection

from stoperator.errors import InputFileError
from stoperator.readers.duck import matches, quoted
from stoperator.readers.options import spelled

# NULL among numbers, dates or booleans. Among text they are text.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")


@dataclass(frozen=True)
class Reading:
    """How to read a column: a DuckDB expression, and the PostgreSQL type where Arrow has none like it."""

    expression: str
    postgresql_type: str | None = None


@dataclass(frozen=True)
class Column:
    """A column of the DuckDB table `cells`. `text` is the SQL for its cells."""

    database: DuckDBPyConnection
    name: str
    text: str

    @property
    def value(self) -> str:
        trimmed = f"trim({self.text})"
        return f"(CASE WHEN {trimmed} NOT IN ({', '.join(map(quoted, MISSING))}) THEN {trimmed} END)"

    @cached_property
    def first(self) -> str | None:
        return self.find("true")

    def find(self, condition: str) -> str | None:
        """The first value for which `condition`, on `v`, holds."""
        values = f"SELECT {self.value} AS v FROM cells"
        query = f"FROM ({values}) WHERE v IS NOT NULL AND ({condition}) LIMIT 1"
        return next((value for (value,) in self.database.execute(query).fetchall()), None)

    def all(self, condition: str) -> bool:
        return self.first is not None and self.find(f"({condition}) IS NOT TRUE") is None

    def all_match(self, pattern: str) -> bool:
        # Most columns fail on their first value, which spares a query.
        return bool(re.fullmatch(pattern, self.first or "", re.ASCII)) and self.all(matches("v", pattern))

    def reading(self, expression: str, postgresql_type: str | None = None) -> Reading:
        """`expression` is on `v`, as a condition is."""
        return Reading(re.sub(r"\bv\b", lambda _: self.value, expression), postgresql_type)

    def as_text(self) -> Reading:
        return Reading(self.text)

    def doubt(self, problem: str, value: str | None, remedy: str) -> InputFileError:
        return InputFileError(
            f'column "{self.name}": {value!r} {problem}',
            hint=f"Give {remedy}, or keep the column as it is with {spelled('text_columns', (self.name,))}.",
        )


def as_boolean(column: Column) -> Reading | None:
    return column.reading("v::BOOLEAN") if column.all_match("(?i:true|false)") else None
