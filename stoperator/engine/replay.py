"""Leaves a replayed instance's setting in a folder, for a debugger."""

import shlex
import shutil
from pathlib import Path

from stoperator.engine.amp import variables
from stoperator.engine.launch.shell import write_python_commands
from stoperator.engine.plan import Plan


def keep_setting(plan: Plan, files: Path, folder: Path) -> None:
    """work/ is the script's folder, `input` its stdin, and `run` repeats the command, unconfined."""
    shutil.copytree(files, folder / "work")
    for path in (folder / "work").rglob("*"):
        path.chmod(0o755)
    write_python_commands(folder)
    (folder / "input").touch()
    (folder / "command").write_text(plan.command + "\n")
    amp = plan.replay and plan.replay.amp
    exports = "".join(
        f"export {name}={shlex.quote(value)}\n" for name, value in variables(plan, amp or 0).items()
    )
    (folder / "run").write_text(
        '#!/usr/bin/env bash\nkept=$(cd "$(dirname "$0")" && pwd)\nexport PATH="$kept/bin:$PATH"\n'
        f'{exports}cd "$kept/work" && exec bash "$kept/command" <"$kept/input"\n'
    )
    (folder / "run").chmod(0o755)


def keep_input(data: bytes, folder: Path) -> None:
    with (folder / "input").open("ab") as kept:
        kept.write(data)
