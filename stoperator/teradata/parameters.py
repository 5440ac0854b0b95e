"""The Python values that stand for a statement's ? markers."""

from __future__ import annotations

import datetime
from dataclasses import replace
from decimal import Decimal

from stoperator.teradata import quoting, types, values
from stoperator.teradata.refusal import Refusal
from stoperator.teradata.types import BOOLEAN, Type
from stoperator.teradata.values import Value

_PARAMETER_TYPES: dict[type, Type] = {
    bool: BOOLEAN,
    float: types.FLOAT,
    bytes: types.BYTES,
    datetime.datetime: types.TIMESTAMP,
    datetime.date: types.DATE,
    datetime.time: Type("time(6) without time zone"),
}


def as_value(given: object) -> Value:
    if given is None:
        return values.NULL
    if isinstance(given, str):
        return values.text_literal(given)
    for kind, type in _PARAMETER_TYPES.items():
        if isinstance(given, kind):
            spelled = type.sql.replace("without", "with") if getattr(given, "tzinfo", None) else type.sql
            return Value(f"CAST({quoting.literal(given)} AS {spelled})", Type(spelled))
    if isinstance(given, int | Decimal) and Decimal(given).is_finite():
        positive = values.number_literal(f"{Decimal(given).copy_abs():f}")
        return replace(positive, sql=f"(-{positive.sql})") if given < 0 else positive
    raise Refusal(f"a parameter cannot be {given!r}", "Give text, a number, a date or time, bytes or None.")
