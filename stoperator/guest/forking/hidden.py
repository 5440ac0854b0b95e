"""An import that the server has made and then undone, so that a script sees nothing of it until it asks for it."""

import os
import sys
import warnings

from . import entry_points

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # An entry of warnings.filters, and whether it was appended.
    Filter = tuple[tuple[Any, ...], bool]

# Python's own filters. They hide warnings that a script may turn on.
_DEFAULT_FILTERS = list(warnings.filters)
# It matches no warning, and divides the filters that an import puts first from those that it appends.
_DIVIDER = ("ignore", None, type("Divider", (Warning,), {}), None, 0)
# The state of `random` has this many words of 32 bits, and then its position among them.
_WORDS = 624


class HiddenImport:
    """It is also the loader of its modules."""

    is_shown: bool

    def __init__(self, name: str, earlier: "list[HiddenImport]", random: "Any") -> None:
        """Imports the module. Exits if that does anything which `exec_module` could not repeat.

        `random` is the module of that name, if it is loaded.
        """
        position = _position(random)
        modules, variables = set(sys.modules), dict(os.environ)
        has_succeeded, filters = _import(name)
        loaded = dict(sys.modules)
        self._needs: list[HiddenImport] = [other for other in earlier if other.is_shown]
        for other in self._needs:
            other._hide()
        theirs = [entry for other in self._needs for entry in other._filters]
        self._filters: list[Filter] = [entry for entry in filters if entry not in theirs]
        # An import that draws random numbers changes those that a script gets after setting a seed.
        self._draws: int = (
            _position(random) - position - sum(other._draws for other in self._needs)
        ) % _WORDS
        self.modules = {name: module for name, module in sys.modules.items() if name not in modules}
        self.variables = dict(os.environ.items() - variables.items())
        if (self.modules and not has_succeeded) or variables.items() - os.environ.items():
            sys.exit()
        # Python also makes each module an attribute of its package.
        self._attributes = []
        for name, module in self.modules.items():
            package, _, child = name.rpartition(".")
            if (
                package not in self.modules
                and getattr(loaded.get(package), "__dict__", {}).get(child) is module
            ):
                self._attributes.append((vars(loaded[package]), child, module))
        self._hide()

    def _hide(self) -> None:
        for package, child, _ in self._attributes:
            package.pop(child, None)
        for name in self.modules:
            sys.modules.pop(name, None)
        for name in self.variables:
            os.environ.pop(name, None)
        self.is_shown = False

    def _show(self) -> None:
        for package, child, module in self._attributes:
            package[child] = module
        sys.modules.update(self.modules)
        # multiprocessing's other name for the script.
        if "__mp_main__" in self.modules:
            sys.modules["__mp_main__"] = sys.modules["__main__"]
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)
        if self._draws:
            sys.modules["random"].getrandbits(32 * self._draws)
        for entry, is_appended in self._filters:
            warnings._add_filter(*entry, append=is_appended)  # type: ignore[attr-defined]
        self.is_shown = True

    def create_module(self, spec: object) -> None:
        """Python makes an empty module, and then takes whatever `exec_module` has put in its place."""

    def exec_module(self, module: object) -> None:
        for needed in self._needs:
            if not needed.is_shown:
                needed._show()
        self._show()


def _position(random: "Any") -> int:
    return random.getstate()[1][-1] if random else 0


def _import(name: str) -> "tuple[bool, list[Filter]]":
    """Gives whether it has succeeded, and the warning filters that it would add. Exits if it warns."""
    has_succeeded = True
    with warnings.catch_warnings(record=True) as raised:
        filters: Any = warnings.filters
        filters[:] = before = [*(entry for entry in filters if entry not in _DEFAULT_FILTERS), _DIVIDER]
        try:
            __import__(name)
            entry_points.remember()
        except Exception:
            has_succeeded = False
    if raised:
        sys.exit()
    divider = filters.index(_DIVIDER)
    added = [(entry, False) for entry in reversed(filters[:divider])] + [
        (entry, True) for entry in filters[divider:]
    ]
    return has_succeeded, [pair for pair in added if not any(pair[0] is entry for entry in before)]
