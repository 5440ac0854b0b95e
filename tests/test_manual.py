"""Every page's code blocks run, in order, in a database and a folder of the page's own."""

import re

import manual
import pytest
from support import ROOT


def name(page):
    return str(page.relative_to(ROOT))


def to_follow(page):
    return [block for block in manual.blocks(page) if block.mark in ("", "file")]


# tests/test_examples.py follows the page of the examples.
FOLLOWED = [page for page in manual.PAGES if to_follow(page) and page.parent.name != "examples"]


@pytest.mark.parametrize("page", FOLLOWED, ids=name)
def test_the_blocks_run_and_print_what_they_show(page, tmp_path, server, database_url):
    for block in to_follow(page):
        manual.follow(block, tmp_path, server, database_url)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sql", "SELECT 1;\n-- 2\n"),
        ("sql", "SELECT 1 / 0;\n"),
        ("python", "print(1, 2)\n# 1\n"),
        ("sh", "false\ntrue\n"),
    ],
)
def test_a_wrong_block_is_noticed(language, code, tmp_path, server):
    with pytest.raises(AssertionError, match=re.escape(code.splitlines()[0])):
        manual.follow(manual.Block("", "", language, code), tmp_path, server, server.url())


def test_no_block_is_overlooked():
    for page in manual.PAGES:
        text = page.read_text()
        assert text.count("```") == 2 * (len(manual.blocks(page)) + text.count("```text\n")), name(page)
        for block in manual.blocks(page):
            if block.mark == "run by":
                assert f'block_for(__file__, "{block.language}")' in (ROOT / block.remark).read_text()


def test_links_lead_somewhere():
    for page in manual.PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (name(page), target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (name(page), target, anchor)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [name(page) for page in manual.PAGES if f"]({name(page)})" not in readme] == ["README.md"]
