"""sto.refresh, and the same steps from Python."""

import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psycopg
import pytest
from refresh.conftest import STORES, TOTAL, Refresher
from support import wait_until

import stoperator
from stoperator.placement import refresh as steps

EVERY_ROUTE = pytest.mark.parametrize("route", ["sql", "server", "client"])
FIRST_TOTALS = [(1, 12), (2, 6), (3, 8), (4, 10)]


@EVERY_ROUTE
def test_only_changed_new_and_failed_keys_run(refresh):
    assert refresh() == {"ran": 4}
    assert refresh.rows() == FIRST_TOTALS
    before = set(refresh.rows("TABLE totals"))
    assert refresh() == {"unchanged": 4}

    refresh.execute("UPDATE sales SET units = units + (store = 1)::int; DELETE FROM sales WHERE store = 2")
    refresh.execute("INSERT INTO sales VALUES (NULL, 7), (3, -1)")
    assert refresh(on_error="skip") == {"ran": 2, "unchanged": 1, "removed": 1, "failed": 1}
    assert refresh.rows() == [(1, 14), (3, 8), (4, 10), (None, 7)]
    assert {store for store, *_ in before.intersection(refresh.rows("TABLE totals"))} == {3, 4}

    assert refresh(on_error="skip") == {"unchanged": 3, "failed": 1}
    with pytest.raises(stoperator.ScriptFailed):
        refresh()
    refresh.execute("UPDATE sales SET units = 1 WHERE units < 0")
    assert refresh() == {"ran": 1, "unchanged": 3}
    assert refresh.rows("SELECT FROM pg_class WHERE relname LIKE 'sto_refresh%'") == []
    assert refresh.rows("SELECT FROM pg_locks WHERE locktype = 'advisory'") == []


def test_on_dask(refresh, cluster):
    refresh.route = cluster.client
    assert refresh() == {"ran": 4}
    refresh.execute("INSERT INTO sales VALUES (1, 1), (3, -1)")
    assert refresh(on_error="skip") == {"ran": 1, "unchanged": 2, "failed": 1}
    assert refresh.rows() == [(1, 13), *FIRST_TOTALS[1:]]


def test_what_makes_every_key_due(refresh):
    everything, nothing = {"ran": 4}, {"unchanged": 4}
    assert refresh() == everything
    assert (
        refresh(amps=1, timeout=50, tags=["a"], on_error="skip", start="cold", memory_limit="1GB") == nothing
    )
    assert refresh(source="SELECT * FROM sales ORDER BY units DESC") == nothing
    assert refresh(route="client") == nothing
    assert refresh(full=True) == everything
    assert refresh() == nothing
    assert refresh(order_by="units") == everything
    refresh.execute("SELECT sto.install_file('rates', 'rates.txt', '1')")
    assert refresh(order_by="units") == everything
    refresh.execute("SELECT sto.replace_file('rates', 'rates.txt', '2')")
    assert refresh(order_by="units") == everything
    assert refresh(command=f"{TOTAL} ", order_by="units", **STORES) == everything


def test_fingerprints_see_what_a_script_would_and_no_more(refresh):
    refresh.execute("""
        CREATE TABLE facts AS SELECT * FROM (VALUES
            (1, 1::bigint, 1.0, 0.1::float8, date '2024-03-02', interval '1 day', 'é', point(1, 2)),
            (2, 1, 1.0, 0.1, '2024-03-02', '1 day', '', point(1, 2)),
            (3, 1, 1.0, 0.1, '2024-03-02', '1 day', '', point(1, 2)),
            (4, 1, 1.0, 0.1, '2024-03-02', '1 day', '', point(1, 2)),
            (5, 1, 1.0, 0.1, '2024-03-02', '1 day', '', point(1, 2))) AS t(k, big, exact, real, day, span, word, spot)""")
    call = {"target": "copy", "source": "facts", "command": "cat", "key": "k"}
    assert refresh(**call) == {"ran": 5}
    refresh.execute("""
        SET DateStyle = 'German'; SET IntervalStyle = 'iso_8601'; SET extra_float_digits = -10; SET TimeZone = 'Asia/Tokyo';
        SET client_encoding = 'LATIN1';
        SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0""")
    assert refresh(**call) == {"unchanged": 5}
    for key, change in enumerate(
        ["big = 4294967296", "exact = 1.00", "real = 0.10000000001", "span = '24 hours'", "word = NULL"], 1
    ):
        refresh.execute(f"UPDATE facts SET {change} WHERE k = {key}")
        assert refresh(**call) == {"ran": 1, "unchanged": 4}
    refresh.execute("INSERT INTO facts (TABLE facts UNION ALL TABLE facts)")
    assert refresh(**call) == {"ran": 5}

    # A script reads such a time in the session's zone.
    call |= {"target": "times", "source": "SELECT 1 AS k, timestamptz '2024-03-02 12:00Z' AS at"}
    assert (refresh(**call), refresh(**call)) == ({"ran": 1}, {"unchanged": 1})
    refresh.execute("SET TimeZone = 'UTC'")
    assert refresh(**call) == {"ran": 1}


