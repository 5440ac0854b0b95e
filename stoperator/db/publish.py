"""Puts a task's rows into their table. Every kind of task does it through `publish`, in the task's one transaction."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psycopg
from psycopg import sql

from stoperator.db.connection import Connection
from stoperator.db.names import TableName, match_name, quoted
from stoperator.db.rows import TableColumn, WrittenTable
from stoperator.errors import BadValue, InvalidTarget, PermissionDenied

# With its partitions and its heirs, since a change to a table reaches those too.
_TARGET = """
    WITH RECURSIVE family (id) AS (
        SELECT to_regclass(%(target)s)::oid
        UNION SELECT inhrelid FROM pg_catalog.pg_inherits JOIN family ON inhparent = id),
    referring AS (SELECT * FROM pg_catalog.pg_constraint WHERE confrelid IN (TABLE family))
    SELECT relkind IN ('r', 'p'), row_security_active(oid),
        relhasrules OR EXISTS (
            SELECT FROM pg_catalog.pg_trigger WHERE tgrelid IN (TABLE family) AND NOT tgisinternal)
            OR EXISTS (SELECT FROM referring WHERE confdeltype IN ('c', 'n', 'd') AND conrelid IN (TABLE family)),
        relkind = 'p' OR relispartition OR NOT pg_has_role(relowner, 'USAGE'),
        EXISTS (SELECT FROM referring WHERE conrelid NOT IN (TABLE family)),
        (SELECT min(conrelid::regclass::text) FROM referring
            WHERE conrelid NOT IN (TABLE family) AND confdeltype IN ('c', 'n', 'd'))
    FROM pg_catalog.pg_class WHERE oid = to_regclass(%(target)s)"""
# An assignment to these drops a fraction or a time of day in silence.
_WHOLE = ("smallint", "integer", "bigint", "date")
_MERGE = "Store the rows in another table, and merge them in with an sql task."


class Target(NamedTuple):
    is_table: bool
    hides_rows: bool
    # A trigger, a rule or the action of a foreign key to itself, which may skip, move or change a row.
    intervenes: bool
    has_fixed_types: bool
    is_referred_to: bool
    cascades_to: str | None


def publish(connection: Connection, table: WrittenTable, appending: bool) -> int:
    """Gives the number of rows. The table stays the same object, so it keeps all that hangs on it."""
    target = str(table.name)
    if (found := existing_target(connection, target, appending)) is None:
        connection.execute(f"CREATE TABLE {target} ({declared(table.columns)})")
        return table.fill(sql.SQL(target))
    # For its columns' types as PostgreSQL spells them.
    model = scratch_name()
    connection.execute(f"CREATE TABLE {model} ({declared(table.columns)})")
    rows = (_add if appending else _replace)(connection, table, model, found)
    connection.execute(f"DROP TABLE {model}")
    return rows


def existing_target(connection: Connection, target: str, appending: bool) -> Target | None:
    """Refuses one that cannot be replaced."""
    row = connection.execute(_TARGET, {"target": target}).fetchone()
    found = Target(*row) if row else None
    if found is None or appending:
        return found
    if not found.is_table:
        raise InvalidTarget(
            f"{target} is no table, so a task cannot replace it", hint="Drop it, or name another."
        )
    if found.hides_rows:
        raise InvalidTarget(
            f"row security may hide rows of {target} from this role, and replacing it would delete those too",
            hint=_MERGE,
        )
    if found.cascades_to:
        raise InvalidTarget(
            f"replacing {target} would change the rows of {found.cascades_to}, whose foreign key has an ON DELETE action",
            hint=_MERGE,
        )
    return found


def _replace(connection: Connection, table: WrittenTable, model: str, found: Target) -> int:
    target = str(table.name)
    # Readers go on. Another writer's rows would end up beside ours.
    connection.execute(f"LOCK TABLE {target} IN SHARE ROW EXCLUSIVE MODE")
    old, new = dict(columns_of(connection, target, model)), dict(columns_of(connection, model))
    keeps_types = found.has_fixed_types or found.is_referred_to
    if not (old == new or (keeps_types and old.keys() == new.keys())):
        with _reshaped(connection, target, model):
            return _add(connection, table, model, found)
    if found.is_referred_to and not found.intervenes:
        # In one statement, since a foreign key is checked at the end of each.
        rows, insert = _through_model(connection, table, model)
        connection.execute(
            f"WITH gone AS (DELETE FROM {target} RETURNING 1) {insert} WHERE (SELECT count(*) FROM gone) >= 0"
        )
        return rows
    # TRUNCATE would lock readers out, and show one with an older snapshot an empty table.
    connection.execute(f"DELETE FROM {target}")
    if found.intervenes and connection.execute(f"SELECT FROM {target} LIMIT 1").rowcount:
        raise InvalidTarget(f"a trigger or a rule keeps the old rows of {target}", hint=_MERGE)
    return _add(connection, table, model, found)


@contextmanager
def _reshaped(connection: Connection, target: str, model: str) -> Iterator[None]:
    try:
        views = connection.execute("SELECT * FROM sto._reshape(%s, %s)", [target, model]).fetchall()
    except psycopg.errors.InsufficientPrivilege as error:
        raise PermissionDenied(
            f"the columns of {target} have changed, and cannot be altered: {error.diag.message_primary}",
            hint="Give it the columns that it has, or have the table's owner run the job.",
        ) from None
    except (psycopg.errors.DependentObjectsStillExist, psycopg.NotSupportedError) as error:
        raise _in_the_way(target, "something that depends on it", error) from None
    yield
    [(path,)] = connection.execute("SHOW search_path")
    connection.execute("SET LOCAL search_path = pg_catalog, pg_temp")
    for view, statements in views:
        try:
            for statement in statements:
                connection.execute(statement)
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise _in_the_way(target, f"the view {view}", error) from None
    connection.execute("SELECT set_config('search_path', %s, true)", [path])


def _in_the_way(target: str, what: str, error: psycopg.Error) -> InvalidTarget:
    return InvalidTarget(
        f"the new columns of {target} would break {what}: {error.diag.message_primary}",
        detail=error.diag.message_detail,
        hint="The table is as it was. Keep the columns that are in use, or change or drop what uses them.",
    )


def _add(connection: Connection, table: WrittenTable, model: str, found: Target) -> int:
    target = str(table.name)
    takes_copy = found.is_table and not (found.hides_rows or found.intervenes)
    if takes_copy and set(columns_of(connection, model)) <= set(columns_of(connection, target)):
        return table.fill(sql.SQL(target))
    rows, insert = _through_model(connection, table, model)
    connection.execute(insert)
    return rows


def _through_model(connection: Connection, table: WrittenTable, model: str) -> tuple[int, str]:
    """Fills `model`. Gives its number of rows, and the statement that adds them to the table by column name."""
    target = str(table.name)
    existing = dict(columns_of(connection, target))
    matched = [
        (column, _column_for(column.name, existing, target)) for column in columns_of(connection, model)
    ]
    rows = table.fill(sql.SQL(model))
    values = ", ".join(_converted(connection, model, column, wanted) for column, wanted in matched)
    names = ", ".join(quoted(wanted.name) for _, wanted in matched)
    return rows, f"INSERT INTO {target} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM {model}"


def _column_for(name: str, existing: dict[str, str], target: str) -> TableColumn:
    if (found := match_name(name, existing)) is None:
        raise InvalidTarget(
            f"{target} has no column {quoted(name)}",
            hint=f"Rows are appended by column name, and it has: {', '.join(existing)}. Add the column, or leave it out.",
        )
    return TableColumn(found, existing[found])


def _converted(connection: Connection, model: str, column: TableColumn, wanted: TableColumn) -> str:
    name = quoted(column.name)
    # A cast would cut text short, where an assignment refuses it.
    if column.type == wanted.type or wanted.type.startswith(("char", "text", "bit")):
        return name
    if column.type.startswith(("char", "text")):
        if wanted.type.startswith(("date", "timestamp")) and wanted.type != "daterange":
            query = f"SELECT {name} FROM {model} WHERE {name} ~ '^ *[0-9]{{1,2}}[-/.][0-9]' LIMIT 1"
            for (value,) in connection.execute(query):
                raise BadValue(
                    f"column {name} has the text {value!r}, which could be more than one date",
                    hint="Write the year first, as in 2024-01-31.",
                )
        return f"CAST({name} AS {wanted.type})"
    if wanted.type in _WHOLE:
        query = f"SELECT {name}::text FROM {model} WHERE CAST({name} AS {wanted.type}) <> {name} LIMIT 1"
        for (value,) in connection.execute(query):
            raise BadValue(
                f"column {name} has the value {value}, which the table's type, {wanted.type}, would round",
                hint=f"Round it in the task, or widen the column: ALTER TABLE ... ALTER {name} TYPE {column.type}.",
            )
    return name


def columns_of(connection: Connection, relation: str, model: str | None = None) -> list[TableColumn]:
    query = "SELECT name::text, type FROM sto._stored_columns(%s::regclass, %s::regclass) ORDER BY n"
    return [TableColumn(*row) for row in connection.execute(query, [relation, model])]


def staged(connection: Connection, stage: str, name: TableName) -> WrittenTable:
    """The rows of a temporary table, ready to publish."""
    columns = columns_of(connection, stage)
    names = ", ".join(quoted(column.name) for column in columns)

    def fill(target: sql.Composable) -> int:
        statement = f"INSERT INTO {target.as_string()} ({names}) OVERRIDING SYSTEM VALUE TABLE {stage}"
        return connection.execute(statement).rowcount

    if not columns:
        raise InvalidTarget("the result has no columns", hint="Select at least one.")
    return WrittenTable(name, columns, columns, fill)


def scratch_name() -> str:
    return f"pg_temp.sto_task_{secrets.token_hex(6)}"


def declared(columns: Sequence[TableColumn]) -> str:
    return ", ".join(f"{quoted(column.name)} {column.type}" for column in columns)
