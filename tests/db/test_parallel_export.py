"""Further connections give the caller's own answer, or are not used."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import wait_until

from stoperator import (
    BadValue,
    Cancelled,
    DatabaseError,
    DataFrame,
    Error,
    PartitionsSkipped,
    Script,
    ScriptFailed,
    create_context,
    execute_sql,
    list_runs,
)
from stoperator.db import parallel_export
from stoperator.db.parallel_export import ParallelExport

ROWS = 6000
OTHERS = (
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
)
in_both = pytest.mark.parametrize("placement", ["server", "client"])


@pytest.fixture(autouse=True)
def exports(monkeypatch, db):
    """Makes a small table count as large, on a machine of four cores. Lists each export's number of parts."""
    db.execute(
        f"""CREATE TABLE big AS SELECT n, n % 7 AS k, nullif(repeat('é', n % 50), '') AS label,
            timestamptz '2020-01-01Z' + n * interval '1 hour' AS at, ARRAY[n] AS list
        FROM generate_series(1, {ROWS}) AS n;
        DELETE FROM big WHERE n BETWEEN 2000 AND 3500; ANALYZE big"""
    )
    monkeypatch.setattr(parallel_export, "LEAST_BYTES", 10_000)
    monkeypatch.setattr(parallel_export, "PART_BYTES", 100_000)
    monkeypatch.setattr(parallel_export, "cores", lambda: 4)
    started, start = [], ParallelExport.start

    def noting(export, *arguments):
        started.append(len(export.parts))
        start(export, *arguments)

    monkeypatch.setattr(ParallelExport, "start", noting)
    return started


def script(source, command="cat", **options):
    data = DataFrame.from_query(source) if " " in source else DataFrame(source)
    return Script(data, script_command=command, **{"returns": "*", "amps": 2} | options)


def rows_of(frame):
    return execute_sql(f"SELECT r::text FROM ({frame.show_query()}) AS r ORDER BY 1").fetchall()


def alone(call):
    execute_sql("SET max_parallel_workers_per_gather = 0")
    try:
        return call()
    finally:
        execute_sql("RESET max_parallel_workers_per_gather")


def before_the_parts(monkeypatch, action):
    start = ParallelExport.start
    monkeypatch.setattr(ParallelExport, "start", lambda export, *rest: (action(export), start(export, *rest)))


@in_both
def test_each_amp_gets_the_same_rows_in_the_same_order(database_url, exports, placement):
    def first_rows(batch):
        return batch.assign(first=batch.n.iloc[0], place=range(len(batch)))[["n", "label", "first", "place"]]

    with create_context(database_url, placement=placement):
        big, digest = DataFrame("big"), {"command": "md5sum", "returns": "digest text"}
        calls = [
            script("big", **digest).execute_script,
            script("big", data_hash_column="k", **digest).execute_script,
            lambda: big[big.k > 2].map_batches(first_rows, batch_size=100),
            lambda: big.map_batches(lambda batch: batch, "*", into="copy", if_exists="replace"),
            script("big", data_partition_column="k", data_order_column="n", **digest).execute_script,
            lambda: big.groupby("k").apply(lambda group: {"total": group.n.sum()}),
        ]
        for call in calls:
            assert rows_of(call()) == rows_of(alone(call))
            # A replay needs these.
            ours, theirs = execute_sql("SELECT options FROM sto.runs ORDER BY started_at DESC LIMIT 2")
            assert ours == theirs
    assert [parts > 3 for parts in exports] == [True] * 4 + [False] * 2


def test_a_download_keeps_the_order_and_the_sessions_settings(context, db, exports):
    db.execute(
        '''CREATE SCHEMA "A b"; CREATE TABLE "A b"."Odd.name" AS TABLE big; ANALYZE "A b"."Odd.name"'''
    )
    execute_sql("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'German'; SET search_path = \"A b\", public")
    sources = [
        "TABLE big",
        "SELECT at::text AS text, to_char(at, 'HH24'), tstzrange(at, NULL) FROM PUBLIC.Big AS b WHERE b.k <> 3",
        'SELECT n, 100 AS "100%" FROM "Odd.name" -- the end',
        'SELECT * FROM "A b"."Odd.name"',
    ]
    for source in sources:
        frame = DataFrame.from_query(source)
        assert frame.to_arrow().equals(alone(frame.to_arrow))
    assert len(exports) == len(sources)
    assert DataFrame("big").to_pandas().n.tolist() == [*range(1, 2000), *range(3501, ROWS + 1)]


