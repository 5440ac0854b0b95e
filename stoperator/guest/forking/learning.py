"""Learns what a script imports as it runs, and has those modules ready for its later instances.

A child notes its imports in memory that it shares with the server. The script can write there too, so the server
takes the notes only as suggestions, and imports nothing but installed modules that are known to be safe.
"""

import mmap
import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder

from .hidden import HiddenImport
from .imports import is_safe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_NOTES_BYTES = 1 << 20
# A note is a line. It has a module's name, and then this mark or the variables that the script had changed.
_OWN = "=own"


class Learner:
    """It is the first finder in sys.meta_path, so it hears of each import of a module that is not loaded."""

    def __init__(self) -> None:
        """Call this while sys.path has only the installed libraries."""
        self._installed = list(sys.path)
        self._variables = dict(os.environ)
        self._notes = mmap.mmap(-1, _NOTES_BYTES)
        # The process that writes the notes. The script's own children would write over them.
        self._writer = 0
        self._imports: list[HiddenImport] = []
        self._hidden: dict[str, HiddenImport] = {}
        self._noted: list[list[str]] = []
        # The modules that the script has files of its own for.
        self.own: set[str] = set()
        # Those that this process has tried to import, and that were not hidden.
        self.tried: list[str] = []
        # Those that the server has imported, or has tried to.
        self._settled: set[str] = set()
        # Those that it has hidden.
        self.modules: dict[str, Any] = {}
        sys.meta_path.insert(0, self)

    def loaded(self, name: str) -> "Any":
        """The module, even if it is hidden, or None."""
        return sys.modules.get(name) or self.modules.get(name)

    def begin_notes(self) -> None:
        self._writer = os.getpid()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A caller that only looks, as importlib.util.find_spec does, must get the real answer.
        caller = sys._getframe(1).f_back
        if caller is None or caller.f_code.co_name != "_find_and_load_unlocked":
            return None
        if path is None and self._has_own_file(name):
            self.own.add(name)
            self._note(name, _OWN)
        hidden = self._hidden.get(name)
        if hidden and not hidden.is_shown and name.partition(".")[0] not in self.own:
            return ModuleSpec(name, hidden)  # type: ignore[arg-type]
        self.tried.append(name)
        if name not in self._settled and is_safe(name):
            changed = {variable for variable, _ in os.environ.items() ^ self._variables.items()}
            self._note(name, *(variable for variable in changed if not variable.startswith("STO_")))
        return None

    def _has_own_file(self, name: str) -> bool:
        spec = PathFinder.find_spec(name, [folder for folder in sys.path if folder not in self._installed])
        return spec is not None and spec.origin is not None

    def _note(self, *words: str) -> None:
        line = " ".join(words).encode("ascii", "replace") + b"\n"
        if os.getpid() == self._writer and self._notes.tell() + len(line) < _NOTES_BYTES:
            self._notes.write(line)

    def read_notes(self) -> bool:
        """Takes those of the last child. Gives whether `learn` has anything to do."""
        size = self._notes.find(b"\0") % _NOTES_BYTES
        text, self._notes[:size] = self._notes[:size].decode("ascii", "replace"), bytes(size)
        self._noted = [words for line in text.splitlines() if (words := line.split())]
        self.own.update(name for name, *rest in self._noted if rest == [_OWN])
        return any(self._wanted()) or not self.own.isdisjoint(self._hidden)

    def _wanted(self) -> "Iterator[str]":
        for name, *changed in self._noted:
            if name in self._settled or name.partition(".")[0] in self.own or not is_safe(name):
                continue
            # A library may read a variable as it is imported. Only the changes that libraries make happen here too.
            if not all(any(variable in made.variables for made in self._imports) for variable in changed):
                return
            yield name

    def learn(self) -> None:
        """Exits if a child could then differ from a cold start."""
        for name in self._wanted():
            made = HiddenImport(name, self._imports, self.loaded("random"))
            self._imports.append(made)
            self._hidden |= dict.fromkeys(made.modules, made)
            self.modules |= made.modules
            self._settled.update([name], made.modules, self.tried)
            self.tried.clear()
        # A cold start would give the libraries the script's file in place of this module.
        if not self.own.isdisjoint(self._hidden):
            sys.exit()
