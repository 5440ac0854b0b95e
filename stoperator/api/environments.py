"""The Python environments that the database keeps for scripts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from stoperator.api.base_context import BaseContext, with_operator
from stoperator.api.dataframe import DataFrame
from stoperator.api.relation import of_query
from stoperator.checks import FilePath, check_text, check_type
from stoperator.db.call import Call
from stoperator.db.connection import Connection
from stoperator.placement.base import Placement
from stoperator.readers.local_files import check_path, read_requirements

_PINS_TABLE = "pg_temp.stoperator_pins"


def create_environment(
    name: str,
    packages: str | Sequence[str] = (),
    *,
    requirements_file: FilePath | None = None,
    python: str | None = None,
    auth: str | None = None,
    replace: bool = False,
    ctx: BaseContext | None = None,
) -> str:
    """Resolve and build an environment where this context runs scripts, store its pins, and give its lock.

    `packages` are requirements, such as `["scikit-learn==1.5.2", "pandas<3"]`. `python` is a version such as
    "3.12". `auth` names an authorization whose secrets and folders serve builds on the server.

    >>> lock = create_environment("bare")
    >>> script = Script(script_command="python3 -c 'print(1)'", returns="n int", environment="bare")
    >>> result = script.execute_script()
    >>> script.last_run.environment_lock == lock
    True
    >>> remove_environment("bare")
    """
    check_text("name", name)
    check_type("packages", packages, str | list | tuple, "a str or a list of str")
    check_type("replace", replace, bool, "a bool")
    lines = [packages] if isinstance(packages, str) else list(packages)
    for line in filter(lambda line: line != "", lines):
        check_text("packages", line)
    for option, value in {"python": python, "auth": auth}.items():
        if value is not None:
            check_text(option, value)
    if requirements_file is not None:
        check_path("requirements_file", requirements_file)
        lines.insert(0, read_requirements(Path(requirements_file).expanduser()))
    context = with_operator(ctx)
    with context.session() as session:
        return create(session, context.placement, name, "\n".join(lines), python, auth, replace)


def list_environments(*, ctx: BaseContext | None = None) -> DataFrame:
    """Each environment with its Python and its lock. The view `sto.environments` also has the pins.

    >>> list_environments().columns
    ['name', 'python', 'lock', 'owner', 'created_at']
    """
    query = "SELECT name, python, lock, owner, created_at FROM sto.environments ORDER BY name"
    return DataFrame(of_query(with_operator(ctx), query))


def list_packages(environment: str, *, ctx: BaseContext | None = None) -> DataFrame:
    """The packages that an environment pins. One with a marker is installed only where that holds.

    >>> lock = create_environment("bare")
    >>> list_packages("bare").columns
    ['package', 'version', 'marker']
    >>> remove_environment("bare")
    """
    check_text("environment", environment)
    context = with_operator(ctx)
    with context.session() as session:
        query = packages_query(session, environment)
    return DataFrame(of_query(context, query))


def remove_environment(name: str, *, ctx: BaseContext | None = None) -> None:
    """Remove an environment. Runs under way keep their build.

    >>> lock = create_environment("bare")
    >>> remove_environment("bare")
    """
    check_text("name", name)
    with with_operator(ctx).session() as session:
        session.execute("SELECT sto.remove_environment(%s)", [name])


def create(
    connection: Connection,
    placement: Placement,
    name: str,
    requirements: str,
    python: str | None,
    auth: str | None,
    replace: bool,
) -> str:
    """sto.create_environment, in any placement."""
    with connection.transaction():
        [(command,)] = connection.execute(
            "SELECT sto._draft_environment(sto._ticket(), %s, %s, %s, %s, %s)",
            [name, requirements, python, auth, replace],
        )
        options = {"amps": 1, "file_path": "", "start": "cold", "dialect": "postgresql"}
        call = Call(None, command, options | {"environment": name, "returns": "pins bytea"})
        placement.run_into(connection, _PINS_TABLE, call)
        [(lock,)] = connection.execute(
            f"SELECT sto._lock_environment(sto._ticket(), %s, pins) FROM {_PINS_TABLE}", [name]
        )
        connection.execute(f"DROP TABLE {_PINS_TABLE}")
    return str(lock)


def packages_query(connection: Connection, environment: str) -> str:
    [(name,)] = connection.execute("SELECT quote_literal(sto._environment(%s)->>'name')", [environment])
    return f"""SELECT package, coalesce(version, url) AS version, marker
        FROM sto.environment_packages WHERE environment = {name} ORDER BY package"""
