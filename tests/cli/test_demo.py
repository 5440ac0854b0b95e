import re

OBJECTS = """
    SELECT (SELECT count(*) FROM pg_namespace WHERE nspname !~ '^pg_'),
        (SELECT array_agg(b::text) FROM barrier b), (SELECT array_agg(content) FROM sto.files)
"""


def test_the_demo_repeats_and_leaves_the_database_as_it_was(cli, db):
    db.execute("CREATE TABLE barrier AS SELECT 'mine' AS x")
    db.execute("SELECT sto.install_file('mapper', 'mapper.py', 'mine')")
    before = db.execute(OBJECTS).fetchall()
    for _ in range(2):
        result = cli("demo")
        assert (result.returncode, result.stderr) == (0, "")
        assert "SELECT sto.create_operator(" in result.stdout
        words = re.findall(r"^ (\w+) +\| 1$", result.stdout, re.MULTILINE)
        assert set(words) == {"1", "Old", "Macdonald", "Had", "A", "Farm"}
        slopes = re.findall(r"^ +\d \| +365 \| +\S+ \| +(\S+) \|", result.stdout, re.MULTILINE)
        assert [round(float(slope), 1) for slope in slopes] == [-1.5, -0.5, 0.5, 1.5]
    assert db.execute(OBJECTS).fetchall() == before
