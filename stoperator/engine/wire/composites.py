"""Finds the dates in a composite value, as PostgreSQL will read it."""

import re
from collections.abc import Iterator
from typing import Any

_QUOTED = r'"(?:\\.|[^"\\])*+"'
_FIELD = re.compile(rf"((?:\\.|{_QUOTED}|[^,)])*+)[,)]", re.DOTALL)
_ELEMENT = re.compile(rf"(?:\\.|{_QUOTED}|[^,{{}}[\]])++", re.DOTALL)
_QUOTING = re.compile(rf"\\(.)|(?:{_QUOTED})++", re.DOTALL)
# Inside quotes.
_ESCAPE = re.compile(r'\\(.)|"(")', re.DOTALL)


def date_fields(value: str, dates: Any) -> Iterator[str]:
    """`dates` is from sto._dates_in. A malformed value is left for PostgreSQL to refuse."""
    if dates is True:
        yield value
    elif dates and value.lstrip().startswith("("):
        for field, inner in zip(_FIELD.findall(value.lstrip()[1:] + ","), dates, strict=False):
            yield from date_fields(_unquoted(field), inner)
    elif dates:
        for element in map(_unquoted, _ELEMENT.findall(value)):
            if element.lstrip().startswith("("):
                yield from date_fields(element, dates)


def _unquoted(text: str) -> str:
    return _QUOTING.sub(lambda found: found[1] or _ESCAPE.sub(r"\1\2", found[0][1:-1]), text)
