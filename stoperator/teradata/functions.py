"""Translates the functions whose meaning on Teradata is known. Others are refused, as their namesakes often differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from stoperator.teradata import comparison, formats, quotes
from stoperator.teradata.refusal import Refusal, Unchecked
from stoperator.teradata.types import (
    BIGINT,
    DATE,
    FLOAT,
    INTEGER,
    MOMENTS,
    NUMBERS,
    TEXT,
    TIMESTAMP,
    TypeKind,
    ValueType,
    decimal,
)
from stoperator.teradata.values import Value, as_number, as_text, cast, converted, read_moment, unified


class Form(NamedTuple):
    # One letter for each argument: t for text, i for integer, n for number, f for float or d for date.
    arguments: str
    template: str
    # None means the type of the first argument.
    result: ValueType | None


def _each(names: str, *forms: Form) -> dict[str, list[Form]]:
    """`$` in a template is the function's own name."""
    return {
        name: [form._replace(template=form.template.replace("$", name)) for form in forms]
        for name in names.split()
    }


def _rounding(name: str) -> list[Form]:
    return [
        Form("n", f"{name}(CAST({{}} AS numeric))", None),
        Form("ni", f"{name}(CAST({{}} AS numeric), {{}})", None),
    ]


_FORMS = {
    **_each(
        "SQRT EXP LN LOG SIN COS TAN ASIN ACOS ATAN SINH COSH TANH DEGREES RADIANS", Form("f", "$({})", FLOAT)
    ),
    **_each("ABS FLOOR CEIL CEILING SIGN", Form("n", "$({})", None)),
    **_each("UPPER LOWER REVERSE", Form("t", "$({})", TEXT)),
    **_each("LTRIM RTRIM", Form("t", "$({})", TEXT), Form("tt", "$({}, {})", TEXT)),
    **_each("LPAD RPAD", Form("ti", "$({}, {})", TEXT), Form("tit", "$({}, {}, {})", TEXT)),
    **_each("LEFT RIGHT", Form("ti", "$({}, {})", TEXT)),
    **_each("SUBSTR SUBSTRING", Form("ti", "SUBSTR({}, {})", TEXT), Form("tii", "SUBSTR({}, {}, {})", TEXT)),
    **_each("CHAR_LENGTH CHARACTER_LENGTH CHARACTERS CHARS LENGTH", Form("t", "LENGTH({})", INTEGER)),
    **_each("YEAR MONTH DAY HOUR MINUTE", Form("d", "CAST(EXTRACT($ FROM {}) AS integer)", INTEGER)),
    **_each("ROW_NUMBER RANK DENSE_RANK", Form("", "$()", BIGINT)),
    **_each("PERCENT_RANK CUME_DIST", Form("", "$()", FLOAT)),
    "SECOND": [Form("d", "EXTRACT(SECOND FROM {})", decimal(6))],
    "ROUND": _rounding("ROUND"),
    "TRUNC": _rounding("TRUNC"),
    "POWER": [Form("ff", "POWER({}, {})", FLOAT)],
    # Teradata's ATAN2 takes x first.
    "ATAN2": [Form("ff", "ATAN2({1}, {0})", FLOAT)],
    "RANDOM": [Form("ii", "CAST(FLOOR(RANDOM() * (({1}) - ({0}) + 1.0)) + ({0}) AS integer)", INTEGER)],
    "ZEROIFNULL": [Form("n", "COALESCE({}, 0)", None)],
    "NULLIFZERO": [Form("n", "NULLIF({}, 0)", None)],
    "CHR": [Form("i", "CHR({})", TEXT)],
    "ASCII": [Form("t", "ASCII({})", INTEGER)],
    "TRANSLATE": [Form("t", "({})", TEXT)],
    "OREPLACE": [
        Form("tt", "REPLACE({}, COALESCE({}, ''), '')", TEXT),
        Form("ttt", "REPLACE({}, COALESCE({}, ''), COALESCE({}, ''))", TEXT),
    ],
    "OTRANSLATE": [Form("ttt", "TRANSLATE({}, COALESCE({}, ''), COALESCE({}, ''))", TEXT)],
    "STRTOK": [
        Form(
            "tti",
            "(ARRAY_REMOVE(STRING_TO_ARRAY("
            "TRANSLATE({0}, {1}, REPEAT(LEFT({1}, 1), LENGTH({1}))), LEFT({1}, 1)), ''))[{2}]",
            TEXT,
        )
    ],
    "ADD_MONTHS": [Form("di", "({}) + MAKE_INTERVAL(months => {})", None)],
    "LAST_DAY": [Form("d", "CAST(DATE_TRUNC('month', {}) + INTERVAL '1 month - 1 day' AS date)", DATE)],
    "HASHBUCKET": [Form("", "sto.hashbucket()", INTEGER), Form("i", "sto.hashbucket({})", INTEGER)],
    "CURRENT_TIMESTAMP": [Form("i", "CURRENT_TIMESTAMP({})", ValueType("timestamp(6) with time zone"))],
}
# These functions are written without brackets.
CONSTANTS = {
    **dict.fromkeys(["DATE", "CURRENT_DATE"], Value("CURRENT_DATE", DATE)),
    **dict.fromkeys(["USER", "CURRENT_USER"], Value("CAST(CURRENT_USER AS text)", TEXT)),
    "CURRENT_TIMESTAMP": Value("CURRENT_TIMESTAMP", ValueType("timestamp(6) with time zone")),
    "CURRENT_TIME": Value("CURRENT_TIME(0)", ValueType("time(0) with time zone")),
    "DATABASE": Value("CAST(CURRENT_SCHEMA AS text)", TEXT),
    "SESSION": Value("PG_BACKEND_PID()", INTEGER),
}


