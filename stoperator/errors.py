"""One class for each kind of mistake. The SQLSTATE selects the class, so no client parses a message."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import psycopg

# Teradata's numbers for the errors that its programs test for: no such table, and table exists.
TERADATA_NUMBERS = {"42P01": 3807, "42P07": 3803}


class Error(Exception):
    """The root of every stoperator error: what happened, the evidence, and what to do."""

    sqlstate: str | None = None
    # The domain whose check failed, if that is what PostgreSQL reports.
    datatype: str | None = None
    # teradataml's number for the same mistake, where it has one.
    code: int | None = None
    # The run that failed, if one had started and is in the run log.
    run_id: str | None = None
    # The key of the partition that failed. From a DataFrame's method or a Script it is as `group.name` has it, and
    # otherwise it is a tuple of texts.
    key: Any = None
    _by_sqlstate: ClassVar[dict[str, type[Error]]] = {}

    def __init_subclass__(cls, sqlstate: str | None = None) -> None:
        if sqlstate:
            cls.sqlstate = sqlstate
            Error._by_sqlstate[sqlstate] = cls

    def __init__(self, message: str, *, detail: str | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.hint = hint

    def __str__(self) -> str:
        return self.text(f"{self.message} (TDML_{self.code})" if self.code else self.message)

    def text(self, first_line: str | None = None) -> str:
        """The message, the detail and the hint. teradataml's number is left to `str`."""
        lines = [first_line or self.message, self.detail, self.hint and f"Hint: {self.hint}"]
        return "\n".join(filter(None, lines))


class DatabaseError(Error):
    """PostgreSQL raised an error of its own; `sqlstate` holds its code."""


class SetupError(Error):
    """The server or the installation is missing or unfit."""


class InputFileError(Error):
    """A local file is missing, unreadable or ambiguous."""


class UntranslatableSql(Error, ValueError):
    """Teradata SQL is malformed, or has no equal in PostgreSQL. `line` and `column` say where."""

    def __init__(self, message: str, line: int, column: int, *, hint: str | None = None) -> None:
        super().__init__(f"line {line}, column {column}: {message}", hint=hint)
        self.line = line
        self.column = column


class PermissionDenied(DatabaseError, sqlstate="42501"):
    """The role lacks a right."""


class Cancelled(DatabaseError, sqlstate="57014"):
    """The call was cancelled."""


class InvalidOption(Error, ValueError, sqlstate="ST001"):
    """An option has a value that it cannot take."""


class ConflictingOptions(Error, ValueError, sqlstate="ST002"):
    """Two options exclude each other."""


class InvalidSource(Error, ValueError, sqlstate="ST003"):
    """The source is no table, view or query."""


class InvalidKey(Error, ValueError, sqlstate="ST004"):
    """A partition, hash or order key is unknown, or cannot be sorted or hashed."""


class InvalidReturns(Error, ValueError, sqlstate="ST005"):
    """The declared output columns are malformed, or differ from those the caller expects."""


class InvalidTarget(Error, ValueError, sqlstate="ST006"):
    """The result cannot go into the named table."""


class DuplicateFile(Error, sqlstate="ST101"):
    """A file with this identifier or name is already installed."""


class UndefinedFile(Error, sqlstate="ST102"):
    """No file with this identifier is installed."""


class InvalidFile(Error, ValueError, sqlstate="ST103"):
    """A file's identifier, name or content cannot be stored."""


class UndefinedObject(Error, sqlstate="ST104"):
    """No such schema, role, authorization, environment, job or run."""


class DuplicateObject(Error, sqlstate="ST105"):
    """An operator, authorization, environment or job with this name exists."""


class InvalidRequirements(Error, ValueError, sqlstate="ST106"):
    """An environment's requirements are malformed, or no versions satisfy them."""


class UnsendableValue(Error, sqlstate="ST201"):
    """A source value holds the delimiter or a line break, and no quotechar is set."""


class CharsetError(Error, sqlstate="ST202"):
    """Text does not fit the charset, on its way to the script or back."""


class MalformedLine(Error, sqlstate="ST203"):
    """A line of output has the wrong number of fields, or a broken quote."""


class BadValue(Error, sqlstate="ST204"):
    """A field of output does not fit its column's type."""


class ScriptFailed(Error, sqlstate="ST301"):
    """The script exited with a non-zero status."""


class ScriptKilled(ScriptFailed, sqlstate="ST302"):
    """The script died of a signal."""


