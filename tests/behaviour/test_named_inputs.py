"""cogroup and broadcast, as a script finds them in $STO_INPUTS."""

import hashlib

import pytest
from behaviour.ways import LAUNCHER, ONCE, PLACEMENT, ROUTE, in_each

from stoperator import errors

SALES = "SELECT n % 3 AS store, n FROM generate_series(1, 6) AS n"
MODELS = "VALUES (1, 'b'), (9, 'unused'), (1, 'a'), (0, 'c')"
MODELS = f"SELECT * FROM ({MODELS}) AS models(store, model)"


def seen(operator, source, *names, **options):
    """For each instance: its stdin and then these inputs, with commas for tabs and semicolons for line ends."""
    files = " ".join(f'"$STO_INPUTS/{name}"' for name in names)
    command = f"""for file in - {files}; do cat "$file" | tr '\\t\\n' ',;'; printf '\\t'; done; echo"""
    returns = ", ".join(f"c{n} text" for n in range(len(names) + 2))
    return sorted(row[:-1] for row in operator.rows(source, command, returns=returns, **options))


def test_each_partition_has_its_own_rows_of_a_cogroup_and_all_of_a_broadcast(operator):
    inputs = {
        "cogroup": {"the model": MODELS, "-é": "SELECT 'x', 2::bigint AS store"},
        "broadcast": {"days": "VALUES (2, NULL), (1, 'z')", "none": "SELECT 1 WHERE false"},
    }
    names = [*inputs["cogroup"], *inputs["broadcast"]]
    assert seen(operator, SALES, *names, partition_by="store", order_by="n DESC", **inputs) == [
        ("0,6;0,3;", "0,c;", None, "2,;1,z;", None),
        ("1,4;1,1;", "1,b;1,a;", None, "2,;1,z;", None),
        ("2,5;2,2;", None, "x,2;", "2,;1,z;", None),
    ]


@in_each(ROUTE)
def test_a_broadcast_goes_with_every_distribution_and_without_a_source(operator):
    days = {"broadcast": {"days": "VALUES (7), (8)"}, "amps": 2}
    assert seen(operator, None, "days", **days) == [(None, "7;8;")] * 2
    assert seen(operator, "SELECT 1 WHERE false", "days", **days) == []
    for keys in ({}, {"hash_by": "store"}, {"hash_by": "store", "local_order_by": "n"}, {"order_by": "n"}):
        alone = seen(operator, SALES, amps=2, **keys)
        assert seen(operator, SALES, "days", **days, **keys) == [(*row, "7;8;") for row in alone]


@in_each(ROUTE)
def test_an_input_is_in_the_wire_format_as_the_source_is(operator):
    awkward = r"""SELECT 1 AS k, NULL::int, '', E'\\N\\t\\ \b é"', '\x005c'::bytea, 'a '::char(3), 0.1::float8,
        date '2024-02-03', ARRAY['a b', NULL], ROW(1, 'x')"""
    command = 'cat >own; cmp own "$STO_INPUTS/a" >&2 && cmp own "$STO_INPUTS/b" >&2'
    operator.execute("SET DateStyle = 'German'")
    for source, wire in [
        (awkward, {}),
        (awkward, {"dialect": "teradata", "delimiter": "|"}),
        (rf"{awkward}, E'\t\r\n'", {"quotechar": '"', "charset": "utf-16"}),
    ]:
        inputs = {"cogroup": {"a": source}, "broadcast": {"b": source}}
        assert operator.rows(source, command, returns="n int", partition_by="k", **inputs, **wire) == []


@in_each(PLACEMENT, ["ordinary"])
def test_inputs_of_many_blocks_arrive_whole(operator):
    rows = "SELECT n % 3 AS k, repeat(md5(n::text), 300) FROM generate_series(1, 900) AS n"
    lines = [f"{n % 3}\t{hashlib.md5(str(n).encode()).hexdigest() * 300}\n" for n in range(1, 901)]
    command = 'cd "$STO_INPUTS"; echo $(head -c 1) $(md5sum <a) $(md5sum <b)'
    found = operator.rows(
        rows, command, returns="s text", partition_by="k", cogroup={"a": rows}, broadcast={"b": rows}
    )

    def digest(start):
        return hashlib.md5("".join(line for line in lines if line.startswith(start)).encode()).hexdigest()

    assert sorted(found) == [(f"{k} {digest(k)} - {digest('')} -",) for k in "012"]


