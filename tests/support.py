"""Plain helpers for tests. The fixtures are in conftest.py."""

import io
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
STOPERATOR = str(Path(sys.executable).with_name("stoperator"))
# For a Docker engine that has no registry, or no network of its own.
BASE_IMAGE = os.environ.get("STOPERATOR_TEST_BASE")
DOCKER_NETWORK = os.environ.get("STOPERATOR_TEST_NETWORK")


def require(found, reason):
    """Skip a test whose real part is missing. In CI nothing may be missing."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


def unique(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


def run(*command, input=None, env=None, **options):
    """Run a command to its end, with `env` added to our environment."""
    return subprocess.run(
        [str(word) for word in command],
        input=input or "",
        capture_output=True,
        text=not isinstance(input, bytes),
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        **options,
    )


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def build_image(docker, name, dockerfile, **arguments):
    arguments = ({"BASE": BASE_IMAGE} if BASE_IMAGE else {}) | arguments
    file = io.BytesIO(dockerfile.encode())
    docker.images.build(
        fileobj=file, tag=name, buildargs=arguments, network_mode=DOCKER_NETWORK, forcerm=True
    )
    return name
