"""The namespaces of a command without root, and its mounts over sudo and for a missing folder.

Nothing that is mounted here can be seen by the rest of the machine.
"""

import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tracer.errors import Failure, os_errors
from tracer.runner.namespace import BIND, DETACH, RECURSIVE, enter_namespaces, pinned
from tracer.system import libc
from tracer.system.owner import Owner
from tracer.system.paths import folders_above
from tracer.text import command_line, plain

USE_ROOT = "run it with sudo"
_WAYS_TO_ROOT = (b"sudo", b"su", b"doas", b"pkexec")
_REFUSAL = b'#!/bin/sh\necho "$0 cannot work under meshtrace without root" >&2\nexit 1\n'
# Each file, the value with which it refuses, and the value with which it allows.
_SETTINGS = (
    ("user/max_user_namespaces", "0", "10000"),
    ("kernel/unprivileged_userns_clone", "0", "1"),
    ("kernel/apparmor_restrict_unprivileged_userns", "1", "0"),
)


def enter_own_namespaces(is_root: bool) -> None:
    """Without root, this process can then mount, and read whatever a run leaves in its copy."""
    try:
        enter_namespaces(is_root)
    except OSError as error:
        if is_root:
            raise Failure(
                f"root cannot make a mount namespace here ({error.strerror})",
                "create the watched folder, and start a container with --privileged",
            ) from None
        raise namespace_refusal(error.strerror or "") from None


def namespace_refusal(words: str) -> Failure:
    """`words` are the system's own for the step that failed."""
    what = f"running without root needs a user namespace, which was refused ({words})"
    for name, refusing, allowing in _SETTINGS:
        with suppress(OSError), open(f"/proc/sys/{name}") as file:
            if file.read().strip() == refusing:
                setting = name.replace("/", ".")
                return Failure(
                    f"{what}, because {setting} is {refusing}",
                    f"run `sudo sysctl {setting}={allowing}`, or {_with_sudo()}",
                )
    if words == os.strerror(errno.ENOSPC):
        hint = f"raise user.max_user_namespaces with sysctl, or run {_with_sudo()}"
        return Failure(f"{what}, because there are too many", hint)
    return Failure(
        f"{what}, probably by AppArmor, a seccomp filter or a chroot",
        f"run {_with_sudo()}; or on Ubuntu `sudo sysctl "
        "kernel.apparmor_restrict_unprivileged_userns=0`; or start the container with "
        "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`",
    )


def _with_sudo() -> str:
    return f"`{command_line(['sudo', 'meshtrace', *sys.argv[1:]])}`"


def mask_sudo(search_path: bytes) -> list[bytes]:
    """Cover sudo and its like with a script that fails, as they would in a user namespace.

    Returns their paths. Only a run can open that script, so each attempt can be noticed.
    """
    folders = f"{os.fsdecode(search_path)}:{os.defpath}"
    found = {os.path.realpath(p) for n in _WAYS_TO_ROOT if (p := shutil.which(n, path=folders))}
    programs = sorted(path for path in found if os.stat(path).st_mode & stat.S_ISUID)
    # In memory, since the folder of the copies may be mounted noexec.
    with os_errors("sudo cannot be covered", USE_ROOT), _tmpfs() as top:
        with open(top + b"/refusal", "wb") as file:
            file.write(_REFUSAL)
        os.chmod(file.name, 0o555)
        for program in programs:
            libc.mount(file.name, program, None, BIND, None)
    return programs


def supply_folder(missing: bytes, owner: Owner, scratch: bytes) -> None:
    """Make an empty folder appear at that path, and leave the real folder above it as it is.

    The nearest folder that exists is covered with a tmpfs, and all its entries are bound into that.
    """
    path = os.path.realpath(missing)
    cause = f"{plain(missing)} does not exist, and no empty folder can be put in its place"
    hint = "create it, or name another with --watch"
    if not (above := next(filter(os.path.exists, folders_above(path)), None)):
        raise Failure(cause, hint)
    with os_errors(cause, hint), pinned(above) as real:
        status, names = os.stat(real), os.listdir(real)
        libc.mount(b"meshtrace", above, b"tmpfs", 0, b"mode=%o" % stat.S_IMODE(status.st_mode))
        for name in names:
            with suppress(FileNotFoundError):
                _bind_entry(real + b"/" + name, above + b"/" + name)
        # On disk, where the tracer sees most.
        empty = tempfile.mkdtemp(dir=scratch)
        os.makedirs(path)
        if libc.is_privileged():
            os.chown(above, status.st_uid, status.st_gid)
            os.chown(empty, owner.uid, owner.gid)
        libc.mount(empty, path, None, BIND, None)


def _bind_entry(real: bytes, place: bytes) -> None:
    with pinned(real) as source:
        mode = os.stat(source).st_mode
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(real), place)
            return
        if stat.S_ISDIR(mode):
            os.mkdir(place)
        else:
            os.mknod(place)
        libc.mount(source, place, None, BIND | RECURSIVE, None)


@contextmanager
def _tmpfs() -> Iterator[bytes]:
    """An empty tmpfs, for a moment. It covers a folder that always exists and holds no program."""
    libc.mount(b"meshtrace", b"/proc", b"tmpfs", 0, None)
    try:
        yield b"/proc"
    finally:
        libc.umount2(b"/proc", DETACH)
