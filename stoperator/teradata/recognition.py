"""Tells the statements that only Teradata has from PostgreSQL's, which must pass untouched."""

from __future__ import annotations

from collections.abc import Iterator

_WORDS = ("script_command", "sysuif", "searchuifdbpath", "hashamp", "hashrow")
_STATEMENTS = {("CALL", "SYSUIF", "."), ("SET", "SESSION", "SEARCHUIFDBPATH")}


def is_teradata(text: str) -> bool:
    lowered = text.lower()
    if lowered.split(maxsplit=1)[:1] == ["database"]:
        return True
    # Most statements end here, without the cost of loading sqlglot.
    if not any(word in lowered for word in _WORDS):
        return False
    words = ["", *_words(text)]
    runs = set(zip(words, words[1:], words[2:], strict=False))
    # Not sto.hashamp(), nor the definition of a function.
    calls = {name for before, name, after in runs if after == "(" and before not in (".", "FUNCTION")}
    return bool(calls & {"SCRIPT_COMMAND", "HASHAMP", "HASHROW"} or runs & _STATEMENTS)


def _words(text: str) -> Iterator[str]:
    """As PostgreSQL would read them, so nothing inside its strings and comments counts."""
    from sqlglot.dialects.postgres import Postgres
    from sqlglot.errors import TokenError

    class Tokenizer(Postgres.Tokenizer):
        # Otherwise all that follows CALL is one token.
        COMMANDS = set()  # noqa: RUF012

    try:
        tokens = Tokenizer(Postgres()).tokenize(text)
    except TokenError:
        return
    for token in tokens:
        yield text[token.start : token.end + 1].upper()
