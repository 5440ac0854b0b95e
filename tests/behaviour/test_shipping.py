"""Shipped files travel once for each checksum, and a role's cache is its own."""

import os
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from select import select

import numpy
import psycopg
import pytest
from behaviour.ways import ROUTE, SERVER_ROUTE, WORKER, in_each
from safety.harness import connect, engines, limits, value
from support import require, unique, wait_until

import stoperator
from stoperator import errors
from stoperator.db.call import Call
from stoperator.placement import process_cache
from stoperator.placement.choose import placement_named
from stoperator.placement.client import ClientPlacement
from stoperator.placement.shipped import Shipped

MB = 1 << 20
UPLOAD = "SELECT sto._upload_part(sto._ticket(), %s, %s, %s)"


def checksum(content):
    return sha256(content).hexdigest()


def seen(operator, content, command="sha256sum <model | cut -c-64"):
    """The checksum of what the script finds."""
    [(found,)] = operator.rows(None, command, files={"model": content}, returns="sum text", amps=1)
    return found


def folder(server, connection, function):
    return server.data / value(connection, f"SELECT sto.{function}(sto._current_role())")


class Meter:
    """Carries one connection to the test's server, and counts its traffic."""

    def __init__(self, info):
        self.sent = self.received = self.round_trips = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._server = f"{info.host}/.s.PGSQL.{info.port}"
        threading.Thread(target=self._carry, daemon=True).start()
        self.connection = connect(info.dsn, host="127.0.0.1", port=self._listener.getsockname()[1])

    def _carry(self):
        # Closed at once, so that a request to cancel is refused and does not wait for an answer.
        with self._listener:
            near = self._listener.accept()[0]
        with near, socket.socket(socket.AF_UNIX) as far:
            far.connect(self._server)
            last = None
            while data := (source := select([near, far], [], [])[0][0]).recv(65536):
                if source is near:
                    self.sent += len(data)
                    self.round_trips += last is not near
                else:
                    self.received += len(data)
                (far if source is near else near).sendall(data)
                last = source

    def during(self, work):
        self.sent = self.received = self.round_trips = 0
        return work()


@pytest.fixture
def meter(operator):
    with operator.connection as direct:
        meter = Meter(direct.info)
    operator.connection = meter.connection
    return meter


@in_each(SERVER_ROUTE)
def test_the_server_gets_a_file_once_and_in_binary(operator, meter):
    content = os.urandom(3 * MB + 1)
    assert meter.during(lambda: seen(operator, content)) == checksum(content)
    assert len(content) < meter.sent < len(content) + 10_000
    assert meter.during(lambda: seen(operator, content)) == checksum(content)
    assert meter.sent < 2000
    # The plan, the run, and the test's own for the rows.
    assert meter.round_trips == 3


@in_each(SERVER_ROUTE)
def test_the_backend_never_holds_a_whole_file(operator):
    status = Path(f"/proc/{operator.connection.info.backend_pid}/status")
    require(status.exists(), "peak memory is read from /proc")

    def peak_after(content):
        assert seen(operator, content, "wc -c <model") == str(len(content))
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) << 10

    small = peak_after(os.urandom(2 * MB))
    assert peak_after(os.urandom(MB) * 48) - small < 8 * MB


@in_each(["client", "dask"])
def test_the_database_gets_no_shipped_bytes_and_sends_an_installed_file_once(operator, meter):
    shipped, installed = os.urandom(MB), os.urandom(MB)
    operator.execute("SELECT sto.install_file('i', 'installed', %s)", [installed])
    inodes = set()
    for received in (range(2 * MB, 3 * MB), range(50_000)):
        command = "cat model installed | sha256sum | cut -c-64"
        assert meter.during(partial(seen, operator, shipped, command)) == checksum(shipped + installed)
        assert meter.sent < 50_000 and meter.received in received
        inodes.add((process_cache._folder() / checksum(shipped)).stat().st_ino)
    assert len(inodes) == 1


