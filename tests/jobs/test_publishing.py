"""What replacing and appending keep."""

import psycopg
import pytest

from stoperator import BadValue, InvalidTarget, Job, JobFailed, RestartNeeded, create_context


@pytest.fixture
def store(context):
    return lambda query, **keys: (
        Job("j").add_task("t", sql=query, **{"into": "t"} | keys).execute(restart=True)
    )


def columns(db, table="t"):
    return db.execute("SELECT sto._column_list(sto._table_columns(%s::regclass))", [table]).fetchone()[0]


def refused(kind, match, action, *arguments, **keys):
    with pytest.raises(JobFailed, match=match) as raised:
        action(*arguments, **keys)
    assert isinstance(raised.value.__cause__, kind)


def test_a_replaced_table_keeps_all_that_hangs_on_it(store, db, rows, role_url):
    reader = psycopg.connect(role_url(), autocommit=True)
    store("SELECT 1 AS id, 'old' AS word")
    db.execute(
        f"CREATE VIEW v AS TABLE t; CREATE UNIQUE INDEX ON t (id); GRANT SELECT ON t, v TO {reader.info.user}"
    )
    with reader, reader.transaction():
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TABLE t")
        store("SELECT id + 1 AS id, 'new' AS word FROM t")
        assert reader.execute("TABLE v").fetchall() == [(1, "old")]
    assert rows("TABLE v") == [(2, "new")]
    refused(Exception, "duplicate key", store, "SELECT 1 AS id, 'twice' AS word FROM generate_series(1, 2)")
    assert rows("TABLE t") == [(2, "new")]


def test_new_columns_keep_views_as_they_were(store, db, rows, role_url):
    reader = psycopg.conninfo.conninfo_to_dict(role_url())["user"]
    store("SELECT 1 AS id, 5 AS total, 'x' AS gone")
    db.execute(f"""
        CREATE VIEW v WITH (security_barrier) AS SELECT id, total FROM t;
        CREATE VIEW "On v" AS SELECT v.total * 2 AS twice FROM v JOIN t USING (id);
        CREATE MATERIALIZED VIEW m AS TABLE "On v"; CREATE INDEX on_m ON m (twice);
        CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER instead INSTEAD OF INSERT ON v FOR EACH ROW EXECUTE FUNCTION nothing();
        COMMENT ON VIEW v IS 'it''s kept'; COMMENT ON COLUMN v.id IS 'key';
        GRANT SELECT ON t, v TO {reader}; GRANT SELECT (twice) ON m TO {reader} WITH GRANT OPTION;
        ALTER VIEW "On v" OWNER TO {reader};
        ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC""")
    state = """
        SELECT relname, relowner, reloptions, obj_description(oid), col_description(oid, 1), relhastriggers,
            ARRAY(SELECT unnest(coalesce(relacl, acldefault('r', relowner)))::text ORDER BY 1),
            ARRAY(SELECT attacl::text FROM pg_attribute WHERE attrelid = pg_class.oid AND attacl IS NOT NULL)
        FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1"""
    before = rows(state)
    store("SELECT 1 AS id, 2.5::float8 AS total, true AS added")
    assert columns(db) == "id integer, total double precision, added boolean"
    assert rows('TABLE "On v" UNION ALL TABLE m') == [(5.0,), (5.0,)]
    assert rows(state) == before


def test_columns_take_the_new_order_unless_that_loses_something(store, db):
    store("SELECT 1 AS a, 2 AS b")
    store("SELECT 0 AS c, 1 AS a, 2 AS b")
    assert columns(db) == "c integer, a integer, b integer"
    db.execute("CREATE INDEX ON t (b)")
    store("SELECT 3 AS d, 1 AS a, 2 AS b")
    assert columns(db) == "a integer, b integer, d integer"
    assert db.execute("TABLE t").fetchall() == [(1, 2, 3)]


@pytest.mark.parametrize("query", ["SELECT 1 AS id", "SELECT 1 AS id, 'five' AS total"])
def test_a_change_that_would_break_a_view_changes_nothing(store, db, rows, query):
    store("SELECT 1 AS id, 5 AS total")
    db.execute("CREATE VIEW v AS SELECT total * 2 FROM t")
    refused(InvalidTarget, "would break the view public.v", store, query)
    assert rows("TABLE v") == [(10,)]


def test_anothers_view_is_kept_or_named(db, rows, login):
    with create_context(login()):
        job = lambda query: Job("j").add_task("t", sql=query, into="t").execute()  # noqa: E731
        job("SELECT 1 AS id")
        db.execute("CREATE VIEW v AS TABLE t")
        job("SELECT 2 AS id, 3 AS more")
        refused(InvalidTarget, "its view public.v belongs to", job, "SELECT 'x' AS id")
    assert rows("TABLE v") == [(2,)]


