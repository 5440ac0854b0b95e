"""`stoperator run`: one call of the operator."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from stoperator.cli.formats import Format
from stoperator.cli.harmless import harmless
from stoperator.cli.local_files import shipped
from stoperator.cli.options import Url
from stoperator.errors import ConflictingOptions

INPUT_TABLE = "pg_temp.stoperator_input"
RESULT_TABLE = "pg_temp.stoperator_result"


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def run(
    command: Annotated[str, typer.Argument(help="The script's command line, for bash, as one argument.")],
    source: Annotated[str | None, _option("SQL", "The table, view or query that the script reads.")] = None,
    input: Annotated[
        Path | None, _option("FILE", "Or a CSV, TSV, JSON Lines or Parquet file; - is stdin.")
    ] = None,
    returns: Annotated[
        str | None, _option("COLUMNS", "Such as 'word text, n int'. Default: *, the source's.")
    ] = None,
    file: Annotated[
        list[Path] | None, _option("FILE", "Ship a script for this run. Repeatable.", "--file")
    ] = None,
    binary_file: Annotated[
        list[Path] | None, _option("FILE", "Ship a file byte for byte. Repeatable.")
    ] = None,
    into: Annotated[str | None, _option("TABLE", "Create or append to a table, and print no rows.")] = None,
    format: Annotated[
        Format | None, _option("table|csv|json", "How to print the rows. Default: table.")
    ] = None,
    partition_by: Annotated[str | None, _option("KEYS", "One script instance for each distinct key.")] = None,
    hash_by: Annotated[
        str | None, _option("KEYS", "One instance for each AMP, with all of its keys.")
    ] = None,
    order_by: Annotated[str | None, _option("KEYS", "Sort within a partition.")] = None,
    local_order_by: Annotated[str | None, _option("KEYS", "Sort within an AMP.")] = None,
    delimiter: Annotated[str | None, _option("CHAR", "Between the script's fields. Default: \\t.")] = None,
    quotechar: Annotated[str | None, _option("CHAR", "Quote the script's fields with this.")] = None,
    charset: Annotated[str | None, _option("NAME", "The script's: utf-8, latin or utf-16.")] = None,
    dialect: Annotated[str | None, _option("NAME", "teradata, for its dates, floats and empty AMPs.")] = None,
    auth: Annotated[str | None, _option("NAME", "The authorization to run under.")] = None,
    amps: Annotated[int | None, _option("N", "How many instances run at once. Default: the cores.")] = None,
    timeout: Annotated[float | None, _option("SECONDS", "Fail the run after this long.")] = None,
    memory_limit: Annotated[str | None, _option("SIZE", "For each instance, such as 512MB.")] = None,
    file_path: Annotated[str | None, _option("SCHEMAS", "Where installed files are looked for.")] = None,
    environment: Annotated[str | None, _option("NAME", "The Python environment to run in.")] = None,
    on_error: Annotated[str | None, _option("fail|skip", "What a failed partition does to the run.")] = None,
    start: Annotated[str | None, _option("auto|cold", "cold starts a new process for each instance.")] = None,
    tags: Annotated[list[str] | None, _option("TAG,...", "Labels for the run record. Repeatable.")] = None,
    placement: Annotated[str, _option("server|client", "Where scripts run. Default: server.")] = "server",
    input_delimiter: Annotated[str | None, _option("CHAR", "Between the input file's fields.")] = None,
    input_quote: Annotated[str | None, _option("CHAR", "Around them. Default: \"; '' for none.")] = None,
    input_encoding: Annotated[str | None, _option("NAME", "The input file's. Default: UTF-8.")] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether the input file names its columns.")
    ] = None,
    skip_rows: Annotated[
        int | None, _option("N", "How many rows stand above the input file's table.")
    ] = None,
    date_order: Annotated[str | None, _option("dmy|mdy|ymd", "How the input file means 03/02/04.")] = None,
    decimal: Annotated[str | None, _option("MARK", "The input file's decimal mark: . or ,")] = None,
    text_column: Annotated[
        list[str] | None, _option("NAME", "Keep an input column as text. Repeatable.")
    ] = None,
    url: Url = None,
) -> None:
    """Run a script over a table, a query, a file or nothing, and print or store its rows."""
    import psycopg
    from psycopg import sql

    from stoperator.admin.embedded import database_url
    from stoperator.cli.output import counted, print_rows
    from stoperator.cli.session import session, warn
    from stoperator.client.progress import progress_bar
    from stoperator.placement.call import Call
    from stoperator.placement.choose import placement_named

    reading = _given(
        delimiter=_character(input_delimiter),
        quote=input_quote,
        encoding=input_encoding,
        header=header,
        skip_rows=skip_rows,
        date_order=date_order,
        decimal=decimal,
        text_columns=text_column,
    )
    if input and source is not None:
        raise ConflictingOptions("--source and --input exclude each other", hint="Give one of them.")
    if reading and not input:
        raise ConflictingOptions(
            "options for reading a file need --input", hint="Name the file, or drop them."
        )
    if into is not None and format:
        raise ConflictingOptions("--into prints no rows, so it takes no --format", hint="Give one of them.")
    options = _given(
        returns=returns,
        partition_by=partition_by,
        hash_by=hash_by,
        order_by=order_by,
        local_order_by=local_order_by,
        delimiter=_character(delimiter),
        quotechar=quotechar,
        charset=charset,
        dialect=dialect,
        auth=auth,
        amps=amps,
        timeout=timeout,
        memory_limit=memory_limit,
        file_path=file_path,
        environment=environment,
        on_error=on_error,
        start=start,
        tags=tags and [tag.strip() for tag in ",".join(tags).split(",")],
    )
    call = Call(INPUT_TABLE if input else source, command, options, shipped(file or [], binary_file or []))
    warnings.showwarning = warn  # type: ignore[assignment]
    address = database_url(url)
    runner = placement_named(placement, lambda: psycopg.connect(address, autocommit=True))
    with session(address) as connection:
        if input:
            from stoperator.client.reader import read_file
            from stoperator.client.upload import upload

            rows = read_file("/dev/stdin" if str(input) == "-" else input, **reading)
            upload(connection, sql.SQL(INPUT_TABLE), rows, temporary=True)
        with progress_bar(command) as on_progress:
            outcome = runner.run_into(connection, RESULT_TABLE if into is None else into, call, on_progress)
        # In server placement PostgreSQL has given this warning.
        if outcome.skipped_instances and placement != "server":
            warn(f"{outcome.skipped_instances} failed partition(s) were skipped. Run id: {outcome.run_id}")
        if into is None:
            print_rows(connection, RESULT_TABLE, format or Format.table)
        else:
            print(harmless(f"Stored {counted(outcome.rows)} in {into}."))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _character(text: str | None) -> str | None:
    """A tab is hard to type in a shell."""
    return "\t" if text == "\\t" else text
