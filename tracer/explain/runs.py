"""One run with more than its verdict: for `run --effects`, and with its lines for `explain`."""

import logging
import os
import time
from dataclasses import replace

from msgspec import structs

from tracer import limits
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, policy_for
from tracer.events import Addressed, Changed, Event, Execed, Exited, FileId, Forked, MissedEffects
from tracer.explain.effects import effects_of
from tracer.explain.fixes import with_fixes
from tracer.explain.stacks import Stacks
from tracer.explain.timeline import Timeline
from tracer.explain.trace import Trace, open_trace
from tracer.explain.writes import WriteStacks
from tracer.results import Reason, RuleSet, Run, SentSignal
from tracer.system.stop import Stop
from tracer.text import span
from tracer.tracing.jobs import EventSink, Job, TraceSettings
from tracer.tracing.session import open_session

log = logging.getLogger(__name__)

_KEPT = (Forked, Execed, Exited, Changed, Addressed, SentSignal)
_NEEDS_EBPF = "the fanotify backend does not record when a file was changed; use eBPF"
# The limit starts a little before the first fork, and TERM follows it at once.
_BEFORE_LIMIT = 10_000_000
_LINE_SECONDS = 100e-6  # about what tracing adds to a line
_MORE_TIME = 10  # the factor by which a limit is raised when tracing has used it up


class _Recording:
    """The events of a run that `explain` and --effects need."""

    def __init__(self, trace: Trace | None) -> None:
        self.events: list[Event] = []
        self.missed, self.has_effects = 0, False
        self._trace, self._last = trace, 0  # the time of the last event kept

    def add(self, events: list[Event]) -> None:
        if self._trace:
            self._trace.check()
        for event in events:
            if isinstance(event, MissedEffects):
                self.missed += event.count
            elif isinstance(event, _KEPT) and len(self.events) >= limits.EFFECTS:
                self.missed += 1
                if self._trace:
                    self._trace.give_up(
                        f"the run made over {limits.EFFECTS:,} calls and processes", self._last
                    )
            elif isinstance(event, Execed):
                # Enough to find a script's name.
                argv = event.argv and tuple(word[: limits.PATH_BYTES] for word in event.argv[:16])
                self.events.append(structs.replace(event, argv=argv))
            elif isinstance(event, _KEPT):
                self.events.append(event)
                self._last = getattr(event, "at", self._last)


def run_with_effects(
    options: Options, settings: TraceSettings, job: Job, corpus: Corpus, stop: Stop
) -> Run:
    recording = _Recording(None)
    run = _trace(options, settings, job, corpus, stop, recording, FileId(0, 0, 0))
    return _with_effects(run, recording, options, options.watch)


def explain(
    options: Options,
    settings: TraceSettings,
    job: Job,
    corpus: Corpus,
    stop: Stop,
    *,
    with_effects: bool,
    may_repeat: bool,
) -> Run:
    """With `may_repeat`, a test that only tracing may have made too slow gets a longer run."""
    with open_trace(options.copy_dir, options.watch, options.owner) as trace:
        launch = trace.added_to(job.launch, "brief" if options.rules is RuleSet.PROJECT else None)
        if not settings.is_traced:
            launch = structs.replace(launch, call_log=trace.call_log)
        recording = _Recording(trace)
        run = _trace(
            options, settings, replace(job, launch=launch), corpus, stop, recording, trace.file
        )
        if not settings.is_traced:
            calls = trace.calls()
            recording.events = calls.events()
            if calls.problem:
                trace.give_up(calls.problem, at=0)
        script = corpus.scripts.get(job.tool)
        is_command = options.rules is not RuleSet.MESH and not script
        folders = (os.path.realpath(launch.folder), os.path.dirname(launch.executable))
        with options.owner.acting():
            run = _with_lines(run, recording, trace, folders, settings.is_traced)
            run = with_fixes(
                run,
                script.wraps if script else (),
                launch.environment,
                folders[0] if is_command else None,
            )
    if run.timed_out and trace.count * _LINE_SECONDS > run.limit / 10:
        note = f"tracing {trace.count:,} lines has slowed the test"
        if may_repeat and run.contained and not stop.requested:
            job = replace(job, launch=structs.replace(job.launch, limit=run.limit * _MORE_TIME))
            log.warning("%s; running it again, for up to %s", note, span(job.launch.limit))
            del recording, run
            return explain(
                options, settings, job, corpus, stop, with_effects=with_effects, may_repeat=False
            )
        run = structs.replace(run, notes=(*run.notes, f"{note}; raise --timeout"))
    ignored = (*options.watch, trace.folder)
    return _with_effects(run, recording, options, ignored) if with_effects else run


def _trace(
    options: Options,
    settings: TraceSettings,
    job: Job,
    corpus: Corpus,
    stop: Stop,
    recording: _Recording,
    ignored: FileId,
) -> Run:
    settings = settings._replace(sink=EventSink(recording.add, ignored))
    with open_session(settings, policy_for(options, corpus)) as session:
        recording.has_effects = session.sources.reports_effects
        return session.trace_alone(job, stop)


def _with_effects(
    run: Run, recording: _Recording, options: Options, ignored: tuple[bytes, ...]
) -> Run:
    if not recording.has_effects:
        return structs.replace(run, notes=(*run.notes, "--effects needs the eBPF backend"))
    with options.owner.acting():
        effects = effects_of(run, recording.events, ignored)
    return structs.replace(run, effects=structs.replace(effects, is_complete=not recording.missed))


def _with_lines(
    run: Run, recording: _Recording, trace: Trace, folders: tuple[bytes, ...], is_traced: bool
) -> Run:
    events, end, notes = recording.events, time.monotonic_ns(), [*run.notes]
    if run.lost.keys() & {"ring", "maps", "connector"}:
        trace.give_up("events of its processes were lost", at=0)
    timeline = Timeline(events)
    writes = WriteStacks(
        timeline, [each for each in events if isinstance(each, Changed)], is_traced
    )
    waits = {}
    if run.shortfall in (Reason.TIMEOUT, Reason.LEAKED) and timeline.images:
        began = min(images[0].since for images in timeline.images.values() if images)
        end = min(end, began + int(run.limit * 1e9) - _BEFORE_LIMIT)
        images = (timeline.image_at(each.pid, end) for each in run.leaked)
        waits = {image.pid: image.moment(end, is_wait=True) for image in images if image}
    timeline.follow(trace.records(), end)
    stacks = Stacks(trace, folders)
    if trace.broken_by:
        notes.append(f"the line trace ended early, because {trace.broken_by}")
    if not run.contained:
        notes.append("it ran uncontained, as the config or --no-contain asks")
    return structs.replace(
        run,
        notes=tuple(notes),
        writes=writes.added_to(
            run, stacks, _NEEDS_EBPF if is_traced and not recording.has_effects else None
        ),
        leaked=tuple(
            structs.replace(each, stack=stacks.of_wait(waits[each.pid]))
            if each.pid in waits
            else each
            for each in run.leaked
        ),
        slow_lines=stacks.slowest(timeline),
    )