MEDDLER = b"""
import os, sys
folder = os.environ["STO_INPUTS"]
store = sys.stdin.read(1)
print(store, *sorted(os.listdir(folder)), *(open(f"{folder}/{name}").read().split() for name in ("days", "model")))
try:
    os.chmod(f"{folder}/days", 0o644)
    with open(f"{folder}/days", "r+") as days:
        days.write("9")
    os.chmod(f"{folder}/days", 0o444)
    if store == "1":
        os.rename(f"{folder}/days", f"{folder}/moved")
except OSError:
    pass
"""


@in_each(LAUNCHER)
def test_no_instance_sees_what_another_has_had_or_changed(operator, is_in_docker):
    for start, day in [("cold", 1), ("auto", 2), ("auto", 3), ("reuse", 4)][: 2 if is_in_docker else None]:
        options = {"cogroup": {"model": MODELS}, "broadcast": {"days": f"SELECT {day}"}, "start": start}
        files = {"meddler.py": MEDDLER}
        rows = operator.rows(
            SALES,
            "python3 meddler.py",
            files=files,
            returns="s text",
            partition_by="store",
            amps=1,
            **options,
        )
        assert [row for (row,) in rows] == [
            f"0 days model ['{day}'] ['0', 'c']",
            f"1 days model ['{day}'] ['1', 'b', '1', 'a']",
            f"2 days model ['{day}'] []",
        ]
    if not is_in_docker:
        starts = operator.execute("SELECT start, count(*) FROM sto.instances GROUP BY 1 ORDER BY 1")
        assert starts.fetchall() == [("cold", 3), ("reuse", 3), ("warm", 6)]
    assert operator.rows(None, 'echo "${STO_INPUTS-unset}"', returns="s text", amps=1) == [("unset",)]


# The source's keys, the input's, and for each partition the numbers of its rows in both.
KEYS = [
    ("1, NULL, NULL", "NULL, 2, 1", {"1": "3", "23": "1"}),
    ("1.0, 1.00, 2", "1.000, 2.5", {"12": "1", "3": ""}),
    ("1, 2", "4294967297, 2::bigint", {"1": "", "2": "2"}),
    ("1, 2", "1.5, 2.0", {"1": "", "2": "2"}),
    ("1, 2, NULL", "'NaN'::float8, 1e300, 2, 1.25, NULL", {"1": "", "2": "3", "3": "5"}),
    ("9007199254740992, 9007199254740993", "9007199254740992::float8", {"1": "1", "2": ""}),
    ("0.5::real, 16777216", "0.5, 16777217", {"1": "1", "2": ""}),
    ("0::float8", "'-0'::float8", {"1": "1"}),
    ("'a'::citext, 'A', 'b'", "'A'::text, 'a', 'c'", {"12": "12", "3": ""}),
    ("'a'::text, 'A'", "'A'::citext", {"1": "", "2": "1"}),
    ("'a' COLLATE blind, 'A', 'b'", "'A' COLLATE \"C\", 'B'", {"12": "1", "3": "2"}),
    ("'a' COLLATE blind, 'A'", "'A'::varchar(3)", {"12": "1"}),
    ("'a'::text, 'A'", "'A' COLLATE blind", {"1": "", "2": "1"}),
    ("'ab'::varchar(2)", "'abc'::text, 'ab'", {"1": "2"}),
    ("date '2024-01-01'", "timestamp '2024-01-01 12:00', '2024-01-01'", {"1": "2"}),
    ("1::positive", "-1, NULL, 1", {"1": "3"}),
    ("1, NULL", "1::positive", {"1": "1", "2": ""}),
]


@ONCE
def test_postgresql_decides_which_keys_are_equal_and_the_source_is_cut_as_without_inputs(operator):
    operator.execute("CREATE EXTENSION citext; CREATE DOMAIN positive AS int NOT NULL CHECK (VALUE > 0)")
    if has_icu := operator.execute("SELECT FROM pg_collation WHERE collprovider = 'i'").rowcount:
        operator.execute(
            "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
        )
    command = 'echo $(cut -f2 | sort | tr -d "\\n"):$(cut -f2 "$STO_INPUTS/m" | tr -d "\\n")'
    for source, other, expected in (case for case in KEYS if has_icu or "blind" not in str(case)):
        source, other = (
            f"SELECT * FROM unnest(ARRAY[{keys}]) WITH ORDINALITY AS t(k, n)" for keys in (source, other)
        )
        rows = operator.rows(source, command, returns="s text", partition_by="k", cogroup={"m": other})
        assert dict(row.split(":") for (row,) in rows) == expected, (source, other)


