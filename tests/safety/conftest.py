import pytest
from safety.harness import can_confine, connect
from support import require, unique


@pytest.fixture(scope="module")
def database_url(server):
    """One database for a whole module, since making one costs more than most of these tests."""
    name = unique("shared")
    with connect(server.url("postgres")) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE installed")
        yield server.url(name)
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def session(role_url, db):
    """Connects as a new role that is no superuser and is a member of the given roles."""
    require(can_confine(db), "ordinary roles need bubblewrap")
    connections = []

    def make(*memberships):
        connections.append(connect(role_url(*memberships)))
        db.execute(f"CREATE SCHEMA AUTHORIZATION {connections[-1].info.user}")
        return connections[-1]

    yield make
    for connection in connections:
        connection.close()


@pytest.fixture
def user(session):
    """Owns the schema of its own name, which is first on its search path."""
    return session("sto_user")
