"""What `copy_to_sql`, `to_sql` and a job keep of the table that they write."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psycopg
import pytest
from support import wait_until

from stoperator import DataFrame, InvalidTarget, Job, JobFailed, copy_to_sql, create_context


def by_pandas(query, if_exists):
    copy_to_sql(DataFrame.from_query(query).to_pandas(), "t", if_exists=if_exists)


def by_dataframe(query, if_exists):
    DataFrame.from_query(query).to_sql("t", if_exists=if_exists)


def by_job(query, if_exists):
    try:
        Job("j").add_task("t", sql=query, into="t", mode=if_exists).execute(restart=True)
    except JobFailed as failure:
        raise failure.__cause__ from None


@pytest.fixture(params=[by_pandas, by_dataframe, by_job])
def store(request, context):
    return request.param


@pytest.fixture
def rows(db):
    return lambda query: db.execute(query).fetchall()


def test_replacing_keeps_grants_keys_indexes_and_views(store, db, rows):
    db.execute("""CREATE TABLE t (id bigint PRIMARY KEY, n bigint); INSERT INTO t VALUES (1, 1);
        CREATE INDEX ON t (n); GRANT SELECT ON t TO PUBLIC; CREATE VIEW v AS TABLE t""")
    state = """SELECT oid, relacl::text, (SELECT count(*) FROM pg_indexes WHERE tablename = 't')
        FROM pg_class WHERE relname = 't'"""
    before = rows(state)
    store("SELECT id + 1 AS id, n FROM v", "replace")
    assert rows("TABLE v") == [(2, 1)]
    store("SELECT id + 1 AS id, n / 2::float8 AS n, 'x' AS added FROM v", "replace")
    assert (rows("TABLE v"), rows("TABLE t"), rows(state)) == ([(3, 0.5)], [(3, 0.5, "x")], before)


@pytest.mark.parametrize("if_exists", ["append", "replace"])
def test_an_identity_column_takes_the_given_values(store, db, rows, if_exists):
    db.execute("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, word text)")
    store("SELECT 7 AS id, 'a' AS word", if_exists)
    assert rows("TABLE t") == [(7, "a")]


def test_a_table_that_inherits_is_left_alone(store, db, rows):
    db.execute("""CREATE TABLE t (id int, word text); CREATE TABLE heir () INHERITS (t);
        INSERT INTO t VALUES (1, 'old'); INSERT INTO heir VALUES (2, 'heir')""")
    store("SELECT 'new' AS word, 3::bigint AS id", "replace")
    with pytest.raises(InvalidTarget, match="would also change heir"):
        store("SELECT 4 AS id", "replace")
    assert rows("TABLE t ORDER BY id") == [(2, "heir"), (3, "new")]


def test_partitions_are_the_tables_own(store, db, rows):
    db.execute("""CREATE TABLE t (id bigint, a text) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF t DEFAULT;
        INSERT INTO t VALUES (1, 'old'); CREATE VIEW v AS SELECT a FROM part""")
    store("SELECT 2 AS id, 'new' AS a", "replace")
    with pytest.raises(InvalidTarget, match="would break"):
        store("SELECT 2::bigint AS id, 'other' AS b", "replace")
    assert rows("TABLE part") == [(2, "new")]


def test_a_published_table_without_a_key_is_replaced(store, db, rows):
    db.execute("CREATE TABLE t AS SELECT 1::bigint AS id; CREATE PUBLICATION p FOR TABLE t")
    store("SELECT 2::bigint AS id", "replace")
    assert rows("TABLE t") == [(2,)]


def test_a_temporary_table_is_replaced_under_its_view(context, db, rows):
    db.execute("CREATE TABLE t AS SELECT 0 AS n")
    copy_to_sql(pd.DataFrame({"n": [1]}), "t", temporary=True)
    context.execute("CREATE TEMPORARY VIEW v AS TABLE t")
    DataFrame.from_query("SELECT n / 2::float8 AS n FROM v").to_sql("t", if_exists="replace")
    assert (context.execute("TABLE v").fetchall(), rows("TABLE t")) == ([(0.5,)], [(0,)])


@pytest.mark.parametrize("store", [by_pandas, by_dataframe])
def test_neither_schema_sto_nor_temporary_tables_are_needed(store, db, rows, role_url):
    url = role_url()
    db.execute(f"""DROP SCHEMA sto CASCADE; GRANT CREATE ON SCHEMA public TO PUBLIC;
        REVOKE TEMPORARY ON DATABASE "{db.info.dbname}" FROM PUBLIC""")
    with create_context(url) as context:
        store("SELECT 1 AS n", "replace")
        context.execute("CREATE VIEW v AS TABLE t")
        store("SELECT n / 2::float8 AS n FROM t", "replace")
        db.execute("""REVOKE CREATE ON SCHEMA public FROM PUBLIC;
            CREATE TRIGGER idle BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""")
        store("SELECT 2 AS n", "append")
    assert rows("TABLE v") == [(0.5,), (2,)]


def test_two_that_create_one_table_both_append(context, db, database_url, rows):
    with psycopg.connect(database_url) as first, ThreadPoolExecutor() as pool:
        first.execute("CREATE TABLE t AS SELECT 1 AS n")
        second = pool.submit(copy_to_sql, pd.DataFrame({"n": [2]}), "t", ctx=context)
        wait_until(lambda: rows("SELECT FROM pg_locks WHERE NOT granted"))
        first.commit()
        second.result()
    assert rows("TABLE t") == [(1,), (2,)]


def pivot(days):
    return f"SELECT 1 AS id, {', '.join(f'{day} AS day_{day}' for day in days)}"


def has_pivot(db, days):
    found = db.execute("TABLE t")
    names = [column.name for column in found.description]
    return list(zip(names, found.fetchone(), strict=True)) == [
        ("id", 1),
        *((f"day_{day}", day) for day in days),
    ]


def test_a_pivot_whose_columns_move_uses_up_none(context, db, rows):
    db.execute("CREATE TABLE t (id int PRIMARY KEY)")
    for days in (range(100), range(99, -1, -1), range(1, 101), range(200, 300)):
        by_job(pivot(days), "replace")
        assert has_pivot(db, days)
    assert rows("SELECT relnatts FROM pg_class WHERE relname = 't'") == [(101,)]


def test_a_table_that_has_used_up_its_columns_is_made_again_as_it_was(context, db, rows, role_url):
    role = psycopg.conninfo.conninfo_to_dict(role_url())["user"]
    db.execute(f"""
        CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1);
        CREATE TABLE t (id int PRIMARY KEY REFERENCES other CHECK (id > 0), serial serial,
            counted int GENERATED ALWAYS AS IDENTITY (START 10 INCREMENT 10),
            twice int GENERATED ALWAYS AS (id * 2) STORED) WITH (fillfactor = 70);
        CREATE INDEX odd ON t (id) WHERE id % 2 = 1; CREATE STATISTICS both_ ON id, twice FROM t;
        CREATE TRIGGER idle BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
        CREATE POLICY positive ON t FOR UPDATE TO {role} USING (id > 0); CREATE POLICY open ON t USING (true);
        CREATE VIEW v AS SELECT id, serial, counted, twice FROM t; CREATE VIEW counting AS SELECT count(*) FROM t;
        ALTER TABLE t ENABLE ROW LEVEL SECURITY, DISABLE TRIGGER idle, REPLICA IDENTITY FULL, CLUSTER ON t_pkey,
            ALTER id SET STATISTICS 5, ALTER id SET (n_distinct = -1), OWNER TO {role};
        GRANT SELECT, UPDATE (id) ON t TO PUBLIC;
        COMMENT ON TABLE t IS 'a'; COMMENT ON COLUMN t.id IS 'b'; COMMENT ON INDEX odd IS 'c';
        COMMENT ON CONSTRAINT t_pkey ON t IS 'd'; COMMENT ON STATISTICS both_ IS 'e'; COMMENT ON TRIGGER idle ON t IS 'f';
        ALTER DEFAULT PRIVILEGES GRANT DELETE ON TABLES TO PUBLIC""")
    state = """
        SELECT (relowner, relacl, reloptions, relrowsecurity, relreplident)::text FROM pg_class WHERE relname = 't'
        UNION ALL SELECT (attname, attacl, attidentity, attgenerated, attnotnull, attstattarget,
                'n_distinct=-1' = ANY (attoptions))::text
            FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum BETWEEN 1 AND 4
        UNION ALL SELECT (pg_get_indexdef(indexrelid), indisclustered)::text FROM pg_index WHERE indrelid = 't'::regclass
        UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 't'::regclass
        UNION ALL SELECT (pg_get_triggerdef(oid), tgenabled)::text FROM pg_trigger WHERE tgname = 'idle'
        UNION ALL SELECT pg_policies::text FROM pg_policies WHERE tablename = 't'
        UNION ALL SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext
        UNION ALL SELECT pg_get_serial_sequence('t', name) FROM unnest('{serial,counted}'::text[]) AS name
        UNION ALL SELECT description FROM pg_description WHERE length(description) = 1
        ORDER BY 1"""
    before = rows(state)
    for days in (range(900), range(1), range(900)):
        by_dataframe(pivot(days), "replace")
    assert rows(state) == before
    assert (rows("TABLE v"), rows("TABLE counting")) == ([(1, 3, 30, 2)], [(1,)])
    assert rows("SELECT day_0, day_899 FROM t") == [(0, 899)]
