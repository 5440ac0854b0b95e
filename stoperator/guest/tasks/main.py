"""Runs a Python script as `python3 SCRIPT ARGUMENTS` would, with data_snake's INPUT_DATA and OUTPUT_DATA."""

import os
import sys
import traceback
from pathlib import Path
from types import ModuleType, TracebackType


def main() -> None:
    del sys.argv[0]
    script = ModuleType("__main__")
    script.__file__ = path = os.path.abspath(sys.argv[0])
    sys.modules["__main__"], sys.path[0], sys.excepthook = script, os.getcwd(), _report
    # The log of a script that is killed must be whole.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    source = Path(path).read_bytes()
    code = compile(source, path, "exec", dont_inherit=True)
    if b"INPUT_DATA" in source and os.environ["STO_INPUT_COUNT"] == "1":
        from .domomagic import read_dataframe

        vars(script)["INPUT_DATA"] = read_dataframe()
    try:
        exec(code, vars(script))
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    if (output := vars(script).get("OUTPUT_DATA")) is not None:
        from .domomagic import write_dataframe

        write_dataframe(output)


def _report(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Without our own frames."""
    report = traceback.TracebackException(kind, error, frames)
    ours = str(Path(__file__).parents[2])
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    print(*report.format(), sep="", end="", file=sys.stderr)
