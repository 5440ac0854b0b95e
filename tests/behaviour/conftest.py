"""One suite for every way of running a script: each test that takes `operator` runs on all of them."""

from functools import partial

import psycopg
import pytest
from psycopg import sql
from support import unique

from stoperator.placement.call import Call
from stoperator.placement.choose import placement_named


class Operator:
    def __init__(self, url, placement):
        connect = partial(psycopg.connect, url, autocommit=True)
        self.connection = connect()
        self.placement = placement(connect)

    def execute(self, statement, parameters=None):
        return self.connection.execute(statement, parameters)

    def run_into(self, target, source, command, files=None, **options):
        return self.placement.run_into(self.connection, target, Call(source, command, options, files or {}))

    def rows(self, source, command, **options):
        """The output, in the order in which it was loaded."""
        target = unique("result")
        self.run_into(f"pg_temp.{target}", source, command, **options)
        return self.execute(sql.SQL("TABLE {}").format(sql.Identifier(target))).fetchall()


# A superuser's rows go by direct COPY; an ordinary role's are staged, and come back as text.
WAYS = {
    "superuser": (False, partial(placement_named, "server")),
    "ordinary": (True, partial(placement_named, "server")),
    "client": (True, partial(placement_named, "client")),
}


@pytest.fixture(params=WAYS)
def operator(request, db, database_url, role_url):
    is_ordinary, placement = WAYS[request.param]
    db.execute("GRANT CREATE ON SCHEMA public TO sto_author")
    db.execute(sql.SQL("GRANT CREATE ON DATABASE {} TO sto_author").format(sql.Identifier(db.info.dbname)))
    operator = Operator(role_url("sto_author") if is_ordinary else database_url, placement)
    yield operator
    operator.connection.close()
