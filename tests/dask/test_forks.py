import multiprocessing

import pandas as pd
import pytest

from stoperator import EngineUnavailable, Script, create_context

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def echo():
    return Script(pd.DataFrame({"n": [1]}), script_command="cat", returns="n int").execute_script().shape


def echo_in_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(echo).get(60)


def test_a_forked_child_reaches_a_cluster_by_its_address(database_url, cluster):
    with create_context(database_url, placement=cluster.url):
        assert echo() == echo_in_child() == echo() == (1, 1)


def test_a_forked_child_is_refused_its_parents_client(database_url, cluster):
    with create_context(database_url, placement=cluster.client):
        with pytest.raises(EngineUnavailable, match="forked"):
            echo_in_child()
        assert echo() == (1, 1)
