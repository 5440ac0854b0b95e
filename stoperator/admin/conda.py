"""Fetches a program that the machine lacks from conda-forge."""

from __future__ import annotations

import asyncio
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stoperator.errors import SetupError

_COMPLETE = ".complete"


def is_fetched(prefix: Path) -> bool:
    return (prefix / _COMPLETE).exists()


def fetch(requirement: str, prefix: Path) -> None:
    """Install a package and what it needs. A prefix cannot be moved, so a marker shows that it is whole."""
    print(f"Fetching {requirement} from conda-forge into {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        # A notebook's own thread already runs an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _install(requirement, prefix)).result()
    except Exception as error:  # rattler's errors share no base class
        raise SetupError(
            f"could not fetch {requirement} from conda-forge",
            detail=str(error),
            hint="Check the network, or install it with the system's package manager.",
        ) from None
    (prefix / _COMPLETE).touch()


async def _install(requirement: str, prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"], [requirement], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, prefix, show_progress=True)
