"""Parses the commands of BTEQ and FastLoad. `parse` is the entry point of the whole parser."""

from __future__ import annotations

import operator
from dataclasses import replace

from stoperator.errors import TERADATA_NUMBERS
from stoperator.teradata.refusal import Refusal
from stoperator.teradata.statement_text import StatementText
from stoperator.teradata.syntax import nodes
from stoperator.teradata.syntax.statements import StatementParser

COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    **dict.fromkeys(["<>", "!=", "^="], operator.ne),
}
JUMP_WORDS = ("IF", "GOTO", "QUIT", "EXIT")

_SESSION_WORDS = ("LOGON", "LOGOFF", "LOGMECH", "LOGDATA", "SESSIONS", "SLEEP", "TENACITY")
# BTEQ lets SET be left out.
_DISPLAY_WORDS = """
    ECHOREQ ERRLIMIT ERROROUT FOLDLINE FOOTING FORMAT HEADING NULL PAGELENGTH QUIET REMARK RETCANCEL RETLIMIT RETRY
    RTITLE SEPARATOR SIDETITLES SUPPRESS TIMEMSG TITLEDASHES UNDERLINE WIDTH
"""


def parse(statement: StatementText, parameter_count: int) -> object:
    if statement.word in _SESSION_WORDS:
        return nodes.Ignored("the connection comes from the database's URL")
    if statement.unclosed is not None:
        raise Refusal("this quote or comment is never closed", "Close it.", offset=statement.unclosed)
    # PostgreSQL's text can hold neither NUL nor a lone surrogate.
    if unfit := next((sign for sign in statement.text if sign == "\0" or "\ud800" <= sign <= "\udfff"), None):
        raise Refusal(
            f"this is not text: it holds {unfit!a}",
            "Save it as UTF-8, or give --encoding.",
            offset=statement.text.index(unfit),
        )
    if statement.word == "ERRLIMIT":
        return nodes.Ignored("one bad record fails the whole load")
    words = statement.text.upper().lstrip(".").split(maxsplit=3)
    setting = words[1] if statement.word == "SET" and len(words) > 1 else statement.word
    if statement.text.startswith(".") and setting in _DISPLAY_WORDS.split():
        return nodes.Ignored("it only affects BTEQ's display")
    parser = CommandParser.of(statement.text)
    if (markers := parser.markers_before(len(statement.text))) != parameter_count:
        raise Refusal(f"{parameter_count} parameters are given for {markers} markers", "Give one for each ?.")
    has_dot = parser.take(".")
    return parser.finished(parser.fastload() or (parser.bteq() if has_dot else parser.statement()))


def describes_file(statement: StatementText) -> bool:
    return statement.word in ("DEFINE", "DEF", "RECORD") or statement.text.upper().split()[1:2] == ["RECORD"]


class CommandParser(StatementParser):
    def bteq(self) -> object:
        if self.take("LABEL"):
            return nodes.Label(self._label())
        if self.take("IF"):
            return self._if()
        if self.peek() in JUMP_WORDS:
            return self._jump()
        is_set = self.take("SET")
        if self.take("SESSION", "TRANSACTION") or self.take("SESSION", "TRANS"):
            if not (self.take("BTET") or (self.sees("'") and self.string().upper() == "BTET")):
                raise Refusal("only Teradata's own session mode, BTET, is supported", offset=self.offset)
            return nodes.Ignored("Teradata's session mode is the only one")
        if self.peek() in ("ERRORLEVEL", "MAXERROR"):
            self.skip_rest()
            return nodes.Ignored("any failure makes the exit status 1, and only --stop-on-error ends the run")
        if (is_set and self.peek() not in ("REPEATSTOP", "DEFAULTS")) or self.sees("SESSION", "CHARSET"):
            self.skip_rest()
            return nodes.Ignored("it only sets up BTEQ")
        raise Refusal(f"the command .{self.peek()[:40]} is not supported", "Do this step outside the file.")

    def _label(self) -> str:
        self.skip()
        return self._prev.text.upper()

    def _if(self) -> nodes.Jump:
        name, sign = self.expect("ERRORCODE", "ERRORLEVEL", "ACTIVITYCOUNT"), self.expect(*COMPARISONS)
        start, number = self.offset, self.whole_number()
        is_known = (
            name == "ERRORCODE" and number in TERADATA_NUMBERS.values() and sign not in ("<", ">", "<=", ">=")
        )
        if name != "ACTIVITYCOUNT" and number != 0 and not is_known:
            raise Refusal(
                f"PostgreSQL's errors cannot be compared with {name} {number}",
                "Compare with 0, or test ERRORCODE for 3807 or 3803.",
                offset=start,
            )
        self.expect("THEN")
        self.take(".")
        return replace(self._jump(), condition=(name, sign, number))

    def _jump(self) -> nodes.Jump:
        if self.expect("GOTO", "QUIT", "EXIT") == "GOTO":
            return nodes.Jump(self._label())
        named = self.take_any("ERRORCODE", "ERRORLEVEL", "ACTIVITYCOUNT")
        return nodes.Jump(status=named or (self.whole_number() if self._curr else 0))

    def fastload(self) -> object:
        if self.take("SET", "RECORD"):
            return self._record_format()
        if self.take("RECORD"):
            first = 1 if self.sees("THRU") else self.whole_number()
            return nodes.FastLoadLayout(first=first, last=self.whole_number() if self.take("THRU") else None)
        if self.take_any("DEFINE", "DEF"):
            return self._define()
        if self.take("END", "LOADING") or self.take("CLEAR"):
            return nodes.EndLoading()
        if self.sees("QUIT"):
            return self._jump()
        if self.sees("BEGIN", "LOADING") or (
            self.sees("SHOW") and self.peek(1) in ("", "VERSION", "VERSIONS")
        ):
            self.skip_rest()
            return nodes.Ignored("the INSERT loads the file, and makes no error tables")
        return None

    def _record_format(self) -> nodes.FastLoadLayout:
        if not self.take("VARTEXT"):
            raise Refusal(
                "only VARTEXT records are supported", "Export the data as delimited text.", offset=self.offset
            )
        self.take("DELIMITER")
        layout = nodes.FastLoadLayout(delimiter="\t" if self.take("TAB") else self._character("|"))
        while self._curr:
            option = self.expect("DISPLAY_ERRORS", "NOSTOP", "QUOTE", "TRIM")
            if option == "QUOTE" and self.expect("YES", "OPTIONAL", "NO") != "NO":
                layout.quote = self._character('"')
            elif option == "TRIM" and (side := self.expect("LEADING", "TRAILING", "BOTH", "NONE")) != "NONE":
                layout.trim = side
        return layout

    def _character(self, default: str) -> str:
        if not self.take_any("'", '"'):
            return default
        text = self._prev.text.replace("\\t", "\t")
        if len(text) != 1 or text in "\r\n":
            raise Refusal("this must be one character", "Convert the data file.", offset=self._prev.start)
        return text

    def _define(self) -> nodes.FastLoadLayout:
        layout = nodes.FastLoadLayout()
        while self._curr and not self.sees("FILE", "="):
            name = self.identifier().name
            layout.fields.append(nodes.FastLoadField(name.lower(), self.bracketed(self._field_null)))
            self.take(",")
        if self.take("FILE", "="):
            layout.file = self.sql[self._prev.end + 1 :].strip().strip("'\"")
            self.skip_rest()
        return layout

    def _field_null(self) -> str | None:
        self.expect("VARCHAR")
        self.bracketed(self.whole_number)
        if not self.take(",", "NULLIF"):
            return None
        self.take("=")
        return self.string()