def called(name: str, arguments: Sequence[Value]) -> Value:
    if name in _SPECIAL and (result := _SPECIAL[name](name, arguments)):
        return result
    form = next((form for form in _FORMS.get(name, []) if len(form.arguments) == len(arguments)), None)
    if form is None:
        known = name in _FORMS or name in _SPECIAL
        raise Refusal(f"the function {name} is not supported" + (" with these arguments" if known else ""))
    values = [argument(name, letter, value) for letter, value in zip(form.arguments, arguments, strict=True)]
    sql = form.template.format(*(value.sql for value in values))
    if form.result:
        is_specific = form.result == TEXT and arguments[0].type.case_specific
        return Value(sql, replace(form.result, case_specific=is_specific))
    type = ValueType(values[0].type.sql)
    # PostgreSQL would give a float for FLOOR of an integer, and a timestamp for a date.
    return Value(
        sql if type.kind in (TypeKind.null, TypeKind.unknown) else f"CAST({sql} AS {type.sql})", type
    )


def argument(name: str, letter: str, value: Value) -> Value:
    if letter == "t":
        return Value(as_text(value), TEXT)
    if letter == "d" and value.kind is TypeKind.text:
        value = cast(value, DATE)
    elif letter != "d":
        value = as_number(value)
    if value.kind not in (*(MOMENTS if letter == "d" else NUMBERS), TypeKind.null, TypeKind.unknown):
        raise Refusal(f"{name} of {value.type.sql} is not supported")
    if letter == "f" and value.type.sql != FLOAT.sql:
        return cast(value, FLOAT)
    return cast(value, INTEGER) if letter == "i" and value.type.sql != INTEGER.sql else value


def _coalesce(name: str, arguments: Sequence[Value]) -> Value | None:
    sqls, type = unified(arguments)
    return Value(f"COALESCE({', '.join(sqls)})", type) if arguments else None


def _nullif(name: str, arguments: Sequence[Value]) -> Value | None:
    if len(arguments) != 2:
        return None
    test = " = ".join(comparison.operands(arguments))
    return Value(f"CASE WHEN {test} THEN NULL ELSE {arguments[0].sql} END", arguments[0].type)


