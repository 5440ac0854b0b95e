"""What users have stored opens whole after a dump, a restore and an upgrade."""

import gzip
import hashlib
import json
import shutil
from datetime import datetime
from pathlib import Path

import psycopg
import pytest
from admin.harness import make_released_tables, rows
from psycopg.rows import dict_row
from support import run, wait_until

from stoperator import DataFrame, Job, JobFailed, Script, create_context, resources, run_job, view_log
from stoperator.admin import schema
from stoperator.admin.embedded import EmbeddedServer
from stoperator.admin.install import install
from stoperator.errors import UndefinedObject

# Longer than one stored part.
MODEL = bytes(range(256)) * 5000
SUMMARY = "echo $TOKEN $(sha256sum < model.bin | cut -c-64)"
# These describe the installation, and an upgrade changes them.
NOT_DATA = {"_installation", "_migrations", "_schemas", "_ticket_key", "_workers", "_calls", "_mail"}


def fill(server):
    """Something in every table, made as users would make it."""
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute("""
            CREATE ROLE ann LOGIN IN ROLE sto_author;
            CREATE SCHEMA ann AUTHORIZATION ann;
            SELECT sto.set_limit('line', '7MB'), sto.create_environment('bare', ''),
                sto.create_authorization('scoring', secrets => '{"TOKEN": "é"}'),
                sto.grant_authorization('scoring', 'ann'), sto.grant_scripts('source', 'ann')""")
    with create_context(server.url(user="ann"), placement="client") as ann:
        ann.execute("SELECT sto.install_file('model', 'model.bin', %s)", [MODEL])
        # Enough for the run log to keep their list apart.
        ann.execute("SELECT sto.install_file('f' || n, 'f' || n, ''::text) FROM generate_series(1, 10) AS n")
        ann.execute(f"""
            SELECT sto.create_operator('summary', '{SUMMARY}', returns => 'line text', auth => 'scoring',
                environment => 'bare', amps => 1, tags => '{{server}}');
            CREATE VIEW summarized AS SELECT * FROM summary();
            CREATE TABLE divisor AS SELECT 1 AS n;
            TABLE summarized""")
        ann.execute("SELECT sto.refresh('kept', 'divisor', 'cat', returns => 'n int', partition_by => 'n')")
        noisy = "cat; seq 5000 >&2"
        Script(DataFrame("divisor"), script_command=noisy, returns="*", tags=["client"]).execute_script()
        script = server.home / "count.sh"
        script.write_text("echo >> project/runs; wc -l < project/runs")
        job = Job("nightly", project="ann", schedule="@daily", parameters={"step": 10})
        job.add_task("count", script=script, returns="n int", into="counted")
        job.add_task("append", sql="SELECT :step::int AS step", into="steps", mode="append")
        job.add_task("divide", sql="SELECT 1 / n AS n FROM divisor", into="divided")
        job.execute()
        ann.execute("UPDATE divisor SET n = 0")
        with pytest.raises(JobFailed):
            run_job("nightly", {"step": 20})
        ann.execute("SELECT sto.cancel_run(sto.submit_job('nightly')), sto.grant_job('nightly', 'sto_admin')")


def catalog(server):
    with psycopg.connect(server.url()) as admin:
        tables = {
            name for (name,) in admin.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'sto'")
        }
        return {
            name: sorted(row for (row,) in admin.execute(f"SELECT stored::text FROM sto.{name} AS stored"))
            for name in tables - NOT_DATA
        }


def logged(server):
    with psycopg.connect(server.url(user="ann")) as ann:
        query = "SELECT tag, count(*) FROM sto.runs JOIN sto.instances USING (run_id), unnest(tags) AS tag GROUP BY 1"
        return dict(ann.execute(query).fetchall())


def assert_usable(url, restart, model=MODEL):
    with create_context(url, username="ann") as ann:
        assert ann.execute("TABLE summarized").fetchall() == [(f"é {hashlib.sha256(model).hexdigest()}",)]
        ann.execute("UPDATE divisor SET n = 1")
        run_job("nightly", restart=restart, resume=not restart)
        # The failed run's project folder was never saved, and what it appended is not appended again.
        assert ann.execute("TABLE counted").fetchall() == [(2,)]
        steps = ann.execute("SELECT array_agg(step ORDER BY step) FROM steps").fetchall()
        assert steps == [([10, 10, 20] if restart else [10, 20],)]


def move(source, destination):
    """As docs/reference/deployment.md has it."""
    dump = run(source.bin / "pg_dumpall", "--clean", "--if-exists", "-d", source.url("postgres"), check=True)
    restored = run(
        destination.bin / "psql", "-Xq", destination.url("postgres"), input=dump.stdout, check=True
    )
    errors = [line for line in restored.stderr.splitlines() if "ERROR" in line]
    assert errors == ["ERROR:  current user cannot be dropped", 'ERROR:  role "postgres" already exists']


