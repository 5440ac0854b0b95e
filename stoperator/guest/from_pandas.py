"""A pandas DataFrame as an Arrow table, with no value changed on the way."""

from __future__ import annotations

from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from numbers import Real
from typing import Any
from uuid import UUID

import pandas as pd
import pyarrow as pa

from .channel import Refusal
from .csv_copy import TYPE_KEY, json_text


def from_pandas(frame: pd.DataFrame) -> pa.Table:
    """The index is left out, and NaN is NULL, as it is to pandas."""
    columns = [_column(str(name), values) for name, values in frame.items()]
    return pa.table([values for _, values in columns], pa.schema(field for field, _ in columns))


def _column(name: str, values: pd.Series[Any]) -> tuple[pa.Field, pa.Array]:
    if isinstance(values.dtype, pd.PeriodDtype | pd.IntervalDtype):
        # Arrow stores a period as a bare count.
        return pa.field(name, pa.large_string()), _each(str, values)
    try:
        column, sql_type = _objects(values) if values.dtype == object else (pa.array(values), None)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise Refusal(
            "BadValue",
            f'column "{name}" has no single type: {error}',
            "Convert it first, for instance with astype(str).",
        ) from None
    return pa.field(name, column.type, metadata=sql_type and {TYPE_KEY: sql_type}), column


def _objects(values: pd.Series[Any]) -> tuple[pa.Array, str | None]:
    """Arrow would give all dicts the same keys, all decimals one scale, and cut datetimes among dates."""
    kinds = set(map(type, values.to_numpy()))
    if any(issubclass(kind, float) for kind in kinds):
        kinds = set(map(type, values.dropna().to_numpy()))
    kinds -= {type(None), type(pd.NA), type(pd.NaT)}
    if dict in kinds:
        return _each(json_text, values), "jsonb"
    if kinds == {UUID}:
        return _each(str, values), "uuid"
    if kinds and bool not in kinds and all(issubclass(kind, Real | Decimal) for kind in kinds):
        fits_a_machine_type = (
            len(kinds) == 1 and Decimal not in kinds and values.dropna().between(-(2**63), 2**63 - 1).all()
        )
        if not fits_a_machine_type:
            return _each(str, values), "numeric"
    if any(issubclass(kind, datetime) for kind in kinds):
        if len({getattr(value, "tzinfo", None) is None for value in values.dropna()}) > 1:
            raise TypeError("some values have a time zone and some have none")
        if date in kinds:
            return pa.array(pd.to_datetime(values)), None
    return pa.array(values, from_pandas=True), None


def _each(spell: Callable[[Any], str], values: pd.Series[Any]) -> pa.Array:
    return pa.array(list(map(spell, values.to_numpy())), pa.large_string(), mask=values.isna().to_numpy())
