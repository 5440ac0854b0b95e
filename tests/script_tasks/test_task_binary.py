"""The binary format stores just what CSV does, and leaves to CSV whatever it would change."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoperator.guest import csv_copy
from stoperator.guest.tasks import binary

UNITS = st.integers(-(10**15) + 1, 10**15 - 1) | st.integers(-30000, 30000)
COLUMNS = {
    "smallint": (pa.int64(), st.integers(-(2**15), 2**15 - 1)),
    "integer": (pa.int16(), st.integers(-(2**15), 2**15 - 1)),
    "bigint": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    "double precision": (pa.float64(), st.floats()),
    "numeric": (pa.float64(), UNITS.map(lambda units: units / 10_000)),
    "numeric(14,2)": (pa.float64(), st.integers(-(10**9), 10**9).map(lambda units: units / 1000)),
    "boolean": (pa.bool_(), st.booleans()),
    "text": (pa.string(), st.text(st.characters(codec="utf-8", exclude_characters="\0"))),
    "date": (pa.date32(), st.dates()),
    "timestamp": (pa.timestamp("us"), st.datetimes()),
    "timestamptz": (pa.timestamp("us", "Asia/Tokyo"), st.datetimes(timezones=st.just(UTC))),
}


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*(st.none() | values for _, values in COLUMNS.values())), min_size=2, max_size=12))
def test_binary_and_csv_store_the_same(db, listed):
    kinds = [kind for kind, _ in COLUMNS.values()]
    table = pa.table(list(map(pa.array, zip(*listed, strict=True), kinds)), list(COLUMNS))
    bases, header = list(COLUMNS), b"PGCOPY\n\xff\r\n\0" + bytes(8)
    [plain], [stored] = table.to_batches(), binary.stored(table, bases).to_batches()
    sent = {"csv": csv_copy.encode(plain[1:], bases), "binary": header + binary.encode(stored[1:], bases)}
    with db.transaction(force_rollback=True):
        db.execute(f"CREATE TABLE t ({', '.join(f'c{n} {base}' for n, base in enumerate(bases))})")
        for name, data in sent.items():
            with db.cursor().copy(f"COPY t FROM STDIN (FORMAT {name})") as copy:
                copy.write(data)
        texts = db.execute("SELECT t::text FROM t").fetchall()
    assert len(texts) == 2 * len(listed[1:])
    assert texts[: len(listed) - 1] == texts[len(listed) - 1 :]


@pytest.mark.parametrize(
    ("values", "base"),
    [
        ([2**31], "integer"),
        ([1.0], "bigint"),
        ([0.00001], "numeric"),
        ([1e11], "numeric"),
        ([float("inf")], "numeric"),
        (["1"], "integer"),
        ([datetime(2024, 1, 1)], "timestamptz"),
        ([date(2024, 1, 1)], "timestamp"),
        (pa.array([1], pa.timestamp("ns")), "timestamp"),
    ],
)
def test_what_would_change_is_left_to_csv(values, base):
    assert binary.stored(pa.table({"a": values}), [base]) is None
