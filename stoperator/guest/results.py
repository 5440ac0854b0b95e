"""Turns what a function returned into named columns of values. The manual has the rules."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from . import models
from .channel import GuestError
from .codec import dataframes, storage
from .codec.arrays import Array
from .codec.base import Typed
from .codec.storage import Values, count_of, is_sequence, objects
from .codec.strings import Bytea, Json
from .codec.types import TypedColumn

# A column that has only a position has the name None.
ColumnNames = tuple[str | None, ...]

_SCALARS = {int, float, str, bool, type(None), np.int64, np.float64}


class ResultRow(NamedTuple):
    """A single row is kept as a list, since building columns would cost more than running a simple function."""

    names: ColumnNames
    values: list[Any]


class ResultTable(NamedTuple):
    names: ColumnNames
    columns: list[Values]


FunctionResult = ResultRow | ResultTable


def rows_in(result: FunctionResult) -> int:
    return 1 if isinstance(result, ResultRow) else count_of(result.columns[0])


def shape_of(result: FunctionResult) -> object:
    """Results of one shape can be joined without changing a type."""
    if isinstance(result, ResultRow):
        return result.names
    return result.names, [
        (part.type, part.values.type) if isinstance(part, Typed) else None for part in result.columns
    ]


def joined(results: list[Any]) -> list[Values]:
    """Joins results of one shape into columns."""
    parts = zip(*(result[1] for result in results), strict=True)
    return [
        storage.simplified(part)
        for part in map(objects if isinstance(results[0], ResultRow) else storage.concatenated, parts)
    ]


def with_pickles(result: FunctionResult, places: Sequence[int] | None) -> FunctionResult:
    """Pickles the columns at these positions. With None, it pickles those that hold models."""
    if isinstance(result, ResultRow):
        values = result.values
        if places is None and not _SCALARS.issuperset(map(type, values)):
            places = [place for place, value in enumerate(values) if models.has_models([value])]
        for place in places or ():
            values[place] = models.as_bytes(values[place])
        return result
    columns = result.columns
    if places is None:
        places = [
            n
            for n, column in enumerate(columns)
            if not isinstance(column, Typed) and models.has_models(column)
        ]
    for place in places:
        columns[place] = models.column_as_bytes(columns[place])
    return result


class ResultParser:
    """Reads a function's return value, given the declared columns and the keys. With `batches`, a flat list is a column."""

    def __init__(self, declared: Sequence[TypedColumn] | None, keys: Sequence[str], batches: bool) -> None:
        self._infers = declared is None
        self._declared = [column.name.lower() for column in declared or ()]
        self._batches = batches
        self._keys = {key.lower(): key for key in keys}
        self._free = [name for name in self._declared if name not in self._keys]
        # The columns in which a list can be a single value.
        self._arrays = {column.name.lower() for column in declared or () if isinstance(column.codec, Array)}
        self._nested = self._arrays | {
            column.name.lower() for column in declared or () if isinstance(column.codec, Json)
        }
        self._bytea = {column.name.lower() for column in declared or () if isinstance(column.codec, Bytea)}

    def _is_one_value(self, values: Any, column: str) -> bool:
        """Whether the declared column can hold this list in one row. A list of bytes is never pickled."""
        return column in self._nested or (
            column in self._bytea and not _is_series(values) and any(map(models.needs_pickling, values))
        )

    def result(self, returned: Any, given: Any) -> FunctionResult | None:
        """`given` is the argument that the function was called with. None means that there are no rows."""
        if returned is None:
            return None
        if type(returned) is dict or isinstance(returned, Mapping):
            return self._of_dict(returned, given) if returned else None
        if isinstance(returned, pd.Series):
            return self._of_series(returned, given)
        if isinstance(returned, pd.DataFrame):
            names = dataframes.names_of(returned.columns)
            return self._indexed(names, list(map(_copied, dataframes.columns_of(returned))), returned)
        if (table := dataframes.as_arrow(returned)) is not None:
            return (
                ResultTable(tuple(table.column_names), dataframes.columns_of(table))
                if table.num_columns
                else None
            )
        if hasattr(returned, "_asdict"):
            return self._of_dict(returned._asdict(), given)
        if _is_arrow_column(returned):
            return ResultTable((getattr(returned, "name", None) or None,), [_column(returned)])
        if isinstance(returned, Iterator):
            returned = list(returned)
        if _is_list(returned):
            return self._of_list(returned, given) if len(returned) else None
        return _row((None,), [returned])

    def _of_dict(self, returned: Mapping[Any, Any], given: Any) -> FunctionResult | None:
        names, values = tuple(map(str, returned)), list(returned.values())
        if _SCALARS.issuperset(map(type, values)):
            return ResultRow(names, values)
        lists = {name: value for name, value in zip(names, values, strict=True) if _is_list(value)}
        if not lists or not self._are_columns(lists, names, given):
            return _row(names, values)
        series = {place: value for place, value in enumerate(values) if isinstance(value, pd.Series)}
        # As in a DataFrame, Series are joined by their labels.
        aligned = pd.DataFrame(series) if series else None
        if aligned is not None:
            values = [aligned[place] if place in series else value for place, value in enumerate(values)]
        sizes = {name: len(value) for name, value in zip(names, values, strict=True) if name in lists}
        if len(set(sizes.values())) > 1:
            hint = "Give them one length. For one row with arrays in it, declare their columns as arrays."
            raise GuestError(
                "MalformedLine", f"the function returned columns of different lengths: {sizes}", hint
            )
        [count] = set(sizes.values())
        columns = [_column(value if _is_list(value) else [_plain(value)] * count) for value in values]
        return (
            ResultTable(names, columns) if aligned is None else self._indexed(list(names), columns, aligned)
        )

    def _are_columns(self, lists: dict[str, Any], names: Sequence[str], given: Any) -> bool:
        """Whether the lists in a dict are columns. Otherwise each is a single value, as a model's coefficients are."""
        has_batch_length = self._batches and all(len(value) == len(given) for value in lists.values())
        if self._infers:
            return has_batch_length or len(lists) == len(names) or any(map(_is_series, lists.values()))
        targets = [name.lower() for name in names]
        if not set(targets) <= set(self._declared):
            # The values are matched by position, and the keys may have been left out.
            targets = self._declared if len(self._declared) == len(names) else self._free
        filled = {target: lists[name] for name, target in zip(names, targets, strict=False) if name in lists}
        return not all(map(self._is_one_value, filled.values(), filled)) or (
            has_batch_length
            and all(
                target not in self._arrays or _is_series(value) or not np.isscalar(next(iter(value)))
                for target, value in filled.items()
            )
        )

    def _of_series(self, series: pd.Series[Any], given: Any) -> FunctionResult | None:
        index = series.index
        if len(self._declared) == 1 or any(name is not None for name in index.names):
            is_column = True
        elif index.dtype.kind not in "iu":
            is_column = isinstance(
                index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex | pd.MultiIndex
            )
        else:
            is_column = self._batches or (
                (self._infers or len(self._free) == 1) and _follows_rows(series, given)
            )
        if not is_column:
            return _row(tuple(dataframes.names_of(index)), series.tolist()) if len(series) else None
        name = series.name if isinstance(series.name, str) else None
        return self._indexed([name], [_copied(dataframes.values_of(series))], series)

    def _indexed(self, names: list[str | None], columns: list[Values], frame: Any) -> ResultTable | None:
        levels = dataframes.index_columns(frame)
        if levels and self._infers:
            defaults = ["index"] if len(levels) == 1 else [f"level_{n}" for n in range(len(levels))]
            levels = [
                (name or default, level) for (name, level), default in zip(levels, defaults, strict=True)
            ]
        elif levels:
            # To fill the declared columns, first try the named index levels, then no levels, then all levels.
            choices = (
                [[]]
                if len(names) == len(self._declared)
                else [[level for level in levels if level[0]], [], levels]
            )
            levels = next(
                (choice for choice in choices if self._fills([*(name for name, _ in choice), *names])), []
            )
        if not levels and not columns:
            return None
        return ResultTable(
            (*(name for name, _ in levels), *names), [*(level for _, level in levels), *columns]
        )

    def _fills(self, names: Sequence[str | None]) -> bool:
        keys = {name.lower() for name in names if name} & self._keys.keys()
        return len(names) in (len(self._declared), len(self._free) + len(keys))

    def _of_list(self, returned: Any, given: Any) -> FunctionResult | None:
        first = next(iter(returned))
        if getattr(getattr(returned, "dtype", None), "names", None):
            return self.result(pd.DataFrame(returned), given)
        if isinstance(first, pd.DataFrame):
            return self.result(pd.concat(returned), given)
        if isinstance(returned, tuple) or self._has_keys(returned, given):
            return _row((None,) * len(returned), list(returned))
        # Whether the only declared column, apart from the keys, can hold the whole list.
        is_nested = len(self._free) == 1 and self._is_one_value(returned, self._free[0])
        if isinstance(first, pd.Series) and first.index.dtype.kind not in "iu":
            return _of_dicts([dict(row) for row in returned])
        if isinstance(first, Mapping) and not (
            is_nested and self._free[0] not in map(str.lower, map(str, first))
        ):
            return _of_dicts(returned)
        if _is_list(first) and (not is_nested or self._has_keys(first, given)):
            return _of_rows(returned)
        if is_nested and not self._batches and not (_is_list(first) and self._free[0] in self._arrays):
            return _row((None,), [returned])
        if is_nested or self._batches or len(self._declared) == 1:
            return ResultTable((None,), [_column(returned)])
        return _row((None,) * len(returned), list(returned))

    def _has_keys(self, values: Any, given: Any) -> bool:
        """Whether a list is one row of the declared columns, which it is if the group's keys are in their positions."""
        places = {self._keys[name]: place for place, name in enumerate(self._declared) if name in self._keys}
        if (
            not places
            or len(values) != len(self._declared)
            or getattr(values, "dtype", np.dtype(object)).kind == "f"
        ):
            return False
        values, columns = list(values), getattr(given, "column_names", getattr(given, "columns", ()))
        return all(
            not isinstance(values[place], Mapping)
            and not _is_list(values[place])
            and (key not in columns or str(values[place]) == str(next(iter(given[key]))))
            for key, place in places.items()
        )


