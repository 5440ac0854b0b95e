"""Dates and timestamps in a file. Day against month is never guessed."""

from __future__ import annotations

from stoperator.readers.duck import matches
from stoperator.readers.options import DATE_ORDERS, spelled
from stoperator.readers.values import Column, Reading

ISO = r"\d{4}-\d\d-\d\d"
YEAR_LAST = r"(?:\d\d?[-/.]){2}\d{4}"
SHORT_YEAR = r"(?:\d\d?/){2}\d\d|(?:\d\d[-.]){2}\d\d"
# Each spelling that reads only one way, with strptime's formats for its words.
PLAIN = {
    r"\d{4}(?:[-/.]\d\d?){2}": ["%Y %m %d"],
    r"\d\d?[-/. ]+[A-Za-z]{3,9}[-/., ]+\d{4}": ["%d %b %Y", "%d %B %Y"],
    r"[A-Za-z]{3,9}[-/. ]+\d\d?[-/., ]+\d{4}": ["%b %d %Y", "%B %d %Y"],
    r"\d{4}[-/ ][A-Za-z]{3}[-/ ]\d\d?": ["%Y %b %d"],
    r"\d\d?-[A-Za-z]{3}-\d\d": ["%d %b %y"],
}
ORDERED = {
    "dmy": {YEAR_LAST: ["%d %m %Y"], SHORT_YEAR: ["%d %m %y"]},
    "mdy": {YEAR_LAST: ["%m %d %Y"], SHORT_YEAR: ["%m %d %y"]},
    "ymd": {SHORT_YEAR: ["%y %m %d"]},
}
DAY = "|".join([*PLAIN, YEAR_LAST, SHORT_YEAR])
TIME = r"(?:T|,? +)(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?) ?([AaPp][Mm])? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?"
CLOCK, HALF_OF_DAY, ZONE = (f"regexp_extract(v, '{TIME}$', {group})" for group in (1, 2, 3))
TIME_OF_DAY = f"""CASE WHEN {CLOCK} = '' THEN TIME '00:00'
    WHEN {HALF_OF_DAY} = '' THEN try_cast({CLOCK} AS TIME)
    ELSE try_strptime({CLOCK} || {HALF_OF_DAY}, ['%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p'])::TIME END"""


def as_dates(column: Column, order: str | None) -> Reading | None:
    if column.all_match(ISO):
        return column.reading("v::DATE") if column.all("try_cast(v AS DATE) IS NOT NULL") else None
    if not column.all_match(f"({DAY})({TIME})?"):
        return None
    if not column.find("contains(v, ':')"):
        day = _day(column, "v", order)
        return column.reading(day) if day else None
    if not column.all(f"{TIME_OF_DAY} IS NOT NULL"):
        return None
    if not (day := _day(column, f"regexp_replace(v, '{TIME}$', '')", order)):
        return None
    moment = f"({day} + {TIME_OF_DAY})"
    if column.all(f"{ZONE} = ''"):
        return column.reading(moment)
    zoned = f"try_cast({moment}::VARCHAR || replace({ZONE}, 'UTC', 'Z') AS TIMESTAMPTZ)"
    return column.reading(zoned) if column.all(f"{ZONE} <> '' AND {zoned} IS NOT NULL") else None


def _day(column: Column, text: str, order: str | None) -> str | None:
    """The expression that reads every `text` as a date, if there is just one."""
    days = {name: _parser(text, PLAIN | ORDERED[name]) for name in DATE_ORDERS}
    if not column.find(matches(text, f"{YEAR_LAST}|{SHORT_YEAR}")):
        day = _parser(text, PLAIN)
        return day if column.all(f"{day} IS NOT NULL") else None
    if not column.all(f"coalesce({', '.join(days.values())}) IS NOT NULL"):
        return None
    misfits = {name: column.find(f"{days[name]} IS NULL") for name in ([order] if order else DATE_ORDERS)}
    fitting = [name for name, misfit in misfits.items() if misfit is None]
    if not fitting:
        problem = f"is not in the order {order}" if order else f"and {misfits['mdy']!r} differ in their order"
        raise column.doubt(problem, misfits[order or "dmy"], "every date the same order")
    for other in fitting[1:]:
        if doubtful := column.find(f"{days[fitting[0]]} <> {days[other]}"):
            remedy = " or ".join(spelled("date_order", name) for name in fitting)
            raise column.doubt("is an ambiguous date", doubtful, remedy)
    return days[fitting[0]]


def _parser(text: str, spellings: dict[str, list[str]]) -> str:
    words = f"regexp_replace({text}, '[-/., ]+', ' ', 'g')"
    cases = (
        f"WHEN {matches(text, pattern)} THEN try_strptime({words}, {formats})::DATE"
        for pattern, formats in spellings.items()
    )
    return f"(CASE WHEN {matches(text, ISO)} THEN try_cast({text} AS DATE) {' '.join(cases)} END)"
