"""SCRIPT in each of its forms."""

from decimal import Decimal

from stoperator import ConflictingOptions, DuplicateFile, ScriptFailed, UndefinedFile

COUNT = "SCRIPT_COMMAND('wc -l') RETURNS('n INT')"


def test_no_on_clause_and_the_amp_count(td):
    rows = td("select * from script(script_command('echo $STO_AMP;') returns ('amp int')) ORDER BY 1")
    assert rows == [(amp,) for amp in range(td("SELECT HASHAMP() + 1")[0][0])]
    assert td("SELECT HASHAMP() + 1, HASHBUCKET()", script={"amps": 5}) == [(5, 65535)]


def test_the_query_that_teradataml_writes(sales):
    rows = sales("""SELECT * FROM Script(
        ON "public"."SALES" AS "input"
        PARTITION BY "region"
        ORDER BY "amount" DESC NULLS LAST
        SCRIPT_COMMAND('cut -d, -f1 | tr -d ''"\\n''; echo')
        delimiter(',') returns('Ids VARCHAR(9) CHAR SET UNICODE') charset('latin') quotechar('"')
        auth('SYSUIF.DEFAULT_AUTH')
    ) as sqlmr ORDER BY sqlmr.ids""")
    assert rows == [("21",), ("3",), ("4",)]


def test_keys(sales):
    joined = "(SELECT a.code, b.code, b.region AS r, a.orderid / 3 FROM sales a, sales b WHERE b.orderid < 3) AS src"
    for keys, counts in {
        "a.code": [2] * 4,
        "b.code": [4, 4],
        "b.region": [8],
        "src.r": [8],
        "4": [4, 4],
        "(UPPER(a.code) (NOT CS), 3)": [4, 4],
    }.items():
        assert sales(f"SEL n FROM SCRIPT(ON {joined} PARTITION BY {keys} {COUNT})") == [
            (n,) for n in counts
        ], keys


def test_nulls_sort_lowest_and_text_case_blind(sales):
    for order, ids in {
        "LOCAL ORDER BY region, 1": [4, 1, 2, 3],
        "PARTITION BY ANY ORDER BY amount DESC": [2, 1, 3, 4],
    }.items():
        query = f"SEL * FROM SCRIPT(ON sales {order} SCRIPT_COMMAND('cut -f1') RETURNS('id INT'))"
        assert sales(query, script={"amps": 1}) == [(id,) for id in ids]


def test_hashamp_names_the_amp_that_hash_by_picks(td):
    td.connection.execute(
        "CREATE TABLE t AS SELECT n, chr(65 + n % 58) AS s FROM generate_series(1, 200) AS n"
    )
    for keys, options in {"n": {}, "s": {"amps": 3}, "s, n MOD 2": {"amps": 5}}.items():
        query = f"""
            SELECT COUNT(*), COUNT(DISTINCT amp) - HASHAMP() FROM SCRIPT(
                ON t HASH BY {keys} SCRIPT_COMMAND('sed "s/$/\\t$STO_AMP/"') RETURNS('*', 'amp INT'))
            WHERE amp = HASHAMP(HASHBUCKET(HASHROW({keys})))"""
        assert td(query, script=options) == [(200, 1)]


def test_the_sql_functions_agree_with_the_operator(td):
    [(agree,)] = td.connection.execute("""
        SELECT bool_and(amp = sto.hashamp(sto.hashbucket(sto.hashrow(ROW(k))))) AND max(amp) = sto.hashamp()
        FROM sto.script('SELECT md5(n::text) AS k FROM generate_series(1, 999) AS n', 'sed "s/$/\t$STO_AMP/"',
            '*, amp int', hash_by => 'k') AS t(k text, amp int)""")
    assert agree


def test_returns(sales):
    source = (
        "ON (SELECT orderid, orderid, amount / 3, NULL FROM sales WHERE orderid = 1) SCRIPT_COMMAND('cat')"
    )
    assert sales(f"SEL * FROM SCRIPT({source})") == [(1, 1, Decimal("3.33"), None)]
    assert sales.names == ["orderid", "orderid_2", "column3", "column4"]
    declared = """RETURNS('"Order Id" BYTEINT, b float', 'c decimal (18,2),d CLOB')"""
    assert sales(f'SEL "ORDER ID", c FROM SCRIPT({source} {declared} AS inside)') == [(1, Decimal("3.33"))]
    assert sales(f"SEL t.x FROM TD_SYSFNLIB.SCRIPT({source} {declared}) t (w, x, y, z)") == [(1.0,)]


