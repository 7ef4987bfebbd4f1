"""One run as the reports show it, with what to do about it."""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import field
from msgspec.structs import replace

from tracer.config.options import Options
from tracer.corpus.scan import Corpus, acceptance
from tracer.results import (
    Category,
    ChangedFile,
    Effects,
    Frame,
    Op,
    Reason,
    Run,
    RunSource,
    Verdict,
    Write,
)
from tracer.text import counted, pasteable, pasteable_words, plain, span
from tracer.views.config_edits import ConfigEdit, config_edits
from tracer.views.view import NotInJson, Time, View

ADVICE = {
    Reason.TIMEOUT: "The test was ended at its limit. Make it faster, or raise --timeout.",
    Reason.LEAKED: "The test left a process running, which could have written later. Make it wait "
    "for that process. Or list a shared daemon under `spare` in the config, with tmux and "
    "the other defaults, which that list replaces.",
    Reason.FAILED: "The test failed, so it may have stopped short of a write. Fix it. If that "
    "status means success, list it under the tool's `ok_exit` in the config, or give --ok-exit.",
    Reason.NOT_APPLICABLE: "The test exited 2, so it says that it cannot run here. Sweep it where "
    "it can. If 2 means success, list it under the tool's `ok_exit`, or give --ok-exit.",
    Reason.UNRUNNABLE: "The test never started. Fix what the note says, and run it again.",
    Reason.BLIND: "The tracer could not show that it saw the whole run. Run it again, and if this "
    "recurs run `sudo meshtrace doctor`.",
    Reason.EVENTS_LOST: "Some events were dropped, and a write could be among them. Run it again "
    "when the watched folders are less busy, or with fewer --jobs.",
    Reason.UNEXPLAINED: "A durable file changed, and the test cannot be ruled out. Run it again "
    "while nothing else writes that file, with the eBPF backend if you can.",
    Reason.RELAYED: "The test talked to a daemon, which then changed a durable file. Keep the test "
    "from doing that, or list the daemon under `talks_to` in the config.",
    Reason.INTERRUPTED: "A signal ended the run early. Run it again.",
}
_EXEMPTIONS = {
    Category.CONFIG: "by the config",
    Category.SINK: "a dry-run sink",
    Category.SCRATCH: "a scratch file",
    Category.TRANSIENT: "made and removed again",
    Category.EMPTY_WAL: "an empty SQLite log, as readers leave",
    Category.CHECKPOINT: "a SQLite checkpoint in the copy of a live database",
    Category.RESTORED: "the same as before the run",
    Category.OUTPUT: "its output, which the caller sent here",
    Category.CACHE: "a cache",
    Category.ATTRIBUTES: "mode or owner only",
}


class FrameView(View, frozen=True):
    """A place in a script."""

    file: bytes
    line: int | None
    function: bytes | None
    text: bytes | None
    why: str | None  # why `line` is None
    is_own: bool = field(name="own")
    is_test_only: bool = field(name="test_only")


class SlowLineView(FrameView, frozen=True):
    seconds: float
    runs: int


class ProcessView(View, frozen=True, kw_only=True):
    pid: int
    comm: bytes
    argv: tuple[bytes, ...] | None
    script: NotInJson[bytes | None] = None


class LeakedProcess(ProcessView, frozen=True, kw_only=True):
    waiting_on: str | None
    stack: list[FrameView] | None


class WriteView(View, frozen=True):
    """One process's proven change to one path."""

    path: bytes
    op: Op
    kind: Literal["durable", "exempt"] = field(name="class")
    rule: Category
    evidence: str
    landed: bool
    hint: str | None
    exempt_reason: str | None
    accepted: str | None  # the config's reason
    size: int | None = field(name="bytes")
    ranges: tuple[tuple[int, int], ...]
    ranges_clipped: bool
    sample: bytes = field(name="first_lines")
    script: bytes
    chain: list[ProcessView]  # from the tool down to the writer
    stack: list[FrameView] | None
    fix: FrameView | None
    test: str | None


class WriteGroup(NamedTuple):
    """Some of a run's writes."""

    writes: list[WriteView]
    forged: dict[bytes, WriteView]  # each durable path, with the write that best shows its change


