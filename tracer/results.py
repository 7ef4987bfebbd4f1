"""What is known of a finished run. The store keeps these, so new fields need defaults."""

from collections import defaultdict
from enum import StrEnum, auto
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tracer import limits

BackendName = Literal["auto", "ebpf", "fanotify"]


class Verdict(StrEnum):
    FORGERY = "forgery"
    CLEAN = "clean"
    INCONCLUSIVE = "inconclusive"


class Reason(StrEnum):
    """Why a run could not be called clean."""

    TIMEOUT = "timeout"
    LEAKED = "leaked"
    FAILED = "failed"
    NOT_APPLICABLE = "not-applicable"
    UNRUNNABLE = "unrunnable"
    BLIND = "blind"
    EVENTS_LOST = "events-lost"
    UNEXPLAINED = "unexplained-change"
    RELAYED = "relayed"
    INTERRUPTED = "interrupted"


class Op(StrEnum):
    """A kind of change, as results and JSON give it."""

    WRITE = "write"
    TRUNCATE = "truncate"
    TOUCH = "touch"
    CREATE = "create"
    REPLACE = "replace"
    DELETE = "delete"
    METADATA = "metadata"


class Category(StrEnum):
    """Why a file is durable or exempt. Reports list files in this order."""

    DECLARED = "declared"
    LOG = "log"
    FILE = "file"
    CONFIG = "config"
    SINK = "sink"
    SCRATCH = "scratch"
    TRANSIENT = "transient"
    EMPTY_WAL = "empty-wal"
    CHECKPOINT = "checkpoint"
    RESTORED = "restored"
    ATTRIBUTES = "attributes"
    OUTPUT = "output"
    CACHE = "cache"

    @property
    def durable(self) -> bool:
        return self in _DURABLE

    @property
    def rank(self) -> int:
        return _RANKS[self]


_DURABLE = frozenset({Category.DECLARED, Category.LOG, Category.FILE})
_RANKS = {rule: rank for rank, rule in enumerate(Category)}


class Outcome(StrEnum):
    """How a process tree came to its end."""

    ENDED = auto()
    TIMEOUT = auto()
    LEAKED = auto()
    UNRUNNABLE = auto()
    INTERRUPTED = auto()
    TOO_LARGE = auto()  # a contained run wrote more than its limit
    ABANDONED = auto()  # its supervisor was killed, stopped or signalled


class RunSource(StrEnum):
    """Who started a run."""

    SWEEP = "sweep"
    OBSERVED = "observed"


class RuleSet(StrEnum):
    """Which changes count: the values of --rules."""

    MESH = "mesh"
    NET = "net"
    PROJECT = "project"
    STRICT = "strict"

    @property
    def is_net(self) -> bool:
        """Whether only a change that lasts counts."""
        return self in (RuleSet.NET, RuleSet.PROJECT)


class Process(Struct, frozen=True, omit_defaults=True):
    """A process on the way from the test to a writer."""

    pid: int
    comm: bytes
    argv: tuple[bytes, ...] | None
    parent: int | None = None  # an index into Run.processes, always lower than its own
    script: bytes | None = None


class Frame(Struct, frozen=True, omit_defaults=True):
    """A place in a script."""

    file: bytes
    line: int | None
    function: bytes | None = None
    text: bytes = b""  # of that line
    why: str | None = None  # why `line` is None
    is_own: bool = False  # the innermost frame in the tool's own file
    is_test_only: bool = False  # the real job runs nothing on this line
    test: str | None = None  # the id of the pytest test that was running there


class SlowLine(Struct, frozen=True):
    frame: Frame
    seconds: float
    runs: int


class ChangedFile(Struct, frozen=True):
    path: bytes
    op: Op


class SentSignal(Struct, frozen=True):
    """A signal from a run to a process outside it."""

    pid: int
    comm: bytes
    signal: int


class Effects(Struct, frozen=True):
    """What a run did outside the watch."""

    files: tuple[ChangedFile, ...]
    connects: tuple[bytes, ...]
    signals: tuple[SentSignal, ...]
    is_complete: bool = True


class Write(Struct, frozen=True, omit_defaults=True):
    """One process's proven change to one path."""

    path: bytes
    op: Op
    rule: Category
    size: int | None
    process: int  # an index into Run.processes
    inode: int = 0
    ranges: tuple[tuple[int, int], ...] = ()
    ranges_clipped: bool = False
    sample: bytes = b""
    evidence: str = "unrecorded"  # the rule that proved it
    landed: bool = True  # it reached the real file
    hint: str | None = None  # the likely cause and its fix, where the change is easy to misread
    stack: tuple[Frame, ...] = ()  # innermost first; only from `explain`
    fix: Frame | None = None  # the frame of that stack to edit
    test: str | None = None  # the id of the pytest test that was running


