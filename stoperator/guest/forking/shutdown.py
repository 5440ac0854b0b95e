"""Ends a forked child as Python normally does, but skips unloading the libraries, which is most of the cost."""

import atexit
import gc
import io
import os
import sys

from .imports import is_safe
from .learning import Learner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Releasing one of these does nothing but flush and close it.
_FILES = {
    io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedReader, io.FileIO, io.BytesIO, io.StringIO,
}  # fmt: skip


class Exit:
    def __init__(self, at_start: set[str], loader: object) -> None:
        """Call this before loading any library, so that its exit hook runs last. `loader` is the script's loader."""
        self._at_start = at_start
        self._loader = loader
        self.libraries: dict[str, object] = {}
        self._learner: Learner | None = None
        self.has_succeeded = False
        atexit.register(self._end)

    def note_libraries(self, learner: Learner) -> None:
        self.libraries = {name: module for name, module in sys.modules.items() if name not in self._at_start}
        self._learner = learner

    def _end(self) -> None:
        if self._learner is None:
            return
        # A library that is not known to be safe may rely on a full shutdown.
        is_known = all(is_safe(name) for name in self._learner.tried if name in sys.modules)
        if self.has_succeeded and is_known and not _has_finalizers() and _flushes_standard_streams():
            # Only the script's files are left to close. The rest of a shutdown would copy pages just to free them.
            for alias in "__main__", "__mp_main__":
                sys.modules.pop(alias, None)
            gc.collect()
            self._release_survivors()
            flush_c_streams()
            if _flushes_standard_streams():
                os._exit(0)
        for name in *self.libraries, *self._learner.modules:
            if name.partition(".")[0] not in self._learner.own:
                sys.modules.pop(name, None)
        self._epilogue = sys.modules["epilogue of a fork"] = type(sys)("epilogue")
        vars(self._epilogue)["release"] = _WhenCleared(self._release_survivors)

    def _release_survivors(self) -> None:
        """Releases the script's objects that a library still refers to. They would otherwise never be closed."""
        # The matches are collected first, because the list of all objects keeps every object alive.
        held = [
            found
            for found in gc.get_objects()
            if type(found) is dict and found.get("__loader__") is self._loader
        ]
        for script_globals in held:
            release(script_globals)
        for survivor in gc.get_objects():
            if type(survivor) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                flushes(survivor)


def _has_finalizers() -> bool:
    """Whether an object that the script has made would run code on release. The libraries' are frozen, and not listed."""
    return any(hasattr(kind, "__del__") for kind in set(map(type, gc.get_objects())) - _FILES)


def flush_c_streams() -> None:
    if ctypes := sys.modules.get("ctypes"):
        ctypes.pythonapi.fflush(None)


def release(script_globals: "dict[str, Any]") -> None:
    """Deletes globals, newest first, so that a finalizer still finds the modules and files made before its object."""
    while script_globals:
        script_globals.popitem()


class _WhenCleared:
    """Calls a function when Python, while shutting down, clears the module that holds this object."""

    def __init__(self, function: "Callable[[], object]") -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


def flushes(stream: "Any") -> bool:
    try:
        stream.flush()
    except Exception:
        return False
    return True


def _flushes_standard_streams() -> bool:
    """Whether the original streams flush. If they do not, Python must report that and set the exit status itself."""
    return (
        (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)
        and flushes(sys.stdout)
        and flushes(sys.stderr)
    )
