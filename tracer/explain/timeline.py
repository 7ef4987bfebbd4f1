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
from tracer.events import Action, Changed, Event, Execed, Exited, Forked
from tracer.explain.trace import Kind, Record

_NEVER = 2**63
_TRAPS = 16
_SQLITE_SUFFIX = re.compile(rb"-(wal|shm|journal)$")
_SOURCES = re.compile(rb"(builtin |command )?(source|\.) ")
# Not those that reset, ignore or list a signal, or only exit.
_SETS_TRAP = re.compile(rb"""trap (?!-[lp]|(-- )?(-|(['"]?)(:|true|exit( \d+)?)?\3) )""")
_ON_ERROR = re.compile(rb"\sERR(\s|$)", re.IGNORECASE)
_ONLY_ON_ERROR = re.compile(rb"""(['"]|^trap \S+) ERR$""", re.IGNORECASE)


class Position(NamedTuple):
    """The record that a process wrote last."""

    record: Record
    traps: tuple[Record, ...] = ()  # the `trap` commands that bash has run so far
    # In a trap: which of those it may be, and the depth of the stack at which it began.
    running: tuple[Record, ...] = ()
    trap_depth: int | None = None


@dataclass(slots=True, eq=False)
class ProcessMoment:
    """A time at which a process changed a file, started a program, or was found waiting."""

    image: "Image"
    at: int
    change: Changed | None = None
    is_wait: bool = False
    position: Position | None = None  # None if no record speaks for it
    following: Record | None = None  # the next one, of this process or of a subshell


@dataclass(slots=True)
class Announced:
    """The calls on one name that Python's threads have announced, and how many are yet to come."""

    by_thread: dict[bytes, Record] = field(default_factory=dict)
    left: int = 0

    def add(self, call: Record) -> None:
        self.by_thread[call.context.partition(b" ")[0]] = call
        self.left = min(self.left + 1, len(self.by_thread))

    def take(self) -> Record | None:
        """The call that has now been made, unless threads at different lines could have made it."""
        calls = {call.places: call for call in self.by_thread.values()}
        self.left -= 1
        return calls.popitem()[1] if len(calls) == 1 else None


@dataclass(slots=True, eq=False)
class Image:
    """One program in one process, from its fork or exec to the next exec or its exit."""

    pid: int
    since: int
    argv: tuple[bytes, ...] | None
    origin: ProcessMoment | None  # the fork or exec that began it
    is_fork: bool
    until: int = _NEVER
    moments: list[ProcessMoment] = field(default_factory=list)  # not yet reached, the latest first
    position: Position | None = None
    position_since: int = 0
    has_records: bool = False
    in_subshell: tuple[int, int] = (0, 0)  # when it waited for one, on no line of its own
    calls: dict[tuple[Kind, bytes], Announced] = field(default_factory=dict)
    # The call that opened each name, or None if there were several.
    opened: dict[bytes, Record | None] = field(default_factory=dict)
    # Where a script with a relative name may lie: the folders in which it began, or sourced one.
    folders: set[bytes] = field(default_factory=set)

    @property
    def program(self) -> "Image":
        """The image that this one is a fork of, however many forks lie between."""
        image = self
        while image.is_fork and image.origin:
            image = image.origin.image
        return image

    def moment(
        self, at: int, change: Changed | None = None, is_wait: bool = False
    ) -> ProcessMoment:
        self.moments.append(ProcessMoment(self, at, change, is_wait))
        return self.moments[-1]

    def take_call(self, kind: Kind, name: bytes) -> Record | None:
        if not (announced := self.calls.get((kind, name))):
            return None
        if announced.left == 1:
            del self.calls[kind, name]
        return announced.take()


class Timeline:
    """The programs that each process ran, and when. Add the moments, then call `follow` once."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.images: dict[int, list[Image]] = defaultdict(list)  # by pid, in order
        # Nanoseconds and runs at each position, and a process that was there.
        self.time: Counter[Position] = Counter()
        self.runs: Counter[Position] = Counter()
        self.examples: dict[Position, Image] = {}
        self.problem: str | None = None  # why some records are not among the examples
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
            else:
                self.problem = "some lines came from a process that was not seen to start"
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
        name = os.path.basename(change.path) if change else b""
        if change and change.op is Action.WRITE and (logged := image.take_call(Kind.LOG, name)):
            return Position(logged)
        if change and change.opened not in (0, change.at):
            return self._openings.get(change.opened)
        call = image.take_call(Kind.CALL, name)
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
        if record.kind in (Kind.CALL, Kind.LOG):
            if len(image.calls) > limits.TRACED_PLACES:
                image.calls.clear()
            image.calls.setdefault((record.kind, record.text), Announced()).add(record)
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
        else:
            self.problem = "it ran too many different lines"


_UNANNOUNCED = Record(Kind.CALL, b"", b"", b"", ())


def _after(last: Position | None, record: Record) -> Position:
    """In a trap, bash goes on reporting the command from before it, with the trap's own lines."""
    if record.kind is not Kind.BASH:
        return Position(record)
    before, traps, running, trap_depth = last or Position(_UNANNOUNCED)
    begun = _traps_begun(before, record, traps) if traps else ()
    if running and record.text == before.text:
        # One trap can follow another, as EXIT follows ERR.
        is_next = begun and record.places[0].line == 1 and len(record.places) <= (trap_depth or 0)
        if not is_next:
            return Position(record, traps, running, trap_depth)
    if begun:
        return Position(record, traps, begun, len(record.places))
    if _SETS_TRAP.match(record.text) and record not in traps:
        traps = (*traps[-_TRAPS:], record)
    return Position(record, traps)


def _traps_begun(before: Record, record: Record, traps: tuple[Record, ...]) -> tuple[Record, ...]:
    """The traps whose first command this record may be."""
    # A subshell as a whole is reported only in a trap.
    depth, is_same = len(record.places), record.text == before.text or record.text[:2] == b"( "
    if not 0 < depth <= len(before.places):
        return ()
    # Traps count their lines from 1, which in the script itself is the #! line.
    if record.places[0].line == 1 and (is_same or depth == 1):
        is_repeat = record.places == before.places and not record.text.startswith(b"exit")
        return () if is_repeat else (*(t for t in traps if not _ONLY_ON_ERROR.search(t.text)),)
    # ERR keeps the line of the command that failed.
    has_failed = is_same and record.context != b"0"
    return tuple(each for each in traps if has_failed and _ON_ERROR.search(each.text))
