"""A job's schedule, read as crontab(5) describes it. What crons refuse, or disagree about, is refused."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import count, product
from typing import NamedTuple
from zoneinfo import ZoneInfo

from stoperator.errors import InvalidJob

_WORDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_EXAMPLE = 'Give minute, hour, day of month, month and day of week, as in "30 2 * * *" for 02:30 each day.'
_ITEM = re.compile(r"(?:\*|(?P<first>\w{1,9})(?:-(?P<last>\w{1,9}))?)(?:/(?P<step>\d{1,9}))?", re.ASCII)
# In 28 years, every date falls on every day of the week.
_CYCLE = range(date(2000, 1, 1).toordinal(), date(2028, 1, 1).toordinal())
# No clock goes back further.
_LONGEST_FOLD = timedelta(hours=3)


class _Field(NamedTuple):
    title: str
    low: int
    high: int
    # From `low` on.
    names: str = ""

    def values(self, text: str) -> list[int]:
        return sorted({value for item in text.split(",") for value in self._range(item)})

    def _range(self, item: str) -> range:
        parts = _ITEM.fullmatch(item)
        if not parts or (step := int(parts["step"] or 1)) == 0:
            raise InvalidJob(
                f"{item!r:.40} cannot be the {self.title}",
                hint="Write *, a number or a range such as 1-5, with commas between several. "
                "A step such as /2 may follow * or a range.",
            )
        if not parts["first"]:
            return range(self.low, self.high + 1, step)
        first, last = self._number(parts["first"]), self._number(parts["last"] or parts["first"])
        if parts["step"] and not parts["last"]:
            raise InvalidJob(
                f"the {self.title} {item} has a step and no range", hint=f"Write {first}-{self.high}/{step}."
            )
        if first > last:
            raise InvalidJob(
                f"the {self.title} {item} runs backwards",
                hint=f"Write two ranges: {first}-{self.high},{self.low}-{last}.",
            )
        return range(first, last + 1, step)

    def _number(self, word: str) -> int:
        if word in (names := self.names.split()):
            return self.low + names.index(word)
        if not word.isdigit() or not self.low <= int(word) <= self.high:
            named = f", or one of: {', '.join(names)}" if names else ""
            raise InvalidJob(
                f"{word} is no {self.title}", hint=f"Give a number from {self.low} to {self.high}{named}."
            )
        return int(word)


_MINUTE = _Field("minute", 0, 59)
_HOUR = _Field("hour", 0, 23)
_DAY = _Field("day of month", 1, 31)
_MONTH = _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec")
_WEEKDAY = _Field("day of week", 0, 7, "sun mon tue wed thu fri sat")


@dataclass(frozen=True)
class Schedule:
    minutes: list[int]
    hours: list[int]
    # None for the month's last.
    days: list[int] | None
    months: list[int]
    # Sunday is 0.
    weekdays: list[int]
    # Whether a day must match both `days` and `weekdays`, or only one of them.
    needs_both: bool

    @classmethod
    def read(cls, text: str) -> Schedule:
        words = _WORDS.get(text.strip().lower(), text).lower().split()
        if len(words) != 5:
            hint = f"Choose one of: {', '.join(_WORDS)}." if "@" in text else _EXAMPLE
            raise InvalidJob(f"{text!r:.80} is not a cron schedule, which has five fields", hint=hint)
        minute, hour, day, month, weekday = words
        days: list[int] | None
        # L and # are not cron's. They have one meaning only while the other day field is free.
        if day == "*" and (nth := re.fullmatch(r"(\w+)#([1-5])", weekday)):
            weekday, week = nth[1], int(nth[2])
            days, is_free = list(range(7 * week - 6, 7 * week + 1)), True
        else:
            days = None if (day, weekday) == ("l", "*") else _DAY.values(day)
            is_free = day.startswith("*") or weekday.startswith("*")
        weekdays = [number % 7 for number in _WEEKDAY.values(weekday)]
        schedule = cls(
            _MINUTE.values(minute), _HOUR.values(hour), days, _MONTH.values(month), weekdays, is_free
        )
        if not any(schedule._is_on(date.fromordinal(number)) for number in _CYCLE):
            raise InvalidJob(f"{text!r:.80} never comes", hint="Give a day that its months have.")
        return schedule

    def next_after(self, moment: datetime, zone: tzinfo) -> datetime:
        """A time of day that the clocks skip or repeat counts once, unless the schedule has every hour."""
        moment = moment.astimezone(UTC)
        start = moment.astimezone(zone).replace(tzinfo=None) - _LONGEST_FOLD
        return min(
            next(tick for tick in self._ticks(start, zone, fold) if tick > moment)
            for fold in ((0, 1) if self._is_hourly else (0,))
        ).astimezone(zone)

    @property
    def _is_hourly(self) -> bool:
        return len(self.hours) == 24

    def _ticks(self, start: datetime, zone: tzinfo, fold: int) -> Iterator[datetime]:
        """In UTC. `fold` chooses between the two moments of a time that is repeated."""
        for day in filter(self._is_on, map(date.fromordinal, count(start.toordinal()))):
            for hour, minute in product(self.hours, self.minutes):
                clock = datetime.combine(day, time(hour, minute))
                if clock < start or (self._is_hourly and _is_skipped(clock, zone)):
                    continue
                while _is_skipped(clock, zone):
                    clock += timedelta(minutes=1)
                yield clock.replace(tzinfo=zone, fold=fold).astimezone(UTC)

    def _is_on(self, day: date) -> bool:
        by_month = (day + timedelta(1)).day == 1 if self.days is None else day.day in self.days
        by_week = day.isoweekday() % 7 in self.weekdays
        return day.month in self.months and (by_month and by_week if self.needs_both else by_month or by_week)


def _is_skipped(clock: datetime, zone: tzinfo) -> bool:
    return clock.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) != clock


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidJob(f'{name!r:.80} is not a time zone such as "Europe/Paris"') from None


def next_tick(schedule: str, timezone: str | None, after: datetime) -> datetime:
    """For a stored schedule, which an earlier version or another machine may have accepted."""
    try:
        return Schedule.read(schedule).next_after(after, zone_named(timezone) if timezone else UTC)
    except InvalidJob as error:
        raise InvalidJob(
            f"the schedule {schedule!r:.80} cannot be followed: {error.message}",
            hint=f"{error.hint or ''} Then create the job again, with --replace.".lstrip(),
        ) from None
