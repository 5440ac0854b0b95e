"""A Windows machine as the client of a remote server, as far as Linux can stand in for one.

The program loses the modules and functions that Windows lacks. Paths, sockets and the libraries stay Linux's.
"""

import sys

from support import run

AS_ON_WINDOWS = """
import importlib, os, select, selectors, shutil, signal, socket, stat, subprocess, sys

# Libraries make their own choices by sys.platform, so they load first.
import cloudpickle, duckdb, pandas, platformdirs, psycopg, pyarrow.parquet
import rich.progress, sqlalchemy.dialects.postgresql, typer

os.supports_dir_fd = set()
importlib.reload(shutil)
for name in ("fcntl", "grp", "pwd", "resource", "termios", "posix"):
    sys.modules[name] = None
lacking = {
    os: "fork register_at_fork getuid geteuid sysconf sched_getaffinity pread pwrite killpg setsid mkfifo O_NONBLOCK",
    select: "poll epoll POLLIN POLLOUT",
    signal: "SIGKILL SIGPIPE SIGHUP",
    socket: "AF_UNIX",
}
for module, names in lacking.items():
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
selectors.DefaultSelector = selectors.SelectSelector


def no_programs(*arguments, **options):
    raise FileNotFoundError("there is no /bin/sh")


def fstat(descriptor, usual=os.fstat):
    if stat.S_ISSOCK(usual(descriptor).st_mode):
        raise OSError("a socket is no file descriptor")
    return usual(descriptor)


subprocess.Popen.__init__, os.fstat = no_programs, fstat
"""

PROGRAM = """
from stoperator import *

url, folder = sys.argv[1:]
context = create_context(url)
copy_to_sql(f"{folder}/sales.csv", "sales")
copy_to_sql(pandas.DataFrame({"store": [2], "amount": [5]}), "sales")
install_file("count", f"{folder}/count.sh", suppress_output=True)
script = Script(DataFrame("sales"), script_command="sh count.sh", returns="n int", data_partition_column="store")
print(sorted(script.execute_script().to_pandas()["n"]), script.last_run.state)
totals = DataFrame("sales").groupby("store").apply(lambda rows: {"total": rows.amount.sum()})
print(totals.sort("store").to_arrow()["total"].to_pylist())

for refused in (
    create_context,
    lambda: create_context(url, placement="client"),
    script.test_script,
    setup_sandbox_env,
    lambda: Job("nightly").add_task("one", sql="SELECT 1").execute(),
):
    try:
        refused()
    except SetupError as error:
        print(error.message.endswith("needs Linux or macOS"))

from stoperator.cli.main import main

sys.argv = ["stoperator", "run", "--url", url, "--input", f"{folder}/sales.csv", "--format", "csv", "--amps", "1", "cat"]
main()
"""


def test_a_machine_without_unix_is_a_client_and_says_what_it_cannot_do(database_url, tmp_path):
    (tmp_path / "sales.csv").write_bytes(b"store,amount\r\n1,3\r\n1,4\r\n")
    (tmp_path / "count.sh").write_bytes(b"wc -l\r\n")
    result = run(sys.executable, "-c", AS_ON_WINDOWS + PROGRAM, database_url, tmp_path)
    assert result.stderr == ""
    assert result.stdout.split("\n") == [
        "[1, 2] succeeded",
        "[7, 5]",
        *["True"] * 5,
        "store,amount",
        "1,3",
        "1,4",
        "",
    ]
