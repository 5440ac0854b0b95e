"""A job's script that reads and writes a whole table, against the same script on pandas' SQL functions and on ADBC."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.bench import Bench, Runners
from benchmarks.shapes import with_peak_memory

SCRIPT = """
{connect}
sales = {read}
sales = sales.assign(score=sales.score * 2 + 1, label=sales.label.str.upper())
{write}
"""
WAYS = {
    "task": {
        "connect": "from domomagic import *",
        "read": "read_dataframe()",
        "write": "write_dataframe(sales)",
    },
    "ADBC": {
        "connect": "import sys\nfrom benchmarks import adbc",
        "read": "adbc.read(sys.argv[1], 'sales')",
        "write": "adbc.write(sys.argv[1], sales)",
    },
    "pandas": {
        "connect": "import sys, pandas, psycopg, sqlalchemy\n"
        "engine = sqlalchemy.create_engine('postgresql+psycopg://', creator=lambda: psycopg.connect(sys.argv[1]))",
        "read": "pandas.read_sql('SELECT * FROM sales', engine)",
        "write": "sales.to_sql('result', engine, index=False)",
    },
}
JOB = """
name = "score"
[[task]]
name = "score"
script = "task.py"
inputs = {{ sales = "{source}" }}
into = "result"
"""


def script_task(bench: Bench) -> None:
    """Each is a command of its own, so each pays for starting Python and importing pandas."""
    rows = bench.scaled(2_000_000)
    with TemporaryDirectory() as scratch:
        Path(scratch, "task.py").write_text(SCRIPT.format(**WAYS["task"]))
        job = Path(scratch, "job.toml")

        def command(*words: str) -> list[str]:
            return [sys.executable, "-m", "stoperator", "job", *words, "--url", bench.url]

        def create(source: str) -> None:
            job.write_text(JOB.format(source=source))
            _run(command("create", str(job), "--replace"))

        create(bench.sales)
        runners: Runners = {
            "stoperator job run": partial(_run, command("run", "score")),
            **{
                peer: partial(_run, [sys.executable, "-c", SCRIPT.format(**WAYS[peer]), bench.url])
                for peer in ("ADBC", "pandas")
            },
        }
        digest = partial(bench.digest, row="(id, store, day, score, price::numeric(12, 2), label)")
        times = bench.race(f"{rows:,} rows read and written by a script", runners, digest)
        bench.target(times, "stoperator job run", "pandas", 5)
        bench.target(times, "stoperator job run", "ADBC", 1 / 1.5)
        for count in (rows // 10, rows):
            create(f"SELECT * FROM {bench.sales} LIMIT {count}")
            runner = psutil.Popen(command("run", "score"), stdout=subprocess.DEVNULL)
            _, peak = with_peak_memory(runner.wait, [runner])
            bench.db.execute("DROP TABLE result")
            print(f"  The runner's memory with {count:,} rows: {peak / 1e6:.0f} MB at the peak")


def _run(command: list[str]) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=Path(__file__).parent.parent)
