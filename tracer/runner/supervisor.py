"""The supervisor process: runs one test at a time, and ends its tree even if the tracer dies.

It is a separate small process because forking from one that holds LLVM is slow, and because it
must outlive a SIGKILL to the tracer. Its standard input is the channel.
"""

import os
import re
import signal
import socket
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tracer.results import Containment, Ending, Outcome, ProcessInfo
from tracer.runner.output import Output
from tracer.runner.protocol import (
    Contain,
    Done,
    Ended,
    Launch,
    MaySpare,
    Setup,
    WriteControl,
    receive,
    send,
)
from tracer.runner.spawn import spawn, write_control
from tracer.runner.tree import Tree, described
from tracer.system.libc import become_subreaper
from tracer.system.paths import first_line
from tracer.system.processes import ProcessStat
from tracer.text import plain

if TYPE_CHECKING:
    from tracer.runner.contained import ContainedRun
    from tracer.runner.follow import RealFolders

_SHORT_GRACE = 1.0  # when the pass itself is ending
_UNKILLABLE_AFTER = 10.0
_FIRST_POLL, _SLOWEST_POLL = 0.01, 0.25
_NOT_FOUND = (126, 127)
_COMM_BYTES = 15
_ENV_LINE = re.compile(rb"#!\s*\S*/env\s")


class Supervision:
    """One run, from its spawn until nothing of it is left."""

    def __init__(
        self,
        launch: Launch,
        setup: Setup,
        channel: socket.socket,
        wakeup: int,
        contained: "ContainedRun | None",
    ) -> None:
        self._launch, self._setup, self._contained = launch, setup, contained
        self._channel, self._wakeup = channel, wakeup
        self._output = Output(setup.owner, launch.show_on)
        self._started = time.monotonic()
        self._stopping = self._was_signalled = self._is_too_large = False
        self._spared: tuple[ProcessInfo, ...] = ()

    def run(self) -> Ended:
        if self._launch.refusal:
            return self._unrunnable(self._launch.refusal)
        start = partial(spawn, self._launch, self._setup, self._output, bool(self._contained))
        try:
            child = self._contained.start(start, self._launch) if self._contained else start()
        except OSError as error:
            return self._unrunnable(self._explain(error))
        child.returncode = 0  # The tree reaps it, so Popen must not try to.
        return self.follow(child.pid)

    def follow(self, pid: int) -> Ended:
        """Wait for the tree of a process that has been started, and end it at the limit."""
        self._output.handed_over()
        tree = Tree(pid, self._setup.spare)
        outcome, leaked, problem = Outcome.ENDED, None, None
        if not (self._await_root(tree) and self._wait_for(tree, self._launch.limit)):
            outcome = self._why_cut(tree)
            leaked, problem = self._end(tree)
        elif tree.exit_code in _NOT_FOUND and self._ended_in_env(tree):
            outcome, problem = Outcome.UNRUNNABLE, "env could not start its interpreter"
        if self._contained and self._spared:
            # A daemon would live on in a copy that is thrown away.
            tree.spare_none()
            leaked, problem, self._spared = self._spared, self._end(tree)[1], ()
        seconds = self._elapsed()
        self._pause(0)  # for a signal that came at the very end
        self._output.close()
        if self._was_signalled:
            outcome, problem = Outcome.ABANDONED, "its supervisor was sent SIGTERM"
        ending = Ending(
            outcome,
            seconds,
            pid=tree.root,
            exit_code=tree.exit_code,
            error=problem,
            leaked=leaked or (),
            spared=self._spared,
            output=self._output.tail,
            containment=self._contained.result() if self._contained else Containment(),
        )
        return Ended(ending, last=self._stopping or tree.reap())

    def _await_root(self, tree: Tree) -> bool:
        """What comes before the time limit begins to count. False when told to stop."""
        return True

    def _unrunnable(self, why: str) -> Ended:
        self._output.handed_over()
        self._output.close()
        return Ended(Ending(Outcome.UNRUNNABLE, self._elapsed(), error=why))

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _ended_in_env(self, tree: Tree) -> bool:
        """Under `#!/usr/bin/env`, a process keeps the script's name until env has done its job."""
        if tree.last_program != os.path.basename(self._launch.executable)[:_COMM_BYTES]:
            return False
        with self._setup.owner.acting():
            return _ENV_LINE.match(first_line(self._launch.executable)) is not None

    def _why_cut(self, tree: Tree) -> Outcome:
        if self._is_too_large:
            return Outcome.TOO_LARGE
        if self._stopping:
            return Outcome.INTERRUPTED
        return Outcome.TIMEOUT if tree.exit_code is None else Outcome.LEAKED

    def _wait_for(self, tree: Tree, seconds: float) -> bool:
        """True once only spared daemons are left; False at the limit, or when told to stop."""
        deadline = self._elapsed() + seconds
        poll_at, pause = None, _FIRST_POLL
        while tree.reap():
            now = self._elapsed()
            if tree.exit_code is not None and poll_at is None:
                poll_at = now + pause
            if poll_at is not None and now >= min(poll_at, deadline):
                if (daemons := tree.only_daemons()) and self._may_spare(tree, daemons):
                    self._spared = described(daemons)
                    return True
                pause = min(pause * 2, _SLOWEST_POLL)
                poll_at = self._elapsed() + pause
            if now >= deadline or self._pause(min(deadline, poll_at or deadline) - now):
                return not tree.reap()
        return True

    def _may_spare(self, tree: Tree, daemons: list[ProcessStat]) -> bool:
        """Only the tracer knows which files are durable. Once it has gone, names alone decide."""
        pids = [entry.pid for entry in daemons]
        if not self._stopping:
            send(self._channel, MaySpare(pids))
            if isinstance(answer := receive(self._channel), MaySpare):
                tree.not_spared = set(pids) - set(answer.pids)
        return tree.not_spared.isdisjoint(pids)

    def _pause(self, seconds: float, also: Iterable[int] = ()) -> bool:
        """True when the order to stop has just come, by the channel's end or by a signal."""
        channel = self._channel.fileno()
        listening = [self._wakeup] if self._stopping else [self._wakeup, channel, *also]
        if contained := self._contained:
            descriptors, deadline = contained.wake_on()
            listening, seconds = listening + descriptors, min(seconds, deadline - time.monotonic())
        ready = self._output.wait(seconds, listening)
        if contained:
            contained.serve(ready)
            if contained.namespace.is_too_large() and not self._stopping:
                self._stopping = self._is_too_large = True
                return True
        signals = os.read(self._wakeup, 4096) if self._wakeup in ready else b""
        if self._stopping or (channel not in ready and signal.SIGTERM not in signals):
            return False
        self._stopping, self._was_signalled = True, channel not in ready
        return True

    def _end(self, tree: Tree) -> tuple[tuple[ProcessInfo, ...], str | None]:
        from tracer.system.waits import waiting_on  # few runs need it

        living = tree.descendants()
        # What is read here goes into the owner's store, so it is read with the owner's rights.
        with self._setup.owner.acting():
            leaked = tuple(
                replace(each, waiting_on=waiting_on(each.pid, living.to_end))
                for each in described(living.to_end)
            )
        tree.terminate(living)
        if not self._stopping and self._wait_for(tree, self._launch.grace):
            return leaked, None
        # A run that is filling the disk gets no grace.
        if (
            self._stopping
            and not self._is_too_large
            and self._wait_for(tree, min(self._launch.grace, _SHORT_GRACE))
        ):
            return leaked, None
        give_up = self._elapsed() + _UNKILLABLE_AFTER
        while self._elapsed() < give_up:
            tree.kill()
            if self._wait_for(tree, _FIRST_POLL):
                return leaked, None
        return leaked, "part of its tree outlived SIGKILL, stuck in the kernel"

    def _explain(self, error: OSError) -> str:
        if isinstance(error, FileNotFoundError) and os.path.exists(self._launch.executable):
            return "its interpreter is missing: check the #! line, and that it has no CRLF ending"
        return f"it cannot be started ({error.strerror})"


