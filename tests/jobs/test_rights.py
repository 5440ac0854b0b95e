"""Who may see and run a job, what a machine grants it, and what becomes of it with its database."""

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from support import run, unique

from stoperator import (
    DuplicateObject,
    Job,
    JobFailed,
    PermissionDenied,
    SetupError,
    UndefinedObject,
    create_context,
    drop_job,
    execute_sql,
    run_job,
)
from stoperator.admin.install import install
from stoperator.admin.uninstall import uninstall

SEEN = " UNION ALL ".join(f"SELECT FROM sto.{view}" for view in ("jobs", "tasks", "job_runs", "task_runs"))


def who(**keys):
    return Job("who", **keys).add_task("t", sql="SELECT current_user::text AS role", into="who")


def role_of(url):
    return conninfo_to_dict(url)["user"]


def test_only_its_owner_runs_a_job_and_a_stranger_cannot_see_it(context, db, rows, login):
    owner, stranger = login(), login()
    with create_context(owner):
        run_id = who().execute().run_id
        with pytest.raises(DuplicateObject, match="--replace"):
            who().create()
    [(job_id,)] = rows("SELECT job_id FROM sto.jobs")
    with create_context(stranger):
        assert execute_sql(SEEN).fetchall() == []
        for attempt in (run_job, drop_job, lambda name: execute_sql("SELECT sto.submit_job(?)", [name])):
            with pytest.raises(UndefinedObject):
                attempt("who")
        with pytest.raises(PermissionDenied, match="another role"):
            who().create(replace=True)
        for call, value in [
            ("_task_files(sto._ticket(), ?)", job_id),
            ("_project_folder(sto._ticket(), ?)", job_id),
            ("_store_task_file(sto._ticket(), ?, 't', 'planted.py', '')", job_id),
            ("_save_project_part(sto._ticket(), ?, 0, '')", run_id),
            ("_end_run(sto._ticket(), ?, 'failed', '')", run_id),
        ]:
            with pytest.raises(UndefinedObject):
                execute_sql(f"SELECT sto.{call}", [value])
    with pytest.raises(PermissionDenied, match="would run with the rights of"):
        run_job("who")
    assert rows("TABLE who") == [(role_of(owner),)]
    assert drop_job("who") and rows(SEEN) == []


def test_a_superuser_neither_previews_nor_checks_anothers_job(cli, login):
    with create_context(login()):
        who().create()
    for command in ("preview", "check"):
        assert "would run with the rights of" in cli("job", command, "who").stderr


def test_creating_needs_the_author_role_and_the_schema(db, login):
    db.execute("CREATE SCHEMA closed")
    with create_context(login("sto_user")), pytest.raises(PermissionDenied, match="sto_author"):
        who().create()
    with create_context(login()), pytest.raises(PermissionDenied, match="schema closed"):
        who(project="closed").create()


def test_sources_and_targets_are_granted_apart(db, login):
    shapes = {"source": {"into": "t"}, "target": {"inputs": "pg_am"}}
    url = login()
    with create_context(url):
        Job("j").add_task("t", script="cat", inputs="pg_am", into="t").create()
        for kind, keys in shapes.items():
            job = Job(kind).add_task("t", script="true", **keys)
            with pytest.raises(PermissionDenied, match=f"sto.grant_scripts\\('{kind}'"):
                job.create()
            db.execute("SELECT sto.grant_scripts(%s, %s)", [kind, role_of(url)])
            job.create()
        db.execute("SELECT sto.revoke_scripts('source', %s)", [role_of(url)])
        with pytest.raises(JobFailed, match="is a source script"):
            run_job("source")


