"""A run's own AMPs. Each is a thread that drives script processes, and starts when it first has work."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from stoperator.engine.instance import Instance
from stoperator.engine.pump import Bell

# Past this, the export waits for the AMPs, so that memory does not grow with the number of partitions.
_MOST_WAITING_PARTITIONS = 20_000


class Crew:
    def __init__(self, amps: int, work: Callable[[int, Bell, Iterator[Instance]], None]) -> None:
        self._amps = amps
        self._work = work
        self._partitions: queue.Queue[Instance | None] = queue.Queue(_MOST_WAITING_PARTITIONS)
        self._changed = threading.Condition()
        self._bells: list[Bell] = []
        self._working = 0
        self._is_closed = False
        self.stopping = threading.Event()

    def submit(self, instance: Instance) -> None:
        if instance.amp is not None:
            self._start(instance.amp, iter([instance]))
            return
        if len(self._bells) < self._amps:
            self._start(len(self._bells), self._take_partitions(len(self._bells)))
        self._put(instance)

    def close(self) -> None:
        """No more instances will come."""
        self._put(None)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.stopping.set()
            self._is_closed = True
            for bell in self._bells:
                bell.ring()
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether all the work is over."""
        with self._changed:
            return self._changed.wait_for(lambda: self._is_closed and not self._working, seconds)

    def _put(self, instance: Instance | None) -> None:
        while not self.stopping.is_set():
            with suppress(queue.Full):
                self._partitions.put(instance, timeout=0.05)
                return

    def _take_partitions(self, amp: int) -> Iterator[Instance]:
        while not self.stopping.is_set():
            try:
                instance = self._partitions.get(timeout=0.05)
            except queue.Empty:
                continue
            if instance is None:
                self._put(None)
                return
            instance.amp = amp
            yield instance

    def _start(self, amp: int, instances: Iterator[Instance]) -> None:
        def work() -> None:
            try:
                self._work(amp, bell, instances)
            finally:
                bell.close()
                with self._changed:
                    self._working -= 1
                    self._changed.notify_all()

        with self._changed:
            if not self.stopping.is_set():
                bell = Bell()
                self._bells.append(bell)
                threading.Thread(target=work, name=f"AMP {amp}", daemon=True).start()
                self._working += 1
