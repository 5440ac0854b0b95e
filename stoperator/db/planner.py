"""Asks sto._plan, and gives its answer as an object."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg import sql

from stoperator.db.call import Call
from stoperator.db.connection import Connection
from stoperator.db.rows import Rows, TableColumn, declared
from stoperator.engine.plan import PlanColumn, columns_of

Cursor = psycopg.RawCursor[Any]
_PATH = sql.SQL("current_setting('search_path')")


@dataclass(frozen=True)
class CallPlan:
    """What the planner has made of a call. sto._admit adds what the caller is allowed, which gives a `Plan`."""

    # As the SQL functions give and take it.
    answer: dict[str, Any]

    @property
    def json(self) -> str:
        return json_text(self.answer)

    @property
    def request_json(self) -> str:
        return json_text(self._request)

    @property
    def input(self) -> list[PlanColumn]:
        return columns_of(self._request["input"])

    @property
    def output(self) -> list[PlanColumn]:
        """Empty while the script's results are yet to decide it."""
        return columns_of(self._request["output"])

    @property
    def output_columns(self) -> list[TableColumn]:
        """As a table would declare them."""
        return [TableColumn(column["name"], _declaration(column)) for column in self._request["output"]]

    @property
    def source(self) -> str | None:
        source: str | None = self._request["source"]
        return source

    @property
    def keys(self) -> list[str]:
        return list(self._request["keys"])

    @property
    def distribution(self) -> str:
        return str(self._request["distribution"])

    @property
    def export_query(self) -> str | None:
        """None without a source. Its columns are f1, f2 and so on."""
        query: str | None = (self.answer["export"] or {}).get("query")
        return query

    @property
    def load_options(self) -> str:
        """COPY's options for output that is text."""
        return str(self.answer["copy_options"])

    def export_statement(self, query: str | None = None, program: str | None = None) -> str:
        """`query` is a part of the export query, to copy in its place. `program` is one on the server."""
        to = f"PROGRAM {sql.quote(program)}" if program else "STDOUT"
        return f"COPY ({query or self.export_query}) TO {to} {self.answer['export']['copy_options']}"

    def with_output(self, cursor: Cursor, columns: Iterable[tuple[str, str | None]]) -> CallPlan:
        """With the columns of a function's results. One without a type has that of the input's, but for its sizes."""
        inputs = {column["name"]: column | {"type": column["base"]} for column in self._request["input"]}
        returns = declared(TableColumn(name, kind or _declaration(inputs[name])) for name, kind in columns)
        output = ask(cursor, sql.SQL("sto._output($1, $2, NULL)"), self.answer["search_path"], returns)
        return CallPlan(self.answer | {"request": self._request | {"output": output}})

    def rows(self, load: Callable[[str], int]) -> Rows:
        """The output, to be published. `load` puts it into the table of that name."""
        return Rows(self.output_columns, lambda table: load(table.as_string()), may_read_target=False)

    def target(self, cursor: Cursor, name: str) -> Target:
        return Target.of(ask(cursor, sql.SQL("sto._target($1, $2)"), self.json, name))

    @property
    def _request(self) -> dict[str, Any]:
        request: dict[str, Any] = self.answer["request"]
        return request


@dataclass(frozen=True)
class Target:
    """The table that a call's output goes into, as sto._target describes it."""

    name: str
    # A query that makes the table and describes it again, if it is missing.
    create: str | None
    takes_copy: bool
    # The beginnings of the two statements that can load it.
    copy: str
    insert: str

    @classmethod
    def of(cls, answer: dict[str, Any]) -> Target:
        return cls(answer["name"], answer["create"], answer["takes_copy"], answer["copy"], answer["insert"])

    def created(self, cursor: Cursor) -> Target:
        if self.create is None:
            return self
        [(answer,)] = cursor.execute(self.create)
        return Target.of(json.loads(answer))


def raw_cursor(connection: Connection) -> Cursor:
    # Tuples, whatever rows the connection's owner prefers.
    return psycopg.RawCursor(connection, row_factory=psycopg.rows.tuple_row)


def plan_call(connection: Connection, call: Call, target: str | None = None) -> CallPlan:
    """A call without `returns` prints rows of `target`, if that table exists."""
    if target is not None and call.options.get("returns") is None:
        call = call.with_options(
            returns=sql.SQL("sto._target_returns({}, {}, {})").format(_PATH, target, call.source)
        )
    with raw_cursor(connection) as cursor:
        return CallPlan(ask(cursor, sql.SQL("sto._plan({}, {})").format(_PATH, call.arguments())))


def plan_without_script(
    connection: Connection, source: str | None, options: Mapping[str, object]
) -> CallPlan:
    """For the source's export and columns, and for the output's columns if `options` has `returns`."""
    return plan_call(connection, Call(source, None, {**options, "without_script": True}))


def ask(cursor: Cursor, expression: sql.Composable, *parameters: object) -> Any:
    """Its JSON comes as text, because all but the latest psycopg read JSON as UTF-8, whatever the client encoding."""
    [(answer,)] = cursor.execute(
        sql.SQL("SELECT ({})::text").format(expression), parameters or None, prepare=False
    )
    return json.loads(answer)


def json_text(value: object) -> str:
    """Without \\u escapes, which a SQL_ASCII database refuses."""
    return json.dumps(value, ensure_ascii=False)


def _declaration(column: dict[str, Any]) -> str:
    return f"{column['type']} COLLATE {column['collation']}" if column["collation"] else str(column["type"])