@in_each(ROUTE, WORKER)
def test_awkward_files_arrive_whole_under_any_setting_and_in_a_transaction(operator):
    same = b"\\x00 \\ {NULL}" + os.urandom(8)
    files = {"NULL": same, 'a "b", {é}': bytearray(same), "empty": b"", "z": memoryview(os.urandom(2 * MB))}
    operator.execute("SET standard_conforming_strings = off; SET array_nulls = off; BEGIN")
    command = "cat NULL a\\ * empty z | sha256sum | cut -c-64"
    rows = operator.rows(None, command, files=files, returns="sum text", amps=1)
    assert rows == [(checksum(b"".join(files.values())),)]
    operator.execute("ROLLBACK")


@pytest.mark.parametrize("placement", ["server", "client"])
def test_functions_views_and_queries_carry_their_files_under_any_setting(database_url, tmp_path, placement):
    content = b"\0\\x41'\r\n" + os.urandom(100)
    (tmp_path / "NULL").write_bytes(content)
    weights = numpy.arange(300_000)
    stoperator.create_context(database_url, placement=placement)
    try:
        stoperator.execute_sql("SET standard_conforming_strings = off")
        stoperator.execute_sql("SET array_nulls = off")
        one = stoperator.DataFrame.from_query("SELECT 1 AS n")
        scored = one.map_batches(lambda batch: batch + weights[-1], returns="n int")
        assert scored.to_pandas().n.tolist() == [300_000]
        script = stoperator.Script(
            data=one,
            script_command="sha256sum <NULL | cut -c-64",
            returns="sum text",
            files=tmp_path / "NULL",
        )
        for style in ["TABLE", "VIEW"] if placement == "server" else ["TABLE"]:
            assert set(script.execute_script(style).to_pandas()["sum"]) == {checksum(content)}
        assert set(stoperator.execute_sql(script.show_query()).fetchall()) == {(checksum(content),)}
    finally:
        stoperator.remove_context()


@in_each(ROUTE)
def test_names_and_sizes_are_checked_before_anything_is_sent(operator, meter, shared_database):
    with pytest.raises(errors.Error, match="not a plain file name"):
        operator.rows(None, "true", files={"../up": b"x"}, returns="n int")
    with (
        limits(shared_database.db, file="1MB"),
        pytest.raises(errors.LimitExceeded, match="model has 1048577"),
    ):
        meter.during(lambda: seen(operator, bytes(MB + 1)))
    assert meter.sent < 10_000


def test_a_checksum_reaches_only_what_the_role_itself_has_sent(shared_database, server):
    db = shared_database.db
    shipped, inline, installed = (os.urandom(100) for _ in range(3))
    db.execute("CREATE SCHEMA private")
    db.execute("SELECT sto.install_file('i', 'i', %s, 'private')", [installed])
    call = Call(None, "true", {"file_path": "private", "returns": "n int"}, {"s": shipped})
    placement_named("server", None).run_into(db, unique("pg_temp.t"), call)
    db.execute("SELECT sto.script_as(0, NULL, 'true', files => ARRAY[('f', %s)::sto.shipped_file])", [inline])
    with connect(shared_database.ordinary_url) as other:
        for content in (shipped, inline, installed, b"what nobody has"):
            named = [[f"{checksum(content)}/{len(content)}/f"]]
            missing = value(other, "SELECT sto._missing_files(sto._ticket(), sto._references(%s))", named)
            assert missing == [checksum(content)]
            # Nor does a claim with other bytes.
            other.execute(UPLOAD, [checksum(content), 0, b"other bytes"])
            for _ in range(2):
                with pytest.raises(psycopg.Error, match="did not reach the engine whole"):
                    other.execute(
                        "SELECT sto.script_as(0, NULL, 'cat f', files => sto._references(%s))", named
                    )
    db.execute("DROP SCHEMA private")


