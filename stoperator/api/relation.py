"""The query behind a DataFrame, and the operations that derive one query from another."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import sqlalchemy
from psycopg.sql import Literal
from sqlalchemy import func

from stoperator.api import meaning
from stoperator.api.alchemy import sql_text, type_named, verbatim
from stoperator.api.base_context import BaseContext, context_or_current
from stoperator.api.column import SourceColumn, expression_of
from stoperator.api.compilers import Expression, as_teradata
from stoperator.api.runs import Run
from stoperator.api.statements import StatementParameters
from stoperator.checks import check_text, check_type
from stoperator.db.connection import Connection
from stoperator.db.names import TEMPORARY_SCHEMA, TableName, find_table, in_schema, quoted, table_named
from stoperator.db.temporaries import Claim, TemporaryKind
from stoperator.db.upload import upload
from stoperator.errors import InvalidSource, WrongValue
from stoperator.placement.refresh import RefreshCounts
from stoperator.teradata.types import TypeKind, ValueType

_TYPE_NAMES = """
    SELECT format_type(type, modifier), format_type(type, NULL), coalesce(col_description(source, number), '')
    FROM unnest(%s::oid[], %s::int[], %s::oid[], %s::int[])
    WITH ORDINALITY AS field(type, modifier, source, number, position) ORDER BY position
"""


@dataclass(frozen=True, eq=False)
class Relation:
    context: BaseContext
    rows: sqlalchemy.Select[Any]
    # By column name, as PostgreSQL spells them.
    types: Mapping[str, str]
    # The columns that a filter may read, which include those that were not selected.
    reads: meaning.Columns
    # On the temporary tables that it reads.
    claims: Sequence[Claim]
    # SQL applies WHERE and ORDER BY before LIMIT, so after a limit they need an outer query.
    is_limited: bool = False
    # The columns that it is sorted by, each with whether it ascends. Empty if it is in some other order.
    order: Sequence[tuple[str, bool]] | None = None
    # The runs whose result it reads. A refresh has one for each batch.
    runs: Sequence[Run] = ()
    refresh_counts: RefreshCounts | None = None
    # The table that it is the whole of.
    table: TableName | None = None
    # Tells its columns from the same ones of a related frame.
    _identity: object = field(default_factory=object, init=False)

    @property
    def query(self) -> str:
        return sql_text(self.rows)

    @cached_property
    def columns(self) -> meaning.Columns:
        return {
            name: SourceColumn(name, column.type, column.value_type, column.origin, self._identity)
            for name, column in ((name, self.reads[name]) for name in self.types)
        }

    def column(self, name: str) -> SourceColumn:
        return self.columns[name]

    def key(self, name: str, *, ordered: bool = False) -> str:
        return meaning.key(self.context, self.column(name), ordered=ordered)

    def count(self) -> int:
        counting = sqlalchemy.select(func.count()).select_from(self.rows.subquery("counted"))
        with self.context.session() as session:
            [(count,)] = session.execute(sql_text(counting))
        return int(count)

    def select(self, names: Sequence[str]) -> Relation:
        rows = self.rows.with_only_columns(*map(self.column, names))
        return self._with(rows, types={name: self.types[name] for name in names})

    def where(self, condition: Any) -> Relation:
        return self.matching(meaning.computed(self.context, expression_of(condition), {"": self.reads}).sql)

    def matching(self, test: str) -> Relation:
        """The test is PostgreSQL's SQL."""
        return self._with(self._open_rows().where(verbatim(f"({test})")), is_limited=False)

    def sorted(self, order: Sequence[tuple[str, bool]]) -> Relation:
        """NULLs sort lowest."""
        keys = [
            verbatim(f"{self.key(name, ordered=True)} {'ASC NULLS FIRST' if up else 'DESC NULLS LAST'}")
            for name, up in order
        ]
        return self._with(self._open_rows().order_by(None).order_by(*keys), is_limited=False, order=order)

    def unsorted(self) -> Relation:
        """The same rows, at no cost for their order."""
        return self if self.is_limited else self._with(self.rows.order_by(None), order=None)

    def limit(self, count: int) -> Relation:
        return self._with(self._open_rows().limit(count), is_limited=True, reads=self.columns)

    def computing(self, items: Mapping[str, Expression], keeps_order: bool = False) -> Relation:
        """A column for each item, by name."""
        copies = {
            name: item for name, item in items.items() if isinstance(item, SourceColumn) and item.name == name
        }
        rows = self._selecting({name: self._computed(item) for name, item in items.items()}, copies)
        if not keeps_order or self.order is None:
            return rows
        return (
            rows.sorted(self.order)
            if self.order and all(name in copies for name, _ in self.order)
            else replace(rows, order=())
        )

    def grouped(self, keys: Sequence[str], aggregates: Mapping[str, Expression | str]) -> Relation:
        """A row for each distinct key, or one in all if there are no keys. An aggregate may be PostgreSQL's SQL."""
        if repeated := [name for name in keys if name in aggregates]:
            raise WrongValue(
                f"{repeated[0]!r} is both a key and the name of a result", hint="Rename one with assign."
            )
        folded = {name: self.key(name) for name in keys}
        # Where several spellings are one key, one of them stands for all.
        items = {
            name: meaning.Computed(key if key == quoted(name) else f"min({quoted(name)})")
            for name, key in folded.items()
        }
        items |= {
            name: meaning.Computed(item) if isinstance(item, str) else self._computed(item)
            for name, item in aggregates.items()
        }
        ending = f" GROUP BY {', '.join(folded.values())}" if keys else ""
        return self.unsorted()._selecting(items, {name: self.column(name) for name in keys}, ending)

    def _computed(self, expression: Expression) -> meaning.Computed:
        return meaning.computed(self.context, expression, {"": self.columns})

    def _selecting(
        self, items: Mapping[str, meaning.Computed], copies: meaning.Columns, ending: str = ""
    ) -> Relation:
        listed = ", ".join(f"{item.sql} AS {quoted(name)}" for name, item in items.items())
        known = {name: item.type for name, item in items.items() if item.type}
        rows = of_query(self.context, f"SELECT {listed} FROM ({self.query}) AS source{ending}", known, copies)
        return replace(rows, order=None, runs=self.runs)

    def _with(self, rows: sqlalchemy.Select[Any], **changes: Any) -> Relation:
        return replace(self, rows=rows, table=None, **changes)

    def _open_rows(self) -> sqlalchemy.Select[Any]:
        if not self.is_limited:
            return self.rows
        return sqlalchemy.select(*self.rows.selected_columns).select_from(self.rows.subquery("limited"))


