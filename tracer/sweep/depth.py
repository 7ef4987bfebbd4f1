"""Running tests for `depth`, and for a pass that has closed a finding as fixed."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from msgspec import structs

from tracer.config.options import Options
from tracer.corpus.scan import Corpus, Script, policy_for, scan
from tracer.errors import Failure, Status
from tracer.explain.depth import depth_of, unknown_depth
from tracer.explain.split.scripts import split_script
from tracer.explain.trace import open_trace
from tracer.results import MeasuredDepth, Reason
from tracer.store import folder
from tracer.store.writer import Writer, open_writer
from tracer.sweep import launch
from tracer.system.stop import Stop
from tracer.tracing.jobs import Job
from tracer.tracing.session import Session, open_session

log = logging.getLogger(__name__)


@dataclass
class DepthResult:
    measured: list[MeasuredDepth] = field(default_factory=list)
    earlier: list[MeasuredDepth] = field(default_factory=list)  # stored, and still current
    left: int = 0  # the tools that the budget or a signal kept it from

    @property
    def status(self) -> Status:
        if any(each.hollow for each in self.measured):
            return Status.FORGERY
        return Status.TRUNCATED if self.left else Status.OK


def measure_tools(options: Options, names: Sequence[bytes], stop: Stop) -> DepthResult:
    """Measure the named tools, or else those whose present code has no result."""
    began, context, result = time.monotonic(), launch.login_context(options), DepthResult()
    launch.check_usage(options)
    corpus = scan(options)
    for name in names:
        corpus.check_name(name)
    corpus.require_some(options)
    with ExitStack() as undo:
        store = _open_store(options, undo)
        due = list(names) or _due(corpus, store, result)
        result.left = len(due)
        if not due:
            return result
        settings = launch.enter_tracing(options, context.environment)
        session = undo.enter_context(open_session(settings, policy_for(options, corpus)))
        for script in map(corpus.scripts.__getitem__, due):
            if stop.requested or time.monotonic() - began >= options.budget:
                break
            job = launch.tool_job(options, context, script, script.timeout)
            if depth := measure(session, options, script, job, stop):
                result.measured.append(depth)
                result.left -= 1
                if store:
                    with store.transaction(is_flushed=False):
                        store.save_depth(depth)
    return result


def measure(
    session: Session, options: Options, script: Script, job: Job, stop: Stop
) -> MeasuredDepth | None:
    """Run one test, contained and with its lines traced. None if it was interrupted."""
    if why := job.launch.refusal:
        return unknown_depth(job.tool, None, why)
    if not options.of_tool(job.tool).contain:
        return unknown_depth(job.tool, job.digest, "the config does not let it run contained")
    with open_trace(options.copy_dir, options.watch, options.owner) as trace:
        traced = trace.added_to(job.launch, "depth")
        traced = structs.replace(traced, call_log=trace.call_log)
        session.start(replace(job, launch=traced, contain=True, diff=False))
        session.prepare_next()
        with options.owner.acting():  # while the test runs
            arguments = job.launch.argv[1:], job.launch.environment
            splits = {file: split_script(file, *arguments) for file in (script.path, *script.wraps)}
        run = session.await_alone(stop, trace.check)
        if run.shortfall is Reason.INTERRUPTED:
            return None
        calls = trace.calls()
        with options.owner.acting():
            return depth_of(run, splits, trace, calls)


def _open_store(options: Options, undo: ExitStack) -> Writer | None:
    """None where a user without root has no store yet, and cannot make the default one."""
    folder.check_placement(options.state, options.watch)
    try:
        folder.prepare(options.state, options.owner)
    except Failure:
        if os.geteuid() == 0 or "state" in options.given:
            raise
        state = os.fsdecode(options.state)
        log.warning("nothing is stored, since only root can create %s; use --state", state)
        return None
    store = undo.enter_context(open_writer(options.state, options.owner))
    with store.transaction():
        folder.check_binding(options.state, options.binding, store.binding())
        if not store.binding():
            store.save_fact("binding", options.binding)
    return store


def _due(corpus: Corpus, store: Writer | None, result: DepthResult) -> list[bytes]:
    """The tools without a result. Enters the other tools' results."""
    due = []
    for name, script in corpus.scripts.items():
        depth, record = (store.depth(name), store.tool_record(name)) if store else (None, None)
        if depth and depth.digest == script.digest:
            result.earlier.append(depth)
        elif not (record and record.quarantined):
            due.append(name)
    return due
