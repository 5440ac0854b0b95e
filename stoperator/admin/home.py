"""Where stoperator keeps its state."""

import os
from pathlib import Path

import platformdirs

from stoperator.admin.account import user_namespace

_SYSTEM_HOME = Path("/var/lib/stoperator")


def home() -> Path:
    if chosen := os.environ.get("STOPERATOR_HOME"):
        return Path(chosen).expanduser().resolve()
    personal = platformdirs.user_data_path("stoperator").resolve()
    # Root's server may have to run as another account, which cannot enter root's own folders.
    if os.geteuid() == 0 and not personal.exists() and (_SYSTEM_HOME.exists() or not user_namespace()):
        return _SYSTEM_HOME
    return personal