@pytest.mark.parametrize(
    ("kind", "first", "equal", "other"),
    [("numeric", "1.0", "1.00", "2"), ("citext", "Oslo", "OSLO", "Bergen"), ("int[]", "{}", "{}", None)],
)
def test_postgresql_decides_which_keys_are_equal(refresh, db, kind, first, equal, other):
    db.execute("CREATE EXTENSION citext")
    refresh.execute(f"CREATE TABLE t (k {kind}, part int, v int)")
    refresh.execute("INSERT INTO t VALUES (%s, NULL, 1), (%s, NULL, 2)", [first, other])
    call = {
        "target": "copy",
        "source": "t",
        "command": "awk -F'\\t' '$3 == 9 { exit 1 } 1'",
        "partition_by": "k, 2",
    }
    assert refresh(**call) == {"ran": 2}
    refresh.execute("INSERT INTO t VALUES (%s, NULL, 9)", [equal])
    assert refresh(on_error="skip", **call) == {"unchanged": 1, "failed": 1}
    refresh.execute("UPDATE t SET v = 3 WHERE v = 9")
    assert refresh(**call) == {"ran": 1, "unchanged": 1}
    assert refresh.rows("SELECT v FROM copy ORDER BY 1") == [(1,), (2,), (3,)]


@EVERY_ROUTE
def test_a_row_wise_script_with_a_key(refresh):
    # It drops some rows, and fails on one.
    command = "awk -F'\\t' -v OFS='\\t' '$1 < 0 { exit 1 } $1 != 4 { print $2, $1 * 2 }'"
    call = {
        "target": "doubled",
        "command": command,
        "returns": "units bigint, twice int",
        "key": "units",
        "amps": 2,
    }
    assert refresh(**call) == {"ran": 8}
    assert refresh(**call) == {"unchanged": 8}
    refresh.execute("UPDATE sales SET store = 4 WHERE units = 1; DELETE FROM sales WHERE units IN (2, 3)")
    assert refresh(**call) == {"ran": 1, "unchanged": 5, "removed": 2}
    refresh.execute("UPDATE sales SET store = -1 WHERE units = 4")
    assert refresh(on_error="skip", **call) == {"unchanged": 5, "failed": 1}
    assert refresh.rows("TABLE doubled ORDER BY 1") == [(4, 2), (5, 4), (6, 6), (8, 2)]


def test_max_keys_bounds_a_call_and_failing_keys_wait_their_turn(refresh):
    assert refresh(max_keys=0) == {"pending": 4}
    assert refresh(max_keys=3) == {"ran": 3, "pending": 1}
    assert refresh(max_keys=3) == {"ran": 1, "unchanged": 3}
    assert refresh(max_keys=1, full=True) == {"ran": 1, "pending": 3}
    assert refresh() == {"ran": 3, "unchanged": 1}
    refresh.execute("UPDATE sales SET units = CASE store WHEN 3 THEN 1 ELSE -1 END")
    assert sum(refresh(max_keys=1, on_error="skip").get("ran", 0) for _ in range(4)) == 1
    assert refresh.rows() == [(1, 12), (2, 6), (3, 2), (4, 10)]


