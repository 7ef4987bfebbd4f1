"""A run's processes over time, joined with the line trace: where each was when it acted."""

import os
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tracer import limits
from tracer.events import Changed, Event, Execed, Exited, Forked
from tracer.explain.trace import Kind, Record

_NEVER = 2**63
_SQLITE_SUFFIX = re.compile(rb"-(wal|shm|journal)$")
_SOURCES = re.compile(rb"(builtin |command )?(source|\.) ")
_SETS_TRAP = re.compile(rb"trap (?!(-- )?(-|''|\"\") |-[lp])")


class Position(NamedTuple):
    """The record that a process wrote last."""

    record: Record
    # In a bash trap: the depth of the stack at which that began, and the commands that set traps.
    trap_depth: int | None = None
    traps: tuple[Record, ...] = ()


@dataclass(slots=True, eq=False)
class Moment:
    """A time at which a process changed a file, started a program, or was found waiting."""

    image: "Image"
    at: int
    change: Changed | None = None
    is_wait: bool = False
    position: Position | None = None  # None if no record speaks for it
    following: Record | None = None  # the next one, of this process or of a subshell


@dataclass(slots=True, eq=False)
class Image:
    """One program in one process, from its fork or exec to the next exec or its exit."""

    pid: int
    since: int
    argv: tuple[bytes, ...] | None
    origin: Moment | None  # the fork or exec that began it
    is_fork: bool
    until: int = _NEVER
    moments: list[Moment] = field(default_factory=list)  # those not yet reached, the latest first
    position: Position | None = None
    position_since: int = 0
    has_records: bool = False
    in_subshell: tuple[int, int] = (0, 0)  # when it waited for one, on no line of its own
    calls: dict[bytes, Record | None] = field(default_factory=dict)  # announced, and not yet made
    opened: dict[bytes, Record | None] = field(
        default_factory=dict
    )  # by name; None if at two lines
    # Where a script with a relative name may lie: the folders in which it began, or sourced one.
    folders: set[bytes] = field(default_factory=set)

    @property
    def program(self) -> "Image":
        """The image that this one is a fork of, however many forks lie between."""
        image = self
        while image.is_fork and image.origin:
            image = image.origin.image
        return image

    def moment(self, at: int, change: Changed | None = None, is_wait: bool = False) -> Moment:
        self.moments.append(Moment(self, at, change, is_wait))
        return self.moments[-1]


