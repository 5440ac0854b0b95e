"""The part of DataStar's library that a Run Python task uses for its tables. A project is a schema."""

from __future__ import annotations

import pandas
import pandas as pd

from . import tables

__all__ = ["Project", "Sandbox", "pandas", "pd"]


class Sandbox:
    """The tables of a project."""

    def __init__(self, project: str) -> None:
        self._project = project

    def read_table(self, name: str) -> pd.DataFrame:
        """A table's or a view's rows. A table that this script has written gives what it wrote."""
        return tables.read({"project": self._project, "table": name}).to_pandas()

    def write_table(self, df: pd.DataFrame, name: str) -> None:
        """Make `df` the rows of a table, once the script has succeeded."""
        tables.write({"project": self._project, "table": name}, df)


class Project:
    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def connect_to(cls, name: str) -> Project:
        return cls(tables.find_project(name))

    def get_sandbox(self) -> Sandbox:
        return Sandbox(self.name)
