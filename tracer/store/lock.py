"""The pass lock. It belongs to an open file, so it can be tested without being taken."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.errors import Locked
from tracer.store.connection import explained, store_path
from tracer.store.entries import Snapshot
from tracer.system.owner import Owner
from tracer.system.paths import as_controller, open_regular
from tracer.text import plain, timestamp

_FLOCK = struct.Struct("hhqqi4x")
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def lock_path(folder: bytes) -> bytes:
    return os.path.join(folder, b"pass.lock")


def lock_holder(folder: bytes) -> int | None:
    """The pid of the pass that is running: 0 if it has not said yet, None if there is none."""
    path = lock_path(folder)
    try:
        with as_controller(path), open(open_regular(path), "rb") as file:
            if _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] == fcntl.F_UNLCK:
                return None
            text = file.read(20).strip()
    except OSError:
        return None
    return int(text) if text.isdigit() else 0


def refusal(folder: bytes, snapshot: Snapshot) -> Locked:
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
def pass_lock(folder: bytes, owner: Owner) -> Iterator[None]:
    with explained(store_path(folder)), owner.acting():
        descriptor = open_regular(lock_path(folder), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except (BlockingIOError, PermissionError):
            raise refusal(folder, Snapshot()) from None
        with explained(store_path(folder)):
            os.pwrite(descriptor, b"%-19d\n" % os.getpid(), 0)
        try:
            yield
        finally:
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)
