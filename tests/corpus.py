"""Types with awkward values, which every way in and out of PostgreSQL must leave as they are."""

import random

from psycopg import sql

SETUP = """
    CREATE TYPE mood AS ENUM ('glad', 'so, "so"');
    CREATE DOMAIN price AS numeric(8, 2) CHECK (VALUE >= 0);
    CREATE TYPE visit AS (note text, day date)"""
WORDS = ["", " ", "NA", "NULL", r"\N", r"\.", "a\tb\nc\r\\n", 'é "世界", 😀', "007", "\ufeffbom", "{,}"]
# Each column also gets NULLs. A float's NaN is left out, since it is NULL to pandas.
VALUES = {
    "words": ("text", WORDS),
    "short": ("varchar(5)", ["abc", "", "ab  "]),
    "padded": ("char(3)", ["a"]),
    "small": ("smallint", ["-32768", "32767"]),
    "whole": ("integer", ["-2147483648", "2147483647", "100000"]),
    "big": ("bigint", ["9007199254740991", "-1000000000000000"]),
    "huge": ("bigint", ["9223372036854775807", "-9223372036854775808", "9007199254740993"]),
    "price": ("numeric(12,2)", ["0.10", "-9999999999.99", "100000.00", "0.00"]),
    "wide": ("numeric(30,10)", ["12345678901234567890.1234567891", "-0.0000000001"]),
    "loose": ("numeric", ["1.50", "-0.00012", "1e20", "10000", "0.50000000000000000000"]),
    "exact": (
        "numeric",
        ["0.1234567890123456789012345", "123456789012345678901234567890", "1e90", "Infinity"],
    ),
    "single": ("real", ["0.1", "3.4e38", "-1e-40", "7.038531e-26", "16777216", "123456792"]),
    "double": (
        "float8",
        ["0.1", "1.7976931348623157e308", "5e-324", "-Infinity", "0.30000000000000004", "-0"],
    ),
    "flag": ("boolean", ["t", "f"]),
    "day": ("date", ["2024-02-29", "0001-01-01", "9999-12-31"]),
    "far day": ("date", ["infinity", "0044-03-15 BC", "2020-01-01", "5874897-12-31", "4714-11-24 BC"]),
    "moment": ("timestamp", ["2024-03-31 02:30:00.000001", "1969-12-31 23:59:59.999999"]),
    "last moment": ("timestamp", ["9999-12-31 23:59:59.999999", "0001-01-01"]),
    "far moment": (
        "timestamp(3)",
        ["-infinity", "294276-12-31 23:59:59.999", "0001-12-31 10:00 BC", "2020-01-01"],
    ),
    "instant": (
        "timestamptz",
        ["2024-10-27 02:30:00.5+02", "2024-10-27 02:30:00+01", "1880-01-01 00:00:00+00"],
    ),
    "far instant": ("timestamptz", ["infinity", "0044-03-15 12:00+00 BC", "2020-01-01 00:00+05"]),
    "clock": ("time", ["23:59:59.5", "00:00", "24:00"]),
    "zoned clock": ("timetz", ["10:00+05"]),
    "span": ("interval", ["26:00:00.5", "-00:00:01", "3 days", "-1 day +02:00", "100000 hours"]),
    "months": ("interval", ["1 year 2 mons", "-1 mon +3 days -04:00", "1 day"]),
    "key": ("uuid", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000-0000-0000-0000-000000000000"]),
    "document": ("jsonb", ['{"a": [1.10, "\\\\"]}', "null", '"text"', "[]"]),
    "verbatim": ("json", ['{"b":  1, "b": 2}']),
    "bytes": ("bytea", ["\\x00ff", "\\x", "\\x002e00000004"]),
    "list": ("integer[]", ["{1,NULL}", "{}", "{-5,6,7}"]),
    "floats": ("real[]", ["{0.1,NaN,-Infinity}", "{}", "{0.1,NULL}"]),
    "texts": ("varchar(9)[]", ['{"a,b",NULL,"NULL","\\"\\\\",""}', "{é}"]),
    "amounts": ("numeric[]", ["{1.5,NULL,-0.5}", "{12345678901234567890123.5}"]),
    "days": ("date[]", ["{2024-02-29}", '{"0044-03-15 BC",infinity}']),
    "grid": ("float8[]", ["{{1,2},{3,NULL}}", "{{0.5}}"]),
    "mixed grid": ("smallint[]", ["{{1},{2}}", "{3}", "[0:1]={4,5}"]),
    "mood": ("mood", ["glad", 'so, "so"']),
    "moods": ("mood[]", ['{glad,"so, \\"so\\""}']),
    "cost": ("price", ["19.99"]),
    "visit": ("visit", ["(01/02/03,2024-02-01)", "(,)"]),
    "address": ("inet", ["10.0.0.1", "::1/64"]),
    "stay": ("daterange", ["[2024-02-01,2024-03-01)", "empty"]),
    "bits": ("bit(3)", ["101"]),
    "nothing": ("integer", []),
    'Odd "name", é😀\t\\; DROP %s': ("integer", ["1"]),
}
# The settings that change how values are printed or read.
ODD_SETTINGS = """
    SET TimeZone = 'America/St_Johns'; SET DateStyle = 'SQL, DMY'; SET extra_float_digits = 0;
    SET IntervalStyle = sql_standard; SET bytea_output = escape"""
PLAIN_SETTINGS = (
    "RESET TimeZone; RESET DateStyle; RESET extra_float_digits; RESET IntervalStyle; RESET bytea_output"
)


def create(connection, table, names=tuple(VALUES), rows=40, seed=0):
    """Column n numbers the rows. Every value is in some row, beside random others."""
    chance = random.Random(seed)
    selected = [sql.SQL("n")]
    for name in names:
        kind, values = VALUES[name]
        pool = [*values, None]
        drawn = [*pool, *chance.choices(pool, k=rows)][:rows]
        chance.shuffle(drawn)
        selected.append(
            sql.SQL("({}::text[])[n]::{} AS {}").format(drawn, sql.SQL(kind), sql.Identifier(name))
        )
    statement = sql.SQL("CREATE TABLE {} AS SELECT {} FROM generate_series(1, {}) AS n")
    connection.execute(statement.format(sql.SQL(table), sql.SQL(", ").join(selected), rows).as_string())


def printed(connection, query):
    """Each value as PostgreSQL prints it, by row and column."""
    fields = f"SELECT t.n, field.* FROM ({query}) AS t, json_each_text(to_json(t)) AS field"
    return {(n, name): value for n, name, value in connection.execute(fields)}
