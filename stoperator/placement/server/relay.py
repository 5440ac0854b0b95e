"""The PROGRAM of a COPY: hands its pipe to the resident engine, and exits 0 if the engine says so.

    python -IS relay.py ACTION RUN_FOLDER PYTHON

It runs in the data directory, and starts the engine if there is none. Where shell_relays.py cannot stand in for it,
it runs two or three times a call, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys

STATE = "pgsql_tmp_stoperator"
SUCCESS = b"+"
# In these the engine writes to the pipe. In all others it reads.
WRITING_ACTIONS = ("binary", "text")


def engine_name(python: str) -> str:
    """An engine serves one installation, so an upgrade or another Python gets its own."""
    identity = f"{python} {__file__} {posix.stat(__file__).st_mtime_ns}"
    return f"{STATE}/engine-{int.from_bytes(identity.encode()) % 0xFFFFFFFB:08x}"


def ask(engine: str, action: str, folder: str) -> bytes | None:
    """The engine's answer, or None if no engine took the request."""
    pipe = 1 if action in WRITING_ACTIONS else 0
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(engine + ".socket")
        # The greeting tells us that the engine was not just leaving.
        if not connection.recv(1):
            return None
    except OSError:
        return None
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pipe.to_bytes(4, sys.byteorder))
    connection.sendmsg([f"{action} {folder}".encode()], [rights])
    # PostgreSQL must see the pipe close when the engine closes it, or dies.
    posix.close(pipe)
    return connection.recv(1)


def start_engine(python: str, engine: str) -> None:
    """Returns once an engine listens, or has failed to start."""
    import os
    import subprocess

    starter = [python, "-P", "-m", "stoperator.placement.server.resident", engine]
    # The engine gets one heap, because every heap keeps the most memory that it ever held. It gets no caches of
    # small blocks, because the scraps around Arrow's aligned blocks would stay in them and keep free memory from merging.
    heap = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    variables = os.environ | {"GLIBC_TUNABLES": heap, "ARROW_DEFAULT_MEMORY_POOL": "system"}
    subprocess.run(starter, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=variables, check=False)


def main(action: str, folder: str, python: str) -> int:
    # A cancel comes as SIGINT. Dying of it closes the connection, which the engine notices.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    engine = engine_name(python)
    answer = ask(engine, action, folder)
    for _ in range(2):
        # If the run's engine has died, a new one is still needed, to close the run's record.
        if answer is None and posix.access(folder, posix.F_OK):
            start_engine(python, engine)
            answer = ask(engine, action, folder)
    return 0 if answer == SUCCESS else 1


if __name__ == "__main__":
    posix._exit(main(*sys.argv[1:]))
