"""Retries: after a task's own failure, a lost connection, a restart of the database and a runner's death."""

import shutil
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from support import wait_until

from stoperator import Job, JobFailed, cancel_run, create_context, submit_job
from stoperator.admin.embedded import EmbeddedServer

ATTEMPTS = "SELECT task, attempt, state FROM sto.task_runs ORDER BY started_at"
HELD = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
# The first attempt sleeps, after it has inserted its row.
SLOW_AT_FIRST = "INSERT INTO log VALUES (2); SELECT pg_sleep(60) WHERE nextval('attempts') = 1"


def test_a_task_is_tried_again_after_its_delay_until_it_has_no_retries_left(context, db, rows, cli):
    db.execute("CREATE TABLE log (n int); CREATE SEQUENCE attempts")
    flaky = "INSERT INTO log VALUES (1); SELECT 1 / (nextval('attempts') / 3)"
    run = Job("j").add_task("flaky", sql=flaky, retries=5, retry_delay=0.2).execute()
    assert rows(ATTEMPTS) == [("flaky", 1, "failed"), ("flaky", 2, "failed"), ("flaky", 3, "succeeded")]
    gaps = rows("SELECT started_at - lag(ended_at) OVER (ORDER BY attempt) >= '0.2 s' FROM sto.task_runs")
    assert gaps[1:] == [(True,), (True,)] and rows("TABLE log") == [(1,)]
    assert rows("SELECT state, task FROM sto.job_runs") == [("succeeded", None)] and len(run.tasks) == 1
    assert "flaky, attempt 2: failed" in cli("runs", run.run_id).stdout

    # A nested job is resumed, and PostgreSQL's own timeout is a failure like any other.
    inner = Job("inner").add_task("append", sql="INSERT INTO log VALUES (2)")
    inner.add_task("late", sql="SET statement_timeout = 10; SELECT pg_sleep(9)").create()
    with pytest.raises(JobFailed, match="statement timeout"):
        Job("outer").add_task("inner", job="inner", retries=2, retry_delay=0).execute()
    assert rows(
        "SELECT job, state, count(*) FROM sto.job_runs WHERE job <> 'j' GROUP BY 1, 2 ORDER BY 1"
    ) == [
        ("inner", "failed", 3),
        ("outer", "failed", 1),
    ]
    assert rows("TABLE log") == [(1,), (2,)]


def test_a_cancel_ends_the_wait_for_a_retry(context, rows):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(Job("j").add_task("t", sql="SELECT 1 / 0", retries=1, retry_delay="1 hour").execute)
        wait_until(lambda: rows(ATTEMPTS) == [("t", 1, "failed")])
        [(run_id,)] = rows("SELECT run_id FROM sto.job_runs WHERE state = 'running'")
        assert cancel_run(run_id)
        with pytest.raises(JobFailed, match="cancelled"):
            run.result(10)
    assert rows("SELECT state FROM sto.job_runs") == [("cancelled",)]


@pytest.fixture
def cutting(database_url):
    """Gives a URL by way of a relay, which once cuts the client off at the COMMIT that follows some text."""
    target = conninfo_to_dict(database_url)
    folder, listener, opened = tempfile.mkdtemp(dir="/tmp"), socket.socket(socket.AF_UNIX), []
    cut = threading.Event()

    def answer(server, client, muted):
        with suppress(OSError):
            while (data := server.recv(1 << 16)) and not muted.is_set():
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    def ask(client, server, muted, text, reaches_server):
        has_seen = False
        while data := client.recv(1 << 16):
            has_seen = has_seen or text in data
            if has_seen and b"COMMIT" in data and not cut.is_set():
                cut.set()
                muted.set()
                # The server's side stays open, as when a network fails.
                server.sendall(data) if reaches_server else client.shutdown(socket.SHUT_RDWR)
                return
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)

    def accept(*how):
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.socket(socket.AF_UNIX)
                server.connect(f"{target['host']}/.s.PGSQL.{target['port']}")
                opened.extend([client, server])
                muted = threading.Event()
                threading.Thread(target=answer, args=(server, client, muted), daemon=True).start()
                threading.Thread(target=ask, args=(client, server, muted, *how), daemon=True).start()

    def start(*how):
        listener.bind(f"{folder}/.s.PGSQL.{target['port']}")
        listener.listen()
        threading.Thread(target=accept, args=how, daemon=True).start()
        return make_conninfo(database_url, host=folder)

    yield start
    for each in (listener, *opened):
        with each, suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
    shutil.rmtree(folder)
    assert cut.is_set()


