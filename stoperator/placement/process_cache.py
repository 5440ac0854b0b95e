"""The files of the runs in this process, kept by checksum until it ends."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from stoperator.engine import files
from stoperator.engine.plan import Plan
from stoperator.engine.temporary import own_prefix, temporary_folder

# The checksums that came from a database. It is told only of those.
_installed: set[str] = set()


def _folder() -> Path:
    return _folder_in(tempfile.gettempdir(), own_prefix())


@cache
def _folder_in(parent: str, prefix: str) -> Path:
    """Beside the runs' folders, so that they can link to it."""
    return Path(parent, f"{prefix}files-{secrets.token_hex(8)}")


def installed() -> list[str]:
    """Those that the database need not send."""
    return [checksum for checksum in list(_installed) if files.is_fit(_folder() / checksum)]


def take(plan: Plan, shipped: Mapping[str, memoryview], parts: Iterable[files.Part], most_bytes: int) -> Plan:
    """Gives the plan with the place of each file. `parts` are those of the installed files that were lacking."""
    folder, checksums = _folder(), {file.checksum for file in plan.files}

    def fill() -> None:
        folder.mkdir(0o700, exist_ok=True)
        for checksum, content in shipped.items():
            if not files.is_fit(folder / checksum):
                _write(content, folder / checksum)
        files.store(checksums, parts, folder)
        _installed.update(file.checksum for file in plan.files if file.schema is not None)
        files.expire(folder)
        files.trim(folder, most_bytes, checksums)

    return files.placed(plan, plan.files, folder, fill) if checksums else plan


def _write(content: memoryview, path: Path) -> None:
    """The checksum is our own, and the cache does not outlive a crash, so this neither verifies nor syncs."""
    with temporary_folder(path.parent) as arrivals:
        draft = Path(arrivals, path.name)
        draft.write_bytes(content)
        files.seal(draft)
        os.replace(draft, path)
