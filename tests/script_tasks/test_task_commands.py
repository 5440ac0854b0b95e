"""Script tasks through the real commands."""

JOB = """
name = "chain"
[[task]]
name = "make"
script = "make.py"
[[task]]
name = "double"
command = "awk '{ print $1 \\"\\\\t\\" 2 * $1 }'"
inputs = ["made"]
returns = "*, twice int"
into = "doubled"
[[task]]
name = "again"
command = "cat"
inputs = ["seed"]
returns = "*"
into = "copied"
[[task]]
name = "total"
sql = "SELECT sum(twice + n) FROM doubled, (SELECT n AS m FROM copied) AS c"
into = "total"
"""
MAKE = """
from datastar import *
sandbox = Project.connect_to("public").get_sandbox()
sandbox.write_table(sandbox.read_table("seed") + 1, "made")
"""


def test_a_job_of_scripts_is_checked_and_run(db, cli, tmp_path, rows):
    db.execute("CREATE TABLE seed AS SELECT 1 AS n")
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "make.py").write_text(MAKE)
    for command in (["create", tmp_path / "job.toml"], ["check", "chain"], ["run", "chain"]):
        done = cli("job", *command)
        assert done.returncode == 0, done.stderr
    assert (rows("doubled"), rows("total")) == ([(2, 4)], [(6,)])
