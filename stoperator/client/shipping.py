"""Packs a Python function, with the guest code that runs it, into one file that Python can execute."""

import io
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import cloudpickle

from stoperator.errors import FunctionUnavailable
from stoperator.resources import PACKAGE

FILE_NAME = "stoperator_function.zip"
COMMAND = f"python3 {FILE_NAME}"
# Pickled code runs only under the version that wrote it.
PYTHON = sysconfig.get_python_version()

_MAIN = """\
from stoperator_guest.functions import main

main({job!r}, __loader__.get_data("function.pickle"))
"""


def pack(function: object, mode: str, chunk_size: int, infers: bool) -> dict[str, bytes]:
    job = {"mode": mode, "chunk_size": chunk_size, "infers": infers, "python": PYTHON}
    members = {
        f"stoperator_guest/{path.name}": path.read_bytes() for path in (PACKAGE / "guest").glob("*.py")
    }
    members |= {"__main__.py": _MAIN.format(job=job).encode(), "function.pickle": _pickled(function)}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted(members.items()):
            # With no date, so that the same function has the same checksum and travels once.
            archive.writestr(zipfile.ZipInfo(name), content)
    return {FILE_NAME: packed.getvalue()}


def _pickled(function: object) -> bytes:
    try:
        with _own_modules_by_value():
            pickled: bytes = cloudpickle.dumps(function)
    except Exception as error:
        raise FunctionUnavailable(
            f"the function cannot be shipped: {error}",
            hint="It must not use a connection, an open file, a lock or a stoperator DataFrame from outside itself.",
        ) from error
    return pickled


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
