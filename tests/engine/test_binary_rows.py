"""The ends of binary rows are found, even where values look like rows."""

import struct
from itertools import accumulate, pairwise

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoperator.guest.codec import rows
from stoperator.guest.codec.buffers import BYTES
from stoperator.guest.codec.types import codec_of

WIRES = [BYTES, pa.int32()]


def row(data, number):
    fields = [data, None if number is None else struct.pack(">i", number)]
    return b"\0\2" + b"".join(b"\xff" * 4 if f is None else struct.pack(">i", len(f)) + f for f in fields)


NUMBERS = st.none() | st.sampled_from([2, 0x20000, -1, 0x2FFFF])
# Rows within rows, and the beginnings of rows.
DATA = st.recursive(
    st.none() | st.sampled_from([b"", b"\0\2", b"\0\2\xff\xff\xff\xff", b"\0\2\0\0\0\0", b"\0\2\0\0\0\x0e"]),
    lambda inner: st.lists(st.builds(row, inner, NUMBERS), max_size=3).map(b"".join),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.tuples(DATA, NUMBERS), max_size=6), st.lists(st.integers(0, 300), max_size=5))
def test_rows_are_cut_and_decoded_however_they_arrive(values, cuts):
    encoded = [row(*pair) for pair in values]
    assert rows.row_ends(b"".join(encoded), WIRES).tolist() == list(accumulate(map(len, encoded)))
    stream = b"".join([rows.HEADER, *encoded, rows.TRAILER])
    columns = rows.joined(
        rows.decode_stream([stream[a:b] for a, b in pairwise([0, *sorted(cuts), None])], WIRES)
    )
    assert list(zip(*(column.to_pylist() for column in columns), strict=True)) == values
    assert bytes(rows.encode(columns)[0]) == b"".join(encoded)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.sampled_from([b"", b"ab", b"\0\2\0\0\0\0"]),
    st.integers(30, 100),
    st.dictionaries(st.integers(0, 99), st.tuples(DATA | st.binary(max_size=10), NUMBERS), max_size=2),
    st.integers(0, 30),
)
def test_so_are_rows_that_all_or_nearly_all_have_one_length(usual, count, others, missing):
    values = [others.get(n, (usual, n)) for n in range(count)]
    encoded = [row(*pair) for pair in values]
    data, ends = b"".join(encoded), list(accumulate(map(len, encoded)))
    size = len(data) - missing
    assert rows.row_ends(data[:size], WIRES).tolist() == [end for end in ends if end <= size]
    assert list(zip(*(column.to_pylist() for column in rows.decode(data, WIRES)), strict=True)) == values


def test_rows_of_other_columns_are_refused():
    with pytest.raises(ValueError, match="columns that were planned"):
        rows.decode_stream([rows.HEADER, row(b"", 1), rows.TRAILER], [BYTES, pa.int64()])


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("text[]", struct.pack(">6i", 1, 0, 25, 1, 1, 1 << 30)),
        ("text[]", struct.pack(">5i", 1, 0, 25, 1 << 30, 1)),
        ("numeric", struct.pack(">4h", 0, 32767, 0, 0)),
    ],
)
def test_a_value_that_claims_more_than_it_holds_is_refused(form, value):
    """The engine reads what a function has sent."""
    with pytest.raises(ValueError, match=r"outside|more elements|too many"):
        codec_of(form).text(pa.array([value] * 100, BYTES))
