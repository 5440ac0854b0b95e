"""The run log's one reader, against the plain views."""

import json
from functools import partial
from uuid import uuid4

import pytest
from psycopg.rows import dict_row
from support import wait_until

from stoperator import (
    DataFrame,
    Job,
    JobFailed,
    PartitionsSkipped,
    Script,
    create_context,
    list_runs,
    view_log,
)
from stoperator.db import run_log
from stoperator.errors import UndefinedObject


def run(command, **options):
    script = Script(script_command=command, returns="n int", amps=1, **options)
    script.execute_script()
    return script.last_run.run_id


def test_lists_are_filtered_and_paged_alike_in_python_and_the_cli(author, author_url, db, cli, monkeypatch):
    scripts = [run(f"echo {n} >&2", tags=["all", 'odd "é",\\' if n % 2 else "even"]) for n in range(3)]
    job = Job("j", tags=["all"]).add_task("script", operator="true", returns="n int", into="t", amps=1)
    with pytest.raises(JobFailed):
        job.add_task("bad", sql="SELECT 1 / 0").execute()

    whole = run_log.list_runs(db)
    assert [(line.kind, line.state, line.command) for line in whole] == [
        ("task", "failed", "job j, task bad"),
        ("task", "succeeded", "job j, task script"),
        *[("script", "succeeded", f"echo {n} >&2") for n in (2, 1, 0)],
    ]
    ids = [str(line.id) for line in whole]
    assert list_runs()["id"].tolist() == ids
    printed = cli("runs", "--format", "json", "--url", author_url).stdout
    assert [line["run"] for line in json.loads(printed)] == ids

    # So that some pages lie among the recent runs, and some beyond.
    monkeypatch.setattr(run_log, "_RECENT_RUNS", 0)
    pages = [run_log.list_runs(db, limit=2)]
    while pages[-1]:
        pages.append(run_log.list_runs(db, limit=2, after=pages[-1][-1]))
    assert pages == [whole[:2], whole[2:4], whole[4:], []]
    assert run_log.list_runs(db, kinds=["task"]) == whole[:2]
    assert list_runs(state="failed")["id"].tolist() == ids[:1]
    assert list_runs(tags=["all", 'odd "é",\\'])["id"].tolist() == [scripts[1]]
    assert list_runs(since=whole[2].started_at)["id"].tolist() == ids[:3]
    assert list_runs(tags="absent").empty

    [job_run] = run_log.list_job_runs(db, states=["failed"])
    assert run_log.list_job_runs(db, after=job_run) == []
    tasks = run_log.open_run(db, str(job_run["run_id"])[:13]).task_runs
    assert [task["task"] for task in tasks] == ["script", "bad"]
    assert run_log.open_run(db, ids[1]).script_run.record["command"] == "true"
    with pytest.raises(UndefinedObject, match="several of your runs"):
        run_log.open_run(db, "")
    assert view_log(num_lines=2).to_pandas()["scriptlog"].tolist() == ["1", "2"]


def test_a_run_of_many_batches_reads_as_its_rows_in_sto_instances_do(author, db):
    def work(group):
        import sys

        if group.name % 7 == 0:
            print(f"{group.name}\n" + "." * 1000, file=sys.stderr, flush=True)
        return {"n": 1 // (group.name % 100)}

    groups = DataFrame.from_query("SELECT generate_series(1, 3000) AS k").groupby("k")
    with pytest.warns(PartitionsSkipped):
        groups.apply(work, returns="n int", amps=2, on_error="skip")
    opened = run_log.open_run(db, "").script_run
    rows = db.cursor(row_factory=dict_row).execute("TABLE sto.instances").fetchall()
    [(batches,)] = db.execute(
        "SELECT count(*) FROM sto._run_index, sto._batches(sto._ticket(), run_id, logged_under)"
    )
    assert sorted(int(row["key"]) for row in rows) == list(range(1, 3001)) and batches > 4

    def ends(instances):
        return [instance["ended_at"] for instance in instances]

    def times(instances):
        return [instance["ended_at"] - instance["started_at"] for instance in instances]

    by_number = partial(sorted, key=lambda instance: instance["instance"])
    failed = [row for row in rows if row["state"] == "failed"]
    assert times(opened.slowest(10)) == sorted(times(rows), reverse=True)[:10]
    assert ends(opened.failed(20)) == sorted(ends(failed))[:20] and len(failed) == 30
    assert sorted(ends(opened.timeline(1500))) == sorted(ends(rows))[:1500]
    assert by_number(i for start in range(0, 3000, 700) for i in opened.instances(700, start)) == by_number(
        rows
    )
    assert by_number(opened.instances(100, state="failed")) == by_number(failed)
    assert opened.instance_named("2900")["state"] == "failed"
    noisy = [row for row in rows if row["stderr"]]
    assert by_number(opened.with_stderr(3000)) == by_number(noisy) and opened.stderr_count == len(noisy)
    assert sum(load.rows_in for load in opened.amp_loads) == 3000

    noisy.sort(key=lambda row: (row["started_at"], row["instance"]))
    lines = [line for row in noisy for line in row["stderr"].rstrip("\n").split("\n")]
    for count in (1, 301, 10_000):
        assert view_log(num_lines=count).to_pandas()["scriptlog"].tolist() == lines[-count:]


def test_older_runs_are_found_behind_thousands_of_newer_ones(author, db, server, placement):
    oldest = run("echo first >&2", tags=["rare"])
    newest = run("true")
    if placement == "server":
        [(pattern,)] = db.execute("SELECT sto._log_folder() || '/*/index'")
        [index] = wait_until(lambda: list(server.data.glob(pattern)))
        first, last = wait_until(lambda: (lines := index.read_text().splitlines(True))[1:] and lines)
        index.write_text(first + "".join(f"{uuid4()}{last[36:]}" for _ in range(5000)) + last)
    else:
        db.execute(
            """INSERT INTO sto._run_records
            SELECT (jsonb_populate_record(stored, jsonb_build_object('run_id', gen_random_uuid()))).*
            FROM sto._run_records AS stored, generate_series(1, 5000) WHERE run_id = %s""",
            [newest],
        )
    assert db.execute(
        "SELECT count(*), isfinite(sto._recently(sto._ticket(), 1000)) FROM sto.runs"
    ).fetchall() == [(5002, True)]
    assert list_runs(tags="rare")["id"].tolist() == [oldest]
    assert view_log(num_lines=1).to_pandas()["scriptlog"].tolist() == ["first"]


def test_runs_and_jobs_are_read_under_any_date_style(db, database_url, cli, tmp_path):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET DateStyle = 'German'")
    job = tmp_path / "job.toml"
    job.write_text(
        'name = "j"\nschedule = "@daily"\n[[task]]\nname = "t"\noperator = "echo 1"\nreturns = "n int"\ninto = "t"'
    )
    for command in (["create", job], ["create", "--replace", job], ["run", "j"], ["list"], ["describe", "j"]):
        cli("job", *command, check=True)
    db.execute("SELECT sto.submit_job('j')")
    cli("worker", "--once", check=True)
    with create_context(database_url):
        listed = list_runs()
        assert listed.state.tolist() == ["succeeded"] * 2
        assert "succeeded" in cli("runs", listed.id[0], check=True).stdout
        assert DataFrame("t").map_batches(len).last_run.started_at.year > 2000