def test_undoing_a_change_spares_the_keys_that_it_had_not_reached(refresh):
    refresh()
    refresh.execute("UPDATE totals SET total = 0")
    assert refresh(max_keys=0) == {"pending": 4}
    assert refresh() == {"ran": 4}
    assert refresh(command=TOTAL.replace("+=", "-="), max_keys=1, **STORES) == {"ran": 1, "pending": 3}
    assert refresh() == {"ran": 1, "unchanged": 3}
    assert refresh.rows() == FIRST_TOTALS


def test_changes_to_the_target_are_mended(refresh):
    refresh()
    for change, counts in {
        "DELETE FROM totals WHERE store = 1": {"ran": 1, "unchanged": 3},
        "UPDATE totals SET total = 0 WHERE store = 2": {"ran": 1, "unchanged": 3},
        "ALTER TABLE totals ADD note text DEFAULT 'mine'": {"unchanged": 4},
        "TRUNCATE totals": {"ran": 4},
        "DROP TABLE totals": {"ran": 4},
    }.items():
        refresh.execute(change)
        assert refresh() == counts
        assert refresh.rows() == FIRST_TOTALS
    refresh.execute("ALTER TABLE totals RENAME TO renamed")
    assert refresh("renamed") == {"unchanged": 4}
    # As a restore does.
    refresh.execute(
        "CREATE TABLE restored AS TABLE renamed; DROP TABLE renamed; ALTER TABLE restored RENAME TO renamed"
    )
    assert refresh("renamed") == {"unchanged": 4}
    refresh.execute("CREATE TABLE t AS TABLE renamed; DROP TABLE renamed; ALTER TABLE t RENAME TO renamed")
    assert refresh("renamed", returns="store int, total bigint, run text") == {"ran": 4}


def test_rows_that_it_did_not_write_are_never_touched(refresh):
    refresh.execute("CREATE TABLE totals AS SELECT 1 AS store, 0 AS total, 'mine' AS run")
    for change in [
        "",
        "INSERT INTO totals VALUES (9, 0, 'mine')",
        "INSERT INTO totals VALUES (1, 0, 'mine')",
        "DELETE FROM totals WHERE store = 1; INSERT INTO totals VALUES (9, 0, 'mine')",
        "DROP TABLE totals; CREATE TABLE totals AS SELECT 1 AS store, 0 AS total, 'mine' AS run",
    ]:
        refresh.execute(change)
        for options in ({}, {"full": True}, {"returns": "store int, total bigint, run text"}):
            with pytest.raises(stoperator.InvalidTarget, match="holds rows that no refresh wrote"):
                refresh(**options)
        assert refresh.execute("DELETE FROM totals WHERE run = 'mine'").rowcount == 1
        refresh()
        assert refresh.rows() == FIRST_TOTALS


def test_the_target_follows_other_columns_and_keys(refresh):
    refresh()
    refresh.execute("CREATE INDEX ON totals (store); CREATE VIEW stores AS SELECT store FROM totals")
    assert refresh(returns="store int, total numeric, batch text") == {"ran": 4}
    assert refresh.rows("SELECT total, batch > '' FROM totals WHERE store = 1") == [(Decimal(12), True)]
    counts = refresh(command="cat", returns="store int, units int", partition_by="units")
    assert counts["ran"] == 8
    assert refresh.rows("TABLE totals ORDER BY units") == refresh.rows("TABLE sales ORDER BY units")
    with pytest.raises(stoperator.InvalidTarget, match="cannot follow"):
        refresh(command="cut -f2", returns="units int", partition_by="units")


def test_keys_that_have_not_run_keep_their_rows_when_types_change(refresh):
    refresh()
    refresh.execute("ALTER TABLE totals ADD PRIMARY KEY (store); DELETE FROM totals WHERE store = 4")
    wider = "store bigint, total numeric, run date"
    assert refresh(returns=wider, max_keys=0) == {"pending": 4}
    assert refresh.rows("TABLE totals ORDER BY 1") == [(*row, None) for row in FIRST_TOTALS[:3]]
    refresh.execute("DROP TABLE totals")
    assert refresh(source="SELECT 1 AS other", command="cat", key="other") == {"ran": 1}


