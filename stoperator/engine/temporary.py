"""Temporary folders that go with this process, even if it is killed."""

import os
import secrets
import subprocess
import tempfile
from functools import cache

from stoperator.engine.forks import without_forks

# It waits in the background for the end of a pipe that only we hold.
_JANITOR = 'exec 3<&0; { read -r _ <&3; rm -rf -- "$0"*; } &'


def own_prefix() -> str:
    """For `tempfile`."""
    return _watched_prefix(os.getpid(), tempfile.gettempdir())


@cache
def _watched_prefix(pid: int, parent: str) -> str:
    prefix = f"stoperator-{secrets.token_hex(4)}-"
    heard, _held = os.pipe()
    with without_forks(), open(heard) as lifeline:
        subprocess.run(
            ["/bin/sh", "-c", _JANITOR, os.path.join(parent, prefix)],
            stdin=lifeline, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath}, cwd="/", start_new_session=True,
        )  # fmt: skip
    return prefix
