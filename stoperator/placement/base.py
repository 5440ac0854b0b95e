"""What every placement provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from stoperator.db.call import Call
from stoperator.db.connection import Connection
from stoperator.db.read_only import Consume
from stoperator.db.rows import Rows
from stoperator.errors import PartitionsSkipped


@dataclass(frozen=True)
class Progress:
    rows_in: int
    rows_out: int
    instances_done: int
    # None until the source has been read to its end.
    instances: int | None


@dataclass(frozen=True)
class Outcome:
    run_id: str
    rows: int
    # The engine's, if it skipped failed instances.
    warning: PartitionsSkipped | None
    # The end of it. Only a placement that runs the engine in this process has it at hand.
    stderr: str = ""
    # What `run` tells a refresh: how many AMPs there were, and the keys of the instances that failed.
    amps: int = 1
    skipped: Sequence[list[str | None] | None] = ()


OnProgress = Callable[[Progress], None]


class Placement(Protocol):
    name: str
    # Whether PostgreSQL starts the scripts. Then a call can be part of a query or a view, may name a stored
    # authorization, and has its warning as a notice. Otherwise the call itself grants what its script may reach.
    runs_in_database: bool

    def run_into(
        self,
        connection: Connection,
        target: str,
        call: Call,
        on_progress: OnProgress | None = None,
    ) -> Outcome:
        """Do what `sto.script_into` does. `target` is a table name as SQL spells it."""

    def run(
        self,
        connection: Connection,
        call: Call,
        store: Callable[[Rows], int],
        on_progress: OnProgress | None = None,
    ) -> Outcome:
        """Like `run_into`, but gives the output to `store`, in a transaction whose writes the source does not see."""

    def read(
        self, connection: Connection, call: Call, consume: Consume, on_progress: OnProgress | None = None
    ) -> Outcome:
        """Gives the output to `consume`, in one or more parts, and writes no table. The run may fail after a part."""