class BaseFrame:
    """What DataFrame's own building blocks need to know of one."""

    _relation: Relation


def of_data(
    data: object, query: str | None, ctx: BaseContext | None, parameters: StatementParameters = None
) -> Relation:
    if isinstance(data, Relation):
        return data
    context = context_or_current(ctx)
    if query is not None:
        check_text("query", query)
        return of_query(context, *context.statements.query(query, parameters))
    if isinstance(data, sqlalchemy.SelectBase):
        if context.statements.is_teradata:
            return of_query(context, *context.statements.query(*as_teradata(data)))
        return of_query(context, sql_text(data))
    if isinstance(data, str):
        return of_table(context, data)
    check_type("data", data, pd.DataFrame, "a table's name, a pandas DataFrame or a SQLAlchemy select")
    return of_upload(context, data)


def of_table(context: BaseContext, table_name: str, schema_name: str | None = None) -> Relation:
    written = table_name if schema_name is None else in_schema(schema_name, table_name)
    if context.statements.is_teradata and re.fullmatch(r'"?dbc"?\."?\w+"?', str(written), re.IGNORECASE):
        return of_query(context, *context.statements.query(f"SELECT * FROM {written}"))
    with context.session() as session:
        wanted = table_named(session, table_name, schema_name)
        table = find_table(session, wanted)
    if table is None:
        raise InvalidSource(
            f"there is no table or view {wanted}",
            hint="Name its schema with in_schema(schema, table). For a query, use DataFrame.from_query.",
        )
    return of_existing(context, table)


