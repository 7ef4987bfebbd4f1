"""The sources of events without root: a snapshot of the real folders, and each run's own copy."""

import time
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from tracer.attribution.policy import Policy
from tracer.containment.copy import Copy, Overlays
from tracer.containment.snapshot import DiskSnapshot
from tracer.containment.stand_ins import USE_ROOT
from tracer.containment.upper_layer import UpperLayer
from tracer.events import Blind, Event, Execed, Forked, Settlement, Sight
from tracer.runner.protocol import Contain, Supervisor
from tracer.runner.tree import Tree
from tracer.system import inotify, libc
from tracer.tracing.jobs import TraceSettings
from tracer.tracing.live_run import LiveRun
from tracer.tracing.sources import Sources

_GIVE_UP_SECONDS = 10.0


class RootlessSources(Sources):
    """For one contained run at a time. Without root, enter namespaces first."""

    name = "overlay"

    def __init__(self, settings: TraceSettings, policy: Policy) -> None:
        super().__init__(policy)
        self._sudo = self.undo.enter_context(closing(inotify.Inotify()))
        for path in settings.masked:
            self._sudo.watch(path, inotify.OPEN, path)
        self._is_current = False
        # If a test kills its supervisor, its processes come to us.
        libc.become_subreaper()

    @property
    def is_current(self) -> bool:
        return self._is_current

    def rescan(self) -> None:
        self._snapshot = DiskSnapshot(self.policy)
        self.index, self._is_current = self._snapshot.index, True

    def mount_points(self) -> list[bytes]:
        return self._snapshot.mount_points

    def plan_copy(self, folder: bytes) -> Contain:
        return replace(super().plan_copy(folder), is_traced=False, walked=self._snapshot.walked)

    def open_copy(self, overlays: Overlays) -> Copy:
        copy = UpperLayer(overlays, self._snapshot)
        self._snapshot.wait_for_the_clock()
        return copy

    def kill_orphans(self, supervisor: Supervisor, living: Callable[[], set[int]]) -> None:
        supervisor.close()
        orphans, deadline = Tree(supervisor.pid, ()), time.monotonic() + _GIVE_UP_SECONDS
        while orphans.reap() and time.monotonic() < deadline:
            orphans.kill()

    def settle(self, run: LiveRun) -> Settlement:
        """The run's first process stands for its whole tree."""
        self._is_current, pid = False, (run.ending and run.ending.pid) or run.history.parent
        events: list[Event] = [
            Forked(run.tree, pid, run.history.parent, 0),
            Execed(run.tree, pid, run.invocation.tool, run.invocation.argv),
        ]
        if any(list(self._sudo.read())):
            why = f"it tried to use sudo or su, which cannot work without root; {USE_ROOT}"
            events.append(Blind(why))
        return Settlement(events, {Copy.device: Sight.ALL})
