"""The three modes of `stoperator sql`: run, check and translate. Each prints its results and gives the exit status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from stoperator.cli.options import OutputFormat
from stoperator.cli.output import print_rows, write
from stoperator.db.connection import Connection
from stoperator.errors import Error, UntranslatableSql
from stoperator.placement.base import Placement
from stoperator.teradata.catalog import Catalog
from stoperator.teradata.context import TranslationOptions
from stoperator.teradata.dry_run import DryRunCatalog, Verdict, ends_file, for_psql, verdicts
from stoperator.teradata.runner import Runner
from stoperator.teradata.statement_text import StatementText
from stoperator.teradata.translator import Translator
from stoperator.terminal import printable, say_on_stderr


class SqlFile(NamedTuple):
    name: str
    sql: str
    folder: Path


@dataclass
class _Printer:
    name: str
    connection: Connection
    format: OutputFormat

    def rows(self, table: str) -> None:
        print_rows(self.connection, table, self.format)

    def notice(self, statement: StatementText, text: str) -> None:
        say_on_stderr(f"Notice: {self.name}, line {statement.line}: {text}")

    def failure(self, statement: StatementText, error: Error) -> None:
        say_on_stderr(_located(self.name, statement, error))


def _located(name: str, statement: StatementText, error: Error) -> str:
    line = "" if isinstance(error, UntranslatableSql) else f"line {statement.line}: "
    return f"Error: {name}, {line}{error}"


def _print(text: str) -> None:
    write([f"{text}\n".encode(errors="backslashreplace")])


def run(
    files: Sequence[SqlFile],
    options: TranslationOptions,
    connection: Connection,
    placement: Placement,
    *,
    format: OutputFormat,
    encoding: str,
    stop_on_error: bool,
) -> int:
    if not placement.runs_in_database:
        options = replace(options, new_table=(f"pg_temp.sto_script_{n}" for n in count(1)).__next__)
    runner, status = Runner(connection, placement, encoding, stop_on_error), 0
    for file in files:
        translator = Translator(Catalog(connection), replace(options, folder=file.folder))
        status = runner.run(file.sql, translator, _Printer(file.name, connection, format))
        if status:
            break
    if runner.in_transaction:
        connection.rollback()
        raise Error("the last transaction was never ended, and is rolled back", hint="End it with ET.")
    # The system keeps only the low byte of an exit status, and 256 must not pass for success.
    return (status % 256 or 1) if status else int(runner.has_failed)


def _verdicts(
    files: Sequence[SqlFile], options: TranslationOptions, connection: Connection | None
) -> Iterator[tuple[str, Iterator[Verdict]]]:
    catalog = DryRunCatalog(connection)
    for file in files:
        yield file.name, verdicts(file.sql, Translator(catalog, replace(options, folder=file.folder)))


def check(files: Sequence[SqlFile], options: TranslationOptions, connection: Connection | None) -> int:
    counts = Counter[str]()
    for name, found in _verdicts(files, options, connection):
        for statement, status, remarks, _ in found:
            counts[status] += 1
            heading = f"{name}:{statement.line}: {status}: {statement.summary()}"
            _print(printable("\n    ".join([heading, *remarks])))
    _print(", ".join(f"{number} {status}" for status, number in counts.items()) or "no statements")
    return int("unsupported" in counts)


def translate(files: Sequence[SqlFile], options: TranslationOptions, connection: Connection | None) -> int:
    status = 0
    for name, found in _verdicts(files, options, connection):
        for verdict in found:
            statement, remarks = verdict.statement, verdict.remarks
            try:
                sql = for_psql(verdict)
            except Error as error:
                say_on_stderr(_located(name, statement, error))
                sql, remarks, status = "", [f"NOT TRANSLATED: {error.message}"], 1
            if sql or remarks:
                comments = [f"{name}:{statement.line}: {statement.summary()}", *remarks]
                lines = [f"-- {' '.join(printable(comment).split())}" for comment in comments]
                _print("\n".join([*lines, *filter(None, [sql]), ""]))
            if ends_file(verdict.outcome):
                break
    return status
