"""A placement by its name, or the one that a database calls for."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from stoperator.checks import require_unix
from stoperator.db.connection import Connect, Connection
from stoperator.db.installation import has_engine
from stoperator.errors import Error, InvalidOption, SetupError, translated_errors
from stoperator.placement.base import Placement

if TYPE_CHECKING:
    from distributed import Client

_DASK = re.compile(r"dask://((?:[\w.-]+|\[[0-9a-f:]+\]):(\d{1,5}))/?", re.IGNORECASE | re.ASCII)


def default_placement(connection: Connection, connect: Connect) -> Placement:
    """The server, unless the installation is client-only. Raises if the role cannot use schema sto."""
    return placement_named("server" if has_engine(connection) else "client", connect)


def session_placement(name: str | Client | None, connection: Connection, connect: Connect) -> Placement:
    """The named one, else the default. A session may run no script, so a missing default is no error until one runs."""
    if name is None:
        with suppress(Error), translated_errors():
            return default_placement(connection, connect)
    return placement_named("server" if name is None else name, connect)


def placement_named(name: str | Client, connect: Connect) -> Placement:
    """A Dask client stands for its cluster. `connect` opens another autocommit connection as the same role."""
    if name == "server":
        from stoperator.placement.server.caller import ServerPlacement

        return ServerPlacement(connect)
    require_unix("running scripts from this machine")
    if name == "client":
        from stoperator.placement.client import ClientPlacement

        return ClientPlacement(connect)
    cluster = _dask_cluster(name)
    if find_spec("distributed") is None:
        raise SetupError(
            "Dask placement needs Dask, which is not installed",
            hint="In stoperator's folder: pip install '.[dask]'",
        )
    from stoperator.placement.dask.placement import DaskPlacement

    return DaskPlacement(connect, cluster)


def _dask_cluster(name: str | Client) -> str | Client:
    if isinstance(name, str):
        if (found := _DASK.fullmatch(name.strip())) and 0 < int(found[2]) < 65536:
            # With no scheme, Dask's own configuration chooses between TCP and TLS.
            return found[1]
    elif (distributed := sys.modules.get("distributed")) and isinstance(name, distributed.Client):
        return name
    raise InvalidOption(
        f"placement cannot be {name!r}",
        hint="Choose one of: server, client, dask://host:port. In Python, a distributed.Client will do too.",
    )
