import sys

import psycopg
import pytest
from support import require

from stoperator.admin import conda, programs
from stoperator.admin.embedded import EmbeddedServer
from stoperator.errors import SetupError


@pytest.fixture
def bare_machine(path_without, monkeypatch):
    """No PostgreSQL and no bubblewrap are to be found."""
    path_without("bwrap", "initdb", "pg_config")
    monkeypatch.setattr(programs, "USUAL_FOLDERS", ())
    monkeypatch.delenv("STOPERATOR_POSTGRES", raising=False)


def test_a_bare_machine_gets_both_from_conda_forge_and_the_cluster_keeps_its_version(
    own, bare_machine, stoperator, monkeypatch, capfd
):
    require(sys.platform == "linux", "bubblewrap is for Linux")
    try:
        url = own.acquire()
    except SetupError as error:
        require("could not fetch" not in error.message, str(error))
        raise
    with psycopg.connect(url) as db:
        assert db.info.server_version // 10_000 == 18
        [(bubblewrap,)] = db.execute("SELECT bubblewrap FROM sto._installation")
        assert bubblewrap.startswith(str(own.tools))
        db.execute("SELECT * FROM sto.script('SELECT 1', 'cat', returns => 'n int') AS t(n int)")
        stoperator("run", "--placement", "client", "--returns", "n int", "echo 1", check=True)
        assert dict(db.execute("SELECT placement, confined FROM sto.runs").fetchall()) == {
            "server": True,
            "client": True,
        }
    assert capfd.readouterr().err.count("Fetching") == 2
    own.release()

    monkeypatch.setenv("STOPERATOR_POSTGRES", "14")
    (own.folder / "bin").unlink()
    with psycopg.connect(own.acquire()) as db:
        assert db.info.server_version // 10_000 == 18
    assert "Fetching" not in capfd.readouterr().err


def test_a_failed_fetch_is_reported_and_leaves_nothing_usable(scratch):
    with pytest.raises(SetupError, match="could not fetch"):
        conda.fetch(scratch / "prefix", "postgresql >=>")
    assert not conda.is_fetched(scratch / "prefix")


def test_the_variable_names_a_folder_or_a_version(server, monkeypatch):
    monkeypatch.setenv("STOPERATOR_POSTGRES", str(server.bin))
    assert programs.postgres_for_new_cluster(server.tools) == server.bin
    monkeypatch.setenv("STOPERATOR_POSTGRES", str(server.major_version))
    assert programs.major_version(programs.postgres_for_new_cluster(server.tools)) == server.major_version


@pytest.mark.parametrize("wanted", ["13", "19", "/nowhere", "/usr"])
def test_an_unsupported_choice_is_refused(own, monkeypatch, wanted):
    monkeypatch.setenv("STOPERATOR_POSTGRES", wanted)
    with pytest.raises(SetupError, match="names no supported PostgreSQL"):
        own.acquire()


@pytest.mark.parametrize(("version", "is_taken"), [("0.6.1", False), ("0.8.0", True), ("0.11.0", True)])
def test_an_old_bubblewrap_is_passed_over(scratch, monkeypatch, version, is_taken):
    program = scratch / "bwrap"
    program.write_text(f"#!/bin/sh\necho bubblewrap {version}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(scratch))
    assert programs.machine_bubblewrap() == (program if is_taken else None)


@pytest.mark.parametrize("name", ['a"b', "a$b", "a`b", "a\\b", "long" * 60])
def test_programs_are_not_fetched_to_where_they_cannot_run(scratch, name):
    assert name not in str(EmbeddedServer(scratch / name).tools)
