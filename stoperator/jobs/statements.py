"""A task's SQL: cut into statements, with each `:name` made a bound parameter."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from stoperator.db.names import unquoted
from stoperator.db.tokens import is_comment, tokenize

_OPERAND_END = re.compile(r"""[\w'")\]]""")
_QUERIES = ("select", "with", "values", "table", "(")
_CHANGES = ("insert", "update", "delete", "merge")
_OPENING = (["begin"], ["begin", "work"], ["begin", "transaction"], ["start", "transaction"])
_CLOSING = (["commit"], ["commit", "work"], ["commit", "transaction"], ["end"])


@dataclass(frozen=True)
class TaskStatement:
    # Together they are its text, except that each comment is a blank.
    tokens: tuple[str, ...]

    def __str__(self) -> str:
        return "".join(self.tokens).strip()

    @property
    def words(self) -> list[str]:
        """The tokens other than blanks, with names unquoted or in lower case, as PostgreSQL takes them."""
        return [_folded(token) for token in self.tokens if not token.isspace()]

    @property
    def is_query(self) -> bool:
        return self.words[0] in _QUERIES

    @property
    def has_plan(self) -> bool:
        return self.is_query or self.words[0] in _CHANGES

    @property
    def changes_rows_in_with(self) -> bool:
        return self.words[0] == "with" and "returning" in self.words

    @property
    def controls_transaction(self) -> bool:
        first, *rest = self.words
        if first in ("start", "prepare"):
            return rest[:1] == ["transaction"]
        return first in ("begin", "commit", "end", "abort") or (first == "rollback" and "to" not in rest)

    def markers(self, declared: Collection[str]) -> dict[int, str]:
        """The names of its parameters, by their tokens' places. The colon of an array slice or a JSON pair marks none."""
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

    def redirected(self, schema: str, tables: Collection[str]) -> TaskStatement:
        """With the temporary tables of these names in place of the schema's."""
        tokens = list(self.tokens)
        for index, (first, dot, second) in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
            if dot == "." and _folded(first) == schema and _folded(second) in tables:
                tokens[index] = "pg_temp"
        return TaskStatement(tuple(tokens))


def split(text: str) -> list[TaskStatement]:
    """A BEGIN and COMMIT around them all are left out, since a task is one transaction anyway."""
    tokens = [" " if is_comment(token) else token for token in tokenize(text)]
    cuts = [-1, *_ends(tokens), len(tokens)]
    pieces = [TaskStatement(tuple(tokens[start + 1 : end])) for start, end in pairwise(cuts)]
    statements = [piece for piece in pieces if piece.words]
    if len(statements) > 1 and statements[0].words in _OPENING and statements[-1].words in _CLOSING:
        return statements[1:-1]
    return statements


def names_listed(text: str) -> list[str]:
    """The names between commas. One that has a comma is in double quotes."""
    return [unquoted(item.strip()) for item in re.findall(r'(?:"[^"]*"|[^,])+', text)]


def names_in(text: str) -> list[str]:
    """Every word that may be a name, in lower case. Those in strings count too, such as in a DO block."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\w+)', text.lower())]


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


def _folded(token: str) -> str:
    return unquoted(token) if token[0] == '"' else token.lower()
