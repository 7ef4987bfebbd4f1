"""`observe` from start to end: check, lock and arm, then store and report what is seen."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from msgspec import structs

from tracer import limits
from tracer.config.options import Options
from tracer.corpus.scan import Corpus, policy_for
from tracer.errors import Failure, Locked, UsageError
from tracer.observe.results import Readers, ResultQueue
from tracer.observe.tools import ToolIndex
from tracer.outlets.notify import Announcer
from tracer.outlets.progress import MetricsFile
from tracer.protect.environment import service_folder
from tracer.protect.server import Server
from tracer.protect.supervisor import Service
from tracer.report.terminal import say
from tracer.report.text.runs import verdict_words
from tracer.results import Verdict
from tracer.store import folder
from tracer.store.folder import Lock
from tracer.store.reader import open_reader
from tracer.store.writer import Writer, open_writer
from tracer.sweep import launch
from tracer.system.stop import Stop
from tracer.text import counted, plain, timestamp
from tracer.tracing.observer import Observed, open_observer

log = logging.getLogger(__name__)

_STORE_TIMEOUT_SECONDS = 0.2
# The outlets are updated this soon after a change, and this often without one.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
_HOOK_RETRY_SECONDS = 600.0


def observe(options: Options, stop: Stop, seconds: float | None) -> dict[Verdict, int]:
    """Judge dry runs until a signal, or for that long. Returns how many got each verdict."""
    _check(options)
    folder.prepare(options.state, options.owner)
    verdicts = dict.fromkeys(Verdict, 0)
    with ExitStack() as undo:
        if not undo.enter_context(folder.try_lock(options.state, options.owner, Lock.OBSERVER)):
            raise _refusal(options)
        tools = ToolIndex(options)
        settings = launch.trace_settings(replace(options, backend="ebpf"))
        where = service_folder(options.state)
        service = Service(where, settings.setup, options.kill_after, tools.protected_limit)
        server = undo.enter_context(closing(Server(service, tools.refresh)))
        undo.enter_context(tools.watching_edits())
        store = undo.enter_context(open_writer(options.state, options.owner))
        outlets, policy = _Outlets(options, store), policy_for(options, tools.corpus)
        readers = undo.enter_context(closing(Readers(options)))
        with open_observer(settings, policy, tools, server) as seen:
            seen.follow_tools(policy)
            seen.wake_on += [readers.descriptor, stop.descriptor]
            queue = ResultQueue(store, options)
            store.wait_at_most(_STORE_TIMEOUT_SECONDS)
            watch = ", ".join(map(plain, options.watch))
            say(f"observing {watch} for dry runs of {counted(len(tools.corpus.dry_runs), 'tool')}")
            deadline = time.monotonic() + (math.inf if seconds is None else seconds)
            while not stop.requested and time.monotonic() < deadline:
                _enqueue(seen.wait(deadline), queue, verdicts)
                if tools.refresh():
                    seen.follow_tools(policy_for(options, tools.corpus))
                is_awaited = readers.have_asked()
                outlets.update(tools.corpus, queue.commit_if_due(tools.corpus, is_awaited))
                if is_awaited:
                    readers.answer(queue.stored_until)
            _enqueue(seen.finish(), queue, verdicts)
        store.wait_at_most(limits.HOOK_SECONDS)
        queue.close(is_expected_back=stop.requested)
        outlets.close(tools.corpus, stop)
    return verdicts


def _check(options: Options) -> None:
    """In the order of the exit statuses: usage, the lock, the rest."""
    if options.flagged.get("backend") == "fanotify":
        raise UsageError("observing needs eBPF", "leave out --backend")
    launch.check_usage(replace(options, diff=False))
    folder.check_placement(options.state, options.watch)
    launch.require_root("observing")
    with open_reader(options.state) as store:
        folder.check_binding(options.state, options.binding, store.binding() if store else None)
    if folder.lock_holder(options.state, Lock.OBSERVER) is not None:
        raise _refusal(options)
    launch.check_machine(options)


def _refusal(options: Options) -> Locked:
    pid = folder.lock_holder(options.state, Lock.OBSERVER)
    path = os.fsdecode(folder.lock_path(options.state, Lock.OBSERVER))
    return Locked(
        f"another observer ({f'pid {pid}' if pid else 'just starting'}) holds {path}",
        "one is enough for a store; stop it first to change its options",
    )


def _enqueue(observed: Observed, queue: ResultQueue, verdicts: dict[Verdict, int]) -> None:
    results = []
    for dry_run, result in observed.runs:
        run = structs.replace(
            result.run, is_copy=not dry_run.is_the_tool, declined=dry_run.declined
        )
        results.append((run, result.fingerprints))
        verdicts[run.verdict] += 1
        # Hourly clean runs of every tool would bury the rest of the service's log.
        if run.verdict is Verdict.FORGERY or log.isEnabledFor(logging.INFO):
            say(f"{timestamp(run.started)} {plain(run.tool)} {verdict_words(run)}")
    queue.add(results, observed.changes, observed.sees, observed.until)


class _Outlets:
    """The metrics file and the hook, told at a bounded rate and never waited for."""

    def __init__(self, options: Options, store: Writer) -> None:
        self._store = store
        self._metrics = MetricsFile(options.textfile, options) if options.textfile else None
        self._announcer = Announcer(options.notify, options, store) if options.notify else None
        self._has_news, self._updated_at = True, -math.inf
        # The findings of a hook that failed. They are tried again later, or along with new ones.
        self._tried: set[tuple[bytes, bytes]] = set()
        self._retry_at = -math.inf

    def update(self, corpus: Corpus, has_news: bool) -> None:
        self._has_news |= has_news
        announcer, now = self._announcer, time.monotonic()
        with _logged():
            if announcer and announcer.hook and announcer.hook.has_ended() and announcer.settle():
                self._has_news, self._tried = True, set()
        if now < self._updated_at + (_SHORTEST_PAUSE if self._has_news else _LONGEST_PAUSE):
            return
        self._has_news, self._updated_at = False, now
        with _logged():
            if self._metrics:
                self._metrics.write(self._store, corpus)
            if announcer and not announcer.hook:
                self._announce(announcer, corpus, now)

    def _announce(self, announcer: Announcer, corpus: Corpus, now: float) -> None:
        waiting = {(finding.tool, finding.path) for finding in announcer.waiting()}
        if not waiting or (waiting <= self._tried and now < self._retry_at):
            return
        if announcer.start(corpus):
            self._tried, self._retry_at = waiting, now + _HOOK_RETRY_SECONDS
        else:
            self._has_news = True

    def close(self, corpus: Corpus, stop: Stop) -> None:
        if self._metrics:
            self._metrics.write(self._store, corpus)
        if announcer := self._announcer:
            if announcer.hook:
                announcer.send(stop, corpus)
            if any((each.tool, each.path) not in self._tried for each in announcer.waiting()):
                announcer.send(stop, corpus)


@contextmanager
def _logged() -> Iterator[None]:
    """The result queue reports a store that fails. An outlet only has to try again."""
    try:
        yield
    except Failure as failure:
        log.info("%s", failure)
