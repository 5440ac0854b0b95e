"""CREATE TABLE."""

from __future__ import annotations

from sqlglot import exp

from stoperator.teradata.syntax.nodes import ColumnDefinition, CreateTable, Declared
from stoperator.teradata.syntax.queries import QueryParser

TABLE_WORDS = ("SET", "MULTISET", "VOLATILE", "TABLE")
_IDENTITY_WORDS = ("START", "WITH", "INCREMENT", "BY", "MINVALUE", "MAXVALUE", "NO", "CYCLE", "-")


class TableParser(QueryParser):
    def create_table(self, words: list[str]) -> CreateTable:
        """`words` are those between CREATE and TABLE."""
        is_set = True if "SET" in words else False if "MULTISET" in words else None
        table = CreateTable(self.table_name(), is_set, "VOLATILE" in words)
        # FALLBACK, JOURNAL, CHECKSUM and the like say only how Teradata stores the rows.
        if self.sees(","):
            while self.peek() not in ("(", "AS"):
                self.skip()
        if self.sees("("):
            self.bracketed_list(lambda: self._constraint(table) or self._column(table))
        if self.take("AS"):
            table.source = self.whole_query() if self.sees_query() else self.table_name()
            self.expect("WITH")
            table.with_data = not self.take("NO")
            self.expect("DATA")
            if self.take("AND"):
                self.take("NO")
                self.expect("STATISTICS", "STATS", "STAT")
        elif not table.columns:
            self.unexpected("the table's columns")
        while self._curr:
            self.take(",")
            self._option(table)
        return table

    def _constraint(self, table: CreateTable, column: exp.Identifier | None = None) -> bool:
        if self.take("CONSTRAINT"):
            self.identifier()
        if self.take("PRIMARY", "KEY") or self.take("UNIQUE"):
            table.unique_keys.append([column] if column else self.bracketed_list(self.identifier))
        elif self.take("CHECK"):
            table.checks.append(self.bracketed(self.value))
        elif self.sees("FOREIGN", "KEY"):
            self.unexpected()
        else:
            return False
        return True

    def _column(self, table: CreateTable) -> bool:
        start, name = self.offset, self.identifier()
        column = ColumnDefinition(name.name, Declared(), start)
        while self.peek() not in (",", ")"):
            if (declared := self.attribute(column.declared)) is not None:
                column.declared = declared
            elif self.take("NOT", "NULL"):
                column.not_null = True
            elif self.take("DEFAULT"):
                column.default = self._parse_unary() or self.unexpected("a value")
            elif self.take("COMPRESS"):
                if self.peek() in ("(", "'", "-", "DATE") or self.peek()[:1].isdigit():
                    self._parse_unary()
            elif self.take("GENERATED"):
                column.identity = self._identity()
            elif not (self.take("NULL") or self._constraint(table, name)):
                self.unexpected("a type or a column's attribute")
        table.columns.append(column)
        return True

    def _identity(self) -> str:
        when = "BY DEFAULT" if self.take("BY", "DEFAULT") else self.expect("ALWAYS")
        self.expect("AS")
        self.expect("IDENTITY")
        options = []
        if self.take("("):
            while not self.take(")"):
                options.append(self.take_any(*_IDENTITY_WORDS) or str(self.whole_number()))
        return f"GENERATED {when} AS IDENTITY" + (f" ({' '.join(options)})" if options else "")

    def _option(self, table: CreateTable) -> None:
        if self.take("ON", "COMMIT"):
            table.preserves_rows = self.expect("PRESERVE", "DELETE") == "PRESERVE"
            self.expect("ROWS")
        elif self.take("PARTITION BY"):
            if not self.sees("("):
                self.skip()
            if self.sees("("):
                self.skip()
        elif self.take("NO", "PRIMARY", "INDEX"):
            table.states_indexes, table.has_primary_index = True, False
        else:
            table.states_indexes = True
            is_unique = self.take("UNIQUE")
            self.take("PRIMARY")
            key = self.index_key()
            if is_unique:
                table.unique_keys.append(key)

    def index_key(self) -> list[exp.Identifier]:
        self.expect("INDEX")
        if self.sees_name():
            self.identifier()
        self.take("ALL")
        return self.bracketed_list(self.identifier)