@pytest.mark.parametrize(
    ("after", "reaches_server", "states"),
    [
        (b"sto._end_task", True, ["succeeded"]),
        (b"sto._end_task", False, ["failed", "succeeded"]),
        (b"sto._end_run", True, ["succeeded"]),
    ],
    ids=["the answer is lost", "the commit is lost", "the answer to the run's end is lost"],
)
def test_a_connection_that_is_cut_at_a_commit_appends_once(cutting, rows, after, reaches_server, states):
    job = Job("j").add_task("t", sql="SELECT 1 AS n", into="log", mode="append", retries=3, retry_delay=0)
    with create_context(cutting(after, reaches_server)):
        assert [task.rows for task in job.execute().tasks] == [{"log": 1}]
    assert rows("TABLE log") == [(1,)] and [state for *_, state in rows(ATTEMPTS)] == states
    assert rows("SELECT state FROM sto.job_runs") == [("succeeded",)]


@pytest.fixture
def own():
    """A server that the test may restart."""
    home = Path(tempfile.mkdtemp(prefix="sto-", dir="/tmp")).resolve()
    server = EmbeddedServer(home)
    server.acquire()
    yield server
    server.release()
    shutil.rmtree(home, ignore_errors=True)


def test_a_worker_carries_a_run_across_a_restart_of_the_database(own, start_worker):
    def rows(query):
        with psycopg.connect(own.url()) as connection:
            return connection.execute(query).fetchall()

    with create_context(own.url()) as context:
        context.execute("CREATE TABLE log (n int); CREATE SEQUENCE attempts")
        inner = Job("inner").add_task("before", sql="INSERT INTO log VALUES (1)")
        inner.add_task("cut", sql=SLOW_AT_FIRST, retries=1, retry_delay=0.1).create()
        Job("j").add_task("inner", job="inner").add_task("after", sql="INSERT INTO log VALUES (3)").create()
        submit_job("j")
    worker = start_worker(url=own.url())
    wait_until(lambda: rows(HELD))
    own.stop()
    # Its one retry is not used up while the database is away.
    next(line for line in worker.stdout if "cannot" in line or "has lost its connection" in line)
    own.start()
    wait_until(lambda: rows("SELECT state FROM sto.job_runs") == [("succeeded",)] * 2)
    assert rows("TABLE log") == [(1,), (2,), (3,)]
    assert [row[1:] for row in rows(ATTEMPTS) if row[0] == "cut"] == [(1, "failed"), (2, "succeeded")]

    # It is listed again, and listens again.
    wait_until(lambda: rows("SELECT state FROM sto.workers") == [("idle",)])
    rows("SELECT sto.submit_job('j', task => 'after')")
    wait_until(lambda: len(rows("TABLE log")) == 4, 10)


@pytest.mark.parametrize("retries", [1, 0])
def test_another_worker_takes_over_from_one_that_has_died(context, db, rows, start_worker, cli, retries):
    db.execute("CREATE TABLE log (n int); CREATE SEQUENCE attempts")
    job = Job("j").add_task("before", sql="INSERT INTO log VALUES (1)")
    job.add_task("cut", sql=SLOW_AT_FIRST, retries=retries, retry_delay=0).create()
    submit_job("j")
    worker = start_worker()
    wait_until(lambda: rows(HELD))
    worker.kill()
    wait_until(lambda: rows("SELECT state FROM sto.job_runs") == [("failed",)])

    # At first the runner is given time to come back.
    [(run, seconds)] = rows("SELECT * FROM sto._take_over_run(sto._ticket(), 'here', NULL)")
    assert (run, seconds) == (None, 10)
    db.execute("UPDATE sto._job_runs SET lost_at = lost_at - interval '9.5 s'")
    assert cli("worker", "--once").returncode == 1 - retries
    ended = rows("SELECT state, takeovers FROM sto.job_runs WHERE ended_at IS NOT NULL")
    assert ended == [("succeeded" if retries else "failed", 1)]
    assert rows("TABLE log") == [(1,), (2,)][: 1 + retries]
