"""One call of the operator, as any placement takes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from psycopg import sql

from stoperator.checks import FilePath
from stoperator.engine.plan import Access, Replay
from stoperator.errors import InvalidOption


@dataclass(frozen=True)
class Call:
    source: str | None
    # None if the option `function` names a function in its place.
    command: str | None
    # The SQL functions' named options. None leaves the default.
    options: Mapping[str, object] = field(default_factory=dict)
    # Shipped for this run alone, by file name, byte for byte.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # Further folders that hold the shipped files, where the script runs on the caller's own machine.
    folders: tuple[str, ...] = ()
    # What the script may reach, where it runs on the caller's own machine.
    access: Access = field(default_factory=Access)
    replay: Replay | None = None
    # Whatever must live as long as the call, so that the temporary tables that it reads are not dropped.
    held: object = None

    @property
    def label(self) -> str:
        """The command, or the function's name."""
        return self.command or str(self.options.get("function")).rpartition(":")[2]

    def with_options(self, **options: object) -> Call:
        return replace(self, options={**self.options, **options})

    def arguments(self) -> sql.Composable:
        """The source, command and options as SQL literals."""
        named = [
            sql.SQL("{} => {}").format(
                sql.Identifier(name),
                json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value,
            )
            for name, value in self.options.items()
            if value is not None
        ]
        return sql.SQL(", ").join([sql.Literal(self.source), sql.Literal(self.command), *named])


def granted(
    network: bool, read: Iterable[FilePath], write: Iterable[FilePath], secrets: Mapping[str, str]
) -> Access:
    """What a user allows a script on their own machine."""

    def folders(paths: Iterable[FilePath]) -> tuple[str, ...]:
        absolute = tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)
        if missing := [path for path in absolute if not os.path.isdir(path)]:
            raise InvalidOption(f"there is no folder {missing[0]}", hint="Create it, or correct the path.")
        return absolute

    if not all(str(name).isidentifier() and isinstance(value, str) for name, value in secrets.items()):
        raise InvalidOption("each secret must be a string, named as an environment variable")
    return Access(network, folders(read), folders(write), dict(secrets))


def exported_secrets(names: Iterable[str]) -> dict[str, str]:
    """The values of these environment variables."""
    try:
        return {name: os.environ[name] for name in names}
    except KeyError as unset:
        raise InvalidOption(
            f"the secret {unset.args[0]} is not set on this machine",
            hint="Export it as an environment variable. A stored secret never leaves the database's host.",
        ) from None
