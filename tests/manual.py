"""The code blocks of the Markdown pages. CONTRIBUTING.md says how to mark one."""

import doctest
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from support import ROOT, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])

_BLOCK = re.compile(
    r"^(?:<!-- (not run|file|run by): ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE
)
# Each language's interpreter, which reads the block on stdin, and its comment mark.
_LANGUAGES = {
    "sql": (["bash", "-c", 'psql -XAtq -vON_ERROR_STOP=1 "$STOPERATOR_URL"'], "-- "),
    "python": ([sys.executable, "-"], "# "),
    "sh": (["bash", "-euo", "pipefail", "-c", 'eval "$(cat)"'], "# "),
}


class Block(NamedTuple):
    mark: str
    remark: str
    language: str
    code: str


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text()) if found[2] != "text"]


def block_for(test_file, language):
    """The code of the block that is marked as run by this test file."""
    wanted = ("run by", str(Path(test_file).relative_to(ROOT)), language)
    [code] = (block.code for page in PAGES for block in blocks(page) if block[:3] == wanted)
    return code


def follow(block, folder, server, database_url):
    """Does as a reader would with one block, and compares what it prints with what its comments show."""
    if block.mark == "file":
        (folder / block.remark).write_text(block.code)
        return
    command, comment = _LANGUAGES[block.language]
    variables = {
        "STOPERATOR_URL": database_url,
        "PATH": f"{Path(sys.executable).parent}:{server.bin}:{os.environ['PATH']}",
    }
    done = run(*command, input=block.code, env=variables, cwd=folder)
    assert done.returncode == 0, f"{block.code}\n{done.stdout}{done.stderr}"
    if shown := "\n".join(re.findall(f"^{comment}(.*)", block.code, re.MULTILINE)):
        leniency = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(shown, done.stdout, leniency), (
            f"{block.code}\n{done.stdout}"
        )
