"""Clusters that cannot serve."""

import site
import socket
import sys
from contextlib import closing

import dask
import pytest
from clusters import Cluster
from distributed import Client

from stoperator import create_context, errors
from stoperator.placement.choose import placement_named
from stoperator.placement.dask import placement


@pytest.fixture
def closed_port():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours.getsockname()[1]


def bare_python(*first):
    """Has the libraries, but not our editable installation: -S skips the file that points to it."""
    return {
        "python": ["-S"],
        "variables": {"PYTHONPATH": ":".join(map(str, [*first, *site.getsitepackages()]))},
    }


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """It has no stoperator, and needs none."""
    with closing(Cluster(tmp_path_factory.mktemp("empty"), **bare_python())) as cluster:
        yield cluster.connect()


@pytest.fixture
def empty(scheduler):
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        yield scheduler
    scheduler.kill_workers()
    scheduler.settle()


def failure(start, where):
    with pytest.raises(errors.EngineUnavailable) as raised:
        start(where, "SELECT 1 AS n", "cat").result(60)
    return raised.value


@pytest.mark.parametrize(
    "name", ["dask", "dask://", "dask://127.0.0.1", "dask://127.0.0.1:65536", "tcp://127.0.0.1:1", None, 1]
)
def test_a_wrong_placement_shows_the_right_form(name):
    with pytest.raises(errors.InvalidOption, match="dask://host:port"):
        placement_named(name, None)


def test_without_the_extra(monkeypatch, closed_port):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(errors.SetupError, match=r"pip install '\.\[dask\]'"):
        placement_named(f"dask://127.0.0.1:{closed_port}", None)


def test_a_scheduler_that_is_not_there_or_is_something_else(database_url, closed_port, empty, monkeypatch):
    monkeypatch.setattr(placement, "_CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dashboard = empty.client.scheduler_info()["services"]["dashboard"]
        for port in (closed_port, silent.getsockname()[1], dashboard):
            with pytest.raises(errors.EngineUnavailable, match=f"127.0.0.1:{port} cannot be reached"):
                create_context(database_url, placement=f"dask://127.0.0.1:{port}")


def test_a_closed_client(empty, database_url):
    with Client(empty.client.scheduler.address, set_as_default=False) as client:
        pass
    with pytest.raises(errors.EngineUnavailable, match="client is closed"):
        create_context(database_url, placement=client)


def test_no_workers(empty, start):
    error = failure(start, empty.url)
    assert "has no workers" in error.message
    assert f"dask worker {empty.client.scheduler.address}" in error.hint


def test_a_worker_without_stoperator_or_with_another_version(empty, start, tmp_path):
    empty.start_worker(**bare_python(tmp_path))
    [address] = empty.settle().workers()
    assert f"worker at {address} cannot import stoperator" in failure(start, empty.url).message
    (tmp_path / "stoperator-0.0.1.dist-info").mkdir()
    (tmp_path / "stoperator-0.0.1.dist-info" / "METADATA").write_text("Name: stoperator\nVersion: 0.0.1\n")
    error = failure(start, empty.url)
    assert f"worker at {address} has stoperator 0.0.1" in error.message
    assert "with its dask extra" in error.hint


def test_a_worker_whose_port_is_closed_to_the_caller(empty, start, closed_port):
    empty.start_worker(contact=f"tcp://127.0.0.1:{closed_port}")
    assert f":{closed_port} cannot be reached from here" in failure(start, empty.settle().url).message


def test_losing_the_last_worker(empty, start, gate):
    empty.start_worker()
    call = start(empty.settle().url, "SELECT 1 AS n", "{gate}")
    gate.await_arrivals(1)
    empty.kill_workers()
    with pytest.raises(errors.EngineUnavailable, match="has lost all its workers"):
        call.result(60)


def test_losing_more_workers_than_dask_allows_and_then_the_scheduler(tmp_path, start, gate):
    with closing(
        Cluster(tmp_path, variables={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    ) as cluster:
        call = start(cluster.fill(2).url, "SELECT 1 AS n", "{gate}")
        gate.await_arrivals(1)
        address = cluster.busy_worker()
        cluster.process(address).kill()
        with pytest.raises(errors.EngineUnavailable, match=f"1 Dask worker.* died .* at {address}"):
            call.result(60)

        call = start(cluster.url, "SELECT 1 AS n", "{gate}")
        gate.await_arrivals(2)
        cluster.client.close()
        cluster.scheduler.kill()
        with pytest.raises(errors.EngineUnavailable, match="scheduler ended in mid-run"):
            call.result(60)
