"""Each example runs by the commands of examples/README.md, and gives the results that are shown there."""

import re

import manual
import pytest
from support import ROOT

EXAMPLES = ROOT / "examples"
BLOCKS = {
    re.search(r"examples/([\w./]+)", block.code)[1]: block for block in manual.blocks(EXAMPLES / "README.md")
}


@pytest.mark.parametrize("example", BLOCKS)
def test_an_example_gives_its_results_and_leaves_nothing(example, db, server, database_url):
    assert "\n# " in BLOCKS[example].code
    manual.follow(BLOCKS[example], ROOT, server, database_url)
    left = """
        SELECT tablename FROM pg_tables WHERE schemaname !~ '^(sto|pg_.*|information_schema)$'
        UNION ALL SELECT identifier FROM sto.files UNION ALL SELECT name FROM sto.jobs
    """
    assert db.execute(left).fetchall() == []


def test_every_example_is_on_the_page():
    assert {name.split("/")[0] for name in BLOCKS} == {path.name for path in EXAMPLES.iterdir()} - {
        "README.md"
    }
