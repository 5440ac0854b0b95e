"""Client placement, with a Dask cluster as the site of its runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from distributed import Client

from stoperator.engine.site import Site
from stoperator.errors import EngineUnavailable, InvalidOption
from stoperator.placement.call import Connection
from stoperator.placement.client import ClientPlacement
from stoperator.placement.dask.cluster import Cluster, unreachable

_CONNECT_SECONDS = 5


class DaskPlacement(ClientPlacement):
    name = "dask"

    def __init__(self, connect: Callable[[], Connection], cluster: Client | str) -> None:
        """`cluster` is the user's own client, or a scheduler's host and port."""
        super().__init__(connect)
        self._cluster = cluster
        # So that a wrong address shows now.
        with self._client():
            pass

    def _site(self, stack: ExitStack) -> Site:
        return Cluster(stack.enter_context(self._client()))

    @contextmanager
    def _client(self) -> Iterator[Client]:
        """One of our own lasts for one run, so nothing is left to close, and a restarted scheduler is found again."""
        if not isinstance(self._cluster, str):
            yield _usable(self._cluster)
            return
        try:
            client = Client(self._cluster, timeout=_CONNECT_SECONDS, set_as_default=False, name="stoperator")
        except OSError as error:
            raise unreachable(self._cluster, error) from None
        try:
            yield client
        finally:
            client.close()


def _usable(client: Client) -> Client:
    if client.asynchronous:
        raise InvalidOption(
            "placement cannot be an asynchronous Dask client",
            hint="Give Client(address), or 'dask://host:port'.",
        )
    if client.status != "running":
        raise EngineUnavailable(
            f"the Dask client is {client.status}", hint="Open another, and give it to create_context."
        )
    return client
