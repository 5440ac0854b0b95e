"""The file catalog."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import run, wait_until

# Several parts, and everything that text would lose.
BINARY = b"\xef\xbb\xbf" + (bytes(range(256)) + b"\r\n") * 9000


def files(connection):
    return connection.execute(
        "SELECT schema, identifier, file_name, content FROM sto.files ORDER BY 1, 2"
    ).fetchall()


def output(connection, command):
    query = "SELECT * FROM sto.script_as(NULL::text, NULL, %s, amps => 1)"
    return [line for (line,) in connection.execute(query, [command])]


def test_the_catalog_describes_a_file(caller):
    with caller.transaction():
        caller.execute("SELECT sto.install_file('Model', 'model.bin', %s)", [BINARY])
        described = caller.execute(
            "SELECT schema, identifier, file_name, size, checksum, is_binary, owner,"
            " installed_at = now(), content FROM sto.files"
        )
    checksum = hashlib.sha256(BINARY).hexdigest()
    assert described.fetchall() == [
        ("public", "Model", "model.bin", len(BINARY), checksum, True, caller.info.user, True, BINARY)
    ]


def test_text_loses_its_crlf_and_byte_order_mark_and_nothing_else(db):
    db.execute("SELECT sto.install_file('a', 'a', %s)", ["\ufeff\\x41 \\r\\n\\134 é\r\r\n\r"])
    db.execute("SELECT sto.install_file('b', 'b', %s, is_binary => false)", [b"\xe9\r\n"])
    db.execute("SELECT sto.install_file('c', 'c', '')")
    assert [content for *_, content in files(db)] == ["\\x41 \\r\\n\\134 é\r\n\r".encode(), b"\xe9\n", b""]


def test_identifiers_ignore_case_and_belong_to_a_schema(db, refused):
    db.execute("CREATE SCHEMA other; SELECT sto.install_file('Mapper', 'm.py', 'one')")
    for call in (
        "install_file('MAPPER', 'n.py', '')",
        "install_file('n', 'm.py', '')",
        "replace_file('n', 'm.py', '')",
    ):
        with refused("ST101", "Mapper"):
            db.execute(f"SELECT sto.{call}")
    db.execute("SELECT sto.replace_file('mapper', 'm.py', 'two', schema => 'other')")
    db.execute("SELECT sto.replace_file('mAPPER', 'n.py', 'three')")
    assert files(db) == [("other", "mapper", "m.py", b"two"), ("public", "mAPPER", "n.py", b"three")]
    db.execute("SELECT sto.remove_file('MAPPER')")
    with refused("ST102"):
        db.execute("SELECT sto.remove_file('mapper')")
    assert files(db) == [("other", "mapper", "m.py", b"two")]


def test_a_failed_replacement_keeps_the_old_file(db, refused):
    db.execute("SELECT sto.install_file('a', 'a', 'one'), sto.install_file('b', 'b', 'two')")
    with refused("ST101"):
        db.execute("SELECT sto.replace_file('a', 'b', 'three')")
    assert files(db) == [("public", "a", "a", b"one"), ("public", "b", "b", b"two")]


def test_a_file_goes_to_the_first_schema_on_the_path(db):
    db.execute("""CREATE SCHEMA "My, Files"; SET sto.file_path = '"My, Files", public'""")
    db.execute("SELECT sto.install_file('a', 'a', '')")
    db.execute("SET sto.file_path = 'nowhere'; SELECT sto.install_file('b', 'b', '', schema => 'My, Files')")
    assert files(db) == [("My, Files", "a", "a", b""), ("My, Files", "b", "b", b"")]


def test_only_the_settings_later_schemas_may_be_missing(db, refused):
    db.execute("SET sto.file_path = 'public, later'")
    assert db.execute("SELECT sto.file_path()").fetchone() == ("public",)
    with refused("ST104"):
        db.execute("SELECT * FROM sto.script_as(NULL::int, NULL, 'true', file_path => 'public, later')")
    db.execute("SET sto.file_path = 'later, public'")
    with refused("ST104"):
        db.execute("SELECT sto.install_file('a', 'a', '')")


def test_what_cannot_be_a_file_is_refused(db, refused):
    install = "SELECT sto.install_file(%s, %s, %s::bytea, %s, false)"
    for name in (None, "", ".", "..", "../a", "/etc/a", "a/b", "a\\b", "a\nb", "é" * 128):
        with refused("ST103"):
            db.execute(install, ["a", name, b"", None])
    for identifier, content in ((None, b""), (" ", b""), ("a" * 129, b""), ("a", None), ("a", b"\0")):
        with refused("ST103"):
            db.execute(install, [identifier, "a", content, None])
    for schema in ("nowhere", "pg_catalog", "pg_temp", ""):
        with refused("ST104"):
            db.execute(install, ["a", "a", b"", schema])
    assert files(db) == []


def test_no_name_leaves_the_folder_or_reaches_a_shell(db):
    name = "-a '\"$(echo b)`echo c` *"
    for schema in ("..", "../up", "bin"):
        db.execute(f'CREATE SCHEMA "{schema}"')
        db.execute("SELECT sto.install_file(%s, %s, '', %s)", [name, name, schema])
    db.execute("""SET sto.file_path = '"..", "../up", bin'""")
    assert sorted(output(db, "find . ! -type d")) == [f"./{name}", f"./bin/{name}"]


def test_files_are_transactional_and_the_next_run_sees_a_change(db):
    db.execute("SELECT sto.install_file('f', 'f', 'one')")
    with db.transaction(force_rollback=True):
        db.execute("SELECT sto.replace_file('f', 'f', 'two')")
        assert output(db, "cat f") == ["two"]
        db.execute("SELECT sto.remove_file('f')")
        assert output(db, "find . ! -type d") == []
    assert output(db, "cat f") == ["one"]


def test_a_run_keeps_its_files_while_they_are_replaced(db, database_url):
    db.execute("SELECT sto.install_file('f', 'f', 'one'); SELECT pg_advisory_lock(1)")
    call = "SELECT * FROM sto.script_as(NULL::text, 'SELECT pg_advisory_lock(1)', 'cat f')"
    with psycopg.connect(database_url, autocommit=True) as other, ThreadPoolExecutor() as pool:
        running = pool.submit(other.execute, call)
        wait_until_blocked(db, other)
        db.execute("SELECT sto.replace_file('f', 'f', 'two')")
        assert output(db, "cat f") == ["two"]
        db.execute("SELECT pg_advisory_unlock(1)")
        assert running.result().fetchall() == [("one",)]


def wait_until_blocked(db, other):
    wait_until(lambda: db.execute("SELECT pg_blocking_pids(%s)", [other.pgconn.backend_pid]).fetchone()[0])


@pytest.mark.parametrize(
    ("before", "second", "left"),
    [
        ("SELECT", "replace_file('f', 'f', 'second')", [b"second"]),
        ("SELECT sto.install_file('f', 'f', 'old')", "replace_file('F', 'f', 'second')", [b"second"]),
        ("SELECT sto.install_file('f', 'f', 'old')", "remove_file('f')", []),
    ],
    ids=["new", "replace", "remove"],
)
def test_of_two_changes_at_once_the_later_holds(db, database_url, before, second, left):
    db.execute(before)
    with psycopg.connect(database_url, autocommit=True) as other, ThreadPoolExecutor() as pool:
        with db.transaction():
            db.execute("SELECT sto.replace_file('f', 'f', 'first')")
            waiting = pool.submit(other.execute, f"SELECT sto.{second}")
            wait_until_blocked(db, other)
        waiting.result()
    assert [content for *_, content in files(db)] == left


def test_a_definers_caller_cannot_choose_its_script(db, role_url):
    call = "SELECT sto.script_as(NULL::text, NULL, 'cat f', amps => 1{})"
    db.execute(f"""
        CREATE SCHEMA other; GRANT USAGE ON SCHEMA other TO PUBLIC;
        SELECT sto.install_file('f', 'f', 'own'), sto.install_file('f', 'f', 'planted', 'other');
        CREATE FUNCTION unstated() RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = public
            AS $${call.format("")}$$;
        CREATE FUNCTION stated() RETURNS text LANGUAGE sql SECURITY DEFINER
            AS $${call.format(", file_path => 'public'")}$$""")
    with psycopg.connect(role_url(), autocommit=True) as guest:
        assert guest.execute("SELECT unstated()").fetchall() == [("own",)]
        guest.execute("SET sto.file_path = other")
        assert guest.execute("SELECT stated()").fetchall() == [("own",)]
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="cannot choose the files"):
            guest.execute("SELECT unstated()")


def test_files_follow_their_schema(caller):
    caller.execute("CREATE SCHEMA a; SELECT sto.install_file('f', 'f', 'one', schema => 'a')")
    caller.execute('ALTER SCHEMA a RENAME TO "B"; CREATE SCHEMA a; ALTER SCHEMA a OWNER TO CURRENT_USER')
    assert files(caller) == [("B", "f", "f", b"one")]
    caller.execute('DROP SCHEMA "B"; CREATE SCHEMA "B"')
    assert files(caller) == []


@pytest.mark.parametrize("format", ["plain", "custom"])
def test_files_and_operators_survive_a_dump(author, database_url, new_database, server, tmp_path, format):
    author.execute("CREATE SCHEMA models; SET sto.file_path = models")
    author.execute("SELECT sto.install_file('model', 'model.bin', %s)", [BINARY])
    author.execute("""
        SELECT sto.create_operator('checksum', 'sha256sum model.bin | cut -c-64', returns => 'hex text');
        CREATE VIEW v AS SELECT * FROM checksum('SELECT 1')""")
    dump, restored = tmp_path / "dump", new_database(installed=False)
    run(server.bin / "pg_dump", "--format", format, "-f", dump, database_url, check=True)
    restore = ["psql", "-XvON_ERROR_STOP=1", "-f"] if format == "plain" else ["pg_restore", "--exit-on-error"]
    result = run(server.bin / restore[0], *restore[1:], dump, "-d", restored)
    assert (result.returncode, result.stderr) == (0, "")
    with psycopg.connect(restored, user=author.info.user, autocommit=True) as again:
        assert files(again) == [("models", "model", "model.bin", BINARY)]
        assert again.execute("TABLE v").fetchall() == [(hashlib.sha256(BINARY).hexdigest(),)]
        again.execute("SELECT sto.install_file('more', 'more', '', schema => 'models')")
    with psycopg.connect(restored) as superuser:
        superuser.execute("DROP SCHEMA models; CREATE SCHEMA models")
        assert files(superuser) == []
