"""An environment that lacks what the adapters need borrows it from the runner's Python, if that is the same version."""

from __future__ import annotations

import json
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

LENT = ["pandas", "pyarrow", "numpy", "dateutil", "pytz", "six", "tzdata"]


class _Lender:
    """It comes last among the finders, so the environment's own versions win."""

    def __init__(self, python: str, folders: dict[str, str]) -> None:
        self._python = python
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._folders or self._python != sysconfig.get_python_version():
            return None
        return PathFinder.find_spec(name, [self._folders[name]])


def borrow() -> None:
    if not any(isinstance(finder, _Lender) for finder in sys.meta_path):
        # The runner has written it.
        sys.meta_path.append(_Lender(**json.loads(Path(__file__).with_name("lent.json").read_bytes())))
