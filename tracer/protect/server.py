"""The service's listener: a process beside the observer that gives each client a supervisor."""

import gc
import os
import resource
import select
import signal
import socket
import time
import traceback
from collections.abc import Callable, Set
from contextlib import suppress

import msgspec

from tracer import limits
from tracer.errors import Failure, os_errors
from tracer.protect import messages
from tracer.protect.client import peer_of
from tracer.protect.supervisor import Service, Supervisor
from tracer.runner import contained
from tracer.runner.protocol import SUPERVISOR_NAME, Contain
from tracer.runner.supervisor import listen_for_signals
from tracer.system import libc, processes
from tracer.system.paths import remove_tree, replace_file, umask
from tracer.text import plain

# Setting runs up comes before running them, so that a burst of tests doesn't outwait its clients.
_NICENESS = -15
_SPARE_SUPERVISORS, _SPARE_MILLISECONDS = 2, 2000
_REFRESH_SECONDS = 60.0
_SO_SNDBUFFORCE, _QUEUE_BYTES = 32, 16 * limits.MIB


class Server:
    """The observer's end. It forks, so it must be made before any thread or database is opened."""

    def __init__(self, service: Service, refresh: Callable[[], object]) -> None:
        """`refresh` brings what `service.limit_of` knows of the tools up to date."""
        self._folder = service.folder
        self._plan: Contain | None = None
        self._words: Set[bytes] = frozenset()
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.supervisors, observer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with observer, self._listen(service) as listener:
            observer.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _QUEUE_BYTES)
            for each in (self.supervisors, observer, listener):
                each.setblocking(False)
            listening = _Listener(service, refresh, listener, observer)
            self._pid = _fork(listening.run, keep=(listener, observer))

    def close(self) -> None:
        self.stop_accepting()
        self.supervisors.close()
        with suppress(ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def stop_accepting(self) -> None:
        remove_tree(self._folder)

    def check(self) -> None:
        if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            raise Failure("the process that serves `protect` has died", "start the observer again")

    def set_plan(self, plan: Contain) -> None:
        if plan != self._plan:
            replace_file(self._folder + messages.PLAN, msgspec.msgpack.encode(plan), 0o600)
            self._plan = plan

    def set_words(self, words: Set[bytes]) -> None:
        """The hooks start a client only for a script whose first argument is one of these."""
        words = {word for word in words if b"/" not in word and len(word) < 256} - {
            b"",
            b".",
            b"..",
        }
        for word in words ^ self._words:
            if word in words:
                os.mknod(self._folder + b"/words/" + word)
            else:
                os.unlink(self._folder + b"/words/" + word)
        self._words = words

    def _listen(self, service: Service) -> socket.socket:
        path, listener = self._folder + b"/socket", socket.socket(socket.AF_UNIX)
        cause = f"the socket for `protect` cannot be made in {plain(self._folder)}"
        with os_errors(cause, "make /run writable"), umask(0o022):
            remove_tree(self._folder)
            for name in (b"/words", b"/none"):
                os.makedirs(self._folder + name)
            listener.bind(path)
            os.chown(path, service.setup.owner.uid, -1)
            os.chmod(path, 0o600)
            listener.listen(limits.PROTECTED_RUNS)
        return listener


class _Listener:
    """Accepts clients. Supervisors are kept between runs, since each has walked the folders."""

    def __init__(
        self,
        service: Service,
        refresh: Callable[[], object],
        listener: socket.socket,
        observer: socket.socket,
    ) -> None:
        self._service, self._refresh, self._refresh_at = service, refresh, 0.0
        self._listener, self._observer, self._observer_pid = listener, observer, os.getpid()
        self._supervisors: dict[int, tuple[socket.socket, int]] = {}  # by descriptor, with the pid
        self._idle: list[socket.socket] = []

    def run(self) -> None:
        os.setsid()
        os.chdir("/")
        libc.set_process_name(b"meshtrace-serve")
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
            signal.signal(number, signal.SIG_DFL)
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
        with suppress(OSError):  # Or each test could read the keys of whoever started the service.
            libc.leave_session_keyring()
        contained.prepare()
        self._poll = select.poll()
        for each in (self._listener, self._observer):
            self._poll.register(each, select.POLLIN)
        while True:
            has_spare = len(self._idle) > _SPARE_SUPERVISORS
            ready = dict(self._poll.poll(_SPARE_MILLISECONDS if has_spare else None))
            if self._observer.fileno() in ready:
                return
            for descriptor in ready.keys() & self._supervisors.keys():
                self._hear_from(descriptor)
            if self._listener.fileno() in ready:
                with suppress(OSError), self._listener.accept()[0] as connection:
                    self._admit(connection)
            while not ready and len(self._idle) > _SPARE_SUPERVISORS:
                self._idle.pop(0).shutdown(socket.SHUT_WR)

    def _hear_from(self, descriptor: int) -> None:
        """A supervisor is free again, or has exited."""
        channel, pid = self._supervisors[descriptor]
        with suppress(OSError):
            if channel.recv(1):
                self._idle.append(channel)
                return
        self._poll.unregister(descriptor)
        del self._supervisors[descriptor]
        self._idle = [each for each in self._idle if each is not channel]
        channel.close()
        os.waitpid(pid, 0)

    def _admit(self, connection: socket.socket) -> None:
        """A connection that is closed unanswered makes its client run the test itself."""
        pid, uid, _ = peer_of(connection)
        observer = processes.stat_of(self._observer_pid)
        # A killed observer keeps its sockets open for a while, as the kernel detaches its probes.
        if uid != self._service.setup.owner.uid or not observer or observer.is_exiting:
            return
        if observer.state == b"T":
            messages.tell(self._observer, messages.Left(pid, "the service was stopped by a signal"))
        elif self._idle or len(self._supervisors) < limits.PROTECTED_RUNS:
            channel = self._idle.pop() if self._idle else self._add_supervisor()
            socket.send_fds(channel, [b"."], [connection.fileno()])
        else:
            why = f"over {limits.PROTECTED_RUNS:,} protected runs were under way"
            messages.tell(self._observer, messages.Left(pid, why))

    def _add_supervisor(self) -> socket.socket:
        if time.monotonic() > self._refresh_at:
            self._refresh()
            self._refresh_at = time.monotonic() + _REFRESH_SECONDS
        channel, theirs = socket.socketpair()
        with theirs:
            pid = _fork(lambda: self._supervise(theirs), keep=(theirs, self._observer))
        self._supervisors[channel.fileno()] = channel, pid
        self._poll.register(channel, select.POLLIN)
        return channel

    def _supervise(self, listener: socket.socket) -> None:
        libc.set_process_name(SUPERVISOR_NAME)
        libc.become_subreaper()
        supervisor = Supervisor(self._service, self._observer, listen_for_signals())
        while descriptors := socket.recv_fds(listener, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)
            with socket.socket(fileno=descriptors[0]) as connection:
                supervisor.serve(connection)
            if supervisor.is_spent:
                return
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
            with suppress(OSError):
                listener.send(b".")


def _fork(function: Callable[[], None], keep: tuple[socket.socket, ...]) -> int:
    """Run a function in a new process that has only those descriptors, and the standard three."""
    gc.freeze()  # A collection would touch, and so copy, every page that the two share.
    if pid := os.fork():
        return pid
    try:
        kept = sorted(each.fileno() for each in keep)
        for below, above in zip([2, *kept], [*kept, 2**31 - 1], strict=True):
            os.closerange(below + 1, above)
        function()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
