"""Resolves and builds an environment on the engine's own host, under the launcher that will run the script."""

import copy
import hashlib
import os
import shlex
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from uv import find_uv_bin

from stoperator.engine import host
from stoperator.engine.environments import build_access, pythons, store, uv_commands
from stoperator.engine.launch import shell
from stoperator.engine.launch.launcher import Process
from stoperator.engine.plan import Access, Environment, Plan, Wire
from stoperator.engine.pump import Pump, WakeupPipe
from stoperator.engine.stderr import Transcript
from stoperator.errors import Error

# A build serves every later call, so it is not held to the limits of the call that happens to come first.
_LEAST_PROCESSES = 4096
_LEAST_SCRATCH = 4 << 30
_LEAST_STDERR = 64 << 10
# A client cannot tell which locks a database still uses, so it removes a build that has been idle for this long.
_CLIENT_IDLE_SECONDS = 30 * 86400


@dataclass(frozen=True)
class Build:
    """What a launcher needs to show an environment to a script."""

    # The folder that holds venv/.
    folder: Path
    python: pythons.Python
    is_writable: bool


class BuildsOnHost(ABC):
    """The part of a launcher that provides environments."""

    def __init__(self, builds: Path | None) -> None:
        """`builds` is the server's store. Without it, the user's personal store is used."""
        self._builds = builds
        self.build: Build | None = None

    @abstractmethod
    def prepare(self, plan: Plan, folder: Path) -> None: ...

    @abstractmethod
    def start(self, variables: Mapping[str, str]) -> Process: ...

    @contextmanager
    def provide(self, plan: Plan, folder: Path, stopping: threading.Event) -> Iterator[Environment]:
        assert plan.environment
        builder = _Builder(self, plan, plan.environment, folder, stopping)
        environment = builder.resolve()
        assert environment.pins and environment.lock
        builds = (self._builds or store.personal()).absolute()
        if self._builds is None:
            store.sweep(builds, [environment.lock], _CLIENT_IDLE_SECONDS)
        interpreter = hashlib.sha256(os.fsencode(builder.python.program)).hexdigest()[:8]
        place = builds / f"{environment.lock}-{interpreter}"
        self.build = Build(place, builder.python, is_writable=False)
        if plan.replay and plan.replay.keep:
            shutil.rmtree(plan.replay.keep / "bin")
            shell.write_python_commands(plan.replay.keep, shell.python_of(place))
        with store.using(place, environment.pins, lambda: builder.install(environment, place), stopping):
            yield environment


class _Builder:
    def __init__(
        self, launcher: BuildsOnHost, plan: Plan, asked: Environment, folder: Path, stopping: threading.Event
    ) -> None:
        self.python = pythons.find(asked.python)
        self._uv = os.path.realpath(find_uv_bin())
        self._launcher = launcher
        self._plan = plan
        self._asked = asked
        self._folder = folder
        self._stopping = stopping

    def resolve(self) -> Environment:
        asked = self._asked
        if asked.pins is not None:
            return asked
        command = uv_commands.resolve_command(asked, shlex.quote(self._uv), self.python.program)
        with TemporaryDirectory(dir=self._folder) as unused:
            return uv_commands.locked(
                asked, self._run(command, asked.requirements, Path(unused), uv_commands.not_resolved)
            )

    def install(self, environment: Environment, place: Path) -> None:
        """Builds in a subfolder, since packages run code as they are built and must not be able to change the pins."""
        work = place / "work"
        work.mkdir()
        command = uv_commands.install_command(shlex.quote(self._uv), self.python.program)
        self._run(command, environment.pins or "", work, uv_commands.not_built)
        (work / "venv").rename(place / "venv")
        shutil.rmtree(work, ignore_errors=True)

    def _run(self, command: str, text: str, work: Path, failure: Callable[[Environment, str], Error]) -> str:
        """Runs the command with `text` as its stdin, and gives its stdout."""
        access = build_access.of(self._asked)
        plan = self._plan_of(command, access)
        launcher = copy.copy(self._launcher)
        launcher.build = Build(work, self.python, is_writable=True)
        pieces, printed, stderr = iter([[text.encode() + b"\n"]]), b"", Transcript(plan)
        with TemporaryDirectory(dir=self._folder) as folder, closing(WakeupPipe()) as wakeup:
            launcher.prepare(plan, Path(folder))
            with closing(launcher.start(access.variables)) as process:
                pump = Pump(process, plan, wakeup, lambda: next(pieces, None), stderr)
                while pump.exit_status is None:
                    if self._stopping.is_set():
                        raise uv_commands.stopped()
                    printed += pump.step()
        if pump.exit_status:
            raise failure(self._asked, stderr.take())
        return printed.decode()

    def _plan_of(self, command: str, access: build_access.BuildAccess) -> Plan:
        limits = self._plan.limits
        return replace(
            self._plan,
            command=command,
            protocol="lines",
            wire=Wire(),
            files=[],
            folders=[],
            shared=None,
            access=Access(True, (self._uv, *access.paths), (), access.secrets),
            limits=replace(
                limits,
                memory=max(limits.memory, host.memory() // 2),
                processes=max(limits.processes, _LEAST_PROCESSES),
                scratch=max(limits.scratch, _LEAST_SCRATCH),
                stderr=max(limits.stderr, _LEAST_STDERR),
            ),
        )