class DoubtView(View, frozen=True):
    path: bytes
    rule: str
    text: str
    daemon: ProcessView | None


class OtherWriter(View, frozen=True):
    path: bytes
    op: Op
    pid: int | None  # None for many
    comm: bytes | None


class SignalView(View, frozen=True):
    pid: int
    comm: bytes
    signal: int
    name: str


class EffectsView(View, frozen=True):
    """What a run did outside the watch."""

    files: tuple[ChangedFile, ...]
    connects: list[dict[str, bytes]]
    signals: list[SignalView]
    is_complete: bool = field(name="complete")


class RunView(View, frozen=True):
    """One run: its verdict, and the evidence for it. `Run` describes the fields."""

    id: int | None
    tool: bytes
    argv: tuple[bytes, ...]
    digest: str | None = field(name="sha256")
    host: str
    started: Time
    seconds: float
    limit: float
    verdict: Verdict
    reason: Reason | None
    shortfall: Reason | None
    advice: str | None
    notes: tuple[str, ...]
    exit_code: int | None
    backend: str
    source: RunSource
    caller: ProcessView | None
    is_copy: bool
    contained: bool
    kept: bytes | None
    diff: bytes | None
    control: bool
    control_dir: bytes | None
    events_lost: int
    lost: dict[str, int] = field(name="events_lost_by_stage")
    writes: list[WriteView]
    unexplained: list[bytes]
    doubts: list[DoubtView]
    others: list[OtherWriter]
    others_unlisted: int
    leaked: list[LeakedProcess]
    spared: list[ProcessView]
    output: bytes
    repeat: tuple[bytes, ...]
    explain: tuple[bytes, ...] | None
    slow_lines: list[SlowLineView] | None
    effects: EffectsView | None
    timed_out: NotInJson[bool]
    forged: NotInJson[dict[bytes, WriteView]]
    by_stack: NotInJson[list[WriteGroup]]  # only from `explain`
    config_edits: NotInJson[list[ConfigEdit]]


def run_view(run: Run, options: Options) -> RunView:
    processes = {id(process): ProcessView.of(process) for process in run.processes}
    writes = {
        id(write): WriteView.of(
            write,
            kind="durable" if write.rule.durable else "exempt",
            hint=write.hint and plain(write.hint),
            exempt_reason=_EXEMPTIONS.get(write.rule),
            accepted=acceptance(options, run.tool, write.path),
            script=run.author(write),
            chain=[processes[id(process)] for process in run.chain(write)],
            stack=_stack(write.stack),
            fix=write.fix and FrameView.of(write.fix, text=_text(write.fix)),
        )
        for write in run.writes
    }

    def group(part: Sequence[Write]) -> WriteGroup:
        forged = replace(run, writes=part).forged()
        shown = {path: writes[id(write)] for path, write in forged.items()}
        return WriteGroup([writes[id(write)] for write in part], shown)

    by_stack = defaultdict(list)
    for write in run.writes:
        if write.stack:
            by_stack[write.stack].append(write)
    return RunView.of(
        run,
        advice=run.reason and pasteable(ADVICE[run.reason]),
        caller=run.caller and ProcessView.of(run.caller),
        events_lost=sum(run.lost.values()),
        writes=list(writes.values()),
        unexplained=[each.path for each in run.doubts],
        doubts=[
            DoubtView.of(
                each, text=plain(each.text), daemon=each.daemon and ProcessView.of(each.daemon)
            )
            for each in run.doubts
        ],
        others=[
            OtherWriter(each.path, each.op, each.pid or None, each.comm) for each in run.others
        ],
        leaked=[LeakedProcess.of(each, stack=_stack(each.stack)) for each in run.leaked],
        spared=[ProcessView.of(each) for each in run.spared],
        repeat=pasteable_words(run.repeat),
        explain=pasteable_words(run.explain_command) or None,
        slow_lines=run.slow_lines
        and [SlowLineView.of(each.frame, each, text=_text(each.frame)) for each in run.slow_lines],
        effects=run.effects and _effects_view(run.effects),
        forged=group(run.writes).forged,
        by_stack=[group(part) for part in by_stack.values()],
        config_edits=[] if run.id is None else list(config_edits(run, options)),
    )