def test_replacing_never_deletes_from_another_table(store, db, rows):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE);
        INSERT INTO t VALUES (1); INSERT INTO child VALUES (1); CREATE VIEW v AS TABLE t""")
    refused(InvalidTarget, "rows of child", store, "SELECT 1 AS id")
    refused(InvalidTarget, "is no table", store, "SELECT 1 AS id", into="v")
    assert rows("TABLE child") == [(1,)]


def test_appending_goes_by_name_and_loses_nothing(store, db, rows):
    db.execute("CREATE TABLE t (id serial, n int, word varchar(3), day date)")
    store("""SELECT '2024-01-31' AS day, 'abc' AS "Word", 2.0 AS n""", mode="append")
    refused(BadValue, "1.5, which integer would change", store, "SELECT 1.5 AS n", mode="append")
    refused(Exception, "too long", store, "SELECT 'abcd' AS word", mode="append")
    refused(BadValue, "more than one date", store, "SELECT '03/02/24' AS day", mode="append")
    refused(InvalidTarget, 'no column "other"', store, "SELECT 1 AS other", mode="append")
    assert rows("SELECT id, n, word, day::text FROM t") == [(1, 2, "abc", "2024-01-31")]


@pytest.mark.parametrize(
    ("into", "table"),
    [
        ("Totals", "sales.totals"),
        ("Store Totals; --", 'sales."Store Totals; --"'),
        ('public."T%s"', 'public."T%s"'),
    ],
)
def test_a_bare_name_is_in_the_project(context, db, rows, into, table):
    db.execute("CREATE SCHEMA sales; CREATE TABLE public.totals AS SELECT 0 AS n")
    job = Job("j", project="sales").add_task("t", sql='SELECT 1 AS "n%"', into=into)
    job.execute(), job.execute()
    assert rows(f"TABLE {table} UNION ALL TABLE public.totals") == [(1,), (0,)]


def test_columns_that_fill_themselves_stay(store, db, rows):
    db.execute("""CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, origin text DEFAULT 'job',
        twice int GENERATED ALWAYS AS (n * 2) STORED)""")
    store("SELECT 3 AS n")
    assert rows("TABLE t") == [(1, 3, "job", 6)]
    store("SELECT 4 AS n, true AS more")
    assert rows("TABLE t") == [(2, 4, "job", 8, True)]
    refused(InvalidTarget, "twice, which is a generated column", store, "TABLE t")


def test_a_table_that_others_refer_to_is_replaced_while_their_keys_stay(store, db, rows):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY, word varchar(9)); CREATE TABLE child (id int REFERENCES t);
        INSERT INTO t VALUES (1, 'old'), (2, 'old'); INSERT INTO child VALUES (1)""")
    store("SELECT 1::bigint AS id, 'new' AS word")
    refused(Exception, "violates foreign key", store, "SELECT 2 AS id, 'newer' AS word")
    assert (rows("TABLE t"), columns(db)) == ([(1, "new")], "id integer, word character varying(9)")


def test_a_partitioned_table_keeps_its_types_and_never_cascades(store, db, rows):
    db.execute("""CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF t DEFAULT; INSERT INTO t VALUES (0)""")
    store("SELECT 1::bigint AS id")
    db.execute("CREATE TABLE child (id int REFERENCES part ON DELETE CASCADE); INSERT INTO child VALUES (1)")
    refused(InvalidTarget, "rows of child", store, "SELECT 1 AS id")
    assert rows("TABLE t") == rows("TABLE child") == [(1,)]


def test_triggers_never_leave_rows_doubled(store, db, rows):
    db.execute("""CREATE TABLE t (id int); INSERT INTO t VALUES (1); CREATE TABLE elsewhere (id int);
        CREATE FUNCTION divert() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO elsewhere VALUES (new.id); RETURN NULL; END';
        CREATE TRIGGER divert BEFORE INSERT OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION divert()""")
    refused(InvalidTarget, "keeps the old rows", store, "SELECT 1 AS id")
    job = Job("j").add_task("t", command="echo 2", returns="id int", into="t", mode="append")
    refused(Exception, "absent", job.add_task("fails", sql="TABLE absent").execute)
    with pytest.raises(RestartNeeded):
        job.execute()
    assert (rows("TABLE t"), rows("TABLE elsewhere")) == ([(1,)], [(2,)])


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "NO ACTION"])
def test_a_foreign_key_to_the_table_itself_leaves_the_new_rows_alone(store, db, rows, action):
    db.execute(f"""CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t ON DELETE {action});
        CREATE TABLE child (id int REFERENCES t); INSERT INTO t VALUES (1, NULL)""")
    store("TABLE t UNION ALL SELECT 2, 1")
    assert rows("TABLE t ORDER BY id") == [(1, None), (2, 1)]


def test_rows_that_row_security_hides_are_never_replaced(store, db, rows, login):
    db.execute("""CREATE TABLE t AS SELECT 1 AS id; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
        CREATE POLICY even ON t USING (id % 2 = 0); GRANT ALL ON t TO PUBLIC""")
    with create_context(login()):
        refused(InvalidTarget, "row security", store, "SELECT 2 AS id")
        store("SELECT 2 AS id", mode="append")
    assert rows("TABLE t") == [(1,), (2,)]
