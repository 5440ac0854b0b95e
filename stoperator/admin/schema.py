"""The package's SQL, and what a database holds of it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from stoperator import resources
from stoperator.admin.connection import Connection, is_superuser, value
from stoperator.errors import SetupError

ROLES = ("sto_owner", "sto_user", "sto_author", "sto_admin")
# "stoperat" in ASCII.
_LOCK_KEY = 0x73746F7065726174


@dataclass(frozen=True)
class Installation:
    sql_checksum: str | None
    # None in a client-only installation.
    python: str | None
    relay: str | None
    bubblewrap: str | None


def migrations() -> list[Path]:
    return sorted((resources.SQL / "migrations").glob("*.sql"))


def function_files() -> list[Path]:
    return sorted((resources.SQL / "functions").glob("*.sql"))


def sql_checksum() -> str:
    return hashlib.sha256(
        b"\0".join(path.read_bytes() for path in migrations() + function_files())
    ).hexdigest()


def lock_schema(connection: Connection) -> None:
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK_KEY])


def is_installed(connection: Connection) -> bool:
    """Raises if `sto` is someone else's schema."""
    has_migrations = value(
        connection,
        "SELECT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = '_migrations')"
        " FROM pg_namespace n WHERE nspname = 'sto'",
    )
    if has_migrations is False:
        raise SetupError(
            "this database has a schema named sto that stoperator did not make",
            hint="Rename it (ALTER SCHEMA sto RENAME TO ...), or use another database.",
        )
    return bool(has_migrations)


def untrusted_owner(connection: Connection) -> str | None:
    """The owner of `sto`, if we are a superuser and it is not: code that it planted would run as us."""
    owner: str | None = value(
        connection,
        "SELECT rolname FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner"
        " WHERE nspname = 'sto' AND NOT rolsuper",
    )
    return owner if is_superuser(connection) else None


def require_trusted_owner(connection: Connection) -> None:
    if owner := untrusted_owner(connection):
        raise SetupError(
            f"schema sto belongs to {owner}, which is no superuser, so a superuser cannot trust its contents",
            hint=f"Connect as {owner}. To change to a server installation, run `stoperator uninstall` as"
            " that role, then `stoperator install` as a superuser.",
        )


def read_installation(connection: Connection) -> Installation | None:
    if not is_installed(connection):
        return None
    require_trusted_owner(connection)
    if not migrations():
        return None
    row = connection.execute(
        "SELECT obj_description('sto._migrations'::regclass, 'pg_class'), python, relay, bubblewrap"
        " FROM sto._installation"
    ).fetchone()
    return Installation(*row) if row else None
