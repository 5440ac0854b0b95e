"""In place of a sample's results, their columns: a row of (name, type) for each."""

from __future__ import annotations

from typing import Any

import pandas as pd
import pyarrow as pa

from . import csv_copy, results, typed
from .from_pandas import from_pandas


def describe(result: results.Result, given: pd.DataFrame, columns: list[typed.Column]) -> pd.DataFrame:
    frame = results.joined([result])
    bases = {column["name"]: column["base"] for column in columns}
    described: list[tuple[str, str | None]] = []
    for field, (name, values) in zip(from_pandas(frame).schema, frame.items(), strict=True):
        kind = None if field.type == pa.null() else csv_copy.column_type(field)
        # A column that passes through keeps its type, which pandas may not have: uuid, jsonb, an enum.
        if name in bases and _are_among(values, given[name]):
            kind = bases[str(name)]
        described.append((name if isinstance(name, str) else f"column{len(described) + 1}", kind))
    return pd.DataFrame(described, columns=["name", "type"])


def _are_among(values: pd.Series[Any], given: pd.Series[Any]) -> bool:
    """By their text, so that 1.0 is not taken for the integer that it was."""
    return set(map(repr, values.dropna().tolist())) <= set(map(repr, given.tolist()))
