"""An unmodified line script, against a hand-made pipe and PL/Python."""

import shlex
import subprocess
import sys
from functools import cache, partial
from tempfile import NamedTemporaryFile

from benchmarks.bench import SCRIPTS, Bench, Runners
from stoperator import DataFrame, Script, create_context
from stoperator.admin.embedded import embedded_server
from stoperator.admin.programs import postgres

COLUMNS = "id bigint, store int, day date, score float8, price numeric(12, 2), label text"
PLPYTHON = f"""
    CREATE FUNCTION score() RETURNS TABLE ({COLUMNS}) LANGUAGE plpython3u AS $$
        cursor = plpy.cursor("SELECT * FROM sales")
        while rows := cursor.fetch(10000):
            for r in rows:
                yield r["id"], r["store"], r["day"], r["score"] * 2 + 1, r["price"], r["label"].upper()
    $$"""


def shell(command: str) -> str:
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], check=True, capture_output=True, text=True
    ).stdout


@cache
def _psql_program() -> str:
    """Not the one on PATH, which on Debian is a Perl script that takes 30 ms to start."""
    return str(postgres(embedded_server().tools) / "psql")


def psql(bench: Bench, *statements: str) -> str:
    words = [_psql_program(), "-XqAt", bench.url]
    return shlex.join(words + [word for statement in statements for word in ("-c", statement)])


def stream(bench: Bench) -> None:
    sales, db = bench.sales, bench.db
    script = shlex.join([sys.executable, str(SCRIPTS / "score.py")])
    export = psql(bench, f"COPY {sales} TO STDOUT")
    load = psql(bench, f"CREATE TABLE result ({COLUMNS})", "COPY result FROM STDIN")
    into = f"SELECT sto.script_into('result', '{sales}', 'python3 score.py')"
    db.execute(f"SELECT sto.create_operator('scored', 'python3 score.py', returns => '{COLUMNS}')")
    run = [
        sys.executable,
        "-m",
        "stoperator",
        "run",
        "--url",
        bench.url,
        f"--source={sales}",
        "--into=result",
    ]
    with (
        create_context(bench.url) as server,
        create_context(bench.url, placement="client") as client,
        NamedTemporaryFile() as exported,
    ):
        shell(f"{export} > {exported.name}")

        def execute_script(context: object) -> DataFrame:
            return Script(
                DataFrame(sales, ctx=context), script_command="python3 score.py", returns="*"
            ).execute_script()

        privileged: Runners = {
            "script_into": partial(db.execute, into),
            "execute_script, server": partial(execute_script, server),
            "execute_script, client": partial(execute_script, client),
        }
        chunked: Runners = {
            "script_into, ordinary role": partial(db.execute, f"SET ROLE {bench.role}; {into}; RESET ROLE"),
            "set-returning operator": partial(
                db.execute, f"CREATE TABLE result AS SELECT * FROM scored('{sales}')"
            ),
        }
        others: Runners = {
            "stoperator run --into": partial(shell, shlex.join([*run, "python3 score.py"])),
            "the pipe": partial(shell, f"{export} | {script} | {load}"),
            "(COPY out and in, with no script)": partial(
                shell, f"{export} | {load}; {psql(bench, 'DROP TABLE result')}"
            ),
            "(the script alone, on one core)": partial(shell, f"{script} < {exported.name} > /dev/null"),
        }
        if bench.has_plpython:
            db.execute(PLPYTHON)
            others["PL/Python"] = partial(db.execute, "CREATE TABLE result AS SELECT * FROM score()")
        times = bench.race(
            f"{bench.scaled(2_000_000):,} rows through a line script",
            privileged | chunked | others,
            bench.digest,
        )
    for name in privileged:
        bench.target(times, name, "PL/Python", 2.5)
        bench.target(times, name, "the pipe", 1.05)
    bench.target(times, "script_into, ordinary role", "PL/Python", 2)
    bench.target(times, "script_into, ordinary role", "script_into", 1 / 1.35)
    bench.target(times, "set-returning operator", "PL/Python", 1.8)


def one_row(bench: Bench) -> None:
    one = bench.table("one", "SELECT 1 AS n")
    call = f"SELECT * FROM sto.script_as(NULL::{one}, '{one}', 'cat')"
    bench.db.execute(f"CREATE TABLE piped (LIKE {one})")
    pipe = f"{psql(bench, f'COPY {one} TO STDOUT')} | cat | {psql(bench, 'COPY piped FROM STDIN')}"
    runners: Runners = {
        "script_as, from a new psql": partial(shell, psql(bench, call)),
        "the pipe": partial(shell, pipe),
        "script_as, in an open session": partial(bench.db.execute, call),
    }
    times = bench.race("One row through cat", runners, None, rounds=10 * bench.rounds)
    bench.target(times, "script_as, from a new psql", "the pipe", 0.5)
    bench.target(times, "script_as, in an open session", "the pipe", 1 / 1.3)
