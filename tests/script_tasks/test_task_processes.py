"""A task's script ends, and fails, as an operator's does."""

import pytest

from stoperator import errors

CRASH = "python3 -Sc 'print(1); 1 / 0'"


@pytest.fixture(params=["confined", "unconfined"], autouse=True)
def launcher(request):
    if request.param == "unconfined":
        request.getfixturevalue("unconfined")


def test_rows_that_come_after_the_script_has_exited_are_kept(task, rows):
    task("cat > >(sleep 0.1; sort -n)", "sh", inputs={"in": "VALUES (2), (1)"}, returns="n int")
    assert rows() == [(1,), (2,)]


def test_a_crash_in_a_pipeline_fails_the_task(task):
    for asked in {"command": f"{CRASH} | sort"}, {"text": f"{CRASH} | sort\necho 2", "language": "sh"}:
        with pytest.raises(errors.ScriptFailed, match="in a pipeline, exited with status 1"):
            task(**asked, returns="n int")
