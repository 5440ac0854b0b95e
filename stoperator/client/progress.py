"""A progress bar for runs that take a while, in a terminal or a notebook."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from stoperator.placement.call import Progress

# Quicker runs show nothing.
DELAY_SECONDS = 0.5


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[Progress], None] | None]:
    """Yield an `on_progress` callback, or None where nobody would see the bar."""
    console = Console(stderr=True)
    # rich draws in a notebook through ipywidgets.
    visible = (
        find_spec("ipywidgets") if console.is_jupyter else console.is_interactive and console.file.isatty()
    )
    if not visible:
        yield None
        return
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=24)),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.fields[counts]}"),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("".join(c if c.isprintable() else " " for c in label), total=None, counts="")

    def on_progress(progress: Progress) -> None:
        bar.update(
            task, completed=progress.instances_done, total=progress.instances, counts=_counts(progress)
        )

    delayed_start = threading.Timer(DELAY_SECONDS, bar.start)
    delayed_start.start()
    try:
        yield on_progress
    finally:
        delayed_start.cancel()
        delayed_start.join()
        if bar.live.is_started:
            bar.stop()


def _counts(progress: Progress) -> str:
    done = f"{progress.instances_done:,}" + ("" if progress.instances is None else f"/{progress.instances:,}")
    return f"{done} done, {progress.rows_in:,} rows in, {progress.rows_out:,} out"
