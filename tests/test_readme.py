"""The README's examples, in order, as a reader would run them."""

import os
import re
import sys
from pathlib import Path

from support import ROOT, run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_examples_run(cli, database_url):
    environment = {
        "STOPERATOR_URL": database_url,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    [sql], [python], [_, shell] = (blocks("README.md", language) for language in ("sql", "python", "sh"))
    assert cli("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", input=sql).stdout.split() == ["0|0", "1|1", "2|2"]
    printed = run(sys.executable, "-c", python, env=environment)
    assert re.search(r"(?s)2 +2(\.0)?\n.*2 +29 +58", printed.stdout), printed.stderr
    assert re.search(r"2 \| +2\n", run("bash", "-c", shell, env=environment).stdout)


def test_the_functions_pages_example_runs(database_url):
    [python] = blocks("docs/functions.md", "python")
    printed = run(sys.executable, "-c", python, env={"STOPERATOR_URL": database_url})
    assert re.search(r"1 +2(\.0)?\n +2 +-1(\.0)?\n", printed.stdout), printed.stderr


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE
            )
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, target, anchor)
