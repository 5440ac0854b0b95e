"""Bytes that UTF-8 never holds. They stand in for structure while a whole block is searched and replaced."""

FIELD_END = b"\xff"
ROW_END = b"\xfe"
# A quoted field with nothing in it, which must not turn into NULL.
EMPTY = b"\xfd"
NULL = b"\xfc"
DELIMITER = b"\xfb"
QUOTE = b"\xfa"
BACKSLASH = b"\xf9"
DROPPED = b"\xf8"
