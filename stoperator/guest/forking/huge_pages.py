"""Moves the server's memory into huge pages, whose page tables a fork copies and an exit frees much faster."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MADV_COLLAPSE = 25


def collapse(ctypes: "Any") -> None:
    """Linux can do this from 6.1 on. Where it refuses, nothing changes."""
    advise = ctypes.CDLL(None).madvise
    with open("/proc/self/maps", "rb") as maps:
        for addresses, mode, _, _, inode, *_ in map(bytes.split, maps.readlines()):
            if mode == b"rw-p" and inode == b"0":
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                advise(ctypes.c_size_t(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
