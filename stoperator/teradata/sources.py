"""Translates FROM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from stoperator.teradata import quoting
from stoperator.teradata.expressions import value
from stoperator.teradata.refusal import at
from stoperator.teradata.scope import Rows, Scope, Source
from stoperator.teradata.script import script_rows
from stoperator.teradata.syntax.nodes import Joined, Script


def joined(first: exp.Expr, joins: Sequence[exp.Expr], scope: Scope) -> tuple[str, Scope]:
    """The SQL, and the scope with these tables added."""
    sql, scope = _item(first, scope)
    for join in joins:
        item, scope = _item(join.this, scope)
        # Not a comma, after which PostgreSQL's ON could not see the tables before it.
        sql += f"\n{join.args.get('kind') or 'CROSS'} JOIN {item}"
        if condition := join.args.get("on"):
            sql += f" ON {value(condition, scope).sql}"
    return sql, scope


def _item(node: exp.Expr, scope: Scope) -> tuple[str, Scope]:
    if isinstance(node, Joined):
        sql, scope = joined(node.this, node.args["joins"], scope)
        return f"({sql})" if node.args["joins"] else sql, scope
    with at(node):
        unnamed = node.name if isinstance(node, exp.Table) else f"{node.key}_{len(scope.sources) + 1}"
        alias, names = (node.alias or unnamed).lower(), node.alias_column_names
        if isinstance(node, Script):
            rows = script_rows(node, scope, alias, names)
            sql = rows.sql
        else:
            rows = _rows(node, scope).renamed(names)
            listed = f"({', '.join(quoting.name(column.name) for column in rows.columns)})" if names else ""
            is_named = rows.sql == quoting.name(alias) and not names
            sql = rows.sql if is_named else f"{rows.sql} AS {quoting.name(alias)}{listed}"
    rows = replace(
        rows, columns=[replace(column, called=column.name, origin=None) for column in rows.columns]
    )
    return sql, replace(scope, sources=[*scope.sources, Source(alias, rows)])


def _rows(node: exp.Expr, scope: Scope) -> Rows:
    if not isinstance(node, exp.Table):
        # A derived table sees the queries around this one, but not its neighbours.
        rows = scope.query(node.this, replace(scope, sources=(), aliases={}))
        return replace(rows, sql=f"({rows.sql})")
    if not node.db and (named := scope.named_queries.get(node.name.lower())):
        return replace(named, sql=quoting.name(node.name.lower()))
    return Rows.of_table(*scope.context.existing(node))