def test_everything_survives_a_move_and_an_upgrade(own, made, stopped_cluster, scratch, monkeypatch):
    own.acquire()
    fill(own)
    stored = catalog(own)
    assert [name for name, held in stored.items() if not held] == []

    other = EmbeddedServer(scratch / "other")
    shutil.copytree(stopped_cluster, other.folder, symlinks=True)
    other.acquire()
    move(own, other)
    assert catalog(other) == stored
    own.release()
    other.release()

    monkeypatch.setattr(resources, "SQL", shutil.copytree(resources.SQL, scratch / "sql"))
    (resources.SQL / "migrations" / "9999-later.sql").write_text("CREATE INDEX later ON sto._files (owner)")
    # A dump leaves out the server's own run log, and the folders of a failed job.
    for server, log in ((own, {"client": 1, "server": 1}), (other, {"client": 1})):
        monkeypatch.setenv("STOPERATOR_HOME", str(server.home))
        with psycopg.connect(server.acquire()) as admin:
            assert admin.execute("SELECT to_regclass('sto.later')::text").fetchall() == [("sto.later",)]
        assert catalog(server) == stored
        assert logged(server) == log
        assert_usable(server.url(), restart=server is other)
        server.release()


@pytest.fixture
def earlier_url(own, made):
    """A database with what version 0.1 stored, and with that version's functions, which are its sql/functions joined."""
    with psycopg.connect(own.acquire(), autocommit=True) as admin:
        admin.execute("CREATE DATABASE earlier")
    url = own.url("earlier")
    make_released_tables(url, migrations=3)
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE ROLE ann LOGIN IN ROLE sto_author; CREATE SCHEMA ann AUTHORIZATION ann")
        admin.execute(Path(__file__).with_name("stored_by_0.1.sql").read_bytes())
        admin.execute("UPDATE sto._installation SET python = 'python3', relay = 'relay.py'")
        admin.execute(gzip.decompress(Path(__file__).with_name("functions_of_0.1.sql.gz").read_bytes()))
        admin.execute("""
            CREATE VIEW mine AS SELECT schema, identifier, project, name FROM sto.files, sto.jobs;
            CREATE VIEW logged AS SELECT runs.*, instances.key FROM sto.runs JOIN sto.instances USING (run_id);
            CREATE VIEW tried AS SELECT task_runs.*, job_runs.cause FROM sto.job_runs JOIN sto.task_runs USING (run_id);
            CREATE VIEW echoed AS SELECT * FROM sto.script_as(NULL::int, 'SELECT 7', 'cat')""")
    return url


def test_what_version_0_1_stored_opens(earlier_url):
    install(earlier_url)
    with create_context(earlier_url, username="ann") as ann:
        listed = ann.execute("""
            SELECT (SELECT count(*) FROM sto.runs JOIN sto.instances USING (run_id) WHERE runs.state = 'succeeded'),
                (SELECT array_agg(state ORDER BY started_at) FROM sto.job_runs), (SELECT count(*) FROM sto.task_runs),
                (SELECT python FROM sto.environments), (SELECT value FROM sto.limits WHERE name = 'line')""")
        assert listed.fetchall() == [(3, ["succeeded", "failed"], 6, "3.11", 7 << 20)]
        call = f"SELECT * FROM sto.script_as(NULL::text, NULL, '{SUMMARY}', auth => 'scoring', amps => 1)"
        assert ann.execute(call).fetchall() == [(f"é {hashlib.sha256(bytes(range(4))).hexdigest()}",)]
        totals = (
            "SELECT count(*) FROM sto.limits WHERE name IN ('total_amps', 'total_memory', 'runs_per_role')"
        )
        # Only a run that kept to the totals has waited_seconds.
        kept_to_them = "SELECT waited_seconds IS NOT NULL FROM sto.runs ORDER BY started_at DESC LIMIT 1"
        assert ann.execute(f"SELECT ({totals}), ({kept_to_them})").fetchall() == [(3, True)]
        replace = "SELECT sto.create_operator('summary', 'echo new', returns => 'line text', amps => 1, replace => true)"
        ann.execute(replace)
        assert ann.execute("SELECT * FROM summary()").fetchall() == [("new",)]
        ann.execute("CREATE TABLE divisor AS SELECT 1 AS n")
        run_job("nightly", restart=True)
        assert ann.execute("SELECT * FROM counted, steps, divided").fetchall() == [(2, 10, 1)]
    with psycopg.connect(earlier_url) as admin:
        admin.execute("ALTER SCHEMA ann RENAME TO anne; CREATE SCHEMA ann")
        assert admin.execute("TABLE mine").fetchall() == [("anne", "model", "anne", "nightly")]
        counts = "SELECT (SELECT count(*) > 0 FROM logged), (SELECT count(*) > 0 FROM tried), (TABLE echoed)"
        assert admin.execute(counts).fetchall() == [(True, True, 7)]
        assert admin.execute("TABLE pg_event_trigger").fetchall() == []


