"""`stoperator run`: one call of the operator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from stoperator.cli.call_options import CallOptions, RowFormat, with_call_options
from stoperator.cli.options import OutputFormat, PlacementOption, Url, option
from stoperator.errors import ConflictingOptions
from stoperator.terminal import say

RESULT_TABLE = "pg_temp.stoperator_result"


@with_call_options
def run(
    options: CallOptions,
    into: Annotated[str | None, option("TABLE", "Create or append to a table, and print no rows.")] = None,
    refresh: Annotated[
        bool,
        typer.Option(
            "--refresh", help="Keep the --into table up to date: run only the keys that have changed."
        ),
    ] = False,
    key: Annotated[
        str | None, option("COLUMNS", "Refresh: the key of a script that works row by row.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Refresh: run every key.")] = False,
    max_keys: Annotated[int | None, option("N", "Refresh: run this many keys at most.")] = None,
    format: RowFormat = None,
    placement: PlacementOption = None,
    network: Annotated[bool, typer.Option("--network", help="Client or Dask: allow the network.")] = False,
    read_folder: Annotated[
        list[str] | None, option("DIR", "Client or Dask: allow reading it. Repeatable.")
    ] = None,
    write_folder: Annotated[list[str] | None, option("DIR", "Likewise, writing.")] = None,
    secret: Annotated[
        list[str] | None, option("NAME", "Likewise, pass on this environment variable.")
    ] = None,
    url: Url = None,
) -> None:
    """Run a script, and print or store its rows. It reads a table, a query, a file or nothing."""

    from stoperator.admin.url import database_url
    from stoperator.cli.output import counted, print_rows, printing_on_success
    from stoperator.cli.session import session, warn
    from stoperator.db.call import exported_secrets, granted
    from stoperator.db.connection import open_connection
    from stoperator.db.read_only import allows_temporary_tables
    from stoperator.placement.base import OnProgress, Outcome
    from stoperator.placement.choose import default_placement, placement_named
    from stoperator.placement.progress import progress_bar
    from stoperator.placement.refresh import Refresh

    if into is not None and format:
        raise ConflictingOptions("--into prints no rows, so it takes no --format", hint="Give one of them.")
    if (refresh and into is None) or (not refresh and (key or full or max_keys is not None)):
        raise ConflictingOptions(
            "--refresh needs --into, and --key, --full and --max-keys need --refresh",
            hint="For example: --into models --refresh.",
        )
    secrets = exported_secrets(secret or [])
    call = replace(options.call(), access=granted(network, read_folder or [], write_folder or [], secrets))
    address = database_url(url)
    with session(address) as connection:
        connect = partial(open_connection, address)
        runner = (
            default_placement(connection, connect)
            if placement is None
            else placement_named(placement, connect)
        )
        options.upload_input(connection)

        def tell_of_skips(outcome: Outcome) -> None:
            # In server placement PostgreSQL has given this warning.
            if outcome.warning and not runner.runs_in_database:
                warn(outcome.warning)

        def run_by(method: Callable[[OnProgress | None], Outcome]) -> Outcome:
            with progress_bar(call.label) as on_progress:
                outcome = method(on_progress)
            tell_of_skips(outcome)
            return outcome

        if into is not None and refresh:
            with progress_bar(call.label) as on_progress:
                counts = Refresh(key, full, max_keys).run(
                    runner, connection, into, call, on_progress, tell_of_skips
                )
            say(f"Refreshed the keys of {into}: {counts}.")
        elif into is not None:
            outcome = run_by(partial(runner.run_into, connection, into, call))
            say(f"Stored {counted(outcome.rows)} in {into}.")
        elif allows_temporary_tables(connection):
            # COPY fills a table much faster than SQL parses the output.
            run_by(partial(runner.run_into, connection, RESULT_TABLE, call))
            print_rows(connection, RESULT_TABLE, format or OutputFormat.table)
        else:
            with printing_on_success(connection, format or OutputFormat.table) as consume:
                run_by(partial(runner.read, connection, call, consume))
