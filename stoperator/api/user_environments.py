"""teradataml's user environments. Each is one of our environments, with a schema that holds its files."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from psycopg import sql

from stoperator.api import environments, execution
from stoperator.api.base_context import BaseContext, with_operator
from stoperator.api.dataframe import DataFrame
from stoperator.api.relation import of_query
from stoperator.checks import FilePath, Names, check_text, text_list
from stoperator.db.call import Call
from stoperator.db.names import quoted
from stoperator.errors import DuplicateObject, UndefinedObject, WrongValue, translated_errors
from stoperator.readers.local_files import check_path, read_local, read_requirements
from stoperator.teradata.user_environments import files_schema, schema_name
from stoperator.terminal import printable


@dataclass(frozen=True)
class UserEnv:
    """The libraries and the files that an `Apply` runs with. `create_env` and `get_env` give one.

    >>> env = create_env("words")
    >>> env.install_file(scripts / "mapper.py")
    File mapper.py installed in environment words
    True
    >>> env.files["File"].tolist()
    ['mapper.py']
    >>> remove_env("words")
    True
    """

    env_name: str
    context: BaseContext
    _claims: list[str] = field(default_factory=list, compare=False)

    @property
    def files(self) -> pd.DataFrame:
        """The name, size and time of installation of each file."""
        query = """SELECT file_name AS "File", size AS "Size", installed_at AS "Timestamp"
                   FROM sto.files WHERE schema = {} ORDER BY 1"""
        return _fetched(self.context, sql.SQL(query).format(self._schema()).as_string())

    @property
    def libs(self) -> pd.DataFrame:
        """The name and version of each library, including those that others need."""
        packages = environments.list_packages(self.env_name, ctx=self.context).to_pandas()
        return packages[["package", "version"]].rename(columns={"package": "name"})

    def install_file(self, file_path: FilePath, replace: bool = False, suppress_output: bool = False) -> bool:
        """Install a file, byte for byte. A script finds it in its working folder."""
        check_path("file_path", file_path)
        name, function = Path(file_path).name, "replace_file" if replace else "install_file"
        with self.context.session() as session:
            session.execute(
                f"SELECT sto.{function}(%s, %s, %b, schema => %s, is_binary => true)",
                [name, name, read_local(file_path), self._schema()],
            )
        if not suppress_output:
            print(
                f"File {printable(name)} {'replaced' if replace else 'installed'} in environment {self.env_name}"
            )
        return True

    def remove_file(self, file_name: str) -> bool:
        """Remove an installed file."""
        check_text("file_name", file_name)
        with self.context.session() as session:
            session.execute("SELECT sto.remove_file(%s, schema => %s)", [file_name, self._schema()])
        return True

    def install_lib(
        self, libs: Names | None = None, libs_file_path: FilePath | None = None, asynchronous: bool = False
    ) -> Any:
        """Add requirements, or replace those of the same names, and resolve them all anew.

        It always waits. It gives `libs`, or with `asynchronous` a claim id for `status`.
        """
        lines = _requirements(libs, libs_file_path)
        self._rebuild(without=lines, added=lines)
        return self._claim() if asynchronous else self.libs

    update_lib = install_lib

    def uninstall_lib(
        self, libs: Names | None = None, libs_file_path: FilePath | None = None, asynchronous: bool = False
    ) -> Any:
        """Take requirements out, and resolve the rest anew. A library stays while another needs it."""
        lines = _requirements(libs, libs_file_path)
        if unknown := set(map(_library, lines)) - set(map(_library, self.libs["name"])):
            raise UndefinedObject(
                f"environment {self.env_name} has no library {min(unknown)}", hint="Its `libs` lists them."
            )
        self._rebuild(without=lines, added=[])
        return self._claim() if asynchronous else self.libs

    def status(self, claim_ids: Names | None = None) -> pd.DataFrame:
        """The stage of each asynchronous change. It is always 'Finished', since one that fails raises at once."""
        wanted = text_list("claim_ids", claim_ids) or self._claims
        if unknown := set(wanted) - set(self._claims):
            raise UndefinedObject(f"this UserEnv has given no claim id {min(unknown)!r}")
        return pd.DataFrame({"Claim Id": wanted, "Stage": "Finished"})

    def _claim(self) -> str:
        self._claims.append(str(uuid.uuid4()))
        return self._claims[-1]

    def _rebuild(self, without: Iterable[str], added: list[str]) -> None:
        names = set(map(_library, without))
        with self.context.session() as session:
            [(lines, python, auth)] = session.execute(
                """SELECT sto._requirement_lines(requirements), python, auth FROM sto.environments
                   WHERE name = (SELECT sto._environment(%s)->>'name')""",
                [self.env_name],
            )
            kept = [line for line in lines if _library(line) not in names]
            environments.create(
                session, self.context.placement, self.env_name, "\n".join(kept + added), python, auth, True
            )

    def _schema(self) -> str:
        with self.context.session() as session:
            schema = files_schema(session, self.env_name)
        if schema is None:
            raise UndefinedObject(
                f"environment {self.env_name} has no schema for files",
                hint=f"As a member of sto_admin, run CREATE SCHEMA {quoted(schema_name(self.env_name))}.",
            )
        return schema

    def __repr__(self) -> str:
        return f"<UserEnv {self.env_name}>"


def _requirements(libs: Names | None, path: FilePath | None) -> list[str]:
    if libs is None and path is None:
        raise WrongValue("libs or libs_file_path must be given", 2001)
    if path is not None:
        check_path("libs_file_path", path)
    listed = (
        [] if path is None else read_requirements(Path(path).expanduser()).replace("\\\n", " ").splitlines()
    )
    return [line.strip() for line in [*listed, *text_list("libs", libs)] if line.strip()[:1] not in ("", "#")]


def _library(line: str) -> str:
    """The name in a requirement, as pip compares it. An option stands for itself."""
    name = re.match(r"[A-Za-z0-9][\w.-]*", line)
    return re.sub(r"[-_.]+", "-", name[0]).lower() if name else line


def _fetched(context: BaseContext, query: str) -> pd.DataFrame:
    return DataFrame(of_query(context, query)).to_pandas()


def create_env(
    env_name: str, base_env: str | None = None, desc: str | None = None, *, ctx: BaseContext | None = None
) -> UserEnv:
    """Make an empty environment and the schema for its files. `base_env` is a Python, such as "python_3.12".

    >>> create_env("words", desc="Counts words")
    <UserEnv words>
    >>> remove_env("words")
    True
    """
    check_text("env_name", env_name)
    version = re.fullmatch(r"python_(\d+\.\d+)(\.\d+)?", str(base_env), re.IGNORECASE)
    if base_env is not None and not version:
        raise WrongValue(
            f"base_env must name a Python, as in 'python_3.12', and not be {base_env!r}",
            2007,
            hint="For R, leave it out: Rscript is that of the machine where scripts run.",
        )
    context, schema = with_operator(ctx), quoted(schema_name(env_name))
    with context.session() as session, session.transaction():
        try:
            with translated_errors():
                environments.create(
                    session, context.placement, env_name, "", version and version[1], None, False
                )
        except DuplicateObject:
            # Programs look for these words before they call get_env.
            raise DuplicateObject(
                f"an environment of the same name already exists: {env_name}",
                hint="Use get_env, or remove_env first.",
            ) from None
        session.execute(
            f"CREATE SCHEMA {schema}; COMMENT ON SCHEMA {schema} IS {sql.Literal(desc).as_string()}"
        )
    return get_env(env_name, ctx=context)


def get_env(env_name: str, *, ctx: BaseContext | None = None) -> UserEnv:
    """An environment that exists.

    >>> create_env("words") == get_env("WORDS")
    True
    >>> remove_env("words")
    True
    """
    check_text("env_name", env_name)
    context = with_operator(ctx)
    with context.session() as session:
        [(name,)] = session.execute("SELECT sto._environment(%s)->>'name'", [env_name])
    return UserEnv(name, context)


def remove_env(env_name: str, *, ctx: BaseContext | None = None) -> bool:
    """Remove an environment with its files.

    >>> remove_env(create_env("words").env_name)
    True
    """
    context = with_operator(ctx)
    with context.session() as session, session.transaction():
        environments.remove_environment(env_name, ctx=context)
        if schema := files_schema(session, env_name):
            session.execute(f"DROP SCHEMA {quoted(schema)}")
    return True


def list_user_envs(*, ctx: BaseContext | None = None) -> pd.DataFrame:
    """Every environment, as a pandas DataFrame.

    >>> list(list_user_envs().columns)
    ['env_name', 'env_description', 'base_env_name', 'language']
    """
    query = f"""
        SELECT name AS env_name, obj_description(pg_namespace.oid, 'pg_namespace') AS env_description,
            'python_' || python AS base_env_name, 'Python' AS language
        FROM sto.environments LEFT JOIN pg_catalog.pg_namespace ON nspname = '{schema_name("")}' || name ORDER BY 1"""
    return _fetched(with_operator(ctx), query)


def list_base_envs(*, ctx: BaseContext | None = None) -> pd.DataFrame:
    """The versions of Python on PATH where scripts run, and stoperator's own there, as a pandas DataFrame.

    >>> list(list_base_envs().columns)
    ['base_name', 'language', 'version']
    """
    command = r"{ python3 -V; compgen -c python3.; } | grep -oP '^(Python |python)\K3\.(9|\d\d)(?=$|\.\d)' | sort -Vu"
    call = Call(None, command, {"returns": "version text", "amps": 1, "file_path": ""})
    versions = DataFrame(execution.run_now(with_operator(ctx), call, [], lambda run: None)).to_pandas()[
        "version"
    ]
    return pd.DataFrame({"base_name": "python_" + versions, "language": "Python", "version": versions})


def set_auth_token(*arguments: Any, **keywords: Any) -> bool:
    """Has no effect, since your role in the database decides what you may do with environments.

    >>> set_auth_token(base_url="unused")
    True
    """
    return True
