"""What the store holds besides runs.

These are stored by field name, so a new field needs a default, and a renamed one a migration.
"""

import math
import os
import zlib
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import replace

from scheduler.passes import PassEnding, PassSample
from scheduler.state import Ledger, ToolRecord
from scheduler.steps import WEEK
from tracer import limits
from tracer.results import Category, Depth, Fingerprint, Op, Reason, Run, RunSource, Verdict
from tracer.system.argv import script_in


class VerdictChange(Struct, frozen=True, array_like=True):
    """A run whose verdict differed from that of the tool's run before."""

    at: float
    before: Verdict
    after: Verdict


class Unprotected(Struct, frozen=True, omit_defaults=True):
    """A tool's dry runs that a caller has started on the real files, since its last in a copy."""

    caller: bytes  # its script, or else its name
    job: tuple[bytes, ...]  # its command, if it is a script
    test: tuple[bytes, ...]
    count: int
    last: float
    declined: str | None = None  # why `protect` left the last one there


class ToolStatus(Struct, frozen=True, omit_defaults=True):
    """How a tool's runs have ended, whoever started them."""

    verdict: Verdict | None = None
    reason: Reason | None = None
    conclusive: Verdict | None = None
    conclusive_at: float | None = None
    complete_at: float | None = None  # its last run in which nothing could have been missed
    run: int | None = None  # the id of its last run
    digest: str | None = None  # the tool's hash at that run
    conclusive_digest: str | None = None
    conclusive_source: RunSource | None = None
    contained: bool = False  # its last run that a pass started
    changes: tuple[VerdictChange, ...] = ()  # the latest, oldest first
    before_interruption: Verdict | None = None  # set only if its last run was interrupted
    unprotected: tuple[Unprotected, ...] = ()  # the latest last

    def after(self, run: Run) -> "ToolStatus":
        # A signal to the pass says nothing about the tool, so it is no change of verdict.
        is_interrupted, changes = run.reason is Reason.INTERRUPTED, self.changes
        before = self.before_interruption if self.reason is Reason.INTERRUPTED else self.verdict
        if before and before is not run.verdict and not is_interrupted:
            changes = (*changes, VerdictChange(run.started, before, run.verdict))
        status = replace(
            self,
            verdict=run.verdict,
            reason=run.reason,
            complete_at=self.complete_at if run.shortfall else run.started,
            run=run.id,
            digest=run.digest,
            contained=run.contained if run.source is RunSource.SWEEP else self.contained,
            changes=changes[-limits.VERDICT_CHANGES :],
            before_interruption=before if is_interrupted else None,
        )
        if run.verdict is Verdict.INCONCLUSIVE:
            return status
        return replace(
            status,
            conclusive=run.verdict,
            conclusive_at=run.started,
            conclusive_digest=run.digest,
            conclusive_source=run.source,
        )

    def with_caller_of(self, run: Run) -> "ToolStatus":
        """With the count of unprotected runs brought up to date for that run's caller."""
        if run.source is RunSource.SWEEP:
            return self
        job = run.caller.argv if run.caller else ()
        script = script_in(job)
        caller = os.path.basename(script) if script else run.caller.comm if run.caller else b"?"
        kept = [each for each in self.unprotected if each.caller != caller]
        if not run.contained:
            count = 1 + sum(each.count for each in self.unprotected if each.caller == caller)
            job = job if script else ()
            kept.append(Unprotected(caller, job, run.argv, count, run.started, run.declined))
        return replace(self, unprotected=tuple(kept[-limits.CALLERS_OF_A_TOOL :]))

    def corrected(self, run: Run, before: "ToolStatus") -> "ToolStatus":
        """The status after an earlier run's verdict has changed. Later runs keep their effect."""
        redone = before.after(run)
        if self.run == run.id:
            return replace(redone, unprotected=self.unprotected)
        if self.conclusive_at != run.started:
            return self
        return replace(
            self,
            conclusive=redone.conclusive,
            conclusive_at=redone.conclusive_at,
            conclusive_digest=redone.conclusive_digest,
            conclusive_source=redone.conclusive_source,
            complete_at=redone.complete_at,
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
    flagged: tuple[str, ...] = ()  # which of budget and jobs it was given by a flag
    forecast: tuple[float | None, float | None, float | None] | None = None  # days per lap

    @property
    def ending(self) -> PassEnding:
        return self.sample.ending


class FindingState(StrEnum):
    OPEN = "open"
    REOPENED = "reopened"
    FIXED = "fixed"
    NOT_REPRODUCED = "not-reproduced"
    GONE = "gone"


class NotReproduced(StrEnum):
    """Why a finding closed without a fix."""

    EXEMPT = "exempt"
    FILE_EXISTS = "file-exists"
    SAME_CODE = "same-code"


class Channel(StrEnum):
    """Where a finding is announced: the --notify hook, or the drop-in's two kinds of post."""

    NOTIFY = "notify"
    FYI = "fyi"
    TASK = "task"


class RunKind(Struct, frozen=True):
    """A way of running a tool's test. A test may forge in one and be honest in another."""

    source: RunSource = RunSource.SWEEP
    word: bytes = b""  # an observed run's first argument, such as --test or --test-fast
    copy: bytes | None = None  # the script, if it only has the tool's name

    @classmethod
    def of(cls, run: Run) -> "RunKind":
        if run.source is RunSource.SWEEP:
            return cls()
        return cls(run.source, b"".join(run.argv[1:2]), run.argv[0] if run.is_copy else None)


class Sighting(Struct, frozen=True):
    """A kind of run that makes a finding's write, and the code that it last did so with."""

    kind: RunKind
    digest: str | None
    scripts: dict[bytes, str]
    code: dict[str, str] = {}  # for each of those hashes, the hash without comments, where known


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A durable path that a tool's test has changed."""

    tool: bytes
    path: bytes
    state: FindingState
    rule: Category
    op: Op
    created: bool = False  # the run made the file
    landed: bool = True  # since it last opened, a run has changed the real file
    comm: bytes
    author: bytes  # the script that did the writing
    digest: str | None  # of the tool
    scripts: dict[bytes, str]  # the hash of each script in the chain
    run: int
    first_seen: float
    last_seen: float
    closed_at: float | None = None
    not_reproduced: NotReproduced | None = None
    reopened_at: float | None = None
    reannounced_at: float | None = None
    unsent: frozenset[Channel] = frozenset()
    sightings: tuple[Sighting, ...]

    @property
    def copy(self) -> bytes | None:
        """The script that was run, if it only has the tool's name. The tool is then not accused."""
        return self.sightings[0].kind.copy

    @property
    def opened_at(self) -> float:
        """When it last opened."""
        return self.first_seen if self.reopened_at is None else self.reopened_at

    @property
    def is_open(self) -> bool:
        return self.state in (FindingState.OPEN, FindingState.REOPENED)


class Span(Fingerprint, frozen=True, kw_only=True):
    """Bytes of a file that a stored run wrote."""

    tool: bytes
    run: int
    at: float


class GapCause(StrEnum):
    STOPPED = "stopped"
    KILLED = "killed"
    BLIND = "blind"
    STALLED = "stalled"
    UNSTORED = "store-unwritable"


class Gap(Struct, frozen=True):
    """A time of which the observer has no full record."""

    cause: GapCause
    since: float
    until: float | None = None  # None while it lasts


class ObserverRecord(Struct, frozen=True, omit_defaults=True):
    """The store's latest observer, and the gaps of all so far."""

    pid: int
    since: float
    heartbeat: float
    stopped: bool = False  # it ended in good order
    expected: bool = True  # False once --for has run out, or its service was removed
    gaps: tuple[Gap, ...] = ()  # oldest first

    def with_gap(self, cause: GapCause, since: float) -> "ObserverRecord":
        """With an open gap of that cause, unless it has one."""
        if self.has_open_gap(cause):
            return self
        gaps = list(self.gaps)
        if len(gaps) >= limits.GAPS:
            # A run of restarts must not push out the outage before it.
            is_old = (gaps[0].until or since) < since - WEEK
            shortest = min(gaps, key=lambda gap: (gap.until or math.inf) - gap.since)
            gaps.remove(gaps[0] if is_old else shortest)
        return replace(self, gaps=(*gaps, Gap(cause, since)))

    def with_gap_closed(self, cause: GapCause, until: float) -> "ObserverRecord":
        gaps = (
            replace(gap, until=until) if gap.cause is cause and gap.until is None else gap
            for gap in self.gaps
        )
        return replace(self, gaps=tuple(gaps))

    def has_open_gap(self, cause: GapCause) -> bool:
        return any(gap.cause is cause and gap.until is None for gap in self.gaps)

    def ended(self) -> "ObserverRecord":
        """Given that its process is gone: one open gap, from its last heartbeat."""
        gaps = tuple(replace(gap, until=gap.until or self.heartbeat) for gap in self.gaps)
        cause = GapCause.STOPPED if self.stopped else GapCause.KILLED
        return replace(self, gaps=gaps).with_gap(cause, self.heartbeat)


@dataclass
class Snapshot:
    """Everything but runs and spans, as of one moment. The default is a store with no history."""

    ledger: Ledger = field(default_factory=Ledger)
    records: dict[bytes, ToolRecord] = field(default_factory=dict)
    statuses: dict[bytes, ToolStatus] = field(default_factory=dict)
    depths: dict[bytes, Depth] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)  # oldest first
    findings: list[Finding] = field(default_factory=list)
    observer: ObserverRecord | None = None


def pack_run(run: Run) -> bytes:
    # Small tables, since setting up the default ones takes longer than packing a usual run.
    packer = zlib.compressobj(1, wbits=13, memLevel=4)
    return packer.compress(encode(run)) + packer.flush()


def unpack_run(packed: bytes, run_id: int | None) -> Run:
    return replace(decode(zlib.decompress(packed), type=Run), id=run_id)
