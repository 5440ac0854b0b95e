"""Turns a statement as a teradataml user writes it into one that psycopg runs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from psycopg import sql

from stoperator.client.checks import check_text

Parameters = Sequence[Any] | Mapping[str, Any] | None

_SEARCH_PATH = re.compile(r"\s*SET\s+SESSION\s+SEARCHUIFDBPATH\s*=\s*([^;]+?)[\s;]*", re.IGNORECASE)

# Strings, quoted names and comments come first, so that a marker is found only outside them.
_TOKEN = re.compile(
    r"""
      \b[eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*"
    | (?<![\w$])(?P<dollar>\$(?:[^\W\d]\w*)?\$).*?(?P=dollar)
    | --[^\n]* | /\*.*?\*/
    | (?P<psycopg>%(?:\([^)]+\))?[sbt]\b)
    | (?P<question>\?)
    """,
    re.VERBOSE | re.DOTALL,
)


class Statement(NamedTuple):
    text: str
    parameters: Any
    # The parameters are a list of rows, and the statement runs once for each.
    is_batch: bool


def prepare(text: str, parameters: Parameters) -> Statement:
    check_text("statement", text)
    text = from_teradata(text)
    if not parameters:
        return Statement(text, None, False)
    # Beside psycopg's markers a question mark is jsonb's operator, and a list is an array.
    if any(token["psycopg"] for token in _TOKEN.finditer(text)):
        return Statement(text, parameters, _all_are(parameters, tuple, Mapping))
    marked = _TOKEN.sub(lambda token: "%s" if token["question"] else token[0], text.replace("%", "%%"))
    return Statement(marked, parameters, _all_are(parameters, tuple, list))


def from_teradata(text: str) -> str:
    """PostgreSQL's spelling of `SET SESSION SEARCHUIFDBPATH`. Any other statement stays as it is."""
    found = _SEARCH_PATH.fullmatch(text)
    return sql.SQL("SET sto.file_path = {}").format(found[1]).as_string() if found else text


def _all_are(parameters: Parameters, *kinds: type) -> bool:
    return isinstance(parameters, Sequence) and all(isinstance(item, kinds) for item in parameters)
