"""The Catalog screen: tables with a preview, and files, operators, environments and workers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from nicegui import ui
from psycopg.errors import InsufficientPrivilege

from stoperator.api.environments import packages_query
from stoperator.console.code import listing
from stoperator.console.database import Database
from stoperator.console.editor.languages import language_of_file
from stoperator.console.formats import counted, moment, number
from stoperator.console.links import editor_link
from stoperator.console.table_list import TableList
from stoperator.console.tables import SHOWN_CHARACTERS, SHOWN_ROWS, Column, grid, table
from stoperator.console.widgets import (
    Live,
    box,
    button,
    dialog,
    empty,
    heading,
    problem,
    sentence,
    tabs,
    text,
)
from stoperator.db import contents
from stoperator.db.connection import Connection
from stoperator.db.installation import workers_for_calls
from stoperator.engine.host import size
from stoperator.errors import Error
from stoperator.jobs.listing import ListedWorker, list_workers

_REFRESH_SECONDS = 5
_LARGEST_SHOWN_FILE = 500_000


def show(database: Database, first_table: str | None) -> None:
    def draw(name: str) -> None:
        with body.clear():
            if name == "Tables":
                _Tables(database, first_table)
            else:
                read, drawing = parts[name]
                with box("page"):
                    Live(database, read, drawing, _REFRESH_SECONDS, "card scrolling")

    parts: dict[str, tuple[Callable[[Connection], Any], Callable[[Any], None]]] = {
        "Files": (contents.files, partial(_files, database)),
        "Operators": (contents.operators, _operators),
        "Environments": (contents.environments, partial(_environments, database)),
        "Workers": (_read_workers, _workers),
    }
    tabs(["Tables", *parts], draw).classes("sections")
    body = box("fill")
    draw("Tables")


class _Tables:
    def __init__(self, database: Database, first: str | None) -> None:
        self._database = database
        with box("panes"):
            with box("side", "aside"):
                TableList(database, self._choose)
            with box("middle") as self._preview:
                empty("table_chart", "Choose a table", "Its first rows appear here.")
        if first:
            ui.timer(0, partial(self._choose, first), once=True)

    async def _choose(self, name: str) -> None:
        with self._preview.clear():
            with box("toolbar"):
                heading(name)
                width = text("", "muted grow")
                button("Open in the editor", partial(ui.navigate.to, editor_link(source=name)), "edit")
            with box("scrolling grow") as rows:
                ui.spinner(size="md").classes("waiting")
        try:
            found = await self._database.read(
                lambda connection: contents.source_rows(connection, name, SHOWN_ROWS, SHOWN_CHARACTERS)
            )
        except Error as error:
            if not rows.is_deleted:
                with rows.clear():
                    problem(error)
            return
        if not rows.is_deleted:
            width.text = counted(len(found.columns), "column")
            with rows.clear():
                grid(found)


def _files(database: Database, files: list[contents.InstalledFile]) -> None:
    async def open_file(index: int) -> None:
        file = files[index]
        content = None
        if not file.is_binary and file.size <= _LARGEST_SHOWN_FILE:
            content = await database.read(lambda c: contents.file_content(c, file.schema, file.identifier))
        with dialog(file.file_name, "large") as shown:
            if content is None:
                sentence(
                    f"It is binary or large. `stoperator files show {file.identifier}` prints it.", "muted"
                )
            else:
                listing(content.decode(errors="replace"), file.file_name)
            with shown.buttons(closing="Close"):
                if content is not None and language_of_file(file.file_name):
                    address = editor_link(schema=file.schema, file=file.identifier)
                    button("Open in the editor", partial(ui.navigate.to, address), "edit", "primary")

    if not files:
        empty(
            "description", "No installed files", "Install a script from the Editor, and any call can use it."
        )
        return
    columns = [
        Column("File", "code wide"),
        *map(Column, ["Schema", "Identifier"]),
        Column("Size", "number"),
        *map(Column, ["Owner", "Installed"]),
    ]
    rows = [
        (f.file_name, f.schema, f.identifier, size(f.size), f.owner, moment(f.installed_at)) for f in files
    ]
    table(columns, rows, on_click=open_file)


def _operators(operators: list[contents.Operator]) -> None:
    if not operators:
        empty(
            "functions", "No operators", "Publish a script from the Editor, and SQL can call it by its name."
        )
        return
    columns = [Column("Operator"), Column("Runs", "code"), Column("Returns", "code wide"), Column("Owner")]
    table(columns, operators)


def _environments(database: Database, environments: list[contents.Environment]) -> None:
    async def open_environment(index: int) -> None:
        name = environments[index].name
        packages = await database.read(lambda c: c.execute(packages_query(c, name)).fetchall())
        with dialog(name) as shown:
            with box("card scrolling"):
                columns = [Column("Package"), Column("Version"), Column("Only where", "wide")]
                table(columns, [[value or "" for value in package] for package in packages])
            with shown.buttons(closing="Close"):
                pass

    if not environments:
        empty(
            "inventory_2",
            "No environments",
            "`stoperator env create` pins the Python packages that a script needs.",
        )
        return
    columns = [
        *map(Column, ["Environment", "Python"]),
        Column("Requirements", "code wide"),
        Column("Packages", "number"),
        *map(Column, ["Owner", "Created"]),
    ]
    rows = [
        (
            e.name,
            e.python or "",
            ", ".join(line for line in map(str.strip, e.requirements.splitlines()) if line[:1] not in "#-"),
            number(e.packages),
            e.owner,
            moment(e.created_at),
        )
        for e in environments
    ]
    table(columns, rows, on_click=open_environment)


def _read_workers(connection: Connection) -> tuple[list[ListedWorker], int]:
    """Those that the role may see, and how many serve SQL calls if it sees none that does."""
    workers = list_workers(connection)
    # A role that is only a monitor may not ask, and sees them all.
    with suppress(InsufficientPrivilege):
        return workers, 0 if any(worker.serves_calls for worker in workers) else workers_for_calls(connection)
    return workers, 0


def _workers(found: tuple[list[ListedWorker], int]) -> None:
    workers, serving = found
    if serving:
        sentence(
            f"SQL calls are served by {counted(serving, 'worker')} of another role. "
            "Members of `sto_monitor` see every worker here.",
            "muted padded",
        )
    elif not workers:
        empty("dns", "No workers", "`stoperator worker` runs scheduled and submitted jobs.")
    if not workers:
        return
    columns = [Column("Host"), Column("State", "state"), *map(Column, ["Process", "Role", "Serves"])]
    rows = [
        (
            w.host,
            w.state,
            str(w.pid),
            w.role,
            " and ".join(["jobs"] * w.serves_jobs + ["calls"] * w.serves_calls),
            str(w.job_run_id or "")[:8],
            moment(w.started_at),
        )
        for w in workers
    ]
    table([*columns, Column("Job's run", "code wide"), Column("Started")], rows)
