"""The operators on numbers and dates."""

from __future__ import annotations

from stoperator.teradata import types
from stoperator.teradata.refusal import Refusal, Unchecked
from stoperator.teradata.types import MOMENTS, NUMBERS, Kind, Type
from stoperator.teradata.values import Value, as_number, cast, common_type


def calculated(sign: str, left: Value, right: Value) -> Value:
    left, right = (
        cast(side, types.INTEGER) if side.kind is Kind.null else as_number(side) for side in (left, right)
    )
    kinds = {left.kind, right.kind}
    sql = f"{left.sql} {sign} {right.sql}"
    if Kind.unknown in kinds:
        if (sign == "/" and Kind.float not in kinds) or Kind.interval in kinds:
            raise Unchecked
        return Value(sql, types.UNKNOWN)
    if kinds <= set(NUMBERS):
        return _on_numbers(sign, left, right)
    if sign in "+-" and (result := _on_dates(sign, left, right)):
        return result
    raise Refusal(
        f"{left.kind} {sign} {right.kind} is not supported",
        "Add days or an INTERVAL to a date, or subtract two dates. Otherwise cast first.",
    )


def _on_numbers(sign: str, left: Value, right: Value) -> Value:
    type = common_type([left.type, right.type])
    # Teradata widens small integers first, where PostgreSQL would overflow.
    if type.sql == "smallint":
        left, type = Value(f"CAST({left.sql} AS integer)", types.INTEGER), types.INTEGER
    sql = f"{left.sql} {sign} {right.sql}"
    if type.kind is Kind.float and sign == "%":
        exact = f"CAST({left.sql} AS numeric) % CAST({right.sql} AS numeric)"
        return Value(f"CAST({exact} AS double precision)", types.FLOAT)
    if type.kind is not Kind.decimal or type.scale is None:
        return Value(sql, type)
    if sign == "*":
        return Value(sql, types.decimal((left.type.scale or 0) + (right.type.scale or 0)))
    if sign == "/":
        # A quotient keeps only the decimals of its operands: 1.0 / 3 is 0.3. The cast keeps
        # PostgreSQL from rounding it first.
        sql = f"sto.round_even(CAST({left.sql} AS numeric(200,80)) / {right.sql}, {type.scale})"
    return Value(sql, types.decimal(type.scale))


def _on_dates(sign: str, left: Value, right: Value) -> Value | None:
    if sign == "+" and left.kind in (Kind.integer, Kind.interval) and right.kind in MOMENTS:
        return _on_dates(sign, Value(f"({right.sql})", right.type), Value(f"({left.sql})", left.type))
    sql, type = f"{left.sql} {sign} {right.sql}", Type(left.type.sql)
    match left.kind, right.kind:
        case Kind.date, Kind.integer:
            days = f"CAST({right.sql} AS integer)" if right.type.sql == "bigint" else right.sql
            return Value(f"{left.sql} {sign} {days}", type)
        case Kind.date, Kind.date if sign == "-":
            return Value(sql, types.INTEGER)
        case Kind.date, Kind.interval if right.type.sql.split()[-1] in ("year", "month", "day"):
            return Value(f"CAST({sql} AS date)", type)
        case Kind.timestamp | Kind.time, Kind.interval:
            return Value(sql, type)
    return None
