"""Runs a file as BTEQ does: it goes on after a failure, and obeys .IF, .GOTO and .QUIT."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psycopg
from psycopg.pq import TransactionStatus

from stoperator.db.connection import Connection
from stoperator.errors import TERADATA_NUMBERS, Cancelled, Error, translated_errors
from stoperator.placement.base import Placement
from stoperator.teradata.fastload import FastLoad
from stoperator.teradata.files import Install
from stoperator.teradata.statement_text import StatementText, split
from stoperator.teradata.syntax import commands, nodes
from stoperator.teradata.translator import ResultQuery, Translation, Translator

_RESULT = "pg_temp.sto_sql_result"


class Listener(Protocol):
    def rows(self, table: str) -> None: ...
    def notice(self, statement: StatementText, text: str) -> None: ...
    def failure(self, statement: StatementText, error: Error) -> None: ...


@dataclass
class Runner:
    connection: Connection
    placement: Placement
    encoding: str
    stop_on_error: bool
    has_failed: bool = False
    _error_code: int = 0
    _activity_count: int = 0

    def run(self, text: str, translator: Translator, listener: Listener) -> int:
        """Gives the status that the file quits with. Any status but 0 means that later files must not run."""
        statements = split(text)
        for statement in statements:
            try:
                with translated_errors():
                    translation = translator.translate(statement)
                    if not isinstance(jump := translation.action, nodes.Jump):
                        self._execute(translation, statement, listener)
                    elif self._holds(jump):
                        if jump.label is None:
                            return self._value(jump.status)
                        _skip_to(jump.label, statements, translator)
            except Error as error:
                self._fail(statement, error, listener)
                # Going on after a failed jump could run statements that the file meant to skip.
                is_fatal = (
                    statement.word in commands.JUMP_WORDS
                    or isinstance(error, Cancelled)
                    or self.connection.closed
                )
                if self.stop_on_error or is_fatal:
                    return 1
        return 0

    def _value(self, name: int | str) -> int:
        named = {
            "ERRORCODE": self._error_code,
            "ERRORLEVEL": 8 * self.has_failed,
            "ACTIVITYCOUNT": self._activity_count,
        }
        return named[name] if isinstance(name, str) else name

    def _holds(self, jump: nodes.Jump) -> bool:
        if jump.condition is None:
            return True
        name, sign, number = jump.condition
        return bool(commands.COMPARISONS[sign](self._value(name), number))

    def _execute(self, translation: Translation, statement: StatementText, listener: Listener) -> None:
        for text in translation.notices:
            listener.notice(statement, text)
        connection, count = self.connection, 0
        for table, call in translation.scripts.items():
            self.placement.run_into(connection, table, call)
        match action := translation.action:
            case ResultQuery():
                # The rows are stored first, so that the script runs once and a failure prints no rows.
                count = connection.execute(f"CREATE TABLE {_RESULT} AS {action.sql}").rowcount
                listener.rows(_RESULT)
                connection.execute(f"DROP TABLE {_RESULT}")
            case nodes.Ignored():
                listener.notice(statement, f"ignored, as {action.reason}")
            case Install():
                connection.execute(*action.bound())
            case FastLoad():
                records, count = action.run(connection, self.encoding)
                duplicates = (
                    f"; duplicates dropped, as FastLoad does: {records - count:,}" if records > count else ""
                )
                listener.notice(statement, f"loaded {count:,} rows into {action.table}{duplicates}")
            case nodes.Transaction():
                if (action.verb == "BEGIN") == self.in_transaction and action.verb != "ROLLBACK":
                    problem = (
                        "a transaction is open already" if self.in_transaction else "no transaction is open"
                    )
                    raise Error(problem, hint="Transactions do not nest here, and a failure ends one.")
                connection.execute(action.verb)
            case str() if action:
                cursor = connection.execute(action)
                while cursor.nextset():
                    pass
                count = max(cursor.rowcount, 0)
        for table in translation.scripts:
            connection.execute(f"DROP TABLE {table}")
        if not statement.text.startswith("."):
            self._error_code, self._activity_count = 0, count

    @property
    def in_transaction(self) -> bool:
        return self.connection.info.transaction_status in (
            TransactionStatus.INTRANS,
            TransactionStatus.INERROR,
        )

    def _fail(self, statement: StatementText, error: Error, listener: Listener) -> None:
        listener.failure(statement, error)
        self.has_failed = True
        self._error_code, self._activity_count = TERADATA_NUMBERS.get(error.sqlstate or "", 1), 0
        if self.in_transaction:
            listener.notice(statement, "the transaction is rolled back, as on Teradata")
            with suppress(psycopg.Error):
                self.connection.rollback()


def _skip_to(label: str, statements: Iterator[StatementText], translator: Translator) -> None:
    if not any(
        statement.word == "LABEL" and translator.translate(statement).action == nodes.Label(label)
        for statement in statements
    ):
        raise Error(f"no .LABEL {label} follows", hint="Add it. A jump goes only forwards.")