def of_existing(context: BaseContext, table: TableName) -> Relation:
    name, schema = (part and sqlalchemy.quoted_name(part, quote=True) for part in (table.name, table.schema))
    return replace(_reading(context, sqlalchemy.table(name or "", schema=schema), {}, {}), table=table)


def of_query(
    context: BaseContext,
    query: str,
    known: Mapping[str, ValueType] | None = None,
    copies: meaning.Columns | None = None,
) -> Relation:
    """The query is PostgreSQL's. `known` has the translator's types, and `copies` the columns that it leaves unchanged."""
    # The line break ends any trailing comment.
    rows = _reading(
        context,
        verbatim(query.rstrip("; \t\r\n") + "\n").columns().subquery("source"),
        known or {},
        copies or {},
    )
    # Keeping an order that it turns out not to have does no harm.
    return replace(rows, order=()) if re.search(r"\border\b", query, re.IGNORECASE) else rows


def of_upload(context: BaseContext, data: Any, types: Mapping[str, str] | None = None) -> Relation:
    with context.session() as session:
        temporary = context.temporaries.reserve("TABLE")
        upload(session, temporary.table, data, types)
    return of_existing(context, temporary.table)


def materialized(relation: Relation) -> Relation:
    return _stored(relation, "TABLE")


def named(relation: Relation) -> tuple[Relation, str]:
    """The same rows as a whole table or view, and a name by which either dialect of SQL finds it."""
    whole = relation if relation.table else _stored(relation, "VIEW")
    assert whole.table
    return whole, quoted(whole.table.name) if whole.table.schema == TEMPORARY_SCHEMA else str(whole.table)


def _stored(relation: Relation, kind: TemporaryKind) -> Relation:
    with relation.context.session() as session:
        temporary = relation.context.temporaries.reserve(kind, relation.claims if kind == "VIEW" else ())
        session.execute(f"CREATE {kind} {temporary.table} AS {relation.query}")
        copy_attributes(session, relation.columns.values(), temporary.table)
    return of_existing(relation.context, temporary.table)


def copy_attributes(session: Connection, columns: Iterable[SourceColumn], table: TableName) -> None:
    """Teradata's CASESPECIFIC and FORMAT, which a table keeps as comments."""
    for column in columns:
        if comment := column.value_type.comment:
            session.execute(
                f"COMMENT ON COLUMN {table}.{quoted(column.name)} IS {Literal(comment).as_string()}"
            )


def _reading(
    context: BaseContext,
    source: sqlalchemy.FromClause,
    known: Mapping[str, ValueType],
    copies: meaning.Columns,
) -> Relation:
    everything = sql_text(sqlalchemy.select(sqlalchemy.text("*")).select_from(source))
    with context.session() as session:
        described = _describe(session, everything)
    columns = dict(copies)
    for name, (full, bare, comment) in described.items():
        is_known = name in known and known[name].kind is not TypeKind.null
        value_type = known[name] if is_known else ValueType.commented(full, comment)
        columns.setdefault(name, SourceColumn(name, type_named(bare), value_type, origin=object()))
    return Relation(
        context,
        sqlalchemy.select(*(columns[name] for name in described)).select_from(source),
        {name: full for name, (full, _, _) in described.items()},
        columns,
        context.temporaries.claim_those_in(everything),
    )


def _describe(session: Connection, query: str) -> dict[str, tuple[str, str, str]]:
    """Each column's type, with and without its sizes, and its comment. No row is computed, so no script runs."""
    cursor = session.execute(f"{query} LIMIT 0")
    names = [column.name for column in cursor.description or []]
    if not names or cursor.pgresult is None:
        raise InvalidSource("the data has no columns", hint="Give it at least one.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InvalidSource(f"the query has two columns named {repeated[0]!r}", hint="Rename one with AS.")
    result = cursor.pgresult
    fields = [
        list(map(part, range(len(names))))
        for part in (result.ftype, result.fmod, result.ftable, result.ftablecol)
    ]
    return dict(zip(names, session.execute(_TYPE_NAMES, fields), strict=True))
