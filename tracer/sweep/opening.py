"""Check, lock, arm and open a pass, then hand it to the driver."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from scheduler.core import Start, open_named, open_pass
from scheduler.state import Moment, Settings, State
from tracer.config.options import Options
from tracer.config.pinning import repeat_command
from tracer.corpus.rules import policy_for
from tracer.corpus.scan import Corpus, reread, scan
from tracer.errors import Failure
from tracer.store import folder
from tracer.store.entries import Snapshot
from tracer.store.lock import lock_holder, pass_lock, refusal
from tracer.store.reader import open_reader
from tracer.store.writer import Writer, open_writer
from tracer.sweep.driver import drive
from tracer.sweep.journal import Journal
from tracer.sweep.outcome import Tally
from tracer.sweep.state import Clock, Listener, Sweep
from tracer.system.stop import Stop
from tracer.tracing import preflight
from tracer.tracing.jobs import ExecContext, Job, make_job
from tracer.tracing.session import open_session

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    options: Options
    context: ExecContext
    stop: Stop
    listeners: Sequence[Listener]
    names: Sequence[bytes] = ()
    from_head: bool = False
    # Called under the lock, before the store is read.
    prepare_store: Callable[[Writer, Corpus], None] | None = None


def run_sweep(request: Request) -> Sweep:
    options = request.options
    corpus = _check(request)
    folder.prepare(options)
    with ExitStack() as undo:
        if not request.names:
            undo.enter_context(pass_lock(options.state, options.owner))
        store = undo.enter_context(open_writer(options.state, options.owner))
        jobs = min(options.jobs, len(request.names or corpus.scripts))
        with open_session(options, policy_for(options, corpus), jobs) as session:
            if request.prepare_store:
                request.prepare_store(store, corpus)
            clock, before = Clock(), store.snapshot()
            state = _open_schedule(request, corpus, before, clock.now())
            backend = session.rig.backend
            sweep = Sweep(
                options, corpus, store, request.stop, backend, clock, state, Tally(options)
            )
            journal = Journal(sweep, before)
            for listener in request.listeners:
                listener.opened(sweep)
            drive(
                sweep,
                session,
                journal,
                lambda start: _job(request, corpus, start),
                request.listeners,
            )
        for listener in request.listeners:
            listener.closed(sweep)
    return sweep


def _check(request: Request) -> Corpus:
    """In the order of the exit statuses: usage, then the lock, then whatever else stops a pass."""
    options = request.options
    preflight.check_usage(options)
    folder.check_placement(options)
    try:
        with open_reader(options.state) as store:
            folder.check_binding(options, store.binding() if store else None)
            is_locked = not request.names and lock_holder(options.state) is not None
            if is_locked:
                raise refusal(options.state, store.snapshot() if store else Snapshot())
        corpus = scan(options)
    except Failure as failure:
        if type(failure) is Failure:
            preflight.require_root("tracing")
        raise
    for name in request.names:
        corpus.check_name(name)
    preflight.check_machine(options)
    corpus.require_some(options)
    config = os.fsdecode(options.config.path) if options.config else "none"
    log.info("%d tools, run as %s; config: %s", len(corpus.scripts), options.owner.name, config)
    for name in corpus.unreadable:
        log.warning("%s is not swept: %s", os.fsdecode(name), corpus.omitted[name])
    for name in sorted(options.tool.keys() - corpus.scripts.keys() - corpus.omitted.keys()):
        log.warning("the config has [tool.%s], but there is no such tool", os.fsdecode(name))
    return corpus


def _open_schedule(request: Request, corpus: Corpus, before: Snapshot, now: Moment) -> State:
    options, tools = request.options, corpus.tools()
    settings = Settings(options.budget, options.jobs, options.max_timeout, request.from_head)
    if not request.names:
        return open_pass(tools, before.ledger, before.records, settings, now)
    by_name = {tool.name: tool for tool in tools}
    named = [by_name[name] for name in dict.fromkeys(request.names)]
    return open_named(named, before.ledger, before.records, settings, now)


def _job(request: Request, corpus: Corpus, start: Start) -> Job:
    options = request.options
    script, problem = reread(corpus.scripts[start.name], options)
    ending = (b"--", script.name) if script.name.startswith(b"-") else (script.name,)
    return make_job(
        options,
        request.context,
        script.path,
        (script.path, *script.args),
        digest=script.digest,
        refusal=problem,
        limit=start.limit,
        repeat=(*repeat_command(options, b"sweep", start.limit), *ending),
    )
