"""Whether someone may have changed a file's times with no report of it queued yet."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tracer.system.paths import open_regular
from tracer.system.processes import all_pids

_SHARED_AND_WRITABLE = re.compile(rb"^0*(\w+)-0*(\w+) .w.s \w+ \S+ (\d+) ", re.MULTILINE)


def await_setters(path: bytes) -> None:
    """A call that sets times reports that under the inode's lock, which this seek waits for."""
    with suppress(OSError), open(open_regular(path), "rb", buffering=0) as file:
        file.seek(0, os.SEEK_DATA)


def mapped_for_writing(inodes: dict[int, bytes]) -> set[bytes]:
    """Which of these files some process could store to. A store is never reported."""
    found = set()
    for pid in all_pids():
        with suppress(OSError):
            maps = Path(f"/proc/{pid}/maps").read_bytes()
            for start, end, inode in _SHARED_AND_WRITABLE.findall(maps):
                path = inodes.get(int(inode))
                if path and os.path.samefile(path, b"/proc/%d/map_files/%s-%s" % (pid, start, end)):
                    found.add(path)
    return found
