"""Builds: once for each lock, whole or not at all, and alone in having the network and the index's settings."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from environments.index import create, lines
from safety.harness import bubblewrap_at, connect, engines
from support import unique, wait_until

from stoperator import errors
from stoperator.placement.client import ClientPlacement

SHAPES = "shapes-2.0-py3-none-any.whl"


@pytest.fixture
def unbuilt(db, index, builds, server):
    """An environment as a restored database has it. Its download waits until the index is opened."""
    create(db, "e", index.option + "shapes")
    builds()[0].rename(server.folder / unique("moved"))
    index.downloads.clear()
    index.is_open.clear()


@pytest.fixture
def in_background(database_url):
    """Starts a call in a session of its own, and gives that session and the future of its lines."""
    with ThreadPoolExecutor() as pool:

        def call(connection, placement, options):
            with connection:
                return lines(connection, "shapes", "e", placement, **options)

        def start(placement=None, **options):
            connection = connect(database_url)
            return connection, pool.submit(call, connection, placement, options)

        yield start


def running(db):
    return db.execute("SELECT count(*) FROM sto.runs WHERE state = 'running'").fetchone()[0]


@pytest.mark.parametrize("where", ["server", "client"])
def test_racing_calls_share_one_build(db, database_url, home, in_background, unbuilt, index, where):
    placement = ClientPlacement(lambda: connect(database_url)) if where == "client" else None
    calls = [in_background(placement, amps=2)[1] for _ in range(3)]
    wait_until(lambda: running(db) == 3 and index.downloads)
    index.is_open.set()
    assert [call.result() for call in calls] == [["2.0", "2.0"]] * 3
    assert index.downloads == [SHAPES]


def test_a_stopped_build_leaves_nothing_and_a_waiting_call_takes_over(
    db, server, in_background, unbuilt, index, builds
):
    with pytest.raises(errors.TimeLimitExceeded):
        lines(db, "shapes", "e", timeout=0.3)
    assert builds() == []

    index.downloads.clear()
    _, killed = in_background()
    wait_until(lambda: index.downloads)
    engines(server)[-1].kill()
    assert isinstance(killed.exception(), errors.EngineUnavailable)
    wait_until(lambda: not builds())

    index.downloads.clear()
    session, cancelled = in_background()
    wait_until(lambda: index.downloads)
    _, waiting = in_background()
    wait_until(lambda: running(db) == 2)
    session.cancel_safe()
    assert isinstance(cancelled.exception(), errors.Cancelled)
    index.is_open.set()
    assert waiting.result() == ["2.0"]


def test_a_build_is_confined_and_a_script_gets_none_of_its_access(db, server, index):
    index.login = b"me:hush-hush"
    db.execute(
        "SELECT sto.create_authorization('mirror', secrets => %s)", [json.dumps({"TOKEN": "hush-hush"})]
    )
    private = f"-i http://me:${{TOKEN}}@{index.address}/simple\n"
    index.add_source("nosy", f"import os; exit(str([os.path.exists('{server.data}'), os.environ['TOKEN']]))")
    with pytest.raises(errors.EnvironmentUnavailable, match=r"\[False, '\[secret\]'\]"):
        create(db, "e", private + "nosy", auth="mirror")
    with pytest.raises(errors.Error, match="401"):
        create(db, "e", private + "shapes")

    index.add_source("built", "")
    create(
        db,
        "e",
        private + f"built\npaint @ http://me:${{TOKEN}}@{index.address}/files/paint-5-py3-none-any.whl",
        auth="mirror",
    )
    command = f"""built; env | grep hush; grep -rl 'hush-hus[h]' /environment; touch $VIRTUAL_ENV/x || echo read-only
        (: </dev/tcp/127.0.0.1/{index.server_port}) || echo offline"""
    assert lines(db, command, "e") == ["1", "read-only", "offline"]
    [(told,)] = db.execute(
        'SELECT sto._admit_client(sto._ticket(), \'{"environment": "e", "file_path": ""}\', NULL)'
    )
    shown = db.execute(
        "SELECT e::text FROM sto.environments e UNION ALL SELECT r::text FROM sto.runs r"
    ).fetchall()
    assert "built==1" in bytes.fromhex(told).decode()
    assert "hush-hush" not in bytes.fromhex(told).decode() + str(shown)


def test_an_index_out_of_reach_is_not_blamed_on_the_requirements(db):
    db.execute("""SELECT sto.create_authorization('brief', secrets => '{"UV_HTTP_RETRIES": "0"}')""")
    with (
        socket.socket() as deaf,
        pytest.raises(errors.EnvironmentUnavailable, match="must reach the package index"),
    ):
        deaf.bind(("127.0.0.1", 0))
        create(db, "e", f"-i http://127.0.0.1:{deaf.getsockname()[1]}/simple\nshapes", auth="brief")


def test_a_build_serves_with_and_without_confinement(db, index):
    with bubblewrap_at(db, None):
        create(db, "e", index.option + "shapes")
        assert lines(db, "shapes; python3 -c 'import shapes; shapes.main()'", "e") == ["2.0", "2.0"]
    index.files.clear()
    assert lines(db, "shapes", "e") == ["2.0"]


def test_an_unconfined_build_obeys_no_uv_settings_in_a_folder_above(db, server, index):
    (stray := server.data / "uv.toml").write_text("no-index = true")
    try:
        with bubblewrap_at(db, None):
            create(db, "e", index.option + "shapes")
    finally:
        stray.unlink()
    assert lines(db, "shapes", "e") == ["2.0"]


def test_only_the_idle_builds_of_removed_environments_are_cleared_away(db, index, builds):
    kept, recent, _ = (create(db, name, index.option + name) for name in ("paint", "shapes", "drawing"))
    for folder in builds():
        if not folder.name.startswith(recent):
            os.utime(folder, (0, 0))
    db.execute("SELECT sto.remove_environment('shapes'), sto.remove_environment('drawing')")
    lines(db, "true", None)
    wait_until(lambda: len(builds()) == 2)
    assert {folder.name[:64] for folder in builds()} == {kept, recent}