def test_nested_joined_and_stored(sales):
    sales(f"""
        CREATE MULTISET TABLE sizes AS (
            WITH sold AS (SELECT * FROM sales WHERE amount > 0)
            SELECT s.orderid, c.n FROM sales s JOIN SCRIPT(
                ON SCRIPT(ON sold SCRIPT_COMMAND('cut -f2 # $on1$ it''s') RETURNS('r VARCHAR(9)'))
                PARTITION BY r {COUNT}) c ON c.n = s.orderid
        ) WITH DATA;
        INSERT INTO sizes SELECT 9, n FROM SCRIPT(ON (SELECT 1) {COUNT})""")
    assert sales("SEL * FROM sizes ORDER BY 1") == [(1, 1), (2, 2), (9, 1)]


def test_the_operators_own_errors_come_through(sales):
    assert isinstance(
        sales.error(f"SEL * FROM SCRIPT(ON sales HASH BY 1 ORDER BY 2 {COUNT})"), ConflictingOptions
    )
    assert isinstance(
        sales.error("SEL * FROM SCRIPT(SCRIPT_COMMAND('exit 3') RETURNS('n INT'))"), ScriptFailed
    )
    assert "environment" in str(sales.error(f"SEL * FROM SCRIPT({COUNT})", script={"environment": "absent"}))


def test_files_belong_to_the_database_and_a_view_keeps_its_own(td, tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).write_bytes(f"read n; echo {name} $n\r\n".encode())
    td(
        """
        CREATE DATABASE myDB AS PERM = 1; CREATE DATABASE other AS PERM = 1;
        SET SESSION SEARCHUIFDBPATH = "myDB";
        DATABASE other; CT t (n INT); INS t (2);
        CALL SYSUIF.INSTALL_FILE('say', 'say.sh', 'cz!say.sh!C:\\Work\\two');
        DATABASE MYDB; CT t (n INT); INS t (1);
        call sysuif.replace_file('SAY', 'say.sh', 'cz!/home/ann/one', 0); CALL SYSUIF.REDISTRIBUTE_FILE('say');
        CREATE VIEW v AS SELECT * FROM SCRIPT(ON t SCRIPT_COMMAND('sh ./myDB/say.sh') RETURNS('said VARCHAR(9)'));
        DATABASE other; SET SESSION SEARCHUIFDBPATH = other""",
        paths={
            "c": "/nowhere",
            "/home/an": "/nowhere",
            "/home/ann/": str(tmp_path),
            "C:\\Work": str(tmp_path),
        },
    )
    assert td("SEL * FROM mydb.v") == [("one 1",)]
    assert isinstance(td.error(f"CALL SYSUIF.INSTALL_FILE('say', 'x', 'sb!{tmp_path}/one')"), DuplicateFile)
    td("CALL SYSUIF.REMOVE_FILE('say', 1)")
    for call in ("REMOVE_FILE('say', 1)", "REDISTRIBUTE_FILE('say')"):
        assert isinstance(td.error(f"CALL SYSUIF.{call}"), UndefinedFile)
    assert "--map-path" in str(td.error("CALL SYSUIF.INSTALL_FILE('a', 'a', 'cz!/home/ann/one')"))


def test_a_database_named_sto_stays_out_of_our_schema(td, tmp_path):
    (tmp_path / "hello.py").write_text("print('hello')")
    rows = td(
        """CREATE DATABASE STO AS PERMANENT = 60e6; DATABASE sto; CT files (n INT); SET SESSION SEARCHUIFDBPATH = sto;
        CALL SYSUIF.INSTALL_FILE('hello', 'hello.py', 'cz!hello.py');
        SELECT DISTINCT * FROM SCRIPT(
            SCRIPT_COMMAND('/opt/teradata/languages/Python/bin/python3 ./sto/hello.py') RETURNS('said VARCHAR(9)'))""",
        folder=tmp_path,
    )
    assert rows == [("hello",)]
    assert td.connection.execute("SELECT schema FROM sto.files").fetchall() == [("STO",)]


def test_the_script_log(td):
    td.run(
        r"""SEL * FROM SCRIPT(ON (SEL 1) SCRIPT_COMMAND('printf "first\nno\tmodel %0300d" 0 >&2; exit 1'))"""
    )
    rows = td("""
        SELECT DISTINCT SUBSTR(scriptlog, REGEXP_INSTR(scriptlog, ':', 1, 3) + 2, 10), INDEX(scriptlog, 'Vproc')
        FROM SCRIPT(SCRIPT_COMMAND('tail -n 2 /var/opt/teradata/tdtemp/uiflib/scriptlog')
            RETURNS('scriptlog VARCHAR(256)')) ORDER BY 1""")
    assert rows == [("first", 21), ("no model 0", 21)]
