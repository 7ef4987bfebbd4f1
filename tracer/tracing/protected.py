"""The observer's side of protected runs: their copies, and what their supervisors report."""

import logging
import os
import select
import socket
import stat
import time
from collections import OrderedDict, defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from tracer import limits
from tracer.backends.starts import TreeStart
from tracer.containment.container import Container
from tracer.containment.copy import Copy, Overlays
from tracer.containment.storage import remove_abandoned_copies, remove_copy
from tracer.containment.traced_copy import TracedCopy
from tracer.errors import Failure
from tracer.protect.messages import Handed, Left, hear
from tracer.protect.server import Server
from tracer.results import Ending, Outcome
from tracer.runner.protocol import Ended, MaySpare, receive, send
from tracer.tracing.jobs import TraceSettings
from tracer.tracing.sources import KernelSources
from tracer.watch.fanotify import MarkGroup

log = logging.getLogger(__name__)

_STOP_SECONDS = 1.5
_LOST = "its supervisor was killed"


@dataclass(eq=False)
class ProtectedRun:
    """A run that a supervisor has started for a client, or is about to."""

    handed: Handed
    channel: socket.socket
    group: MarkGroup
    tops: dict[bytes, int]
    descriptors: ExitStack
    copy: Copy | None = None  # once the probes have reported the test's start
    ending: Ending | None = None


class ProtectedRuns:
    """All of them, from a supervisor's first message until the copy is removed."""

    def __init__(self, server: Server, settings: TraceSettings, sources: KernelSources) -> None:
        self.server, self._sources = server, sources
        self._running: dict[int, ProtectedRun] = {}  # by their channels
        self._unclaimed: dict[int, list[ProtectedRun]] = defaultdict(list)  # by supervisor
        self._ended_unclaimed: list[ProtectedRun] = []
        self._answers: OrderedDict[int, Handed | Left] = OrderedDict()  # by client
        self._ready = select.epoll()
        self._ready.register(server.supervisors, select.EPOLLIN)
        remove_abandoned_copies(settings.copy_dir)
        self._container = Container(settings.copy_dir, settings.watch, sources.open_copy)
        sources.undo.callback(self._container.close)
        sources.prepare_for_copies(self._container.folder)
        self.publish_plan()

    def fileno(self) -> int:
        """Readable while a supervisor has something to say."""
        return self._ready.fileno()

    def publish_plan(self) -> None:
        """Tell the supervisors what a copy must cover now."""
        self.server.check()
        index, policy = self._sources.index, self._sources.policy
        plan = self._sources.plan_copy(self._container.folder)
        # They find the special files themselves. One of those could be a regular file by then.
        listed = (at for at in plan.shared if policy.is_shared(index.names_at(at), stat.S_IFREG))
        self.server.set_plan(replace(plan, shared=tuple(listed)))

    def answer_to(self, start: TreeStart) -> Handed | Left | None:
        """What the service told the process with which that tree began, if that was a client."""
        answer = self._answers.get(start.pid)
        return None if isinstance(answer, Handed) and answer.at < start.at else answer

    def claim(self, start: TreeStart) -> ProtectedRun | None:
        """The run whose test that is, if it is a protected one."""
        self._hear_new_runs()
        waiting = self._unclaimed.get(start.callers[0][0], [])
        run = next((each for each in reversed(waiting) if each.handed.at <= start.at), None)
        if not run:
            return None
        overlays = Overlays(run.handed.plan, start.tree, run.tops)
        try:
            copy = TracedCopy(overlays, self._sources.watcher, run.group)
        except OSError as error:
            log.warning("a protected run's copy cannot be watched (%s)", error.strerror)
            return None
        run.copy = self._container.adopt(copy, run.descriptors)
        self._forget_unclaimed(run)
        return run

    def listen(self, seconds: float = 0) -> None:
        """Take in what the supervisors have sent. The sources must be drained between two calls."""
        for run in self._ended_unclaimed:
            if not run.copy:
                self._forget_unclaimed(run)
                run.descriptors.close()
                remove_copy(run.handed.plan.folder)
        self._ended_unclaimed.clear()
        self._hear_new_runs()
        for descriptor, _ in self._ready.poll(seconds):
            if descriptor in self._running:
                self._hear_from(self._running[descriptor])

    def release(self, run: ProtectedRun) -> None:
        assert run.copy
        self._container.discard(run.copy, may_wait=True)

    def stop(self) -> None:
        """Take no more clients, and have the runs under way ended."""
        self.server.stop_accepting()
        deadline = time.monotonic() + _STOP_SECONDS
        self._hear_new_runs()
        while self._running and time.monotonic() < deadline:
            for run in self._running.values():
                with suppress(OSError):
                    run.channel.shutdown(socket.SHUT_WR)
            self._sources.drain()
            self.listen(_STOP_SECONDS / 10)

    def _hear_new_runs(self) -> None:
        while heard := hear(self.server.supervisors):
            message, attached = heard
            self._answers[message.client] = message
            self._answers.move_to_end(message.client)
            if len(self._answers) > limits.OBSERVED_RUNS:
                self._answers.popitem(last=False)
            if isinstance(message, Handed):
                self._add(message, attached)

    def _add(self, handed: Handed, attached: list[int]) -> None:
        if len(attached) != len(handed.plan.layers) + 2:
            raise Failure("the observer has too many open files", "raise its limit (ulimit -Hn)")
        descriptors, (channel, group, *tops) = ExitStack(), attached
        for descriptor in attached:
            os.set_inheritable(descriptor, False)
        for top in tops:
            descriptors.callback(os.close, top)
        run = self._running[channel] = ProtectedRun(
            handed,
            socket.socket(fileno=channel),
            descriptors.enter_context(closing(MarkGroup(group, handed.at))),
            dict(zip(handed.plan.layers, tops, strict=True)),
            descriptors,
        )
        self._unclaimed[handed.supervisor].append(run)
        self._ready.register(channel, select.EPOLLIN)

    def _hear_from(self, run: ProtectedRun) -> None:
        message = receive(run.channel)
        if isinstance(message, MaySpare):
            send(run.channel, message)  # The supervisor ends them at once, as in a contained pass.
            return
        seconds = (time.monotonic_ns() - run.handed.at) / 1e9
        lost = Ending(Outcome.ABANDONED, seconds, error=_LOST)
        run.ending = message.ending if isinstance(message, Ended) else lost
        self._ready.unregister(run.channel)
        del self._running[run.channel.fileno()]
        run.channel.close()
        if not run.copy:
            self._ended_unclaimed.append(run)

    def _forget_unclaimed(self, run: ProtectedRun) -> None:
        waiting = self._unclaimed[run.handed.supervisor]
        waiting.remove(run)
        if not waiting:
            del self._unclaimed[run.handed.supervisor]