def test_a_query_that_cannot_be_cut_by_pages_is_one_part(context, db, exports):
    db.execute("CREATE VIEW seen AS TABLE big; CREATE TABLE child () INHERITS (big)")
    db.execute("INSERT INTO child TABLE big; CREATE TABLE plain AS TABLE child; ANALYZE")
    sources = [
        "TABLE seen",
        "SELECT n FROM big",
        "SELECT n, 'public.plain' AS name FROM public.plain",
        "SELECT n, ctid::text AS place FROM plain",
        "SELECT n, row_number() OVER () FROM plain",
        "SELECT n, count(*) FROM plain GROUP BY n",
        "SELECT a.n FROM plain AS a JOIN plain AS b ON a.n = b.n + 1",
    ]
    for source in sources:
        call = script(source).execute_script
        assert rows_of(call()) == rows_of(alone(call))
    assert exports == [1] * len(sources)


def test_a_source_that_depends_on_the_session_stays_on_its_connection(context, db, exports):
    db.execute(
        """CREATE SEQUENCE numbers;
        CREATE FUNCTION backend(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN pg_backend_pid(); END';
        CREATE FUNCTION backend(int, int) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN pg_backend_pid(); END';
        CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = int, FUNCTION = backend);
        CREATE VIEW hiding AS SELECT n, t FROM big, (VALUES (now()), (now())) AS listed(t)"""
    )
    execute_sql("CREATE TEMP TABLE own AS TABLE big; ANALYZE own")
    values = [
        "random()", "now()", "current_date", "localtimestamp", "timestamptz 'now'", "'now'::text::timestamp",
        "nextval('numbers')", "pg_backend_pid()", "backend(n)", "n ### n", "current_setting('a.' || n, true)",
        "current_setting('transaction_isolation')", "sum(n) OVER (ROWS pg_backend_pid() PRECEDING)",
    ]  # fmt: skip
    sources = [f"SELECT n, {value} AS v FROM big" for value in values]
    sources += [
        "TABLE own",
        "TABLE hiding",
        "SELECT * FROM big TABLESAMPLE bernoulli (90)",
        "TABLE big FOR SHARE",
    ]
    for source in sources:
        assert script(source).execute_script().shape[0] > 3000
        assert not exports, source
    execute_sql("ALTER TABLE own RENAME TO big; DELETE FROM pg_temp.big WHERE n > 1000")
    assert len(DataFrame.from_query("TABLE big").to_pandas()) == 1000
    assert len(DataFrame.from_query("SELECT * FROM public.big WHERE n < 5").to_pandas()) == 4
    execute_sql("SET default_transaction_isolation = serializable")
    assert len(DataFrame.from_query("TABLE public.big").to_pandas()) == 4499
    assert not exports


@in_both
def test_so_does_a_call_in_an_open_transaction(database_url, exports, placement):
    with create_context(database_url, placement=placement):
        execute_sql("BEGIN; SAVEPOINT s; LOCK big; INSERT INTO big (n) VALUES (0)")
        assert len(DataFrame("big").to_pandas()) == script("big").execute_script().shape[0] == 4500
    assert not exports


def test_the_role_and_its_row_security_hold(db, role_url, database_url, exports):
    url = role_url("sto_user")
    role = psycopg.conninfo.conninfo_to_dict(url)["user"]
    db.execute(
        f"""GRANT SELECT ON big TO {role}; ALTER TABLE big ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON big
            USING (k <> CASE current_user WHEN '{role}' THEN coalesce(current_setting('app.k', true)::int, 0) END)"""
    )
    for address in (url, database_url):
        with create_context(address, placement="client") as context:
            with context.session() as session:
                session.execute(f"SET ROLE {role}; SELECT set_config('app' || '.k', '3', false)")
            assert set(DataFrame("big").to_pandas().k) == {0, 1, 2, 4, 5, 6}
            assert set(script("big").execute_script().to_pandas().k) == {0, 1, 2, 4, 5, 6}
    assert len(exports) >= 4
    exports.clear()
    with create_context(url):
        # Only a role that may run programs can hand rows to the server's engine.
        assert script("big").execute_script().shape[0] > 3000
        db.execute(f"ALTER ROLE {role} SET app.k = 5")
        assert set(DataFrame("big").to_pandas().k) == {1, 2, 3, 4, 5, 6}
    assert not exports


def test_the_last_connections_are_left_to_others(db, role_url, exports, caplog):
    url = role_url("sto_user", "pg_read_all_data")
    db.execute(f"ALTER ROLE {psycopg.conninfo.conninfo_to_dict(url)['user']} CONNECTION LIMIT 2")
    with create_context(url, placement="client"):
        assert script("big").execute_script().shape[0] == len(DataFrame("big").to_pandas()) == 4499
        assert len(list_runs()) == 1
    assert not exports
    assert not caplog.records