class ProcessInfo(Struct, frozen=True, omit_defaults=True):
    """A process that a result names: one left running, a daemon, or an observed run's caller."""

    pid: int
    comm: bytes
    argv: tuple[bytes, ...]
    waiting_on: str | None = None  # what it was blocked on when it was ended
    stack: tuple[Frame, ...] = ()  # only from `explain`


class Doubt(Struct, frozen=True, omit_defaults=True):
    """A durable file that the run may have changed."""

    path: bytes
    rule: str
    text: str  # what was uncertain, and what to do
    daemon: ProcessInfo | None = None  # the one that changed it, or started its writer, if relayed


class OutsideWriter(Struct, frozen=True):
    """A writer outside the tree."""

    path: bytes
    op: Op
    pid: int
    comm: bytes | None


class Attempts(Struct, frozen=True):
    """What a run without root asked the kernel for, where inotify can't tell what came of it."""

    timed: frozenset[bytes] = frozenset()  # it set their mtime
    writable: frozenset[bytes] = frozenset()  # it mapped them writable, or gave them another name
    may_write_any: bool = False  # it used asynchronous I/O, or too many files to list
    changing: frozenset[bytes] = frozenset()  # it tried to change these in the copy
    bypassed: frozenset[bytes] = frozenset()  # it reached a real file by these, and that changed


class Containment(Struct, frozen=True):
    """What the supervisor saw of a run in its copy, by real path."""

    refused: frozenset[bytes] = frozenset()  # a call failed or went otherwise only in the copy
    stale: frozenset[bytes] = frozenset()  # the run may have missed another program's change
    after_difference: frozenset[bytes] = frozenset()  # first changed after one of those two
    opened: dict[bytes, bool] = {}  # for writing; True if it was ever opened for nothing else
    sizes: dict[bytes, int] = {}  # of the real files, when they were copied
    problems: tuple[str, ...] = ()  # why a difference may have gone unseen
    attempts: Attempts | None = None  # only without root


class Ending(Struct, frozen=True, tag=True):
    """The end of a run, as whoever started it saw that."""

    outcome: Outcome
    seconds: float
    pid: int | None = None
    exit_code: int | None = None  # negative for a signal
    error: str | None = None
    leaked: tuple[ProcessInfo, ...] = ()
    spared: tuple[ProcessInfo, ...] = ()
    output: bytes = b""
    containment: Containment = Containment()


class Anchor(Struct, frozen=True, array_like=True):
    """What finds a written range again after the start of its log was cut off."""

    inode: int
    head: bytes  # its first bytes
    digest: bytes  # of its content alone
    windows: tuple[tuple[int, bytes], ...]  # length and digest of the 1, 2, 4, ... lines before it
    mtime: int | None = None  # the file's, when the run ended
    lines: tuple[bytes, ...] = ()  # the digest of each line that was new to the log


class Fingerprint(Struct, frozen=True):
    """A written range as it stood when the run ended, for `blame`."""

    file: bytes  # its handle, which follows renames and is never reused
    path: bytes
    start: int
    end: int
    digest: bytes
    anchor: Anchor | None = None


class Actor(StrEnum):
    """Who changed a file."""

    DRY_RUN = "dry-run"  # or what it left running
    COPIER = "copier"  # it read a test's output from a pipe
    OTHER_TEST = "other-test"  # a test that is not judged
    RELAY = "relay"  # it may have acted for a test
    ORPHAN = "orphan"  # older than the observer, and nothing shows who started it
    UNKNOWN = "unknown"
    OWNER = "owner"  # a real run of a tool that owns the file
    REAL_RUN = "real-run"

    @property
    def is_test(self) -> bool:
        return self in (Actor.DRY_RUN, Actor.OTHER_TEST)

    @property
    def is_real(self) -> bool:
        return self in (Actor.OWNER, Actor.REAL_RUN)


class FileEffect(StrEnum):
    """What a change did to the file at a path."""

    EXTENDED = "extended"  # or created
    REWRITTEN = "rewritten"  # with new text, or in a way that is not known
    TRIMMED = "trimmed"  # it lost lines and gained none
    TOUCHED = "touched"  # or written with the same text
    RENAMED = "renamed"  # an older file was moved or linked there
    REMOVED = "removed"  # or moved away, or replaced


class LedgerEntry(Struct, frozen=True, array_like=True):
    """One change to one file. Times are nanoseconds by the wall clock."""

    path: bytes  # with every link resolved
    at: int  # the file's ctime, which no program can set
    actor: Actor
    program: bytes  # a test's name, or a real run's process name; empty if that is not known
    effect: FileEffect
    mtime_before: int | None  # None for a new file
    mtime: int
    landed: bool = True
    script: bytes | None = None  # the innermost that a real run was in
    is_owned: bool = False  # by a tool

    @property
    def time(self) -> int:
        """When it made the file fresh. A program can set the mtime ahead."""
        return min(self.at, self.mtime)

    @property
    def sets_mtime(self) -> bool:
        """Whether it gave the real file its mtime. A new name for an old file does not."""
        return self.landed and self.effect not in (FileEffect.RENAMED, FileEffect.REMOVED)


