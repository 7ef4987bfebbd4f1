"""What has been judging the tools: the passes, their lap, and the observer."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, UnsetType, field

from scheduler.passes import PassEnding
from scheduler.state import DAY, Ledger
from scheduler.steps import WEEK
from tracer.store.entries import GapCause, ObserverRecord, Pass
from tracer.views.coverage import ToolRow
from tracer.views.view import NotInJson, Time, View

_STALLED_AFTER_SECONDS = 120
# For one pass, and for several.
ENDING_WORDS = {
    PassEnding.FINISHED: ("ran to the end", "ran to the end"),
    PassEnding.BUDGET: ("used up its budget", "used up their budget"),
    PassEnding.SIGNAL: ("was ended by a signal", "were ended by a signal"),
    PassEnding.ERROR: ("stopped on an error", "stopped on an error"),
    PassEnding.KILLED: ("was killed", "were killed"),
}
# What to look for when passes end early.
SUSPECTS = {
    PassEnding.SIGNAL: "a `timeout` around the command, a time limit in its unit, or a shutdown",
    PassEnding.ERROR: "the error in the pass's log",
    PassEnding.KILLED: "a `timeout` around the command, a watchdog, the OOM killer or a power cut",
}


class PassView(View, frozen=True):
    """One pass over the corpus."""

    pid: int
    started: Time
    seconds: float
    swept: int
    tools: int
    first: bytes | None = field(name="from")
    wrapped: bool
    truncated: bool
    closed: bool
    ending: PassEnding | None  # None while it runs
    backend: str
    stored: NotInJson[Pass]
    now: list[bytes] | UnsetType = UNSET  # the tools that it is running


class Lap(View, frozen=True):
    """Where the rotation stands. It says nothing about coverage."""

    number: int
    tools_with_result: int
    opened: Time | None
    last_closed: Time | None
    last_took: NotInJson[float | None]
    to_go: NotInJson[int | None]  # None between laps
    was_one_pass: NotInJson[bool]  # a recent pass reached every tool


class GapView(View, frozen=True):
    """A time of which the observer has no full record."""

    since: Time = field(name="from")
    until: Time | None = field(name="to")
    cause: GapCause
    seconds: float


class ObserverView(View, frozen=True):
    """The observer's state, from its stored record and its lock."""

    running: bool
    state: Literal["observing", "blind", "stalled", "stopped", "killed"]
    pid: int
    since: Time
    heartbeat: Time
    gaps: list[GapView]  # oldest first
    expected: NotInJson[bool]
    gap_seconds: NotInJson[float]  # in the last day
    week_gaps: NotInJson[list[GapView]]  # the longest first
    week_gap_seconds: float


def pass_view(entry: Pass, lock_holder: int | None = None) -> PassView:
    is_running = not entry.closed and entry.pid == lock_holder
    ending = None if is_running else entry.ending
    return PassView.of(entry, entry.sample, ending=ending, stored=entry)


def lap_view(ledger: Ledger, tools: Sequence[ToolRow], passes: Sequence[PassView]) -> Lap:
    done = sum(row.in_lap for row in tools)
    ended = [each for each in passes if each.ending]
    # After a pass that reached every tool, the lap's count is only a remainder.
    is_between = (ended and ended[-1].wrapped) or (not done and ledger.lap_closed is not None)
    return Lap(
        number=ledger.lap,
        tools_with_result=done,
        opened=ledger.lap_opened,
        last_closed=ledger.lap_closed,
        last_took=ledger.lap_took,
        to_go=None if is_between else len(tools) - done,
        was_one_pass=any(each.wrapped for each in passes[-2:]),
    )


def observer_view(record: ObserverRecord, lock_holder: int | None, now: float) -> ObserverView:
    is_running = not record.stopped and lock_holder == record.pid
    if not is_running:
        state, record = "stopped" if record.stopped else "killed", record.ended()
    elif now - record.heartbeat > _STALLED_AFTER_SECONDS:
        state, record = "stalled", record.with_gap(GapCause.STALLED, record.heartbeat)
    else:
        state = "blind" if record.has_open_gap(GapCause.BLIND) else "observing"
    gaps = [GapView.of(gap, seconds=max(0, (gap.until or now) - gap.since)) for gap in record.gaps]
    recent = [gap for gap in gaps if (gap.until or now) > now - WEEK]
    return ObserverView.of(
        record,
        running=is_running,
        state=state,
        gaps=gaps,
        gap_seconds=_seconds_in(gaps, now - DAY, now),
        week_gaps=sorted(recent, key=lambda gap: -gap.seconds),
        week_gap_seconds=_seconds_in(gaps, now - WEEK, now),
    )


def _seconds_in(gaps: Sequence[GapView], start: float, end: float) -> float:
    """The time between those two that lies in any gap. Gaps of different causes can overlap."""
    seconds = 0.0
    for gap in sorted(gaps, key=lambda gap: gap.since):
        until = min(gap.until or end, end)
        seconds += max(0.0, until - max(gap.since, start))
        start = max(start, until)
    return seconds
