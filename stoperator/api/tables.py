"""Stores data in named tables, and drops them."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from stoperator import resources
from stoperator.api.base_context import BaseContext, context_or_current
from stoperator.api.declarations import DeclaredType, column_types
from stoperator.api.relation import BaseFrame, Relation, copy_attributes
from stoperator.checks import Names, check_choice, check_text, text_list
from stoperator.db.download import download
from stoperator.db.names import TableName, column_named, find_table, schema_named, table_named
from stoperator.db.publish import kept_types, publish, query_rows, target_named
from stoperator.db.rows import TableColumn
from stoperator.db.upload import data_rows, downloaded, is_text
from stoperator.errors import ConflictingArguments, UndefinedObject, WrongValue

_RELATION_KINDS = {"all": "rpfvm", "table": "rpf", "view": "vm"}
_EXAMPLE_TABLES = ("barrier", "barrier_new")
_EXAMPLE_TYPES = {"id": "integer", "name": "varchar(25)"}


def copy_to_sql(
    df: pd.DataFrame | BaseFrame | pa.Table | str | os.PathLike[str],
    table_name: str,
    schema_name: str | None = None,
    if_exists: str = "append",
    index: bool = False,
    index_label: Names | None = None,
    primary_index: Names | None = None,
    temporary: bool = False,
    types: Mapping[str, DeclaredType] | None = None,
    primary_time_index_name: str | None = None,
    timecode_column: str | None = None,
    timebucket_duration: str | None = None,
    timezero_date: Any = None,
    columns_list: Names | None = None,
    sequence_column: str | None = None,
    seq_max: int | None = None,
    set_table: bool = False,
    chunksize: int | None = None,
    match_column_order: bool = True,
    *,
    ctx: BaseContext | None = None,
) -> None:
    """Load a pandas DataFrame, a DataFrame, Arrow data or a file into a table: all of it, or nothing.

    The table is made if it is missing. `if_exists` is 'append' (by column name), 'replace' or 'fail'.
    `types` overrides the types of a new table's columns. The arguments about Teradata's indexes, `chunksize`
    and `match_column_order` have no effect.

    >>> copy_to_sql(pandas.DataFrame({"n": [1, 2]}), "numbers", if_exists="replace", types={"n": SMALLINT})
    >>> DataFrame("numbers").dtypes["n"]
    'smallint'
    """
    if set_table:
        raise WrongValue("PostgreSQL has no SET tables", 2007, hint="Drop the duplicate rows before loading.")
    if index_label is not None and not index:
        raise ConflictingArguments("index_label needs index=True", 2085)
    store(
        context_or_current(ctx),
        df._relation if isinstance(df, BaseFrame) else _with_index(df, index_label) if index else df,
        table_name,
        schema_name=schema_name,
        if_exists=if_exists,
        temporary=temporary,
        types=types,
    )


def _with_index(data: object, index_label: Names | None) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        raise ConflictingArguments("index=True needs a pandas DataFrame", 2085)
    labels = text_list("index_label", index_label)
    if not labels and data.index.names == [None]:
        labels = ["index_label"]
    if labels and len(labels) != data.index.nlevels:
        raise WrongValue(f"index_label has {len(labels)} names for {data.index.nlevels} levels", 2089)
    try:
        return data.reset_index(names=list(labels) or None)
    except ValueError as error:
        raise WrongValue(
            f"the index cannot become a column: {error}", hint="Give another index_label."
        ) from None


def db_drop_table(table_name: str, schema_name: str | None = None, *, ctx: BaseContext | None = None) -> bool:
    """Drop a table. A missing one is an error, and so is one that a view reads.

    >>> copy_to_sql(pandas.DataFrame({"n": [1]}), "scratch")
    >>> db_drop_table("scratch")
    True
    """
    with context_or_current(ctx).session() as session:
        wanted = table_named(session, table_name, schema_name)
        table = find_table(session, wanted)
        if table is None:
            raise UndefinedObject(f"table {wanted} does not exist", hint="Check its name and its schema.")
        session.execute(f"DROP TABLE {table}")
    return True


def db_list_tables(
    schema_name: str | None = None,
    object_name: str | None = None,
    object_type: str = "all",
    *,
    ctx: BaseContext | None = None,
) -> pd.DataFrame:
    """The names of a schema's tables and views, by default the current schema's, as a pandas DataFrame.

    `object_name` is a pattern for LIKE, in any letter case. `object_type` is 'all', 'table' or 'view'.

    >>> db_list_tables(object_name="BARRIER")
      TableName
    0   barrier
    """
    check_choice("object_type", object_type, _RELATION_KINDS)
    with context_or_current(ctx).session() as session:
        found = session.execute(
            """SELECT relname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
               WHERE nspname = coalesce(%s, current_schema) AND relname ILIKE %s AND relkind::text = ANY (%s) ORDER BY 1""",
            [
                schema_name and schema_named(session, schema_name),
                object_name or "%",
                list(_RELATION_KINDS[object_type]),
            ],
        )
        return pd.DataFrame(found.fetchall(), columns=["TableName"])


def load_example_data(function_name: str, table_name: Names, *, ctx: BaseContext | None = None) -> None:
    """Make the example tables `barrier` and `barrier_new`. A table that exists is left as it is.

    >>> load_example_data("Script", ["barrier_new"])
    >>> DataFrame("barrier_new").shape
    (2, 2)
    """
    check_text("function_name", function_name)
    names = [name.lower() for name in text_list("table_name", table_name)]
    if function_name.lower() != "script" or not set(names) <= set(_EXAMPLE_TABLES):
        raise WrongValue(
            f"there is no example data {', '.join(names)} for {function_name}: only Script's barrier and barrier_new",
            2007,
            hint="Export the table from Teradata as CSV, and load it with copy_to_sql(path, name).",
        )
    with context_or_current(ctx).session() as session:
        for name in names:
            if find_table(session, TableName(None, name)):
                print(f"WARNING: Skipped loading table {name} since it already exists in the database.")
            else:
                path = resources.DATA / f"{name}.csv"
                copy_to_sql(path, name, if_exists="fail", types=_EXAMPLE_TYPES, ctx=ctx)


def store(
    context: BaseContext,
    data: Any,
    table_name: str,
    *,
    schema_name: str | None,
    if_exists: str,
    temporary: bool,
    types: Mapping[str, DeclaredType] | None,
) -> None:
    """`data` is a Relation, the path of a file, or anything that `data_rows` takes."""
    chosen = column_types("types", types or {})
    if isinstance(data, Relation) and data.context is not context:
        # Before we lock this context, since another thread may be copying the other way.
        with data.context.session() as source:
            chosen = {**data.types, **_by_column(chosen, data.types)}
            data = downloaded(*download(source, data.query, data.context.open_session))
    with context.session() as session, session.transaction():
        name = target_named(session, table_name, if_exists, schema_name, temporary)
        kept = kept_types(session, name, if_exists)
        if isinstance(data, str | os.PathLike):
            from stoperator.readers.options import ReadOptions
            from stoperator.readers.reader import read

            texts = [name for name, kind in {**chosen, **kept}.items() if is_text(kind)]
            data = read(Path(data), ReadOptions(text_columns=texts))
        if not isinstance(data, Relation):
            rows = data_rows(session, data, chosen, kept)
        else:
            chosen = _by_column(chosen, data.types)
            columns = [TableColumn(*column) for column in data.types.items()]
            rows = query_rows(
                session, data.query, columns, None if kept and if_exists == "append" else chosen
            )
        if kept and if_exists == "append":
            # A caller's mistake, with the nearest name as its hint.
            for column in rows.columns:
                column_named(column.name, kept, "the table")
        is_new = isinstance(data, Relation) and find_table(session, name) is None
        publish(session, name, rows, if_exists)
        if is_new:
            copy_attributes(session, [data.column(own) for own in data.types if own not in chosen], name)


def _by_column(types: Mapping[str, str], columns: Collection[str]) -> dict[str, str]:
    return {column_named(name, columns): kind for name, kind in types.items()}
