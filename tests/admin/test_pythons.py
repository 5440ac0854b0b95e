"""Two virtual environments on one embedded server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from support import run
from virtual_environment import BORROWED, VirtualEnvironment

COMMAND = 'python3 -c "import library; print(library.NAME)"'
CALL = f"SELECT DISTINCT name FROM sto.script(NULL, '{COMMAND}', 'name text', amps => 1) AS t(name text)"
PROGRAM = f"""
from stoperator import DataFrame, Script, create_context
create_context()
rows = DataFrame.from_query("SELECT 1 AS n")
named = lambda batch: batch.assign(n=__import__("library").NAME)
print(rows.map_batches(named, returns="n text", auth="borrowing").to_pandas().n[0])
print(Script(rows, script_command={COMMAND!r}, returns="n text").execute_script().to_pandas().n[0])
"""


@pytest.fixture
def first(own, made, scratch):
    """It has installed `sto`, and keeps the server up."""
    environment = VirtualEnvironment(scratch / "it's first", "first")
    environment.stoperator("server", "start")
    environment.stoperator("install")
    return environment


@pytest.fixture
def second(scratch):
    return VirtualEnvironment(scratch / "second $HOME", "second")


def name_in(url):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(CALL).fetchone()[0]


def test_each_environment_has_its_own_libraries_and_changes_nothing_for_the_other(own, first, second):
    versions = "SELECT xmin::text FROM sto._installation UNION SELECT xmin::text FROM pg_proc ORDER BY 1"
    with psycopg.connect(first.stoperator("server", "url")) as session, ThreadPoolExecutor() as threads:
        session.execute("SELECT sto.create_authorization('borrowing', read_folders => %s)", [[BORROWED]])
        session.commit()
        # Its transaction stays open, with the locks of a call.
        before = session.execute(versions).fetchall()
        assert session.execute(CALL).fetchall() == [("first",)]
        printed = threads.map(lambda each: run(each.python, "-c", PROGRAM), [first, second])
        assert [(done.stdout, done.stderr) for done in printed] == [
            ("first\nfirst\n", ""),
            ("second\nsecond\n", ""),
        ]
        assert (
            second.stoperator("run", "--returns", "n text", "--amps", "1", "--format", "csv", COMMAND)
            == "n\nsecond"
        )
        options = {"PGOPTIONS": "-c work_mem=7MB"}
        assert (
            second.stoperator("psql", "-XAt", "-c", CALL, "-c", "SHOW work_mem", env=options) == "second\n7MB"
        )
        assert session.execute(CALL).fetchall() == [("first",)]
        assert session.execute(versions).fetchall() == before
        assert session.execute("SELECT DISTINCT placement FROM sto.runs").fetchall() == [("server",)]
    assert name_in(own.url()) == "first"


def test_sessions_outlive_a_deleted_environment(own, first, second, scratch):
    stale, url = first.stoperator("server", "url"), second.stoperator("server", "url")
    assert name_in(own.url()) == "first"
    shutil.rmtree(first.folder)
    assert name_in(url) == "second"
    with psycopg.connect(own.url(), autocommit=True) as plain:
        assert plain.execute(
            "SELECT * FROM sto.script('SELECT 1', 'cat', 'n int') AS t(n int)"
        ).fetchall() == [(1,)]
    with pytest.raises(psycopg.Error, match="engine could not start"):
        name_in(stale)
    VirtualEnvironment(scratch / "third", "third").stoperator("server", "url")
    with pytest.raises(psycopg.Error, match="has been deleted"):
        name_in(stale)
    assert (name_in(own.url()), name_in(url)) == ("third", "second")


def test_a_lost_bubblewrap_is_replaced_and_another_that_is_there_stays(own, made, scratch):
    theirs, query = scratch / "bwrap", "SELECT bubblewrap FROM sto._installation"
    theirs.touch()
    with psycopg.connect(own.acquire(), autocommit=True) as connection:
        ours = connection.execute(query).fetchone()
        connection.execute("UPDATE sto._installation SET bubblewrap = %s", [str(theirs)])
        own.acquire()
        assert connection.execute(query).fetchone() == (str(theirs),)
        theirs.unlink()
        own.acquire()
        assert connection.execute(query).fetchone() == ours


def test_an_ordinary_role_has_its_urls_python_and_can_name_no_other(own, first, second, scratch):
    url = second.stoperator("server", "url")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE ROLE ann LOGIN IN ROLE sto_user")
    assert name_in(make_conninfo(url, user="ann")) == "second"
    with psycopg.connect(own.url(user="ann"), autocommit=True) as ann:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            ann.execute("SELECT sto._pythons()")
        for setting in (str(second.python), f"'; touch {scratch}/made; '"):
            ann.execute("SELECT set_config('sto.python', %s, false)", [setting])
            with pytest.raises(psycopg.Error, match="unknown here"):
                ann.execute(CALL)
    assert not (scratch / "made").exists()


def test_options_of_a_context_and_the_doctor_keep_to_their_own_python(own, first, second):
    program = f"""if True:
        import stoperator
        stoperator.create_context(options="-c work_mem=7MB")
        print(stoperator.execute_sql({CALL!r}).fetchall(), stoperator.execute_sql("SHOW work_mem").fetchall())"""
    assert run(second.python, "-c", program, check=True).stdout == "[('second',)] [('7MB',)]\n"
    assert f"can run {second.python}" in second.stoperator("doctor")


def test_a_warm_start_sees_a_library_that_has_just_been_upgraded(own, first):
    call = "SELECT * FROM sto.script(NULL, 'python3 name.py', 'name text', amps => 1) AS t(name text)"
    [own_library] = first.folder.glob("lib/*/site-packages/library.py")
    # One of those that are imported ahead.
    library = own_library.rename(own_library.with_name("pytz.py"))
    with psycopg.connect(own.url(), autocommit=True) as connection:
        connection.execute("SELECT sto.install_file('name', 'name.py', 'import pytz; print(pytz.NAME)')")
        assert connection.execute(call).fetchall() == [("first",)]
        # As an installer does it.
        library.unlink()
        library.write_text("NAME = 'upgraded'")
        assert connection.execute(call).fetchall() == [("upgraded",)]
        assert connection.execute("SELECT DISTINCT start FROM sto.instances").fetchall() == [("warm",)]