class Timeline:
    """Make the moments of interest first, and then `follow` the trace once."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.images: dict[int, list[Image]] = defaultdict(list)  # by pid, in order
        # Nanoseconds and runs at each position, and a process that was there.
        self.time: Counter[Position] = Counter()
        self.runs: Counter[Position] = Counter()
        self.examples: dict[Position, Image] = {}
        self._openings: dict[int, Position | None] = {}  # of Python's open files, by time
        for event in events:
            match event:
                case Forked(pid=pid, at=at):
                    parent = self.image_at(event.parent, at)
                    origin = parent.moment(at) if parent else None
                    self._begin(
                        Image(pid, at, parent.argv if parent else None, origin, is_fork=True)
                    )
                case Execed(pid=pid, at=at) if before := self.image_at(pid, at):
                    self._begin(Image(pid, at, event.argv, before.moment(at), is_fork=False))
                case Exited(pid=pid, at=at) if last := self.image_at(pid, at):
                    last.until = at

    def image_at(self, pid: int, at: int) -> Image | None:
        images = self.images.get(pid, ())
        place = bisect_right(images, at, key=attrgetter("since"))
        return images[place - 1] if place and at <= images[place - 1].until else None

    def follow(self, records: Iterable[tuple[int, int, Record]], end: int) -> None:
        """Give each moment its position, and add up the time at each position until `end`."""
        images = sorted((i for each in self.images.values() for i in each), key=attrgetter("since"))
        for image in images:
            image.moments.sort(key=attrgetter("at"), reverse=True)
        for pid, at, record in records:
            if writer := self.image_at(pid, at):
                self._inherit(writer, record)
                self._reach(writer, at, record)
                self._enter(writer, at, record)
        for image in images:
            if image.is_fork and image.origin and not image.has_records:
                image.position = image.origin.position
            self._reach(image, _NEVER, None)
            self._add_time(image, min(image.until, end))

    def _begin(self, image: Image) -> None:
        if earlier := self.images[image.pid]:
            earlier[-1].until = min(earlier[-1].until, image.since)
        earlier.append(image)

    def _inherit(self, writer: Image, first: Record) -> None:
        """A fork starts where its parent was, whose records up to then have all been read."""
        forks, image = [], writer
        while image.is_fork and image.origin and not image.has_records:
            forks.append((image, image.origin))
            image = image.origin.image
        for fork, origin in reversed(forks):
            parent = origin.image
            self._reach(parent, fork.since + 1, first)
            if parent.position_since <= fork.since and first.kind is Kind.BASH:
                began, ended = parent.in_subshell
                parent.in_subshell = began or fork.since, max(ended, fork.until)
            fork.position, fork.folders, fork.has_records = origin.position, parent.folders, True

    def _reach(self, image: Image, until: int, following: Record | None) -> None:
        while image.moments and image.moments[-1].at < until:
            moment, position = image.moments.pop(), image.position
            moment.following = following
            if moment.is_wait:
                began, ended = image.in_subshell
                moment.position = None if began <= moment.at <= ended else position
            elif position and position.record.kind in (Kind.PYTHON, Kind.CALL):
                moment.position = self._python_call(image, moment.change) or Position(_UNANNOUNCED)
            else:
                moment.position = position

    def _python_call(self, image: Image, change: Changed | None) -> Position | None:
        """The call that was announced for this. A write belongs to the one that opened its file."""
        if not image.has_records:
            return None if change else image.position
        if change and change.opened not in (0, change.at):
            return self._openings.get(change.opened)
        name = os.path.basename(change.path) if change else b""
        call = image.calls.pop(name, None)
        if call and change:
            image.opened[name] = call if image.opened.get(name, call) == call else None
        elif (database := _SQLITE_SUFFIX.sub(b"", name)) != name:
            call = image.opened.get(database)
        position = Position(call) if call else None
        if change and change.opened:
            self._openings[change.opened] = position
        return position

    def _enter(self, image: Image, at: int, record: Record) -> None:
        image.has_records = True
        if record.folder and (not image.folders or _SOURCES.match(record.text)):
            image.folders.add(record.folder)
        if record.kind is Kind.CALL:
            if len(image.calls) > limits.TRACED_PLACES:
                image.calls.clear()
            # Two threads at one name: either could be the one that acts next.
            other = image.calls.get(record.text, record)
            is_sure = other and (other.thread == record.thread or other.places == record.places)
            image.calls[record.text] = record if is_sure else None
            image.position = image.position or Position(_UNANNOUNCED)
            return
        self._add_time(image, at)
        image.position = _after(image.position, record)
        image.position_since, image.in_subshell = at, (0, 0)

    def _add_time(self, image: Image, until: int) -> None:
        position, since, (began, ended) = image.position, image.position_since, image.in_subshell
        if not position or not since or not position.record.places:
            return
        if position in self.examples or len(self.examples) < limits.TRACED_PLACES:
            self.examples.setdefault(position, image)
            self.time[position] += max(0, until - since - max(0, min(ended, until) - began))
            self.runs[position] += 1


_UNANNOUNCED = Record(Kind.CALL, b"", b"", b"", ())


def _after(last: Position | None, record: Record) -> Position:
    """In a trap, bash goes on reporting the command from before it, with the trap's own lines."""
    if last is None or record.kind is not Kind.BASH:
        return Position(record)
    traps, before, depth = last.traps, last.record, len(record.places)
    if record.text != before.text:
        is_new_trap = _SETS_TRAP.match(record.text) and record not in traps
        return Position(record, None, (*traps[-8:], record) if is_new_trap else traps)
    if last.trap_depth is not None or not traps or not depth or depth > len(before.places):
        return Position(record, last.trap_depth, traps)
    # Traps count their lines from 1, but ERR keeps the line. Any other is a repeated command.
    is_trap = record.places[0].line == 1 or record.places == before.places
    return Position(record, depth if is_trap else None, traps)
