"""Every way into a table stores the same value, or refuses it."""

import random
from collections import namedtuple
from contextlib import nullcontext
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pytest

from stoperator import BadValue, DataFrame, Job, JobFailed, copy_to_sql, create_context

REFUSED = "refused"
# Only PostgreSQL has such a value.
SQL_ONLY = object()
BERLIN = pd.Timestamp("2024-03-01 00:30+01:00")

# The value in SQL and in pandas, the column's type, and the text of what is stored.
Case = namedtuple("Case", "literal value type stored")
CASES = [
    ("1.005", Decimal("1.005"), "numeric(5,2)", REFUSED),
    ("0.125::float8", 0.125, "numeric(5,2)", REFUSED),
    ("9007199254740993", 2**53 + 1, "float8", REFUSED),
    ("9223372036854775807", 2**63 - 1, "float8", REFUSED),
    ("16777217", 2**24 + 1, "real", REFUSED),
    ("0.12345678901234567890", Decimal("0.12345678901234567890"), "float8", REFUSED),
    ("0.10000000000000001", Decimal("0.10000000000000001"), "float8", "0.1"),
    ("0.12345678901234567890", Decimal("0.12345678901234567890"), "real", "0.12345679"),
    ("16777217::float8", 16777217.0, "real", REFUSED),
    ("'2024-03-01 00:30'::timestamp", datetime(2024, 3, 1, 0, 30), "date", REFUSED),
    ("'2024-03-01 00:30+01'::timestamptz", BERLIN, "date", "2024-03-01"),
    ("'2024-03-01 00:30+01'::timestamptz", BERLIN, "timestamp(0)", "2024-03-01 00:30:00"),
    ("'2024-03-01 00:00:00.5'::timestamp", datetime(2024, 3, 1, microsecond=500000), "timestamp(0)", REFUSED),
    ("'2024-03-01 10:00'::timestamp", datetime(2024, 3, 1, 10), "time", REFUSED),
    ("'10:00:00.5'::time", time(10, microsecond=500000), "time(0)", REFUSED),
    ("'1.5 seconds'::interval", timedelta(seconds=1.5), "interval(0)", REFUSED),
    ("'abc '", "abc ", "varchar(3)", REFUSED),
    ("14155550123::float8", 14155550123.0, "text", "14155550123"),
    ("1e15::float8", 1e15, "text", "1000000000000000"),
    ("'01/02/2024'", "01/02/2024", "date", REFUSED),
    ("'2024-02-01 10:00'", "2024-02-01 10:00", "date", REFUSED),
    ("'2024-02-29 23:30Z'", "2024-02-29 23:30Z", "timestamp", "2024-03-01 00:30:00"),
    ("'2024-02-01 10:00'", "2024-02-01 10:00", "time", REFUSED),
    ("'1.005'", "1.005", "numeric(5,2)", REFUSED),
    ("ARRAY[1::float8, NULL]", [1.0, None], "integer[]", "{1,NULL}"),
    ("1.005", Decimal("1.005"), "price", REFUSED),
    ("1.5::float8", 1.5, "integer", REFUSED),
    ("1.5", Decimal("1.5"), "bigint", REFUSED),
    ("2::float8", 2.0, "smallint", "2"),
    ("32768", 32768, "smallint", REFUSED),
    ("32767.6", Decimal("32767.6"), "smallint", REFUSED),
    ("-32768", -32768, "smallint", "-32768"),
    ("2::float8 ^ 63", 2.0**63, "bigint", REFUSED),
    ("'NaN'::float8", SQL_ONLY, "integer", REFUSED),
    ("NULL::float8", float("nan"), "integer", None),
    ("true", True, "bigint", "1"),
    ("1", 1, "boolean", "true"),
    ("2", 2, "boolean", REFUSED),
    ("1.500", Decimal("1.500"), "numeric(5,2)", "1.50"),
    ("1000", 1000, "numeric(5,2)", REFUSED),
    ("0.1::float8 + 0.2", 0.1 + 0.2, "numeric(5,2)", "0.30"),
    ("0.1::float8 + 0.2", 0.1 + 0.2, "numeric", "0.30000000000000004"),
    ("1234567890123456::float8", 1234567890123456.0, "numeric(20,0)", "1234567890123456"),
    ("1234567::real", SQL_ONLY, "numeric(9,1)", "1234567.0"),
    ("1152921504606846976", 2**60, "float8", "1.152921504606847e+18"),
    ("0.1", Decimal("0.1"), "real", "0.1"),
    ("1e400", SQL_ONLY, "float8", REFUSED),
    ("pi()", 3.141592653589793, "real", "3.1415927"),
    ("1e10::float8", 1e10, "real", "1e+10"),
    ("1e300::float8", 1e300, "real", REFUSED),
    ("'-Infinity'::float8", float("-inf"), "real", "-Infinity"),
    ("'2024-03-01'::timestamp", datetime(2024, 3, 1), "date", "2024-03-01"),
    ("'2024-03-01'::date", date(2024, 3, 1), "timestamp", "2024-03-01 00:00:00"),
    ("'90 seconds'::interval", timedelta(seconds=90), "interval(0)", "00:01:30"),
    ("'abcd'", "abcd", "varchar(3)", REFUSED),
    ("'ab  '", "ab  ", "char(3)", "ab"),
    ("1234", 1234, "varchar(3)", REFUSED),
    ("0.1::float8", 0.1, "text", "0.1"),
    ("'2024-03-01'::date", date(2024, 3, 1), "text", "2024-03-01"),
    ("'2024-02-01'", "2024-02-01", "date", "2024-02-01"),
    ("'12'", "12", "integer", "12"),
    ("'twelve'", "twelve", "integer", REFUSED),
    ("ARRAY[1.5::float8]", [1.5], "integer[]", REFUSED),
    ("ARRAY['abcd']", ["abcd"], "varchar(3)[]", REFUSED),
    ("'{1.005}'", SQL_ONLY, "numeric(5,2)[]", REFUSED),
    ("'1.5'::jsonb", SQL_ONLY, "integer", REFUSED),
    ("1.5", Decimal("1.5"), "price", "1.50"),
]


