"""Watches the PostgreSQL backend that called, and its client."""

import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_UNIX_DIAG_SHOW_NAME = 1
_UNIX_DIAG_NAME, _UNIX_DIAG_SHUTDOWN = 0, 6
_BOTH_DIRECTIONS = b"\3"


class Backend:
    def __init__(self, pid: int, client_port: int | None) -> None:
        self._process = psutil.Process(pid)
        self._client_port = client_port

    def is_alive(self) -> bool:
        return is_alive(self._process)

    def cancel(self) -> None:
        """As pg_cancel_backend does."""
        with suppress(ProcessLookupError):
            if self.is_alive():
                os.killpg(self._process.pid, signal.SIGINT)

    def has_lost_its_client(self) -> bool:
        """A backend that waits for a program does not look at its client, so we look for it."""
        with suppress(OSError, psutil.Error):
            if self._client_port:
                peers = [
                    c
                    for c in self._process.net_connections("tcp")
                    if c.raddr and c.raddr[1] == self._client_port
                ]
                return not any(peer.status == psutil.CONN_ESTABLISHED for peer in peers)
            if sys.platform == "linux":
                return any(map(_is_abandoned_session, _socket_inodes(self._process.pid)))
        return False


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _socket_inodes(pid: int) -> list[int]:
    inodes = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            kind, _, number = os.readlink(descriptor).partition(":")
            if kind == "socket":
                inodes.append(int(number.strip("[]")))
    return inodes


def _is_abandoned_session(inode: int) -> bool:
    """Whether this is a PostgreSQL Unix socket whose peer has closed. sock_diag(7) gives the format."""
    question = struct.pack("=BBHIIIq", socket.AF_UNIX, 0, 0, 0xFFFFFFFF, inode, _UNIX_DIAG_SHOW_NAME, -1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHHII", 16 + len(question), _SOCK_DIAG_BY_FAMILY, 1, 0, 0) + question)
        answer = kernel.recv(4096)
    if struct.unpack_from("=H", answer, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return False
    attributes, place = {}, 32
    while place < len(answer):
        length, kind = struct.unpack_from("=HH", answer, place)
        attributes[kind] = answer[place + 4 : place + length]
        place += (length + 3) & ~3
    is_session = b".s.PGSQL." in attributes.get(_UNIX_DIAG_NAME, b"")
    return is_session and attributes.get(_UNIX_DIAG_SHUTDOWN) == _BOTH_DIRECTIONS
