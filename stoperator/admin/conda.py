"""Fetches a program that the machine lacks from conda-forge."""

from __future__ import annotations

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from stoperator.errors import SetupError

_COMPLETE = ".complete"


def is_fetched(prefix: Path) -> bool:
    return (prefix / _COMPLETE).exists()


def fetch(prefix: Path, *requirements: str) -> None:
    """Install packages and what they need. A prefix cannot be moved, so a marker shows that it is whole."""
    wanted = " and ".join(requirements)
    print(f"Fetching {wanted} from conda-forge into {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    # In a process of its own, because rattler's threads can crash a Python that exits soon after.
    fetcher = subprocess.run(
        [sys.executable, "-P", "-m", __name__, prefix, *requirements], stdout=subprocess.PIPE, text=True
    )
    if fetcher.returncode:
        raise SetupError(
            f"could not fetch {wanted} from conda-forge",
            detail=fetcher.stdout.strip(),
            hint="Check the network, or install it with the system's package manager.",
        )
    (prefix / _COMPLETE).touch()


async def _install(prefix: Path, requirements: list[str]) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"], requirements, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, prefix, show_progress=True)


if __name__ == "__main__":
    try:
        asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # rattler's errors share no base class
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