@pytest.fixture
def berlin(db, database_url):
    db.execute(f"""ALTER DATABASE "{db.info.dbname}" SET TimeZone = 'Europe/Berlin'""")
    db.execute("CREATE DOMAIN price AS numeric(5,2)")
    with create_context(database_url):
        yield


def check(db, cases, append):
    """The table has a column for each case. `append` gets some of the cases, by column name, as one row."""
    named = {f"c{number}": Case(*case) for number, case in enumerate(cases)}
    db.execute(f"CREATE TABLE t ({', '.join(f'{name} {case.type}' for name, case in named.items())})")
    accepted = {name: case for name, case in named.items() if case.stored != REFUSED}
    append(accepted)
    for name in named.keys() - accepted.keys():
        with pytest.raises(BadValue, match=name):
            append({name: named[name]})
            pytest.fail(f"{named[name]} was stored")
    [row] = db.execute(f"SELECT {', '.join(f'{name}::text' for name in accepted)} FROM t")
    stored = [case._replace(stored=text) for case, text in zip(accepted.values(), row, strict=True)]
    assert stored == list(accepted.values())


def query_of(cases):
    return f"SELECT {', '.join(f'{case.literal} AS {name}' for name, case in cases.items())}"


def test_a_dataframe(berlin, db):
    check(db, CASES, lambda cases: DataFrame.from_query(query_of(cases)).to_sql("t", if_exists="append"))


def test_pandas(berlin, db):
    def append(cases):
        copy_to_sql(pd.DataFrame({name: [case.value] for name, case in cases.items()}), "t")

    check(db, [case for case in CASES if case[1] is not SQL_ONLY], append)


def test_a_job(berlin, db):
    def append(cases):
        try:
            Job("j").add_task("t", sql=query_of(cases), into="t", mode="append").execute(restart=True)
        except JobFailed as failure:
            raise failure.__cause__ from None

    # Each refusal takes a run, so there is one for each type.
    refused = {case[2]: case for case in reversed(CASES) if case[3] == REFUSED}
    check(db, [*(case for case in CASES if case[3] != REFUSED), *refused.values()], append)


def test_a_refusal_names_the_column_and_the_value(context, db):
    db.execute("CREATE TABLE t (id int, n int)")
    halves = DataFrame.from_query("SELECT id::bigint, id / 2.0::float8 AS n FROM generate_series(2, 3) AS id")
    with pytest.raises(BadValue, match=r'column "n" has the value 1\.5, which integer would change'):
        halves.to_sql("t", if_exists="append")
    with pytest.raises(BadValue, match=r'column "n" has the value 1\.5'):
        halves.to_sql("new", types={"n": "int"})
    assert db.execute("SELECT count(*), to_regclass('new') FROM t").fetchall() == [(0, None)]


def test_a_value_is_computed_once_and_only_for_rows_that_there_are(context, db):
    db.execute("CREATE TABLE t (n int); CREATE SEQUENCE s")
    DataFrame.from_query("SELECT nextval('s') AS n FROM generate_series(1, 2)").to_sql(
        "t", if_exists="append"
    )
    DataFrame.from_query("SELECT 1.5 AS n WHERE false").to_sql("t", if_exists="append")
    assert db.execute("TABLE t").fetchall() == [(1,), (2,)]


def test_a_number_is_refused_only_if_it_would_change(context, db):
    draw = random.Random(14)
    holds = {
        "smallint": lambda n: n % 1 == 0 and -(2**15) <= n < 2**15,
        "bigint": lambda n: n % 1 == 0 and -(2**63) <= n < 2**63,
        "numeric(9,2)": lambda n: n * 100 % 1 == 0 and abs(n) < 10**7,
        "float8": lambda n: n in (Decimal(repr(float(n))), float(n)),
    }
    db.execute(f"CREATE TABLE t ({', '.join(f'c{n} {kind}' for n, kind in enumerate(holds))})")
    for _ in range(25):
        edge = draw.choice([-1, 1]) * draw.choice([0, 2**15, 10**7, 2**53, 2**63])
        number = edge + Decimal(draw.randint(-2, 2)).scaleb(-draw.choice([0, 0, 2, 3]))
        for column, is_held in enumerate(holds.values()):
            with nullcontext() if is_held(number) else pytest.raises(BadValue, match=f"the value {number},"):
                DataFrame.from_query(f"SELECT {number} AS c{column}").to_sql("t", if_exists="append")
                [(stored,)] = db.execute(f"DELETE FROM t RETURNING c{column}")
                assert number in (stored, Decimal(str(stored)))
