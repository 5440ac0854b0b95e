"""A plan, as sto._admit writes it: what the caller asked for, and what it is allowed."""

from __future__ import annotations

import hashlib
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stoperator.engine import host
from stoperator.errors import EngineUnavailable, Error, LimitExceeded

if TYPE_CHECKING:
    from stoperator.guest.codec.types import TypedColumn

VERSION = 1
# On a small machine, the default for total_amps and runs_per_role.
_FEWEST_AT_ONCE = 8
# About what Python takes with pandas and some rows.
_USUAL_SCRIPT_MEMORY = 256 << 20
# Whatever else a request holds is an option of the call, which the run log keeps for a replay.
_NOT_OPTIONS = {
    # The record has these under names of their own.
    "command", "source", "tags", "amps", "settings", "options", "wire",
    # And these are worked out from the call.
    "keys", "distribution", "input", "inputs", "output", "memory", "by_copy", "is_partial", "key_columns",
    "encoding", "has_parts",
}  # fmt: skip


@dataclass(frozen=True)
class PlanColumn:
    name: str
    type: str
    # The type under any domains.
    base: str
    kind: str
    length: int | None
    # For the kind "dates", as sto._dates_in gives it.
    dates: Any = None
    # The type as the codec knows it.
    form: str = "text"

    @property
    def typed(self) -> TypedColumn:
        # Late, since a client that only plans has no need of Arrow.
        from stoperator.guest.codec.types import TypedColumn

        return TypedColumn(self.name, self.type, self.form, self.dates)


@dataclass(frozen=True)
class NamedInput:
    name: str
    # Otherwise it is a cogroup input.
    is_broadcast: bool
    columns: list[PlanColumn]


@dataclass(frozen=True)
class Wire:
    delimiter: str = "\t"
    quotechar: str | None = None
    charset: str = "utf-8"
    dialect: str = "postgresql"

    @property
    def codec(self) -> str:
        return {"utf-8": "utf-8", "latin": "latin-1", "utf-16": "utf-16-le"}[self.charset]


@dataclass(frozen=True)
class File:
    # None for a file that is shipped with the call.
    schema: str | None
    name: str
    checksum: str
    # Where its content is on this host, if not in the run's cache.
    path: Path | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Limits:
    timeout: float
    memory: int
    processes: int
    scratch: int
    # None leaves it to the free space on the disk.
    spool: int | None
    line: int
    stderr: int
    retention: float


class Total(NamedTuple):
    limit: int
    # The part of it for scripts that start while their source is still being read.
    early_limit: int
    # By the administrator.
    is_set: bool


@dataclass(frozen=True)
class Totals:
    """The limits on all of a server's runs together, as one run's database has them."""

    amps: Total
    memory: Total
    runs_per_role: Total
    queue_timeout: float
    # What is set aside for each of the run's AMPs before its script has been measured.
    reserved_memory: int


@dataclass(frozen=True)
class Access:
    """What a script may reach beyond the default confinement."""

    network: bool = False
    read_folders: tuple[str, ...] = ()
    write_folders: tuple[str, ...] = ()
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Environment:
    """Two are equal if their pins are."""

    name: str = field(compare=False)
    # Such as 3.12.
    python: str
    # One a line, without comments.
    requirements: str = field(compare=False)
    # None until the requirements are resolved.
    pins: str | None
    # What its build may use besides the network.
    access: Access = field(compare=False)

    @property
    def options(self) -> list[str]:
        """The requirements that are options for the installer, such as an index."""
        return [line for line in self.requirements.split("\n") if line.startswith("-")]

    @property
    def lock(self) -> str | None:
        return self.pins and hashlib.sha256(self.pins.encode()).hexdigest()


@dataclass(frozen=True)
class Replay:
    """A run of one instance. The planner keeps a partition's rows; the engine keeps an AMP's."""

    amp: int | None
    # Where to leave the instance's input, files and command.
    keep: Path | None


@dataclass(frozen=True)
class Slots:
    """A cluster's room for AMPs. Each slot is one core."""

    count: int
    # That of the smallest.
    memory: int


