"""What the translator knows of a value's type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto


class Kind(StrEnum):
    integer = auto()
    decimal = auto()
    float = auto()
    text = auto()
    date = auto()
    time = auto()
    timestamp = auto()
    interval = auto()
    null = auto()
    # A type to which none of Teradata's rules applies.
    other = auto()
    # From a table that does not exist, in a file that is only being read.
    unknown = auto()


# Narrowest first.
NUMBERS = (Kind.integer, Kind.decimal, Kind.float)
MOMENTS = (Kind.date, Kind.time, Kind.timestamp)

_KINDS = {
    **dict.fromkeys(["smallint", "integer", "bigint"], Kind.integer),
    **dict.fromkeys(["real", "double"], Kind.float),
    **dict.fromkeys(["text", "character", "bpchar"], Kind.text),
    **{kind.value: kind for kind in (*MOMENTS, Kind.interval, Kind.null, Kind.unknown)},
    "numeric": Kind.decimal,
}


@dataclass(frozen=True)
class Type:
    # As PostgreSQL's format_type spells it.
    sql: str
    case_specific: bool = False
    # Teradata's FORMAT, which governs conversions to and from text.
    format: str | None = None

    @property
    def kind(self) -> Kind:
        if self.sql.endswith("]"):
            return Kind.other
        return _KINDS.get(self.sql.partition("(")[0].partition(" ")[0], Kind.other)

    @property
    def sizes(self) -> list[int]:
        return [int(size) for size in self.sql.partition("(")[2].partition(")")[0].split(",") if size]

    @property
    def unsized(self) -> Type:
        return replace(self, sql=self.sql.partition("(")[0] + self.sql.partition(")")[2])

    @property
    def scale(self) -> int | None:
        """The number of decimals, where it is fixed."""
        if self.kind is Kind.integer:
            return 0
        return self.sizes[1] if self.kind is Kind.decimal and self.sizes else None

    @property
    def is_padded(self) -> bool:
        return self.sql.startswith("character(")

    @property
    def comment(self) -> str | None:
        """What PostgreSQL's type cannot say is kept as the column's comment."""
        if self.case_specific:
            return "Teradata: CASESPECIFIC"
        return f"Teradata: FORMAT {self.format}" if self.format and self.kind is not Kind.text else None

    @classmethod
    def commented(cls, sql: str, comment: str) -> Type:
        before, _, format = comment.partition("Teradata: FORMAT ")
        return cls(sql, comment == "Teradata: CASESPECIFIC", None if before else format or None)


def decimal(scale: int | None) -> Type:
    return Type("numeric" if scale is None else f"numeric(38,{min(scale, 38)})")


INTEGER = Type("integer")
BIGINT = Type("bigint")
FLOAT = Type("double precision")
TEXT = Type("text")
DATE = Type("date")
TIMESTAMP = Type("timestamp(6) without time zone")
INTERVAL = Type("interval")
BOOLEAN = Type("boolean")
BYTES = Type("bytea")
NULL = Type("null")
UNKNOWN = Type("unknown")