def test_a_refused_connection_is_no_error(db, role_url, exports):
    url = role_url("pg_read_all_data")
    with create_context(url):
        db.execute(f"ALTER ROLE {psycopg.conninfo.conninfo_to_dict(url)['user']} NOLOGIN")
        assert len(DataFrame("big").to_pandas()) == 4499
    assert not exports


@in_both
def test_what_others_commit_meanwhile_is_not_seen(database_url, db, monkeypatch, placement):
    before_the_parts(monkeypatch, lambda _: db.execute("UPDATE big SET n = -n"))
    with create_context(database_url, placement=placement):
        seen = script("big").execute_script().to_pandas().n
    assert (len(seen), seen.min()) == (4499, 1)


@in_both
def test_a_table_can_replace_itself_with_other_columns(database_url, exports, placement):
    with create_context(database_url, placement=placement):
        big = DataFrame("big").map_batches(
            lambda b: b[["n"]] / 2, "n float8", into="big", if_exists="replace"
        )
        assert big.shape == (4499, 1)
    assert len(exports) == 1


def test_a_session_that_waits_behind_the_callers_lock_is_no_deadlock(context, db, exports, monkeypatch):
    waiting = "SELECT FROM pg_locks WHERE relation = 'big'::regclass AND NOT granted"
    join, altering = ParallelExport._join, threading.Lock()

    def join_late(*arguments):
        with altering:
            if not changes:
                changes.append(pool.submit(db.execute, "BEGIN; LOCK big; COMMIT"))
                wait_until(lambda: watcher.execute(waiting).rowcount)
        join(*arguments)

    monkeypatch.setattr(ParallelExport, "_join", join_late)
    changes = []
    with ThreadPoolExecutor(1) as pool, psycopg.connect(db.info.dsn, autocommit=True) as watcher:
        assert script("big").execute_script().shape[0] == 4499
        changes[0].result()
    assert not exports


@in_both
def test_a_failure_anywhere_writes_nothing_and_leaves_no_connection(database_url, db, exports, placement):
    with create_context(database_url, placement=placement):
        failing = [
            (DatabaseError, "division by zero", script("SELECT n, 1 / (n - 5000) AS v FROM big")),
            (ScriptFailed, "status 3", script("big", "exit 3")),
            (BadValue, '"a".*not a valid inet', script("big", "cut -f1", returns="a inet")),
        ]
        connected = db.execute(OTHERS).fetchall()
        for kind, message, call in failing:
            with pytest.raises(kind, match=message):
                call.execute_script(into="result")
            assert db.execute("SELECT to_regclass('result')").fetchone() == (None,)
            wait_until(lambda: db.execute(OTHERS).fetchall() == connected)
        assert db.execute("SELECT array_agg(state) FROM sto.runs").fetchone() == (["failed"] * 3,)
        with pytest.raises(DatabaseError, match="division by zero"):
            DataFrame.from_query("SELECT n, 1 / (n - 5000) FROM big").to_pandas()
    assert len(exports) == 4


@in_both
def test_lost_connections_fail_the_call(database_url, db, monkeypatch, placement):
    def end_them(export):
        for connection in export._connections:
            db.execute("SELECT pg_terminate_backend(%s, 5000)", [connection.info.backend_pid])

    before_the_parts(monkeypatch, end_them)
    with create_context(database_url, placement=placement):
        for call in (lambda: script("big").execute_script(into="result"), DataFrame("big").to_pandas):
            with pytest.raises(Error):
                call()
        assert execute_sql("SELECT to_regclass('result')").fetchone() == (None,)


@in_both
def test_statement_timeout_ends_a_slow_export(database_url, db, exports, placement):
    with create_context(database_url, placement=placement):
        connected = db.execute(OTHERS).fetchall()
        execute_sql("SET statement_timeout = '700ms'")
        slow = "SELECT n, md5(repeat(n::text, 2000000)) FROM big"
        for call in (script(slow).execute_script, DataFrame.from_query(slow).to_pandas):
            with pytest.raises(Cancelled, match="timeout"):
                call()
            wait_until(lambda: db.execute(OTHERS).fetchall() == connected)
    assert len(exports) == 2


@in_both
def test_a_value_that_postgresql_refuses_can_be_skipped(database_url, exports, placement):
    def address(group):
        return {"address": "nonsense" if group.name == 3 else "10.0.0.1"}

    with create_context(database_url, placement=placement), pytest.warns(PartitionsSkipped):
        result = DataFrame("big").groupby("k").apply(address, "k int, address inet", on_error="skip")
        assert sorted(result.to_pandas().k) == [0, 1, 2, 4, 5, 6]
    assert exports == [1]
