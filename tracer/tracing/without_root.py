"""Contained runs with no tracer, judged by the overlay's upper layer."""

import itertools
import os
import select
import time
from contextlib import ExitStack, closing

from tracer.attribution.history import RunHistory
from tracer.attribution.lineage import Program
from tracer.attribution.policy import Policy
from tracer.containment.differences import note_differences
from tracer.containment.plan import Planner
from tracer.containment.snapshot import DiskSnapshot
from tracer.containment.stand_ins import namespace_refusal
from tracer.containment.storage import require_free_space
from tracer.containment.upper_history import HistoryBuilder
from tracer.containment.upper_layer import UpperLayer
from tracer.errors import Failure
from tracer.results import Ending, Run
from tracer.runner.protocol import Contain, Ended, MaySpare, Setup, Supervisor, receive, send
from tracer.runner.tree import Tree
from tracer.system import inotify, libc, processes
from tracer.system.paths import remove_tree
from tracer.system.stop import Stop
from tracer.text import plain
from tracer.tracing.conclusion import abandoned, conclude, wrote_pid_file
from tracer.tracing.jobs import Job

BACKEND = "overlay"

_USE_ROOT = "run `sudo meshtrace check`"
_POLL_MILLISECONDS = 50
_GIVE_UP_SECONDS = 10.0


class RootlessSession:
    """One run after another. This process must have entered its own namespaces."""

    def __init__(
        self,
        setup: Setup,
        policy: Policy,
        pass_through: tuple[bytes, ...],
        copies: bytes,
        masked: list[bytes],
    ) -> None:
        """`copies` is a private folder on disk. `masked` are sudo and its like."""
        self._setup, self._policy, self._copies, self._masked = setup, policy, copies, masked
        self._planner = Planner(policy, pass_through)
        self._trees = itertools.count(1)
        # If a test kills its supervisor, its processes come to us.
        libc.become_subreaper()

    def trace_alone(self, job: Job, stop: Stop) -> Run:
        with ExitStack() as undo:
            tree = next(self._trees)
            folder = self._copies + b"/%d" % tree
            os.mkdir(folder, 0o700)
            # A supervisor can't leave its user namespace, so each run gets a new one.
            # It is started first, to load while the snapshot is taken.
            supervisor = undo.enter_context(closing(Supervisor(tree, self._setup)))
            snapshot = DiskSnapshot(self._policy)
            plan = self._contain(supervisor, snapshot, folder)
            upper = undo.enter_context(closing(UpperLayer(plan, supervisor.pid, snapshot)))
            sudo = undo.enter_context(closing(inotify.Inotify()))
            for path in self._masked:
                sudo.watch(path, inotify.OPEN, path)
            if not upper.control_comes_back():
                raise Failure("inotify missed the opening control", _USE_ROOT)
            snapshot.wait_for_the_clock()
            history, began = RunHistory(tree, supervisor.pid), time.time()
            send(supervisor.channel, job.launch)
            ending = self._await_end(supervisor, upper, snapshot, stop) or abandoned(began)
            if any(sudo.read()):
                history.blind.append(
                    f"it tried to use sudo or su, which cannot work without root; {_USE_ROOT}"
                )
            run = self._judge(job, history, began, ending, upper, snapshot)
        remove_tree(folder)
        return run

    def _contain(self, supervisor: Supervisor, snapshot: DiskSnapshot, folder: bytes) -> Contain:
        index = snapshot.index
        shared = (
            path
            for path, state in snapshot.states.items()
            if index.is_inside(path) and self._planner.is_shared(index.names_at(path), state.mode)
        )
        plan = self._planner.plan(folder, index.roots, snapshot.mount_points, shared)
        # The kernel lets no user namespace see what lies under a mount that it was given.
        if below := [*plan.read_only, *(each for each in plan.layers if each not in index.roots)]:
            raise Failure(
                f"{plain(below[0])} is a mount inside a watched folder, which only root can copy",
                f"watch folders that have no mount in them, or {_USE_ROOT}",
            )
        require_free_space(self._copies)
        if error := supervisor.ask(plan):
            if error.startswith("cannot make a namespace"):
                raise namespace_refusal(error.partition("(")[2].removesuffix(")"))
            raise Failure(
                f"the run cannot be contained: {error}",
                "without root that needs Linux 5.11 or later, no AppArmor or SELinux rule against "
                f"it, and a --copy-dir on ext4, xfs or btrfs; or {_USE_ROOT}",
            )
        return plan

    def _await_end(
        self,
        supervisor: Supervisor,
        upper: UpperLayer,
        snapshot: DiskSnapshot,
        stop: Stop,
    ) -> Ending | None:
        """None if the supervisor was lost."""
        poll = select.poll()
        for descriptor in (supervisor.channel.fileno(), upper.inotify.descriptor):
            poll.register(descriptor, select.POLLIN)
        while True:
            ready = dict(poll.poll(_POLL_MILLISECONDS))
            upper.drain()
            if stop.requested:
                supervisor.stop()
            if supervisor.channel.fileno() not in ready:
                supervisor.kill_if_stopped()
            elif isinstance(message := receive(supervisor.channel), MaySpare):
                # These are ended at once. One that may yet write is waited for, like any process.
                idle = [pid for pid in message.pids if not self._holds_durable(pid, snapshot)]
                send(supervisor.channel, MaySpare(idle))
            elif isinstance(message, Ended):
                return message.ending
            else:
                _end_orphans(supervisor)
                return None

    def _holds_durable(self, pid: int, snapshot: DiskSnapshot) -> bool:
        held = processes.open_or_mapped(pid)
        names = (name for path in held.values() for name in snapshot.names_of(path))
        return any(map(self._policy.is_durable, names))

    def _judge(
        self,
        job: Job,
        history: RunHistory,
        began: float,
        ending: Ending,
        upper: UpperLayer,
        snapshot: DiskSnapshot,
    ) -> Run:
        if not (has_control := upper.control_comes_back()):
            history.blind.append("inotify missed the closing control")
        if upper.lost:
            history.lost["inotify"] += upper.lost
        try:
            upper.read()
        except OSError as error:
            history.blind.append(f"its copy could not be read to the end ({error.strerror})")
        program = Program(ending.pid or 0, job.tool, job.launch.argv, None)
        HistoryBuilder(history, snapshot, upper, program, ending).build(began)
        note_differences(history, ending, upper.plan, snapshot.index.names_at, began)
        for file in history.files.values():
            file.names_live_outsider = wrote_pid_file(file)
        notes = (*history.blind, *filter(None, [ending.error]))
        return conclude(
            job.invocation,
            history,
            began,
            ending,
            self._policy,
            self._setup.owner,
            upper,
            job.diff,
            backend=BACKEND,
            control=has_control,
            notes=notes,
        ).run


def _end_orphans(supervisor: Supervisor) -> None:
    supervisor.close()
    orphans, deadline = Tree(supervisor.pid, ()), time.monotonic() + _GIVE_UP_SECONDS
    while orphans.reap() and time.monotonic() < deadline:
        orphans.kill()
