"""The wording of an instance's failure: where, why, and what to do."""

import logging
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from stoperator.engine.host import size
from stoperator.engine.instance import Origin
from stoperator.engine.launch.launcher import Usage
from stoperator.engine.launch.shell import CRASHED, HOME, INSIDE
from stoperator.engine.plan import Limits, Plan
from stoperator.engine.spool import as_full_disk
from stoperator.engine.stderr import redact
from stoperator.errors import (
    BadValue,
    CommandNotFound,
    EngineUnavailable,
    Error,
    FunctionUnavailable,
    InvalidReturns,
    LimitExceeded,
    MalformedLine,
    MemoryLimitExceeded,
    ScriptFailed,
    ScriptKilled,
    SpoolFull,
    TimeLimitExceeded,
)
from stoperator.guest import channel
from stoperator.guest.codec.storage import shortened
from stoperator.terminal import printable


@dataclass
class OutputFault(Exception):
    """A fault in a script's output, as the decoder finds it. `of_output` makes it an error."""

    kind: type[Error]
    # Counted from 0 within a block, until the decoder makes it the instance's line number.
    line: int
    problem: str
    hint: str
    # What the script printed, whole: secrets must be removed before it is shortened.
    printed: str | None = None
    column: str | None = None


_STDERR_LINES = 30
_STDERR_CHARACTERS = 4000
_CRASH = re.compile(rf"\n?{CRASHED}(.*)\n?\Z")
_MESSAGE_CHARACTERS = 1000
_GUEST_ERRORS = {
    kind.__name__: kind for kind in (InvalidReturns, MalformedLine, BadValue, FunctionUnavailable)
}
# From 3.15, Python may add a suggestion.
_NO_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'(?:$|\. )", re.MULTILINE)
_NO_FILE = re.compile(r"No such file or directory|FileNotFoundError|does not exist|non-existent directory")
_ABSOLUTE_PATH = re.compile(r"""(?<=['"\u2018`])/[^'"\u2019`]+|(?<![^\s(])/[^\s'":,)]+""")
# A file that a confined script misses here is really missing.
_VISIBLE = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/dev",
    "/proc",
    "/tmp/work",
    HOME,
    str(INSIDE),
    sys.prefix,
]


def place_of(origin: Origin, plan: Plan) -> str:
    if not isinstance(origin, list):
        return f"AMP {origin}"
    pairs = zip(plan.keys, origin, strict=False)
    return "partition " + ", ".join(
        f"{key} = {'NULL' if value is None else shortened(value)}" for key, value in pairs
    )


def key_of(origin: Origin) -> tuple[str | None, ...] | None:
    return tuple(origin) if isinstance(origin, list) else None


def of_output(fault: OutputFault, plan: Plan, unit: str) -> Error:
    printed = shortened(redact(fault.printed or "", plan.access.secrets.values()))
    if fault.column is not None:
        message = f'{unit} {fault.line}, column "{fault.column}": {printed!r} {fault.problem}'
    else:
        message = f"{unit} {fault.line}: {fault.problem}" + (f": {printed!r}" if printed else "")
    return fault.kind(message, hint=fault.hint)


def of_function(outcome: dict[str, str | None], plan: Plan) -> Error:
    """From the outcome of a GuestError."""
    message, hint, value = (
        redact(outcome.get(part) or "", plan.access.secrets.values()) for part in ("message", "hint", "value")
    )
    message = message.replace(channel.VALUE, shortened(value))
    kind = _GUEST_ERRORS.get(str(outcome["kind"]), ScriptFailed)
    return kind(message[:_MESSAGE_CHARACTERS], hint=hint[:_MESSAGE_CHARACTERS])


def placed(error: Error, origin: Origin, plan: Plan) -> Error:
    """For an error that is about an instance, and is raised outside it."""
    error.message = f"{place_of(origin, plan)}: {error.message}"
    error.key = key_of(origin)
    return error


def of_usage(usage: Usage, limits: Limits) -> Error | None:
    if usage.memory > limits.memory:
        return MemoryLimitExceeded(
            f"the script used {size(usage.memory)}, over the memory limit of {size(limits.memory)}",
            hint="Read the input in pieces, use smaller partitions, or raise memory_limit.",
        )
    if usage.tasks > limits.processes:
        return _too_many_processes(limits)
    return scratch_is_full(limits) if usage.scratch_is_full else None