@in_each(SERVER_ROUTE)
def test_a_part_must_be_one_and_parts_are_bounded_and_go_with_their_session(
    operator, server, shared_database
):
    good, uploads = "0" * 64, folder(server, operator.connection, "_uploads")
    shutil.rmtree(uploads, ignore_errors=True)
    for bad in [("../x", 0, b"x"), (good + "\n", 0, b"x"), (good, 1, b"x"), (good, -MB, b"x"),
                (good, 0, bytes(MB + 1)), (good, 0, None), (None, 0, b"x")]:  # fmt: skip
        with pytest.raises(psycopg.Error, match="not a part"):
            operator.execute(UPLOAD, bad)
    with limits(shared_database.db, file="4MB", shipped="2MB"):
        with pytest.raises(psycopg.Error, match="file limit"):
            operator.execute(UPLOAD, [good, 4 * MB, b"x"])
        for start in (0, MB, MB):
            operator.execute(UPLOAD, [good, start, b"x"])
        with pytest.raises(errors.LimitExceeded, match="shipped limit"):
            seen(operator, os.urandom(10))
        os.utime(next(uploads.iterdir()), (time.time() - 700,) * 2)
        assert seen(operator, new := os.urandom(10)) == checksum(new)
    assert len(list(uploads.iterdir())) == 1
    operator.connection.close()
    wait_until(lambda: not list(uploads.iterdir()))


@in_each(ROUTE)
def test_a_cache_keeps_to_its_limit_and_a_lost_or_changed_file_is_sent_again(
    operator, server, shared_database
):
    is_client = isinstance(operator.placement, ClientPlacement)
    cache = process_cache._folder() if is_client else folder(server, operator.connection, "_shipped_cache")
    first, second = os.urandom(2 * MB), os.urandom(2 * MB)
    with limits(shared_database.db, shipped="3MB"):
        for content in (first, second, first):
            assert seen(operator, content) == checksum(content)
            assert sum(path.stat().st_size for path in cache.iterdir()) <= 3 * MB
    cached = cache / checksum(first)
    os.utime(cached, (0, 0))
    assert seen(operator, first) == checksum(first)
    cached.chmod(0o755)
    cached.write_bytes(b"written by an unconfined script")
    if not is_client:
        # SQL cannot see the change, so the engine refuses one call.
        with pytest.raises(errors.EngineUnavailable, match="whole"):
            seen(operator, first)
    assert seen(operator, first) == checksum(first)


@in_each(["ordinary"])
def test_the_server_removes_a_file_that_is_not_used(operator, server):
    cached = folder(server, operator.connection, "_shipped_cache") / seen(operator, os.urandom(10))
    os.utime(cached, (0, 0))
    # An engine tidies up after its first run, and then at most once a minute.
    engines(server)[0].terminate()
    wait_until(lambda: not engines(server))
    seen(operator, b"another")
    wait_until(lambda: not cached.exists())


@in_each(SERVER_ROUTE)
def test_half_an_upload_does_no_harm_and_sessions_may_send_one_file_at_once(operator, server):
    content = os.urandom(4 * MB)
    operator.execute(UPLOAD, [checksum(content), MB, content[MB : MB + 7]])
    call = Call(None, "sha256sum <model | cut -c-64", {"returns": "sum text", "amps": 1}, {"model": content})

    def run(connection):
        operator.placement.run_into(connection, "pg_temp.sums", call)
        return value(connection, "TABLE sums")

    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        others = [stack.enter_context(connect(operator.connection.info.dsn)) for _ in range(2)]
        assert list(pool.map(run, [operator.connection, *others])) == [checksum(content)] * 3


@in_each(SERVER_ROUTE)
@pytest.mark.parametrize("error", [KeyboardInterrupt, errors.LimitExceeded])
def test_the_connection_works_after_an_upload_that_stops_midway(
    operator, shared_database, monkeypatch, error
):
    content, parts = os.urandom(5 * MB), Shipped.parts

    def interrupted(self, checksums):
        yield from islice(parts(self, checksums), 2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, limits(shared_database.db, shipped="4MB"), pytest.raises(error):
        if error is KeyboardInterrupt:
            patch.setattr(Shipped, "parts", interrupted)
        seen(operator, content)
    assert seen(operator, content) == checksum(content)
