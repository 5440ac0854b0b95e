"""Every interface has the options that stoperator/options.py describes."""

import inspect
import re

import psycopg
import pytest
import typer
from support import ROOT

from stoperator import InvalidJob, Job, Script, read_file
from stoperator.cli.main import app
from stoperator.options import CALL_OPTIONS, READ_OPTIONS

# As released. A call may give them by position, so a new one goes after these.
RELEASED = (
    "returns text, partition_by text, hash_by text, order_by text, local_order_by text, delimiter text, quotechar text, "
    "charset text, auth text, amps integer, timeout double precision, memory_limit text, file_path text, "
    "environment text, on_error text, start text, tags text[], dialect text"
)
NAMES = [option.name for option in CALL_OPTIONS]


@pytest.mark.parametrize("function", ["script", "script_as", "script_into", "create_operator", "_plan"])
def test_the_sql_functions_have_them_in_order(db, function):
    query = "SELECT proargnames, pg_get_function_identity_arguments(oid) FROM pg_proc WHERE oid = %s::regproc"
    [(names, signature)] = db.execute(query, [f"sto.{function}"])
    assert names[names.index("returns") + 1 :][: len(NAMES)] == NAMES
    assert f"command text, {RELEASED}" in signature


@pytest.mark.parametrize(
    "option", [option for option in CALL_OPTIONS if option.choices], ids=lambda o: o.name
)
def test_the_planner_has_the_same_choices(db, option):
    with pytest.raises(psycopg.Error) as raised:
        db.execute(f"SELECT sto._plan('public', NULL, 'true', 'n int', {option.name} => 'other')")
    assert raised.value.sqlstate == "ST001"
    assert raised.value.diag.message_hint == f"Choose one of: {', '.join(option.choices)}."


@pytest.mark.parametrize("name", ["run", "test"])
def test_the_commands_have_a_flag_for_each(name):
    flags = {
        flag for parameter in typer.main.get_command(app).commands[name].params for flag in parameter.opts
    }
    assert {option.flag for option in (*CALL_OPTIONS, *READ_OPTIONS)} <= flags
    assert {"--text-column", "--input-delimiter", "--local-order-by", "--memory-limit"} <= flags


def test_python_has_an_argument_for_each():
    keys_as_teradataml = {"partition_by", "hash_by", "order_by", "local_order_by"}
    assert set(NAMES) - set(inspect.signature(Script).parameters) == {*keys_as_teradataml, "function"}
    assert set(inspect.signature(read_file).parameters) == {"path", *(option.name for option in READ_OPTIONS)}


@pytest.mark.parametrize(("kind", "options"), [("operator", CALL_OPTIONS), ("load", READ_OPTIONS)])
def test_jobs_have_a_key_for_each(kind, options):
    for option in options:
        with pytest.raises(InvalidJob, match=f"task t: {option.name}: <object"):
            Job("j").add_task("t", into="t", **{kind: "x", option.name: object()})


def test_the_manual_lists_each():
    table = (ROOT / "docs/reference/sql.md").read_text().partition("## Options")[2].partition("\n## ")[0]
    listed = {
        name for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", row)
    }
    assert listed == {"returns", *NAMES}
