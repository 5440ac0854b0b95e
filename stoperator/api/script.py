"""Script: teradataml's interface to the operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
import pyarrow as pa

from stoperator.api import arguments, execution, models
from stoperator.api.arguments import Flags, ScriptArguments, ScriptData
from stoperator.api.dataframe import DataFrame
from stoperator.api.display import display
from stoperator.api.files import install_file, remove_file
from stoperator.api.runs import Run
from stoperator.api.sandbox import setup_sandbox_env
from stoperator.checks import FilePath, Names, check_choice, check_text, require_unix, text_list
from stoperator.db.call import Call
from stoperator.errors import ConflictingArguments, WrongValue
from stoperator.options import TEST_ROW_LIMIT
from stoperator.readers.local_files import check_path

_NO_RESULT = "Result is empty. Please run execute_script first."
_BANNER = "############ STDOUT Output ############"


@dataclass(repr=False, eq=False)
class Script(ScriptArguments):
    """A command that reads `data` on stdin and writes the columns of `returns` on stdout, a line a row.

    The positional arguments are teradataml's. `data` is a DataFrame, a pandas DataFrame or a SQLAlchemy
    select. `returns` is a dict of names and types, or SQL text. `files` ships local files and folders with each run, and
    the other keywords are the SQL options of the same name. Each argument is an attribute too.

    >>> script = Script(
    ...     data=DataFrame("barrier"),
    ...     script_command="python3 mapper.py",
    ...     files=[scripts / "mapper.py"],
    ...     returns={"word": VARCHAR(15), "n": INTEGER},
    ... )
    >>> script.execute_script().to_pandas()["word"].tolist()
    ['1', 'Old', 'Macdonald', 'Had', 'A', 'Farm']
    """

    # Of the latest `execute_script` that succeeded.
    result: DataFrame | None = field(default=None, init=False)
    # Of the latest `execute_script`, failed or not. None if it started no run.
    last_run: Run | None = field(default=None, init=False)
    # The query from `show_query` may read an upload, which must last.
    _shown_call: Call | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        arguments.validate(self)

    def set_data(
        self,
        data: ScriptData,
        data_partition_column: Names | None = None,
        data_hash_column: Names | None = None,
        data_order_column: Names | None = None,
        is_local_order: bool = False,
        sort_ascending: Flags = True,
        nulls_first: Flags = True,
    ) -> None:
        """Change the data and its distribution. Arguments left out go back to their defaults.

        >>> script = Script(script_command="wc -l", returns="n int")
        >>> script.set_data(pandas.DataFrame({"k": ["a", "a", "b"]}), data_partition_column="k")
        >>> script.execute_script().sort("n").to_pandas()["n"].tolist()
        [1, 2]
        """
        if data is None:
            raise WrongValue("data must be given", 2001)
        self.data = data
        self.data_partition_column = data_partition_column
        self.data_hash_column = data_hash_column
        self.data_order_column = data_order_column
        self.is_local_order = is_local_order
        self.sort_ascending = sort_ascending
        self.nulls_first = nulls_first
        arguments.validate(self)

    def execute_script(
        self,
        output_style: str = "TABLE",
        *,
        into: str | None = None,
        if_exists: str = "fail",
        refresh: bool = False,
        key: Names | None = None,
        full: bool = False,
        max_keys: int | None = None,
    ) -> DataFrame:
        """Run the script once, now, into a temporary table. With 'VIEW', run it at each read instead.

        The result lasts while it, or a frame derived from it, is in use. Its `to_sql` keeps it for good.
        With `into` the rows go straight into that table, and `if_exists` is 'fail', 'append' or 'replace'.
        With `refresh` only the keys that have changed since the last refresh of that table are run.

        >>> Script(DataFrame("barrier"), script_command="tr a-z A-Z", returns="*").execute_script()
        id                      name
         1  OLD MACDONALD HAD A FARM
        """
        self.last_run = None
        check_choice("output_style", output_style, ("TABLE", "VIEW"))
        if output_style == "VIEW" and (into is not None or refresh):
            raise ConflictingArguments("into and refresh cannot go with output_style='VIEW'", 2061)
        arguments.validate(self)
        context, source = arguments.context_of(self), arguments.source_of(self)
        call = arguments.to_call(self, source)
        refreshing = execution.refresh_of(source, refresh, key, full, max_keys)
        if display.print_sqlmr_query:
            print(execution.as_query(context, call))
        if output_style == "VIEW":
            rows = execution.as_view(context, call)
        else:
            note_run = partial(setattr, self, "last_run")
            rows = execution.run_now(
                context,
                call,
                arguments.key_types(self, source),
                note_run,
                into,
                if_exists,
                refresh=refreshing,
            )
        self.result = DataFrame(rows)
        return self.result

    def show_query(self) -> str:
        """The same call as a SQL query. It runs nothing.

        >>> query = Script(script_command="echo 7", returns="n int", amps=1).show_query()
        >>> execute_sql(query).fetchall()
        [(7,)]
        """
        arguments.validate(self)
        self._shown_call = arguments.to_call(self, arguments.source_of(self))
        return execution.as_query(arguments.context_of(self), self._shown_call)

    def test_script(
        self,
        supporting_files: FilePath | Sequence[FilePath] | None = None,
        input_data_file: FilePath | pa.RecordBatchReader | None = None,
        script_args: str = "",
        exec_mode: str | None = None,
        *,
        data_file_delimiter: str | None = None,
        data_file_quote_char: str = '"',
        data_file_header: bool | None = None,
        data_row_limit: int = TEST_ROW_LIMIT,
        timeout: float | None = None,
        show_stdin: bool = False,
        password: str | None = None,
        logmech: str | None = None,
        logdata: str | None = None,
    ) -> pd.DataFrame:
        """Try the local script on a file, or on the first rows of `data`. It installs and changes nothing.

        It runs in the sandbox once one is set up, else on this machine; `exec_mode` says 'sandbox' or 'local'.
        Paths start at `files_local_path`. With `returns={}`, columns are proposed. The login arguments have
        no effect.

        >>> script = Script(script_name="mapper.py", files_local_path=scripts,
        ...                 script_command="python3 mapper.py", returns="word text, n int")
        >>> script.test_script(input_data_file="../barrier.csv").shape
        (6, 2)
        """
        require_unix("testing a script")
        from stoperator.api import test_script

        file = None
        if input_data_file is not None:
            file = test_script.InputFile(
                input_data_file, data_file_delimiter, data_file_quote_char, data_file_header
            )
        return test_script.test(
            self, supporting_files, file, script_args, exec_mode, data_row_limit, timeout, show_stdin
        )

    def setup_sto_env(self, docker_image_location: FilePath | None = None) -> None:
        """Load the sandbox's image from a tar file, or build it, as `setup_sandbox_env` does.

        >>> script.setup_sto_env(docker_image_location="image.tar")  # doctest: +SKIP
        """
        setup_sandbox_env(docker_image_location)

    setup_test_env = setup_sto_env

    def install_file(
        self,
        file_identifier: str,
        file_name: FilePath,
        is_binary: bool = False,
        replace: bool = False,
        force_replace: bool = False,
    ) -> None:
        """Install a file from `files_local_path`, as the module's `install_file` does.

        >>> script = Script(files_local_path=scripts, script_command="./mapper.py", returns="w text, n int")
        >>> script.install_file("mapper", "mapper.py", replace=True)
        File mapper.py replaced in PostgreSQL
        """
        check_path("file_name", file_name)
        path = arguments.local_path(self, file_name)
        install_file(
            file_identifier, path, True, is_binary, replace, force_replace, ctx=arguments.context_of(self)
        )

    def remove_file(self, file_identifier: str, force_remove: bool = False) -> None:
        """Remove an installed file, as the module's `remove_file` does.

        >>> install_file("mapper", scripts / "mapper.py", suppress_output=True)
        True
        >>> Script(script_command="python3 mapper.py", returns="w text, n int").remove_file("mapper")
        File mapper removed from PostgreSQL
        """
        remove_file(file_identifier, force_remove, ctx=arguments.context_of(self))

    def deploy(
        self,
        model_column: str,
        partition_columns: Names | None = None,
        model_file_prefix: str | None = None,
        retry: int = 3,
        retry_timeout: int = 30,
    ) -> list[str] | str:
        """Install each result row's model as a binary file, all or none, and return their names.

        A name is the prefix and the row's `partition_columns`, or its number. A BLOB is stored as it is, and
        a CLOB is decoded from base64. No lock stands in the way, so the retry arguments have no effect.

        >>> script = Script(DataFrame("barrier"), script_command="echo 1,beef", delimiter=",",
        ...                 returns={"id": INTEGER, "model": BLOB})
        >>> result = script.execute_script()
        >>> script.deploy("model", partition_columns="id", model_file_prefix="fit")
        ['fit_1']
        """
        check_text("model_column", model_column)
        keys = text_list("partition_columns", partition_columns)
        if model_file_prefix is not None:
            check_text("model_file_prefix", model_file_prefix)
        if self.result is None:
            return _NO_RESULT
        return models.deploy(self.result._relation, model_column, keys, model_file_prefix)

    def __repr__(self) -> str:
        return _NO_RESULT if self.result is None else f"{_BANNER}\n\n{self.result!r}"
