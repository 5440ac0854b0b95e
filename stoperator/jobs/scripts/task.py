"""One run of a script task: what the runner asks for, and what it gets back.

`execution.run_script` runs it, and `arguments` reads a script's argparse arguments.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from stoperator.db.names import TableName
from stoperator.db.rows import WrittenTable
from stoperator.engine.plan import Access


@dataclass(frozen=True)
class ScriptSpec:
    # A name among `files`, whose ending picks the language: .py, .R, .scala or .sh.
    script: str | None = None
    # Shell, in place of the usual way to start `script`. One of the two is needed.
    command: str | None = None
    # By file name. The script finds them in its working folder.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # Each reaches the script as one argument, whatever it holds.
    args: Sequence[str] = ()
    # Each reaches the script as the variable STO_PARAM_<NAME IN CAPITALS>.
    parameters: Mapping[str, str] = field(default_factory=dict)

    # By the name that the script uses: a table or a query without placeholders, under the connection's search_path.
    inputs: Mapping[str, str] = field(default_factory=dict)
    into: TableName | None = None
    # The output's columns, as the operator's `returns` spells them. `*` stands for those of `columns_from`.
    returns: str | None = None
    # The input whose columns the output copies. With neither this nor `returns`, they are inferred.
    columns_from: str | None = None
    missing_columns: Literal["error", "null"] = "error"
    # For a script that has its rows on stdin and stdout.
    delimiter: str | None = None
    quotechar: str | None = None

    # The job's schema.
    project: str = "public"
    # Whether DataStar's calls may go beyond `inputs` and `into`. Allow reading to roles that may run sources,
    # and writing to those that may run targets: otherwise a transformation could act as either.
    reads_any_table: bool = False
    writes_any_table: bool = False

    # Seconds. None, here and in the next two, leaves the operator's default.
    timeout: float | None = None
    memory_limit: str | None = None
    cores: int | None = None
    access: Access = field(default_factory=Access)
    # A named environment, or else the text of a requirements.txt, which makes one without a name.
    environment: str | None = None
    requirements: str | None = None
    tags: Sequence[str] = ()

    # Existing host folders, which the script has as ./project and /tmp. None gives it an empty one of its own.
    # The script may leave anything there, such as links and pipes, so follow nothing in them.
    project_folder: Path | None = None
    tmp_folder: Path | None = None
    # For a preview: at most this many rows of each table that the script reads. A declared column
    # that it does not produce is then NULL, so that the preview can show the difference.
    sample_rows: int | None = None
    # Also for a preview: the project's tables that temporary ones of the same names stand in for.
    stand_ins: Collection[str] = ()


class Logs(NamedTuple):
    """Both ends of each, without secrets. The run log has them too, as `stdout` and `stderr` of sto.instances."""

    run_id: str
    stdout: str
    stderr: str


@dataclass(frozen=True)
class ScriptResult:
    logs: Logs
    # `into` if the task has one, and whatever DataStar's write_table wrote.
    tables: list[WrittenTable]
