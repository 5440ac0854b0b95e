"""Recognises a command that only starts Python on one of the run's files."""

import re

from stoperator.engine.plan import Plan

FORK_SERVER = "forkserver.py"

# Nothing that the shell would expand, redirect or run.
_WORD = r"""(?:[\w@%+=:,./-]|'[^']*'|"[^"$`\\]*")+"""
_PLAIN = re.compile(
    rf"(?P<python>(?:[A-Za-z_]\w*=(?:{_WORD})? +)*)(?:python3?|tdpython3)(?P<flags>(?: +-(?:[uBsOb]+|W ?[\w:.]+))*)"
    rf" +(?P<call>(?P<script>[\w./][\w./-]*\.py)(?: +{_WORD})*) *;?",
    re.ASCII,
)


def server_command(plan: Plan) -> str | None:
    """The command that starts a fork server for the plan's, with the same flags, variables and arguments."""
    plain = _PLAIN.fullmatch(plan.command.strip())
    if plain is None or re.search(r"\b(PATH|TMPDIR|STO_\w+|PYTHONSAFEPATH|PYTHONINSPECT)=", plain["python"]):
        return None
    if plain["script"].rpartition("/")[2] not in {file.name for file in plan.files}:
        return None
    return f'{plain["python"]}exec python3{plain["flags"]} "${{PATH%%:*}}/{FORK_SERVER}" {plain["call"]}'
