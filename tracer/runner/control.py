"""The control: a write by the run itself that every witness must report."""

import os
from contextlib import suppress

from tracer.runner.protocol import Setup
from tracer.system.libc import set_process_name
from tracer.text import plain


def plant(setup: Setup) -> str | None:
    """Write each control file as the owner, and say what went wrong, if anything."""
    # eBPF enrols a supervisor by this event, and the connector takes it as its control.
    set_process_name(b"meshtrace")
    error = None
    with setup.owner.acting():
        for path in setup.controls:
            try:
                _write(path)
            except OSError as cause:
                folder = plain(os.path.dirname(path))
                error = f"{setup.owner.name} cannot write in {folder} ({cause.strerror})"
    return error


def remove(setup: Setup) -> None:
    with setup.owner.acting():
        for path in setup.controls:
            with suppress(OSError):
                os.unlink(path)


def _write(path: bytes) -> None:
    try:
        descriptor = _open_own(path)
    except OSError:
        # A link, a pipe or another user's leftover stands in its place.
        with suppress(FileNotFoundError):
            os.unlink(path)
        descriptor = _open_own(path)
    try:
        os.write(descriptor, b"\n")
    finally:
        os.close(descriptor)


def _open_own(path: bytes) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if os.fstat(descriptor).st_nlink > 1:
        os.close(descriptor)
        raise FileExistsError(0, "Is a hard link")
    return descriptor