class _Copies:
    """The copy that the supervisor is in. One that a run has not changed serves the next too."""

    def __init__(self, setup: Setup) -> None:
        self.run: ContainedRun | None = None  # the one under way, or else the next
        self._setup = setup
        self._folders: RealFolders | None = None

    def enter(self, plan: Contain) -> str | None:
        """Returns what went wrong, if anything."""
        # Imported here, since an uncontained run can start sooner without them.
        from tracer.runner.contained import ContainedRun
        from tracer.runner.follow import Follower, RealFolders
        from tracer.runner.namespace import Namespace

        self.leave()
        step, owner = "start inotify", self._setup.owner
        try:
            self._folders = self._folders or RealFolders()
            step = "make a namespace"
            namespace = Namespace(plan, owner)
            self.run = ContainedRun(namespace, owner, Follower(namespace, self._folders))
        except OSError as error:
            if isinstance(error.filename, bytes) and error.filename in plan.layers:
                step = f"mount an overlay on {plain(error.filename)}"
            return f"cannot {step} ({error.strerror})"
        return None

    def leave(self) -> None:
        if self.run:
            self.run.close()
            self.run.namespace.leave()
            self.run = None

    def close_run(self, is_last: bool) -> None:
        """Write the closing control, among the real files."""
        if self.run and not is_last and (following := self.run.next_run()):
            self.run = following
            with following.namespace.left():
                write_control(self._setup)
        else:
            self.leave()
            write_control(self._setup)


def listen_for_signals() -> int:
    """Returns a descriptor that gets a byte for each signal."""
    # Handlers rather than SIG_IGN, which a test would inherit.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    wakeup, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    return wakeup


def main() -> None:
    channel = socket.socket(fileno=0)
    setup = receive(channel)
    if not isinstance(setup, Setup):
        return
    become_subreaper()
    wakeup, copies = listen_for_signals(), _Copies(setup)
    while message := receive(channel):
        if isinstance(message, WriteControl):
            copies.leave()
            send(channel, Done(write_control(setup)))
        elif isinstance(message, Contain):
            send(channel, Done(copies.enter(message), bool(copies.run)))
        elif isinstance(message, Launch):
            ended = Supervision(message, setup, channel, wakeup, copies.run).run()
            # Without root there is no way back out of the namespace.
            is_last = ended.last or bool(copies.run and not copies.run.namespace.is_privileged)
            send(channel, Ended(ended.ending, is_last))
            copies.close_run(is_last)  # while the tracer drains
            send(channel, Done(None, bool(copies.run)))
            if copies.run and not message.call_log:
                copies.run.load_filter()  # while the tracer judges
    os._exit(0)  # Spares the tracer the wait for the interpreter's own shutdown.
