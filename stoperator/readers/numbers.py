"""Numbers in a file. No digit is lost, and the decimal mark is never guessed."""

from __future__ import annotations

from collections.abc import Sequence

from stoperator.readers.duck import matches, quoted
from stoperator.readers.options import spelled
from stoperator.readers.values import Column, Reading

# A leading zero or plus marks an identifier, such as 007 or a telephone number.
INTEGER = r"0|-?[1-9]\d*"
# Not the plain space, which also groups telephone numbers.
GROUP_MARKS = "'\u2019\u00a0\u202f"
MINUS = "\u2212"
OTHER_MARK = {".": ",", ",": "."}


def _pattern(mark: str) -> str:
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{OTHER_MARK[mark]}{GROUP_MARKS}]\d{{3}})+)"
    # An exponent needs a sign or a fraction beside it, as 12E3 may be a code.
    scientific = rf"\d+([{mark}]\d+[eE][-+]?|[eE][-+])\d{{1,3}}"
    return rf"[-{MINUS}]?({whole}([{mark}]\d+)?|[{mark}]\d+|{scientific}|inf|Inf|Infinity)|nan|NaN"


def as_numbers(columns: Sequence[Column], mark: str | None, delimiter: str) -> dict[Column, Reading]:
    """Read the columns that hold numbers. One whose decimal mark is clear settles it for the others."""
    readings = {column: as_number(column) for column in columns if column.all_match(INTEGER)}
    fitting = {
        column: marks
        for column in columns
        if column not in readings and (marks := [m for m in mark or ".," if column.all_match(_pattern(m))])
    }
    shown = {
        marks[0]
        for column, marks in fitting.items()
        if len(marks) == 1 and column.find(f"contains(v, '{marks[0]}')")
    }
    for column, marks in fitting.items():
        if chosen := mark or _decimal_mark(column, marks, shown, delimiter):
            digits = f"translate(v, {quoted(MINUS + chosen + OTHER_MARK[chosen] + GROUP_MARKS)}, '-.')"
            readings[column] = as_number(column, digits)
    return readings


def _decimal_mark(column: Column, marks: list[str], shown: set[str], delimiter: str) -> str | None:
    """None for a column that is better left as text."""
    with_comma = column.find("contains(v, ',')")
    remedy = f"{spelled('decimal', '.')} or {spelled('decimal', ',')}"
    if marks == [","]:
        if with_comma and delimiter == ",":
            raise column.doubt("could be a number or a list", with_comma, spelled("decimal", ","))
        # 192.168.100.200 is a number only in a file that has decimal commas.
        return "," if "," in shown else None
    if marks == ["."]:
        return "."
    if len(shown) == 1:
        return next(iter(shown))
    # Semicolons come from places where 1.234 is over a thousand.
    if doubtful := with_comma or ((shown or delimiter == ";") and column.find("contains(v, '.')")):
        raise column.doubt("could have a decimal mark or a thousands separator", doubtful, remedy)
    return "."


def as_number(column: Column, digits: str = "v") -> Reading:
    """The type that holds every value exactly. `digits` is the value with a point and no grouping."""
    if column.all(f"{matches(digits, INTEGER)} AND try_cast({digits} AS BIGINT) IS NOT NULL"):
        return column.reading(f"{digits}::BIGINT")
    double = f"try_cast({digits} AS DOUBLE)"
    significant = f"trim(regexp_replace({digits}, '[eE].*|\\D', '', 'g'), '0')"
    in_range = f"abs({double}) BETWEEN 1e-307 AND 1e308 OR {significant} = ''"
    exact = f"{double}::VARCHAR = {digits} OR (length({significant}) <= 15 AND ({in_range}))"
    if column.find("regexp_matches(v, '[a-zA-Z]')") and column.all(exact):
        return column.reading(f"{digits}::DOUBLE")
    return column.reading(digits, "numeric")
