"""What a key of a definition may hold. Each function checks a value, and gives it as the catalog stores it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from stoperator.errors import InvalidJob, InvalidOption
from stoperator.jobs import parameters
from stoperator.jobs.schedule import Schedule, zone_named

Check = Callable[[Any], Any]
Place = tuple[str | int, ...]

_SECONDS = {
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
}
_LONGEST_SECONDS = 365 * 86400


class Mistake(InvalidJob):
    """`place` leads to the key, as in ("task", 2, "into"), so that a file's line can be found."""

    place: Place = ()


@contextmanager
def at(*place: str | int, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        mistake.place = (*place, *mistake.place)
        mistake.message = prefix + mistake.message
        raise


def suggestion(wanted: object, known: Collection[str], otherwise: str) -> str:
    nearest = get_close_matches(str(wanted).lower().replace("-", "_"), known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise


def checked(given: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Python's None is a key left out."""
    found = {}
    for key, value in given.items():
        with at(key):
            if key not in checks:
                hint = suggestion(key, checks, f"The keys here are: {', '.join(checks)}.")
                raise Mistake(f"unknown key {key!r}", hint=hint)
        if value is not None:
            with at(key, prefix=f"{key}: "):
                found[key] = checks[key](value)
    return found


def _refusal(value: object, wanted: str) -> Mistake:
    return Mistake(f"{value!r:.80} is not {wanted}")


def any_text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or "\0" in value:
        raise _refusal(value, "a string")
    return value


def text(value: Any) -> str:
    if not any_text(value).strip():
        raise Mistake("it is empty", hint="Give a value, or leave the key out.")
    return any_text(value)


def name(value: Any) -> str:
    if not re.fullmatch(r"\w([\w -]{0,61}\w)?", text(value)):
        raise _refusal(value, "a name of up to 63 letters, digits, underscores, dashes and blanks")
    return str(value)


def variable(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text(value)):
        raise _refusal(value, "a name of ASCII letters, digits and underscores")
    return str(value)


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _refusal(value, "true or false, without quotes")
    return value


def at_least(least: int) -> Check:
    def check(value: Any) -> int:
        if type(value) is not int or not least <= value < 2**31:
            raise _refusal(value, f"a whole number from {least} on")
        return value

    return check


def one_of(*choices: str) -> Check:
    def check(value: Any) -> str:
        if text(value).lower() not in choices:
            raise _refusal(value, "one of: " + ", ".join(choices))
        return str(value).lower()

    return check


def scalar(value: Any) -> str:
    if parameters.type_of(value) is None and not isinstance(value, os.PathLike):
        raise _refusal(value, "a string, number, boolean, date or time")
    return any_text(parameters.as_text(value))


def list_of(check: Check) -> Check:
    """A lone item counts as a list of one."""
    return lambda value: [check(item) for item in (value if isinstance(value, list | tuple) else [value])]


def arguments(value: Any) -> list[str]:
    if not isinstance(value, list | tuple):
        raise _refusal(value, 'a list with a string for each argument, such as ["--cutoff", "10"]')
    return [scalar(item) for item in value]


def table_of(check: Check, check_key: Check = text) -> Check:
    def check_table(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise _refusal(value, "a table, such as { name = ... }")
        return checked(value, {check_key(key): check for key in value})

    return check_table


def inputs(value: Any) -> dict[str, str]:
    """Tables may be listed, and then go by their own names."""
    named = value if isinstance(value, Mapping) else {table: table for table in list_of(text)(value)}
    return dict(table_of(text)(named))


def sql_list(value: Any) -> str:
    """A list as SQL spells it, which may also be given item by item, or as {column: type}."""
    if isinstance(value, Mapping):
        value = [
            '"{}" {}'.format(key.replace('"', '""'), kind) for key, kind in table_of(text)(value).items()
        ]
    return text(", ".join(list_of(text)(value)))


def seconds(value: Any) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and (
        parts := re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]{2,}?|[a-z]?)", value.lower())
    ):
        unit = parts[2].removesuffix("s") if len(parts[2]) > 2 else parts[2] or "s"
        amount = float(parts[1]) * _SECONDS.get(unit, 0)
    if type(amount) not in (int, float) or not 0 < amount <= _LONGEST_SECONDS:
        raise _refusal(value, 'a number of seconds, or a time such as "90 minutes", of up to a year')
    return float(amount)


def size(value: Any) -> str:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT])(?:I?B)?", str(value).upper())
    if not parts or not float(parts[1]):
        raise _refusal(value, 'a size such as "512MB" or "4GB"')
    return f"{parts[1]}{parts[2].replace('K', 'k')}B"


def authorization(value: Any) -> str | dict[str, Any]:
    if not isinstance(value, Mapping):
        return text(value)
    folders = list_of(text)
    return checked(
        value,
        {"network": flag, "read_folders": folders, "write_folders": folders, "secrets": list_of(variable)},
    )


def parameter(value: Any) -> parameters.Parameter:
    """A default, or {type, default} of which one will do."""
    given = value if isinstance(value, Mapping) else {"default": value}
    keys = checked(given, {"type": one_of(*parameters.TYPES), "default": scalar})
    default = keys.get("default")
    declared = parameters.Parameter(
        keys.get("type") or parameters.type_of(given.get("default")) or "text", default
    )
    try:
        if default is not None:
            parameters.parsed("", declared, default)
    except InvalidOption as error:
        raise Mistake(f"{default!r} is no {declared.type}", hint=error.hint) from None
    return declared


def schedule(value: Any) -> str:
    with _as_mistake():
        Schedule.read(text(value))
    return str(value)


def timezone(value: Any) -> str:
    with _as_mistake():
        return zone_named(text(value)).key


@contextmanager
def _as_mistake() -> Iterator[None]:
    try:
        yield
    except InvalidJob as error:
        raise Mistake(error.message, hint=error.hint) from None