def unlabelled(returned: Any) -> Any:
    """A pandas result without its labels, so that only the positions of its values count."""
    if isinstance(returned, pd.DataFrame):
        return returned.reset_index(drop=True).set_axis(pd.RangeIndex(returned.shape[1]), axis=1)
    return tuple(returned) if isinstance(returned, pd.Series) else returned


def _follows_rows(series: pd.Series[Any], given: Any) -> bool:
    """Whether a Series with an integer index was derived from the group's rows. A new Series has a RangeIndex."""
    index = series.index
    if series.name is not None or len(index) == 0:
        return True
    is_within = isinstance(given, pd.DataFrame) and index.min() >= 0 and index.max() < len(given)
    return bool(is_within) and not isinstance(index, pd.RangeIndex)


def _is_series(value: Any) -> bool:
    return isinstance(value, pd.Series) or _is_arrow_column(value)


def _is_arrow_column(value: Any) -> bool:
    return isinstance(value, pa.Array | pa.ChunkedArray) or dataframes.is_polars(value, "Series")


def _is_list(value: Any) -> bool:
    return (is_sequence(type(value)) and getattr(value, "ndim", 1) > 0) or _is_arrow_column(value)


def _plain(value: Any) -> Any:
    """The value as a plain Python object, copied if the function could change it at its next call."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return value[()]
    if _is_arrow_column(value):
        return _column(value)[0].to_pylist()
    return deepcopy(value) if isinstance(value, np.ndarray | list | dict) else value


def _row(names: ColumnNames, values: list[Any]) -> ResultRow:
    return ResultRow(names, list(map(_plain, values)))


def _copied(values: Values) -> Values:
    """Copies the values, since the function may change its arrays at its next call."""
    if not isinstance(values, Typed):
        return values.copy()
    return (
        values._replace(values=pa.concat_arrays([values.values]))
        if pa.types.is_primitive(values.values.type)
        else values
    )


def _column(values: Any) -> Values:
    if _is_arrow_column(values):
        return storage.typed(values.to_arrow() if hasattr(values, "to_arrow") else values)
    if type(values) is np.ndarray:
        return storage.from_numpy(values.copy()) if values.ndim == 1 else objects(values.copy())
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return _copied(dataframes.values_of(pd.Series(values)))
    return objects(values.tolist() if hasattr(values, "tolist") else values)


def _of_dicts(rows: Sequence[Any]) -> ResultTable:
    if not all(isinstance(row, Mapping) for row in rows):
        raise GuestError(
            "MalformedLine", "the function returned a list of dicts and other things", "Make each row a dict."
        )
    labels = list(dict.fromkeys(label for row in rows for label in row))
    return ResultTable(
        tuple(map(str, labels)), [objects(_plain(row.get(label)) for row in rows) for label in labels]
    )


def _of_rows(rows: Any) -> ResultTable:
    if isinstance(rows, np.ndarray) and rows.ndim > 1:
        columns = [_column(column) for column in np.moveaxis(np.asarray(rows), 1, 0)]
    elif not all(map(_is_list, rows)) or len(set(map(len, rows))) > 1:
        raise GuestError(
            "MalformedLine", "the function returned rows of different lengths", "Give them one length."
        )
    else:
        columns = [objects(map(_plain, column)) for column in zip(*rows, strict=True)]
    return ResultTable(getattr(rows[0], "_fields", (None,) * len(columns)), columns)


class Match(NamedTuple):
    # For each declared column, its position in the result, or the name of the key that fills it.
    places: list[int | str]
    # The result's names if they differ from the declared ones, so that it was matched by position. An empty tuple if
    # its names are all declared ones, and None if it has no names.
    other_names: tuple[str, ...] | None


def match(returned: ColumnNames, declared: Sequence[str], keys: Sequence[str] = ()) -> Match:
    """Matches columns by name if the names are the declared ones, else by position. The keys may be left out."""
    spelled = [name and name.lower() for name in returned]
    left_out = {key.lower(): key for key in keys if key.lower() not in spelled}
    rest = [name for name in declared if name.lower() not in left_out]
    if len(returned) == len(rest) < len(declared):
        inner = match(returned, rest)
        places = iter(inner.places)
        return inner._replace(places=[left_out.get(name.lower()) or next(places) for name in declared])
    for names, wanted in ((list(returned), list(declared)), (spelled, [name.lower() for name in declared])):
        if len(set(names)) == len(names) == len(wanted) and set(names) == set(wanted):
            return Match([names.index(name) for name in wanted], ())
    known = {name.lower(): name for name in declared}
    others = [name for name in returned if name and name.lower() not in known]
    for name in others:
        missing = [key for key in known if key not in spelled]
        for nearest in difflib.get_close_matches(name.lower(), missing, n=1, cutoff=0.75):
            hint = f"Did you mean {known[nearest]!r}? Rename it in the function or in returns."
            raise GuestError(
                "InvalidReturns", f"the function returned a column {name!r}, which is not declared", hint
            )
    listed = ", ".join(name or str(place) for place, name in enumerate(returned))
    listing = f"the function returned ({listed}), and returns has ({', '.join(declared)})"
    if len(returned) != len(declared):
        raise GuestError("MalformedLine", listing, "Return one column for each that is declared.")
    if any(name in known and name != at.lower() for name, at in zip(spelled, declared, strict=True)):
        hint = "Only some names match, and not in their places. Use the declared names for all of them."
        raise GuestError("InvalidReturns", listing, hint)
    given = tuple(filter(None, returned))
    return Match(list(range(len(declared))), (given if others else ()) if given else None)


def final_names(returned: ColumnNames) -> list[str]:
    """The column names when none are declared. An unnamed column is named after its position."""
    names = [name or f"column{place}" for place, name in enumerate(returned, 1)]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise GuestError(
            "InvalidReturns", f"the function returned two columns named {repeated!r}", "Rename one."
        )
    return names