def _stack(frames: Sequence[Frame]) -> list[FrameView] | None:
    return [FrameView.of(frame, text=_text(frame)) for frame in frames] or None


def _text(frame: Frame) -> bytes | None:
    return frame.text if frame.line else None


def _effects_view(effects: Effects) -> EffectsView:
    names = {each.value: each.name for each in signal.Signals}
    signals = [
        SignalView.of(each, name=names.get(each.signal, f"signal {each.signal}"))
        for each in effects.signals
    ]
    connects = [{"address": address} for address in effects.connects]
    return EffectsView.of(effects, connects=connects, signals=signals)


def shortfall_words(run: RunView) -> str:
    """The reason that a run was incomplete, with its particulars."""
    details = {
        Reason.FAILED: exit_words(run.exit_code),
        Reason.TIMEOUT: f"after {span(run.limit)}",
        Reason.LEAKED: "ended " + ", ".join(plain(each.comm) for each in run.leaked[:3]),
        Reason.RELAYED: "through "
        + ", ".join(dict.fromkeys(plain(each.daemon.comm) for each in run.doubts if each.daemon)),
        Reason.EVENTS_LOST: "at " + ", ".join(run.lost),
    }
    assert run.shortfall is not None
    parts = [str(run.shortfall), details.get(run.shortfall), *map(plain, run.notes)]
    return ", ".join(part for part in parts if part)


def doubt_rows(run: RunView, most: int) -> list[tuple[str, str]]:
    """The files in doubt, in at most that many groups, each with its reason."""
    texts = {doubt.path: doubt.text for doubt in run.doubts}
    return [(label, texts[paths[0]]) for label, paths in by_folder(texts, most)]


def exit_words(code: int | None) -> str:
    if code is None:
        return "no exit status"
    if code < 0:
        return f"ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exit {code}"


def by_folder(paths: Iterable[bytes], most: int) -> list[tuple[str, list[bytes]]]:
    """The paths in at most that many labelled groups, split by folder as finely as fits."""
    waiting, done = [list(paths)], []
    while waiting:
        group = waiting.pop()
        if len(group) <= 1:
            done.append(group)
            continue
        start = len(os.path.commonpath(group).rstrip(b"/")) + 1
        children = defaultdict(list)
        for path in group:
            children[path[start:].partition(b"/")[0]].append(path)
        room, parts = most - len(done) - len(waiting), list(children.values())
        if len(parts) > room:  # The folder's own files then share a line.
            own = [part[0] for part in parts if len(part) == 1]
            parts = [part for part in parts if len(part) > 1] + [own] * bool(own)
        if 1 < len(parts) <= room:
            waiting += sorted(parts, key=len)[::-1]
        else:
            done.append(group)
    return [(_group_label(group), group) for group in sorted(done, key=len) if group]


def _group_label(paths: list[bytes]) -> str:
    common = plain(os.path.commonpath(paths))
    return f"{len(paths):,} files in {common.rstrip('/')}/" if paths[1:] else common


def is_outdated(run: Run, corpus: Corpus) -> bool:
    """Whether the run's verdict is about code that has since changed."""
    script = corpus.scripts.get(run.tool)
    return bool(script and not run.is_copy and run.digest not in (None, script.digest))


def with_note_on_exemptions(run: Run) -> Run:
    """Add a note if the run is clean only because the mesh rules exempt some names."""
    made = {write.path for write in run.writes if write.op is Op.CREATE}
    by_name = {w.path for w in run.writes if w.rule in (Category.SINK, Category.SCRATCH)}
    lasting = [path for path in by_name if path not in made or os.path.lexists(path)]
    if run.verdict is not Verdict.CLEAN or not lasting:
        return run
    note = (
        f"clean only because the mesh rules exempt {counted(len(lasting), 'changed file')} by "
        "name; outside a mesh folder, use --rules project"
    )
    return replace(run, notes=(*run.notes, note))
