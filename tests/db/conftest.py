import pytest

import stoperator


@pytest.fixture
def context(database_url):
    with stoperator.create_context(database_url) as opened:
        yield opened
