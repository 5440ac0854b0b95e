"""Each kind of task does its work and gives its tables, unpublished. A job task is the runner's own affair."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from stoperator.db.rows import WrittenTable
from stoperator.jobs.kinds import load, operator, script, sql
from stoperator.jobs.step import Step

WORK: dict[str, Callable[[Step], AbstractContextManager[Sequence[WrittenTable]]]] = {
    "sql": sql.work,
    "load": load.work,
    "operator": operator.work,
    "script": script.work,
}
