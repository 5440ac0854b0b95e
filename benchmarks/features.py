"""Functions, named inputs and refresh through SQL, Python and the command line, on ten rows and on many."""

import json
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.bench import SALES, Bench, Runners
from benchmarks.interfaces import STOPERATOR
from benchmarks.lines import shell
from benchmarks.scripts.totals import doubled, totals
from stoperator import create_context

BY_ROW = {"function": "totals.py:doubled", "returns": "id bigint, score float8"}
BY_STORE = {"function": "totals.py:totals", "returns": "store int, total float8", "partition_by": "store"}
RATES = {"rates": "SELECT generate_series(0, 999) AS store, 2 AS rate"}
# Each with its options, and whether it is a refresh.
FEATURES = {
    "a function for each batch": (BY_ROW, False),
    "a function for each group": (BY_STORE, False),
    "cogroup": (BY_STORE | {"cogroup": RATES}, False),
    "broadcast": (BY_STORE | {"broadcast": RATES}, False),
    "a first refresh by group": (BY_STORE, True),
    "a first refresh by row": (BY_ROW | {"key": "id"}, True),
}


def _in_sql(bench: Bench, table: str, options: dict[str, Any], refresh: bool, role: str = "NONE") -> None:
    named = ", ".join(f"{name} => %s" for name in options)
    values = [json.dumps(value) if isinstance(value, dict) else value for value in options.values()]
    bench.db.execute(f"SET ROLE {role}")
    bench.db.execute(
        f"SELECT sto.{'refresh' if refresh else 'script_into'}('result', '{table}', {named})", values
    )
    bench.db.execute("RESET ROLE")


def _in_python(context: Any, table: str, options: dict[str, Any], refresh: bool) -> None:
    data = context.DataFrame(table)
    named = {name: options[name] for name in ("returns", "key") if name in options}
    for kind in {"cogroup", "broadcast"} & options.keys():
        named[kind] = {name: context.DataFrame.from_query(query) for name, query in options[kind].items()}
    call: Callable[..., Any] = partial(data.map_batches, doubled)
    if "partition_by" in options:
        call = partial(data.groupby("store").apply, totals)
    call(into="result", refresh=refresh, **named)


def _in_a_shell(bench: Bench, table: str, options: dict[str, Any], refresh: bool) -> None:
    words = [STOPERATOR, "run", "--url", bench.url, "--source", table, "--into", "result"]
    for name, value in options.items():
        listed = map("=".join, value.items()) if isinstance(value, dict) else [value]
        words += [f"--{name.replace('_', '-')}={item}" for item in listed]
    shell(shlex.join(words + ["--refresh"] * refresh))


def features(bench: Bench) -> None:
    with create_context(bench.url) as server, create_context(bench.url, placement="client") as client:
        for rows in (10, bench.scaled(500_000)):
            table = bench.table(f"sales_{rows}", SALES.format(rows=rows))
            for title, call in FEATURES.items():
                runners: Runners = {
                    "SQL": partial(_in_sql, bench, table, *call),
                    "SQL, ordinary role": partial(_in_sql, bench, table, *call, bench.role),
                    "Python": partial(_in_python, server, table, *call),
                    "Python, client placement": partial(_in_python, client, table, *call),
                    "the command line": partial(_in_a_shell, bench, table, *call),
                }
                bench.race(f"{rows:,} rows, {title}", runners, bench.digest)
