"""Shares a server among its runs, within the totals that docs/reference/limits.md describes.

An AMP works only while it holds a slot. Input and output go to the spool, so a script whose input is complete
waits for nobody, and will give its slot back. A script that starts early, while its input is still coming, depends
on its caller, who may be waiting for another run: a nested call, or the holder of a lock. So early slots get only a
part of each total, and a slot that is not early waits only for others that are not. No wait can then form a circle.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stoperator.engine.host import size
from stoperator.engine.launch.launcher import Process
from stoperator.engine.plan import Total, Totals
from stoperator.engine.warm.pool import POOL
from stoperator.errors import Error, MemoryLimitExceeded

# How often a run looks whether it should give a slot to another.
CHECK_SECONDS = 0.1
# The shortest time that a run keeps its last slot, when there are more runs than slots.
_TURN_SECONDS = 1.0
# Many AMPs report their memory, and adding it up for each would cost more than measuring does.
_SUM_SECONDS = 0.02


class Scheduler:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._runs: list[ScheduledRun] = []
        # Whether some run waits for room that the others could make.
        self.is_contended = False
        self._checking = threading.Lock()
        self._check_due = 0.0

    def join(self, run: ScheduledRun) -> None:
        with self.lock:
            self._runs.append(run)
            self.grant_slots()

    def leave(self, run: ScheduledRun) -> None:
        with self.lock:
            groups = self._groups()
            self._runs.remove(run)
            self.grant_slots()
        POOL.shrink(groups[None].spare_memory)

    def grant_slots(self) -> None:
        """Under the lock, after any change. Gives out slots until no waiting run has room."""
        while run := self._next_to_start():
            run.grant()
        for run in self._runs:
            run.note_waiting()
        self.is_contended = any(run.requests and run.rivals for run in self._runs)

    def _next_to_start(self) -> ScheduledRun | None:
        """Runs with fewer slots go first. Each that cannot start gets the reason."""
        waiting = [run for run in self._runs if run.requests]
        if not waiting:
            return None
        groups = self._groups()
        for run in sorted(waiting, key=lambda run: (run.is_early, len(run.slots), run.asked_at)):
            run.obstacle, run.rivals = None, []
            if self._role_is_full(run):
                run.obstacle = "runs_per_role"
                continue
            for group in (groups[run.database], groups[None]):
                if obstacle := group.obstacle_to(run):
                    run.obstacle = obstacle
                    # An early run may be waiting for its own caller, so nobody must wait or make room for it.
                    if not run.is_early:
                        run.rivals, group.closed_by = group.runs, obstacle
                    break
            else:
                return run
        return None

    def _role_is_full(self, run: ScheduledRun) -> bool:
        others = [
            other for other in self._runs if other.owner == run.owner and other.slots and other is not run
        ]
        early = sum(any(slot.is_early for slot in other.slots) for other in others)
        return not _Use(run.totals.runs_per_role, len(others), early).has_room(1, run.is_early)

    def _groups(self) -> dict[str | None, _Group]:
        """Each database keeps to its own totals. All together, under the key None, keep to the largest of those."""
        by_database: dict[str, list[ScheduledRun]] = {}
        for run in self._runs:
            by_database.setdefault(run.database, []).append(run)
        groups: dict[str | None, _Group] = {
            database: _Group(
                runs,
                _in_force([run.totals.amps for run in runs]),
                _in_force([run.totals.memory for run in runs]),
            )
            for database, runs in by_database.items()
        }
        amps = max(group.amps.total for group in groups.values())
        memory = max(group.memory.total for group in groups.values())
        return groups | {None: _Group(self._runs, amps, memory)}

    def is_owed_a_slot_by(self, holder: ScheduledRun, has_had_its_turn: bool) -> bool:
        """Whether a waiting run has so few slots that the holder should give up one."""
        with self.lock:
            ending = sum(slot.is_ending for slot in holder.slots)
            return any(
                len(run.slots) + ending < len(holder.slots) - ending - 1
                or (has_had_its_turn and not run.slots)
                for run in self._runs
                if run.requests and holder in run.rivals
            )

    def check_memory(self) -> None:
        """After a measurement. Idle interpreters make way for scripts, and then the scripts for one another."""
        if time.monotonic() < self._check_due or not self._checking.acquire(blocking=False):
            return
        started = time.monotonic()
        try:
            with self.lock:
                groups = self._groups()
                self.grant_slots()
            POOL.shrink(groups[None].spare_memory)
            for group in groups.values():
                if group.spare_memory < 0 and group.fail_the_largest_if_over():
                    break
        finally:
            # An exact measurement is slow.
            self._check_due = time.monotonic() + max(_SUM_SECONDS, 2 * (time.monotonic() - started))
            self._checking.release()


def _in_force(totals: list[Total]) -> Total:
    """Of one database's runs, the oldest first. A new setting holds from the next call, and a default fits every run."""
    return totals[-1] if totals[-1].is_set else max(total for total in totals if not total.is_set)