class CommandNotFound(ScriptFailed, sqlstate="ST303"):
    """The shell could not find or start the command."""


class LimitExceeded(Error, sqlstate="ST401"):
    """The call passed one of the limits, which the message names."""


class TimeLimitExceeded(LimitExceeded, sqlstate="ST402"):
    """The run, an instance or a wait for other runs took longer than its timeout."""


class MemoryLimitExceeded(LimitExceeded, sqlstate="ST403"):
    """An instance used more memory than its limit."""


class SpoolFull(LimitExceeded, sqlstate="ST404"):
    """The run's input and output need more disk space than it may take."""


class PartitionsSkipped(Error, UserWarning, sqlstate="01ST1"):
    """A warning: on_error => 'skip' dropped the output of some partitions."""


class EngineUnavailable(Error, sqlstate="ST501"):
    """The engine could not start, or stopped in mid-run."""


class ConfinementUnavailable(Error, sqlstate="ST502"):
    """Scripts cannot be confined on this host, and the caller may not run them unconfined."""


class ClientOnly(Error, sqlstate="ST504"):
    """The database has no engine, so scripts run only in client placement."""


class FunctionUnavailable(Error, sqlstate="ST505"):
    """A Python function cannot be shipped, or cannot be loaded where it runs."""


class EnvironmentUnavailable(Error, sqlstate="ST506"):
    """An environment cannot be built where the script runs."""


class InvalidJob(Error, ValueError, sqlstate="ST601"):
    """A job's definition has a mistake."""


class JobFailed(Error, sqlstate="ST602"):
    """A task failed. `task` is its name, and the error's `__cause__` is the task's own."""

    task: str


class JobRunning(Error, sqlstate="ST603"):
    """The job is running already."""


class RestartNeeded(Error, sqlstate="ST604"):
    """The job's failed run appended rows, which a fresh run would append again."""


class CannotResume(Error, sqlstate="ST605"):
    """There is no failed run to go on with, or not with these parameters or on this machine."""


class ExpectationFailed(Error, sqlstate="ST606"):
    """A task's new rows do not meet its `expect`, and were not published."""


class JobChanged(Error, sqlstate="ST607"):
    """Someone else has saved or dropped the job since it was read."""


class ArgumentError(Error):
    """A call's arguments are unfit. `code` is the number that teradataml gives the same mistake."""

    def __init__(self, message: str, code: int | None = None, *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.code = code


class WrongType(ArgumentError, TypeError):
    """An argument has a type that it cannot take."""


class WrongValue(ArgumentError, InvalidOption):
    """An argument is missing, or has a value that it cannot take."""


class ConflictingArguments(ArgumentError, ConflictingOptions):
    """Two arguments exclude each other, or one needs another."""


class UnknownColumn(ArgumentError, InvalidKey):
    """The data has no column of this name."""


class UnknownAttribute(UnknownColumn, AttributeError):
    """`df.name` is neither a member nor a column."""


class UnknownGroup(ArgumentError, KeyError):
    """No row has this key."""


class MissingFile(ArgumentError, InputFileError):
    """A local file cannot be read."""


class NoContext(Error):
    """No context is open, or the one in use was closed."""


class ContextBusy(Error):
    """Another thread has left a transaction open in the context."""


# So that a port's `except TeradataMlException` catches every error.
TeradataMlException = Error


def with_sqlstate(
    sqlstate: str | None, message: str, detail: str | None = None, hint: str | None = None
) -> Error:
    error = Error._by_sqlstate.get(sqlstate or "", DatabaseError)(message, detail=detail, hint=hint)
    error.sqlstate = sqlstate
    return error


def from_psycopg(error: psycopg.Error) -> Error:
    return from_report(error.diag, error.sqlstate, str(error))


def from_report(report: psycopg.errors.Diagnostic, sqlstate: str | None, otherwise: str = "") -> Error:
    """PostgreSQL's error or warning. One that libpq has raised by itself has no report, and says `otherwise`."""
    ours = with_sqlstate(
        sqlstate, report.message_primary or otherwise, report.message_detail, report.message_hint
    )
    ours.datatype = report.datatype_name
    if (report.schema_name, report.table_name) == ("sto", "runs"):
        ours.run_id = report.constraint_name
        key = json.loads(report.column_name or "null")
        ours.key = key and tuple(key)
    return ours


@contextmanager
def translated_errors() -> Iterator[None]:
    """Raise psycopg's errors as ours."""
    import psycopg

    try:
        yield
    except psycopg.Error as error:
        raise from_psycopg(error) from None
