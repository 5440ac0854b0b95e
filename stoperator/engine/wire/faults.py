"""A fault in the script's output. The engine adds which instance it came from."""

from dataclasses import dataclass

from stoperator.errors import Error


@dataclass
class OutputFault(Exception):
    kind: type[Error]
    # Counted from 0 within a block, until the decoder makes it the instance's line number.
    line: int
    problem: str
    hint: str
    # What the script printed, whole: secrets must be removed before it is shortened.
    printed: str | None = None
    column: str | None = None
