"""What a further session must know of this one to give the same answers: a forked process's, or a parallel export's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from psycopg import Cursor

from stoperator.db.connection import Connection
from stoperator.errors import Error, InvalidSource, NoContext

RESULT_PREFIX = "sto_result_"

_SETTINGS = """
    SELECT name, pg_catalog.current_setting(name) FROM pg_catalog.pg_settings
    WHERE (context = 'user' OR source = 'session') AND name !~ '^transaction_(isolation|read_only|deferrable)$'
    UNION ALL
    SELECT name, pg_catalog.current_setting(name, true) FROM pg_catalog.unnest(%s::text[]) AS name
"""
# These and custom settings are not in pg_settings. The roles come last, since they may give up rights.
_UNLISTED = ("sto.file_path", "sto.dialect", "session_authorization", "role")
_APPLY = """
    SELECT CASE WHEN value IS NOT NULL THEN pg_catalog.set_config(name, value, false) END IS NOT NULL
    FROM ROWS FROM (pg_catalog.unnest(%s::text[]), pg_catalog.unnest(%s::text[])) AS wanted(name, value)
    WHERE pg_catalog.current_setting(name, true) IS DISTINCT FROM value
"""
_TEMPORARIES = """
    SELECT relname, EXISTS (
        SELECT FROM pg_catalog.pg_class AS lasting JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = own.relname AND relpersistence <> 't' AND nspname = ANY (pg_catalog.current_schemas(true)))
    FROM pg_catalog.pg_class AS own WHERE relnamespace = pg_catalog.pg_my_temp_schema() AND relkind IN ('r', 'p', 'v')
"""
_UNDEFINED_TABLE = "42P01"


@dataclass(frozen=True)
class SessionState:
    # None for a custom setting that the session lacks.
    settings: Mapping[str, str | None] = field(default_factory=dict)
    temporaries: Collection[str] = ()
    # Why no other session can stand in for the parent's.
    obstacle: str | None = None

    @classmethod
    def of(cls, connection: Connection, custom_settings: Collection[str]) -> SessionState:
        settings = Cursor(connection).execute(_SETTINGS, [[*custom_settings, *_UNLISTED]])
        temporaries = dict(Cursor(connection).execute(_TEMPORARIES).fetchall())
        hiding = next((name for name, hides in temporaries.items() if hides), None)
        return cls(
            dict(settings.fetchall()),
            list(temporaries),
            hiding and f"while the temporary table {hiding} hid another of that name",
        )

    def require_no_obstacle(self) -> None:
        if self.obstacle:
            raise NoContext(
                f"this process was forked {self.obstacle}, so it cannot go on with its parent's context",
                hint="Call create_context() in this process, or fork at another moment.",
            )

    def apply(self, connection: Connection) -> bool:
        """False if the connection has a custom setting that this session lacks, since none can be taken away."""
        changed = Cursor(connection).execute(_APPLY, [list(self.settings), list(self.settings.values())])
        return all(is_set for (is_set,) in changed)

    def explain(self, error: Error) -> None:
        """Raises a better error, if this one is for want of a temporary table of the parent's."""
        if error.sqlstate not in (_UNDEFINED_TABLE, InvalidSource.sqlstate):
            return
        names = "|".join([rf"{RESULT_PREFIX}\w+", *map(re.escape, self.temporaries)])
        if found := re.search(rf'["\'.]({names})["\']', error.message):
            raise NoContext(
                f"{found[1]} is a temporary table of the process that this one was forked from",
                hint="Before the fork, store it with to_sql(), or fetch it with to_pandas().",
            ) from None
