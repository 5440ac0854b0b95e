"""Client placement: the engine runs in this process, and rows travel by COPY."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stoperator.db.call import Call
from stoperator.db.connection import Connection
from stoperator.db.copy import copy_out
from stoperator.db.parallel_export import ParallelExport
from stoperator.db.planner import CallPlan, Cursor, plan_call, raw_cursor
from stoperator.db.read_only import Consume
from stoperator.db.rows import Rows
from stoperator.db.settings import UTF8, settings
from stoperator.engine import failures, files, protocols
from stoperator.engine.executor import Executor, LocalExecutor
from stoperator.engine.garbage import collecting_seldom
from stoperator.engine.launch.choose import local_launcher
from stoperator.engine.launch.launcher import Launcher
from stoperator.engine.plan import Plan, Slots
from stoperator.engine.protocols.base import ScriptProtocol
from stoperator.engine.records import Record
from stoperator.engine.run import EngineRun
from stoperator.engine.temporary import temporary_folder
from stoperator.errors import Cancelled, Error, translated_errors
from stoperator.placement import process_cache
from stoperator.placement.base import OnProgress, Outcome
from stoperator.placement.output import await_columns, load, locate_bad_value, parse, settle_doubts
from stoperator.placement.records import ClientRecordWriter
from stoperator.placement.shipped import Shipped


class ClientPlacement:
    name = "client"
    runs_in_database = False

    def __init__(
        self,
        connect: Callable[[], Connection] | None,
        choose_launcher: Callable[[Plan], Launcher] = local_launcher,
        on_instances: Callable[[list[Record]], None] | None = None,
    ) -> None:
        """Without `connect`, runs leave no record in the database. `on_instances` hears of those that end."""
        self._connect = connect
        self._choose_launcher = choose_launcher
        self._on_instances = on_instances

    def run_into(
        self, connection: Connection, target: str, call: Call, on_progress: OnProgress | None = None
    ) -> Outcome:
        with translated_errors(), raw_cursor(connection) as cursor:
            plan = plan_call(connection, call, target)
            # Before any script starts, so that an unfit table is refused at once.
            store = partial(load, cursor, plan, plan.target(cursor, target))
            return self._run(cursor, plan, call, store, on_progress)

    def run(
        self,
        connection: Connection,
        call: Call,
        store: Callable[[Rows], int],
        on_progress: OnProgress | None = None,
    ) -> Outcome:
        with translated_errors(), raw_cursor(connection) as cursor:
            plan = plan_call(connection, call)
            return self._run(cursor, plan, call, partial(_hand_over, cursor, plan, store), on_progress)

    def read(
        self, connection: Connection, call: Call, consume: Consume, on_progress: OnProgress | None = None
    ) -> Outcome:
        with translated_errors(), raw_cursor(connection) as cursor:
            plan = plan_call(connection, call)
            return self._run(cursor, plan, call, partial(parse, cursor, plan, consume), on_progress)

    def _run(
        self,
        cursor: Cursor,
        call_plan: CallPlan,
        call: Call,
        store: Callable[[EngineRun], int],
        on_progress: OnProgress | None,
    ) -> Outcome:
        connection = cursor.connection
        writer = ClientRecordWriter(self.name, self._connect, on_progress, self._on_instances)
        is_loading = False

        def protocol_for(plan: Plan, folder: Path) -> ScriptProtocol:
            return protocols.for_plan(replace(plan, is_logged=self._connect is not None))

        def explain(run: EngineRun, error: Error) -> Error:
            return (is_loading and locate_bad_value(cursor, call_plan, run, error) and run.failure) or error

        with (
            collecting_seldom(),
            # Binary COPY has its text in the client's encoding.
            settings(connection, UTF8 if call.options.get("function") else {}),
            closing(self._parallel_export(connection, call_plan)) as export,
            ExitStack() as stack,
            client_run(cursor, call_plan, call, writer, self.executor(stack), protocol_for, explain) as run,
            translated_errors(),
            connection.transaction(),
        ):
            with writer.on_failure(connection.cancel_safe):
                if export.open():
                    export.start(partial(_feed_part, call_plan, run), partial(_end_parts, run))
                else:
                    self._feed(cursor, call_plan, run)
            is_loading = True
            settle_doubts(cursor, call_plan, run)
            rows = store(run)
        stderr = run.recorder.record.get("stderr", "")
        return Outcome(run.plan.run_id, rows, run.warning, stderr, run.plan.amps, run.skipped_keys)

    def _parallel_export(self, connection: Connection, plan: CallPlan) -> ParallelExport:
        return ParallelExport(connection, self._connect, plan.export_query)

    def _feed(self, cursor: Cursor, plan: CallPlan, run: EngineRun) -> None:
        feed(run, exported(cursor.connection, plan))

    def executor(self, stack: ExitStack) -> Executor:
        """`stack` is closed after the run."""
        return LocalExecutor(self._choose_launcher)


def _hand_over(cursor: Cursor, plan: CallPlan, store: Callable[[Rows], int], run: EngineRun) -> int:
    if not plan.output:
        plan = plan.with_output(cursor, await_columns(cursor, run))
    return store(plan.rows(lambda name: load(cursor, plan, plan.target(cursor, name), run)))


@contextmanager
def client_run(
    cursor: Cursor,
    call_plan: CallPlan,
    call: Call,
    writer: ClientRecordWriter,
    executor: Executor,
    protocol_for: Callable[[Plan, Path], ScriptProtocol],
    explain: Callable[[EngineRun, Error], Error],
) -> Iterator[EngineRun]:
    """Starts a run in this process, and clears up after the block. If the block raises, the run fails.

    `protocol_for` gets the admitted plan, which it may change, and the run's folder. The caller gets the run's
    own failure if it had one, since that has most likely caused the block's error; otherwise what `explain` gives.
    """
    with closing(writer), temporary_folder() as folder, ExitStack() as stack:
        with _admitted(cursor, call_plan, call, executor.slots) as (plan, lines):
            writer.run_id = plan.run_id
            protocol = protocol_for(plan, folder)
            run = stack.enter_context(closing(EngineRun(protocol.plan, folder, writer, executor, protocol)))
            # Only the server reads the output by name. Without a name, no rows stay behind if we are killed.
            (folder / "output").unlink()
            run.start(lines, folder / "cache")
        try:
            yield run
        except Error as error:
            own_failure = run.failure
            run.abort(error)
            raise own_failure or explain(run, error) from None
        except BaseException as error:
            run.abort(Cancelled(f"the caller was stopped by {type(error).__name__}"))
            raise


@contextmanager
def _admitted(
    cursor: Cursor, call_plan: CallPlan, call: Call, slots: Slots | None
) -> Iterator[tuple[Plan, Iterator[bytes]]]:
    """The plan for an engine in this process, which then has all of its files."""
    shipped = Shipped(call.files)
    admission = "SELECT sto._admit_client(sto._ticket(), $1, sto._references($2::text[]), $3::text[])"
    parameters = [call_plan.request_json, shipped.references, process_cache.installed()]
    # A Generator, which must be closed: it holds the connection's lock.
    rows: Any = cursor.stream(admission, parameters)
    with closing(rows):
        lines = (line.encode() for (line,) in rows)
        header = files.read_header(lines)
        plan = replace(Plan.from_json(header, slots), access=call.access, replay=call.replay)
        most_bytes = int(header["limits"]["shipped"])
        plan = process_cache.take(plan, shipped.contents, files.read_parts(lines), most_bytes)
        yield replace(plan, folders=[*plan.folders, *((folder, folder) for folder in call.folders)]), lines
        # The connection is busy until the last line has been read, even if the run has failed already.
        for _ in lines:
            pass


def exported(connection: Connection, plan: CallPlan) -> Generator[bytes, None, None]:
    if plan.export_query:
        yield from copy_out(connection, plan.export_statement())


def feed(run: EngineRun, blocks: Generator[bytes, None, None]) -> None:
    with closing(blocks):
        for block in () if run.failure else blocks:
            run.feed(block)
            if run.failure:
                raise run.failure
    run.end_input()


def _feed_part(plan: CallPlan, run: EngineRun, connection: Connection, number: int, query: str) -> None:
    with closing(copy_out(connection, plan.export_statement(query))) as blocks:
        run.parts.add(number, blocks)
    if run.failure:
        raise run.failure


def _end_parts(run: EngineRun, connection: Connection, error: Exception | None) -> None:
    if error is None:
        run.end_input()
    elif not run.failure:
        run.abort(failures.of_engine(error, run.plan))
