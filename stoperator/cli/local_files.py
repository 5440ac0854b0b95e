"""Local files named on the command line."""

from collections.abc import Sequence
from pathlib import Path

from stoperator.errors import DuplicateFile, InputFileError


def read_local(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputFileError(
            f"cannot read {path}: {error.strerror}", hint="Give the path of a file."
        ) from None


def shipped(scripts: Sequence[Path], binaries: Sequence[Path]) -> dict[str, bytes]:
    """The files of one run, by name."""
    from stoperator.placement.call import script_bytes

    names = [path.name for path in (*scripts, *binaries)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DuplicateFile(
            f"two files are named {repeated[0]}", hint="A run's files share one folder. Rename one of them."
        )
    files = {path.name: script_bytes(read_local(path)) for path in scripts}
    return files | {path.name: read_local(path) for path in binaries}
