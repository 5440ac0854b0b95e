"""The options that `job` and `worker` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoperator.cli.options import Url, option
from stoperator.errors import InvalidOption

if TYPE_CHECKING:
    from stoperator.jobs.definition import JobDefinition
    from stoperator.jobs.host import JobHost

# A database that has vanished, as in a failover, is given up after a minute. The system would wait for hours.
_KEEPALIVES = {
    "connect_timeout": 30, "keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3,
}  # fmt: skip

JobName = Annotated[str, typer.Argument(metavar="JOB", help="Its name, or project.name.")]
JobNameOrFile = Annotated[
    str, typer.Argument(metavar="JOB|FILE", help="A stored job's name, or a .toml file.")
]
JobParameters = Annotated[
    list[str] | None, option("NAME=VALUE", "For this run. Repeatable.", "--parameter", "--param", "-p")
]


@dataclass
class HostOptions:
    """Where this machine runs jobs, and what it grants them."""

    placement: Annotated[str | None, option("WHERE", "Where operator tasks run, as for `run`.")] = None
    network: Annotated[
        bool, typer.Option("--network", help="Allow the network to tasks that ask for it.")
    ] = False
    read_folder: Annotated[list[str] | None, option("DIR", "Likewise, reading this folder. Repeatable.")] = (
        None
    )
    write_folder: Annotated[list[str] | None, option("DIR", "Likewise, writing.")] = None
    secret: Annotated[list[str] | None, option("NAME", "Likewise, this environment variable.")] = None
    url: Url = None

    def host(self) -> "JobHost":
        from psycopg.conninfo import conninfo_to_dict

        from stoperator.admin.url import database_url
        from stoperator.cli.session import session
        from stoperator.db.connection import open_connection
        from stoperator.jobs.grants import Grants
        from stoperator.jobs.host import JobHost
        from stoperator.placement.choose import placement_named

        address = database_url(self.url)
        grants = Grants.of(self.network, self.read_folder or (), self.write_folder or (), self.secret or ())
        # A missing folder or secret shows now, and not at the task that needs it.
        grants.for_script()
        # So does a database that cannot be used.
        with session(address):
            pass
        connect = partial(open_connection, address, **_KEEPALIVES | conninfo_to_dict(address))
        placement = None if self.placement is None else placement_named(self.placement, connect)
        return JobHost(connect, placement, grants.resolved())


def with_host_options(without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags of HostOptions, after its own. It gets them as its first argument."""
    flags = [flag for flag in inspect.signature(HostOptions).parameters.values() if flag.name != without]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def gathering(**given: Any) -> None:
            options = HostOptions(**{flag.name: given.pop(flag.name) for flag in flags})
            command(options, **given)

        _, *own = inspect.signature(command).parameters.values()
        gathering.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
        return gathering

    return decorate


def parameters_of(written: list[str] | None) -> dict[str, str]:
    if odd := [item for item in written or [] if "=" not in item]:
        raise InvalidOption(f"the parameter {odd[0]!r} has no value", hint="Write it as NAME=VALUE.")
    return dict(item.split("=", 1) for item in written or [])


def is_file(name_or_file: str) -> bool:
    return name_or_file.lower().endswith(".toml") or "/" in name_or_file


def definition_named(host: "JobHost", name_or_file: str) -> "JobDefinition":
    from stoperator.jobs import catalog
    from stoperator.jobs.parser import read_job

    if is_file(name_or_file):
        return read_job(Path(name_or_file))
    with host.session() as connection:
        return catalog.named(connection, name_or_file)
