"""Users' text, made safe for a terminal."""

import re
import sys


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def on_one_line(text: str) -> str:
    return printable(text).replace("\t", "\\t").replace("\n", "\\n")


def say(text: str) -> None:
    print(printable(text), flush=True)


def say_on_stderr(text: str) -> None:
    print(printable(text), file=sys.stderr)
