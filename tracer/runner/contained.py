"""A contained run, as its supervisor serves it: the system calls on which the copy has a bearing.

A seccomp filter pauses each such call until it has been looked at here. Processes outside the run
pay nothing.
"""

import errno
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from tracer import limits
from tracer.events import Action
from tracer.results import Containment
from tracer.runner import attempts, calls, locks, tmux
from tracer.runner.follow import Follower
from tracer.runner.moves import Moves
from tracer.runner.namespace import Namespace
from tracer.runner.protocol import Launch
from tracer.system import libc, processes
from tracer.system.owner import Owner
from tracer.system.paths import folders_above, is_within, lstat_or_none
from tracer.system.seccomp import Call, Listener, Rule, compile_filter
from tracer.text import plain

# Where each call has its paths: the index of a folder's descriptor, and that of a string.
_Place = tuple[int | None, int]
_PLAIN, _AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_MOVING = {"rename": _PLAIN, "link": _PLAIN, "renameat": _AT, "renameat2": _AT, "linkat": _AT}
_REMOVING = {"unlink": (None, 0), "rmdir": (None, 0), "unlinkat": (0, 1)}
_CREATING = {
    **dict.fromkeys(("mkdir", "mknod"), (None, 0)),
    **dict.fromkeys(("mkdirat", "mknodat"), (0, 1)),
    "symlink": (None, 1),
    "symlinkat": (1, 2),
}
# These give the run its own file, as opening it for writing does.
_COPYING = {
    **dict.fromkeys(("chmod", "chown", "truncate", "utime", "utimes"), (None, 0)),
    **dict.fromkeys(("setxattr", "removexattr"), (None, 0)),
    **dict.fromkeys(("fchmodat", "fchmodat2", "fchownat", "futimesat", "utimensat"), (0, 1)),
}
_COPYING_UNFOLLOWED = ("lchown", "lsetxattr", "lremovexattr")
_COPYING_OPENED = ("fchmod", "fchown", "fsetxattr", "fremovexattr")
_MOUNTING = {"mount": (None, 1), "umount2": (None, 0), "move_mount": (2, 3)}
_OPENING = {"creat": (None, 0), "open": (None, 0), "openat": (0, 1), "openat2": (0, 1)}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _flags_place(name: str) -> int:
    """The index of an opening call's flags, which follow its path."""
    return _OPENING[name][1] + 1


def _opens_with(*flags: int) -> list[Rule]:
    names = ("open", "openat")
    return [Rule(name, ((_flags_place(name), flag, flag),)) for name in names for flag in flags]


_RULES = (
    *map(Rule, (*_MOVING, *_REMOVING, *_CREATING, *_MOUNTING, "creat", "openat2")),
    *map(Rule, (*_COPYING, *_COPYING_UNFOLLOWED, *_COPYING_OPENED)),
    *_opens_with(os.O_WRONLY, os.O_RDWR, os.O_CREAT),
    *locks.RULES,
    *tmux.RULES,
)
# Where no walk has found the links that lead out of the watch, these show the run following one.
_ENTERING_RULES = (Rule("chdir"), *_opens_with(os.O_DIRECTORY))
_NOT_STORAGE = (b"/dev/pts/", b"/proc/", b"/sys/")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_CLONE_FS, _RENAME_NOREPLACE = 0x200, 0x1
_LOCK_POLL_SECONDS, _START_POLL_SECONDS = 0.002, 0.0005

Child = TypeVar("Child")


def prepare() -> None:
    """Compile the filter now, for the supervisors that will be forked from this process."""
    with suppress(OSError):
        compile_filter(_RULES)


