"""This machine's system call numbers, from libseccomp's tables."""

import ctypes
from functools import cache

_UNKNOWN, _NATIVE = -1, 0
# libseccomp 2.5.4 lacks this call, which has the same number on every architecture.
_RECENT = {"fchmodat2": 452}


@cache
def libseccomp() -> ctypes.CDLL:
    """The loaded library. Raises OSError."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    library.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p
    return library


@cache
def call_number(name: str) -> int:
    """A call's number; a negative one of its own if this architecture lacks it. Raises OSError."""
    number = _RECENT.get(name) or libseccomp().seccomp_syscall_resolve_name(name.encode())
    if number == _UNKNOWN:
        raise OSError(f"libseccomp knows no system call {name}")
    return number


@cache  # Each answer is allocated, and never freed.
def call_name(number: int) -> str:
    """A call's name, or empty if no call has that number. Raises OSError."""
    return (libseccomp().seccomp_syscall_resolve_num_arch(_NATIVE, number) or b"").decode()
