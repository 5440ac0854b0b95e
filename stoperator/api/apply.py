"""Apply: teradataml's interface to APPLY, which is a Script that runs in a user environment and speaks CSV."""

from __future__ import annotations

from typing import Any

from stoperator.api import arguments
from stoperator.api.arguments import Flags, ScriptData
from stoperator.api.declarations import Returns
from stoperator.api.script import Script
from stoperator.api.user_environments import UserEnv, get_env
from stoperator.checks import FilePath, Names, check_choice, check_text
from stoperator.errors import WrongValue
from stoperator.readers.local_files import check_path
from stoperator.teradata import user_environments


class Apply(Script):
    """A command that runs with the libraries of the environment `env_name`, and with its files in the working folder.

    Fields are separated by commas, and quoted only where they need it. Further keywords are Script's.

    >>> env = create_env("words")
    >>> apply = Apply(DataFrame("barrier"), apply_command="cut -d, -f2", returns={"said": VARCHAR(30)}, env_name=env)
    >>> apply.execute_script()
                        said
    Old Macdonald Had A Farm
    >>> remove_env("words")
    True
    """

    def __init__(
        self,
        data: ScriptData | None = None,
        script_name: FilePath | None = None,
        files_local_path: FilePath | None = None,
        apply_command: str | None = None,
        delimiter: str = ",",
        returns: Returns | None = None,
        quotechar: str | None = None,
        env_name: str | UserEnv | None = None,
        style: str = "csv",
        data_partition_column: Names | None = None,
        data_hash_column: Names | None = None,
        data_order_column: Names | None = None,
        is_local_order: bool = False,
        sort_ascending: Flags = True,
        nulls_first: Flags = True,
        **options: Any,
    ) -> None:
        if apply_command is None or env_name is None:
            raise WrongValue("apply_command and env_name must be given", 2001)
        check_text("style", style)
        check_choice("style", style.lower(), ["csv"])
        super().__init__(
            data,
            script_name,
            files_local_path,
            apply_command,
            delimiter,
            "*" if returns is None else returns,
            None,
            None,
            quotechar,
            data_partition_column,
            data_hash_column,
            data_order_column,
            is_local_order,
            sort_ascending,
            nulls_first,
            **options,
        )
        context = arguments.context_of(self)
        self.env = get_env(env_name.env_name if isinstance(env_name, UserEnv) else env_name, ctx=context)
        with context.session() as session:
            vars(self).update(user_environments.options(session, self.env.env_name))

    @property
    def apply_command(self) -> str | None:
        return self.script_command

    @apply_command.setter
    def apply_command(self, command: str) -> None:
        self.script_command = command

    def install_file(self, file_name: FilePath, replace: bool = False) -> bool:  # type: ignore[override]
        """Install a file from `files_local_path` in the environment."""
        check_path("file_name", file_name)
        return self.env.install_file(arguments.local_path(self, file_name), replace)

    def remove_file(self, file_name: str) -> bool:  # type: ignore[override]
        """Remove a file from the environment."""
        return self.env.remove_file(file_name)
