"""What an ordinary session can learn of the database's installation."""

from stoperator.db.connection import Connection
from stoperator.errors import PermissionDenied, SetupError


def require_usable(connection: Connection) -> None:
    # Version 0.1 lacks sto._placement.
    [(usable, upgraded, role)] = connection.execute(
        "SELECT has_schema_privilege(oid, 'USAGE'),"
        " EXISTS (SELECT FROM pg_proc WHERE proname = '_placement' AND pronamespace = sto.oid),"
        " quote_ident(current_user) FROM to_regnamespace('sto') AS sto (oid)"
    )
    if usable is None:
        raise SetupError("schema sto is not installed in this database", hint="Run `stoperator install`.")
    if not usable:
        raise PermissionDenied(
            f"role {role} may not use stoperator",
            hint=f"Ask for: GRANT sto_user TO {role}. To install files too, it needs sto_author.",
        )
    if not upgraded:
        raise SetupError(
            "schema sto was installed by an earlier version of stoperator",
            hint="Run `stoperator install` to upgrade it.",
        )


def has_engine(connection: Connection) -> bool:
    """Whether SQL can run scripts, as it can unless the installation is client-only."""
    return sql_placement(connection) is not None


def workers_for_calls(connection: Connection) -> int:
    """How many serve SQL calls now, including those that the role may not see in sto.workers."""
    [(count,)] = connection.execute("SELECT sto._workers_for_calls(sto._ticket())")
    return int(count)


def sql_placement(connection: Connection) -> str | None:
    """Where the scripts of SQL calls run: "server" or "worker"."""
    require_usable(connection)
    [(answer,)] = connection.execute("SELECT sto._placement(sto._ticket())")
    return answer and str(answer)