def test_awkward_names_and_failing_keys_in_a_partitioned_target(refresh):
    refresh.execute("""
        SET TimeZone = 'Europe/Dublin';
        CREATE TABLE "%s" AS SELECT 'a "b" \\N' AS number, 1 AS "K%s",
            timestamptz '2024-10-27 00:30:00.5Z' AS k1,
            date '2024-03-02' AS input;
        CREATE TABLE "It's %I" (LIKE "%s", PRIMARY KEY (input)) PARTITION BY RANGE (input);
        CREATE TABLE rest PARTITION OF "It's %I" DEFAULT;
        SET DateStyle = 'SQL, DMY'""")
    call = {"target": '"It\'s %I"', "source": '"%s"', "partition_by": "number, k1, input", "on_error": "skip"}
    call["command"] = "awk -F'\\t' '$2 < 0 { exit 1 } 1'"
    for value, counts in [(1, {"ran": 1}), (2, {"ran": 1}), (-1, {"failed": 1})]:
        refresh.execute(f'UPDATE "%s" SET "K%s" = {value}')
        assert refresh(**call) == counts
    assert refresh.rows('SELECT "K%s" FROM rest') == [(2,)]


@pytest.mark.parametrize(
    ("overhead", "seconds_per_key", "keys", "longest"),
    [(0.1, 0.05, 20_000, 45), (30, 0.01, 100_000, 130), (90, 0.001, 2_000_000, 400), (1, 150, 40, 610)],
)
def test_batches_are_short_unless_they_are_slow_to_start(overhead, seconds_per_key, keys, longest):
    batches, pace, left = [], None, keys
    while left:
        size = min(steps.batch_size(pace, batches, amps=2), left)
        batches.append(steps.Timing(size, overhead + size * seconds_per_key))
        pace, left = batches[-1].seconds / size, left - size
    seconds = [batch.seconds for batch in batches]
    assert sum(seconds) < 1.8 * (overhead + keys * seconds_per_key)
    assert max(seconds) < longest
    if seconds_per_key > steps.BATCH_SECONDS:
        assert {batch.keys for batch in batches[2:]} == {2}


def test_refusals(refresh, db):
    refresh.execute("""
        CREATE VIEW shown AS SELECT 1 AS store, 1 AS total, '' AS run;
        CREATE TABLE parent (store int PRIMARY KEY, total int, run text);
        CREATE TABLE child (store int REFERENCES parent ON DELETE CASCADE);
        CREATE TABLE parted (store int PRIMARY KEY, total int, run text) PARTITION BY RANGE (store);
        CREATE TABLE rest PARTITION OF parted DEFAULT;
        ALTER TABLE child ADD FOREIGN KEY (store) REFERENCES rest ON DELETE SET NULL;
        CREATE TABLE shifted (store int, total int, run text)""")
    refresh.execute("""
        CREATE FUNCTION shift() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.store := new.store + 10; RETURN new; END';
        CREATE TRIGGER shift BEFORE INSERT ON shifted FOR EACH ROW EXECUTE FUNCTION shift()""")
    db.execute(
        "CREATE TABLE theirs (store int, total int, run text); GRANT SELECT, INSERT ON theirs TO sto_author"
    )
    for error, message, options in [
        (stoperator.InvalidOption, "needs a source and a key", {"partition_by": None}),
        (stoperator.InvalidOption, "max_keys", {"max_keys": -1}),
        (stoperator.ConflictingOptions, "key cannot go", {"key": "units"}),
        (stoperator.InvalidKey, "must be a column", {"partition_by": "store % 2"}),
        (stoperator.InvalidReturns, "no column store", {"returns": "shop int, total int, run text"}),
        (stoperator.BadValue, "key 9, which was not sent", STORES | {"command": r"printf '9\t1\tx\n'"}),
        (stoperator.InvalidTarget, "no table", {"target": "shown"}),
        (stoperator.InvalidTarget, "ON DELETE", {"target": "parent"}),
        (stoperator.InvalidTarget, "ON DELETE", {"target": "parted"}),
        (stoperator.InvalidTarget, "changes a key", {"target": "shifted"}),
        (stoperator.PermissionDenied, "to refresh", {"target": "theirs"}),
    ]:
        with pytest.raises(error, match=message):
            refresh(**options)
    assert refresh.rows("SELECT to_regclass('totals')") == [(None,)]


