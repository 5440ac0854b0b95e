import pytest

from stoperator import errors


def test_cat_gives_every_row_back(operator):
    rows = operator.rows("SELECT n, md5(n::text) FROM generate_series(1, 100000) n", "cat")
    assert sorted(n for n, _ in rows) == list(range(1, 100001))


def test_a_partition_is_one_instance(operator):
    source = "SELECT n % 3 AS k FROM generate_series(1, 10) n"
    assert sorted(operator.rows(source, "wc -l", returns="n int", partition_by="k")) == [(3,), (3,), (4,)]


def test_a_value_that_postgresql_refuses_is_located(operator):
    with pytest.raises(errors.BadValue, match="AMP 0: line 3, column \"u\": 'x' is not a valid uuid"):
        operator.rows(None, r"printf '1\t\n\n2\tx\n'", returns="n int, u uuid", amps=1, files={"a": b""})
