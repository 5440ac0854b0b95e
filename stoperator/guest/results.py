"""What a function returned, as rows of the declared columns."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .channel import Refusal


class Row(NamedTuple):
    """One row stays out of a DataFrame, which costs more to build than a simple function does to run."""

    names: tuple[Hashable, ...]
    values: list[Any]


Result = pd.DataFrame | Row


def result_of(returned: Any, names: Sequence[str] | None, is_columnwise: bool) -> Result | None:
    """`names` are the declared ones, if any. With `is_columnwise`, a flat result is a column and not a row."""
    if isinstance(returned, dict):
        return Row(tuple(returned), list(returned.values())) if returned else None
    if isinstance(returned, np.ndarray) and returned.ndim in (1, 2):
        returned = pd.DataFrame(returned) if returned.ndim == 2 else pd.Series(returned)
    if isinstance(returned, pd.Series):
        # A Series with a named index, as groupby gives, is a table of keys and values.
        is_keyed = any(returned.index.names)
        if not is_columnwise and not is_keyed and (names is None or len(names) > 1):
            return Row(tuple(returned.index), returned.tolist()) if len(returned) else None
        returned = returned.to_frame()
    if isinstance(returned, pd.DataFrame):
        if len(returned) == 0:
            return None
        labels = [name for name in returned.index.names if name is not None and name not in returned.columns]
        # A copy either way, since the function may change this frame at its next call.
        is_data = labels and (names is None or len(names) == len(labels) + returned.shape[1])
        return returned.reset_index(labels) if is_data else returned.copy()
    if returned is None:
        return None
    raise Refusal(
        "InvalidReturns",
        f"the function returned a {type(returned).__name__}",
        "Return a DataFrame or a 2-D array for rows, a Series, a dict or a 1-D array for one row, or None.",
    )


def names_of(result: Result) -> tuple[Hashable, ...]:
    return result.names if isinstance(result, Row) else tuple(result.columns.tolist())


def match(returned: Sequence[Hashable], declared: Sequence[str]) -> list[int]:
    """Which returned column each declared one is: by name when the names are the declared ones, else by position."""
    for spell in (str, str.lower):
        spelled = [spell(str(name)) for name in returned]
        if sorted(spelled) == sorted(map(spell, declared)) and len(set(spelled)) == len(spelled):
            return [spelled.index(spell(name)) for name in declared]
    wanted = {name.lower(): name for name in declared}
    missing = {key: name for key, name in wanted.items() if key not in spelled}
    listing = f"returned ({', '.join(map(str, returned))}), and returns has ({', '.join(declared)})"
    for name in returned:
        if isinstance(name, str) and name.lower() not in wanted:
            for nearest in difflib.get_close_matches(name.lower(), missing, n=1, cutoff=0.75):
                hint = f"Did you mean {missing[nearest]!r}? Rename it in the function or in returns."
                raise Refusal(
                    "InvalidReturns", f"the function returned a column {name!r}, which is not declared", hint
                )
    if len(returned) != len(declared):
        raise Refusal(
            "MalformedLine", f"the function {listing}", "Return one column for each that is declared."
        )
    if any(name in wanted and name != at.lower() for name, at in zip(spelled, declared, strict=True)):
        hint = "Only some names match, and not in their places. Use the declared names for all of them."
        raise Refusal("InvalidReturns", f"the function {listing}", hint)
    return list(range(len(declared)))


def shape_of(result: Result) -> object:
    """Results of one shape can be joined without changing a type."""
    return names_of(result), None if isinstance(result, Row) else result.dtypes.tolist()


def joined(results: list[Any]) -> pd.DataFrame:
    """Takes results of one shape."""
    if isinstance(results[0], Row):
        frame = pd.DataFrame([row.values for row in results], dtype=object)
        frame.columns = pd.Index(results[0].names, tupleize_cols=False)
        return frame
    frames: list[pd.DataFrame] = results
    return pd.concat(frames, ignore_index=True) if len(frames) > 1 else frames[0]
