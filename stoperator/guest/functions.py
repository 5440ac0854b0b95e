"""Runs a shipped function over one instance after another."""

from __future__ import annotations

import linecache
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import pandas as pd

from . import channel, inference
from .channel import Refusal
from .reading import Reader, readers
from .results import result_of
from .writing import Writer

Function = Callable[[Any], Any]


def _rows(reader: Reader) -> Iterator[pd.Series[Any]]:
    # As objects, or a float beside it would round a large integer.
    return (row for chunk in reader for _, row in chunk.astype(object).iterrows())


# What the function is called with, for one instance.
_ARGUMENTS: dict[str, Callable[[Reader], Iterable[Any]]] = {
    "groups": lambda reader: [reader.read()],
    "batches": iter,
    "rows": _rows,
    "partitions": lambda reader: [reader],
}


def main(job: dict[str, Any], pickled: bytes, source: BinaryIO, sink: BinaryIO) -> None:
    """`job` has the mode, the chunk size, the function's Python and source, and whether to infer."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _cache_sources(job["sources"])
    with source, sink:
        columns, _ = channel.read_frame(source) or sys.exit()
        writer = Writer(sink, columns["output"])
        function = None
        for reader in readers(source, columns["input"], job["chunk_size"], writer.flush):
            outcome: Any = True
            try:
                function = function or _load(pickled, job["python"])
                _serve(job, function, reader, writer, columns["input"])
            except Refusal as refusal:
                outcome = refusal.outcome
            except Exception as error:
                outcome = _report(error)
            sys.stdout.flush()
            sys.stderr.flush()
            os.write(2, channel.END_OF_LOG)
            writer.end_instance(outcome)
            if outcome is not True:
                writer.flush()
    # Every result has been sent, and unloading pandas takes a tenth of a second.
    os._exit(0)


def _cache_sources(sources: dict[str, dict[int, str]]) -> None:
    """For tracebacks and warnings. With no time of change, Python never looks for the file itself."""
    for file, known in sources.items():
        lines = [known.get(number, "\n") for number in range(1, max(known, default=0) + 1)]
        linecache.cache[file] = (0, None, lines, file)


def _serve(
    job: dict[str, Any], function: Function, reader: Reader, writer: Writer, columns: list[Any]
) -> None:
    is_columnwise = job["mode"] == "batches"
    for given in _ARGUMENTS[job["mode"]](reader):
        if not job["infers"]:
            writer.add(result_of(function(given), writer.names, is_columnwise))
        elif (result := result_of(function(given.copy()), None, is_columnwise)) is not None:
            writer.add(inference.describe(result, given, columns))


def _load(pickled: bytes, python: str) -> Function:
    ours = sysconfig.get_python_version()
    if ours != python:
        raise Refusal(
            "FunctionUnavailable",
            f"the function was written under Python {python}, and would run under Python {ours}",
            f"Call it from Python {ours}, or name an environment that has Python {python}, or use client placement.",
        )
    try:
        function: Function = pickle.loads(pickled)
    except Exception as error:
        raise Refusal(
            "FunctionUnavailable",
            f"the function cannot be loaded where it runs: {type(error).__name__}: {error}",
            f"Install the libraries that it uses there, in the same versions. pandas there is {pd.__version__}.",
        ) from None
    return function


def _report(error: Exception) -> dict[str, Any]:
    frames = error.__traceback__
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames or error.__traceback__)
    summary = traceback.format_exception_only(error)[0].strip()
    return {"kind": "ScriptFailed", "message": f"the function raised {summary}", "hint": None}
