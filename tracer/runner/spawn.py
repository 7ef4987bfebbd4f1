"""What a supervisor does as the owner: start a test, and write the control."""

import errno
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tracer.runner.output import Output
from tracer.runner.protocol import SUPERVISOR_NAME, Launch, Setup
from tracer.system.libc import is_privileged, set_ids, set_process_name
from tracer.system.owner import Owner
from tracer.system.paths import first_line, open_fd
from tracer.text import plain

_NICE = 10
# Opened once, since under the seccomp filter that call would wait for the supervisor itself.
_NULL = os.open(os.devnull, os.O_RDWR)


def spawn(
    launch: Launch, setup: Setup, output: Output, is_contained: bool
) -> subprocess.Popen[bytes]:
    def start(executable: bytes, argv: tuple[bytes, ...]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            argv,
            executable=executable,
            env=launch.environment,
            umask=launch.umask,
            stdin=setup.stdin or _NULL,
            stdout=output.stdout,
            stderr=output.stderr,
            start_new_session=True,
        )

    # As root: the caller's folder is handed on even if the owner could not have walked to it.
    # By its path if contained, since a descriptor would lead back out of the namespace.
    _enter(os.path.realpath(launch.folder) if is_contained else launch.folder)
    with _child_credentials(setup.owner):
        try:
            return start(launch.executable, launch.argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in first_line(launch.executable):
                raise
        # Shells and cron run a script that has no #! line with sh.
        return start(b"/bin/sh", (b"sh", launch.executable, *launch.argv[1:]))


def _enter(path: bytes) -> None:
    """Change folder without chdir, which under the filter would wait for the supervisor itself."""
    with open_fd(path, os.O_PATH) as folder:
        os.fchdir(folder)


@contextmanager
def _child_credentials(owner: Owner) -> Iterator[None]:
    """Take the owner's ids and a low priority for the child to inherit, so that vfork works.

    Root stays only in the saved ids, and exec discards those.
    """
    priority = os.getpriority(os.PRIO_PROCESS, 0)
    os.setpriority(os.PRIO_PROCESS, 0, max(priority, _NICE))
    if not is_privileged():
        yield
        return
    set_ids(owner.uid, owner.gid, owner.groups, also="real")
    try:
        yield
    finally:
        set_ids(0, 0, (), also="real")
        _enter(b"/")  # or its filesystem would stay busy
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, priority)


def write_control(setup: Setup, name: bytes = SUPERVISOR_NAME) -> str | None:
    """Write a file that every source must report. Returns what went wrong, if anything.

    The file has no name (O_TMPFILE), so no test can see it and its folder's mtime stays as it was.
    """
    # eBPF registers a supervisor by this event, and the connector takes it as its control.
    set_process_name(name)
    error = None
    with setup.owner.acting():
        for folder in setup.control_folders:
            try:
                with tempfile.TemporaryFile(
                    buffering=0, prefix=b".meshtrace-", dir=os.path.join(folder, b"")
                ) as file:
                    file.write(b"\n")
            except OSError as cause:
                error = f"{setup.owner.name} cannot write in {plain(folder)} ({cause.strerror})"
    return error
