"""What EXPLAIN tells of a query: how large its result is, and whether another session would get the same one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from psycopg import Cursor
from psycopg.rows import namedtuple_row

from stoperator.db.connection import Connection

Node = dict[str, Any]

# These only read, and EXPLAIN shows all that they evaluate. It does not show the expressions of VALUES or LIMIT.
_KNOWN_NODES = {
    "Aggregate", "Append", "Bitmap Heap Scan", "Bitmap Index Scan", "BitmapAnd", "BitmapOr", "CTE Scan",
    "Function Scan", "Gather", "Gather Merge", "Group", "Hash", "Hash Join", "Incremental Sort", "Index Only Scan",
    "Index Scan", "Materialize", "Memoize", "Merge Append", "Merge Join", "Nested Loop", "ProjectSet", "Result",
    "Seq Scan", "SetOp", "Sort", "Subquery Scan", "Unique", "WindowAgg",
}  # fmt: skip
# They are not IMMUTABLE, but depend on nothing besides their arguments and the settings.
_STABLE_FUNCTIONS = [
    "_render", "_teradata_extreme_float", "array_send", "array_to_json", "array_to_string", "concat", "concat_ws",
    "convert_from", "convert_to", "current_setting", "date", "date_part", "date_trunc", "extract", "format",
    "generate_series", "json_build_array", "json_build_object", "jsonb_build_array", "jsonb_build_object", "length",
    "make_timestamptz", "namesend", "numeric", "row_to_json", "textsend", "time", "timestamp", "timestamptz",
    "timezone", "to_char", "to_date", "to_json", "to_jsonb", "to_number", "to_timestamp",
]  # fmt: skip
_TOKEN = re.compile(
    r"""current_setting"?\('(?P<setting>[\w.]+)'::"?text"?[,)]"""
    r"""|(?P<of_session>current_setting|\b(?:CURRENT_(?:DATE|TIME|SCHEMA)|LOCALTIME|SYSTEM_USER)"""
    r"""|'\s*(?i:now|today|tomorrow|yesterday)[^']*'::"?cstring)"""
    # EXPLAIN does not show a window's frame, which means nothing to row_number.
    r"""|row_number"?\(\) OVER\b|(?P<window>\bOVER\b)"""
    r"""|'(?:[^']|'')*'|(?:"(?P<quoted>(?:[^"]|"")+)"|(?P<bare>[\w$]+))(?P<call>\()?"""
    r"""|(?P<operator>[-+*/<>=~!@#%^&|`?]+)"""
)
_TABLES = """
    SELECT relpersistence <> 't' AND relkind IN ('r', 'm') AND pg_class.oid >= 16384 AND relam < 16384 AS is_ordinary,
        reltuples AS rows, pg_catalog.pg_table_size(pg_class.oid) AS size,
        pg_catalog.pg_relation_size(pg_class.oid) / pg_catalog.current_setting('block_size')::int AS pages
    FROM ROWS FROM (pg_catalog.unnest(%s::name[]), pg_catalog.unnest(%s::name[])) AS scanned(schema, name)
    LEFT JOIN pg_catalog.pg_namespace ON nspname = schema
    LEFT JOIN pg_catalog.pg_class ON relnamespace = pg_namespace.oid AND relname = name"""
# The plan has names, so every function and operator of such a name counts, and so does every cast. Whatever a user has
# made has an OID from 16384. IMMUTABLE is believed only of compiled code: users declare it to get past an index's rule.
_DOUBTFUL_FUNCTIONS = """
    SELECT FROM pg_catalog.pg_proc
    WHERE (proname = ANY (%(functions)s::name[])
            OR oid IN (
                SELECT oprcode FROM pg_catalog.pg_operator WHERE oid >= 16384 AND oprname = ANY (%(operators)s::name[]))
            OR oid IN (SELECT castfunc FROM pg_catalog.pg_cast WHERE oid >= 16384))
        AND NOT (provolatile = 'i' AND (oid < 16384 OR prokind = 'f' AND prolang IN (
            SELECT oid FROM pg_catalog.pg_language WHERE lanname IN ('c', 'internal'))))
        AND NOT (proname = ANY (%(stable)s::name[]) AND pronamespace IN (
            SELECT oid FROM pg_catalog.pg_namespace WHERE nspname IN ('pg_catalog', 'sto')))"""


@dataclass(frozen=True)
class QueryPlan:
    """Two sessions with equal plans have resolved every name, view, policy and constant alike."""

    root: Node

    @classmethod
    def of(cls, connection: Connection, query: str, with_estimates: bool = False) -> QueryPlan:
        """It takes the query's locks, and does not run it."""
        statement = f"EXPLAIN (VERBOSE, COSTS {with_estimates}, FORMAT JSON) {query}\n"
        result = Cursor(connection).execute(statement, prepare=False).pgresult
        assert result
        return cls(json.loads((result.get_value(0, 0) or b"").decode(connection.info.encoding))[0]["Plan"])

    @cached_property
    def nodes(self) -> list[Node]:
        found = [self.root]
        for node in found:
            found += node.get("Plans", [])
        return found

    def tables(self, connection: Connection) -> list[Any]:
        """Those that it scans, as _TABLES describes them."""
        scans = [node for node in self.nodes if "Relation Name" in node]
        names = [[scan[part] for scan in scans] for part in ("Schema", "Relation Name")]
        return Cursor(connection, row_factory=namedtuple_row).execute(_TABLES, names).fetchall()

    def gives_at_least(self, connection: Connection, size: int) -> bool:
        """In bytes, by the estimates. Those leave out large values, which a table keeps apart."""
        rows = self.root["Plan Rows"]
        if rows * self.root["Plan Width"] >= size:
            return True
        # A small call should not pay for another query.
        tables = self.tables(connection) if rows >= 100 else []
        return any(table.size * rows / max(table.rows, rows) >= size for table in tables if table.size)

    @property
    def settings(self) -> set[str]:
        """Those that it reads by name."""
        return {token["setting"] for token in self._tokens if token["setting"]}

    def is_same_in_any_session(self, connection: Connection) -> bool:
        """In any, that is, that has this plan, and the same snapshot, role and settings."""
        if (
            any(node["Node Type"] not in _KNOWN_NODES for node in self.nodes)
            or any(token["of_session"] or token["window"] for token in self._tokens)
            # Some of PostgreSQL's own describe the transaction, or have to differ.
            or any("." not in name for name in self.settings)
            or not all(table.is_ordinary for table in self.tables(connection))
        ):
            return False
        calls = [token for token in self._tokens if token["call"]]
        names = {
            "functions": [call["bare"] or call["quoted"].replace('""', '"') for call in calls],
            "operators": [token["operator"] for token in self._tokens if token["operator"]],
            "stable": _STABLE_FUNCTIONS,
        }
        return not Cursor(connection).execute(_DOUBTFUL_FUNCTIONS, names).rowcount

    @cached_property
    def _tokens(self) -> list[re.Match[str]]:
        return [token for text in _texts(self.root) for token in _TOKEN.finditer(text)]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
