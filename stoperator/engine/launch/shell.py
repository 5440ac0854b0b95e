"""The shell and the Python that a command runs under."""

import shlex
import sys
from pathlib import Path

from stoperator.engine.plan import Plan

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
# Where a confined script finds the launcher's folder.
INSIDE = Path("/sto")
# The engine counts processes, and names the limit. This much above it, the kernel stops a fork bomb.
PROCESS_MARGIN = 64


def write_python_commands(folder: Path, python_word: str = shlex.quote(sys.executable)) -> None:
    """A script, because a link to a virtual environment's Python would start the Python beneath it."""
    (folder / "bin").mkdir()
    python = folder / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec {python_word} "$@"\n')
    python.chmod(0o755)
    for alias in ("python3", "tdpython3"):
        python.with_name(alias).symlink_to("python")


def search_path(folder: Path, rest: str) -> str:
    return f"{folder / 'bin'}:{rest}:{Path(sys.executable).parent}"


def confined_variables(path: str) -> dict[str, str]:
    return {"PATH": path, "HOME": "/tmp", "TMPDIR": "/tmp"}


def command_line(plan: Plan, folder: Path, setup: str = "", last_check: str = "true") -> list[str]:
    """An outer shell stays as the command's parent, so that a death by signal always shows as 128 + n."""
    links = f"cp -Rs {shlex.quote(str(folder / 'files'))}/. . 2>&3 || exit;" if plan.files else ""
    # When memory runs out, the kernel should pick a script and not PostgreSQL.
    outer = (
        f"exec 3>&2 2>/dev/null; echo 1000 >/proc/self/oom_score_adj; ulimit -c 0; {setup} {links}"
        f'bash -c "$0" 2>&3 3>&- && {last_check}; exit $?'
    )
    return ["bash", "-c", outer, plan.command]