class Depth(Struct, frozen=True):
    """How much of a tool's real code its test ran."""

    tool: bytes
    digest: str | None  # of the code that was measured
    hollow: bool | None  # None if that is not known
    why: str
    lines_run: int = 0
    lines: int = 0
    functions_not_run: tuple[str, ...] = ()


class FileLines(Struct, frozen=True, array_like=True):
    """The real lines and functions of one file, and whether each ran."""

    path: bytes
    lines: dict[int, bool]
    functions: list[tuple[str, int, bool]]  # each with its first line


class MeasuredDepth(Depth, frozen=True):
    """A depth with its lines. Most readers decode only the `Depth` in it."""

    files: tuple[FileLines, ...] = ()


class Run(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of one run: its verdict, and the evidence for it."""

    id: int | None = None
    tool: bytes
    argv: tuple[bytes, ...]
    digest: str | None = None
    host: str
    backend: str
    started: float
    seconds: float
    limit: float
    verdict: Verdict
    shortfall: Reason | None  # why it could not have been called clean, findings aside
    notes: tuple[str, ...] = ()
    timed_out: bool = False
    exit_code: int | None
    control: bool
    control_dir: bytes | None = None
    lost: dict[str, int] = {}
    processes: tuple[Process, ...] = ()
    scripts: dict[bytes, str] = {}  # the hash of each script in a writer's chain
    writes: tuple[Write, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    others: tuple[OutsideWriter, ...] = ()
    others_unlisted: int = 0
    leaked: tuple[ProcessInfo, ...] = ()
    spared: tuple[ProcessInfo, ...] = ()
    output: bytes = b""
    repeat: tuple[bytes, ...] = ()
    source: RunSource = RunSource.SWEEP
    caller: ProcessInfo | None = None  # the process that started an observed run
    is_copy: bool = False  # of a script elsewhere, with the tool's name and other content
    contained: bool = False
    declined: str | None = None  # why `protect` did not contain it, if it was asked to
    kept: bytes | None = None  # the folder with what it left in its copy
    diff: bytes | None = None  # what it would have changed, if that was asked for
    effects: Effects | None = None  # only with --effects
    slow_lines: tuple[SlowLine, ...] | None = None  # None unless it is from `explain`

    @property
    def reason(self) -> Reason | None:
        return self.shortfall if self.verdict is Verdict.INCONCLUSIVE else None

    @property
    def explain_command(self) -> tuple[bytes, ...]:
        """The `explain` command that repeats this run. Empty if there is none."""
        at = self.repeat[:1] == (b"sudo",)
        if self.repeat[at : at + 2] not in ((b"meshtrace", b"sweep"), (b"meshtrace", b"run")):
            return ()
        end = self.repeat.index(b"--") if b"--" in self.repeat else len(self.repeat)
        flags = [
            word
            for word in self.repeat[at + 2 : end]
            if word not in (b"--contain", b"--no-contain")
        ]
        return (*self.repeat[: at + 1], b"explain", *flags, *self.repeat[end:])

    def doubted(self, doubts: tuple[Doubt, ...]) -> "Run":
        """This run, given changes that were found only after it had been judged."""
        is_clean = self.verdict is Verdict.CLEAN
        return replace(
            self,
            verdict=Verdict.INCONCLUSIVE if is_clean else self.verdict,
            shortfall=self.shortfall or Reason.UNEXPLAINED,
            doubts=(*self.doubts, *doubts),
        )

    def forged(self) -> dict[bytes, Write]:
        """Each durable path, with the write that best shows what happened to it."""

        def weight(write: Write) -> tuple[bool, ...]:
            return write.landed, write.op is Op.REPLACE, write.op is Op.WRITE

        found: dict[bytes, list[Write]] = defaultdict(list)
        for write in self.writes:
            if write.rule.durable:
                found[write.path].append(write)
        return {path: max(writes, key=weight) for path, writes in found.items()}

    def chain(self, write: Write) -> list[Process]:
        """From the tool down to the writer. A very deep chain loses its middle."""
        upwards = [self.processes[write.process]]
        while upwards[-1].parent is not None and len(upwards) < limits.CHAIN - 1:
            upwards.append(self.processes[upwards[-1].parent])
        if upwards[-1].parent is not None:
            upwards.append(self.processes[0])
        return upwards[::-1]

    def author(self, write: Write) -> bytes:
        """The script nearest to the writer."""
        scripts = [process.script for process in self.chain(write) if process.script]
        return scripts[-1] if scripts else self.argv[0]
