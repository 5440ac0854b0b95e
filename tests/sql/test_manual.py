"""The manual says what the code does."""

import re

import pytest
from support import ROOT, run

from stoperator import errors, resources

WORD_COUNT = """
SELECT sto.install_file('mapper', 'mapper.py', $$ ...text or bytea... $$);   -- identifier, file name, content [, schema =>]
SELECT sto.replace_file('mapper', 'mapper.py', $$ ... $$);   -- installs if absent; sto.remove_file('mapper') removes
SET sto.file_path = 'public, models';         -- Teradata's SEARCHUIFDBPATH; a Teradata database is a schema here

SELECT sto.create_operator('word_count', 'python3 mapper.py', returns => 'word text, n int');
SELECT * FROM word_count('barrier');
SELECT sto.script_into('words', 'barrier', 'python3 mapper.py', returns => 'word text, n int');  -- creates, or appends by column name; gives the row count
SELECT * FROM sto.script_as(NULL::words, 'SELECT * FROM barrier', 'python3 mapper.py', partition_by => 'id', order_by => 'name DESC');
SELECT * FROM sto.script('barrier', 'python3 mapper.py', returns => 'word text, n int') AS t(word text, n int);
"""  # noqa: E501


@pytest.fixture
def psql(server, caller):
    def printed_lines(script):
        url = server.url(caller.info.dbname, caller.info.user)
        result = run(server.bin / "psql", "-XAtq", "-vON_ERROR_STOP=1", url, input=script)
        assert (result.returncode, result.stderr) == (0, "")
        return list(filter(None, result.stdout.splitlines()))

    return printed_lines


def test_the_word_count_runs_in_each_form(caller, psql):
    caller.execute("CREATE TABLE barrier AS SELECT 1 AS id, 'Old Macdonald Had A Farm'::varchar(25) AS name")
    mapper = (ROOT / "stoperator/data/scripts/mapper.py").read_text()
    words = ["1|1", "Old|1", "Macdonald|1", "Had|1", "A|1", "Farm|1"]
    assert psql(WORD_COUNT.replace("$$ ... $$", f"$${mapper}$$")) == [*words, "6", *words, *words]


def test_the_page_of_errors_lists_every_class_with_its_sqlstate():
    page = (ROOT / "docs/reference/errors.md").read_text()
    listed = re.findall(r"^\| (?:`(\w{5})`|none|any other) \| `(\w+)` \|", page, re.MULTILINE)
    classes = [
        value
        for value in vars(errors).values()
        if isinstance(value, type)
        and errors.Error in value.__mro__[1:]
        # The page names these below its table.
        and errors.ArgumentError not in value.__mro__[1:]
    ]
    assert sorted(listed) == sorted((kind.sqlstate or "", kind.__name__) for kind in classes)
    assert all(type(errors.with_sqlstate(code, "")).__name__ == name for code, name in listed if code)


def test_each_of_our_sqlstates_in_the_sql_has_a_class():
    text = "".join(path.read_text() for path in resources.SQL.rglob("*.sql"))
    raised = set(re.findall(r"'(ST\d{3}|01ST\d)'", text))
    assert "ST001" in raised
    assert [code for code in raised if type(errors.with_sqlstate(code, "")) is errors.DatabaseError] == []
