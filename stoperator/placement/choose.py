"""A placement by its name."""

from collections.abc import Callable

from stoperator.errors import InvalidOption
from stoperator.placement.call import Connection, Placement


def placement_named(name: str, connect: Callable[[], Connection]) -> Placement:
    """`connect` opens another autocommit connection as the same role."""
    if name == "server":
        from stoperator.placement.server.caller import ServerPlacement

        return ServerPlacement(connect)
    if name == "client":
        from stoperator.placement.client import ClientPlacement

        return ClientPlacement(connect)
    raise InvalidOption(f"placement cannot be {name!r}", hint="Choose one of: server, client.")
