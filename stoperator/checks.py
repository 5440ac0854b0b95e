"""The checks that many arguments share."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from numbers import Integral
from types import UnionType
from typing import Any

from stoperator.errors import SetupError, WrongType, WrongValue

# Windows has no fork, and can only be the client of a server that runs the scripts.
IS_UNIX = hasattr(os, "fork")

# One name or several.
Names = str | Sequence[str]
FilePath = str | os.PathLike[str]


def check_type(name: str, value: object, kind: type | UnionType, described: str) -> None:
    if not isinstance(value, kind):
        raise WrongType(f"{name} must be {described}, not {type(value).__name__}", 2008)


def check_text(name: str, value: object) -> None:
    check_type(name, value, str, "a str")
    if not str(value).strip():
        raise WrongValue(f"{name} must not be empty or blank", 2004)
    # libpq would stop reading there.
    if "\0" in str(value):
        raise WrongValue(f"{name} must not hold a NUL character")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise WrongValue(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}", 2007)


def check_count(name: str, value: int) -> None:
    check_type(name, value, Integral, "an int")
    if value < 0:
        raise WrongValue(f"{name} must not be negative, and is {value}", 2024)


def check_positive(name: str, value: int) -> None:
    check_type(name, value, Integral, "an int")
    if value < 1:
        raise WrongValue(f"{name} must be 1 or more, and is {value}", 2024)


def text_list(name: str, value: Any) -> list[str]:
    """The names in an argument that takes one, several or None."""
    if value is None:
        return []
    check_type(name, value, str | list | tuple, "a str or a list of str")
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items:
        raise WrongValue(f"{name} must not be an empty list", 2004)
    for item in items:
        check_text(name, item)
    return items


def flag_each(name: str, value: Any, count: int) -> list[bool]:
    """One flag for each of `count` order columns, from one flag or a list."""
    flags = list(value) if isinstance(value, list | tuple) else [value]
    for flag in flags:
        check_type(name, flag, bool, "a bool or a list of bool")
    if isinstance(value, bool):
        return flags * count
    if len(flags) != count:
        raise WrongValue(f"{name} has {len(flags)} values for {count} order columns", 2089)
    return flags


def require_unix(what: str, hint: str = "On Windows, use server placement, or run it in WSL.") -> None:
    if not IS_UNIX:
        raise SetupError(f"{what} needs Linux or macOS", hint=hint)