def of_exit(status: int, stderr: str, plan: Plan, files_hint: Callable[[], str]) -> Error | None:
    """`files_hint` says which files the script can see."""
    if status == 0:
        return None
    said = stderr[-_STDERR_CHARACTERS:]
    # A quick script meets the kernel's refusal before we measure it.
    if "No space left on device" in said:
        return scratch_is_full(plan.limits)
    if "fork: Resource temporarily unavailable" in said or "can't start new thread" in said:
        return _too_many_processes(plan.limits)
    crash = _CRASH.search(said)
    program = crash and f"`{crash[1]}`, in a pipeline,"
    if status in (126, 127):
        problem = "was not found" if status == 127 else "could not be started"
        return CommandNotFound(
            f"{program or 'the command'} {problem} (exit status {status})", hint=files_hint()
        )
    if status - 128 in list(signal.Signals):
        number = signal.Signals(status - 128)
        return ScriptKilled(
            f"{program or 'the script'} was killed by signal {number.name} "
            f"({signal.strsignal(number)}, exit status {status})",
            hint="The kernel sends SIGKILL when the machine is out of memory."
            if number == signal.SIGKILL
            else None,
        )
    hints = [
        files_hint() if "No such file or directory" in said else None,
        crash and "If that status is no failure, write the program as `{ PROGRAM || true; }`.",
    ]
    return ScriptFailed(
        f"{program or 'the script'} exited with status {status}", hint=" ".join(filter(None, hints)) or None
    )


def past_instance_timeout(seconds: float) -> Error:
    return TimeLimitExceeded(
        f"the instance passed its instance_timeout of {seconds:g} seconds",
        hint="Raise instance_timeout, or keep the other instances' rows with on_error => 'skip'.",
    )


def hidden_path_hint(error: Error, stderr: str, plan: Plan) -> str | None:
    """For a confined script that has missed a file. Whether the host has that file is not for the caller to learn."""
    lines = [*stderr[-_STDERR_CHARACTERS:].splitlines(), error.message]
    complaints = list(filter(_NO_FILE.search, lines))
    if not (
        isinstance(error, ScriptFailed) and complaints and (paths := _ABSOLUTE_PATH.findall(complaints[-1]))
    ):
        return None
    visible = [*_VISIBLE, *plan.access.read_folders, *plan.access.write_folders]
    if any(PurePosixPath(paths[-1]).is_relative_to(folder) for folder in visible):
        return None
    return (
        f"The script is confined, so it cannot see the host's {paths[-1]}, even if that exists. Ship the file with the "
        "call, or grant its folder with read_folders or write_folders, which on the server takes an authorization."
    )


def output_left_open(seconds: float) -> Error:
    return ScriptFailed(
        f"the script has exited, but a process that it started still holds its output "
        f"and has printed nothing for {seconds:.0f} seconds",
        hint="If that process has rows to print, wait for it in the script. If not, end it, or start it with >/dev/null.",
    )


def of_engine(error: Exception, plan: Plan) -> Error:
    if isinstance(error, Error):
        return error
    if full_disk := as_full_disk(error):
        return full_disk
    logging.getLogger("stoperator").error("run %s", plan.run_id, exc_info=error)
    return EngineUnavailable(f"the engine failed: {error!r}", hint="stoperator doctor checks the host.")


def is_skipped(error: Error, plan: Plan) -> bool:
    """Whether the run goes on after an instance has failed so."""
    is_functions_value = isinstance(error, BadValue) and plan.function is not None
    return plan.skips_failures and (is_skippable(error) or is_functions_value)


def is_skippable(error: Error) -> bool:
    """on_error => 'skip' covers what an instance did, and not the run's own limits or a script's bad value."""
    return isinstance(error, ScriptFailed | MalformedLine | LimitExceeded) and not isinstance(
        error, SpoolFull
    )


def quoted_reason(reason: str, plan: Plan) -> str:
    return "PostgreSQL says: " + redact(reason, plan.access.secrets.values())[:_STDERR_CHARACTERS]


def explained(
    error: Error, plan: Plan, place: str | None, stderr: str, module_hint: Callable[[str], str]
) -> Error:
    """The error as the caller gets it, safe to print on a terminal. `module_hint` says how to get a module."""
    tail = "\n".join(stderr[-_STDERR_CHARACTERS:].rstrip().splitlines()[-_STDERR_LINES:])
    run_id = plan.run_id if plan.is_logged else None
    detail = "\n".join(
        filter(None, [error.detail, tail and f"The end of stderr:\n{tail}", run_id and f"Run id: {run_id}"])
    )
    more = f"stoperator runs {run_id[:8]} shows more." if run_id else ""
    module = _missing_module(error, tail)
    ready = type(error)(
        printable(
            redact(f"{place}: {error.message}" if place else error.message, plan.access.secrets.values())
        ),
        detail=printable(detail) or None,
        hint=printable(module_hint(module) if module else error.hint or more) or None,
    )
    ready.sqlstate, ready.run_id = error.sqlstate, run_id
    return ready


def _missing_module(error: Error, stderr: str) -> str | None:
    found = _NO_MODULE.search(error.message) or _NO_MODULE.search(_CRASH.sub("", stderr).rpartition("\n")[2])
    return found[1] if found and isinstance(error, ScriptFailed | FunctionUnavailable) else None


def _too_many_processes(limits: Limits) -> Error:
    return LimitExceeded(
        f"the script passed the processes limit of {limits.processes} processes and threads",
        hint="Start fewer at a time, or raise it: sto.set_limit('processes', ...).",
    )


def scratch_is_full(limits: Limits) -> Error:
    return LimitExceeded(
        f"the script's files filled the scratch limit of {size(limits.scratch)}",
        hint="Write less, or raise it: sto.set_limit('scratch', ...).",
    )