class ContainedRun:
    """One run in a copy, from the mounts to what it could not do there."""

    def __init__(self, namespace: Namespace, owner: Owner, follower: Follower) -> None:
        self.namespace, self._owner = namespace, owner
        self._follower, self._moves = follower, Moves(namespace)
        self._tmux = tmux.TmuxServers(namespace, owner)
        self._attempts = None if namespace.plan.is_traced else attempts.AttemptLog()
        self._log: calls.CallLog | None = None
        self._starter: threading.Thread | None = None
        self._to_start: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._listener: Listener | None = None
        self._locks: locks.Locks | None = None
        self._problems: dict[str, None] = {}
        self._opened: dict[bytes, bool] = {}  # for writing; True if ever for nothing else
        # Files in the upper layer whose next open for writing alone can tell nothing new.
        self._reopened: set[bytes] = set()
        self._removed: dict[bytes, int | None] = {}  # with the real file's inode at the time
        # Each watched path that a call has been about, with its place in that order from 1.
        self._named: dict[bytes, int] = {}
        self._differs_from: dict[bytes, int] = {}  # by path: how many had been named by then

    def close(self) -> None:
        """End the filter and the locks. The namespace stays."""
        if self._starter:
            self._to_start.put(lambda: None)
            self._starter.join()
        if self._listener and self._locks:
            self._locks.close()
            self._listener.close()
        self._starter = self._listener = self._locks = None

    def next_run(self) -> "ContainedRun | None":
        """End this run, and set up another in the same copy if that is still as good as new."""
        self.close()
        namespace, follower = self.namespace, self._follower
        with suppress(OSError):
            if namespace.plan.is_traced and follower.is_as_new() and namespace.renew():
                return ContainedRun(namespace, self._owner, follower)
        return None

    def load_filter(self) -> threading.Thread:
        """Put the filter on a new thread, for `start` to use. This one must stay unfiltered."""

        def in_thread() -> None:
            # Or the supervisor could not leave the namespace until this thread was quite gone.
            libc.unshare(_CLONE_FS)
            self._install_filter()
            self._to_start.get()()

        # A daemon, or a supervisor that crashed would wait for it, and never close its channel.
        (thread := threading.Thread(target=in_thread, daemon=True)).start()
        self._starter = thread
        return thread

    def start(self, spawn: Callable[[], Child], launch: Launch) -> Child:
        """Call `spawn` under the filter."""
        outcome: list[Child | Exception] = []

        def call() -> None:
            try:
                outcome.append(spawn())
            except Exception as error:
                outcome.append(error)

        self._follower.catch_up()
        if launch.call_log:
            self.close()  # A filter that was loaded ahead pauses too few calls.
            self._log = calls.CallLog(launch.call_log, self._owner)
        # Up to Python 3.11.4 vfork holds the GIL until the exec, which the log has paused.
        subprocess._USE_VFORK = not self._log  # type: ignore[misc]
        self._to_start.put(call)
        thread, self._starter = self._starter or self.load_filter(), None
        early = self._let_it_start(thread, launch, self._log) if self._log else None
        thread.join()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        if early and self._listener and self._locks:
            self._handle(early, self._listener, self._locks)
        return outcome[0]

    def _let_it_start(
        self, thread: threading.Thread, launch: Launch, log: calls.CallLog
    ) -> Call | None:
        """Answer the exec that starts the test. Returns the test's first call, if that came too."""
        while thread.is_alive():
            listener = self._listener
            select.select([listener.descriptor] if listener else [], [], [], _START_POLL_SECONDS)
            if listener and (call := listener.receive()):
                if processes.argv_of(call.thread) != processes.argv_of(os.getpid()):
                    return call
                log.note_start(call.thread, launch.executable, launch.argv)
                listener.answer(call)
        return None

    def wake_on(self) -> tuple[list[int], float]:
        """The descriptors to wait on, and the latest time by which to call `serve`."""
        now, descriptors = time.monotonic(), [self._listener.descriptor] if self._listener else []
        is_polling = self._locks and self._locks.needs_polling
        deadline = now + _LOCK_POLL_SECONDS if is_polling else self.namespace.next_size_check
        if now < self._follower.rests_until:
            return descriptors, min(deadline, self._follower.rests_until)
        return [*descriptors, self._follower.descriptor], deadline

    def serve(self, ready: list[int]) -> None:
        call = self._listener.receive() if self._listener else None
        # So that the call finds whatever other programs did before it was made.
        if call or self._follower.descriptor in ready:
            self._follower.catch_up()
        self._follower.refresh_unwatched()
        if not self._listener or not self._locks:
            return
        if call:
            for path in self._follower.stale_so_far:
                self._differs_from.setdefault(path, len(self._named))
            self._handle(call, self._listener, self._locks)
        for waiting, error in self._locks.poll():
            self._follower.catch_up()  # with what the lock's last holder did
            self._listener.answer(waiting, error)

    def result(self) -> Containment:
        if self._log:
            self._log.write()
        stale, refused = self._follower.stale(), self._moves.refused()
        refused |= self._locks.refused if self._locks else set()
        tried = self._attempts.result() if self._attempts else None
        for path in (*self._opened, *(tried.changing if tried else ())):
            if not self.namespace.read_only.isdisjoint((path, self.namespace.plan.layer_of(path))):
                refused.add(path)
        return Containment(
            after_difference=self._named_after(refused | stale),
            refused=frozenset(refused),
            stale=frozenset(stale),
            opened=self._opened,
            sizes=self._follower.sizes(),
            problems=(*self._problems, *filter(None, [self._follower.problem])),
            attempts=tried,
        )

    def _named_after(self, differing: set[bytes]) -> frozenset[bytes]:
        """The paths that the run first named after its copy had made a difference."""
        starts = (self._differs_from.get(at, self._named.get(at, 0)) for at in differing)
        later = [*self._named][min(starts, default=len(self._named)) :]
        # mv answers a refused move of a folder by copying its files: that is still the same move.
        return frozenset(path for path in later if differing.isdisjoint(folders_above(path)))

    def _install_filter(self) -> None:
        rules = _RULES + attempts.RULES * bool(self._attempts) + calls.RULES * bool(self._log)
        if self.namespace.plan.walked is not None:
            rules += _ENTERING_RULES
        try:
            self._listener = Listener(rules)
        except OSError as error:
            problem = (
                f"no seccomp listener could be installed ({error.strerror or error}), so calls "
                "that fail in the copy were unseen; a run inside a contained run cannot have one"
            )
            self._problems[problem] = None
        else:
            self._locks = locks.Locks(self.namespace, self._owner, self._listener)

    def _handle(self, call: Call, listener: Listener, held: locks.Locks) -> None:
        is_done = False
        if self._log:
            self._log.note(call)
        try:
            if call.name in ("flock", "fcntl"):
                if (path := self._locked_file(call)) and held.take(call, path):
                    return
            else:
                is_done = self._examine(call)
        except (OSError, OverflowError) as error:
            # A bad argument, or a caller that has gone, is for the kernel to deal with.
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                self._problems[f"one of its calls could not be examined ({error.strerror})"] = None
        listener.answer(call, 0 if is_done else None)

    def _locked_file(self, call: Call) -> bytes | None:
        """The path of the file to be locked, if it stands for a real one."""
        path = os.readlink(link := processes.descriptor_link(call.thread, call.arguments[0]))
        if path.endswith(b"-shm"):  # SQLite locks it to read, and may read nothing else.
            self._follower.note_read(path.removesuffix(b"-shm") + b"-wal")
        if not self.namespace.is_private(path):
            return None
        self._note_named(path)
        real = lstat_or_none(self.namespace.real(path))
        if real and os.path.samestat(real, os.stat(link)):  # an inherited descriptor
            return None
        return None if self._removed.get(path, 0) == self._real_inode(path) else path

    def _examine(self, call: Call) -> bool:
        """True if the call is to succeed without going on."""
        name = call.name
        if name in _OPENING:
            self._note_open(call)
            return False
        self._reopened.clear()
        if name in _COPYING or name in _COPYING_OPENED or name in _COPYING_UNFOLLOWED:
            self._note_attributes(call)
        elif name == "chdir":
            self._note_entry(call, (None, 0))
        elif name in _REMOVING:
            self._note_removal(path := _path_in(call, *_REMOVING[name]))
            if os.path.lexists(path):
                self._note_attempt(call, _REMOVING[name], path, Action.DELETE)
            return not self._moves.may_remove(path)
        elif name in _CREATING:
            self._moves.note_creation(path := _path_in(call, *_CREATING[name]))
            if not os.path.lexists(path):
                self._note_attempt(call, _CREATING[name], path, Action.CREATE)
        elif name in _MOVING:
            self._note_move(call)
        elif name in _MOUNTING:
            self._note_mount(call)
        elif name == "bind":
            return self._tmux.bind(call)
        elif name == "connect":
            if self.namespace.plan.walked is not None:
                self._share_special(tmux.socket_path(call))
            return self._tmux.connect(call)
        elif self._attempts and name in attempts.CALLS:
            self._attempts.note(call)
        return False

    def _note_attributes(self, call: Call) -> None:
        """Note the file whose mode, owner, size or times the call sets."""
        place = _COPYING.get(call.name)
        if call.name in _COPYING_UNFOLLOWED:
            if os.path.islink(path := _path_in(call, None, 0)):
                return
        elif place and call.arguments[place[1]]:
            if os.path.lexists(path := os.path.realpath(_path_in(call, *place))):
                self._note_attempt(call, place, path, Action.METADATA)
        else:  # With no path, utimensat means its descriptor.
            path = os.readlink(processes.descriptor_link(call.thread, call.arguments[0]))
        self._note_copying(path)
        if self._attempts and attempts.sets_mtime(call):
            self._attempts.note_timed(path)
            if self._log and self.namespace.is_private(path):
                self._log.note_change(call, path, Action.TOUCH)

    def _note_entry(self, call: Call, place: _Place) -> None:
        """The run enters or opens a folder, and may then use names that start there."""
        if not self._attempts:
            return
        text, plan = _text_in(call, place[1]), self.namespace.plan
        if plan.layer_of(name := _as_named(call, *place, text)):
            folder = os.path.realpath(_path_in(call, *place, text))
            if not plan.layer_of(folder) and not self._attempts.note_linked(folder, name):
                self._problems["it entered too many folders through links"] = None

    def _note_open(self, call: Call) -> None:
        folder, string = _OPENING[call.name]
        flags = _flags_of(call)
        if not flags & _WRITING_FLAGS:
            self._note_entry(call, (folder, string))
            return
        text = _text_in(call, string)
        if text in (b"/dev/null", b"/dev/tty"):  # bash tries the second whenever it starts
            return
        path, access = _path_in(call, folder, string, text), flags & os.O_ACCMODE
        path = os.path.realpath(path) if os.path.islink(path) else path
        if access == os.O_WRONLY and path in self._reopened:
            return
        self._share_special(path)
        self._moves.note_creation(path)
        is_change = access != os.O_RDONLY or not os.path.lexists(path)
        if is_change:
            self._note_attempt(call, (folder, string), path, Action.OPEN_WRITABLE)
        if is_change and self.namespace.plan.layer_of(path):
            if len(self._opened) < limits.FILE_USES:
                self._opened[path] = self._opened.get(path) or access == os.O_WRONLY
            if self.namespace.is_private(path) and not os.path.isdir(path):
                is_repeat = self._follower.note_change(path, reads_too=access == os.O_RDWR)
                # A removal that has been examined may have yet to happen.
                is_settled = is_repeat and path not in self._removed
                if is_settled and access == os.O_WRONLY and not self._log:
                    self._reopened.add(path)

    def _note_move(self, call: Call) -> None:
        source, target = (_path_in(call, *place) for place in _MOVING[call.name])
        is_link = call.name.startswith("link")
        is_careful = call.name == "renameat2" and call.arguments[4] & _RENAME_NOREPLACE
        self._moves.note_move(
            source, target, is_link=is_link, may_replace=not (is_link or is_careful)
        )
        for path in (source, target):
            self._note_named(path)
        for path in filter(self._named.__contains__, (source, target)):
            self._differs_from.setdefault(path, len(self._named))
        if self._attempts:
            self._attempts.note_writable(source)
        if is_link:
            self._note_copying(source)
        else:
            self._note_removal(source)
            self._note_removal(target)
        if os.path.lexists(source):
            old, new = _MOVING[call.name]
            if not is_link:
                self._note_attempt(call, old, source, Action.MOVE_OUT)
            self._note_attempt(call, new, target, Action.CREATE if is_link else Action.MOVE_IN)

    def _note_named(self, path: bytes) -> None:
        if len(self._named) < limits.FILE_USES and self.namespace.plan.layer_of(path):
            self._named.setdefault(path, len(self._named) + 1)

    def _note_attempt(self, call: Call, place: _Place, path: bytes, action: Action) -> None:
        """The call is about to change that real path. Only an untraced run needs the details."""
        self._note_named(path)
        if not self._attempts or path.startswith(_NOT_STORAGE):
            return
        plan = self.namespace.plan
        if self.namespace.is_private(path):
            self._attempts.note_change(path)
            if self._log:
                self._log.note_change(call, path, action)
        # No walk has found the links that lead out of the watch.
        elif plan.walked is not None:
            name = self._attempts.through_link(_as_named(call, *place))
            if plan.layer_of(name):
                self._attempts.note_bypass(path, name)

    def _share_special(self, path: bytes) -> None:
        """Bind a socket or FIFO that no walk has found."""
        plan = self.namespace.plan
        is_unwalked = path and not plan.is_walked(path) and self.namespace.is_private(path)
        if is_unwalked and not os.path.lexists(plan.upper_of(path)):
            self.namespace.share_if_due(path)

    def _note_copying(self, path: bytes) -> None:
        path = os.path.realpath(path) if os.path.islink(path) else path
        if self.namespace.is_private(path) and os.path.isfile(path):
            self._follower.note_change(path)

    def _note_mount(self, call: Call) -> None:
        """A mount on the copy hides files from it, unless the test has its own namespace."""
        point = os.path.realpath(_path_in(call, *_MOUNTING[call.name]))
        layers = self.namespace.plan.layers
        is_watched = any(is_within(point, top) or is_within(top, point) for top in layers)
        if is_watched and os.path.samefile(b"/proc/%d/ns/mnt" % call.thread, b"/proc/self/ns/mnt"):
            self._problems[f"it mounted or unmounted something on {plain(point)}"] = None

    def _note_removal(self, path: bytes) -> None:
        if self.namespace.is_private(path):
            self._follower.note_change(path)
            if len(self._removed) < limits.FILE_USES:
                self._removed[path] = self._real_inode(path)

    def _real_inode(self, path: bytes) -> int | None:
        status = lstat_or_none(self.namespace.real(path))
        return status.st_ino if status else None


def _flags_of(call: Call) -> int:
    """The flags of a call that opens a file."""
    if call.name == "creat":
        return os.O_WRONLY | os.O_CREAT
    argument = call.arguments[_flags_place(call.name)]
    if call.name == "openat2":  # They come first in its struct open_how.
        return int.from_bytes(processes.read_memory(call.thread, argument, 8), sys.byteorder)
    return argument


def _text_in(call: Call, string: int) -> bytes:
    return processes.read_string(call.thread, call.arguments[string])


def _as_named(call: Call, folder: int | None, string: int, text: bytes = b"") -> bytes:
    """The path that those arguments name, without following any link in it."""
    start = _path_in(call, folder, string, b".")
    return os.path.normpath(os.path.join(start, text or _text_in(call, string)))


def _path_in(call: Call, folder: int | None, string: int, text: bytes = b"") -> bytes:
    """The path that those arguments name. Its last part is not followed."""
    descriptor = None if folder is None else call.arguments[folder]
    return processes.resolved_for(call.thread, descriptor, text or _text_in(call, string))
