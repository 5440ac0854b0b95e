"""Installing where others restore, back up, administer and call."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from admin.harness import ONE_ROW, has_sto, held_up, make_released_tables, restore, rows
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from support import run, wait_until

from stoperator.admin import schema
from stoperator.admin.connection import connected
from stoperator.admin.doctor import examine
from stoperator.admin.hazards import hazards
from stoperator.admin.install import install
from stoperator.admin.uninstall import uninstall
from stoperator.errors import Error


def hazards_of(url):
    with connected(url) as connection:
        return {finding.link: finding.text for finding in hazards(connection)}


def test_a_restore_without_data_is_repaired_or_uninstalled(server, database_url, new_database, role_url):
    rows(
        database_url,
        "SELECT sto.install_file('f', 'f', ''), sto.create_operator('same', 'cat', returns => 'n int')",
    )
    repaired, removed = new_database(installed=False), new_database(installed=False)
    for url in (repaired, removed):
        restore(server, database_url, url, "--schema-only")
    user = make_conninfo(repaired, user=conninfo_to_dict(role_url("sto_user"))["user"])
    for url in (repaired, user):
        with pytest.raises(Error, match=r"(?s)has no data.*stoperator install"):
            list(examine(url))
        with pytest.raises(psycopg.Error, match="has no data"):
            rows(url, ONE_ROW)
    install(repaired)
    assert rows(user, "SELECT * FROM same('SELECT 5')") == [(5,)]
    assert rows(repaired, "SELECT sto.install_file('f', 'f', '')", "SELECT count(*) FROM sto.files") == [(1,)]
    assert uninstall(removed).was_installed
    assert not has_sto(removed)


def test_a_restore_that_turns_triggers_off_keeps_its_rows(db):
    db.execute("SET session_replication_role = replica; DELETE FROM sto._ticket_key")
    assert db.execute("INSERT INTO sto._ticket_key DEFAULT VALUES").rowcount == 1


@pytest.mark.parametrize("migrations", [3, 4])
def test_a_releases_restore_without_data_is_upgraded(empty_url, migrations):
    make_released_tables(empty_url, migrations)
    rows(empty_url, "TRUNCATE sto._migrations, sto._installation")
    install(empty_url)
    assert rows(empty_url, ONE_ROW) == [(5,)]


def test_install_restores_what_has_been_dropped_or_revoked(database_url, role_url):
    user = role_url("sto_user")
    for damage in ("REVOKE ALL ON SCHEMA sto FROM sto_user", "DROP FUNCTION sto._unquote CASCADE"):
        rows(database_url, damage)
        install(database_url)
        assert rows(user, ONE_ROW) == [(5,)]


def test_the_roles_whose_backups_would_fail_are_named_with_remedies_that_work(
    server, owner_url, empty_url, role_url, cli
):
    owner, reader = (conninfo_to_dict(url)["user"] for url in (owner_url, role_url("pg_read_all_data")))

    def dumps(role, *options):
        return run(server.bin / "pg_dump", *options, make_conninfo(empty_url, user=role)).returncode == 0

    printed = [line.strip() for line in cli("install", "--url", empty_url, check=True).stdout.splitlines()]
    [named] = [line for line in printed if "pg_dump of this database fails" in line]
    for role in (owner, reader):
        assert (role in named, dumps(role), dumps(role, "--exclude-schema=sto")) == (True, False, True)
        rows(empty_url, *(line for line in printed if line.endswith(f"{role} BYPASSRLS;")))
        assert dumps(role)
        assert role not in hazards_of(empty_url).get("backups", "")


def test_an_install_that_changes_nothing_locks_nothing_that_a_call_uses(database_url, role_url):
    """The call keeps its locks, and the install may not wait for any."""
    impatient = make_conninfo(database_url, options="-c statement_timeout=20s")
    with psycopg.connect(role_url("sto_author")) as caller, psycopg.connect(database_url) as reader:
        caller.execute(ONE_ROW)
        relations = "SELECT 'sto.' || table_name FROM information_schema.tables WHERE table_schema = 'sto'"
        for (relation,) in reader.execute(relations).fetchall():
            reader.execute(f"SELECT FROM {relation} LIMIT 0")
        with ThreadPoolExecutor() as threads:
            installing = threads.submit(install, impatient)
            try:
                installing.result(timeout=30)
            finally:
                caller.rollback()
                reader.rollback()


@pytest.mark.parametrize("change", [install, uninstall])
def test_a_real_change_says_what_it_waits_for_and_lets_calls_pass(change, database_url, db, capsys):
    db.execute("COMMENT ON VIEW sto._migrations IS 'the checksum of another version'")
    with (
        ThreadPoolExecutor() as threads,
        psycopg.connect(database_url, application_name="report") as long_call,
    ):
        long_call.execute(ONE_ROW)
        changing = threads.submit(change, database_url)
        said = wait_until(lambda: capsys.readouterr().err)
        assert f"for pid {long_call.info.backend_pid} (postgres, report)" in said
        assert rows(database_url, "SET lock_timeout = '1ms'", ONE_ROW) == [(5,)]
        assert not changing.done()
        long_call.commit()
        changing.result()
    if change is install:
        assert schema.installed_checksum(db) == schema.sql_checksum()
    assert has_sto(database_url) == (change is install)


def test_run_names_its_connection(cli):
    named = ["--source", "SELECT current_setting('application_name') AS name", "--format", "csv", "cat"]
    assert cli("run", *named).stdout == "name\nstoperator\n"


@pytest.mark.parametrize("command", ["run cat", "runs", "files list", "env list", "job list"])
def test_a_command_says_what_an_installation_lacks(command, cli, db, empty_url, role_url):
    db.execute("DROP FUNCTION sto._placement")
    assert "to upgrade it" in cli(*command.split()).stderr
    assert "is not installed" in cli(*command.split(), "--url", empty_url).stderr
    assert "GRANT sto_user" in cli(*command.split(), "--url", role_url()).stderr


def test_one_administrator_with_createrole_follows_another(own, conda_postgres):
    with held_up(own):
        assert own.major_version >= 16
        rows(
            own.url("postgres"),
            "CREATE ROLE ann LOGIN CREATEROLE; CREATE ROLE bob LOGIN CREATEROLE; CREATE ROLE cay",
            "ALTER ROLE bob SET createrole_self_grant = 'inherit, set'",
            "CREATE DATABASE anns OWNER ann",
            "CREATE DATABASE bobs OWNER bob",
        )
        ann, bob = own.url("anns", "ann"), own.url("bobs", "bob")
        for url in (ann, bob):
            install(url, client_only=True)
            assert hazards_of(url) == {}
            rows(url, "GRANT sto_admin TO cay", "REVOKE sto_admin FROM cay")
            assert uninstall(url).kept_roles == []

        # While the first one's installation needs the roles, they stay.
        install(ann, client_only=True)
        install(bob, client_only=True)
        rows(ann, hazards_of(bob)["grants"].rpartition("superuser: ")[2])
        rows(bob, "GRANT sto_admin TO cay")
        assert hazards_of(bob) == {}
