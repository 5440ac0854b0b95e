"""Starts one AMP's processes: warm where that does the same as cold."""

import os
import re
import site
import sys
import threading
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path

from stoperator.engine.launch.launcher import Launcher, Process
from stoperator.engine.plan import Plan
from stoperator.engine.warm.interpreter import FORK_SERVER, ForkedProcess, HostLauncher, WarmInterpreter
from stoperator.engine.warm.pool import POOL

# Nothing that the shell would expand, redirect or run.
_WORD = r"""(?:[\w@%+=:,./-]|'[^']*'|"[^"$`\\]*")+"""
_PLAIN = re.compile(
    rf"(?P<python>(?:[A-Za-z_]\w*=(?:{_WORD})? +)*)(?:python3?|tdpython3)(?P<flags>(?: +-(?:[uBsOb]+|W ?[\w:.]+))*)"
    rf" +(?P<call>(?P<script>[\w./][\w./-]*\.py)(?: +{_WORD})*) *;?",
    re.ASCII,
)


def _server_command(plan: Plan) -> str | None:
    """The command that starts a fork server for the plan's, with the same flags, variables and arguments."""
    plain = _PLAIN.fullmatch(plan.command.strip())
    if plain is None or re.search(
        r"\b(PATH|TMPDIR|STO_\w+|PYTHON(PATH|HOME|USERBASE|SAFEPATH|INSPECT))=", plain["python"]
    ):
        return None
    if plain["script"].rpartition("/")[2] not in {file.name for file in plan.files}:
        return None
    return f'{plain["python"]}exec python3{plain["flags"]} "${{PATH%%:*}}/{FORK_SERVER}" {plain["call"]}'


class Starter:
    """Holds the lease on at most one warm interpreter, until it is closed."""

    def __init__(
        self,
        plan: Plan,
        launcher: Launcher,
        files: Path,
        stopping: threading.Event,
        allows_reuse: bool,
        replaceable_file: str | None,
    ) -> None:
        """The last two are the protocol's."""
        self._plan = plan
        self._launcher = launcher
        self._files = files
        self._stopping = stopping
        self._reuses = allows_reuse and plan.start == "reuse"
        self._replaceable = replaceable_file
        # A fork without an exec is not safe on macOS.
        self._command = _server_command(plan) if plan.start != "cold" and sys.platform == "linux" else None
        self._key: Hashable = None
        self._interpreter: WarmInterpreter | None = None
        self._last: ForkedProcess | None = None
        # How the latest process started: cold, warm or reuse.
        self.how = "cold"

    def start(self, variables: Mapping[str, str], inputs: Path | None) -> Process:
        own = {name: value for name, value in variables.items() if name.startswith("STO_")}
        shared = {name: variables[name] for name in variables.keys() - own}
        if self._last is None or not self._last.left_it_fit:
            self._interpreter = self._lease(shared)
        while self._interpreter and not self._interpreter.await_imports(self._stopping):
            # A learned import has spoiled it, and would spoil the next one too.
            self._interpreter.close()
            self._interpreter = self._last = None
            self._interpreter = self._lease(shared)
            if self._interpreter:
                self._interpreter.learns = False
        if self._interpreter is None:
            self.how = "cold"
            return self._launcher.start(variables, inputs)
        self.how = "reuse" if self._reuses else "warm"
        self._last = self._interpreter.fork(own, inputs, self._reuses)
        return self._last

    def _lease(self, variables: Mapping[str, str]) -> WarmInterpreter | None:
        plan, launcher = self._plan, self._launcher
        if self._command is None or not isinstance(launcher, HostLauncher):
            return None
        files = frozenset(file.name if file.name == self._replaceable else file for file in plan.files)
        # All that the interpreter and its confinement were made from. Secrets are among the variables.
        self._key = (
            plan.owner, plan.environment, self._command, files, tuple(plan.folders),
            replace(plan.limits, timeout=0), repr(plan.access), frozenset(variables.items()), type(launcher),
            bool(plan.inputs), _last_install(),
        )  # fmt: skip
        if idle := POOL.take(self._key):
            if self._replaceable in files:
                idle.replace_file(self._files / str(self._replaceable))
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
