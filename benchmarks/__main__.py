"""Times stoperator and its peers in turns, checks that their results are equal, and prints the ratios.

    make bench
    python -m benchmarks [NAME ...] [--scale 0.1] [--rounds 3] [--url URL]

Exits 1 if a target is missed. docs/performance.md explains the figures.
"""

import argparse
import os
from functools import partial

from benchmarks import (
    cluster,
    console,
    features,
    functions,
    interfaces,
    lines,
    refresh,
    run_log,
    script_task,
    shapes,
    spread,
    tables,
    transfer,
    worker,
)
from benchmarks.bench import Bench
from stoperator.admin.url import database_url

BENCHMARKS = {
    "stream": lines.stream,
    "one-row": lines.one_row,
    "batches": partial(tables.tables, names=list(tables.SHAPES)[:3]),
    "types": partial(tables.tables, names=list(tables.SHAPES)[3:]),
    "downloads": tables.downloads,
    "spread": spread.spread,
    "fits": functions.fits,
    "regressions": functions.regressions,
    "scoring": functions.scoring,
    "small-groups": functions.small_groups,
    "model": functions.model,
    "refresh": refresh.changed_groups,
    "refresh-unchanged": refresh.nothing_changed,
    "transfer": transfer.transfer,
    "script-task": script_task.script_task,
    "interfaces": interfaces.interfaces,
    "features": features.features,
    "options": shapes.options,
    "inputs": shapes.inputs,
    "columns": shapes.columns,
    "growth": shapes.growth,
    "function-growth": tables.growth,
    "run-log": run_log.run_log,
    "console": console.console,
    "dask": cluster.dask,
    "worker": worker.worker,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of rows and groups")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--url", help="a superuser's; default: STOPERATOR_URL, else the embedded server")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    # The first would make the peers' line scripts three times slower.
    for name in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    with Bench(database_url(arguments.url), arguments.scale, arguments.rounds) as bench:
        for name in arguments.names or BENCHMARKS:
            BENCHMARKS[name](bench)
    raise SystemExit(1 if bench.misses else 0)


if __name__ == "__main__":
    main()
