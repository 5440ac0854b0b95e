"""Answers a script's requests for tables, with the runner's rights. guest/tasks/tables.py has the messages.

The script is untrusted. A name that it sends is only ever looked up or quoted, and a type must be one that we know.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from psycopg import sql

from stoperator.db import names
from stoperator.db.connection import Connection
from stoperator.db.names import NAME_BYTES, TableName
from stoperator.db.rows import TableColumn, WrittenTable, declared
from stoperator.engine.plan import PlanColumn
from stoperator.engine.protocols.table_channel import ScriptEnded, misuse
from stoperator.engine.protocols.tables import Tables
from stoperator.engine.run import EngineRun
from stoperator.engine.spool import Span
from stoperator.errors import (
    Cancelled,
    Error,
    InvalidOption,
    InvalidReturns,
    InvalidSource,
    InvalidTarget,
    LimitExceeded,
    PermissionDenied,
    ScriptFailed,
    translated_errors,
)
from stoperator.guest.codec import rows as copy_formats
from stoperator.guest.codec.inference import is_known
from stoperator.guest.codec.rows import Cutter
from stoperator.jobs.scripts import outputs
from stoperator.jobs.scripts.sources import InputTable, naming
from stoperator.jobs.scripts.task import ScriptSpec

Request = dict[str, Any]

_MOST_COLUMNS = 1600
# They are all published in one transaction, which holds a few locks for each.
_MOST_TABLES = 1000
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# They hold passwords and secrets.
_CLOSED_SCHEMA = re.compile("sto|information_schema|pg_.*", re.DOTALL)
_FORMATS = {"binary": copy_formats.BINARY, "text": copy_formats.AS_TEXT}
_PENDING = sql.Identifier("pg_temp", "stoperator_pending")


class TableServer:
    def __init__(
        self,
        connection: Connection,
        run: EngineRun,
        protocol: Tables,
        task: ScriptSpec,
        inputs: Mapping[str, InputTable],
        declared: list[PlanColumn] | None,
    ) -> None:
        self._connection = connection
        self._run = run
        self._protocol = protocol
        self._channel = protocol.channel
        self._task = task
        self._inputs = inputs
        self._declared = declared
        self._spool = run.new_spool()
        # The types of the columns that the script has been given, each with one that has it.
        self._given_types: dict[str, PlanColumn] = {}
        self.written: dict[TableName, WrittenTable] = {}

    def serve(self) -> None:
        """Until the script is over. A refusal goes to the script, which may catch it."""
        calls = {
            "project": self._project,
            "describe": self._describe,
            "read": self._read,
            "write": self._write,
        }
        with suppress(ScriptEnded):
            while not self._run.failure:
                request, payload = self._channel.receive()
                if str(request.get("call")) not in calls or next(payload, None):
                    raise misuse("an unknown request")
                try:
                    with translated_errors():
                        calls[request["call"]](request)
                except (ScriptFailed, LimitExceeded, Cancelled):
                    raise
                except Error as error:
                    if self._connection.broken:
                        raise
                    self._protocol.refusal = error
                    self._channel.send({"error": {"message": error.message, "hint": error.hint}})

    def _project(self, request: Request) -> None:
        self._channel.send({"project": self._schema(request)})

    def _describe(self, request: Request) -> None:
        name = self._input_name(request)
        self._channel.send({"input": name, "columns": self._given(self._inputs[name].columns)})

    def _read(self, request: Request) -> None:
        with self._source(request) as source:
            is_binary = request.get("is_binary") is True
            source = source.in_binary() if is_binary else source
            cutter = Cutter([column.typed.codec.wire for column in source.columns])
            places = range(len(source.columns))
            only = None if is_binary else _places(request, "only", places)
            floats = [place for place in places if source.columns[place].base in ("real", "double precision")]
            with closing(source.blocks(only, _places(request, "long_floats", floats) or ())) as blocks:
                self._channel.send(
                    {"columns": self._given([source.columns[place] for place in only or places])}
                )
                for block in blocks:
                    count = len(cutter.cut(block)[1]) if is_binary else block.count(b"\n")
                    self._channel.send({"rows": count}, block)
                    self._protocol.rows_in += count
        self._channel.send({"done": True})

    def _given(self, columns: list[PlanColumn]) -> list[dict[str, Any]]:
        kept = list(map(outputs.kept_type, columns))
        self._given_types |= {column.type: column for column in kept}
        return [column.typed._asdict() | {"base": column.base} for column in kept]

    @contextmanager
    def _source(self, request: Request) -> Iterator[InputTable]:
        if "table" not in request:
            name = self._input_name(request)
            with naming(f"input {name!r}"):
                yield self._inputs[name]
            return
        table, exists = self._table(request)
        if table in self.written:
            with self._connection.transaction(force_rollback=True):
                columns = declared(self.written[table].columns)
                self._connection.execute(f"CREATE TABLE {_PENDING.as_string()} ({columns})")
                self.written[table].fill(_PENDING)
                yield InputTable.of(self._connection, _PENDING.as_string(), self._task)
            return
        if table.schema == self._task.project and table.name in self._task.stand_ins:
            table = TableName(names.TEMPORARY_SCHEMA, table.name)
        if not self._task.reads_any_table and not (exists and self._is_input(table)):
            raise PermissionDenied(
                f"the script may read only its inputs, and {table} is not one",
                hint="List it in the task's inputs, or ask for the right to run source scripts.",
            )
        if not exists:
            raise InvalidSource(
                f"project {table.schema!r} has no table {table.name!r}",
                hint="Check the name, or write it first.",
            )
        yield InputTable.of(self._connection, str(table), self._task)

    def _is_input(self, table: TableName) -> bool:
        query = """SELECT FROM unnest(%s::text[]) AS source
            WHERE sto._relation(current_setting('search_path'), source) = %s::regclass"""
        return bool(self._connection.execute(query, [list(self._task.inputs.values()), str(table)]).rowcount)

    def _input_name(self, request: Request) -> str:
        listed = f"The inputs are {list(self._inputs)}." if self._inputs else "Give the task its inputs."
        if request.get("input") is None:
            if len(self._inputs) != 1:
                raise InvalidSource(
                    f"the task has {len(self._inputs) or 'no'} inputs, and the script named none", hint=listed
                )
            return next(iter(self._inputs))
        if not isinstance(wanted := request["input"], str) or not (
            name := names.match_name(wanted, self._inputs)
        ):
            raise InvalidSource(f"the task has no input {wanted!r:.200}", hint=listed)
        return name

    def _schema(self, request: Request) -> str:
        schema = names.schema_named(self._connection, _name(request.get("project"), "a project"))
        if _CLOSED_SCHEMA.fullmatch(schema):
            raise PermissionDenied(f"schema {schema!r} is no project", hint="Name one of your own schemas.")
        return schema

    def _table(self, request: Request) -> tuple[TableName, bool]:
        """The table that a DataStar call means, and whether it exists."""
        schema, name = self._schema(request), _name(request["table"], "a table")
        found = names.find_table(self._connection, TableName(schema, name))
        planned = [
            table.name for table in (*self.written, self._task.into) if table and table.schema == schema
        ]
        return TableName(
            schema, names.match_name(name, [*planned, *(found[1:] if found else [])]) or name
        ), bool(found)

    def _target(self, request: Request) -> TableName:
        into = self._task.into
        if "table" not in request:
            if into is None:
                raise InvalidTarget("the script wrote a table, and the task has none", hint="Give it `into`.")
            if into in self.written:
                raise InvalidTarget(
                    "the script wrote its output twice", hint="Join the parts, and write once."
                )
            return into
        table, _ = self._table(request)
        if table != into and not self._task.writes_any_table:
            raise PermissionDenied(
                f"the script may write only its output, and {table} is not that",
                hint="Make it the task's `into`, or ask for the right to run target scripts.",
            )
        if table not in self.written and len(self.written) >= _MOST_TABLES:
            raise LimitExceeded(f"the script wrote over {_MOST_TABLES} tables", hint="Put more in each.")
        return table

    def _write(self, request: Request) -> None:
        table = self._target(request)
        declared = self._declared if table == self._task.into else None
        given, inferred = self._written_columns(request)
        if declared is not None:
            places = outputs.places_of(given, declared, self._task)
        elif inferred:
            places = [
                replace(self._given_types[kind], name=name, kind="text", length=None)
                if kind in self._given_types
                else PlanColumn(name, kind, kind, "text", None, form=kind)
                for name, kind in inferred
            ]
        else:
            raise InvalidReturns(
                "the script wrote a table with no columns", hint="Give it some, or declare them."
            )
        self._channel.send(
            {
                "bases": [place and place.base for place in places],
                "columns": [place and place.typed._asdict() for place in places],
                "is_declared": declared is not None or None,
                "zone": self._connection.info.parameter_status("TimeZone"),
            }
        )
        if (rows := self._receive_rows()) is not None:
            filled = [place for place in places if place]
            if any(map(outputs.needs_checking, inferred, places)):
                rows = [
                    part.checked(filled, self._protocol) if part.options == outputs.AS_CSV else part
                    for part in rows
                ]
            self.written[table] = outputs.written_table(
                self._connection, table, inferred, declared, (place.name for place in filled), rows
            )
            self._protocol.rows_out += sum(part.count for part in rows)
        self._channel.send({"done": True})

    def _written_columns(self, request: Request) -> tuple[list[str | None], list[TableColumn]]:
        """The names as given, and the columns with a name for each."""
        listed = request.get("columns")
        if not isinstance(listed, list) or not all(isinstance(column, dict) for column in listed):
            raise misuse("columns that are no list")
        if len(listed) > _MOST_COLUMNS:
            raise InvalidReturns(
                f"the script wrote {len(listed)} columns", hint=f"A table has at most {_MOST_COLUMNS}."
            )
        given = [_name(column["name"], "a column") if column.get("name") else None for column in listed]
        columns: dict[str, TableColumn] = {}
        for number, (name, column) in enumerate(zip(given, listed, strict=True), 1):
            name, kind = name or f"column{number}", str(column.get("type"))
            if kind not in self._given_types and not is_known(kind):
                raise misuse("an unknown type")
            if name in columns:
                raise InvalidReturns(f'the script wrote two columns named "{name}"', hint="Rename one.")
            columns[name] = TableColumn(name, kind)
        return given, list(columns.values())

    def _receive_rows(self) -> list[outputs.Rowset] | None:
        """In parts of one format each. None if the script gives the write up."""
        parts: list[outputs.Rowset] = []
        try:
            while True:
                start = self._spool.size
                header, payload = self._channel.receive()
                for data in payload:
                    self._spool.append(data)
                if "done" in header:
                    return parts if header["done"] is True else None
                if type(count := header.get("rows")) is not int:
                    raise misuse("a request in the middle of a table")
                options = _FORMATS.get(str(header.get("format")), outputs.AS_CSV)
                if parts and parts[-1].options == options:
                    last = parts.pop()
                    start, count = last.span.start, last.count + count
                parts.append(
                    outputs.Rowset(
                        self._spool, Span(start, self._spool.size - start), outputs.CSV, count, options
                    )
                )
        except ScriptEnded:
            self._run.wait()
            raise misuse("only part of a table") from None


def _name(given: object, what: str) -> str:
    if (
        not isinstance(given, str)
        or not given
        or _UNSTORABLE.search(given)
        or len(given.encode()) > NAME_BYTES
    ):
        raise InvalidOption(
            f"{given!r:.200} cannot be the name of {what}", hint=f"Give text of 1 to {NAME_BYTES} bytes."
        )
    return given


def _places(request: Request, key: str, allowed: Collection[int]) -> list[int] | None:
    places = request.get(key)
    if not places:
        return None
    if not isinstance(places, list) or not all(type(place) is int and place in allowed for place in places):
        raise misuse("a column that the table lacks")
    return places
