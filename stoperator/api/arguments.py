"""teradataml's arguments for a script: their rules, and their translation into a Call."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import cast

import pandas as pd
import sqlalchemy

from stoperator.api.base_context import BaseContext, with_operator
from stoperator.api.declarations import Returns, returns_text
from stoperator.api.relation import BaseFrame, Relation, of_data
from stoperator.checks import FilePath, Names, check_choice, check_text, check_type, flag_each, text_list
from stoperator.db.call import Call, granted
from stoperator.db.names import column_named, match_name, quoted, unquoted
from stoperator.errors import ConflictingArguments, WrongValue
from stoperator.options import CALL_OPTIONS, INPUT_OPTIONS, Option, OptionType
from stoperator.readers.local_files import check_path, path_list, shipped
from stoperator.teradata import shell

ScriptData = BaseFrame | pd.DataFrame | sqlalchemy.SelectBase
Flags = bool | Sequence[bool]

# Script has these under SQL's names. For the keys it has teradataml's arguments instead.
_KEYS = ("partition_by", "hash_by", "order_by", "local_order_by")
_OPTIONS = [option for option in CALL_OPTIONS if option.name not in (*_KEYS, "function")]


@dataclass(repr=False, eq=False)
class ScriptArguments:
    data: ScriptData | None = None
    script_name: FilePath | None = None
    files_local_path: FilePath | None = None
    script_command: str | None = None
    delimiter: str | None = "\t"
    returns: Returns | None = None
    auth: str | None = None
    charset: str | None = None
    quotechar: str | None = None
    data_partition_column: Names | None = None
    data_hash_column: Names | None = None
    data_order_column: Names | None = None
    is_local_order: bool = False
    sort_ascending: Flags = True
    nulls_first: Flags = True
    _: KW_ONLY
    files: FilePath | Sequence[FilePath] | None = None
    amps: int | None = None
    timeout: float | None = None
    instance_timeout: float | None = None
    memory_limit: str | None = None
    file_path: str | None = None
    environment: str | None = None
    on_error: str | None = None
    start: str | None = None
    tags: Names | None = None
    dialect: str | None = None
    cogroup: Mapping[str, ScriptData | str] | None = None
    broadcast: Mapping[str, ScriptData | str] | None = None
    # What a script may reach where it runs on this machine. On the server, `auth` grants such things.
    network: bool = False
    read_folders: Sequence[FilePath] = ()
    write_folders: Sequence[FilePath] = ()
    secrets: Mapping[str, str] | None = None
    ctx: BaseContext | None = None


def validate(script: ScriptArguments) -> None:
    """teradataml's rules, in its order."""
    if missing := [name for name in ("script_command", "returns") if getattr(script, name) is None]:
        raise WrongValue(f"{' and '.join(missing)} must be given", 2001)
    _check_types(script)
    if script.charset is not None:
        check_choice("charset", script.charset.lower(), ("utf-8", "latin", "utf-16"))
    _returns_text(script)
    if script.data is not None:
        _distribution(script, _column_names(script))
    _check_characters(script)


def context_of(script: ScriptArguments) -> BaseContext:
    if not isinstance(script.data, BaseFrame):
        return with_operator(script.ctx)
    if script.ctx not in (None, script.data._relation.context):
        raise ConflictingArguments("data belongs to another context than ctx", 2061)
    return with_operator(script.data._relation.context)


def source_of(script: ScriptArguments) -> Relation | None:
    """The data, in the database. Hold it for as long as a Call reads it."""
    if script.data is None:
        return None
    return (
        script.data._relation
        if isinstance(script.data, BaseFrame)
        else of_data(script.data, None, script.ctx)
    )


def to_call(script: ScriptArguments, source: Relation | None) -> Call:
    options = {option.name: getattr(script, option.name) for option in _OPTIONS}
    if context := _context_if_any(script):
        options["environment"] = script.environment or context.environment
    options["returns"] = _returns_text(script)
    options["tags"] = text_list("tags", script.tags or None) or None
    if source is not None:
        options |= _distribution(script, source.types, source)
    access = granted(script.network, script.read_folders, script.write_folders, script.secrets or {})
    files = shipped(local_path(script, name) for name in path_list("files", script.files))
    inputs = {option: _inputs(script, option) for option in INPUT_OPTIONS}
    for option, relations in inputs.items():
        options[option] = {name: relation.query for name, relation in relations.items()} or None
    query = source.query if source else None
    return Call(query, _command(script), options, files, access=access, held=(source, inputs))


def _inputs(script: ScriptArguments, option: str) -> dict[str, Relation]:
    relations = {}
    for name, data in (getattr(script, option) or {}).items():
        context = context_of(script)
        relations[name] = data._relation if isinstance(data, BaseFrame) else of_data(data, None, context)
        if relations[name].context is not context:
            raise ConflictingArguments(f"input {name!r} belongs to another context than the call", 2061)
    return relations


def key_types(script: ScriptArguments, source: Relation | None) -> list[str]:
    if source is None or _distribution(script, source.types)["partition_by"] is None:
        return []
    names = text_list("data_partition_column", script.data_partition_column)
    return [source.types[column_named(name, source.types)] for name in names]


def local_path(script: ScriptArguments, file_name: FilePath) -> Path:
    return Path(script.files_local_path or "", Path(file_name).expanduser())


