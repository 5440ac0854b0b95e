"""Where the shipped folders are."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel carries these inside the package; a checkout has them beside it.
_ROOT = PACKAGE if (PACKAGE / "sql").is_dir() else PACKAGE.parent

SQL = _ROOT / "sql"
SANDBOX = _ROOT / "sandbox"
DATA = PACKAGE / "data"
RELAY = PACKAGE / "placement" / "server" / "relay.py"
