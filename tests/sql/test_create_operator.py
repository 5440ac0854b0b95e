"""sto.create_operator."""

from datetime import date


def rows(connection, call):
    return sorted(connection.execute(f"SELECT * FROM {call}").fetchall())


def test_an_operator_states_its_columns_and_options_once(caller):
    caller.execute("""SELECT sto.create_operator('upper_case', 'tr a-z A-Z',
        returns => 'n int, "The Text" varchar(9)', delimiter => ',', quotechar => '''', tags => ARRAY['a "b"'])""")
    result = caller.execute("""SELECT * FROM upper_case($$SELECT 1, 'it''s, ok'$$)""")
    assert [column.name for column in result.description] == ["n", "The Text"]
    assert result.fetchall() == [(1, "IT'S, OK")]
    assert caller.execute("SELECT tags FROM sto.runs").fetchall() == [(['a "b"'],)]


def test_a_call_may_change_how_rows_are_dealt(db, refused):
    db.execute("CREATE TABLE t AS SELECT n, n % 2 AS k FROM generate_series(1, 5) n")
    db.execute("SELECT sto.create_operator('counts', 'wc -l', returns => 'n int', partition_by => 'k')")
    assert rows(db, "counts('t')") == [(2,), (3,)]
    assert rows(db, "counts('t', partition_by => 'n > 1')") == [(1,), (4,)]
    assert rows(db, "counts('t', partition_by => NULL, hash_by => 'k', amps => 1)") == [(5,)]
    assert rows(db, "counts(partition_by => NULL, amps => 3)") == [(0,)] * 3
    with refused("ST002"):
        rows(db, "counts('t', hash_by => 'k')")


def test_a_readers_settings_pick_neither_another_script_nor_another_dialect(db):
    db.execute("""
        CREATE SCHEMA ours; CREATE SCHEMA theirs;
        SELECT sto.install_file('f', 'f', 'sed "s/^/ours /"', schema => 'ours');
        SELECT sto.install_file('f', 'f', 'sed "s/^/theirs /"', schema => 'theirs');
        SET search_path = ours; SELECT sto.create_operator('public.plain', 'bash f', returns => 's text');
        RESET search_path; SET sto.file_path = 'Ours'; SET sto.dialect = 'teradata';
        SELECT sto.create_operator('old', 'bash Ours/f', returns => 's text');
        SET sto.file_path = 'theirs'; SET search_path = theirs, public""")
    day = "$$SELECT date '2024-02-03'$$"
    assert rows(db, f"plain({day})") == [("ours 2024-02-03",)]
    db.execute("RESET sto.dialect")
    assert rows(db, f"old({day})") == [("ours 24/02/03",)]


def test_an_operator_works_in_views_and_as_a_source(db):
    db.execute("""
        CREATE SCHEMA types; CREATE DOMAIN types.day AS date; SET search_path = public, types;
        SELECT sto.create_operator('days', 'cat', returns => 'd day'); RESET search_path;
        CREATE MATERIALIZED VIEW m AS SELECT * FROM days($$SELECT * FROM public.days('SELECT ''2024-02-03''')$$)""")
    assert rows(db, "m") == [(date(2024, 2, 3),)]
    assert db.execute("SELECT days('m')").fetchall() == [(date(2024, 2, 3),)]


def test_an_operator_runs_once_for_each_call(db):
    db.execute("SELECT sto.create_operator('same', 'cat', returns => 'n int')")
    db.execute("EXPLAIN SELECT * FROM same('SELECT 1') WHERE n IN (SELECT same('SELECT 1'))")
    assert len(rows(db, "generate_series(1, 5) AS outer_rows, same('SELECT 1')")) == 5
    assert db.execute("SELECT count(*) FROM sto.runs").fetchone() == (1,)


def test_odd_names_and_commands_stay_text(db):
    text = "'); -- $$ $1 %s %1$s \\ \""
    db.execute('CREATE SCHEMA "My Schema"')
    db.execute(
        "SELECT sto.create_operator(%s, %s, returns => %s, amps => 1)",
        [
            '"My Schema"."a""; %s"',
            f"cat <<'END'\n{text}\t1\t2\t3\nEND",
            'source text, amps int, "select" int, "%I $1" int',
        ],
    )
    assert rows(db, '"My Schema"."a""; %s"()') == [(text, 1, 2, 3)]


def test_an_operator_is_replaced_only_on_request(db, refused):
    db.execute("SELECT sto.create_operator('one', 'echo 1', returns => 'n int', amps => 1)")
    with refused("ST105"):
        db.execute("SELECT sto.create_operator('One', 'echo 2', returns => 'n int')")
    with refused("ST105"):
        db.execute("SELECT sto.create_operator('one', 'echo 2', returns => 'n text', replace => true)")
    assert rows(db, "one()") == [(1,)]
    db.execute("SELECT sto.create_operator('one', 'echo 2', returns => 'n int', amps => 1, replace => true)")
    assert rows(db, "one()") == [(2,)]


def test_a_mistake_is_refused_when_the_operator_is_made(db, refused):
    for arguments, sqlstate in {
        "'two words', 'cat', 'n int'": "ST001",
        "NULL, 'cat', 'n int'": "ST001",
        "'op', NULL, 'n int'": "ST001",
        "'op', 'cat', 'n int', delimiter => 'ab'": "ST001",
        "'op', 'cat', 'n int', hash_by => 'n', order_by => 'n'": "ST002",
        "'op', 'cat', 'n int', partition_by => 'n,'": "ST004",
        "'op', 'cat'": "ST005",
        "'op', 'cat', '*'": "ST005",
        "'op', 'cat', 'n int', file_path => 'nowhere'": "ST104",
        "'nowhere.op', 'cat', 'n int'": "ST104",
    }.items():
        with refused(sqlstate):
            db.execute(f"SELECT sto.create_operator({arguments})")
    assert db.execute("SELECT to_regproc('op')").fetchone() == (None,)
