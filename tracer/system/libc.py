"""The libc calls that Python lacks, each raising OSError."""

import ctypes
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_char_p, c_int, c_uint, c_uint64, c_ulong, c_void_p
from functools import cache
from typing import Any, Literal

from bpf.syscalls import call_number

AT_FDCWD = -100
_AT_HANDLE_FID = 0x200
_AT_SYMLINK_FOLLOW = 0x400
_AT_EMPTY_PATH = 0x1000
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_BASIC_STATS = 0x7FF
_HANDLE_BYTES = 128
_Handle = c_uint * (2 + _HANDLE_BYTES // 4)  # struct file_handle: its size, its type, its bytes
_MOUNT_ID = (c_int * 1)()  # never read
# These have the same numbers on every architecture.
_FSCONFIG, _FSPICK, _PIDFD_GETFD = 431, 433, 438
_FSPICK_CLOEXEC, _FSPICK_EMPTY_PATH, _FSCONFIG_RECONFIGURE = 0x1, 0x8, 7
_UNCHANGED = 0xFFFF_FFFF
_SPARE_USERS = 0x7000_0000  # above the ids that login.defs and systemd give out
_FIRST_USER_NAMESPACE = 0xEFFF_FFFD
_IOPRIO_OF_PROCESS = 1
_JOIN_SESSION_KEYRING = 1
_PR_SET_NAME = 15
_PR_GET_SECUREBITS, _PR_SET_SECUREBITS, _KEEP_CAPABILITIES = 27, 28, 0x4
_PR_SET_CHILD_SUBREAPER = 36

_OtherIds = Literal["", "real", "real and saved"]

_libc = ctypes.CDLL(None, use_errno=True)


def _errcheck(result: Any, _function: Any, _arguments: Any) -> Any:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _bind(name: str, *arguments: Any) -> Any:
    function = getattr(_libc, name)
    function.argtypes, function.errcheck = arguments, _errcheck
    return function


fanotify_init = _bind("fanotify_init", c_uint, c_uint)
fanotify_mark = _bind("fanotify_mark", c_int, c_uint, c_uint64, c_int, c_char_p)
_name_to_handle_at = _bind("name_to_handle_at", c_int, c_char_p, c_void_p, c_void_p, c_int)
_open_by_handle_at = _bind("open_by_handle_at", c_int, c_char_p, c_int)
_statfs = _bind("statfs", c_char_p, c_void_p)
_statx = _bind("statx", c_int, c_char_p, c_int, c_uint, c_void_p)
syncfs = _bind("syncfs", c_int)
mount = _bind("mount", c_char_p, c_char_p, c_char_p, c_ulong, c_char_p)
umount2 = _bind("umount2", c_char_p, c_int)
inotify_init1 = _bind("inotify_init1", c_int)
inotify_add_watch = _bind("inotify_add_watch", c_int, c_char_p, c_uint)
unshare = _bind("unshare", c_int)
setns = _bind("setns", c_int, c_int)
syscall = _bind("syscall", ctypes.c_long, c_ulong, c_ulong, c_void_p)
_prctl = _bind("prctl", c_int, c_void_p, c_ulong, c_ulong, c_ulong)


def is_privileged() -> bool:
    """Whether this is the machine's root, and not the root of a container's user namespace."""
    if os.geteuid() != 0:
        return False
    try:
        return os.stat("/proc/self/ns/user").st_ino == _FIRST_USER_NAMESPACE
    except OSError:
        return True


def set_ids(uid: int, gid: int, groups: Sequence[int], also: _OtherIds = "") -> None:
    """Set this thread's effective ids, and `also` others. It must have root as its saved user.

    libc's own calls would signal every other thread, and wait until each had followed.
    """
    setgroups, setresuid, setresgid = map(call_number, ("setgroups", "setresuid", "setresgid"))
    listed = (c_uint * len(groups))(*groups)
    if os.geteuid():
        syscall(setresuid, _UNCHANGED, 0, _UNCHANGED)
    syscall(setgroups, len(groups), ctypes.addressof(listed), 0)
    for call, new in ((setresgid, gid), (setresuid, uid)):
        syscall(call, new if also else _UNCHANGED, new, new if "saved" in also else _UNCHANGED)


@contextmanager
def spare_user() -> Iterator[None]:
    """Under root, have the kernel count this thread's new objects against a user id of no one's.

    A user may have 128 inotify instances and as many fanotify groups, and each contained run needs
    one of both. The rest of the machine needs root's own.
    """
    if not is_privileged():
        yield
        return
    setresuid, bits = call_number("setresuid"), _prctl(_PR_GET_SECUREBITS, 0, 0, 0, 0)
    with ExitStack() as undo:
        with suppress(OSError):  # In a container, root may have no such id to take.
            _prctl(_PR_SET_SECUREBITS, bits | _KEEP_CAPABILITIES, 0, 0, 0)
            undo.callback(_prctl, _PR_SET_SECUREBITS, bits, 0, 0, 0)
            syscall(setresuid, _UNCHANGED, _SPARE_USERS + int.from_bytes(os.urandom(3)), _UNCHANGED)
            undo.callback(syscall, setresuid, _UNCHANGED, 0, _UNCHANGED)
        yield


def leave_session_keyring() -> None:
    """Take a new and empty one."""
    syscall(call_number("keyctl"), _JOIN_SESSION_KEYRING, 0, 0)


def io_priority(pid: int) -> int:
    return int(syscall(call_number("ioprio_get"), _IOPRIO_OF_PROCESS, pid, 0))


def set_io_priority(priority: int) -> None:
    syscall(call_number("ioprio_set"), _IOPRIO_OF_PROCESS, 0, priority)


def pidfd_getfd(process: int, descriptor: int) -> int:
    return int(syscall(_PIDFD_GETFD, process, descriptor, 0))


def remount(top: int) -> None:
    """Remount the filesystem whose top folder is open as `top`, with the options that it has."""
    empty, flags = ctypes.create_string_buffer(1), _FSPICK_CLOEXEC | _FSPICK_EMPTY_PATH
    context = syscall(_FSPICK, top, ctypes.addressof(empty), flags)
    try:
        syscall(_FSCONFIG, context, _FSCONFIG_RECONFIGURE, None, None, 0)
    finally:
        os.close(context)


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_process_name(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


def filesystem_magic(path: bytes) -> int:
    status = (ctypes.c_long * 16)()
    _statfs(path, status)
    return int(status[0]) & 0xFFFF_FFFF


def refresh_attributes(path: bytes) -> None:
    """Make the next stat accurate, on a filesystem that caches what its server said."""
    _statx(AT_FDCWD, path, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, (c_uint64 * 32)())


def open_by_handle(mount_fd: int, handle: bytes) -> int:
    return int(_open_by_handle_at(mount_fd, handle, os.O_PATH | os.O_CLOEXEC))


def file_handle(file: bytes | int, follow: bool = False) -> bytes:
    """A file's identity on its filesystem, laid out as in fanotify's events."""
    flags = _identity_only() | (_AT_SYMLINK_FOLLOW if follow else 0)
    if isinstance(file, int):
        return _handle(file, b"", flags | _AT_EMPTY_PATH)
    return _handle(AT_FDCWD, file, flags)


def _handle(folder_fd: int, path: bytes, flags: int) -> bytes:
    handle = _Handle(_HANDLE_BYTES)
    _name_to_handle_at(folder_fd, path, handle, _MOUNT_ID, flags)
    return bytes(handle)[: 8 + handle[0]]


@cache
def _identity_only() -> int:
    """The flag without which an overlay gives no handles, or 0 on a kernel that refuses it."""
    try:
        _handle(AT_FDCWD, b"/", _AT_HANDLE_FID)
    except OSError as error:
        if error.errno == errno.EINVAL:
            return 0
    return _AT_HANDLE_FID
