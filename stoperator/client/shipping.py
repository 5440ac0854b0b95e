"""Packs a Python function, with the guest code that runs it, as files to ship with a call."""

import dis
import io
import linecache
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from stoperator.errors import FunctionUnavailable
from stoperator.resources import PACKAGE

_SCRIPT_NAME = "stoperator_function.py"
_ARCHIVE_NAME = "stoperator_function.zip"
COMMAND = f"python3 {_SCRIPT_NAME}"
# Pickled code runs only under the version that wrote it.
PYTHON = sysconfig.get_python_version()

# By file name and line number.
Sources = dict[str, dict[int, str]]

# A warm interpreter imports what `__preload__` lists.
_SCRIPT = """\
__preload__ = {modules!r}
import sys

sys.path.insert(0, __file__.removesuffix("py") + "zip")
from stoperator_guest import channel

pipes = channel.take_over()
from stoperator_guest.functions import main

main({job!r}, channel.__loader__.get_data("function.pickle"), *pipes)
"""
_GUEST_NEEDS = {"cloudpickle", "difflib", "pandas", "pyarrow.compute", "pyarrow.csv", "pyarrow.pandas_compat"}


def pack(function: object, mode: str, chunk_size: int, infers: bool) -> dict[str, bytes]:
    pickled, modules, sources = _pickled(function)
    job = {"mode": mode, "chunk_size": chunk_size, "infers": infers, "python": PYTHON, "sources": sources}
    guest = {f"stoperator_guest/{path.name}": path.read_bytes() for path in (PACKAGE / "guest").glob("*.py")}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in [*sorted(guest.items()), ("function.pickle", pickled)]:
            # With no date, so that the same function has the same checksum, and finds its warm interpreter.
            archive.writestr(zipfile.ZipInfo(name), content)
    script = _SCRIPT.format(job=job, modules=sorted(modules | _GUEST_NEEDS))
    return {_SCRIPT_NAME: script.encode(), _ARCHIVE_NAME: packed.getvalue()}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also notes the modules that the function refers to or imports, and the source of its code."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.sources: Sources = {}

    def reducer_override(self, pickled: Any) -> Any:
        if isinstance(pickled, CodeType) and pickled.co_filename:
            self._note_source(pickled)
            # cloudpickle drops the file's name, so it is put back after loading.
            return methodcaller("replace", co_filename=pickled.co_filename), (
                pickled.replace(co_filename=""),
            )
        if isinstance(pickled, ModuleType):
            self.modules.add(pickled.__name__)
        elif isinstance(pickled, type | FunctionType):
            self.modules.add(str(pickled.__module__))
        reduced = super().reducer_override(pickled)
        if isinstance(pickled, FunctionType) and reduced is not NotImplemented:
            self.modules |= {
                step.argval for step in dis.get_instructions(pickled) if step.opname == "IMPORT_NAME"
            }
        return reduced

    def _note_source(self, code: CodeType) -> None:
        """Only its own lines: the rest of the file may hold a password."""
        last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
        lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
        self.sources.setdefault(code.co_filename, {}).update(enumerate(lines, code.co_firstlineno))


def _pickled(function: object) -> tuple[bytes, set[str], Sources]:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    try:
        with _own_modules_by_value():
            pickler.dump(function)
    except Exception as error:
        raise FunctionUnavailable(
            f"the function cannot be shipped: {error}",
            hint="It must not use a connection, an open file, a lock or a stoperator DataFrame from outside itself.",
        ) from error
    return pickled.getvalue(), pickler.modules, pickler.sources


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """The user's own modules are not installed where the function runs, so what it needs of them goes along."""
    libraries = (sysconfig.get_path("stdlib"), f"{PACKAGE}/")
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for name, module in list(sys.modules.items())
        if _is_own(name, module, libraries) and name not in registered
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: Any, libraries: tuple[str, ...]) -> bool:
    # Through its dict, because asking a lazy module for an attribute may import it.
    facts = vars(module) if isinstance(module, ModuleType) else {}
    file = facts.get("__file__") or ""
    is_library = file.startswith(libraries) or "-packages/" in file
    return file.endswith(".py") and facts.get("__name__") == name and not is_library
