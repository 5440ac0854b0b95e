"""Environments from Python and the command line, in client placement and in the sandbox."""

import json

import pytest
from environments.index import create, lines
from safety.harness import connect
from support import run

import stoperator
from stoperator import errors
from stoperator.admin.install import install
from stoperator.engine.environments.image import REPOSITORY
from stoperator.engine.launch.docker.launcher import DockerLauncher
from stoperator.placement.client import ClientPlacement
from stoperator.readers.local_files import read_requirements
from stoperator.sandbox.images import Images, pool


def test_the_commands(cli, db, index, home):
    (home / "base.txt").write_bytes(b"\xef\xbb\xbf" + index.option.encode() + b"shapes")
    (home / "requirements.txt").write_bytes(b"\xef\xbb\xbf-r base.txt  # shared\r\n")
    created = cli("env", "create", "art", "drawing", "-r", home / "requirements.txt", check=True)
    [listed] = json.loads(cli("env", "list", "--format", "json").stdout)
    assert (listed["name"], listed["packages"]) == ("art", 3)
    assert created.stdout == f"Created art, with the lock {listed['lock'][:12]}.\n"
    assert cli("env", "packages", "ART", "--format", "csv").stdout.splitlines() == [
        "package,version,marker", "drawing,0.3,", "paint,5,sys_platform == 'darwin'", "shapes,1.0,",
    ]  # fmt: skip

    with pytest.raises(errors.ScriptFailed) as raised:
        lines(db, "python3 -c 'import shapes; shapes.main()'; exit 1", "art")
    cli("replay", raised.value.run_id, "--keep", home / "kept")
    assert run(home / "kept" / "run").stdout == "1.0\n"

    assert "environment art" in cli("uninstall").stderr
    assert cli("env", "remove", "art").stdout == "Removed art.\n"
    assert "environment 'art' does not exist" in cli("env", "packages", "art").stderr


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "circle.txt").write_text("--requirement=circle.txt")
    (tmp_path / "wide.txt").write_text("shapes", "utf-16")
    for name, problem in {"circle": "includes itself", "wide": "not UTF-8", "absent": "cannot read"}.items():
        with pytest.raises(errors.Error, match=problem):
            read_requirements(tmp_path / f"{name}.txt")


def test_on_a_client_only_database_the_client_resolves_with_its_own_settings(
    new_database, index, home, monkeypatch
):
    url = new_database(installed=False)
    install(url, client_only=True)
    index.login = b"me:hush-hush"
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hush-hush@{index.address}/simple")
    with connect(url) as db, pytest.raises(errors.ClientOnly, match="stoperator env create"):
        create(db, "e", "shapes")
    with stoperator.create_context(url):
        lock = stoperator.create_environment("e", ["shapes==1.0"])
        assert stoperator.list_packages("e").to_pandas()[["package", "version"]].values.tolist() == [
            ["shapes", "1.0"]
        ]
        assert stoperator.list_environments().to_pandas()["lock"].tolist() == [lock]
    with stoperator.create_context(url, placement="client") as context:
        script = stoperator.Script(
            script_command="shapes; env | grep hush; :", returns="v text", environment="e", amps=1
        )
        assert script.execute_script().to_pandas()["v"].tolist() == ["1.0"]
        assert (script.last_run.environment, script.last_run.environment_lock) == ("e", lock)
        assert "hush" not in context.execute("SELECT e::text FROM sto.environments e").scalar()

        with pytest.raises(errors.ScriptFailed, match="needs pandas, pyarrow and cloudpickle"):
            stoperator.DataFrame.from_query("SELECT 1 AS n").map_partition(
                lambda rows: rows.read(), data_hash_column="n", environment="e"
            )
        stoperator.remove_environment("e")
        assert stoperator.list_environments().to_pandas().empty


def test_the_sandbox_gets_a_derived_image(db, docker, sandbox_image, index, home, monkeypatch):
    [version] = docker.containers.run(
        sandbox_image, ["python3", "-c", "import sysconfig; print(sysconfig.get_python_version())"],
        remove=True, network_mode="none",
    ).decode().split()  # fmt: skip
    index.login = b"me:hush-hush"
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:hush-hush@{index.address}/simple")
    with stoperator.create_context(db.info.dsn, placement="client"):
        lock = stoperator.create_environment("e", "shapes", python=version)
        stoperator.create_environment("lost", "paint", python=version)
    sandbox = ClientPlacement(None, lambda plan: DockerLauncher(pool(), sandbox_image))

    def derived():
        return [image for image in docker.images.list(REPOSITORY) if str(home) in image.labels.values()]

    try:
        index.add("paint", "5", "tampered = True")
        with pytest.raises(errors.EnvironmentUnavailable, match="Hash mismatch"):
            lines(db, "paint", "lost", sandbox)
        index.downloads.clear()
        command = f"""python3 -c 'import shapes; shapes.main()'; shapes; whoami; ls -d /stoperator-build
            (: </dev/tcp/127.0.0.1/{index.server_port}) || echo offline"""
        assert (
            lines(db, command, "e", sandbox)
            == lines(db, command, "e", sandbox)
            == ["2.0", "2.0", "sto", "offline"]
        )
        assert index.downloads == ["shapes-2.0-py3-none-any.whl"]
        [image] = derived()
        assert image.tags[0].endswith(lock)
        assert "hush" not in str([image.attrs, image.history()])
    finally:
        Images(print).clean()
    assert derived() == []
