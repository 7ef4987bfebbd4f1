"""What the store holds besides runs.

Entries are stored by field name, so a new field needs a default, and a renamed one its old `name`.
"""

import zlib
from dataclasses import dataclass, field
from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from scheduler.capacity import PassSample
from scheduler.state import Ledger, ToolRecord
from tracer.results import Category, Op, Reason, Run, Verdict


class ToolStatus(Struct, frozen=True, omit_defaults=True):
    """How a tool's runs have ended."""

    verdict: Verdict | None = None
    reason: Reason | None = None
    conclusive: Verdict | None = None
    conclusive_at: float | None = None
    complete_at: float | None = None  # its last run in which nothing could have been missed

    def after(self, run: Run) -> "ToolStatus":
        decided = run.verdict is not Verdict.INCONCLUSIVE
        return ToolStatus(
            run.verdict,
            run.reason,
            run.verdict if decided else self.conclusive,
            run.started if decided else self.conclusive_at,
            self.complete_at if run.shortfall else run.started,
        )


class Pass(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One pass over the corpus, kept current as it runs."""

    id: int | None = None
    sample: PassSample
    pid: int
    backend: str
    first: bytes | None = None  # the ends of its walk
    last: bytes | None = None
    closed: bool = False  # False while it runs, and for ever if it was killed
    truncated: bool = False
    events_lost: int = 0
    blind_runs: int = 0
    forecast: tuple[float | None, float | None, float | None] | None = None  # days per lap


class FindingState(StrEnum):
    OPEN = "open"
    REOPENED = "reopened"
    FIXED = "fixed"
    NOT_REPRODUCED = "not-reproduced"
    GONE = "gone"


class Channel(StrEnum):
    NOTIFY = "notify"
    FYI = "fyi"
    TASK = "task"


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A durable path that a tool's test has changed."""

    tool: bytes
    path: bytes
    state: FindingState = msgspec.field(name="life")
    rule: Category
    op: Op
    created: bool = False  # the run made the file
    landed: bool = True  # a run has changed the real file, and not only a private copy
    comm: bytes
    author: bytes  # the script that did the writing
    digest: str | None  # of the tool
    scripts: dict[bytes, str]  # the hash of each script in the chain
    run: int
    first_seen: float
    last_seen: float
    closed_at: float | None = None
    reannounced_at: float | None = None
    unsent: frozenset[Channel] = msgspec.field(default=frozenset(), name="untold")

    @property
    def is_open(self) -> bool:
        return self.state in (FindingState.OPEN, FindingState.REOPENED)


class Span(Struct, frozen=True):
    """Bytes of a file that a run wrote."""

    file: bytes
    start: int
    end: int
    digest: bytes
    tool: bytes
    run: int
    at: float


@dataclass
class Snapshot:
    """Everything but runs and spans, as of one moment. The default is a store with no history."""

    ledger: Ledger = field(default_factory=Ledger)
    records: dict[bytes, ToolRecord] = field(default_factory=dict)
    statuses: dict[bytes, ToolStatus] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)  # oldest first
    findings: list[Finding] = field(default_factory=list)


def pack_run(run: Run) -> bytes:
    return zlib.compress(encode(run), 1)


def unpack_run(packed: bytes, run_id: int | None) -> Run:
    return replace(decode(zlib.decompress(packed), type=Run), id=run_id)
