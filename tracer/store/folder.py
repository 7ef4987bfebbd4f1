"""The state folder: where it may be, which corpus it belongs to, and the locks in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from tracer.config.options import Binding
from tracer.errors import Failure, Locked, UsageError
from tracer.store.connection import OBSERVER_LOCK, store_path
from tracer.store.database import store_errors
from tracer.store.entries import Snapshot
from tracer.system.owner import Owner
from tracer.system.paths import (
    as_controller,
    controller,
    for_writing,
    is_locked,
    is_within,
    open_regular,
    take_lock,
    umask,
)
from tracer.text import plain, timestamp

_ANOTHER = "name another folder with --state"


def check_placement(state: bytes, watch: tuple[bytes, ...]) -> None:
    real = os.path.realpath(state)
    if any(is_within(real, os.path.realpath(folder)) for folder in watch):
        raise UsageError(f"the store {os.fsdecode(state)} is in a watched folder", _ANOTHER)


def check_binding(state: bytes, wanted: Binding, stored: Binding | None) -> None:
    if stored is None:
        return
    real = os.path.realpath
    for flag, was, now, same in (
        ("--tools", stored.tools, wanted.tools, real(stored.tools) == real(wanted.tools)),
        ("--watch", stored.watch, wanted.watch, real(stored.watch) == real(wanted.watch)),
        ("--match", stored.match, wanted.match, stored.match == wanted.match),
    ):
        if not same:
            raise UsageError(
                f"the store {os.fsdecode(state)} belongs to another corpus: "
                f"its {flag} is {os.fsdecode(was)}, not {os.fsdecode(now)}",
                "give this corpus its own store with --state",
            )


def prepare(folder: bytes, owner: Owner) -> None:
    """Create the folder, private to the owner."""
    if controller(folder) not in (0, owner.uid):
        raise Failure(
            f"another user than {owner.name} controls the path {os.fsdecode(folder)}",
            f"name the tools' owner with --user, or {_ANOTHER}",
        )
    # The owner must be able to pass through the folders above, whatever root's umask is.
    with umask(0o022), store_errors(store_path(folder)), for_writing(folder) as safe:
        os.makedirs(safe, 0o700, exist_ok=True)
        # A folder that holds anything is somebody's already, and keeps its owner and mode.
        if not os.listdir(safe) and os.stat(safe).st_uid == os.geteuid():
            os.chmod(safe, 0o700)
            os.chown(safe, owner.uid, owner.gid)


class Lock(Enum):
    """What only one process may do at a time, and the file that it holds meanwhile."""

    PASS = b"pass.lock"
    OBSERVER = OBSERVER_LOCK
    NOTIFY = b"notify.lock"


def lock_path(folder: bytes, lock: Lock = Lock.PASS) -> bytes:
    return os.path.join(folder, lock.value)


def lock_holder(folder: bytes, lock: Lock = Lock.PASS) -> int | None:
    """The holder's pid: 0 if it has not written that yet, None if there is none."""
    # An open file description lock, unlike flock, can be tested without being taken.
    path = lock_path(folder, lock)
    try:
        with as_controller(path), open(open_regular(path), "rb") as file:
            if not is_locked(file.fileno()):
                return None
            text = file.read(20).strip()
    except OSError:
        return None
    return int(text) if text.isdigit() else 0


def lock_refusal(folder: bytes, snapshot: Snapshot) -> Locked:
    pid = lock_holder(folder)
    who = f"pid {pid}" if pid else "just starting"
    if snapshot.passes and snapshot.passes[-1].pid == pid:
        who += f", since {timestamp(snapshot.passes[-1].sample.started)}"
    if running := [plain(name) for name, record in snapshot.records.items() if record.claimed]:
        who += f", now at {', '.join(running)}"
    return Locked(
        f"another pass ({who}) holds {os.fsdecode(lock_path(folder))}",
        "wait for it, or sweep tools by name, which needs no lock",
    )


@contextmanager
def try_lock(folder: bytes, owner: Owner, lock: Lock) -> Iterator[bool]:
    """Hold the lock if it is free, and say whether it was."""
    with store_errors(store_path(folder)), owner.acting():
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        descriptor = open_regular(lock_path(folder, lock), flags, 0o600)
    with open(descriptor, "r+b", buffering=0) as file:
        if is_held := take_lock(descriptor):
            with store_errors(store_path(folder)):
                file.write(b"%-19d\n" % os.getpid())
        try:
            yield is_held
        finally:
            if is_held:
                file.truncate(0)


@contextmanager
def pass_lock(folder: bytes, owner: Owner) -> Iterator[None]:
    with try_lock(folder, owner, Lock.PASS) as is_held:
        if not is_held:
            raise lock_refusal(folder, Snapshot())
        yield
