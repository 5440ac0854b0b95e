"""DataFrame: a lazy handle on a table or a query."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self, overload

import pandas as pd
import pyarrow as pa
import sqlalchemy
from sqlalchemy.sql.operators import Operators

from stoperator.api import display, functions, joins, keys, relation, samples, verbs
from stoperator.api.aggregates import Aggregates
from stoperator.api.base_context import BaseContext, context_or_current
from stoperator.api.column import Column
from stoperator.api.declarations import DeclaredType, Returns
from stoperator.api.functions import UserFunction
from stoperator.api.relation import BaseFrame, Relation
from stoperator.api.runs import Run, failures_of
from stoperator.api.statements import StatementParameters
from stoperator.api.tables import store
from stoperator.checks import Names, check_choice, check_count, check_text, check_type, flag_each, text_list
from stoperator.db import download
from stoperator.db.names import column_named, quoted
from stoperator.errors import (
    ConflictingArguments,
    UnknownAttribute,
    UnknownColumn,
    UnknownGroup,
    WrongType,
    WrongValue,
)
from stoperator.guest.codec.storage import UnfitValue
from stoperator.guest.input import group_names
from stoperator.placement.refresh import RefreshCounts
from stoperator.teradata.types import TypeKind

# What teradataml's DataFrame has and ours lacks, with what to do instead.
_ELSEWHERE = {
    **dict.fromkeys(
        ["plot", "pivot", "loc", "iloc", "tail", "get_values"], "Fetch the rows with to_pandas() first."
    ),
    "drop_duplicates": "Use drop_duplicate, which has teradataml's name.",
    "apply": "Use map_row, map_batches or groupby(...).apply.",
}


class DataFrame(BaseFrame, Aggregates["DataFrame"]):
    """Rows in the database. Nothing is fetched until you print, count or convert them.

    `data` is a table's name, a SQLAlchemy select, or a pandas DataFrame, which is copied to a temporary
    table without its index. `index_label` names the columns that `to_pandas` makes the index.

    >>> df = DataFrame("barrier")
    >>> df[df.id == 1]
    id                      name
     1  Old Macdonald Had A Farm
    """

    def __init__(
        self,
        data: str | pd.DataFrame | sqlalchemy.SelectBase | Relation | None = None,
        index: bool = True,
        index_label: Names | None = None,
        query: str | None = None,
        materialize: bool = False,
        *,
        table_name: str | None = None,
        ctx: BaseContext | None = None,
    ) -> None:
        if sum(given is not None for given in (data, table_name, query)) != 1:
            raise ConflictingArguments("give exactly one of data, table_name and query", 2061)
        rows = relation.of_data(table_name if data is None else data, query, ctx)
        self._relation = relation.materialized(rows) if materialize else rows
        self._index = self._named("index_label", index_label) if index else []

    @classmethod
    def from_table(
        cls,
        table_name: str,
        index: bool = True,
        index_label: Names | None = None,
        schema_name: str | None = None,
        *,
        ctx: BaseContext | None = None,
    ) -> Self:
        """A table or a view. Its name matches exactly, else in any letter case.

        >>> DataFrame.from_table(in_schema("public", "barrier")).shape
        (1, 2)
        """
        return cls(relation.of_table(context_or_current(ctx), table_name, schema_name), index, index_label)

    @classmethod
    def from_query(
        cls,
        query: str,
        index: bool = True,
        index_label: Names | None = None,
        materialize: bool = False,
        *,
        parameters: StatementParameters = None,
        ctx: BaseContext | None = None,
    ) -> Self:
        """A query. It runs at each read, or with `materialize` once, now. `parameters` are as in `execute_sql`.

        >>> DataFrame.from_query("SELECT generate_series(1, ?) AS n", parameters=[3]).shape
        (3, 1)
        """
        check_text("query", query)
        return cls(relation.of_data(None, query, ctx, parameters), index, index_label, None, materialize)

    @property
    def columns(self) -> list[str]:
        """The column names.

        >>> DataFrame("barrier").columns
        ['id', 'name']
        """
        return list(self._relation.types)

    @property
    def dtypes(self) -> pd.Series[str]:
        """Each column's PostgreSQL type.

        >>> DataFrame("barrier").dtypes["name"]
        'character varying(25)'
        """
        return pd.Series(dict(self._relation.types))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns. It counts the rows each time.

        >>> DataFrame("barrier").shape
        (1, 2)
        """
        return len(self), len(self.columns)

    @property
    def last_run(self) -> Run | None:
        """The run of the function or the script that gave these rows. None after a refresh that had nothing to run.

        >>> DataFrame("barrier").map_batches(len).last_run.rows_in
        1
        """
        return self._runs[-1] if self._runs else None

    @property
    def _runs(self) -> Sequence[Run]:
        if not (self._relation.runs or self._relation.refresh_counts):
            # __getattr__ then looks for a column of the property's name.
            raise AttributeError
        return self._relation.runs

    @property
    def refresh_counts(self) -> RefreshCounts:
        """How many keys the refresh that gave these rows ran, found unchanged, removed, saw fail and left pending.

        >>> lengths = DataFrame("barrier").groupby("id").apply(len, into="lengths", refresh=True)
        >>> lengths.refresh_counts
        RefreshCounts(ran=1, unchanged=0, removed=0, failed=0, pending=0)
        """
        if self._relation.refresh_counts is None:
            raise AttributeError
        return self._relation.refresh_counts

    @property
    def failures(self) -> pd.DataFrame:
        """The `key`, `error` and `stderr` of each group that was skipped on the way to these rows.

        >>> len(DataFrame("barrier").groupby("id").apply(len, on_error="skip").failures)
        0
        """
        return failures_of(self._runs)

    def select(self, select_expression: Names) -> DataFrame:
        """The named columns, in that order. `df[["name"]]` is the same.

        >>> DataFrame("barrier").select(["name", "id"]).columns
        ['name', 'id']
        """
        names = self._named("select_expression", select_expression)
        if not names or len(set(names)) < len(names):
            raise WrongValue(f"select needs one or more different columns, not {names}")
        return self._derived(self._relation.select(names))

    def sort(self, columns: Names, ascending: bool | Sequence[bool] = True) -> DataFrame:
        """The rows in order. NULLs sort lowest, as they do for a script.

        >>> DataFrame.from_query("VALUES (1), (NULL), (2)").sort("column1", ascending=False)
        column1
              2
              1
           None
        """
        names = self._named("columns", columns)
        order = list(zip(names, flag_each("ascending", ascending, len(names)), strict=True))
        return self._derived(self._relation.sorted(order))

    def head(self, n: int | None = None) -> DataFrame:
        """The first `n` rows, or `display.max_rows`. Only a sorted frame has a fixed first row.

        >>> DataFrame.from_query("SELECT generate_series(1, 50)").head(3).shape
        (3, 1)
        """
        n = display.display.max_rows if n is None else n
        check_count("n", n)
        return self._derived(self._relation.limit(n))

    def sample(
        self,
        n: int | Sequence[int] | None = None,
        frac: float | Sequence[float] | None = None,
        *,
        seed: int | None = None,
        randomize: bool = True,
    ) -> DataFrame:
        """`n` random rows, or the share `frac` of them. Every read gives the same ones.

        A list of sizes gives samples that share no row, numbered from 1 in the column `sampleid`.
        `randomize` has no effect, since every sample is drawn from all the rows.

        >>> split = DataFrame.from_query("SELECT generate_series(1, 50)").sample(frac=[0.8, 0.2], seed=7)
        >>> len(split[split.sampleid == 2])
        10
        """
        return self._derived(samples.sampled(self._relation, n, frac, seed))

    def assign(self, drop_columns: bool = False, **columns: Any) -> DataFrame:
        """Add or replace columns. Each is an expression over this frame's columns, or one value.

        With `drop_columns`, the result has only these.

        >>> df = DataFrame("barrier")
        >>> df.assign(name="Ann", half=df.id / 2)
        id  name  half
         1   Ann   0.5
        """
        check_type("drop_columns", drop_columns, bool, "a bool")
        return self._derived(verbs.assigned(self._relation, columns, drop_columns))

    def drop(self, labels: Any = None, axis: int | str = 0, columns: Names | None = None) -> DataFrame:
        """Leave out `columns`, which are `labels` if `axis` is 1, or else the rows whose index is in `labels`.

        >>> DataFrame("barrier").drop(columns="id").columns
        ['name']
        """
        if (labels is None) == (columns is None):
            raise ConflictingArguments("give exactly one of labels and columns", 2061)
        check_choice("axis", str(axis), ("0", "1", "index", "columns"))
        if columns is None and str(axis) in ("0", "index"):
            return self._derived(verbs.without_labels(self._relation, self._index, labels))
        dropped = self._named("columns", labels if columns is None else columns)
        if not (kept := [name for name in self.columns if name not in dropped]):
            raise WrongValue("drop would leave no column")
        return self.select(kept)

    def dropna(self, how: str = "any", thresh: int | None = None, subset: Names | None = None) -> DataFrame:
        """Leave out the rows in which 'any' or 'all' of `subset` are NULL, or in which fewer than `thresh` are not.

        >>> DataFrame.from_query("VALUES (1, 2), (3, NULL)").dropna().shape
        (1, 2)
        """
        names = self._named("subset", subset) or self.columns
        return self._derived(verbs.without_nulls(self._relation, names, how, thresh))

    def drop_duplicate(self, column_names: Names | None = None) -> DataFrame:
        """The distinct rows. With `column_names`, the result has only those columns.

        >>> DataFrame.from_query("VALUES (1, 2), (1, 3)").drop_duplicate("column1").shape
        (1, 1)
        """
        names = self._named("column_names", column_names) or self.columns
        return self._derived(self._relation.grouped(names, {}))

    def join(
        self,
        other: DataFrame,
        on: joins.On = None,
        how: str = "left",
        lsuffix: str | None = None,
        rsuffix: str | None = None,
        lprefix: str | None = None,
        rprefix: str | None = None,
    ) -> DataFrame:
        """Join on names that both have, on text such as "id = store_id", or on conditions such as `a.x < b.y`.

        `how` is 'inner', 'left', 'right', 'full' or 'cross'. A name that both sides have gets its side's prefix
        and suffix. If none is given, a key of one name appears once. A NULL key matches nothing.

        >>> df = DataFrame("barrier")
        >>> df.join(df, on="id", lsuffix="a", rsuffix="b").columns
        ['id_a', 'name_a', 'id_b', 'name_b']
        """
        check_type("other", other, DataFrame, "a DataFrame of the database's")
        affixes = [joins.Affixes(lprefix, lsuffix), joins.Affixes(rprefix, rsuffix)]
        return self._derived(joins.joined(self._relation, other._relation, on, how, affixes))

    def merge(
        self,
        right: DataFrame,
        on: joins.On = None,
        how: str = "inner",
        left_on: Names | None = None,
        right_on: Names | None = None,
        use_index: bool = False,
        lsuffix: str | None = None,
        rsuffix: str | None = None,
    ) -> DataFrame:
        """Like `join`, but each side's keys may be listed apart. With `use_index`, they default to its index.

        With no keys at all, they are the names that both sides have.

        >>> sizes = DataFrame.from_query("SELECT 1 AS farm, 40 AS acres")
        >>> DataFrame("barrier").merge(sizes, left_on="id", right_on="farm").columns
        ['id', 'name', 'farm', 'acres']
        """
        check_type("right", right, DataFrame, "a DataFrame of the database's")
        if use_index:
            left_on, right_on = left_on or self._index or None, right_on or right._index or None
        if use_index or left_on is not None or right_on is not None:
            if on is not None:
                raise ConflictingArguments("on cannot go with left_on, right_on or use_index", 2061)
            on = joins.paired(self._relation, left_on, right._relation, right_on)
        elif on is None and how != "cross":
            on = [name for name in self.columns if name in right.columns]
        return self.join(right, on, how, lsuffix, rsuffix)

    def concat(
        self, other: DataFrame, join: str = "OUTER", allow_duplicates: bool = True, sort: bool = False
    ) -> DataFrame:
        """The rows of both, with columns matched by name. A column that one lacks is NULL, or with 'INNER' left out.

        `sort` sorts the columns by name.

        >>> DataFrame("barrier").concat(DataFrame.from_query("SELECT 2 AS id, 40 AS acres")).shape
        (2, 3)
        """
        check_type("other", other, DataFrame, "a DataFrame of the database's")
        rows = self._derived(joins.concatenated(self._relation, other._relation, join, sort))
        return rows if allow_duplicates else rows.drop_duplicate()

    def groupby(self, columns: str | Sequence[str]) -> GroupBy:
        """Group the rows, for `apply` or an aggregate.

        >>> DataFrame("barrier").groupby("id").apply(lambda group: {"n": len(group)}, returns="n int")
        n
        1
        """
        keys = [column_named(name, self.columns) for name in text_list("columns", columns)]
        if not keys:
            raise WrongValue("groupby needs one or more columns", 2001)
        return GroupBy(self, keys)

    def map_batches(
        self,
        function: UserFunction,
        returns: Returns | None = None,
        *,
        batch_size: int | None = None,
        **options: Any,
    ) -> DataFrame:
        """Call `function` with pandas DataFrames of up to `batch_size` rows, and collect those it returns.

        By default a batch has 65,536 rows, or 8 MB of them if that is less.
        Without `returns`, the columns are those of all the results. `options` are as in `groupby.apply`.

        >>> DataFrame("barrier").map_batches(lambda batch: batch.assign(name=batch.name.str.upper()))
        id                      name
         1  OLD MACDONALD HAD A FARM
        """
        options["returns"] = returns
        return DataFrame(functions.run(self, function, "batches", batch_size, options))

    def map_row(
        self,
        user_function: UserFunction,
        exec_mode: str = "IN-DB",
        chunk_size: int = 1000,
        num_rows: int = 1000,
        **kwargs: Any,
    ) -> Any:
        """As in teradataml: call the function with each row, as a Series. `returns` defaults to this frame's columns.

        With exec_mode 'LOCAL' the result is a pandas DataFrame. `num_rows` has no effect.

        >>> DataFrame("barrier").map_row(lambda row: {"id": row["id"] + 1, "name": row["name"][:3]})
        id  name
         2   Old
        """
        return _in_mode(
            functions.run_as_teradataml(self, user_function, "rows", exec_mode, chunk_size, kwargs), exec_mode
        )

    def map_partition(
        self,
        user_function: UserFunction,
        exec_mode: str = "IN-DB",
        chunk_size: int = 1000,
        num_rows: int = 1000,
        data_partition_column: str | Sequence[str] | None = None,
        data_hash_column: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in teradataml: call the function with a reader of each partition, which has `read()` and iterates
        in pandas DataFrames of `chunk_size` rows. The other arguments are as in `map_row`.

        >>> DataFrame("barrier").map_partition(lambda rows: rows.read(), data_partition_column="id")
        id                      name
         1  Old Macdonald Had A Farm
        """
        kwargs |= {"data_partition_column": data_partition_column, "data_hash_column": data_hash_column}
        rows = functions.run_as_teradataml(self, user_function, "partitions", exec_mode, chunk_size, kwargs)
        return _in_mode(rows, exec_mode)

    def show_query(self, full_query: bool = False) -> str:
        """The SQL that gives these rows. It is always the full query.

        In a Teradata context it reads a view, so that it can be part of a statement of that context.

        >>> DataFrame("barrier").select("id").show_query().split()
        ['SELECT', '"id"', 'FROM', '"public"."barrier"']
        """
        is_teradata = self._relation.context.statements.is_teradata
        return f"SELECT * FROM {self._table_name}" if is_teradata else self._relation.query

    @property
    def _table_name(self) -> str:
        """Private in teradataml too, but programs put it in their SQL. A view lasts as long as this frame."""
        self._whole, name = relation.named(getattr(self, "_whole", self._relation))
        return name

    def to_pandas(
        self, index_column: Names | None = None, num_rows: int | None = None, all_rows: bool = False
    ) -> pd.DataFrame:
        """Fetch all rows, or the first `num_rows`. An integer column with NULLs stays exact.

        >>> DataFrame("barrier").to_pandas()
           id                      name
        0   1  Old Macdonald Had A Farm
        """
        index = self._named("index_column", index_column) or self._index
        rows = self if num_rows is None or all_rows else self.head(num_rows)
        with self._relation.context.session() as session:
            fetched = download.to_pandas(session, rows._relation.query, self._relation.context.open_session)
        return fetched.set_index(index) if index else fetched

    def to_arrow(self) -> pa.Table:
        """Fetch all rows as an Arrow table.

        >>> DataFrame("barrier").to_arrow().to_pylist()
        [{'id': 1, 'name': 'Old Macdonald Had A Farm'}]
        """
        with self._relation.context.session() as session:
            return download.to_arrow(session, self._relation.query, self._relation.context.open_session)

    def to_sql(
        self,
        table_name: str,
        if_exists: str = "fail",
        primary_index: Names | None = None,
        temporary: bool = False,
        schema_name: str | None = None,
        types: Mapping[str, DeclaredType] | None = None,
    ) -> None:
        """Store the rows in a table, without fetching them. `primary_index` has no effect.

        >>> DataFrame("barrier").to_sql("rhymes", if_exists="replace")
        >>> DataFrame("rhymes").shape
        (1, 2)
        """
        store(
            self._relation.context,
            self._relation,
            table_name,
            schema_name=schema_name,
            if_exists=if_exists,
            temporary=temporary,
            types=types,
        )

    @overload
    def __getitem__(self, key: str) -> Column: ...
    @overload
    def __getitem__(self, key: list[str] | Operators) -> DataFrame: ...
    def __getitem__(self, key: str | list[str] | Operators) -> Column | DataFrame:
        if isinstance(key, str):
            return Column(self._relation.column(column_named(key, self.columns)))
        if isinstance(key, list):
            return self.select(key)
        check_type(
            "a DataFrame's key", key, Column | sqlalchemy.ColumnElement, "a name, a list or a condition"
        )
        return self._derived(verbs.filtered(self._relation, key))

    def __getattr__(self, name: str) -> Column:
        # Probes from copy, pickle and IPython are not columns, and may come before __init__.
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except UnknownColumn as error:
            raise UnknownAttribute(
                f"a DataFrame has no member or column {name!r}",
                hint=_ELSEWHERE.get(
                    name, f"{error.hint} For what it lacks, use DataFrame.from_query or to_pandas()."
                ),
            ) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self.columns)]

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> NoReturn:
        raise WrongType("a DataFrame cannot be iterated over", hint="Use its columns, or to_pandas().")

    def __len__(self) -> int:
        return self._relation.count()

    def __bool__(self) -> bool:
        # Otherwise `if script.result:` would count the rows, and be false for an empty result.
        return True

    def __repr__(self) -> str:
        return display.as_text(self._relation)

    def _repr_html_(self) -> str:
        return display.as_html(self._relation)

    def _named(self, argument: str, names: Names | None) -> list[str]:
        return [column_named(name, self.columns) for name in text_list(argument, names)]

    def _grouping(self) -> tuple[Relation, Sequence[str]]:
        return self._relation, []

    def _frame(self, rows: Relation) -> DataFrame:
        return DataFrame(rows)

    def _derived(self, rows: Relation) -> DataFrame:
        return DataFrame(rows, index_label=[name for name in self._index if name in rows.types] or None)


class GroupBy(Aggregates[DataFrame]):
    """A DataFrame's rows, in groups of equal keys. NULL is a key like any other.

    >>> DataFrame("barrier").groupby("id").keys
    ['id']
    """

    def __init__(self, data: DataFrame, keys: list[str]) -> None:
        self._data = data
        self.keys = keys

    def _grouping(self) -> tuple[Relation, Sequence[str]]:
        return self._data._relation, self.keys

    def _frame(self, rows: Relation) -> DataFrame:
        return DataFrame(rows)

    def assign(self, drop_columns: bool = False, **columns: Any) -> DataFrame:
        """A row for each group, with its keys and these aggregates. `drop_columns` has no effect.

        >>> df = DataFrame("barrier")
        >>> df.groupby("id").assign(top=df.id.max() + 1)
        id  top
         1    2
        """
        return DataFrame(self._data._relation.grouped(self.keys, verbs.expressions_of(columns)))

    def size(self) -> DataFrame:
        """The number of rows in each group.

        >>> DataFrame("barrier").groupby("id").size().columns
        ['id', 'size']
        """
        return self.assign(size=sqlalchemy.func.count())

    def apply(self, function: UserFunction, returns: Returns | None = None, **options: Any) -> DataFrame:
        """Call `function` with each group, as a pandas DataFrame, and collect what it returns.

        It may return a table, a dict or Series for one row, a scalar, or None. Without `returns`, the columns are
        the keys and those of all the results. `options` are `setup`, `format`, `into`, `if_exists`, `include_groups`,
        `local` and Script's, such as `amps` and `on_error`. Any other keyword goes to the function.

        >>> sales = DataFrame(pandas.DataFrame({"store": [1, 1, 2], "amount": [2.0, 4.0, 5.0]}))
        >>> def summary(group):
        ...     return {"store": group.store[0], "mean": group.amount.mean()}
        >>> sales.groupby("store").apply(summary).sort("store").to_pandas()["mean"].tolist()
        [3.0, 5.0]
        """
        options |= {"returns": returns, "data_partition_column": self.keys}
        return DataFrame(functions.run(self._data, function, "groups", None, options))

    def get_group(self, key: Any) -> pd.DataFrame:
        """Fetch one group, as `apply` gives it to the function. With several key columns, `key` is a tuple.

        >>> DataFrame("barrier").groupby("id").get_group(1)
           id                      name
        0   1  Old Macdonald Had A Farm
        """
        values = key if isinstance(key, tuple) else (key,)
        if len(values) != len(self.keys):
            raise WrongValue(
                f"the key must have a value for each of {', '.join(self.keys)}, and not be {key!r}"
            )
        unknown = UnknownGroup(f"no group has the key {key!r}")
        rows = self._data._relation
        with rows.context.session() as session:
            for name, value in zip(self.keys, values, strict=True):
                try:
                    literal = keys.as_literal(session, value, name, rows.types[name])
                except UnfitValue:
                    raise unknown from None
                column = rows.column(name)
                if literal is None or (isinstance(value, str) and column.value_type.kind is TypeKind.text):
                    rows = rows.where(column == (None if literal is None else value))
                else:
                    rows = rows.matching(f"{quoted(name)} = {literal}")
        group = DataFrame(rows).to_pandas()
        if len(group) == 0:
            raise unknown
        if "name" not in group.columns:
            object.__setattr__(
                group, "name", group_names(group[:1], list(map(list(group.columns).index, self.keys)))[0]
            )
        return group


def _in_mode(rows: Relation, exec_mode: str) -> DataFrame | pd.DataFrame:
    return DataFrame(rows).to_pandas() if exec_mode.upper() == "LOCAL" else DataFrame(rows)
