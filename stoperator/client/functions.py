"""Runs a Python function over a DataFrame's rows, through the operator's frames protocol."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from stoperator.checks import check_choice, check_count, check_text, text_list
from stoperator.client import arguments, execution, shipping
from stoperator.client.arguments import ScriptArguments
from stoperator.client.dataframe import DataFrame
from stoperator.client.relation import Relation, of_query
from stoperator.db.names import column_named, quoted
from stoperator.errors import ConflictingArguments, InvalidReturns, PartitionsSkipped, WrongType

Function = Callable[[Any], Any]

_SAMPLE_ROWS = 1000
_SAMPLE_GROUPS = 20
_SCRIPT_ONLY = {"data", "script_name", "script_command", "ctx"}
_OPTIONS = {field.name for field in fields(ScriptArguments)} - _SCRIPT_ONLY
# Narrowest first: a column takes the widest type that the sample gave it.
_NUMBERS = ["smallint", "integer", "bigint", "real", "double precision", "numeric"]


def run(
    data: DataFrame, function: Function, mode: str, chunk_size: int, options: dict[str, Any]
) -> DataFrame:
    """`options` are Script's. With no `returns` among them, it is inferred from a sample."""
    if not callable(function):
        raise WrongType(f"the function must be callable, not {type(function).__name__}", 2008)
    if unknown := sorted(set(options) - _OPTIONS):
        raise WrongType(
            f"there is no option {unknown[0]!r}", 2008, hint=f"Choose among {', '.join(sorted(_OPTIONS))}."
        )
    script = ScriptArguments(data, script_command=shipping.COMMAND, **options)
    is_declared = script.returns is not None
    arguments.validate(script if is_declared else replace(script, returns="*"))
    if not is_declared:
        script.returns = _inferred(
            script, data._relation, shipping.pack(function, mode, chunk_size, infers=True)
        )
    return DataFrame(_call(script, data._relation, shipping.pack(function, mode, chunk_size, infers=False)))


def run_as_teradataml(
    data: DataFrame, function: Function, mode: str, exec_mode: str, chunk_size: int, options: dict[str, Any]
) -> Any:
    check_text("exec_mode", exec_mode)
    check_choice("exec_mode", exec_mode.upper(), ("IN-DB", "LOCAL"))
    check_count("chunk_size", chunk_size)
    keys = [options.get("data_partition_column"), options.get("data_hash_column")]
    if mode == "partitions" and keys.count(None) != 1:
        raise ConflictingArguments("give exactly one of data_partition_column and data_hash_column", 2061)
    options.pop("debug", None)
    result = run(data, function, mode, chunk_size, options | {"returns": options.get("returns") or "*"})
    return result.to_pandas() if exec_mode.upper() == "LOCAL" else result


def _call(script: ScriptArguments, source: Relation, packed: dict[str, bytes]) -> Relation:
    call = arguments.to_call(script, source)
    call = replace(call, options={**call.options, "protocol": "frames"}, files={**call.files, **packed})
    return execution.run_now(source.context, call, on_run=lambda run: None)


def _inferred(script: ScriptArguments, source: Relation, packed: dict[str, bytes]) -> dict[str, str]:
    with warnings.catch_warnings(action="ignore", category=PartitionsSkipped):
        probe = replace(script, returns="name text, type text", amps=1)
        described = DataFrame(_call(probe, _sample(script, source), packed)).to_arrow().to_pylist()
    if not described:
        raise InvalidReturns(
            "the function returned no rows for a sample of the data, so its columns are unknown",
            hint="Declare them, for example: returns='store int, slope float8'.",
        )
    seen: dict[str, set[str]] = {}
    for column in described:
        seen.setdefault(column["name"], set()).update(filter(None, [column["type"]]))
    return {name: _widest(name, types) for name, types in seen.items()}


def _sample(script: ScriptArguments, source: Relation) -> Relation:
    """Whole groups, since a function may need all of one."""
    keys = [
        quoted(column_named(name, source.types)) for name in text_list("keys", script.data_partition_column)
    ]
    if not keys:
        return source.limit(_SAMPLE_ROWS)
    ranked = f"SELECT *, dense_rank() OVER (ORDER BY {', '.join(keys)}) AS sto_group FROM ({source.query}) AS source"
    columns = ", ".join(map(quoted, source.types))
    return of_query(
        source.context, f"SELECT {columns} FROM ({ranked}) AS ranked WHERE sto_group <= {_SAMPLE_GROUPS}"
    )


def _widest(name: str, types: set[str]) -> str:
    if len(types) <= 1:
        return types.pop() if types else "text"
    if types <= set(_NUMBERS):
        # A real would round the integers beside it.
        return max(types | {"double precision"} if "real" in types else types, key=_NUMBERS.index)
    if "text" in types:
        return "text"
    raise InvalidReturns(
        f"the function gave column {name!r} several types: {', '.join(sorted(types))}",
        hint="Declare it in returns.",
    )
