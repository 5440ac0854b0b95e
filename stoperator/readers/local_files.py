"""Files on the user's machine, named in Python or on the command line."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from stoperator.checks import FilePath, check_text, check_type
from stoperator.errors import InputFileError, MissingFile, WrongValue

_MOST_IN_A_FOLDER = 2000
_INCLUDE = re.compile(r"^[ \t]*(?:-r|--requirement)[ \t=]*([^:\s][^:\n]*?)(?:[ \t]+#.*)?\s*?$", re.MULTILINE)


def check_path(name: str, value: object) -> None:
    check_type(name, value, str | os.PathLike, "a str or a path")
    check_text(name, str(value))


def read_local(path: FilePath) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise MissingFile(
            f"cannot read {os.fspath(path)!r}: {error.strerror}",
            2300,
            hint=f"Check the path. A relative one starts at {Path.cwd()}.",
        ) from None


def path_list(name: str, value: FilePath | Sequence[FilePath] | None) -> Sequence[FilePath]:
    check_type(name, value, str | os.PathLike | Sequence | None, "a path or a list of paths")
    paths = [value] if isinstance(value, str | os.PathLike) else value or []
    for path in paths:
        check_path(f"each of {name}", path)
    return paths


def shipped(scripts: Iterable[Path], binaries: Iterable[Path] = ()) -> dict[str, bytes]:
    """The files of one run, by name. Those of a folder go byte for byte, and have their paths as their names."""
    is_binary = dict.fromkeys(scripts, False) | dict.fromkeys(binaries, True)
    names = [os.path.basename(os.path.abspath(path)) for path in is_binary]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise WrongValue(
            f"two files are named {repeated[0]}", hint="A run's files share one folder. Rename one of them."
        )
    files: dict[str, bytes] = {}
    for name, (path, raw) in zip(names, is_binary.items(), strict=True):
        if (folder := path.expanduser()).is_dir():
            files |= {
                f"{name}/{file.relative_to(folder).as_posix()}": read_local(file)
                for file in _files_in(folder)
            }
        else:
            files[name] = read_local(path) if raw else runnable(read_local(path))
    return files


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files, which are where tools keep their state and people their secrets."""
    found: list[Path] = []
    waiting = [(folder, {folder.resolve()})]
    while waiting and len(found) <= _MOST_IN_A_FOLDER:
        parent, enclosing = waiting.pop()
        try:
            paths = sorted(parent.iterdir())
        except OSError as error:
            raise MissingFile(f"cannot read {str(parent)!r}: {error.strerror}", 2300) from None
        for path in paths:
            if path.name.startswith(".") or path.name == "__pycache__":
                continue
            if path.is_dir() and path.resolve() not in enclosing:
                waiting.append((path, enclosing | {path.resolve()}))
            elif path.is_file():
                found.append(path)
    if not 0 < len(found) <= _MOST_IN_A_FOLDER:
        raise WrongValue(
            f"the folder {folder} has {f'over {_MOST_IN_A_FOLDER:,}' if found else 'no'} files to ship",
            hint="Hidden files are left out. Libraries belong in an environment, and many small files in an archive.",
        )
    return found


def runnable(content: bytes) -> bytes:
    """A shipped file as a shell can run it: text loses its CRLF and its byte order mark."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content
    return content if "\0" in text else text.replace("\r\n", "\n").encode()


def read_requirements(path: Path, including: tuple[Path, ...] = ()) -> str:
    """Reads a requirements file with its included files written out, since the database keeps a single text."""
    if path.resolve() in including:
        raise InputFileError(f"{path} includes itself", hint="Take out the -r line that closes the circle.")
    try:
        text = read_local(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputFileError(f"{path} is not UTF-8 text", hint="Save it as UTF-8.") from None
    check_text(str(path), f"# {text}")
    return _INCLUDE.sub(
        lambda found: read_requirements(path.parent / found[1], (*including, path.resolve())), text
    )
