"""`stoperator sql`, on whole files."""

import json
import pickle
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from support import require, run

JOBS = Path(__file__).parent / "jobs"
MAPPED = f"--map-path=/home/ann/plant={JOBS}"
NIGHTLY = [JOBS / "load.fastload", JOBS / "fit_then_score.bteq"]
SCORES = "taken,expected\n2024-01-18,14.0\n2024-01-18,21.0\n"


@pytest.fixture
def plant(td):
    td((JOBS / "load.fastload").read_text(), paths={"/home/ann/plant": str(JOBS)})
    return td


@pytest.mark.parametrize("options", [[], ["--dialect=teradata"], ["--placement=client"]])
def test_load_fit_and_score(cli, options):
    done = cli("sql", *NIGHTLY, MAPPED, "--format=csv", *options)
    assert (done.returncode, done.stdout) == (0, SCORES), done.stderr
    assert "loaded 8 rows" in done.stderr
    assert "secret" not in done.stderr


def test_the_printed_postgresql_gives_the_same(cli, db, server, database_url):
    printed = cli("sql", "--print", *NIGHTLY, MAPPED)
    assert printed.returncode == 0, printed.stderr
    assert "secret" not in printed.stdout
    assert db.execute("SELECT to_regnamespace('plant')").fetchone() == (None,)
    done = run(server.bin / "psql", "-Xq", "--csv", "-vON_ERROR_STOP=1", database_url, input=printed.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(SCORES)


def test_batch_scoring_survives_its_first_run(plant, tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps((2.0, 10)))
    for failures in (2, 0):
        plant.run((JOBS / "batch_score.sql").read_text(), folder=tmp_path)
        assert (len(plant.errors), plant.results) == (failures, [[(8, 178.0)]])


def test_clusters_in_r(plant):
    require(shutil.which("Rscript"), "R is not installed")
    rows = plant((JOBS / "clusters.sql").read_text(), folder=JOBS)
    total = (None, None, 4)
    assert rows == [(2, 3, None), (10, 1, None), total, (1, 1, None), (Decimal("10.7"), 3, None), total]


def test_a_two_stage_aggregate_in_awk(plant):
    assert plant((JOBS / "two_stages.sql").read_text(), script={"amps": 3}) == [
        ("MÁLAGA", 8.25),
        ("OSLO", 4.0),
    ]


def test_it_goes_on_after_a_failure_unless_told(cli):
    text = "\ufeffSEL 1 AS a;\r\nDROP TABLE absent;\r\nSEL\r\n  CSUM(1, 1);\r\nSEL 2 AS b"
    done = cli("sql", "--format=csv", input=text.encode())
    assert (done.returncode, done.stdout) == (1, b"a\n1\nb\n2\n")
    assert b'line 2: table "absent" does not exist' in done.stderr
    assert b"line 4, column 3: the function CSUM" in done.stderr
    done = cli("sql", "--format=json", "--stop-on-error", "-c", text)
    assert (done.returncode, json.loads(done.stdout)) == (1, [{"a": 1}])


def test_it_starts_in_the_default_database(cli, db):
    db.execute("CREATE SCHEMA shop")
    assert cli("sql", "--format=csv", "--database", "Shop", "-c", "SEL DATABASE AS d").stdout == "d\nshop\n"


def test_a_transaction_left_open_is_rolled_back(cli, db):
    done = cli("sql", "-c", "BT; CT t (n INT);")
    assert done.returncode == 1
    assert db.execute("SELECT to_regclass('t')").fetchone() == (None,)


def test_check_lists_each_statement_and_runs_none(cli, db):
    text = """.set width 80
        CREATE MULTISET TABLE t (d DATE);
        SEL * FROM SCRIPT(ON elsewhere PARTITION BY k SCRIPT_COMMAND('cat') RETURNS('k INT'));
        SEL a / b FROM elsewhere;
        SEL d * 2 FROM t;"""
    done = cli("sql", "--check", "-c", text)
    listed = [line.split(": ")[:2] for line in done.stdout.splitlines() if line.startswith("-c:")]
    statuses = ["ignored", "translated", "translated", "unchecked", "unsupported"]
    assert listed == [[f"-c:{line}", status] for line, status in enumerate(statuses, 1)]
    assert "line 5, column 13" in done.stdout
    assert done.returncode == 1
    assert db.execute("SELECT to_regclass('t')").fetchone() == (None,)


def test_print_needs_no_database_and_marks_what_it_leaves_out(cli, db, tmp_path):
    text = "SEL COUNT(*) FROM t WHERE s = 'a' AND n = 1 GROUP BY s;\nMERGE INTO\nt;"
    printed = cli("sql", "--print", "--url", f"postgresql:///none?host={tmp_path}", "-c", text)
    assert printed.returncode == 1
    assert "-- NOT TRANSLATED: line 2, column 1" in printed.stdout
    db.execute("CREATE TABLE t AS SELECT * FROM (VALUES ('a'::varchar, 1), ('A ', 1)) AS t(s, n)")
    assert db.execute(printed.stdout).fetchall() == [(2,)]


def test_a_client_only_database(cli, new_database):
    url = new_database(installed=False)
    assert cli("install", "--client-only", "--url", url).returncode == 0
    script = "SCRIPT(SCRIPT_COMMAND('echo 1') RETURNS('n INT'))"
    query = f"SEL SUM(n) - HASHAMP() AS one FROM {script};"
    assert "--placement client" in cli("sql", "--url", url, "--placement=server", "-c", query).stderr
    done = cli(
        "sql",
        "--url",
        url,
        "--format=csv",
        "-c",
        f"{query} CV v AS SEL * FROM {script}",
    )
    assert done.stdout == "one\n1\n"
    assert "a view cannot run a script" in done.stderr


def test_an_ordinary_role(cli, db, role_url):
    db.execute(f'GRANT CREATE ON DATABASE "{db.info.dbname}" TO sto_author')
    done = cli(
        "sql",
        *NIGHTLY,
        MAPPED,
        "--format=csv",
        "--url",
        role_url("sto_author"),
        "-c",
        "CT t AS (SEL HASHAMP()) WITH DATA",
    )
    assert (done.returncode, done.stdout) == (0, SCORES), done.stderr


def test_bteq_jumps(td):
    status = td.run("""
        DROP TABLE absent;
        .set width 80
        .IF ERRORCODE = 3807 THEN .GOTO Fresh
        SEL 'skipped'; MERGE;
        .LABEL other
        .LABEL FRESH
        .set separator ';'; SEL 1 UNION SEL 2;
        .IF ERRORCODE <> 0 THEN .QUIT 8; /* It's fatal;
        so stop. */
        .IF ACTIVITYCOUNT > 1 THEN .EXIT 3
        SEL 'not reached';""")
    assert (status, len(td.errors), td.results) == (3, 1, [[(1,), (2,)]])


@pytest.mark.parametrize("jump", [".IF ERRORCODE = 2801 THEN .QUIT", ".GOTO nowhere"])
def test_a_jump_that_cannot_be_made_ends_the_run(td, jump):
    assert (td.run(f"{jump}\nSEL 1;"), td.results) == (1, [])
