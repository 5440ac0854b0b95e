"""A PostgreSQL that is not ours, in a container, with nothing of stoperator on its host."""

import socket
from pathlib import Path

import psycopg
import pytest
from support import DOCKER_NETWORK, build_image, unique, wait_until

import stoperator
from stoperator import resources


def answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


@pytest.fixture
def postgres_url(docker, monkeypatch):
    # Told where the container is, testcontainers guesses no address and starts no helper from a registry.
    monkeypatch.setenv("TESTCONTAINERS_RYUK_DISABLED", "true")
    monkeypatch.setenv("TESTCONTAINERS_HOST_OVERRIDE", "127.0.0.1")
    monkeypatch.setenv("TESTCONTAINERS_CONNECTION_MODE", "docker_host")
    from testcontainers.core.container import DockerContainer

    dockerfile = Path(__file__).with_name("postgres.Dockerfile").read_text()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    password = unique("password")
    postgres = DockerContainer(build_image(docker, "stoperator-test-postgres", dockerfile))
    postgres.with_env("PASSWORD", password)
    if DOCKER_NETWORK == "host":
        postgres.with_kwargs(network_mode="host").with_command(f"-p {port} -h 127.0.0.1")
    else:
        postgres.with_bind_ports(5432, ("127.0.0.1", port)).with_command("-h *")
    url = f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"
    with postgres:
        wait_until(lambda: answers(url), 60)
        yield url


def test_install_and_run(postgres_url, cli, sandbox):
    installed = cli("install", "--client-only", "--url", postgres_url)
    assert installed.returncode == 0, installed.stderr
    stoperator.create_context(postgres_url, placement="client")
    stoperator.load_example_data("Script", "barrier")
    script = stoperator.Script(
        stoperator.DataFrame("barrier"), "mapper.py", resources.DATA / "scripts", "python3 mapper.py",
        returns="word text, n int",
    )  # fmt: skip
    tried = script.test_script()
    script.install_file("mapper", "mapper.py")
    result = script.execute_script().to_pandas()
    assert result["word"].tolist() == ["1", "Old", "Macdonald", "Had", "A", "Farm"]
    assert tried.equals(result)
    stoperator.remove_context()