def _check_types(script: ScriptArguments) -> None:
    check_type(
        "data", script.data, ScriptData | None, "a DataFrame, a pandas DataFrame or a SQLAlchemy select"
    )
    check_text("script_command", script.script_command)
    for option in _OPTIONS:
        check_option(option, getattr(script, option.name))
    for name in ("script_name", "files_local_path"):
        if getattr(script, name) is not None:
            check_path(name, getattr(script, name))
    path_list("files", script.files)
    text_list("data_partition_column", script.data_partition_column)
    text_list("data_hash_column", script.data_hash_column)
    _ordering(script)
    check_type("is_local_order", script.is_local_order, bool, "a bool")
    check_type("network", script.network, bool, "a bool")
    for name in ("read_folders", "write_folders"):
        check_type(name, getattr(script, name), list | tuple, "a list of folders")
    check_type("secrets", script.secrets, Mapping | None, "a dict of variable names and values")


def check_option(option: Option, value: object) -> None:
    """Only its type. The planner checks its value."""
    # An empty file path stands for no installed files.
    if value is None or (option.name == "file_path" and isinstance(value, str) and not value):
        return
    match option.type:
        case OptionType.CHARACTER:
            check_type(option.name, value, str, "a str")
        case OptionType.COUNT:
            check_type(option.name, value, int, "an int")
        case OptionType.SECONDS:
            check_type(option.name, value, int | float, "a number of seconds")
        case OptionType.NAMES:
            text_list(option.name, value or None)
        case OptionType.INPUTS:
            check_type(option.name, value, Mapping, "a dict of names and DataFrames")
            for name, data in cast(Mapping[object, object], value).items():
                check_text(f"a name in {option.name}", name)
                kinds = "a DataFrame, a pandas DataFrame, a SQLAlchemy select or a table's name"
                check_type(f"input {name!r}", data, ScriptData | str, kinds)
        case _:
            check_text(option.name, value)


def _check_characters(script: ScriptArguments) -> None:
    characters = {"delimiter": script.delimiter, "quotechar": script.quotechar}
    for name, value in characters.items():
        if value is not None and len(value) != 1:
            raise WrongValue(f"{name} must be one character, not {value!r}", 2089)
    for name, value in characters.items():
        if value == "\n":
            raise WrongValue(f"{name} cannot be a newline, which ends a row", 2307)
    if script.delimiter == script.quotechar:
        raise ConflictingArguments(
            f"delimiter and quotechar must differ; both are {script.delimiter!r}", 2308
        )


def _returns_text(script: ScriptArguments) -> str:
    returns = {} if script.returns is None else script.returns
    if isinstance(returns, Mapping) and _is_teradata(script):
        # teradataml writes the names as they are, so its programs quote a reserved word themselves.
        returns = {unquoted(name) if isinstance(name, str) else name: kind for name, kind in returns.items()}
    return returns_text(returns)


def _column_names(script: ScriptArguments) -> Collection[str]:
    if isinstance(script.data, pd.DataFrame):
        return [str(name) for name in script.data.columns]
    source = source_of(script)
    return source.types if source else []


def _context_if_any(script: ScriptArguments) -> BaseContext | None:
    """A script can be checked and tested with no context."""
    return (
        script.data._relation.context
        if isinstance(script.data, BaseFrame)
        else script.ctx or BaseContext._current
    )


def _is_teradata(script: ScriptArguments) -> bool:
    context = _context_if_any(script)
    return context is not None and context.statements.is_teradata


def _command(script: ScriptArguments) -> str:
    """teradataml puts the command between quotes as it is, so its programs write a quote twice."""
    command = str(script.script_command)
    return (
        shell.adapted(command.replace("''", "'"), logging.getLogger("stoperator").warning)
        if _is_teradata(script)
        else command
    )


def _ordering(script: ScriptArguments) -> list[tuple[str, str]]:
    """Each order column with its direction, as SQL spells that."""
    names = text_list("data_order_column", script.data_order_column)
    ascending = flag_each("sort_ascending", script.sort_ascending, len(names))
    nulls_first = flag_each("nulls_first", script.nulls_first, len(names))
    if _is_teradata(script):
        # teradataml writes its one direction after the last column, which leaves the others ascending.
        if isinstance(script.sort_ascending, bool):
            ascending[:-1] = [True] * (len(names) - 1)
        if isinstance(script.nulls_first, bool):
            nulls_first[:-1] = ascending[:-1]
    return [
        (name, f"{'ASC' if up else 'DESC'} NULLS {'FIRST' if first else 'LAST'}")
        for name, up, first in zip(names, ascending, nulls_first, strict=True)
    ]


def _distribution(
    script: ScriptArguments, columns: Collection[str], source: Relation | None = None
) -> dict[str, str | None]:
    """With the `source`, the keys have their context's meaning."""
    partition = text_list("data_partition_column", script.data_partition_column)
    hashed = text_list("data_hash_column", script.data_hash_column)
    ordering = _ordering(script)
    if [name.upper() for name in partition] == ["ANY"] and not match_name(partition[0], columns):
        partition = []
    if hashed and ordering and not script.is_local_order:
        raise ConflictingArguments("data_hash_column with data_order_column needs is_local_order=True", 2042)
    if hashed and partition:
        raise ConflictingArguments("give data_hash_column or data_partition_column, not both", 2061)
    if script.is_local_order and partition:
        raise ConflictingArguments(
            "is_local_order=True cannot go with data_partition_column",
            2061,
            hint="Leave it False: data_order_column then sorts each partition.",
        )
    if script.is_local_order and not ordering:
        raise ConflictingArguments("is_local_order=True needs data_order_column", 2085)

    def key(name: str, ordered: bool = False) -> str:
        name = column_named(name, columns)
        return source.key(name, ordered=ordered) if source else quoted(name)

    order = ", ".join(f"{key(name, ordered=True)} {direction}" for name, direction in ordering)
    return {
        "partition_by": ", ".join(map(key, partition)) or None,
        "hash_by": ", ".join(map(key, hashed)) or None,
        "local_order_by" if script.is_local_order else "order_by": order or None,
    }
