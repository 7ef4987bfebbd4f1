"""The scheduler's data: what it is told, what it has stored, and a pass in progress."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from msgspec import Struct

DAY: Final = 86400.0
# Near the square root of a large corpus, which balances the two copies in `records_with`.
_MERGE_AT = 96
ALONE_AFTER: Final = 2
QUARANTINE_AFTER: Final = 3

# Why a tool is started.
Lane = Literal["rotation", "retry", "changed", "probation", "named"]


@dataclass(frozen=True, slots=True)
class Tool:
    """What the scheduler needs to know of a tool."""

    name: bytes
    digest: str
    timeout: float  # the base limit
    exclusive: bool = False


@dataclass(frozen=True, slots=True)
class PassSettings:
    budget: float
    jobs: int = 1
    max_timeout: float = 300  # 0: limits never grow, and grown ones are ignored
    from_head: bool = False  # walk from the first name and leave the cursor where it is

    def __post_init__(self) -> None:
        if self.jobs < 1:
            raise ValueError(f"jobs must be at least 1, not {self.jobs}")


class Moment(NamedTuple):
    """A time by both clocks."""

    wall: float  # for display and the weekly try: it may jump
    elapsed: float  # monotonic seconds since the pass opened


class ToolRecord(Struct, frozen=True):
    """What is stored for each tool."""

    digest: str = ""
    changed: bool = False  # this content came after the first scan and has no result yet
    cost: float | None = None
    swept_at: float | None = None
    lap: int = 0  # the lap of its last result
    turn: int = 0  # the turn in which the walk last claimed it
    claimed: bool = False  # running; or, found when a pass opens, killed
    owed: bool = False  # it was started, and no pass has had a result since: retry it first
    late: bool = False  # claimed too far into the pass to be blamed for the pass's end
    interruptions: int = 0
    tried_at: float | None = None  # the wall time of its last claim
    limit: float | None = None  # a grown limit
    hangs: bool = False  # it timed out at the ceiling, so more time is wasted on it
    timed_out: bool = False  # `cost` is the limit that it reached, and it needed more
    next_limit: float | None = None  # by its last pass's options, which a reader does not know

    @property
    def quarantined(self) -> bool:
        return self.interruptions >= QUARANTINE_AFTER


class Ledger(Struct, frozen=True):
    """The stored position of the rotation: its cursor and its lap."""

    cursor: bytes | None = None
    turn: int = 1  # goes up each time the walk wraps past the last name
    catching_up: bool = False  # the cursor was lost in this turn
    scanned: bool = False  # the baseline of digests exists
    probing: bool = False  # a quarantined tool ended a pass, and the cursor hasn't moved since
    lap: int = 1
    lap_opened: float | None = None
    lap_closed: float | None = None
    lap_took: float | None = None  # wall seconds of the last closed lap, unless the clock went back


class Slot(NamedTuple):
    """A place in a pass's queue."""

    name: bytes
    lane: Lane
    turn: int = 0


class Agenda(Struct, frozen=True):
    """The queue and the settings of a pass, which are fixed when it opens."""

    settings: PassSettings
    tools: Mapping[bytes, Tool]
    queue: tuple[Slot, ...]  # every tool that the pass means to run, once
    place: Mapping[bytes, int]  # each name's index in the queue
    changed: tuple[bytes, ...] = ()  # new and edited tools, which may jump the queue
    named: bool = False


class Costs(NamedTuple):
    """A running total over some tools, so that no step has to scan them."""

    seconds: float = 0.0
    measured: int = 0
    unseen: int = 0

    @property
    def mean(self) -> float | None:
        return self.seconds / self.measured if self.measured else None

    def plus(self, cost: float | None) -> "Costs":
        if cost is None:
            return Costs(self.seconds, self.measured, self.unseen + 1)
        return Costs(self.seconds + cost, self.measured + 1, self.unseen)

    def minus(self, cost: float | None) -> "Costs":
        if cost is None:
            return Costs(self.seconds, self.measured, self.unseen - 1)
        return Costs(max(0.0, self.seconds - cost), self.measured - 1, self.unseen)


class Running(NamedTuple):
    """A tool whose test is under way."""

    name: bytes
    lane: Lane
    alone: bool
    since: float  # elapsed
    expected: float


class Unfinished(NamedTuple):
    """A run that the end of its pass left without a result."""

    name: bytes
    seconds: float


class Reruns(NamedTuple):
    """How the same unchanged tools' times compare between two days, counted from the epoch."""

    earlier_day: int
    day: int
    tools: int = 0
    seconds: float = 0.0  # the sum of their weights: the geometric mean of each one's two times
    log_ratio: float = 0.0  # the weighted mean of log(time on `day` / time on `earlier_day`)


class PassState(Struct, frozen=True):
    """A pass in progress. Only `ledger` and `records` outlive it."""

    agenda: Agenda
    ledger: Ledger
    records: ChainMap[bytes, ToolRecord]  # recent changes, over a base that states share
    costs: Costs  # of the corpus
    waiting: Costs  # of the queue's tools that have not started
    lost_cursor: bytes | None = None
    opened_at_name: bytes | None = None
    # Counts of tools outside quarantine: all, and those with no result in this lap or this pass.
    active: int = 0
    lap_missing: int = 0
    pass_missing: int = 0
    started: int = 0  # a bit for each place in the queue
    queue_at: int = 0
    changed_at: int = 0
    running: tuple[Running, ...] = ()
    stopping: bool = False
    swept: int = 0
    # Tool-seconds of this pass's results, which add up across jobs.
    spent_seconds: float = 0.0
    lane_seconds: float = 0.0
    rotation_seconds: float = 0.0
    unfinished: tuple[Unfinished, ...] = ()
    reruns: tuple[Reruns, ...] = ()

    @property
    def wrapped(self) -> bool:
        return not self.agenda.named and self.swept > 0 and self.pass_missing == 0

    def records_with(self, name: bytes, record: ToolRecord) -> ChainMap[bytes, ToolRecord]:
        """A copy of the records with one changed, which seldom needs to copy the whole corpus."""
        recent, base = {**self.records.maps[0], name: record}, self.records.maps[1]
        return (
            ChainMap({}, {**base, **recent}) if len(recent) >= _MERGE_AT else ChainMap(recent, base)
        )

    def cost(self, name: bytes) -> float:
        """Its last measured time, else the corpus mean, else the worst that it may take."""
        cost = self.records[name].cost
        if cost is None:
            cost = self.costs.mean
        return self.agenda.tools[name].timeout if cost is None else cost