def test_another_role_cannot_reach_the_state(refresh, db, role_url):
    refresh()
    [(state,)] = db.execute("SELECT id FROM sto._refreshes")
    with psycopg.connect(role_url("sto_user"), autocommit=True) as other:
        for call in [
            "_claim_refresh(sto._ticket(), 'totals'::regclass)",
            f"_save_refresh(sto._ticket(), '{state}', '{{}}')",
            f"_stored_keys(sto._ticket(), '{state}')",
            f"_stored_totals(sto._ticket(), '{state}')",
            f"_store_keys(sto._ticket(), '{state}', '{{}}')",
            f"_forget_keys(sto._ticket(), '{state}', '{{1}}')",
        ]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege, match="to refresh"):
                other.execute(f"SELECT sto.{call}")
    refresh.execute("DROP TABLE totals")
    refresh("another")
    assert db.execute("SELECT count(*) FROM sto._refreshed_keys").fetchall() == [(4,)]


@pytest.mark.parametrize("route", ["sql", "server"])
def test_it_needs_no_temporary_table_and_suits_a_publication(refresh, db):
    db.execute(f"REVOKE TEMPORARY ON DATABASE {db.info.dbname} FROM PUBLIC")
    db.execute("ALTER TABLE sales REPLICA IDENTITY FULL; CREATE PUBLICATION everything FOR ALL TABLES")
    assert refresh() == {"ran": 4}
    refresh.execute("UPDATE sales SET units = 0 WHERE store = 1")
    assert refresh() == {"ran": 1, "unchanged": 3}
    assert refresh.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1") == [
        ("sales",),
        ("totals",),
    ]


