from datetime import date

import pytest


@pytest.fixture
def load(td, tmp_path):
    td("CREATE MULTISET TABLE t (n INT NOT NULL, s VARCHAR(5), d DATE)")

    def run(content, commands="SET RECORD VARTEXT;"):
        (tmp_path / "data 1.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        td.run(
            f"""{commands}
            DEFINE n (VARCHAR(9)), s (VARCHAR(5), NULLIF = '?'), d (VARCHAR(10)) FILE = data 1.txt;
            BEGIN LOADING t ERRORFILES e1, e2;
            INSERT INTO t (d, n, s) VALUES (:d, :N, :s);
            END LOADING;""",
            folder=tmp_path,
        )
        return td.connection.execute("TABLE t ORDER BY n").fetchall()

    return run


def test_a_file_as_people_save_it(load, td):
    content = '\ufeffA title\r\nn|s|d\r\n1|"\\.|2024-02-03\r\n\r\n 2 |?||\r\n2||\r\nTotal: 3'
    rows = load(content, ".SET RECORD VARTEXT DISPLAY_ERRORS NOSTOP\nRECORD 3 THRU 6;")
    assert rows == [(1, '"\\.', date(2024, 2, 3)), (2, None, None)]
    assert any(notice.endswith("FastLoad does: 1") for notice in td.notices)


def test_quotes_and_trimming(load):
    rows = load('1\t"a\t""\n"\t\n2\t b \t', 'SET RECORD VARTEXT "\\t" QUOTE OPTIONAL TRIM BOTH;')
    assert rows == [(1, 'a\t"\n', None), (2, "b", None)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("x|a|", '"x"'),
        ("|a|", "not-null"),
        ("9|too long|", "too long"),
        ("9|a|03/02/24", "03/02/24"),
        ("9|a", "has 2 fields"),
        ("9|a||b", "has 4 fields"),
        ("9|\0|", "NUL"),
    ],
)
def test_a_bad_record_is_named_and_nothing_is_loaded(load, td, bad, cause):
    assert load(f"1|a|\n2|a|\n\n{bad}\n5|a|\n") == []
    [error] = td.errors
    assert "record 4 of" in str(error)
    assert cause in str(error)


def test_another_encoding_is_refused(load, td):
    assert load("1|é|".encode("cp1252")) == []
    assert "--encoding" in str(td.errors[0])


def test_a_second_load_does_not_double_the_rows(load, td):
    assert load("1|a|") == load("1|a|") == [(1, "a", None)]
    assert "empty table" in str(td.errors[0])


def test_nothing_is_loaded_once_a_description_has_failed(load, td):
    assert load("1|a|", "SET RECORD VARTEXT; RECORD two;") == []
    assert len(td.errors) == 2
