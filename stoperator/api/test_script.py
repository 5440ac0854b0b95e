"""`Script.test_script`: teradataml's arguments for a test, and their translation into a ScriptTest."""

from __future__ import annotations

import copy
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from stoperator.api import arguments, relation
from stoperator.api.arguments import ScriptArguments
from stoperator.api.base_context import BaseContext, with_operator
from stoperator.api.connectors import connector
from stoperator.api.dataframe import DataFrame
from stoperator.checks import FilePath, check_positive, check_type
from stoperator.db.download import to_pandas
from stoperator.db.names import match_name
from stoperator.errors import ConflictingArguments, MissingFile, WrongValue
from stoperator.readers.local_files import check_path, path_list
from stoperator.readers.options import ReadOptions, as_flag_and_keyword, options_spelled
from stoperator.readers.reader import read
from stoperator.sandbox.script_test import ScriptTest, files_named_in, image_for
from stoperator.terminal import say_on_stderr

Files = FilePath | Sequence[FilePath] | None


@dataclass(frozen=True)
class InputFile:
    content: FilePath | pa.RecordBatchReader
    delimiter: str | None
    quote: str
    has_header: bool | None


def test(
    original: ScriptArguments,
    supporting_files: Files,
    input_file: InputFile | None,
    script_args: str,
    exec_mode: str | None,
    row_limit: int,
    timeout: float | None,
    show_stdin: bool,
) -> pd.DataFrame:
    check_positive("data_row_limit", row_limit)
    check_type("show_stdin", show_stdin, bool, "a bool")
    if input_file is None and original.data is None:
        raise ConflictingArguments("a test needs input_data_file, or a Script with data", 2061)
    image = image_for(exec_mode)
    script = copy.copy(original)
    script.timeout = original.timeout if timeout is None else timeout
    arguments.validate(script)
    script.script_command = " ".join([str(script.script_command).rstrip(), *_quoted_words(script_args)])
    script.files = _local_files(script, supporting_files)
    with _context_for(script) as context:
        script.ctx = context
        if input_file:
            script.data = _uploaded(script, input_file, context)
        source = arguments.source_of(script)
        call = arguments.to_call(script, source)
        with (
            context.session() as session,
            ScriptTest(session, image, say_on_stderr).run(
                call, None if input_file else row_limit, show_stdin, True
            ) as table,
        ):
            return to_pandas(session, f"TABLE {table}")


def _quoted_words(script_args: str) -> list[str]:
    check_type("script_args", script_args, str, "a str")
    try:
        return list(map(shlex.quote, shlex.split(script_args)))
    except ValueError as error:
        raise WrongValue(
            f"script_args cannot be split into words: {error}", hint="Quote as in a shell."
        ) from None


def _local_files(script: ScriptArguments, supporting_files: Files) -> list[FilePath]:
    """Those that are listed, and those in `files_local_path` that the command names."""
    listed = [
        *path_list("files", script.files),
        *path_list("supporting_files", supporting_files),
        *path_list("script_name", script.script_name),
    ]
    names = {arguments.local_path(script, path).name for path in listed}
    named = (
        {name for _, name in files_named_in(str(script.script_command))} if script.files_local_path else set()
    )
    return [*listed, *(name for name in named - names if os.path.isfile(arguments.local_path(script, name)))]


@contextmanager
def _context_for(script: ScriptArguments) -> Iterator[BaseContext]:
    if isinstance(script.data, DataFrame) or script.ctx or BaseContext._current:
        yield arguments.context_of(script)
        return
    with closing(BaseContext(connector(None, None, {}), "client")) as borrowed:
        yield with_operator(borrowed)


def _uploaded(script: ScriptArguments, file: InputFile, context: BaseContext) -> DataFrame:
    """Where the file stands in for the script's data, the script gets that data's columns, order and types."""
    data = arguments.source_of(script)
    # A test's text need not fit the table's lengths.
    types = (
        {name: re.sub(r"^character varying\(\d+\)$", "text", kind) for name, kind in data.types.items()}
        if data
        else {}
    )
    texts = [name for name, kind in types.items() if kind.startswith(("text", "character"))]
    if file.has_header is False:
        texts = [f"column{n}" for n, name in enumerate(types, 1) if name in texts]
    rows = _read(script, file, texts)
    names = (
        list(types)
        if file.has_header is False
        else [match_name(name, types) or name for name in rows.schema.names]
    )
    is_stand_in = len(rows.schema) == len(types) and set(names) == set(types)
    if is_stand_in:
        schema = pa.schema(field.with_name(name) for field, name in zip(rows.schema, names, strict=True))
        rows = pa.RecordBatchReader.from_batches(schema, (batch.rename_columns(names) for batch in rows))
    uploaded = relation.of_upload(context, rows, types if is_stand_in else None)
    return DataFrame(uploaded.select(list(types)) if is_stand_in else uploaded)


def _read(script: ScriptArguments, file: InputFile, text_columns: list[str]) -> pa.RecordBatchReader:
    if isinstance(file.content, pa.RecordBatchReader):
        return file.content
    check_path("input_data_file", file.content)
    check_type("data_file_delimiter", file.delimiter, str | None, "a str")
    check_type("data_file_quote_char", file.quote, str, "a str")
    check_type("data_file_header", file.has_header, bool | None, "a bool")
    path = arguments.local_path(script, file.content)
    if not os.path.exists(path):
        raise MissingFile(
            f"cannot find {str(path)!r}", 2300, hint="A relative path starts at files_local_path."
        )
    # A tab is teradataml's default, but no one means it for a file that is called CSV.
    usual = None if ".csv" in map(str.lower, path.suffixes) else "\t"
    delimiter = usual if file.delimiter is None else file.delimiter
    with options_spelled(_as_argument):
        return read(path, ReadOptions(delimiter, file.quote, file.has_header, text_columns=text_columns))


def _as_argument(option: str, value: object) -> str:
    arguments = {
        "header": "data_file_header",
        "delimiter": "data_file_delimiter",
        "quote": "data_file_quote_char",
    }
    return f"{arguments[option]}={value!r}" if option in arguments else as_flag_and_keyword(option, value)
