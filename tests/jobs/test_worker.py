"""The queue, schedules and the worker."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

import psycopg
import pytest
from support import STOPERATOR, wait_until

from stoperator import Job, create_context
from stoperator.jobs.step import Site
from stoperator.jobs.worker import Worker, next_tick

pytestmark = pytest.mark.usefixtures("context")


def drain(url):
    Worker(Site(partial(psycopg.connect, url, autocommit=True)), print, print).drain()


def counting(name, **keys):
    return Job(name, parameters={"n": 0}, **keys).add_task(
        "t", sql="SELECT :n AS n", into=name, mode="append"
    )


def test_workers_share_the_queue_and_take_only_their_own_roles_jobs(db, rows, database_url, login):
    other = login()
    with create_context(other):
        counting("theirs").create()
    for name in "ab":
        counting(name).create()
    db.execute("""SELECT sto.submit_job(name, jsonb_build_object('n', n))
        FROM unnest('{a, b, theirs}'::text[]) AS name, generate_series(1, 4) AS n ORDER BY n""")
    db.execute("SELECT sto.withdraw_job_run(sto.submit_job('a'))")
    with ThreadPoolExecutor() as pool:
        list(pool.map(drain, [database_url] * 3))
    drain(database_url)
    assert sorted(rows("TABLE a")) == sorted(rows("TABLE b")) == [(1,), (2,), (3,), (4,)]
    assert rows("SELECT DISTINCT job FROM sto.job_runs WHERE state = 'submitted'") == [("theirs",)]
    drain(other)
    assert rows("SELECT count(*) FROM theirs") == [(4,)]


def test_missed_ticks_make_one_run(db, rows, database_url):
    counting("yearly", schedule="0 0 1 1 *").create()
    drain(database_url)
    assert rows("TABLE sto.job_runs") == []
    db.execute("UPDATE sto._jobs SET scheduled_until = now() - interval '3 years'")
    with ThreadPoolExecutor() as pool:
        list(pool.map(drain, [database_url] * 3))
    assert rows("SELECT cause, state FROM sto.job_runs") == [("schedule", "succeeded")]


def test_a_schedule_is_in_its_time_zone():
    noon = datetime(2024, 7, 1, 12, tzinfo=UTC)
    assert next_tick("30 2 * * *", None, noon) == datetime(2024, 7, 2, 2, 30, tzinfo=UTC)
    assert next_tick("30 2 * * *", "Europe/Paris", noon) == datetime(2024, 7, 2, 0, 30, tzinfo=UTC)


def test_when_the_clocks_go_back_a_daily_job_runs_once_and_an_hourly_one_each_hour():
    just_after_half_past_two = datetime(2024, 10, 27, 0, 30, 1, tzinfo=UTC)
    for schedule, wanted in {"30 2 * * *": "28 02:30+0100", "30 * * * *": "27 02:30+0100"}.items():
        assert f"{next_tick(schedule, 'Europe/Paris', just_after_half_past_two):%d %H:%M%z}" == wanted


def test_a_worker_never_appends_twice_by_itself(db, rows, database_url, cli):
    counting("j").add_task("gate", sql="TABLE gate").create()
    db.execute("SELECT sto.submit_job('j') FROM generate_series(1, 3)")
    done = cli("worker", "--once")
    assert (done.returncode, done.stdout.count("would append them again")) == (1, 2)
    db.execute("CREATE TABLE gate (); SELECT sto.submit_job('j', resume => true)")
    drain(database_url)
    assert rows("SELECT state FROM sto.job_runs ORDER BY submitted_at") == [("failed",)] * 3 + [
        ("succeeded",)
    ]
    assert rows("TABLE j") == [(0,)]


def test_a_worker_waits_outlives_a_failed_job_and_stops_on_sigterm(db, rows, database_url):
    Job("bad", parameters={"n": 1}).add_task("t", sql="SELECT :n").create()
    counting("ticking", schedule="* * * * * *").create()
    db.execute("""SELECT sto.submit_job('bad', '{"n": "one"}')""")
    with subprocess.Popen(
        [STOPERATOR, "worker"], env=os.environ | {"STOPERATOR_URL": database_url}
    ) as worker:
        try:
            wait_until(lambda: len(rows("SELECT FROM sto.job_runs WHERE state = 'succeeded'")) >= 2)
        finally:
            worker.send_signal(signal.SIGTERM)
    assert worker.returncode == 130
    assert "cannot be 'one'" in rows("SELECT error FROM sto.job_runs WHERE job = 'bad'")[0][0]
