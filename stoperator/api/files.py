"""The files that the database keeps for scripts."""

from __future__ import annotations

import os
from pathlib import Path

from stoperator.api.base_context import BaseContext, with_operator
from stoperator.api.dataframe import DataFrame
from stoperator.api.relation import of_query
from stoperator.checks import FilePath, check_text, check_type
from stoperator.readers.local_files import check_path, read_local
from stoperator.terminal import printable


def install_file(
    file_identifier: str,
    file_path: FilePath,
    file_on_client: bool = True,
    is_binary: bool = False,
    replace: bool = False,
    force_replace: bool = False,
    suppress_output: bool = False,
    *,
    ctx: BaseContext | None = None,
) -> bool:
    """Install a file, under its base name, in the first schema on the file search path.

    Without `is_binary` it is text, and loses any BOM and CRLF. `file_on_client=False` reads it on the
    database's host, with your rights there. `force_replace` has no effect, since a run locks no file.

    >>> install_file("mapper", scripts / "mapper.py")
    File mapper.py installed in PostgreSQL
    True
    """
    check_text("file_identifier", file_identifier)
    check_path("file_path", file_path)
    _check_flags(
        file_on_client=file_on_client, is_binary=is_binary, replace=replace, force_replace=force_replace
    )
    file_name = Path(file_path).name
    function = "replace_file" if replace else "install_file"
    content, origin = (
        ("%b", read_local(file_path)) if file_on_client else ("pg_read_binary_file(%s)", os.fspath(file_path))
    )
    with with_operator(ctx).session() as session:
        session.execute(
            f"SELECT sto.{function}(%s, %s, {content}, is_binary => %s)",
            [file_identifier, file_name, origin, is_binary],
        )
    if not suppress_output:
        print(f"File {printable(file_name)} {'replaced' if replace else 'installed'} in PostgreSQL")
    return True


def remove_file(
    file_identifier: str,
    force_remove: bool | None = None,
    suppress_output: bool = False,
    *,
    ctx: BaseContext | None = None,
) -> bool:
    """Remove an installed file. Runs under way keep their copy, so `force_remove` has no effect.

    >>> install_file("mapper", scripts / "mapper.py", suppress_output=True)
    True
    >>> remove_file("mapper")
    File mapper removed from PostgreSQL
    True
    """
    check_text("file_identifier", file_identifier)
    check_type("force_remove", force_remove, bool | None, "a bool")
    with with_operator(ctx).session() as session:
        session.execute("SELECT sto.remove_file(%s)", [file_identifier])
    if not suppress_output:
        print(f"File {printable(file_identifier)} removed from PostgreSQL")
    return True


def list_files(*, ctx: BaseContext | None = None) -> DataFrame:
    """The names of the files on the file search path. The view `sto.files` has their details.

    >>> install_file("mapper", scripts / "mapper.py", suppress_output=True)
    True
    >>> list_files()
        Files
    mapper.py
    """
    query = """SELECT DISTINCT file_name AS "Files" FROM sto.files
        WHERE schema IN (SELECT schema FROM sto._path_schemas(sto.file_path(), sto._current_role())) ORDER BY 1"""
    return DataFrame(of_query(with_operator(ctx), query))


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        check_type(name, value, bool, "a bool")
