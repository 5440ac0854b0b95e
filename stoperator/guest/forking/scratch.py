"""Removes what one instance has left, before the next."""

import os
import stat


class Scratch:
    """The folders that a script may write in, and what they held before any script ran."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._original = dict(self._entries())

    def _entries(self) -> list[tuple[str, tuple[int, int, int]]]:
        entries = [(folder, os.lstat(folder)) for folder in self._folders]
        for folder, status in entries:
            if stat.S_ISDIR(status.st_mode):
                inside = [(entry.path, entry.stat(follow_symlinks=False)) for entry in os.scandir(folder)]
                # Another device is a mounted folder, which is somebody's data.
                entries += [entry for entry in inside if entry[1].st_dev == status.st_dev]
        return [
            (path, (s.st_ino, s.st_mode, 0 if stat.S_ISDIR(s.st_mode) else s.st_ctime_ns))
            for path, s in entries
        ]

    def empty(self) -> bool:
        """Whether they are as they were."""
        try:
            kept = {}
            for path, identity in reversed(self._entries()):
                if path in self._original:
                    kept[path] = identity
                else:
                    (os.rmdir if stat.S_ISDIR(identity[1]) else os.unlink)(path)
        except OSError:
            return False
        return kept == self._original
