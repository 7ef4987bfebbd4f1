"""Start a test as its owner."""

import errno
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tracer.runner.output import Output
from tracer.runner.protocol import Launch
from tracer.system.owner import Owner
from tracer.system.paths import open_regular

_NICE = 10


def spawn(launch: Launch, owner: Owner, output: Output) -> subprocess.Popen[bytes]:
    def start(executable: bytes, argv: tuple[bytes, ...]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            argv,
            executable=executable,
            env=launch.environment,
            umask=launch.umask,
            stdin=subprocess.DEVNULL,
            stdout=output.stdout,
            stderr=output.stderr,
            start_new_session=True,
        )

    # As root: the caller's folder is handed on even if the owner could not have walked to it.
    os.chdir(launch.folder)
    with _passing_on(owner):
        try:
            return start(launch.executable, launch.argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in first_line(launch.executable):
                raise
        # Shells and cron run a script that has no #! line with sh.
        return start(b"/bin/sh", (b"sh", launch.executable, *launch.argv[1:]))


@contextmanager
def _passing_on(owner: Owner) -> Iterator[None]:
    """Take on what the child must inherit, which lets it start by vfork instead of fork.

    Root stays only as the saved user id, and exec discards that.
    """
    priority = os.getpriority(os.PRIO_PROCESS, 0)
    os.setpriority(os.PRIO_PROCESS, 0, max(priority, _NICE))
    os.setgroups(owner.groups)
    os.setresgid(owner.gid, owner.gid, 0)
    os.setresuid(owner.uid, owner.uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, priority)


def first_line(path: bytes) -> bytes:
    with suppress(OSError), open(open_regular(path), "rb") as file:
        return file.readline(256)
    return b""
