"""The connection to a Docker engine, and its errors in plain words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import docker
import docker.errors

from stoperator.errors import SetupError

_WITHOUT_DOCKER = "To test without Docker, use exec_mode='local' or --exec-mode local."


def connect(timeout: int = 120) -> docker.APIClient:
    """The engine that the `docker` command would use."""
    if os.environ.get("DOCKER_HOST", "").startswith("ssh:"):
        raise SetupError(
            "the sandbox cannot reach Docker by ssh://",
            hint="Forward the engine's socket with ssh -L, and name that socket in DOCKER_HOST.",
        )
    try:
        return docker.from_env(timeout=timeout).api
    except docker.errors.DockerException as error:
        raise _unreachable(error) from None


@contextmanager
def docker_errors(failure: str, hint: str | None = None) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise SetupError(failure, detail=f"Docker says: {error.explanation}", hint=hint) from None
    except docker.errors.DockerException as error:
        raise SetupError(failure, detail=str(error), hint=hint) from None
    except OSError as error:
        raise _unreachable(error) from None


def _unreachable(error: BaseException) -> SetupError:
    # The HTTP libraries wrap the one useful sentence several times.
    while cause := error.__cause__ or error.__context__:
        error = cause
    address = os.environ.get("DOCKER_HOST") or "the usual address"
    remedy = (
        "Join the group that owns its socket, usually docker."
        if isinstance(error, PermissionError)
        else "Start Docker, or name its address in DOCKER_HOST."
    )
    return SetupError(
        f"no Docker engine answers at {address}: {getattr(error, 'strerror', None) or error}",
        hint=f"{remedy} {_WITHOUT_DOCKER}",
    )
