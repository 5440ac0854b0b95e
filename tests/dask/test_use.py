"""What is particular to a healthy cluster. tests/behaviour and tests/functions run against it too."""

import json
import re
import sys
from pathlib import Path

import psutil
import pytest
from environments.index import Index
from manual import block_for
from safety.harness import value
from support import run

import stoperator
from stoperator import Script, errors

FLAT = """
import resource, sys, stoperator
stoperator.create_context(placement=sys.argv[1])
for rows in (5_000, 250_000):
    source = stoperator.DataFrame.from_query(f"SELECT repeat('x', 1000) AS s FROM generate_series(1, {rows})")
    script = stoperator.Script(source, script_command="sleep 0.5; cat", returns="*", amps=1)
    print(len(script.execute_script()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.fixture
def context(cluster, database_url):
    with stoperator.create_context(database_url, placement=cluster.client) as context:
        yield context


def printed(command, **options):
    script = Script(script_command=command, returns="line text", **options)
    return script.execute_script().to_pandas()["line"].tolist(), script.last_run


def worker_processes(cluster):
    return [psutil.Process(cluster.process(address).pid) for address in cluster.workers()]


def test_by_default_every_thread_of_every_worker_has_an_amp(cluster, start, gate, db):
    # This client goes on hearing of every task that starts, which must not confuse the next.
    start(cluster.client, None, "true", "first", returns="n int", amps=1).result(60)
    db.execute("DELETE FROM sto._run_records")
    call = start(cluster.url, None, "{gate}; echo $STO_AMP", returns="amp int")
    gate.await_arrivals(6)
    gate.open()
    assert call.result(60).rows == 6
    assert dict(
        db.execute("SELECT worker, count(*) FROM sto.instances GROUP BY 1").fetchall()
    ) == dict.fromkeys(cluster.workers(), 2)
    assert db.execute("SELECT placement, amps, instances_retried FROM sto.runs").fetchall() == [
        ("dask", 6, None)
    ]


def test_more_amps_than_threads_take_turns(cluster, start, db):
    call = start(cluster.client, "SELECT generate_series(1, 40) AS n", "wc -l", amps=20)
    assert call.result(60).rows == 20
    assert value(db, "SELECT array_agg(DISTINCT n) FROM result") == [2]


def test_partitions_do_not_wait_for_threads_that_another_run_holds(cluster, start, gate):
    holder = start(cluster.client, None, "{gate}", "held", returns="n int", amps=5)
    gate.await_arrivals(5)
    assert (
        start(cluster.client, "SELECT generate_series(1, 20) AS k", "cat", partition_by="k").result(60).rows
        == 20
    )
    gate.open()
    assert holder.result(60).rows == 0


def test_the_callers_own_transaction_is_what_the_scripts_see(context, db):
    context.execute("BEGIN; CREATE TEMP TABLE mine AS SELECT 'uncommitted' AS word")
    assert printed("cat", data=stoperator.DataFrame("mine"))[0] == ["uncommitted"]


def test_a_file_reaches_each_worker_once(cluster, start, gate):
    def written():
        return [process.io_counters().write_chars for process in worker_processes(cluster)]

    model = {"model": str(gate.folder).encode().ljust(8 << 20, b"x")}
    for calls, copies in ((1, 1), (2, 0)):
        before = written()
        call = start(cluster.client, None, "{gate}; wc -c <model", files=model, returns="size int")
        gate.await_arrivals(6 * calls)
        gate.open()
        assert value(call.result(60) and call.connection, "SELECT min(size) FROM result") == 8 << 20
        assert [round((now - then) / (8 << 20)) for now, then in zip(written(), before, strict=True)] == [
            copies
        ] * 3


def test_an_environment_is_built_once_on_each_worker(context, start, gate, cluster):
    with Index() as index:
        index.add("shapes", "1.0")
        lock = stoperator.create_environment("e", [index.option.strip(), "shapes"])
        call = start(cluster.client, None, "{gate}; shapes", returns="version text", environment="e")
        gate.await_arrivals(6)
        gate.open()
        assert call.result(60).rows == 6
        assert [
            len(list(cluster.folder.glob(f"{w['name']}/environments/{lock}-*")))
            for w in cluster.workers().values()
        ] == [1] * 3
        index.downloads.clear()
        lines, logged = printed("shapes", environment="e")
        assert (lines, logged.environment_lock, index.downloads) == (["1.0"] * 6, lock, [])


def test_scripts_are_confined_and_see_only_what_is_granted(context, cluster, tmp_path, database_url):
    (tmp_path / "granted").write_text("shared\n")
    lines, logged = printed(
        f"cat {tmp_path}/granted; echo $KEY; echo $KEY >&2; ls {cluster.folder} 2>&1; env",
        read_folders=[tmp_path],
        secrets={"KEY": "hush-hush"},
        amps=1,
    )
    assert lines[:2] == ["shared", "hush-hush"]
    assert "No such file" in lines[2]
    assert not [line for line in lines if re.match("DASK|PG|STOPERATOR", line)]
    assert (logged.confined, logged.stderr) == (True, "[secret]\n")


def test_a_stored_authorization_and_a_view_are_refused(context):
    context.execute("SELECT sto.create_authorization('wide', network => true)")
    with pytest.raises(errors.ConflictingOptions, match="only scripts that run on the server"):
        printed("true", auth="wide")
    with pytest.raises(errors.Error, match="needs server placement"):
        Script(script_command="true", returns="n int").execute_script("VIEW")


@pytest.mark.parametrize(("asked", "started"), [("auto", "warm"), ("reuse", "reuse")])
def test_a_python_script_starts_warm(context, asked, started):
    context.execute("SELECT sto.install_file('echo', 'echo.py', 'print(input())')")
    keys = stoperator.DataFrame.from_query("SELECT generate_series(1, 9) AS k")
    lines, logged = printed("python3 echo.py", data=keys, data_partition_column="k", start=asked, amps=2)
    assert sorted(lines) == list("123456789")
    assert set(logged.instances["start"]) == {started}


def test_memory_stays_flat_for_an_instance_that_reads_and_writes_250_megabytes(cluster, database_url):
    def peaks():
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in worker_processes(cluster)]
        return [int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 for status in statuses]

    before = max(peaks())
    done = run(sys.executable, "-c", FLAT, cluster.url, env={"STOPERATOR_URL": database_url})
    assert done.returncode == 0, done.stderr
    _, small, rows, large = map(int, done.stdout.split())
    assert rows == 250_000
    assert large - small < 80e6
    assert max(peaks()) - before < 150e6


def test_the_commands_and_replay(cluster, cli):
    where = ["--placement", cluster.url]
    query = "SELECT * FROM SCRIPT(SCRIPT_COMMAND('echo $STO_AMPS') RETURNS('n INTEGER'))"
    assert json.loads(cli("sql", *where, "--format", "json", "-c", query).stdout) == [{"n": 6}] * 6
    source = ["--source", "SELECT generate_series(1, 3) AS k", "--partition-by", "k"]
    failed = cli("run", *where, *source, "read k; echo saw $k >&2; [ $k != 2 ]")
    assert "partition k = 2: the script exited with status 1" in failed.stderr
    run_id = re.search(r"Run id: (\S+)", failed.stderr)[1]
    assert "dask placement, confined" in cli("runs", run_id).stdout
    assert "saw 2" in cli("replay", run_id).stderr


def test_the_manuals_example_runs(cluster, database_url):
    example = block_for(__file__, "python")
    example, count = re.subn(r'Client\(".*?"\)', f"Client({cluster.client.scheduler.address!r})", example)
    assert count == 1
    done = run(sys.executable, "-c", example, env={"STOPERATOR_URL": database_url})
    assert re.search(r"0 +18\n.*1 +12\n.*2 +15\n", done.stdout), done.stderr