@dataclass(frozen=True)
class Shared:
    """Host folders that outlive the run. The script has them as ./project and /tmp."""

    project: Path
    tmp: Path


@dataclass(frozen=True)
class Plan:
    run_id: str
    command: str
    # The name of a protocol. `protocols.for_plan` gives its behaviour.
    protocol: str
    distribution: str
    keys: list[str]
    amps: int
    # For the numerical libraries of each instance.
    threads: int
    skips_failures: bool
    start: str
    # The database and the role, which never share a warm interpreter with others.
    owner: tuple[str, str]
    wire: Wire
    input: list[PlanColumn]
    output: list[PlanColumn]
    files: list[File]
    # The file path, as (folder name, schema).
    folders: list[tuple[str, str]]
    limits: Limits
    access: Access
    # Whether the caller could run programs on this host anyway.
    trusted: bool
    # A limit that only the engine can check, because it depends on the machine.
    refusal: Error | None
    # What the run record says about the call.
    description: dict[str, Any]
    inputs: tuple[NamedInput, ...] = ()
    # A test's run is not logged, so its errors must not point to the run log.
    is_logged: bool = True
    # A refresh runs only some of the keys. It is no error if all of those fail, or give no rows.
    is_partial: bool = False
    replay: Replay | None = None
    environment: Environment | None = None
    shared: Shared | None = None
    instance_timeout: float | None = None
    # None for an engine outside the server.
    totals: Totals | None = None
    # Whether the processes that a command leaves behind may still print. The executor sets it from the protocol.
    awaits_output: bool = True
    # The file and the name of the Python function that runs in place of a command.
    function: tuple[str, str] | None = None
    # The positions in `input` of those partition keys that are columns.
    key_columns: tuple[int, ...] = ()
    # The database's.
    encoding: str = "UTF8"

    @cached_property
    def typed_input(self) -> list[TypedColumn]:
        return [column.typed for column in self.input]

    @cached_property
    def typed_output(self) -> list[TypedColumn]:
        """Empty if a function's results are to decide it."""
        return [column.typed for column in self.output]

    @property
    def has_doubts(self) -> bool:
        """Whether PostgreSQL must try some values before they are loaded. sto._settle_doubts asks the same."""
        return self.protocol == "frames" and self.skips_failures

    @property
    def prefix(self) -> str | None:
        """The type of the field that the export puts before each row."""
        return {"hash": "integer", "partition": "text"}.get(self.distribution)

    @classmethod
    def from_json(cls, plan: dict[str, Any], slots: Slots | None = None) -> Plan:
        if plan["version"] != VERSION:
            raise EngineUnavailable(
                "the database and the engine are of different stoperator versions",
                hint="Run stoperator install.",
            )
        request = plan["request"]
        amps = int(request["amps"] or min(slots.count if slots else host.cores(), plan["limits"]["amps"]))
        granted = plan.get("authorization")
        return cls(
            run_id=plan["run_id"],
            command=request["command"],
            protocol=request["protocol"],
            distribution=request["distribution"],
            keys=request["keys"],
            amps=amps,
            threads=1 if slots else max(host.cores() // amps, 1),
            skips_failures=request["on_error"] == "skip",
            start=request["start"],
            owner=(plan["database"], plan["role"]),
            wire=Wire(**request["wire"]),
            input=columns_of(request["input"]),
            inputs=tuple(
                NamedInput(named["name"], named["kind"] == "broadcast", columns_of(named["columns"]))
                for named in request["inputs"]
            ),
            output=columns_of(request["output"]),
            files=[File(**file) for file in plan["files"]],
            folders=[(entry["folder"], entry["schema"]) for entry in plan["folders"]],
            limits=_limits(plan, amps, slots),
            access=_access(granted) if granted else Access(),
            trusted=plan["trusted"],
            refusal=_refusal(plan),
            description=_description(plan, amps),
            is_partial=request["is_partial"],
            environment=_environment(plan),
            instance_timeout=request["instance_timeout"],
            totals=None if plan.get("is_client") else _totals(plan, amps),
            function=request["function"].rpartition(":")[::2] if request.get("function") else None,
            key_columns=tuple(request.get("key_columns", ())),
            encoding=request.get("encoding", "UTF8"),
        )


def columns_of(listed: list[dict[str, Any]]) -> list[PlanColumn]:
    return [
        PlanColumn(
            c["name"], c["type"], c["base"], c["kind"], c["length"], c.get("dates"), c.get("form", "text")
        )
        for c in listed
    ]


def _access(granted: dict[str, Any]) -> Access:
    return Access(
        granted["network"],
        tuple(granted["read_folders"]),
        tuple(granted["write_folders"]),
        granted["secrets"],
    )


def _environment(plan: dict[str, Any]) -> Environment | None:
    if (stored := plan["environment"]) is None:
        return None
    granted = plan.get("builds", {}).get("authorization")
    return Environment(
        name=stored["name"],
        python=stored["python"] or sysconfig.get_python_version(),
        requirements=stored["requirements"],
        pins=stored["pins"],
        access=_access(granted) if granted else Access(),
    )


def _memory_for_scripts() -> int:
    """Half of the machine, which leaves PostgreSQL room."""
    return host.memory() // 2


def _refusal(plan: dict[str, Any]) -> Error | None:
    if (
        plan["trusted"]
        or plan["limits"]["memory"]
        or (plan["request"]["memory"] or 0) <= _memory_for_scripts()
    ):
        return None
    return LimitExceeded(
        f"the call asks for more than the memory limit of {host.size(_memory_for_scripts())}",
        hint="Ask for less, or ask an administrator for an authorization with a higher limit.",
    )


def _limits(plan: dict[str, Any], amps: int, slots: Slots | None) -> Limits:
    limits, request = plan["limits"], plan["request"]
    # Less than 512 MiB would not load pandas.
    share = max(slots.memory // 2 if slots else _memory_for_scripts() // amps, 512 << 20)
    return Limits(
        timeout=float(request["timeout"] or limits["timeout"]),
        memory=int(request["memory"] or limits["memory"] or share),
        processes=int(limits["processes"]),
        scratch=int(limits["scratch"] or share // 2),
        spool=limits["spool"] and int(limits["spool"]),
        line=int(limits["line"]),
        stderr=int(limits["stderr"]),
        retention=float(limits["retention"]),
    )


def _totals(plan: dict[str, Any], amps: int) -> Totals:
    limits = plan["limits"]

    def total(name: str, default: int, default_early: int | None = None) -> Total:
        if limit := int(limits[name] or 0):
            return Total(limit, limit // 2, True)
        return Total(default, default_early or default // 2, False)

    # Scripts also wait for disks and networks, so there are more AMPs than cores.
    usual_amps = max(4 * host.cores(), _FEWEST_AT_ONCE)
    # By default a call has room for all that it was allowed, and leaves room for others.
    early_amps = max(usual_amps // 2, amps)
    instance_memory = int(plan["request"]["memory"] or limits["memory"] or 0)
    memory = total("total_memory", max(_memory_for_scripts(), instance_memory))
    return Totals(
        amps=total("total_amps", early_amps + usual_amps // 2, early_amps),
        memory=memory,
        runs_per_role=total("runs_per_role", max(usual_amps // 2, _FEWEST_AT_ONCE)),
        queue_timeout=float(limits["queue_timeout"]),
        reserved_memory=min(
            instance_memory or _USUAL_SCRIPT_MEMORY,
            memory.limit if memory.is_set else memory.early_limit // amps,
        ),
    )


def _description(plan: dict[str, Any], amps: int) -> dict[str, Any]:
    request = plan["request"]
    options = {name: value for name, value in request.items() if name not in _NOT_OPTIONS}
    return {
        "role": plan["role"],
        "backend_pid": plan["backend_pid"],
        "command": request["command"],
        "source": request["source"],
        "tags": [str(tag) for tag in request["tags"]],
        "amps": amps,
        "files": plan["files"],
        "options": request["options"] | request["wire"] | options,
        "settings": request["settings"],
    }
