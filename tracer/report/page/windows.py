"""Each day's window across the alphabet. Every tool has the same share of the width."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from scheduler.history import DAY
from tracer.report.overview import Overview
from tracer.store.entries import Pass

_DAYS = 30
_LABELS = 12  # page.css thins exactly this many on a narrow screen


class Bar(NamedTuple):
    """In shares of the width."""

    x: float
    width: float


class Window(NamedTuple):
    entry: Pass
    ending: str  # "closed", "killed" or "running"
    bars: list[Bar]  # two if it wraps past the last name, none if the walk never began


class Day(NamedTuple):
    wall: float
    windows: list[Window]


class Stretch(NamedTuple):
    """Tools that are neighbours in the alphabet."""

    first: bytes
    last: bytes
    tools: int
    bar: Bar


class Picture(NamedTuple):
    days: list[Day]  # oldest first, in UTC
    labels: list[bytes]  # the tools at equal steps along the axis, less their common prefix
    unreached: list[Stretch]  # without a result in those days
    not_in_lap: list[Stretch]


def draw_windows(view: Overview) -> Picture | None:
    names = [row.name for row in view.tools]
    if not names or not view.passes:
        return None
    days = _days(view, names)
    # From the tools' own records: a window also spans tools that it passed over or that came later.
    stale = [(row.record.swept_at or 0.0) < days[0].wall for row in view.tools]
    prefix = _common_words(names)
    count = min(_LABELS, len(names))
    labels = [names[step * len(names) // count].removeprefix(prefix) for step in range(count)]
    missing = [not row.in_lap for row in view.tools]
    return Picture(days, labels, list(_stretches(names, stale)), list(_stretches(names, missing)))


def _days(view: Overview, names: list[bytes]) -> list[Day]:
    today = int(view.now // DAY)
    # If the clock has gone back, passes from the future count as today's.
    dated = [(min(today, int(entry.sample.started // DAY)), entry) for entry in view.passes]
    oldest = max(today - _DAYS + 1, min(number for number, _ in dated))
    days = {number: Day(number * DAY, []) for number in range(oldest, today + 1)}
    for number, entry in dated:
        if number in days:
            ending = "running" if entry is view.running else "closed" if entry.closed else "killed"
            days[number].windows.append(Window(entry, ending, _bars(entry, names)))
    return list(days.values())


def _bars(entry: Pass, names: list[bytes]) -> list[Bar]:
    size = len(names)
    if entry.sample.wrapped:
        return [_bar(0, size, size)]
    if entry.first is None or entry.last is None:
        return []
    # Bisection also places a name that has since left the corpus.
    start, end = bisect_left(names, entry.first), bisect_right(names, entry.last)
    if entry.first <= entry.last:
        return [_bar(start, end, size)]
    return [_bar(start, size, size), _bar(0, end, size)]


def _stretches(names: list[bytes], marked: Iterable[bool]) -> Iterator[Stretch]:
    start = 0
    for is_marked, group in groupby(marked):
        end = start + len(list(group))
        if is_marked:
            yield Stretch(names[start], names[end - 1], end - start, _bar(start, end, len(names)))
        start = end


def _bar(start: int, end: int, size: int) -> Bar:
    return Bar(start / size, (end - start) / size)


def _common_words(names: list[bytes]) -> bytes:
    """What the first and the last of sorted names share, they all do."""
    prefix = b""
    for word in names[0].split(b"-")[:-1]:
        if not names[-1].startswith(prefix + word + b"-"):
            break
        prefix += word + b"-"
    return prefix
