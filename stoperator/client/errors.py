"""Mistakes that the Python interface finds before it asks the database."""

from __future__ import annotations

from stoperator.errors import ConflictingOptions, Error, InputFileError, InvalidKey, InvalidOption


class ArgumentError(Error):
    """A call's arguments are unfit. `code` is the number that teradataml gives the same mistake."""

    def __init__(self, message: str, code: int | None = None, *, hint: str | None = None) -> None:
        super().__init__(f"{message} (TDML_{code})" if code else message, hint=hint)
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


class MissingFile(ArgumentError, InputFileError):
    """A local file cannot be read."""


class NoContext(Error):
    """No context is open, or the one in use was closed."""


# So that a port's `except TeradataMlException` catches every error.
TeradataMlException = Error