def test_a_machine_grants_only_what_was_asked_on_it(context, db, rows, write, tmp_path, monkeypatch):
    write("data/in.csv", "n\n1\n")
    private = write("private/key.csv", "n\n2\n")
    Job("j").add_task("t", load="data", into="t").execute()

    (tmp_path / "data/link.csv").symlink_to(private)
    with pytest.raises(JobFailed, match=f"--read-folder {private}"):
        run_job("j")
    (tmp_path / "data/link.csv").unlink()
    for rewritten, lacking in [
        (private, f"--read-folder {private}"),
        ("http://127.0.0.1:1/x.csv", "--network"),
    ]:
        db.execute(
            "UPDATE sto._tasks SET definition = json_build_object('name', 't', 'load', %s::text)",
            [str(rewritten)],
        )
        with pytest.raises(JobFailed, match=lacking):
            run_job("j")

    (tmp_path / "data/up").symlink_to(private.parent)
    db.execute(
        "UPDATE sto._tasks SET definition = json_build_object('name', 't', 'load', %s::text)",
        [f"{tmp_path}/data/up/../private/key.csv"],
    )
    with pytest.raises(JobFailed, match="No such file"):
        run_job("j")

    Job("j").add_task("t", load="data", into="t").create(replace=True)
    monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path / "another machine"))
    with pytest.raises(JobFailed, match="more than this machine has granted"):
        run_job("j")
    assert run_job("j", read_folders=["data"]).tasks[0].rows == {"t": 1}


def test_an_operator_tasks_auth_is_asked_of_the_machine_too(context, write, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "hush")
    auth = {"read_folders": ["in"], "secrets": ["WORD"]}
    command = f"cat {write('in/n', '1')}; echo ${{#WORD}}"
    Job("j").add_task("t", operator=command, auth=auth, amps=1, returns="n int", into="t").execute()
    assert rows("TABLE t") == [(14,)]
    monkeypatch.setenv("STOPERATOR_HOME", str(tmp_path / "another machine"))
    with pytest.raises(JobFailed, match="granted the job: --secret WORD\n"):
        run_job("j", read_folders=["in"])


def test_jobs_follow_their_schema(context, db, rows):
    db.execute("CREATE SCHEMA sales")
    who(project="Sales").create()
    db.execute('ALTER SCHEMA sales RENAME TO "New.Sales"; CREATE SCHEMA sales')
    run_job("who")
    assert rows('SELECT project FROM sto.jobs, "New.Sales".who') == [("New.Sales",)]
    assert not drop_job("who", if_exists=True)
    db.execute('DROP SCHEMA "New.Sales" CASCADE')
    assert rows(SEEN) == []


def test_a_job_survives_a_dump_and_holds_up_uninstall(
    server, database_url, new_database, login, write, tmp_path
):
    owner = login()
    with create_context(owner):
        files = [write("one.sh", "echo 1")]
        Job("j").add_task(
            "t", operator="bash one.sh", files=files, returns="n int", amps=1, into="t"
        ).execute()
    copy = new_database(installed=False)
    dump = run(server.bin / "pg_dump", database_url, check=True).stdout
    run(server.bin / "psql", "-Xq", "-vON_ERROR_STOP=1", copy, input=dump, check=True)
    with create_context(copy, username=role_of(owner)):
        assert run_job("j").tasks[0].rows == {"t": 1}
        assert execute_sql("SELECT count(*) FROM sto.job_runs").fetchall() == [(2,)]
    with pytest.raises(SetupError, match="job j in public"):
        uninstall(copy)


def test_a_client_only_installation_runs_jobs(server, new_database):
    url, role = new_database(installed=False), unique("role")
    database = conninfo_to_dict(url)["dbname"]
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {role} LOGIN; ALTER DATABASE {database} OWNER TO {role}")
    install(server.url(database, role), client_only=True)
    with create_context(server.url(database, role)):
        who().add_task("up", operator="tr a-z A-Z", source="who", into="loud").execute()
        assert execute_sql("TABLE loud").fetchall() == [(role.upper(),)]


def test_a_superusers_execute_leaves_anothers_job_of_that_name_alone(database_url, login, rows):
    with create_context(login()):
        Job("j").add_task("theirs", sql="SELECT").create()
    with create_context(database_url), pytest.raises(PermissionDenied, match="belongs to"):
        Job("j").add_task("mine", sql="SELECT").execute()
    assert rows("SELECT name FROM sto.tasks") == [("theirs",)]
