"""A supervisor of protected runs: it mounts a copy, starts a client's test there, and waits for it.

It never waits for the observer, which is only told of the run and judges it when it has time.
"""

import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tracer.containment.storage import require_free_space
from tracer.containment.traced_copy import mark_copy
from tracer.errors import Failure
from tracer.protect import messages
from tracer.protect.client import Client, peer_of
from tracer.protect.hooks.meshtrace_client import DECLINED, STARTED
from tracer.protect.request import Declined, Request, receive
from tracer.runner.contained import ContainedRun
from tracer.runner.follow import Follower, RealFolders
from tracer.runner.namespace import BIND, Namespace
from tracer.runner.protocol import Contain, Ended, Launch, Setup, send
from tracer.runner.supervisor import Supervision
from tracer.runner.tree import Tree
from tracer.system import libc
from tracer.system.paths import by_descriptor, folders_above, open_fd, remove_tree
from tracer.watch.fanotify import MarkGroup, open_group

# What a terminal or `timeout` sends to a whole process group. Any other is for the first process.
_GROUP_SIGNALS = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL),
    *(signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH),
}
_CALLERS = 8

# A command's file, argv and folder give its time limit, or None for no dry run. Raises Declined.
LimitOf = Callable[[bytes, tuple[bytes, ...], bytes], float | None]


class Service(NamedTuple):
    """What all the supervisors of one observer share."""

    folder: bytes
    setup: Setup
    grace: float
    limit_of: LimitOf


class Supervisor:
    """Serves one client at a time, in this process."""

    def __init__(self, service: Service, observer: socket.socket, wakeup: int) -> None:
        self._service, self._observer, self._wakeup = service, observer, wakeup
        self._folders: RealFolders | None = None
        self.is_spent = False  # It can serve no other client.

    def serve(self, connection: socket.socket) -> None:
        try:
            with ExitStack() as undo:
                self._run(connection, undo)
            return
        except (Declined, Failure) as error:
            why = str(error)
        except OSError as error:
            why = f"the service could not set it up ({error.strerror or error})"
        except subprocess.SubprocessError:
            why = "the service could not give the test its caller's limits"
        with suppress(OSError):
            messages.tell(self._observer, messages.Left(peer_of(connection)[0], why))
        with suppress(OSError):
            connection.send(DECLINED, socket.MSG_NOSIGNAL)

    def _run(self, connection: socket.socket, undo: ExitStack) -> None:
        service, owner = self._service, self._service.setup.owner
        client, inherited = Client(connection, owner, undo), undo.enter_context(ExitStack())
        request = receive(connection, inherited)
        _, executable, argv, environment = request.command
        folder = os.readlink(by_descriptor(request.folder))
        if (limit := service.limit_of(os.path.join(folder, executable), argv, folder)) is None:
            return
        plan, unjudged = self._plan(), undo.enter_context(ExitStack())
        os.mkdir(plan.folder, 0o700)
        unjudged.callback(remove_tree, plan.folder)
        contained = self._enter_copy(plan, client, request, undo)
        channel, theirs = socket.socketpair()
        undo.enter_context(channel)
        with theirs:
            self._tell_observer(theirs, plan, client)
        unjudged.pop_all()
        client.confirm()
        if any(os.path.exists(f + b"/.git") for top in plan.layers for f in folders_above(top)):
            # git stops looking for its repository at the edge of a filesystem, which the copy is.
            environment.setdefault(b"GIT_DISCOVERY_ACROSS_FILESYSTEM", b"1")
        launch = Launch(argv, executable, environment, folder, 0, limit, service.grace)
        try:
            with client.process_settings():
                pid = contained.start(lambda: client.start(request), launch)
                # At once: after a failure from here on, the client must not run the test again.
                client.answer(STARTED)
                self.is_spent = True
        finally:
            self.is_spent |= client.has_lowered_limits
        inherited.close()
        run = _ClientsRun(launch, service.setup, channel, self._wakeup, contained)
        ended = run.follow_for(client, pid)
        connection.close()
        send(channel, ended)
        self.is_spent = client.has_lowered_limits or ended.last

    def _plan(self) -> Contain:
        published = Path(os.fsdecode(self._service.folder + messages.PLAN)).read_bytes()
        plan = msgspec.msgpack.decode(published, type=Contain)
        require_free_space(plan.folder)
        return replace(plan, folder=b"%s/%d-%d" % (plan.folder, os.getpid(), time.monotonic_ns()))

    def _enter_copy(
        self, plan: Contain, client: Client, request: Request, undo: ExitStack
    ) -> ContainedRun:
        owner, folder = self._service.setup.owner, os.readlink(by_descriptor(request.folder))
        # Before the namespace is made, or relative paths would lead past the overlays.
        os.fchdir(request.folder)
        undo.callback(os.chdir, "/")
        self._folders = self._folders or RealFolders()
        namespace = Namespace(plan, owner)
        undo.callback(namespace.leave)
        follower = Follower(namespace, self._folders)
        contained = undo.enter_context(closing(ContainedRun(namespace, owner, follower)))
        if plan.layer_of(folder):
            with owner.acting():
                os.chdir(folder)
        # The hooks then find no dry-run flag, and leave nested tests in this copy.
        libc.mount(self._service.folder + b"/none", self._service.folder, None, BIND, None)
        if client.terminal:  # The test can't join the client's session.
            libc.mount(client.terminal, b"/dev/tty", None, BIND, None)
        return contained

    def _tell_observer(self, theirs: socket.socket, plan: Contain, client: Client) -> None:
        with ExitStack() as undo:
            tops = {
                layer: undo.enter_context(open_fd(layer, os.O_DIRECTORY)) for layer in plan.layers
            }
            at, descriptor = time.monotonic_ns(), open_group()
            mark_copy(undo.enter_context(closing(MarkGroup(descriptor, at))), plan, tops)
            handed = messages.Handed(os.getpid(), client.pid, at, plan, client.callers[:_CALLERS])
            messages.tell(self._observer, handed, [theirs.fileno(), descriptor, *tops.values()])


class _ClientsRun(Supervision):
    """A run whose first process has no time limit. What that leaves running has the usual one."""

    def follow_for(self, client: Client, pid: int) -> Ended:
        self._client = client
        os.setpriority(os.PRIO_PROCESS, 0, 0)  # The test must not borrow the service's priority.
        return self.follow(pid)

    def _await_root(self, tree: Tree) -> bool:
        assert self._contained
        client, listening = self._client, [self._client.connection.fileno()]
        while tree.reap() and tree.exit_code is None:
            if self._pause(math.inf, listening):
                return False
            for number in (signals := client.signals()):
                client.signal(-tree.root if number in _GROUP_SIGNALS else tree.root, number)
            if signal.SIGKILL in signals:
                listening = []
        self._contained.serve([])  # The caller's next command must find the test's locks free.
        assert tree.exit_code is not None
        client.answer(tree.exit_code.to_bytes(2, signed=True))
        return True
