import json


def test_a_file_is_installed_listed_replaced_shown_and_removed(cli, tmp_path):
    path = tmp_path / "fit.py"
    path.write_bytes(b"one\r\n")
    assert cli("files", "install", path).stdout == "Installed fit.py as fit.\n"
    assert cli("files", "install", path).returncode == 1
    assert cli("files", "show", "FIT", input=b"").stdout == b"one\n"
    assert "fit.py" in cli("files").stdout

    path.write_bytes(b"\0\xff\r\n")
    assert cli("files", "replace", path).returncode == 1
    assert cli("files", "replace", path, "--binary").returncode == 0
    assert cli("files", "get", "fit", input=b"").stdout == b"\0\xff\r\n"
    [listed] = json.loads(cli("files", "list", "--format", "json").stdout)
    assert (listed["identifier"], listed["size"], listed["is_binary"]) == ("fit", 4, True)

    assert cli("files", "remove", "fit").stdout == "Removed fit.\n"
    for command in ("remove", "show"):
        result = cli("files", command, "fit")
        assert (result.returncode, result.stdout) == (1, "")
        assert "no file 'fit' is installed" in result.stderr


def test_schema_identifier_and_a_url_before_the_command(cli, db, database_url, tmp_path):
    db.execute('CREATE SCHEMA "My Models"')
    (tmp_path / "m.txt").write_text("weights")
    place = ("--schema", "My Models")
    cli(
        *("files", "--url", database_url, "install", tmp_path / "m.txt", "--identifier", "model", *place),
        env={"STOPERATOR_URL": "postgresql:///none?host=" + str(tmp_path)},
    )
    assert db.execute("SELECT schema::text, identifier FROM sto.files").fetchall() == [("My Models", "model")]
    assert cli("files", "show", "model").returncode == 1
    assert cli("files", "show", "model", *place).stdout == "weights"
    assert cli("files", "remove", "model", *place).returncode == 0
