"""Translates a condition. `value` translates its operands, in the same scope."""

from __future__ import annotations

from collections.abc import Callable

from sqlglot import exp

from stoperator.teradata import comparing, values
from stoperator.teradata.refusal import Refusal, expect_only
from stoperator.teradata.scope import Scope
from stoperator.teradata.values import Value

_COMPARISONS = {"eq": "=", "neq": "<>", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}


def condition(node: exp.Expr, scope: Scope, value: Callable[[exp.Expr], Value]) -> str:
    negated = "NOT " if node.args.get("negate") else ""
    match node:
        case exp.And() | exp.Or():
            return f"{value(node.this).sql} {node.key.upper()} {value(node.expression).sql}"
        case exp.Not():
            return f"NOT ({value(node.this).sql})"
        case exp.Is() if isinstance(node.expression, exp.Null):
            return f"{value(node.this).sql} IS {negated}NULL"
        case exp.Exists():
            return f"EXISTS ({scope.query(node.this, scope).sql})"
        case exp.Between():
            expect_only(node, "this", "low", "high")
            given = [value(node.args[part]) for part in ("this", "low", "high")]
            return "{} BETWEEN ({}) AND ({})".format(*comparing.operands(given, ordered=True))
        case exp.In():
            return _among(node.this, "= ANY", node.args["field"], scope, value)
        case exp.Escape() if isinstance(node.this, exp.Like):
            return _like(node.this, value(node.expression), value)
        case exp.Like():
            # Teradata has no escape character unless one is named.
            return _like(node, values.text_literal(""), value)
        case exp.Binary() if node.key in _COMPARISONS:
            sign, right = _COMPARISONS[node.key], node.expression
            if isinstance(right, exp.Any | exp.All):
                return _among(node.this, f"{sign} {right.key.upper()}", right.this, scope, value)
            pair = [value(node.this), value(right)]
            return f" {sign} ".join(comparing.operands(pair, ordered=sign not in ("=", "<>")))
    raise Refusal(f"{'*' if node.is_star else 'this kind of expression'} is not supported here")


def _items(node: exp.Expr) -> list[exp.Expr]:
    return node.expressions if isinstance(node, exp.Tuple) else [node]


def _among(
    subject: exp.Expr, test: str, among: exp.Expr, scope: Scope, value: Callable[[exp.Expr], Value]
) -> str:
    ordered = test.split()[0] not in ("=", "<>")
    if not isinstance(among.unnest(), exp.Query):
        first, *rest = comparing.operands(
            [value(item) for item in [subject, *_items(among.unnest())]], ordered=ordered
        )
        return (
            f"{first} IN ({', '.join(rest)})"
            if test == "= ANY"
            else f"{first} {test} (ARRAY[{', '.join(rest)}])"
        )
    subjects, rows = [value(item) for item in _items(subject)], scope.query(among.unnest(), scope)
    if len(subjects) != len(rows.all_columns()):
        raise Refusal(f"{len(subjects)} values are compared with {len(rows.columns)} columns", "Match them.")
    columns = [column.of("found") for column in rows.columns]
    left, right = zip(
        *(comparing.operands(pair, ordered=ordered) for pair in zip(subjects, columns, strict=True)),
        strict=True,
    )
    is_plain = list(right) == [column.sql for column in columns]
    query = rows.sql if is_plain else f"SELECT {', '.join(right)} FROM ({rows.sql}) AS found"
    return f"({', '.join(left)}) {test} ({query})"


def _like(node: exp.Like, escape: Value, value: Callable[[exp.Expr], Value]) -> str:
    subject, right = value(node.this), node.expression
    patterns = _items(right.this.unnest()) if isinstance(right, exp.Any | exp.All) else [right]
    tests = []
    for pattern in patterns:
        text, sought, sign = comparing.searchable(subject, value(pattern), escape)
        like = "NOT LIKE" if node.args.get("negate") else "LIKE"
        tests.append(f"{text} {like} {sought} ESCAPE {escape.sql if escape.literal == '' else sign}")
    return f"({(' AND ' if isinstance(right, exp.All) else ' OR ').join(tests)})"
