"""Puts the parts of an export, which arrive at the same time, into their order."""

import threading
from collections.abc import Callable, Iterable

# What a part may hold before its turn. Beyond that its sender waits.
_MOST_HELD_BYTES = 16 << 20


class PartOrder:
    def __init__(self, feed: Callable[[bytes], None], end_part: Callable[[], None]) -> None:
        self._feed, self._end_part = feed, end_part
        self._turn = 0
        self._is_stopped = False
        self._changed = threading.Condition()
        self._feeding = threading.Lock()

    def add(self, number: int, blocks: Iterable[bytes]) -> None:
        """Call it on a thread for each part that is under way. It returns when the part has been fed, or on `stop`."""
        held: list[bytes] = []
        for block in blocks:
            held.append(block)
            if self._turn == number or sum(map(len, held)) >= _MOST_HELD_BYTES:
                self._pass_on(number, held)
            if self._is_stopped:
                return
        self._pass_on(number, held, is_last=True)
        with self._changed:
            self._turn = number + 1
            self._changed.notify_all()

    def _pass_on(self, number: int, held: list[bytes], is_last: bool = False) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._turn == number or self._is_stopped)
        with self._feeding:
            while held and not self._is_stopped:
                self._feed(held.pop(0))
            if is_last and not self._is_stopped:
                self._end_part()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def close(self) -> None:
        """Returns once nothing is being fed."""
        self.stop()
        with self._feeding:
            pass