def _extreme(name: str, arguments: Sequence[Value]) -> Value | None:
    """Teradata's GREATEST and LEAST give NULL if any argument is NULL, where PostgreSQL's ignore NULLs."""
    sqls, type = unified(arguments)
    if not arguments or type.kind is TypeKind.text:
        return None
    return Value("CASE NUM_NULLS({0}) WHEN 0 THEN {1}({0}) END".format(", ".join(sqls), name), type)


def _position(name: str, arguments: Sequence[Value]) -> Value | None:
    if len(arguments) != 2:
        return None
    text, sought = comparison.searchable(*(arguments if name == "INDEX" else reversed(arguments)))
    return Value(f"STRPOS({text}, {sought})", INTEGER)


def _trim(name: str, arguments: Sequence[Value]) -> Value | None:
    """TRIM accepts any type, since it removes whatever padding a display format would add."""
    if not arguments:
        return None
    side, value, *character = arguments
    if value.kind is not TypeKind.text and (character or side.literal != "BOTH"):
        as_text(value)
    function = {"LEADING": "LTRIM", "TRAILING": "RTRIM"}.get(side.literal or "", "BTRIM")
    sql = f"{function}({', '.join([converted(value, TEXT), *map(as_text, character)])})"
    return Value(sql, replace(TEXT, case_specific=value.type.case_specific))


def _concat(name: str, arguments: Sequence[Value]) -> Value | None:
    is_specific = any(value.type.case_specific for value in arguments)
    sql = " || ".join(map(as_text, arguments))
    return Value(f"({sql})", replace(TEXT, case_specific=is_specific)) if arguments else None


def _extract(name: str, arguments: Sequence[Value]) -> Value | None:
    return called(arguments[0].literal or "", arguments[1:]) if arguments else None


def _hashrow(name: str, arguments: Sequence[Value]) -> Value | None:
    keys = ", ".join(map(comparison.key, arguments))
    return Value(f"sto.hashrow(ROW({keys}))", INTEGER) if arguments else None


def _by_model(name: str, arguments: Sequence[Value]) -> Value | None:
    if len(arguments) != 2 or arguments[1].literal is None:
        return None
    value, pattern = arguments[0], formats.from_model(arguments[1].literal)
    if value.kind is TypeKind.unknown:
        raise Unchecked
    if name == "TO_CHAR":
        return (
            Value(f"TO_CHAR({value.sql}, {quotes.literal(pattern)})", TEXT) if value.kind in MOMENTS else None
        )
    as_text(value)
    type = DATE if name == "TO_DATE" else TIMESTAMP
    return Value(f"CAST({read_moment(value, pattern)} AS {type.sql})", type)


def _occurrence(name: str, arguments: Sequence[Value]) -> Value | None:
    """Finds where the nth match starts. The pattern must be plain text, as the two regex syntaxes differ."""
    if not 2 <= len(arguments) <= 4:
        return None
    text, sought, *numbers = arguments
    as_text(sought)
    if not sought.literal or not all(sign.isalnum() or sign in " :,;_-/=" for sign in sought.literal):
        return None
    given = [argument(name, "i", number).sql for number in numbers]
    start, nth = [*given, "1", "1"][:2]
    pieces = f"STRING_TO_ARRAY(SUBSTR({as_text(text)}, {start}), {sought.sql})"
    before = f"LENGTH(ARRAY_TO_STRING(({pieces})[:{nth}], {sought.sql}))"
    return Value(
        f"CASE CARDINALITY({pieces}) > {nth} WHEN true THEN {before} + {start} WHEN false THEN 0 END",
        INTEGER,
    )


_SPECIAL: dict[str, Callable[[str, Sequence[Value]], Value | None]] = {
    **dict.fromkeys(["COALESCE", "NVL"], _coalesce),
    **dict.fromkeys(["GREATEST", "LEAST"], _extreme),
    **dict.fromkeys(["POSITION", "INDEX"], _position),
    **dict.fromkeys(["TO_CHAR", "TO_DATE", "TO_TIMESTAMP"], _by_model),
    "NULLIF": _nullif,
    "TRIM": _trim,
    "CONCAT": _concat,
    "EXTRACT": _extract,
    "HASHROW": _hashrow,
    "REGEXP_INSTR": _occurrence,
}
