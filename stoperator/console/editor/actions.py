"""What can be done with a draft. Each action does it, and also spells the SQL and the Python that do the same."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from psycopg import sql

from stoperator.console.database import Work
from stoperator.console.editor.draft import Draft
from stoperator.console.editor.languages import FUNCTION
from stoperator.console.formats import counted
from stoperator.console.links import job_link, run_link, table_link
from stoperator.db import contents
from stoperator.db.connection import Connection
from stoperator.db.describe import query_columns
from stoperator.db.installation import has_engine
from stoperator.db.names import TableName, find_table, table_named
from stoperator.db.publish import publish, query_rows, target_named
from stoperator.db.rows import TableColumn
from stoperator.jobs import catalog
from stoperator.jobs.host import JobHost
from stoperator.jobs.runner import run_job
from stoperator.placement.base import OnProgress
from stoperator.placement.choose import default_placement

_STAGE = "pg_temp.output"
_NO_ENGINE = "This installation is client-only, so SQL cannot run scripts here"


class Done(NamedTuple):
    message: str
    # Addresses by their titles.
    links: dict[str, str]
    warning: str | None = None


@dataclass(frozen=True)
class Action(ABC):
    draft: Draft

    @abstractmethod
    def do(self, work: Work, on_progress: OnProgress) -> Done: ...

    @abstractmethod
    def sql(self, connection: Connection) -> str: ...

    @abstractmethod
    def python(self, connection: Connection) -> str: ...

    def question(self, connection: Connection) -> str | None:
        """What the user must agree to first."""
        return None


@dataclass(frozen=True)
class Install(Action):
    replace: bool
    # By default, the draft's name.
    identifier: str = ""

    def do(self, work: Work, on_progress: OnProgress) -> Done:
        connection = work.connect()
        connection.execute(self.sql(connection))
        return Done(f"Installed {self.draft.file_name}.", {})

    def sql(self, connection: Connection) -> str:
        arguments = (
            _literal(self.identifier or self.draft.name),
            _literal(self.draft.file_name),
            _dollar_quoted(self.draft.code),
        )
        return f"SELECT sto.{'replace' if self.replace else 'install'}_file({', '.join(arguments)});"

    def python(self, connection: Connection) -> str:
        return _program(self.draft, "install_file", self.python_call())

    def python_call(self) -> str:
        identifier = _value(self.identifier or self.draft.name)
        return f"install_file({identifier}, {_value(self.draft.file_name)}{', replace=True' * self.replace})"


@dataclass(frozen=True)
class Publish(Action):
    operator: str
    replace: bool

    def do(self, work: Work, on_progress: OnProgress) -> Done:
        # Several statements in one text are one transaction.
        connection = work.connect()
        connection.execute(self.sql(connection))
        if not has_engine(connection):
            return Done("Published.", {}, f"{_NO_ENGINE}. The operator needs an engine or a worker.")
        source = _literal(self.draft.source) if self.draft.source else ""
        return Done(f"Published. Call it as: SELECT * FROM {self.operator}({source})", {})

    def sql(self, connection: Connection) -> str:
        return f"{Install(self.draft, self.replace).sql(connection)}\n{self._creation(connection)};"

    def python(self, connection: Connection) -> str:
        install = Install(self.draft, self.replace).python_call()
        return _program(
            self.draft,
            "execute_sql, install_file",
            f"{install}\nexecute_sql({_value(self._creation(connection))})",
        )

    def _creation(self, connection: Connection) -> str:
        call = self.draft.call()
        # An operator's columns do not follow its source.
        returns = (
            _output_columns(connection, self.draft)
            if "*" in self.draft.returns
            else call.options.get("returns")
        )
        options = {**call.options, "returns": returns, "replace": self.replace or None}
        return _select("sto.create_operator", [self.operator, call.command], options)


@dataclass(frozen=True)
class RunCall(Action):
    if_exists: str

    def do(self, work: Work, on_progress: OnProgress) -> Done:
        connection = work.connect()
        table = target_named(connection, self.draft.into, self.if_exists)
        placement = default_placement(connection, work.connect)
        store = partial(publish, connection, table, if_exists=self.if_exists)
        outcome = placement.run(connection, self.draft.call(), store, on_progress)
        stored = _stored(outcome.rows, self.draft.into, table)
        links = stored.links | {"See the run": run_link(outcome.run_id)}
        return Done(stored.message, links, outcome.warning.message if outcome.warning else None)

    def sql(self, connection: Connection) -> str:
        call = self.draft.call()
        filling = _select("sto.script_into", [_STAGE, call.source, call.command], call.options)
        table, exists = _target(connection, self.draft.into)
        if not exists or self.if_exists == "append":
            storing = _select("sto.script_into", [table, call.source, call.command], call.options) + ";"
        else:
            storing = _storing(connection, self.draft.into, self.if_exists, f"{filling};")
        note = "" if has_engine(connection) else f"-- {_NO_ENGINE}. Run and the Python work.\n"
        return f"{note}{Install(self.draft, replace=True).sql(connection)}\n{storing}"

    def python(self, connection: Connection) -> str:
        draft, call = self.draft, self.draft.call()
        is_table = draft.source in [table.name for table in contents.tables(connection)]
        order, ascending = (
            [name for name, _ in draft.order],
            [is_ascending for _, is_ascending in draft.order],
        )
        keywords = {
            "returns": call.options.get("returns", "*"),
            "data_order_column": order,
            "is_local_order": bool(order and not draft.partition_by),
            "sort_ascending": ascending,
            "nulls_first": ascending,
            "environment": draft.environment,
            "on_error": call.options.get("on_error"),
        }
        data = (
            f"DataFrame{'' if is_table else '.from_query'}({_value(draft.source)})"
            if draft.source
            else "None"
        )
        if call.command is None:
            method = f"groupby({_value(draft.partition_by)}).apply" if draft.partition_by else "map_batches"
            applying = _called(
                f"{data}.{method}", FUNCTION, keywords | {"into": draft.into, "if_exists": self.if_exists}
            )
            return f"{draft.code}\n\n{_program(None, 'DataFrame', applying)}"
        script = {
            "script_command": call.command,
            "files": [draft.file_name],
            "data_partition_column": draft.partition_by,
        }
        running = f"script.execute_script(into={_value(draft.into)}, if_exists={_value(self.if_exists)})"
        making = f"script = {_called('Script', data, script | keywords)}"
        return _program(draft, "DataFrame, Script", f"{making}\n{running}")


@dataclass(frozen=True)
class RunQuery(Action):
    if_exists: str

    def do(self, work: Work, on_progress: OnProgress) -> Done:
        connection, query = work.connect(), self.draft.query()
        with connection.transaction():
            table = target_named(connection, self.draft.into, self.if_exists)
            columns = [TableColumn(column.name, column.type) for column in query_columns(connection, query)]
            rows = publish(connection, table, query_rows(connection, query, columns), self.if_exists)
        return _stored(rows, self.draft.into, table)

    def sql(self, connection: Connection) -> str:
        table, exists = _target(connection, self.draft.into)
        creating = f"CREATE TABLE {_STAGE if exists else table} AS\n{self.draft.query()};"
        return _storing(connection, self.draft.into, self.if_exists, creating) if exists else creating

    def python(self, connection: Connection) -> str:
        storing = f"rows.to_sql({_value(self.draft.into)}, if_exists={_value(self.if_exists)})"
        return _program(
            None, "DataFrame", f"rows = DataFrame.from_query({_value(self.draft.query())})\n{storing}"
        )


@dataclass(frozen=True)
class SaveJob(Action):
    mode: str
    replace: bool
    runs: bool

    def do(self, work: Work, on_progress: OnProgress) -> Done:
        connection = work.connect()
        job = catalog.create(connection, self.draft.job(connection, self._keys()), self.replace, self.runs)
        links = {"Open the job": job_link(job.project, job.name)}
        if not self.runs:
            return Done(f"Saved the job {job.full_name}.", links)
        run = run_job(JobHost(work.connect), f"{job.project}.{job.name}", {})
        stored = _stored(sum(run.tasks[0].rows.values()), self.draft.into, self.draft.into)
        return Done(stored.message, stored.links | {"See the run": run_link(run.run_id)} | links)

    def sql(self, connection: Connection) -> str:
        name = _literal(self.draft.job(connection, self._keys()).full_name)
        return f"-- SQL cannot define a job. Once it is stored, this has a worker run it.\nSELECT sto.submit_job({name});"

    def python(self, connection: Connection) -> str:
        job = self.draft.job(connection, self._keys())
        lines = [
            f"job = Job({_value(job.name)}, project={_value(job.project)})",
            _called("job.add_task", _value(job.name), self._keys()),
            f"job.create({'replace=True' * self.replace})",
            *["job.execute()"] * self.runs,
        ]
        return _program(self.draft if job.tasks[0].attachments else None, "Job", "\n".join(lines))

    def question(self, connection: Connection) -> str | None:
        # A task has no mode that refuses a table which exists, as the other ways to run do by default.
        is_replacing = self.runs and self.mode == "replace" and _target(connection, self.draft.into)[1]
        return f"Replace the rows of {self.draft.into}?" if is_replacing else None

    def _keys(self) -> dict[str, object]:
        return self.draft.task_keys(self.draft.into, self.mode)


def _stored(rows: int, name: str, table: TableName | str) -> Done:
    return Done(f"Stored {counted(rows, 'row')} in {name}.", {"See the table": table_link(str(table))})


def _target(connection: Connection, name: str) -> tuple[str, bool]:
    """The table as SQL spells it, and whether it exists."""
    wanted = table_named(connection, name)
    found = find_table(connection, wanted)
    query = "SELECT concat_ws('.', quote_ident(%s), quote_ident(%s))"
    [(spelled,)] = connection.execute(query, [wanted.schema, (found or wanted).name])
    return spelled, found is not None


def _storing(connection: Connection, name: str, if_exists: str, staging: str) -> str:
    """For a table that exists. The new rows may be read from it, so `staging` first puts them aside."""
    table, _ = _target(connection, name)
    inserting = f"INSERT INTO {table} TABLE {_STAGE};"
    storing = {
        "fail": f"CREATE TABLE {table} AS TABLE {_STAGE};",
        "append": f"-- Here the columns must be in the table's order.\n{inserting}",
        "replace": f"-- Here the columns must be the table's.\nDELETE FROM {table};\n{inserting}",
    }
    return f"BEGIN;\n{staging}\n{storing[if_exists]}\nDROP TABLE {_STAGE};\nCOMMIT;"


def _output_columns(connection: Connection, draft: Draft) -> str:
    [(columns,)] = connection.execute("SELECT sto.output_columns(%s, %s)", [draft.source, draft.returns])
    return str(columns)


def _literal(value: object) -> str:
    return sql.Literal(value).as_string().strip()


def _dollar_quoted(code: str) -> str:
    marks = (f"$code{number or ''}$" for number in count())
    mark = next(mark for mark in marks if mark not in f"{code}$")
    return f"{mark}{code}{mark}"


def _select(function: str, arguments: list[str | None], options: Mapping[str, object]) -> str:
    named = [f"\n    {name} => {_literal(value)}" for name, value in options.items() if value is not None]
    return f"SELECT {function}({','.join([', '.join(map(_literal, arguments)), *named])})"


def _value(value: object) -> str:
    """As Python spells it."""
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if not isinstance(value, str):
        return repr(value)
    if "\n" in value and value.replace("\n", "").isprintable():
        for quotes in ("'''", '"""'):
            if quotes not in value and not value.endswith((quotes[0], "\\")):
                return f"r{quotes}{value}{quotes}"
    return json.dumps(value, ensure_ascii=False)


def _called(function: str, first: str, keywords: Mapping[str, object]) -> str:
    named = "".join(f"    {name}={_value(value)},\n" for name, value in keywords.items() if value)
    return f"{function}(\n    {first},\n{named})"


def _program(script: Draft | None, names: str, body: str) -> str:
    """It starts by writing the script's file, if there is one."""
    imports = f"from stoperator import {', '.join(sorted([*names.split(', '), 'create_context']))}\n\n"
    if script:
        imports = f"from pathlib import Path\n{imports}"
        imports += f'Path({_value(script.file_name)}).write_text({_value(script.code)}, "utf-8")\n\n'
    return f"{imports}create_context()\n{body}\n"
