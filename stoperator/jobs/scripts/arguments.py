"""A Python script's argparse arguments, found without running it."""

from collections.abc import Sequence
from typing import NamedTuple


class Argument(NamedTuple):
    # Such as --cutoff, or a positional argument's name.
    name: str
    required: bool
    # As the script spells it. None if it has none.
    default: str | None
    help: str | None


def list_arguments(script: str, content: bytes) -> list[Argument]:
    """`script` is the file's name. Other languages than Python have none."""
    raise NotImplementedError


def check_arguments(script: str, content: bytes, args: Sequence[str | None]) -> list[str]:
    """What the script's parser would say against `args`. None stands for a value that is not known yet."""
    raise NotImplementedError
