"""What this machine lets a job's tasks have: the network, folders and secrets.

Whoever has the rights of a job's owner can rewrite the job in the catalog, so its `auth` and `load` are only requests.
This machine grants what the job asked for when it was created here, and what the runner is told to grant.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stoperator.checks import FilePath
from stoperator.db.call import exported_secrets, granted
from stoperator.engine.plan import Access
from stoperator.errors import PermissionDenied

_OPTIONS = ("--network", "--read-folder", "--write-folder", "--secret")


@dataclass(frozen=True)
class Grants:
    network: bool = False
    # Folders, or the files that load tasks read.
    read_folders: tuple[str, ...] = ()
    write_folders: tuple[str, ...] = ()
    # The names of environment variables.
    secrets: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        network: bool = False,
        read_folders: Iterable[FilePath] = (),
        write_folders: Iterable[FilePath] = (),
        secrets: Iterable[str] = (),
    ) -> Grants:
        def absolute(paths: Iterable[FilePath]) -> tuple[str, ...]:
            return tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)

        return cls(network, absolute(read_folders), absolute(write_folders), tuple(secrets))

    def __or__(self, other: Grants) -> Grants:
        return Grants(
            self.network or other.network,
            self.read_folders + other.read_folders,
            self.write_folders + other.write_folders,
            self.secrets + other.secrets,
        )

    def resolved(self) -> Grants:
        """A grant is resolved when it is made, so that no link that a script plants later can widen it."""
        read, write = (
            tuple(map(os.path.realpath, paths)) for paths in (self.read_folders, self.write_folders)
        )
        return Grants(self.network, read, write, self.secrets)

    def lacking(self, asked: Grants) -> Grants:
        """What these do not cover."""
        asked = asked.resolved()
        readable = self.read_folders + self.write_folders
        return Grants(
            asked.network and not self.network,
            tuple(path for path in asked.read_folders if not _is_within(path, readable)),
            tuple(path for path in asked.write_folders if not _is_within(path, self.write_folders)),
            tuple(name for name in asked.secrets if name not in self.secrets),
        )

    def spelled(self, kinds: tuple[str, str, str, str] = _OPTIONS) -> list[str]:
        """Each grant once, after the words for its kind: by default, as the options that would grant it."""
        network, reading, writing, secret = kinds
        listed = ((reading, self.read_folders), (writing, self.write_folders), (secret, self.secrets))
        named = [f"{words} {name}" for words, names in listed for name in dict.fromkeys(names)]
        return [network] * self.network + named

    def require(self, asked: Grants, asker: str = "the task") -> None:
        if lacking := self.lacking(asked).spelled():
            raise PermissionDenied(
                f"{asker} asks for more than this machine has granted the job: {', '.join(lacking)}",
                hint="If that is as it should be, pass those options to `stoperator job run` or `stoperator worker`,"
                " or create the job again from its file on this machine.",
            )

    def for_call(self, stored: Access) -> Access:
        """A SQL call's authorization is only a request too. Gives what it asks for, with the secrets' values."""
        asked = Grants(stored.network, stored.read_folders, stored.write_folders, tuple(stored.secrets))
        if lacking := self.lacking(asked).spelled():
            raise PermissionDenied(
                f"the authorization asks for more than the worker's machine grants: {', '.join(lacking)}",
                hint="If that is as it should be, start `stoperator worker` with those options.",
            )
        return asked.for_script()

    def for_script(self) -> Access:
        """With the secrets' values, and with the folders known to exist."""
        return granted(self.network, self.read_folders, self.write_folders, exported_secrets(self.secrets))


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)
