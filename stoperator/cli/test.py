"""`stoperator test`: try a script out, and change nothing."""

from typing import Annotated

import typer

from stoperator.cli.call_options import CallOptions, RowFormat, with_call_options
from stoperator.cli.options import OutputFormat, Url, option
from stoperator.options import TEST_ROW_LIMIT
from stoperator.terminal import say_on_stderr


@with_call_options
def test(
    options: CallOptions,
    exec_mode: Annotated[
        str | None, option("sandbox|local", "Default: the sandbox once one is set up, else local.")
    ] = None,
    row_limit: Annotated[int | None, option("N", "Of --source, in whole partitions. Default: 1000.")] = None,
    show_stdin: Annotated[
        bool, typer.Option("--show-stdin", help="Also show what each instance reads.")
    ] = False,
    format: RowFormat = None,
    url: Url = None,
) -> None:
    """Try a script on a file or a sample, in the sandbox. Without --returns, propose the columns."""
    from stoperator.cli.output import print_rows
    from stoperator.cli.session import session
    from stoperator.errors import InvalidOption
    from stoperator.sandbox.script_test import ScriptTest, image_for

    call, image = options.call(), image_for(exec_mode)
    if row_limit is not None and (row_limit < 1 or options.source is None):
        raise InvalidOption("--row-limit takes 1 or more, and needs --source", hint="A file is read whole.")
    with session(url) as connection:
        options.upload_input(connection)
        script_test = ScriptTest(connection, image, say_on_stderr)
        with script_test.run(
            call, None if options.input else row_limit or TEST_ROW_LIMIT, show_stdin
        ) as table:
            print_rows(connection, table, format or OutputFormat.table)
