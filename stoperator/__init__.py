"""Teradata's SCRIPT table operator, on PostgreSQL."""

from importlib import import_module
from typing import TYPE_CHECKING

# To export a name, import it here, add it to __all__, and see that its module is in _MODULES.
if TYPE_CHECKING:
    from collections import OrderedDict

    from stoperator.client.column import Column
    from stoperator.client.context import Context
    from stoperator.client.contexts import (
        create_context,
        get_connection,
        get_context,
        remove_context,
        set_context,
    )
    from stoperator.client.dataframe import DataFrame
    from stoperator.client.environments import (
        create_environment,
        list_environments,
        list_packages,
        remove_environment,
    )
    from stoperator.client.errors import (
        ArgumentError,
        ConflictingArguments,
        MissingFile,
        NoContext,
        TeradataMlException,
        UnknownAttribute,
        UnknownColumn,
        WrongType,
        WrongValue,
    )
    from stoperator.client.files import install_file, list_files, remove_file
    from stoperator.client.function_methods import GroupBy
    from stoperator.client.loading import copy_to_sql, db_drop_table, load_example_data
    from stoperator.client.names import in_schema
    from stoperator.client.plain_sql import execute_sql
    from stoperator.client.preview import display
    from stoperator.client.reader import read_file
    from stoperator.client.runs import Run, view_log
    from stoperator.client.sandbox import cleanup_sandbox_env, copy_files_from_container, setup_sandbox_env
    from stoperator.client.script import Script
    from stoperator.client.types import (
        BIGINT,
        BLOB,
        BYTE,
        BYTEINT,
        CHAR,
        CLOB,
        DATE,
        DECIMAL,
        FLOAT,
        INTEGER,
        INTERVAL_DAY,
        INTERVAL_DAY_TO_HOUR,
        INTERVAL_DAY_TO_MINUTE,
        INTERVAL_DAY_TO_SECOND,
        INTERVAL_HOUR,
        INTERVAL_HOUR_TO_MINUTE,
        INTERVAL_HOUR_TO_SECOND,
        INTERVAL_MINUTE,
        INTERVAL_MINUTE_TO_SECOND,
        INTERVAL_MONTH,
        INTERVAL_SECOND,
        INTERVAL_YEAR,
        INTERVAL_YEAR_TO_MONTH,
        NUMBER,
        PERIOD_DATE,
        PERIOD_TIME,
        PERIOD_TIMESTAMP,
        SMALLINT,
        TIME,
        TIMESTAMP,
        VARBYTE,
        VARCHAR,
    )
    from stoperator.errors import (
        BadValue,
        Cancelled,
        CannotResume,
        CharsetError,
        ClientOnly,
        CommandNotFound,
        ConfinementUnavailable,
        ConflictingOptions,
        DatabaseError,
        DuplicateFile,
        DuplicateObject,
        EngineUnavailable,
        EnvironmentUnavailable,
        Error,
        FunctionUnavailable,
        InputFileError,
        InvalidFile,
        InvalidJob,
        InvalidKey,
        InvalidOption,
        InvalidRequirements,
        InvalidReturns,
        InvalidSource,
        InvalidTarget,
        JobFailed,
        JobRunning,
        LimitExceeded,
        MalformedLine,
        MemoryLimitExceeded,
        PartitionsSkipped,
        PermissionDenied,
        RestartNeeded,
        ScriptFailed,
        ScriptKilled,
        SetupError,
        SpoolFull,
        StagingRefused,
        TimeLimitExceeded,
        UndefinedFile,
        UndefinedObject,
        UnsendableValue,
        UntranslatableSql,
    )
    from stoperator.jobs.job import Job, drop_job, run_job

__all__ = [
    "BIGINT",
    "BLOB",
    "BYTE",
    "BYTEINT",
    "CHAR",
    "CLOB",
    "DATE",
    "DECIMAL",
    "FLOAT",
    "INTEGER",
    "INTERVAL_DAY",
    "INTERVAL_DAY_TO_HOUR",
    "INTERVAL_DAY_TO_MINUTE",
    "INTERVAL_DAY_TO_SECOND",
    "INTERVAL_HOUR",
    "INTERVAL_HOUR_TO_MINUTE",
    "INTERVAL_HOUR_TO_SECOND",
    "INTERVAL_MINUTE",
    "INTERVAL_MINUTE_TO_SECOND",
    "INTERVAL_MONTH",
    "INTERVAL_SECOND",
    "INTERVAL_YEAR",
    "INTERVAL_YEAR_TO_MONTH",
    "NUMBER",
    "PERIOD_DATE",
    "PERIOD_TIME",
    "PERIOD_TIMESTAMP",
    "SMALLINT",
    "TIME",
    "TIMESTAMP",
    "VARBYTE",
    "VARCHAR",
    "ArgumentError",
    "BadValue",
    "Cancelled",
    "CannotResume",
    "CharsetError",
    "ClientOnly",
    "Column",
    "CommandNotFound",
    "ConfinementUnavailable",
    "ConflictingArguments",
    "ConflictingOptions",
    "Context",
    "DataFrame",
    "DatabaseError",
    "DuplicateFile",
    "DuplicateObject",
    "EngineUnavailable",
    "EnvironmentUnavailable",
    "Error",
    "FunctionUnavailable",
    "GroupBy",
    "InputFileError",
    "InvalidFile",
    "InvalidJob",
    "InvalidKey",
    "InvalidOption",
    "InvalidRequirements",
    "InvalidReturns",
    "InvalidSource",
    "InvalidTarget",
    "Job",
    "JobFailed",
    "JobRunning",
    "LimitExceeded",
    "MalformedLine",
    "MemoryLimitExceeded",
    "MissingFile",
    "NoContext",
    "OrderedDict",
    "PartitionsSkipped",
    "PermissionDenied",
    "RestartNeeded",
    "Run",
    "Script",
    "ScriptFailed",
    "ScriptKilled",
    "SetupError",
    "SpoolFull",
    "StagingRefused",
    "TeradataMlException",
    "TimeLimitExceeded",
    "UndefinedFile",
    "UndefinedObject",
    "UnknownAttribute",
    "UnknownColumn",
    "UnsendableValue",
    "UntranslatableSql",
    "WrongType",
    "WrongValue",
    "cleanup_sandbox_env",
    "copy_files_from_container",
    "copy_to_sql",
    "create_context",
    "create_environment",
    "db_drop_table",
    "display",
    "drop_job",
    "execute_sql",
    "get_connection",
    "get_context",
    "in_schema",
    "install_file",
    "list_environments",
    "list_files",
    "list_packages",
    "load_example_data",
    "read_file",
    "remove_context",
    "remove_environment",
    "remove_file",
    "run_job",
    "set_context",
    "setup_sandbox_env",
    "view_log",
]

# Searched in this order, so the light ones come first.
_MODULES = (
    "stoperator.errors",
    "stoperator.client.errors",
    "collections",
    "stoperator.client.types",
    "stoperator.client.names",
    "stoperator.client.context",
    "stoperator.client.contexts",
    "stoperator.client.plain_sql",
    "stoperator.client.column",
    "stoperator.client.preview",
    "stoperator.client.dataframe",
    "stoperator.client.function_methods",
    "stoperator.client.loading",
    "stoperator.client.files",
    "stoperator.client.environments",
    "stoperator.client.runs",
    "stoperator.client.sandbox",
    "stoperator.client.script",
    "stoperator.client.reader",
    "stoperator.jobs.job",
)

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, since pandas and SQLAlchemy take a second to load."""
        if name in __all__:
            for module in map(import_module, _MODULES):
                if hasattr(module, name):
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
