"""Reads the installed packages' entry points once, for all children.

Libraries look for their plugins there on first use, and that opens a file in every installed package.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def remember() -> None:
    """Call this after an import, while sys.path has only the installed libraries."""
    metadata: Any = sys.modules.get("importlib.metadata")
    if metadata is None or hasattr(metadata.entry_points, "__wrapped__"):
        return
    read, installed, finders = metadata.entry_points, list(sys.path), _finders()
    try:
        found = read()
    except Exception:
        # The script will meet the same fault, if it looks.
        return

    def entry_points(**selection: str) -> object:
        added = [folder for folder in sys.path if folder not in installed]
        is_same = [
            folder for folder in sys.path if folder in installed
        ] == installed and _finders() == finders
        if is_same and not list(metadata.distributions(path=added)):
            return found.select(**selection)
        return read(**selection)

    vars(entry_points)["__wrapped__"] = read
    metadata.entry_points = entry_points


def _finders() -> list[object]:
    return [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
