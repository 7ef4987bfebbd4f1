"""A stand-in for a folder that has a mount below it, where a run has no root.

The kernel lets no user namespace use such a folder as an overlay's lower layer, since that would
show what the mount covers. So the overlay gets a copy of the folder's own entries, and each folder
in it gets an overlay of its own.
"""

import os
import shutil
import stat
from contextlib import suppress
from typing import NamedTuple

from tracer import limits


class LeftOut(NamedTuple):
    """The entries that have only a placeholder, on which the real file must be bound."""

    special: list[bytes]
    read_only: list[bytes]  # too large to copy, or another user's


def copy_entries(real: bytes, skeleton: bytes) -> LeftOut:
    """Raises OSError."""
    os.mkdir(skeleton, 0o700)
    left_out, room = LeftOut([], []), limits.SKELETON_BYTES
    found = []
    for name in os.listdir(real):
        with suppress(OSError):  # It has gone, or is a mount that does not answer.
            found.append((name, os.lstat(real + b"/" + name)))
    for name, status in sorted(found, key=lambda each: each[1].st_size):
        source, target = real + b"/" + name, skeleton + b"/" + name
        is_regular = stat.S_ISREG(status.st_mode)
        is_small_own = is_regular and status.st_uid == os.geteuid() and status.st_size <= room
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(target)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(source), target)
            elif is_small_own and os.access(source, os.R_OK):
                shutil.copy2(source, target)
                room -= status.st_size
            else:
                os.mknod(target)
                (left_out.read_only if is_regular else left_out.special).append(name)
    return left_out
