"""Script tasks as parts of a job: their folders, parameters and tables."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import STOPERATOR, wait_until

from stoperator import (
    CannotResume,
    InvalidJob,
    Job,
    JobFailed,
    LimitExceeded,
    create_context,
    drop_job,
    run_job,
)

pytestmark = pytest.mark.usefixtures("context")


def shell(job, name, command, **keys):
    return job.add_task(name, command=command, **keys)


def said(run):
    return run.tasks[-1].job_log.split()


def test_the_project_folder_is_saved_only_with_a_whole_run_and_tmp_never(db, tmp_path, monkeypatch):
    job = shell(
        Job("j", parameters={"word": "a"}), "write", "echo $STO_PARAM_WORD | tee -a project/p >>/tmp/t"
    )
    shell(job.add_task("gate", sql="TABLE gate"), "read", "cat project/p; echo /; cat /tmp/t")
    db.execute("CREATE TABLE gate ()")
    assert said(job.execute()) == ["a", "/", "a"]
    db.execute("DROP TABLE gate")
    for word in ("lost", "b"):
        with pytest.raises(JobFailed):
            job.execute({"word": word})
    db.execute("CREATE TABLE gate ()")
    assert job.preview(parameters={"word": "tried"})["read"].job_log.split() == ["a", "tried", "/", "tried"]

    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("STOPERATOR_HOME", str(tmp_path / "another machine"))
        with pytest.raises(CannotResume, match="same account"):
            run_job("j", resume=True)
    assert said(job.execute(resume=True)) == ["a", "b", "/", "b"]
    monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path / "another machine"))
    assert said(run_job("j", {"word": "c"})) == ["a", "b", "c", "/", "c"]
    [kept] = [path for path in (tmp_path / "another machine").rglob("*") if path.is_file()]
    assert kept.name == "p"


def test_a_machine_reuses_only_an_untouched_copy_of_the_latest_project_folder(db, tmp_path, monkeypatch):
    def run_on(machine):
        monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path / machine))
        return said(run_job("j"))

    shell(Job("j"), "t", "echo x >>project/p; wc -l <project/p").create()
    assert [run_on(machine) for machine in ("one", "two", "one")] == [["1"], ["2"], ["3"]]
    next(tmp_path.glob("one/**/p")).write_text("")
    assert run_on("one") == ["4"]
    db.execute("UPDATE sto._project_parts SET content = 'not fetched'")
    assert run_on("one") == ["5"]


def test_a_job_that_was_dropped_elsewhere_leaves_this_machine(db, tmp_path, monkeypatch, login):
    monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path))
    shell(Job("stays"), "t", "touch project/stays").execute()
    shell(Job("ran"), "t", "touch project/ran").execute()
    Job("granted").add_task("t", load="data.csv").create()
    db.execute("SELECT sto.drop_job('ran'), sto.drop_job('granted')")
    with create_context(login()):
        Job("other").add_task("t", sql="SELECT").execute()
    [left] = (tmp_path / "jobs").iterdir()
    assert list(left.rglob("stays"))


def test_the_project_folder_keeps_links_as_links_and_files_whole(write, rows):
    private = write("private", "hush-hush")
    making = f"""cd project; mkdir -p 'a b/empty'; ln -s {private} link; mkfifo pipe; printf x >$'caf\\xe9'
        seq 1000000 >'a b/big'; ln 'a b/big' same; echo 'echo ran' >run; chmod +x run; chmod -w 'a b'"""
    shell(Job("j"), "t", making).execute()
    reading = "cd project; readlink link; ./run; cat caf*; echo; seq 1000000 | cmp - same && ls 'a b'; rm run"
    assert said(shell(Job("j"), "t", reading).execute()) == [str(private), "ran", "x", "big", "empty"]
    assert said(shell(Job("j"), "t", "test -e project/run || echo gone").execute()) == ["gone"]
    assert rows("SELECT FROM sto._project_parts WHERE position('hush-hush' IN content) > 0") == []


def test_a_project_folder_over_its_limit_fails_the_task(db, rows):
    db.execute("SELECT sto.set_limit('project', '1MB')")
    job = shell(Job("j"), "t", "truncate -s 2M project/big; echo 1", returns="n int", into="t")
    with pytest.raises(JobFailed, match="project limit") as raised:
        job.execute()
    assert isinstance(raised.value.__cause__, LimitExceeded)
    assert rows("SELECT to_regclass('t'), count(*) FROM sto._project_parts") == [(None, 0)]


def test_a_runner_killed_in_a_script_resumes_with_its_folders(db, rows, database_url, session_home):
    job = shell(Job("j"), "first", "echo 7 >/tmp/n")
    shell(job, "second", "mkdir /tmp/once && sleep 60; cat /tmp/n", returns="n int", into="t").create()
    [(job_id,)] = rows("SELECT job_id::text FROM sto.jobs")
    with subprocess.Popen(
        [STOPERATOR, "job", "run", "j"], env=os.environ | {"STOPERATOR_URL": database_url}
    ) as runner:
        wait_until(lambda: list((session_home / "jobs" / job_id).glob("*/*/tmp/once")))
        wait_until(lambda: rows("SELECT FROM sto.runs WHERE state = 'running'"))
        runner.send_signal(signal.SIGKILL)
    wait_until(lambda: not rows("SELECT FROM sto.runs WHERE state = 'running'"))
    wait_until(lambda: rows("SELECT state, task FROM sto.job_runs") == [("failed", "second")])
    run_job("j", resume=True)
    assert rows("TABLE t") == [(7,)]
    drop_job("j")
    assert not (session_home / "jobs" / job_id).exists()


def test_parameters_reach_inputs_and_arguments_and_the_table_keeps_its_view(db, rows, write):
    write(
        "s.py",
        """
        import argparse
        from domomagic import *
        parser = argparse.ArgumentParser()
        parser.add_argument("--word", required=True)
        write_dataframe(read_dataframe().assign(word=parser.parse_args().word))
        """,
    )
    db.execute("CREATE TABLE t AS SELECT 0 AS n; CREATE VIEW v AS TABLE t")
    job = Job("j", parameters={"most": 2, "word": "$(it's)"})
    job.add_task(
        "t",
        script="s.py",
        inputs={"in": "SELECT generate_series(1, :most) AS n"},
        args=["--word=:word"],
        into="t",
    )
    job.check()
    job.execute()
    assert rows("SELECT * FROM t JOIN v USING (n)") == [(1, "$(it's)"), (2, "$(it's)")]
    job.add_task("bad", script="s.py", inputs="absent", args=["--wrod", "x"], into="u")
    with pytest.raises(InvalidJob, match=r"(?s)task bad: .*--word.*task bad: .*absent"):
        job.check()


def test_a_stored_authorization_says_what_a_script_task_asks_for(db, write, tmp_path):
    write("in/word", "granted")
    db.execute("SELECT sto.create_authorization('files', read_folders => %s)", [[str(tmp_path / "in")]])
    assert said(shell(Job("j"), "t", "cat $STO_READ_FOLDERS/word", auth="files").execute()) == ["granted"]


def test_folders_that_another_machine_has_overtaken_are_not_resumed(db, tmp_path, monkeypatch):
    db.execute("CREATE TABLE a (); CREATE TABLE b ()")
    shell(Job("j").add_task("a", sql="TABLE a"), "script", "touch /tmp/made").add_task(
        "b", sql="TABLE b"
    ).create()
    for machine, change, resume in [("one", "DROP TABLE a, b", False), ("two", "CREATE TABLE a ()", True)]:
        db.execute(change)
        monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path / machine))
        with pytest.raises(JobFailed):
            run_job("j", resume=resume)
    monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path / "one"))
    with pytest.raises(CannotResume):
        run_job("j", resume=True)


def test_an_ordinary_roles_datastar_script_previews_on_the_earlier_tasks_sample(login, write):
    write(
        "s.py",
        """
        from datastar import *
        sandbox = Project.connect_to("public").get_sandbox()
        sandbox.write_table(sandbox.read_table("a"), "b")
        """,
    )
    with create_context(login()):
        job = Job("j", parameters={"n": 1}).add_task("a", sql="SELECT :n AS n", into="a")
        job.add_task("b", script="s.py", inputs="a", into="b").execute()
        assert job.preview(parameters={"n": 2})["b"].tables["b"]["n"].tolist() == [2]


def test_several_inputs_are_of_one_moment(db, rows, database_url):
    db.execute("CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS TABLE a; SELECT pg_advisory_lock(1)")
    inputs = {"a": "SELECT n FROM a, pg_advisory_xact_lock_shared(1)", "b": "b"}
    job = shell(Job("j"), "t", "cat $STO_INPUTS/a $STO_INPUTS/b", inputs=inputs)
    waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = %s"
    with ThreadPoolExecutor() as pool:
        try:
            with psycopg.connect(database_url) as writer:
                writer.execute("UPDATE a SET n = 2; TRUNCATE b; INSERT INTO b VALUES (2)")
                run = pool.submit(job.execute)
                wait_until(lambda: rows(waiting, "relation"))
            wait_until(lambda: rows(waiting, "advisory"))
            db.execute("UPDATE a SET n = 3; UPDATE b SET n = 3")
        finally:
            db.execute("SELECT pg_advisory_unlock(1)")
    assert said(run.result()) == ["2", "2"]
