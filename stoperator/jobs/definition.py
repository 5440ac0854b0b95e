"""A job's definition, checked. It is the same whether it comes from a file, from Python or from the catalog."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoperator.jobs import keys
from stoperator.jobs.parameters import Parameter, named_by
from stoperator.jobs.statements import Statement, split
from stoperator.jobs.values import Mistake, at, checked, suggestion

_NEEDS_INTO = ("mode", "returns", "columns_from", "missing_columns")


@dataclass(frozen=True)
class Task:
    kind: str
    # Only those that were given, and each as `keys.TASKS` leaves it.
    keys: Mapping[str, Any]
    # The scripts and other files that go with it, by name.
    files: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.keys["name"])

    def get(self, key: str, default: Any = None) -> Any:
        return self.keys.get(key, default)

    def sql_by_key(self) -> list[tuple[str, Statement]]:
        texts = [(key, self.get(key)) for key in ("sql", "source") if key in self.keys]
        texts += [("inputs", source) for source in self.get("inputs", {}).values()]
        return [(key, statement) for key, text in texts for statement in split(text)]


@dataclass(frozen=True)
class Definition:
    name: str
    project: str = "public"
    description: str | None = None
    notes: str | None = None
    tags: Sequence[str] = ()
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    schedule: str | None = None
    timezone: str | None = None
    # In the order that they run in.
    tasks: Sequence[Task] = ()
    # Its id in the catalog, if it came from there.
    id: str | None = None

    @property
    def full_name(self) -> str:
        return self.name if self.project == "public" else f"{self.project}.{self.name}"


def job_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    for key in given:
        if key not in keys.JOB:
            _refuse_key(key, "the job")
    found = checked(given, keys.JOB)
    if "name" not in found:
        raise Mistake(
            "the job has no name", hint='Give it one, as in name = "nightly", above the first task.'
        )
    if "timezone" in found and "schedule" not in found:
        with at("timezone"):
            raise Mistake("timezone is for a schedule, and there is none", hint="Add one, or leave it out.")
    names = [name.lower() for name in found.get("parameters", ())]
    if len(set(names)) < len(names):
        with at("parameters"):
            raise Mistake("two parameters differ only in letter case", hint="Rename one of them.")
    return found


def task_of(given: Mapping[str, Any]) -> Task:
    """Without its files."""
    given = {key: value for key, value in given.items() if value is not None}
    kind = _kind(given)
    for synonym, key in keys.SYNONYMS.items():
        if synonym in given and kind in ("operator", "script"):
            _refuse_both(given, synonym, key)
            with at(synonym, prefix=f"{synonym}: "):
                given[key] = keys.TASKS[kind][key](given.pop(synonym))
    for key in given:
        if key not in keys.TASKS[kind]:
            _refuse_key(key, kind)
    found = checked(given, keys.TASKS[kind])
    if "name" not in found:
        raise Mistake("it has no name", hint='Give it one, as in name = "totals".')
    _refuse_both(found, "requirements", "environment")
    for key in _NEEDS_INTO:
        if key in found and "into" not in found and (kind, key) not in [("load", "mode"), ("script", "mode")]:
            with at(key):
                raise Mistake(f"{key} is about the task's table, and it has none", hint="Name it with into.")
    if kind == "operator" and "into" not in found:
        raise Mistake("an operator task needs a table for its rows", hint="Name it with into.")
    return Task(kind, found)


def definition_of(job: Mapping[str, Any], tasks: Sequence[Task]) -> Definition:
    """`job` comes from `job_keys`, and the tasks are as they were listed."""
    if not tasks:
        raise Mistake("the job has no task", hint="Add one: [[task]] in a file, add_task in Python.")
    names = [task.name for task in tasks]
    for index, task in enumerate(tasks):
        with at("task", index, prefix=f"task {task.name}: "):
            if task.name in names[:index]:
                with at("name"):
                    raise Mistake("an earlier task has the same name", hint="Rename one of them.")
            _check_sql(task)
            _check_parameters(task, job.get("parameters", {}))
    return Definition(**job, tasks=_in_order(tasks))


def _kind(given: Mapping[str, Any]) -> str:
    kinds = [key for key in given if key in keys.TASKS] or ["script"] * ("command" in given)
    if len(kinds) > 1:
        with at(kinds[1]):
            raise Mistake(f"a task cannot be both {kinds[0]} and {kinds[1]}", hint="Make two tasks of it.")
    if not kinds:
        for key in given:
            if key not in keys.SYNONYMS and not any(key in known for known in keys.TASKS.values()):
                _refuse_key(key, "")
        raise Mistake("it has nothing to do", hint=f"Give it one of these keys: {', '.join(keys.TASKS)}.")
    return kinds[0]


def _refuse_key(key: str, owner: str) -> None:
    """`owner` is "the job", a kind of task, or empty for a task whose kind is unknown."""
    known = keys.JOB if owner == "the job" else keys.TASKS.get(owner, keys.TASKS)
    kinds = [kind for kind, checks in keys.TASKS.items() if key in checks]
    with at(key):
        if key in keys.JOB:
            raise Mistake(
                f"{key} is a key of the job, not of a task", hint="Put it above the first [[task]]."
            )
        if kinds and owner == "the job":
            raise Mistake(f"{key} is a key of a task, not of the job", hint="Put it below a [[task]] line.")
        if kinds:
            raise Mistake(
                f"{key} is for {' and '.join(kinds)} tasks, and this one's kind is {owner}",
                hint=f"Its kind is the key that says what it does, as in {kinds[0]} = '...'. "
                f"This one's keys are: {', '.join(known)}.",
            )
        hint = suggestion(key, known, f"The keys here are: {', '.join(known)}.")
        raise Mistake(f"unknown key {key!r}", hint=f"Write {keys.MEANT[key]}." if key in keys.MEANT else hint)


def _refuse_both(given: Mapping[str, Any], key: str, other: str) -> None:
    if key in given and other in given:
        with at(key):
            raise Mistake(f"{key} cannot go with {other}", hint="Keep one of them.")


def _check_sql(task: Task) -> None:
    for key, text in [
        ("source", task.get("source")),
        *(("inputs", text) for text in task.get("inputs", {}).values()),
    ]:
        if text and len(split(text)) != 1:
            with at(key):
                raise Mistake(f"{key}: {text!r:.80} is not one table or query")
    if task.kind != "sql":
        return
    statements = split(task.get("sql"))
    with at("sql"):
        if not statements:
            raise Mistake("sql holds no statement")
        for statement in statements:
            if statement.controls_transaction:
                raise Mistake(
                    f"{statement} would break up the task, which is one transaction",
                    hint="Take it out. Where work must be committed on its own, make it another task.",
                )
        if task.get("into") and not statements[-1].is_query:
            raise Mistake(
                "into stores the rows of the last statement, which is no query", hint="Leave into out."
            )


def _check_parameters(task: Task, declared: Mapping[str, Parameter]) -> None:
    used = [
        (key, name) for key, statement in task.sql_by_key() for name in statement.markers(declared).values()
    ]
    used += [("args", named_by(word)) for word in task.get("args", ())]
    used += [("parameters", named_by(word)) for word in task.get("parameters", {}).values()]
    for key, name in used:
        if name and name not in declared:
            with at(key):
                hint = suggestion(
                    name, declared, f"Declare it, with a default: parameters = {{ {name} = ... }}."
                )
                raise Mistake(f"{key} uses :{name}, and the job has no such parameter", hint=hint)


def _in_order(tasks: Sequence[Task]) -> list[Task]:
    """As listed, except that a task's `after` brings the tasks that it names forward."""
    indexes = {task.name: index for index, task in enumerate(tasks)}
    ordered: dict[str, Task] = {}

    def place(task: Task, waiting: list[str]) -> None:
        for name in task.get("after", ()):
            if name not in indexes or name in waiting:
                with at("task", indexes[task.name], "after", prefix=f"task {task.name}: "):
                    if name in waiting:
                        circle = " after ".join([*waiting[waiting.index(name) :], name])
                        raise Mistake(f"the tasks wait for each other: {circle}", hint="Take one after out.")
                    hint = suggestion(name, indexes, f"The tasks are: {', '.join(indexes)}.")
                    raise Mistake(f"after names {name!r}, which is no task of this job", hint=hint)
            if name not in ordered:
                place(tasks[indexes[name]], [*waiting, name])
        ordered.setdefault(task.name, task)

    for task in tasks:
        place(task, [task.name])
    return list(ordered.values())
