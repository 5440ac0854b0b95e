"""A task's SQL: cut into statements, with each `:name` made a bound parameter."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

_TOKEN = re.compile(
    r"""
      [eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "(?:[^"]|"")*"
    | (?P<dollar>\$(?:[^\W\d]\w*)?\$).*?(?P=dollar)
    | --[^\n]* | /\* | :: | :[^\W\d]\w* | \w[\w$]* | \s+ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_OPERAND_END = re.compile(r"""[\w'")\]]""")
_QUERIES = ("select", "with", "values", "table", "(")
_CHANGES = ("insert", "update", "delete", "merge")
_OPENING = (["begin"], ["begin", "work"], ["begin", "transaction"], ["start", "transaction"])
_CLOSING = (["commit"], ["commit", "work"], ["commit", "transaction"], ["end"])


@dataclass(frozen=True)
class Statement:
    # Together they are its text, except that each comment is a blank.
    tokens: tuple[str, ...]

    def __str__(self) -> str:
        return "".join(self.tokens).strip()

    @property
    def words(self) -> list[str]:
        """The tokens but blanks, with each name as PostgreSQL takes it."""
        return [_folded(token) for token in self.tokens if not token.isspace()]

    @property
    def is_query(self) -> bool:
        return self.words[0] in _QUERIES

    @property
    def has_plan(self) -> bool:
        return self.is_query or self.words[0] in _CHANGES

    @property
    def controls_transaction(self) -> bool:
        first, *rest = self.words
        if first in ("start", "prepare"):
            return rest[:1] == ["transaction"]
        return first in ("begin", "commit", "end", "abort") or (first == "rollback" and "to" not in rest)

    def markers(self, declared: Collection[str]) -> dict[int, str]:
        """The parameters, by their token. Neither the end of a slice nor what follows a JSON key is one."""
        found, depth = {}, 0
        for index, (before, token) in enumerate(pairwise((" ", *self.tokens))):
            depth += (token == "[") - (token == "]")
            is_marker = token[0] == ":" and token[1:].isidentifier() and not _OPERAND_END.match(before[-1])
            if is_marker and (not depth or token[1:] in declared):
                found[index] = token[1:]
        return found

    def bound(self, values: Mapping[str, object], as_text: bool = False) -> tuple[str, list[object]]:
        """For a RawCursor. Each use of a string takes the type that its place needs, unless it is `as_text`."""
        tokens = list(self.tokens)
        numbers: dict[tuple[str, int | None], int] = {}
        for index, name in self.markers(values).items():
            is_string = isinstance(values[name], str)
            use = (name, index if is_string and not as_text else None)
            tokens[index] = f" ${numbers.setdefault(use, len(numbers) + 1)}" + "::text" * (
                is_string and as_text
            )
        return "".join(tokens).strip(), [values[name] for name, _ in numbers]

    def redirected(self, schema: str, tables: Collection[str]) -> Statement:
        """With the temporary tables of these names in place of the schema's."""
        tokens = list(self.tokens)
        for index, (first, dot, second) in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
            if dot == "." and _folded(first) == schema and _folded(second) in tables:
                tokens[index] = "pg_temp"
        return Statement(tuple(tokens))


def split(text: str) -> list[Statement]:
    """A BEGIN and COMMIT around them all are left out, since a task is one transaction anyway."""
    tokens = list(_tokens(text))
    cuts = [-1, *_ends(tokens), len(tokens)]
    pieces = [Statement(tuple(tokens[start + 1 : end])) for start, end in pairwise(cuts)]
    statements = [piece for piece in pieces if piece.words]
    if len(statements) > 1 and statements[0].words in _OPENING and statements[-1].words in _CLOSING:
        return statements[1:-1]
    return statements


def _ends(tokens: list[str]) -> Iterator[int]:
    """The semicolons outside brackets, and outside a function's BEGIN ATOMIC ... END."""
    brackets = blocks = 0
    previous = ""
    for index, token in enumerate(tokens):
        word = token.lower()
        brackets += (word == "(") - (word == ")")
        if (previous, word) == ("begin", "atomic") or (blocks and word == "case"):
            blocks += 1
        elif blocks and word == "end":
            blocks -= 1
        elif word == ";" and brackets <= 0 and not blocks:
            yield index
        previous = previous if word.isspace() else word


def _tokens(text: str) -> Iterator[str]:
    position = 0
    while found := _TOKEN.match(text, position):
        token, position = found[0], found.end()
        if token == "/*":
            token, position = _comment(text, found.start())
        yield " " if token.startswith("--") else token


def _comment(text: str, start: int) -> tuple[str, int]:
    """Comments nest. One that is never closed stays, for PostgreSQL to refuse."""
    depth = 0
    for mark in _COMMENT_MARK.finditer(text, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return " ", mark.end()
    return text[start:], len(text)


def _folded(token: str) -> str:
    return token[1:-1].replace('""', '"') if token[0] == '"' and len(token) > 2 else token.lower()
