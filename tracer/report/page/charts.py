"""The geometry of the page's chart of passes. Positions are fractions of the plot."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from scheduler.passes import PassEnding
from scheduler.state import DAY
from tracer.views.activity import ENDING_WORDS, PassView
from tracer.views.overview import Overview

_DAYS = 30
_MOST_ROWS = 120  # whole days are left out to stay below it, though never today
_LABELS = 12  # page.css thins exactly this many on a narrow screen
_STYLES = {
    PassEnding.FINISHED: "closed",
    PassEnding.BUDGET: "closed",
    PassEnding.SIGNAL: "signalled",
    PassEnding.ERROR: "failed",
    PassEnding.KILLED: "killed",
}


class Bar(NamedTuple):
    """A horizontal extent, in fractions of the width."""

    x: float
    width: float


class DrawnPass(NamedTuple):
    entry: PassView
    ending: str  # its class in page.css
    words: str  # how it ended
    bars: list[Bar]  # two if it wraps past the last name, none if the walk never began


class Day(NamedTuple):
    wall: float
    windows: list[DrawnPass]


class NameRange(NamedTuple):
    """Tools that are neighbours in the alphabet."""

    first: bytes
    last: bytes
    tools: int
    bar: Bar


class WindowChart(NamedTuple):
    days: list[Day]  # oldest first, in UTC
    labels: list[bytes]  # the tools at equal steps along the axis, less their common prefix
    unreached: list[NameRange]  # without a result in those days


def draw_windows(view: Overview) -> WindowChart | None:
    names = [row.name for row in view.tools]
    if not names or not view.passes:
        return None
    days = _days(view, names)
    # From the tools' own records: a window also spans tools that it passed over or that came later.
    stale = [(row.record.swept_at or 0.0) < days[0].wall for row in view.tools]
    prefix = _common_words(names)
    count = min(_LABELS, len(names))
    labels = [names[step * len(names) // count].removeprefix(prefix) for step in range(count)]
    return WindowChart(days, labels, list(_name_ranges(names, stale)))


def _days(view: Overview, names: list[bytes]) -> list[Day]:
    today = int(view.now // DAY)
    # If the clock has gone back, passes from the future count as today's.
    dated = [(min(today, int(entry.started // DAY)), entry) for entry in view.passes]
    oldest = max(today - _DAYS + 1, min(number for number, _ in dated))
    days = {number: Day(number * DAY, []) for number in range(oldest, today + 1)}
    for number, entry in dated:
        if number in days:
            days[number].windows.append(DrawnPass(entry, *_ending(entry), _bars(entry, names)))
    shown = list(days.values())
    while len(shown) > 1 and sum(len(day.windows) or 1 for day in shown) > _MOST_ROWS:
        del shown[0]
    return shown


def _ending(entry: PassView) -> tuple[str, str]:
    if entry.ending is None:
        return "running", "is running"
    return _STYLES[entry.ending], ENDING_WORDS[entry.ending][0]


def _bars(entry: PassView, names: list[bytes]) -> list[Bar]:
    size, first, last = len(names), entry.first, entry.stored.last
    if entry.wrapped:
        return [_bar(0, size, size)]
    if first is None or last is None:
        return []
    # Bisection also places a name that has since left the corpus.
    start, end = bisect_left(names, first), bisect_right(names, last)
    if first <= last:
        return [_bar(start, end, size)]
    return [_bar(start, size, size), _bar(0, end, size)]


def _name_ranges(names: list[bytes], marked: Iterable[bool]) -> Iterator[NameRange]:
    start = 0
    for is_marked, group in groupby(marked):
        end = start + len(list(group))
        if is_marked:
            yield NameRange(names[start], names[end - 1], end - start, _bar(start, end, len(names)))
        start = end


def _common_words(names: list[bytes]) -> bytes:
    """The leading words that all the sorted names share."""
    prefix = b""
    for word in names[0].split(b"-")[:-1]:
        if not names[-1].startswith(prefix + word + b"-"):
            break
        prefix += word + b"-"
    return prefix


def _bar(start: int, end: int, size: int) -> Bar:
    return Bar(start / size, (end - start) / size)
