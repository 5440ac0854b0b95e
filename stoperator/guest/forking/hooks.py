"""Exit hooks in a process that outlives its script. atexit has no way to list them, or to run only some."""

import atexit
import os
import sys

from .leaving import flushes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Hook = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Hooks:
    """Notes each hook as it is registered, until `stop` is called."""

    def __init__(self) -> None:
        self._register, self._unregister = atexit.register, atexit.unregister
        vars(atexit).update(register=self.register, unregister=self.unregister)
        # What a library registers as it is imported undoes that import, so it waits for the process's end.
        self._lasting: list[Hook] = []
        self._passing: list[Hook] = []
        # The script's working folder and the folder that holds its file, once it runs.
        self.own_folders: tuple[str, ...] = ()
        # A module of the user's would register its hook only once, and keeps what that hook has dealt with.
        self.can_run_early = True

    def stop(self) -> None:
        vars(atexit).update(register=self._register, unregister=self._unregister)

    def register(self, function: "Callable[..., Any]", /, *arguments: object, **named: object) -> object:
        self._register(function, *arguments, **named)
        frame, is_import = sys._getframe().f_back, not self.own_folders
        while frame and not is_import and frame.f_globals.get("__name__") != "__main__":
            is_import = frame.f_code.co_name == "<module>"
            if self._is_own(frame.f_code.co_filename):
                self.can_run_early = False
            frame = frame.f_back
        (self._lasting if is_import else self._passing).append((function, arguments, named))
        return function

    def _is_own(self, file: str) -> bool:
        return not file.startswith("<") and os.path.abspath(file).startswith(self.own_folders)

    def unregister(self, function: "Callable[..., Any]", /) -> None:
        self._unregister(function)
        for hooks in self._lasting, self._passing:
            hooks[:] = [hook for hook in hooks if hook[0] != function]

    def begin_instance(self) -> None:
        """weakref.finalize registers its hook once, and is out of use after that has run."""
        if weakref := sys.modules.get("weakref"):
            weakref.finalize._registered_with_atexit = weakref.finalize._shutdown = False

    def end_instance(self) -> None:
        weakref = sys.modules.get("weakref")
        if weakref and weakref.finalize._registered_with_atexit:
            self._passing[:0] = [hook for hook in self._lasting if hook[0] == weakref.finalize._exitfunc]
        if self._passing:
            self._replace(self._passing)
            atexit._run_exitfuncs()
            self._replace(self._lasting)
            self._passing = []
        # logging's own hook would also close the handlers.
        if logging := sys.modules.get("logging"):
            for reference in reversed(logging._handlerList):
                flushes(reference())

    def _replace(self, hooks: "list[Hook]") -> None:
        atexit._clear()
        for function, arguments, named in hooks:
            self._register(function, *arguments, **named)
