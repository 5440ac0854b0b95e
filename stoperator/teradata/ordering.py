"""Translates sort keys and the OVER clause of a window."""

from __future__ import annotations

from collections.abc import Callable

from sqlglot import exp

from stoperator.teradata import aggregates, comparing
from stoperator.teradata.refusal import Refusal, expect_only
from stoperator.teradata.values import Value


def over(node: exp.Window, value: Callable[[exp.Expr], Value]) -> str:
    expect_only(node, "this", "partition_by", "order", "spec", "over")
    if not isinstance(node.this, exp.Anonymous):
        raise Refusal("this form of window function is not supported")
    parts, name = [], node.this.name
    if keys := node.args.get("partition_by"):
        parts.append("PARTITION BY " + ", ".join(comparing.key(value(key)) for key in keys))
    if order := node.args.get("order"):
        parts.append("ORDER BY " + ", ".join(sort_key(value(key.this), key) for key in order.expressions))
    if frame := node.args.get("spec"):
        expect_only(frame, "kind", "start", "start_side", "end", "end_side")
        parts.append(
            f"{frame.text('kind').upper()} BETWEEN {_bound(frame, 'start')} AND {_bound(frame, 'end')}"
        )
    elif order and name in aggregates.AGGREGATES:
        # Teradata's default is the whole partition, where PostgreSQL's gives a running total.
        parts.append("ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING")
    elif name == "LAST_VALUE":
        raise Refusal("LAST_VALUE needs its rows stated", "Add ROWS BETWEEN ... AND ....")
    return f" OVER ({' '.join(parts)})"


def _bound(frame: exp.Expr, end: str) -> str:
    bound = frame.args.get(end) or "CURRENT ROW"
    if not isinstance(bound, str) and not bound.is_int:
        raise Refusal("a window's bound must be a whole number")
    return f"{bound if isinstance(bound, str) else bound.name} {frame.text(f'{end}_side').upper()}".strip()


def direction(ordered: exp.Expr) -> str:
    """sqlglot has already put NULLs lowest, unless the key says otherwise."""
    expect_only(ordered, "this", "desc", "nulls_first")
    return ("DESC " if ordered.args.get("desc") else "") + (
        "NULLS FIRST" if ordered.args["nulls_first"] else "NULLS LAST"
    )


def sort_key(key: Value, ordered: exp.Expr) -> str:
    return f"{comparing.key(key, ordered=True)} {direction(ordered)}"