class _Use(NamedTuple):
    """How much of one total is taken."""

    total: Total
    used: int
    # The part of `used` that early slots have.
    early: int

    def has_room(self, wanted: int, is_early: bool) -> bool:
        fits = self.used + wanted <= self.total.limit
        if is_early:
            return fits and self.early + wanted <= self.total.early_limit
        # Early slots can pass their part, by growing or because the total was lowered. They are never waited for.
        return fits or self.used == self.early


class _Group:
    """Runs that share their totals, as they stand at one moment."""

    def __init__(self, runs: Iterable[ScheduledRun], amps: Total, memory: Total) -> None:
        self.runs = list(runs)
        self._slots = slots = [slot for run in self.runs for slot in run.slots]
        early = [slot for slot in slots if slot.is_early]
        self.amps = _Use(amps, len(slots), len(early))
        self.memory = _Use(memory, sum(slot.charge for slot in slots), sum(slot.charge for slot in early))
        # The total that an earlier run waits for. Later ones may not pass it, or a large run would never fit.
        self.closed_by: str | None = None

    def obstacle_to(self, run: ScheduledRun) -> str | None:
        """The name of the total that has no room for another of the run's AMPs."""
        if self.closed_by:
            return self.closed_by
        if not self.amps.has_room(1, run.is_early):
            return "total_amps"
        if not self.memory.has_room(max(run.totals.reserved_memory, run.peak_memory), run.is_early):
            return "total_memory"
        return None

    @property
    def spare_memory(self) -> int:
        return self.memory.total.limit - sum(slot.memory for slot in self._slots)

    def fail_the_largest_if_over(self) -> bool:
        """The slots' own figures count shared pages several times, so no run fails by them."""
        used, excess = 0, dict.fromkeys(self.runs, 0)
        for slot in self._slots:
            if (process := slot.process) and not slot.run.is_failing:
                memory = process.exact_memory()
                used += memory
                excess[slot.run] += max(memory - slot.run.totals.reserved_memory, 1)
        if used <= (limit := self.memory.total.limit):
            return False
        largest = max(excess, key=excess.__getitem__)
        largest.is_failing = True
        largest.fail(
            MemoryLimitExceeded(
                f"the scripts of all calls used {size(used)}, over the total_memory limit of {size(limit)}, "
                "and this call's were the largest",
                hint="Use fewer AMPs, call again when the server is less busy, or raise it: "
                "sto.set_limit('total_memory', ...).",
            )
        )
        return True