def test_the_run_log_files_of_version_0_1_are_imported(own, earlier_url):
    """logged_by_0.1 has what that version's engine wrote. Never edit it."""
    files = Path(__file__).with_name("logged_by_0.1")
    with psycopg.connect(earlier_url) as admin:
        [ids] = admin.execute(
            "SELECT oid::text, 'ann'::regrole::oid::text FROM pg_database WHERE datname = 'earlier'"
        )
    folder = own.data.joinpath("stoperator", "runs", *ids)
    shutil.copytree(files, folder)
    for path in (*folder.parents[:3], folder):
        shutil.chown(path, own.data.stat().st_uid)
    install(earlier_url)

    with psycopg.connect(earlier_url, user="ann", row_factory=dict_row) as ann:
        for path in files.iterdir():
            view, order = ("runs", "run_id") if path.suffix == ".json" else ("instances", "instance")
            shown = ann.execute(f"SELECT * FROM sto.{view} WHERE run_id = %s ORDER BY {order}", [path.stem])
            written = sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row.get(order))
            for row, record in zip(shown, written, strict=True):
                record |= {name: datetime.fromisoformat(record[name]) for name in ("started_at", "ended_at")}
                assert {name: row[name] for name in record} == record
    with create_context(earlier_url, username="ann") as ann:
        assert view_log(num_lines=4).to_pandas()["scriptlog"].tolist() == ["saw a", "saw c", "saw é", "why"]
        ann.execute("SELECT * FROM sto.script_as(NULL::int, NULL, 'true')")
    wait_until(lambda: not list(folder.glob("*.*")))


@pytest.mark.parametrize("keeps", [True, False])
def test_an_upgrade_asks_about_what_version_0_1_stranded(earlier_url, keeps):
    with psycopg.connect(earlier_url, autocommit=True) as admin:
        # An installation without a superuser had no event triggers.
        admin.execute("DROP FUNCTION sto._follow_schemas CASCADE; ALTER SCHEMA ann RENAME TO anne")
        with pytest.raises(UndefinedObject, match="renamed or dropped: ann") as raised:
            install(earlier_url)
        admin.execute("ALTER SCHEMA anne RENAME TO ann" if keeps else raised.value.hint.partition("run: ")[2])
        install(earlier_url)
        assert len(admin.execute("TABLE mine").fetchall()) == keeps


def test_what_version_0_2_stored_opens(own, made):
    rows(own.acquire(), "CREATE ROLE ann LOGIN IN ROLE sto_author", "CREATE DATABASE earlier")
    url = own.url("earlier")
    make_released_tables(url, migrations=9)
    rows(url, Path(__file__).with_name("stored_by_0.2.sql").read_bytes())
    install(url)
    listed = """
        SELECT (SELECT right(instances.stderr, 5) FROM sto.runs JOIN sto.instances USING (run_id) WHERE tags = '{client}'),
            (SELECT array_agg(state ORDER BY submitted_at) FROM sto.job_runs), (SELECT count(*) FROM sto.files)"""
    refresh = (
        "SELECT unchanged FROM sto.refresh('kept', 'divisor', 'cat', returns => 'n int', partition_by => 'n')"
    )
    ann = own.url("earlier", "ann")
    assert rows(ann, listed) == [("5000\n", ["succeeded", "failed", "cancelled"], 11)]
    assert_usable(url, restart=True, model=bytes(range(4)))
    assert rows(ann, refresh) == [(1,)]


def test_no_migration_is_edited():
    """A database that has run one never runs it again. Add a migration, and at its release its line here."""
    released = schema.migrations()[:9]
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in released}
    assert found == {
        "0001-catalog.sql": "3935ac6c9618d444",
        "0002-environments.sql": "4ae3bbd340950229",
        "0003-jobs.sql": "a2514f2ec32ade82",
        "0004-schemas.sql": "6a7931f87a521cee",
        "0005-run-log.sql": "10f4ff5622246c87",
        "0006-replication.sql": "4368d676dc52d167",
        "0007-refresh.sql": "beefa68c8073ab65",
        "0008-unattended-jobs.sql": "fb34097bcb1a8d15",
        "0009-mailbox.sql": "3002600d054ade1c",
    }


def test_no_function_keeps_a_later_migration_from_adding_a_column(db):
    for (table,) in db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'sto'").fetchall():
        db.execute(f"ALTER TABLE sto.{table} ADD later int NOT NULL DEFAULT 0")
