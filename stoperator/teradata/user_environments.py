"""What APPLY runs in: one of our environments, with a schema that holds its files."""

from __future__ import annotations

from stoperator.db.connection import Connection
from stoperator.db.names import quoted

SCHEMA_PREFIX = "env_"


def schema_name(environment: str) -> str:
    return SCHEMA_PREFIX + environment.lower()


def files_schema(connection: Connection, environment: str) -> str | None:
    """It must belong to one who may make environments. Anyone else could plant files under that name."""
    found = connection.execute(
        """SELECT nspname FROM pg_catalog.pg_namespace
           WHERE nspname::text = %s AND (pg_has_role(nspowner, to_regrole('sto_admin')::oid, 'MEMBER')
               OR pg_has_role(nspowner, (SELECT nspowner FROM pg_catalog.pg_namespace WHERE nspname = 'sto'), 'USAGE'))""",
        [schema_name(environment)],
    )
    return next((name for (name,) in found), None)


def options(connection: Connection | None, environment: str) -> dict[str, str]:
    """The operator's options that make it APPLY. With no connection, the schema is taken to exist."""
    schema = files_schema(connection, environment) if connection else schema_name(environment)
    return {"environment": environment, "file_path": quoted(schema) if schema else "", "dialect": "csv"}