@pytest.mark.parametrize("route", ["sql", "client"])
def test_two_refreshes_take_turns(refresh, db, route):
    other = Refresher(refresh.connection.info.dsn, route)
    with ThreadPoolExecutor() as pool, other.connection:
        with refresh.connection.transaction():
            assert refresh() == {"ran": 4}
            second = pool.submit(other)
            wait_until(lambda: db.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
        assert second.result() == {"unchanged": 4}

        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM sales")
        refresh(full=True)
        with pytest.raises(stoperator.DatabaseError, match="could not serialize"):
            other(full=True)
    assert refresh.rows() == FIRST_TOTALS


@pytest.mark.parametrize("route", ["server"])
def test_a_source_that_changes_and_changes_back_during_a_refresh(refresh, db, monkeypatch):
    """The keys are found while it is as at first, and the rows are read while it is not."""
    run_next, changes = steps._Batches.run_next, ["", "UPDATE sales SET units = units * 2"]

    def after_a_change(batches, **options):
        db.execute(changes.pop() if changes else "")
        return run_next(batches, **options)

    monkeypatch.setattr(steps._Batches, "run_next", after_a_change)
    refresh()
    assert refresh.rows() == [(store, 2 * total) for store, total in FIRST_TOTALS]
    db.execute("UPDATE sales SET units = units / 2")
    assert refresh() == {"ran": 4}
    assert refresh.rows() == FIRST_TOTALS


def test_after_any_history_the_target_equals_a_full_run(refresh, db, monkeypatch, small_batches):
    chance = random.Random(2)
    refresh.execute("INSERT INTO sales SELECT nullif(n % 7, 6), n FROM generate_series(1, 30) AS n")
    # Some keys print nothing, and some several rows.
    script = r"""awk -F'\t' -v OFS='\t' '{ key = $1; sum += $2 }
        END { for (n = 0; n < sum % 3; n++) print key, sum * FACTOR + n }'"""
    call = {
        "command": script.replace("FACTOR", "1"),
        "returns": "store int, total int",
        "partition_by": "store",
        "amps": 2,
    }
    refresh(**call)

    def interrupt():
        """Ends a refresh's session once it has committed a batch."""
        victim = Refresher(refresh.connection.info.dsn, chance.choice(["server", "client"]))
        store, batches = steps._Batches._store, iter(range(9))

        def store_or_die(self, rows):
            if next(batches) == 1:
                db.execute("SELECT pg_terminate_backend(%s, 5000)", [victim.connection.info.backend_pid])
            return store(self, rows)

        with monkeypatch.context() as patch, pytest.raises(stoperator.Error):
            patch.setattr(steps._Batches, "_store", store_or_die)
            victim(full=True, **call)
        victim.connection.close()
        counts = refresh(max_keys=0, **call)
        assert (counts["unchanged"], counts["pending"] > 0) == (2, True)

    def change():
        key, number = chance.randrange(8), chance.randrange(40)
        refresh.execute(
            chance.choice(
                [
                    f"INSERT INTO sales VALUES (nullif({key}, 6), {number})",
                    f"UPDATE sales SET units = {number} WHERE store = {key}",
                    f"UPDATE sales SET store = {key} WHERE units % 9 = {number % 9}",
                    f"DELETE FROM sales WHERE store = {key} AND store > 4",
                    f"DELETE FROM totals WHERE total % 4 = {number % 4}",
                    f"UPDATE totals SET total = -1 WHERE store = {key}",
                    "TRUNCATE totals",
                ]
            )
        )

    for step in range(9):
        for _ in range(chance.randrange(4)):
            change()
        if chance.random() < 0.3:
            call["command"] = script.replace("FACTOR", str(chance.randrange(1, 4)))
        if step % 4 == 1:
            interrupt()
        elif chance.random() < 0.4:
            refresh(max_keys=2, **call)
            change()
        refresh(route=chance.choice(["sql", "server", "client"]), **call)
        whole = "SELECT * FROM sto.script_as(NULL::totals, 'sales', %(command)s, partition_by => 'store') ORDER BY 1, 2"
        assert refresh.rows("TABLE totals ORDER BY 1, 2") == refresh.execute(whole, call).fetchall()
        assert refresh(**call).keys() == {"unchanged"}


@pytest.mark.parametrize("route", ["sql", "client"])
def test_a_changed_cogroup_row_makes_its_key_due_and_a_broadcast_row_every_key(refresh):
    refresh.execute("""
        CREATE TABLE rates (store numeric, rate int);
        INSERT INTO rates VALUES (1.0, 10), (1, 11), (2, 20), (2.5, 25), (1e12, 0);
        CREATE TABLE days AS SELECT 7 AS day""")
    call = {
        "command": r"""printf '%s\t' $(head -n 1 | cut -f1); echo $(cut -f2 $STO_INPUTS/rate $STO_INPUTS/days)""",
        "returns": "store int, total text",
        "partition_by": "store",
        "cogroup": '{"rate": "SELECT store, rate FROM rates ORDER BY rate"}',
        "broadcast": '{"days": "days"}',
    }
    assert refresh(**call) == {"ran": 4}
    refresh.execute(
        "UPDATE rates SET rate = rate + 1 WHERE store IN (2, 2.5, 1e12); INSERT INTO rates VALUES (3, 30)"
    )
    assert refresh(**call) == {"ran": 2, "unchanged": 2}
    call["cogroup"] = call["cogroup"].replace("BY rate", "BY rate DESC")
    assert refresh(**call) == {"ran": 1, "unchanged": 3}
    assert refresh.rows() == [(1, "11 10 7"), (2, "21 7"), (3, "30 7"), (4, "7")]
    refresh.execute("UPDATE days SET day = 8")
    assert refresh(**call) == {"ran": 4}
    assert refresh(**call) == {"unchanged": 4}


def test_forgetting_keys_does_not_use_a_plan_from_when_there_were_few(db):
    """That plan compared each stored key with each forgotten one, which took minutes for half a million."""
    db.execute("CREATE TABLE few AS SELECT 1 AS n; SELECT sto.refresh('copy', 'few', 'cat', key => 'n')")
    db.execute("VACUUM ANALYZE sto._refreshed_keys")
    forget = "SELECT sto._forget_keys(sto._ticket(), id, '{2,3}') FROM sto._refreshes"
    read = (
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = '_refreshed_keys'"
    )
    with db.transaction():
        for _ in range(10):
            db.execute(forget)
        db.execute(
            "INSERT INTO sto._refreshed_keys SELECT id, n, n, n, n, 1, 0"
            " FROM sto._refreshes, generate_series(2, 20000) AS n"
        )
        [(before,)] = db.execute(read)
        db.execute(forget)
        [(after,)] = db.execute(read)
    assert 2 <= after - before < 100
