"""An operator task: one SCRIPT call, of a command or of a Python function."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psycopg

from stoperator.db.call import Call
from stoperator.db.connection import Connection
from stoperator.db.planner import plan_call
from stoperator.db.publish import scratch_name, staged
from stoperator.db.rows import WrittenTable
from stoperator.db.run_log import logged_run, name_of
from stoperator.errors import Error
from stoperator.jobs.definition import JobDefinition, Key, TaskChecker, optional
from stoperator.jobs.grants import Grants
from stoperator.jobs.kinds.base import ProgramTask, empty_table, validate_source
from stoperator.jobs.session import TaskSession
from stoperator.jobs.validation import Mistake, at, at_least, one_of, refuse_both, text
from stoperator.options import CALL_OPTIONS, INPUT_OPTIONS
from stoperator.placement.base import Outcome, Placement

_LOGGED_INSTANCES = 100


class OperatorTask(ProgramTask):
    kind = "operator"
    implied_by = ("function",)
    options = CALL_OPTIONS
    need_into = ("mode", "returns")

    operator = optional(text)
    function = optional(text)
    source = optional(text)
    into = Key(text)
    mode = Key[str](one_of("replace", "append", "merge", "refresh"), "replace")
    max_keys = optional(at_least(1))

    def validate_keys(self) -> None:
        super().validate_keys()
        refuse_both(self.given, "operator", "function")
        if "into" not in self.given:
            raise Mistake("an operator task needs a table for its rows", hint="Name it with into.")
        if self.max_keys and self.mode != "refresh":
            with at("max_keys"):
                raise Mistake("max_keys is for a refresh", hint='Add mode = "refresh", or leave it out.')
        if self.expect and self.mode == "refresh":
            with at("expect"):
                raise Mistake(
                    "a refresh publishes its rows batch by batch, so expect cannot check them first",
                    hint="Have the script fail for a key whose rows are wrong, which keeps that key's old rows.",
                )

    def attach(self, folder: Path) -> Self:
        attachments = self._listed_files(folder)
        with at("operator"):
            attachments.add_those_in(self.operator or "")
        path, _, name = (self.function or "").rpartition(":")
        task = super().attach(folder)
        # Otherwise it is an installed file.
        if (folder / path).is_file():
            with at("function"):
                task = task.with_keys(function=f"{attachments.add(path)}:{name}")
        return task._with_attachments(attachments)

    def validate_in(self, job: JobDefinition) -> None:
        if self.source:
            validate_source("source", self.source, job.parameters)
        for key, inputs in self._inputs.items():
            for source in inputs.values():
                validate_source(key, source, job.parameters)

    @property
    def _inputs(self) -> dict[str, dict[str, str]]:
        return {key: self.given[key] for key in INPUT_OPTIONS if key in self.given}

    def needs(self, connection: Connection) -> Grants:
        """A stored authorization is for the server, and so needs no grant of this machine's."""
        return Grants() if isinstance(self.auth, str) else self.access(connection)

    def check(self, session: TaskSession, checker: TaskChecker) -> None:
        target, source = session.target(self.into), self.source or ""
        with checker.attempt(source):
            output = plan_call(session.connection, self._call(session)).output
            checker.stand_in(empty_table(target, output), source)

    @contextmanager
    def work(self, session: TaskSession) -> Iterator[list[WrittenTable]]:
        connection, target, stage = session.connection, session.target(self.into), scratch_name()
        placement, call = self._placed(session, self._call(session))

        def log(outcome: Outcome) -> None:
            if outcome.warning and not placement.runs_in_database:
                session.error_log.append(f"{outcome.warning}\n")
            _log_stderr(session, outcome.run_id)
            session.raise_if_stopped()

        try:
            # A preview makes the table anew, from its sample.
            if self.mode == "refresh" and session.sample is None:
                from stoperator.placement.refresh import Refresh

                refresh, tables = Refresh(self.key, max_keys=self.max_keys), []
                counts = refresh.run(placement, connection, str(target), call, on_run=log)
                session.job_log.append(f"Keys: {counts}\n")
            else:
                log(placement.run_into(connection, stage, call))
                tables = [staged(connection, stage, target)]
        except Error as error:
            _log_stderr(session, error.run_id)
            raise
        yield tables

    def _call(self, session: TaskSession) -> Call:
        options = {
            option.name: self.given.get(self.synonyms.get(option.name, option.name))
            for option in self.options
        }
        # Whether `auth` names a stored authorization depends on where the task runs.
        options |= {"returns": self.returns, "tags": list(session.tags) or None, "auth": None}
        # A preview does not sample them, since the source's rows would then lack their models.
        for key, inputs in self._inputs.items():
            options[key] = {name: session.source(source) for name, source in inputs.items()}
        # The parameters go in a file, since the server passes no variable of the caller's to a script.
        parameters = {"parameters.json": json.dumps(session.texts).encode()} if session.texts else {}
        source = self.source and session.sampled_source(self.source)
        return Call(source, self.operator, options, {**parameters, **self.attachments})

    def _placed(self, session: TaskSession, call: Call) -> tuple[Placement, Call]:
        """Where the call runs, and the call with the authorization that it has there."""
        from stoperator.placement.choose import default_placement, placement_named

        connect, asks_this_machine = session.host.connect, isinstance(self.auth, dict)
        placement = session.host.placement or (
            placement_named("client", connect)
            if asks_this_machine
            else default_placement(session.connection, connect)
        )
        if placement.runs_in_database and not asks_this_machine:
            return placement, call.with_options(auth=self.auth)
        access = self.access(session.connection)
        session.grants.require(access)
        return placement, replace(call, access=access.for_script())


def _log_stderr(session: TaskSession, run_id: str | None) -> None:
    session.script_run_id = run_id or session.script_run_id
    # The task's own connection may be in a failed transaction, or gone.
    with suppress(psycopg.Error, Error), session.host.session() as connection:
        if run_id and (run := logged_run(connection, run_id)):
            session.error_log += [
                f"[{name_of(i)}]\n{i['stderr']}" for i in run.with_stderr(_LOGGED_INSTANCES)
            ]
