"""The command line, the templates and the manual."""

import json
import re

import pytest
from manual import block_for

from stoperator import Job
from stoperator.jobs.templates import new_job, templates

SCORE = """
    import argparse, sys
    from domomagic import *
    parser = argparse.ArgumentParser()
    parser.add_argument("--cutoff", type=int, required=True, help="the least good total")
    totals = read_dataframe("Store Totals")
    print("scoring \\x1b[31m", len(totals))
    print("a warning", file=sys.stderr)
    write_dataframe(totals.assign(is_good=totals["total"] >= parser.parse_args().cutoff))
"""


@pytest.fixture
def nightly(write):
    write("score.py", SCORE)
    write("orders.csv", "store,day,amount\n1,2024-03-01,4\n1,2024-03-02,8\n2,2024-03-01,3\n2,2023-03-01,30\n")
    return write("nightly.toml", 'tags = ["night", "café"]\n' + block_for(__file__, "toml"))


def test_the_manuals_job_from_create_to_drop(cli, nightly, rows):
    assert cli("job", "create", nightly).stdout == "Stored job nightly: orders, totals, score.\n"
    nightly.with_name("score.py").unlink()
    done = cli("job", "run", "nightly")
    assert "score: 2 rows into scores" in done.stdout and done.stderr == "  a warning\n"
    assert rows("SELECT store, is_good FROM scores ORDER BY 1") == [(1, True), (2, False)]

    listed = json.loads(cli("runs", "--tag", "night", "--format", "json").stdout)
    assert [run["command"].split()[-1] for run in listed] == ["score", "totals", "orders"]
    logs = "Job log:\n  scoring \\x1b[31m 2\nError log:\n  a warning\n"
    for run_id in (listed[0]["run"], re.search(r"runs (\w+)", done.stdout)[1]):
        assert cli("runs", run_id).stdout.endswith(logs)
    described = cli("job", "describe", "nightly", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "caf\\xe9" in described
    assert "--cutoff (required) the least good total" in described and "succeeded" in described

    nightly.with_name("orders.csv").unlink()
    failed = cli("job", "run", "nightly", "-p", "since=2023-01-01")
    assert failed.returncode == 1 and "job nightly failed at task orders: cannot read" in failed.stderr
    assert json.loads(cli("job", "list", "--format", "json").stdout)[0]["state"] == "failed"
    assert [cli("job", "drop", "nightly", *more).returncode for more in ([], ["--if-exists"], [])] == [
        0,
        0,
        1,
    ]


def test_a_preview_sets_inferred_columns_against_declared_ones(cli, nightly, rows):
    nightly.write_text(nightly.read_text() + 'returns = "store int, total numeric, grade text"\n')
    shown = cli("job", "preview", nightly, "--rows", "1")
    assert re.search(r"store +declared integer, inferred bigint\n", shown.stdout), shown.stderr
    assert re.search(
        r"grade +declared text, NOT PRODUCED\n +is_good +NOT DECLARED, inferred boolean", shown.stdout
    )
    assert "a warning" in shown.stdout and shown.stdout.count("(1 row)") == 3
    assert rows("SELECT FROM pg_tables WHERE schemaname = 'public'") == []


def test_the_manuals_python(database_url, monkeypatch, capsys):
    monkeypatch.setenv("STOPERATOR_URL", database_url)
    exec(block_for(__file__, "python") + "import stoperator; stoperator.remove_context()", {})
    assert capsys.readouterr().out == "[{'numbers': 5}, {'squares': 5}]\n"


RESULTS = {
    "export": ("SELECT count(*) FROM example_sales", 90),
    "import-folder": ("SELECT min(sku) FROM example_products, example_stores", "001"),
    "model-per-group": ("SELECT round(slope) FROM example_trends WHERE store = 3", 3),
    "score": ("SELECT bool_or(is_unusual) AND NOT bool_and(is_unusual) FROM example_scores", True),
    "transform": ("SELECT store FROM example_ranks WHERE rank = 1", 3),
}


@pytest.mark.parametrize("template", templates())
def test_each_template_works(context, template, tmp_path, rows):
    job = Job.from_file(new_job(tmp_path / "my job", template))
    job.check()
    exported = tmp_path / "my job/exported/sales.csv"
    if template == "export":
        assert "sample would replace" in job.preview()["export"].skipped and not exported.exists()
    job.execute()
    query, value = RESULTS[template]
    assert rows(query) == [(value,)]
    assert rows("SELECT name FROM sto.jobs") == [("my job",)]
    assert template != "export" or len(exported.read_text().splitlines()) == 91