@ONCE
def test_a_key_may_be_a_position_or_an_expression(operator):
    operator.execute(f"CREATE TABLE sales AS {SALES}")
    other = {"cogroup": {"m": "SELECT 4.0 AS N, 'x', 1::bigint AS \"STORE\""}, "order_by": "n"}
    matched = [row for row in seen(operator, "sales", "m", partition_by="1, sales.n / 4", **other) if row[1]]
    assert matched == [("1,4;", "4.0,x,1;")]
    keys = operator.execute("SELECT key FROM sto.instances ORDER BY 1").fetchall()
    assert keys == [(f"{store}, {half}",) for store in range(3) for half in range(2)]


@ONCE
def test_a_parallel_plan_keeps_the_rows_in_their_order(operator):
    operator.execute(
        "CREATE TABLE big AS SELECT n % 2 AS k, n FROM generate_series(1, 20000) AS n; ANALYZE big;"
        "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0"
    )
    command = 'echo $(wc -l) $(cat "$STO_INPUTS"/* | wc -l)'
    both = {"broadcast": {"a": "big", "b": "big"}, "returns": "s text", "amps": 1}
    assert operator.rows("big", command, **both) == [("20000 40000",)]
    assert (
        operator.rows("big", command, partition_by="k", cogroup={"c": "big"}, **both)
        == [("10000 50000",)] * 2
    )


@ONCE
def test_mistakes_name_the_input(operator):
    def refuses(kind, message, **options):
        with pytest.raises(kind, match=message):
            operator.rows(SALES, "cat", **{"partition_by": "store"} | options)

    for name in ("", "..", "../escape", "/absolute", "é" * 128):
        refuses(errors.InvalidOption, "cannot be a file", broadcast={name: MODELS})
    refuses(errors.InvalidOption, "cogroup cannot be", cogroup='["models"]')
    refuses(errors.InvalidOption, "broadcast cannot be", broadcast={"a": None})
    refuses(errors.InvalidOption, "can have 64 inputs", broadcast=dict.fromkeys(map(str, range(65)), MODELS))
    refuses(errors.ConflictingOptions, "both .* 'm'", cogroup={"m": MODELS}, broadcast={"m": MODELS})
    refuses(
        errors.ConflictingOptions, "needs partition_by", cogroup={"m": MODELS}, partition_by=None, hash_by="1"
    )
    refuses(errors.InvalidSource, "input 'm': the source 'lost' is no table", cogroup={"m": "lost"})
    refuses(
        errors.InvalidSource, "input 'm': .* not a valid query", broadcast={"m": "SELECT 1) AS a, (SELECT 2"}
    )
    refuses(errors.InvalidSource, "input 'm': it has no columns", broadcast={"m": "SELECT"})
    refuses(
        errors.InvalidKey, "input 'm': it needs one column named store", cogroup={"m": "SELECT 1 AS shop"}
    )
    refuses(
        errors.InvalidKey, "input 'm': n / 2 cannot be a key", cogroup={"m": MODELS}, partition_by="n / 2"
    )
    refuses(errors.InvalidKey, "^shop cannot be a key", cogroup={"m": MODELS}, partition_by="shop")
    refuses(errors.InvalidKey, "input 'm': .* of type text", cogroup={"m": "SELECT '1'::text AS store"})
    tab = r"SELECT 1 AS store, E'\t' AS t"
    refuses(errors.UnsendableValue, "store = 1: input 'm': column \"t\"", cogroup={"m": tab})
    refuses(errors.UnsendableValue, "^input 'm': column \"t\"", broadcast={"m": tab})
    most = dict.fromkeys(map(str, range(64)), "SELECT 1")
    assert operator.rows(None, 'cat "$STO_INPUTS"/* | wc -l', returns="n int", amps=1, broadcast=most) == [
        (64,)
    ]
