"""How a returned value becomes rows. This needs no database."""

import numpy as np
import pandas as pd
import pytest

from stoperator.guest.channel import Refusal
from stoperator.guest.results import joined, match, result_of


@pytest.mark.parametrize(
    ("returned", "order"),
    [
        (["store", "slope"], [0, 1]),
        (["slope", "store"], [1, 0]),
        (["SLOPE", "Store"], [1, 0]),
        ([0, 1], [0, 1]),
        (["a", "b"], [0, 1]),
        (["store", "coefficient"], [0, 1]),
    ],
)
def test_columns_match_by_name_else_by_position(returned, order):
    assert match(returned, ["store", "slope"]) == order


@pytest.mark.parametrize(
    ("returned", "kind", "said"),
    [
        (["slop", "store"], "InvalidReturns", "Did you mean 'slope'"),
        (["store", "slopes"], "InvalidReturns", "Did you mean 'slope'"),
        (["coefficient", "store"], "InvalidReturns", "not in their places"),
        (["store"], "MalformedLine", "one column for each"),
        (["store", "slope", "extra"], "MalformedLine", "one column for each"),
    ],
)
def test_a_doubtful_match_is_refused(returned, kind, said):
    with pytest.raises(Refusal) as raised:
        match(returned, ["store", "slope"])
    assert raised.value.outcome["kind"] == kind
    assert said in raised.value.outcome["hint"]


@pytest.mark.parametrize(
    ("returned", "names", "rows"),
    [
        (pd.Series({"a": 1, "b": 2}), ["a", "b"], [[1, 2]]),
        ({"a": 2**60 + 1, "b": 0.5}, ["a", "b"], [[2**60 + 1, 0.5]]),
        (np.array([1, 2]), ["a", "b"], [[1, 2]]),
        (np.array([1, 2]), ["a"], [[1], [2]]),
        (np.array([[1, 2], [3, 4]]), ["a", "b"], [[1, 2], [3, 4]]),
        (pd.DataFrame({"a": [1, 1], "b": [2, 3]}).groupby("a").sum(), ["a", "b"], [[1, 5]]),
        (pd.DataFrame({"a": [1, 1], "b": [2, 3]}).groupby("a").b.sum(), ["a", "b"], [[1, 5]]),
        (pd.DataFrame({"a": [1], "b": [2]}).set_index("a"), ["b"], [[2]]),
    ],
)
def test_forms_of_result(returned, names, rows):
    assert joined([result_of(returned, names, False)]).astype(object).to_numpy().tolist() == rows


@pytest.mark.parametrize("returned", [None, pd.DataFrame(), pd.DataFrame({"x": []}), {}, np.empty((0, 2))])
def test_nothing_is_no_rows(returned):
    assert result_of(returned, ["a", "b"], False) is None


@pytest.mark.parametrize("returned", [3, "text", [1, 2], (1, 2)])
def test_other_values_are_refused(returned):
    with pytest.raises(Refusal, match=f"returned a {type(returned).__name__}"):
        result_of(returned, ["a", "b"], False)
