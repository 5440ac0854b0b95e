"""No confinement: for callers who could run programs on this host anyway."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from stoperator.engine.launch import shell
from stoperator.engine.launch.local import LocalProcess
from stoperator.engine.plan import Plan


class PlainLauncher:
    def __init__(self, reason: str) -> None:
        self.unconfined_reason: str | None = reason

    def prepare(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        shell.write_python_commands(folder)

    def start(self, variables: Mapping[str, str]) -> LocalProcess:
        scratch = Path(tempfile.mkdtemp(prefix="scratch", dir=self._folder))
        (scratch / "work").mkdir()
        path = shell.search_path(self._folder, f"{os.environ.get('PATH') or '/usr/bin'}:{shell.SYSTEM_PATH}")
        return LocalProcess(
            shell.command_line(self._plan, self._folder),
            {"PATH": path, "HOME": str(scratch), "TMPDIR": str(scratch), **variables},
            self._plan.limits.memory,
            lambda pids: _disk_usage(scratch) >= self._plan.limits.scratch,
            cwd=scratch / "work",
            clean_up=partial(shutil.rmtree, scratch, ignore_errors=True),
        )


def _disk_usage(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total