class ScheduledRun:
    """One run's slots, and its requests for more."""

    def __init__(
        self, scheduler: Scheduler, owner: tuple[str, str], totals: Totals, fail: Callable[[Error], None]
    ) -> None:
        """`owner` is the database and the role."""
        self.scheduler = scheduler
        self.owner = owner
        self.database = owner[0]
        self.totals = totals
        self.fail = fail
        self.slots: set[Slot] = set()
        self.requests: deque[Slot] = deque()
        self.asked_at = 0.0
        # The total that the first request waits for, and the runs that could make room under it.
        self.obstacle: str | None = None
        self.rivals: list[ScheduledRun] = []
        self.has_all_input = False
        self.is_failing = False
        # Of one AMP.
        self.peak_memory = 0
        self._has_full_queue = False
        self._waiting_since: float | None = None
        self._waited = 0.0
        self._check_due = 0.0

    @property
    def is_early(self) -> bool:
        """Whether a script that starts now might have to wait for the caller."""
        return not (self.has_all_input or self._has_full_queue)

    def acquire(self, is_wanted: Callable[[], bool]) -> Slot | None:
        """Waits for a slot. None if it is not wanted, which `withdraw` announces to those that already wait."""
        slot = Slot(self)
        with self.scheduler.lock:
            if not is_wanted():
                return None
            if not self.requests:
                self.asked_at = time.monotonic()
            self.requests.append(slot)
            self.scheduler.grant_slots()
        slot.answered.wait()
        return slot if slot in self.slots else None

    def grant(self) -> None:
        slot = self.requests.popleft()
        self.slots.add(slot)
        self.asked_at = time.monotonic()
        slot.start(self.is_early)

    def release(self, slot: Slot) -> None:
        with self.scheduler.lock:
            self.slots.remove(slot)
            self.scheduler.grant_slots()

    def withdraw(self) -> None:
        """The run has no more work for AMPs that lack a slot."""
        with self.scheduler.lock:
            while self.requests:
                self.requests.popleft().answered.set()
            self.scheduler.grant_slots()

    def note_end_of_input(self) -> None:
        with self.scheduler.lock:
            self.has_all_input = True
            self._restart_waiting()

    def note_full_queue(self, is_full: bool) -> None:
        """While its queue is full the caller waits for the scripts, which have plenty of complete instances."""
        with self.scheduler.lock:
            self._has_full_queue = is_full
            self._restart_waiting()

    def _restart_waiting(self) -> None:
        """The time that the source has taken must not count against queue_timeout."""
        self._waited, self._waiting_since = self.waited_seconds, None
        self.scheduler.grant_slots()

    def note_waiting(self) -> None:
        if self.slots or not self.requests:
            self._waited, self._waiting_since = self.waited_seconds, None
        elif self._waiting_since is None:
            self._waiting_since = time.monotonic()

    @property
    def waiting_for(self) -> str | None:
        """The limit that keeps all of the run's AMPs from working."""
        with self.scheduler.lock:
            return None if self._waiting_since is None else self.obstacle

    @property
    def waited_seconds(self) -> float:
        return self._waited + self._present_wait()

    @property
    def has_waited_too_long(self) -> bool:
        return not self.is_early and self._present_wait() > self.totals.queue_timeout

    def _present_wait(self) -> float:
        since = self._waiting_since
        return 0 if since is None else time.monotonic() - since

    def should_give_up_a_slot(self, turn_ends_at: float) -> bool:
        if (now := time.monotonic()) < self._check_due:
            return False
        self._check_due = now + CHECK_SECONDS
        return self.scheduler.is_owed_a_slot_by(self, now >= turn_ends_at)


class Slot:
    """The right of one AMP to run scripts, until it is closed."""

    def __init__(self, run: ScheduledRun) -> None:
        self.run = run
        self.answered = threading.Event()
        # Once set, the AMP ends the instances that it has, and takes no more.
        self.is_ending = False
        # The AMP's script, and its memory as last measured.
        self.process: Process | None = None
        self.memory = 0
        self.has_taken_one = False
        self._turn_ends_at = math.inf

    def start(self, is_early: bool) -> None:
        self._started_early = is_early
        self._started_at = time.monotonic()
        self.answered.set()

    @property
    def is_early(self) -> bool:
        """Whether the AMP may wait for input."""
        return self._started_early and not self.run.has_all_input

    @property
    def charge(self) -> int:
        """What it counts for against total_memory."""
        return max(self.memory, self.run.totals.reserved_memory)

    def note_memory(self, process: Process | None, memory: int) -> None:
        self.process, self.memory = process, memory
        self.run.peak_memory = max(self.run.peak_memory, memory)
        self.run.scheduler.check_memory()

    def may_take_more(self) -> bool:
        """Asked between instances."""
        if self._turn_ends_at == math.inf and self.has_taken_one:
            # The first instance pays for the process's start, which must not take up most of each turn.
            first_seconds = time.monotonic() - self._started_at
            self._turn_ends_at = self._started_at + max(_TURN_SECONDS, 2 * first_seconds)
        if self.run.scheduler.is_contended and not self.is_ending:
            self.is_ending = self.run.should_give_up_a_slot(self._turn_ends_at)
        return not self.is_ending

    def close(self) -> None:
        self.run.release(self)


# A server has one engine process for each Python that is installed in it.
SCHEDULER = Scheduler()
