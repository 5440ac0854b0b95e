"""Where a call's processor time goes, and what that would give on a larger machine. The last is a calculation."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import psutil

from benchmarks.bench import Bench
from benchmarks.shapes import engine_processes
from benchmarks.tables import SHAPES, into_result, table_of
from stoperator import Script, create_context

CORES = 16
# The default of max_parallel_workers.
CONNECTIONS = 8


def _seconds(processes: Iterable[psutil.Process], with_ended_children: bool = False) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[: 4 if with_ended_children else 2])
    return total


def _report(bench: Bench, title: str, call: Callable[[], object], caller: psutil.Process) -> None:
    def so_far() -> dict[str, float]:
        # The further connections and the scripts have ended by now, so their parents have their times.
        time.sleep(0.3)
        engine = max(engine_processes(bench), key=lambda process: len(process.parents()))
        scripts = _seconds([engine, *engine.children(recursive=True)], True) - _seconds([engine])
        export = _seconds([caller.parent()], True) - _seconds([caller.parent()])
        return {"export": export, "engine": _seconds([engine]), "AMPs": scripts, "load": _seconds([caller])}

    rounds = []
    for _ in range(bench.rounds + 1):
        before = so_far() if rounds else {}
        call()
        rounds.append({name: seconds - before.get(name, 0) for name, seconds in so_far().items()})
        bench.db.execute("DROP TABLE result")
    used = min(rounds[1:], key=lambda seconds: sum(seconds.values()))
    limits = used | {"export": used["export"] / CONNECTIONS, "AMPs": used["AMPs"] / CORES}
    limits["all cores"] = sum(used.values()) / CORES
    limit = max(limits, key=limits.__getitem__)
    shares = ", ".join(f"{name} {seconds:.2f}" for name, seconds in used.items())
    print(
        f"  {title:<16}{shares}; on {CORES} cores at least {limits[limit]:.2f} s, by the {limit}", flush=True
    )


def spread(bench: Bench) -> None:
    print("\nSeconds of processor time in server placement, from Python")
    with create_context(bench.url) as context:
        caller = psutil.Process(context.execute("SELECT pg_backend_pid()").scalar())
        for name in list(SHAPES)[:3]:
            shape = SHAPES[name]
            data = context.DataFrame(table_of(bench, name, shape))
            _report(bench, name, partial(into_result, data, shape.in_pandas, shape.returns), caller)
        script = Script(context.DataFrame(bench.sales), script_command="python3 score.py", returns="*")
        _report(bench, "the line script", partial(script.execute_script, into="result"), caller)
