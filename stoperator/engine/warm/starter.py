"""Starts one AMP's processes: warm where that does the same as cold."""

import os
import site
import sys
import threading
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path

from stoperator.engine.launch.launcher import Launcher, Process
from stoperator.engine.plan import Plan
from stoperator.engine.warm.command import server_command
from stoperator.engine.warm.interpreter import ForkedProcess, HostLauncher, Interpreter
from stoperator.engine.warm.pool import POOL
from stoperator.guest.channel import FUNCTION_FILE


class Starter:
    """Holds the lease on at most one warm interpreter, until it is closed."""

    def __init__(self, plan: Plan, launcher: Launcher, files: Path, stopping: threading.Event) -> None:
        self._plan = plan
        self._launcher = launcher
        self._files = files
        self._stopping = stopping
        # A fork without an exec is not safe on macOS.
        self._command = server_command(plan) if plan.start != "cold" and sys.platform == "linux" else None
        self._key: Hashable = None
        self._interpreter: Interpreter | None = None
        self._last: ForkedProcess | None = None
        # How the latest process started: cold, warm or reuse.
        self.how = "cold"

    def start(self, variables: Mapping[str, str]) -> Process:
        own = {name: value for name, value in variables.items() if name.startswith("STO_")}
        if self._last is None or not self._last.left_it_fit:
            self._interpreter = self._lease({name: variables[name] for name in variables.keys() - own})
        if self._interpreter is None:
            self.how = "cold"
            return self._launcher.start(variables)
        reuse = self._plan.start == "reuse" and self._plan.protocol == "lines"
        self.how = "reuse" if reuse else "warm"
        self._last = self._interpreter.fork(own, reuse)
        return self._last

    def _lease(self, variables: Mapping[str, str]) -> Interpreter | None:
        plan, launcher = self._plan, self._launcher
        if self._command is None or not isinstance(launcher, HostLauncher):
            return None
        has_function = plan.protocol == "frames" and (self._files / FUNCTION_FILE).exists()
        files = frozenset(
            file.name if has_function and file.name == FUNCTION_FILE else file for file in plan.files
        )
        # All that the interpreter and its confinement were made from. Secrets are among the variables.
        self._key = (
            plan.owner, plan.environment, self._command, files, tuple(plan.folders),
            replace(plan.limits, timeout=0), repr(plan.access), frozenset(variables.items()), type(launcher),
            _last_install(),
        )  # fmt: skip
        if idle := POOL.take(self._key):
            if has_function:
                idle.replace_file(self._files / FUNCTION_FILE)
            return idle
        interpreter, is_ready = POOL.new(), False
        try:
            server_plan = replace(plan, command=self._command)
            is_ready = interpreter.start(server_plan, launcher, self._files, variables, self._stopping)
        finally:
            if not is_ready:
                interpreter.close()
                self._command = None
        return interpreter if is_ready else None

    def close(self) -> None:
        if self._interpreter and self._last and self._last.left_it_fit and self._interpreter.end_reuse():
            POOL.give_back(self._key, self._interpreter)
        elif self._interpreter:
            self._interpreter.close()


def _last_install() -> tuple[int, ...]:
    """Installing, upgrading or removing a package changes the folder that holds it."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder))
