"""Gives a task's arguments to its shell command."""

import re
import shlex
from collections.abc import Sequence

from stoperator.errors import ConflictingOptions

_PIECE = re.compile(
    r"""(?P<literal>\\.|\$'(?:\\.|[^'\\])*'|'[^']*')|"(?:\\.|[^"\\])*"|(?P<comment>(?<![^\s;&|(])#[^\n]*)""",
    re.DOTALL,
)
_ALL = re.compile(r"\$\{?@")
_SOME = re.compile(r"\$\{?[1-9*]")
_FUNCTION = re.compile(r"\w\s*\(\s*\)|\bfunction\s")
_HAS_NO_PLACE = re.compile(r"[;&|]\s*\Z|(?<!<)<<(?!<)")


def with_arguments(command: str, args: Sequence[str]) -> str:
    """They are its positional parameters if it uses those, and are otherwise appended."""
    if not args:
        return command
    expanded = _PIECE.sub(_as_expanded, command)
    # In a function, $1 is the function's own.
    if _ALL.search(expanded) or (_SOME.search(expanded) and not _FUNCTION.search(expanded)):
        return f"set -- {shlex.join(args)}; {command}"
    if _HAS_NO_PLACE.search(expanded):
        raise ConflictingOptions(
            "args cannot be appended to a command that has a here-document or ends in ;, & or |",
            hint='Write "$@" where they belong.',
        )
    uncommented = _PIECE.sub(lambda piece: "" if piece["comment"] else piece[0], command)
    return f"{uncommented.rstrip()} {shlex.join(args)}"


def _as_expanded(piece: re.Match[str]) -> str:
    """Only what the shell itself acts on."""
    if piece["comment"]:
        return ""
    return "_" if piece["literal"] else re.sub(r"\\.|[<(]", "_", piece[0])
