"""Notice the renames, links and removals that fail only because a run is contained.

An overlay is a filesystem of its own, so they fail with EXDEV where they cross its edge. A shared
file is a mount point, so it can't be removed. A test that ignores the error would otherwise pass as
clean. A seccomp filter shows each such call to the supervisor, which looks at its paths and lets it
go on. Processes outside the tree pay nothing. Without root, the same filter also shows the calls
that attempts.py is about.
"""

import ctypes
import fcntl
import os
import select
import struct
from contextlib import suppress
from functools import cache

from bpf import Unavailable
from bpf.kernel import architecture
from tracer import limits
from tracer.runner import attempts
from tracer.runner.namespace import Namespace
from tracer.system import libc
from tracer.system.paths import is_within

# Each call, and where its paths are among its arguments: a folder's descriptor, then a string.
_PLAIN, _AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_CALLS = {
    **dict.fromkeys(("rename", "link"), _PLAIN),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), _AT),
    "unlink": _PLAIN[:1],
    "unlinkat": _AT[:1],
}

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_THIRD_ARGUMENT, _FOURTH_ARGUMENT, _PROT_WRITE, _MAP_SHARED = 32, 40, 0x2, 0x1
_ALLOW, _NOTIFY = 0x7FFF_0000, 0x7FC0_0000
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 0x4, 0x8
_RECEIVE, _SEND, _CONTINUE = 0xC050_2100, 0xC018_2101, 1
_REQUEST, _RESPONSE = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")


class Refusals:
    """The paths that one contained run was kept from moving, linking or removing."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.paths: dict[bytes, None] = {}
        self.listeners, self._calls = _install_filter(namespace.is_privileged)
        is_logged = self.listeners and not namespace.is_privileged
        self.log = attempts.AttemptLog() if is_logged else None

    def answer(self, ready: list[int]) -> None:
        for listener in set(self.listeners).intersection(ready):
            request = bytearray(_REQUEST.size)
            # The caller may be killed at any point, and then there is nothing to answer.
            with suppress(OSError):
                if select.select([listener], [], [], 0)[0]:
                    fcntl.ioctl(listener, _RECEIVE, request)
                    number, pid, call, *arguments = _REQUEST.unpack(request)
                    with suppress(OSError, OverflowError):
                        self._examine(pid, self._calls[call], arguments)
                    fcntl.ioctl(listener, _SEND, _RESPONSE.pack(number, 0, 0, _CONTINUE))

    def _examine(self, pid: int, call: str, arguments: list[int]) -> None:
        if self.log and call not in _CALLS:
            self.log.note(pid, call, arguments)
            return
        plan = self.namespace.plan
        if len(_CALLS[call]) == 1 and not plan.shared:
            return
        source, *targets = (
            attempts.path_named(
                pid, None if folder is None else arguments[folder], arguments[string]
            )
            for folder, string in _CALLS[call]
        )
        if not targets:
            self.paths |= {source: None} if source in plan.shared else {}
            return
        target = targets[0]
        if self.log:
            self.log.note_writable(source)
        crosses = self._mount_of(source) != self._mount_of(target)
        is_stuck = self.namespace.cannot_rename(source)
        if not (crosses or is_stuck) or len(self.paths) >= limits.FILE_USES:
            return
        if os.path.lexists(source) and self._real_device(source) == self._real_device(target):
            self.paths |= {path: None for path in (source, target) if plan.layer_of(path)}

    def _mount_of(self, path: bytes) -> bytes | None:
        plan = self.namespace.plan
        return next((top for top in plan.shared if is_within(path, top)), plan.layer_of(path))

    def _real_device(self, path: bytes) -> int:
        layer = self.namespace.plan.layer_of(path)
        return self.namespace.devices[layer] if layer else os.stat(os.path.dirname(path)).st_dev


@cache
def _install_filter(is_privileged: bool) -> tuple[list[int], dict[int, str]]:
    """Filter this process and all its later children. Returns the listener, if there can be one."""
    try:
        machine = architecture()
        numbers = machine.call_numbers()
        names = [*_CALLS, *(() if is_privileged else attempts.CALLS)]
        calls = {number: name for name in names if (number := numbers[name]) is not None}
        mmap = None if is_privileged else numbers["mmap"]
        # Only a mapping that is shared and writable is of interest.
        mappings = (
            [
                (_JUMP_IF_EQUAL, 0, 4, mmap),
                (_LOAD, 0, 0, _THIRD_ARGUMENT),
                (_JUMP_IF_SET, 0, 2, _PROT_WRITE),
                (_LOAD, 0, 0, _FOURTH_ARGUMENT),
                (_JUMP_IF_SET, 1, 0, _MAP_SHARED),
            ]
            if mmap
            else []
        )
        tests = len(calls) + len(mappings)
        steps = [
            (_LOAD, 0, 0, 4),
            (_JUMP_IF_EQUAL, 0, tests + 1, machine.audit_number),
            (_LOAD, 0, 0, 0),
            *((_JUMP_IF_EQUAL, tests - at, 0, number) for at, number in enumerate(calls)),
            *mappings,
            (_RETURN, 0, 0, _ALLOW),
            (_RETURN, 0, 0, _NOTIFY),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        flags = _KEEP_SPECULATION | _NEW_LISTENER
        calls |= {mmap: "mmap"} if mmap else {}
        return [libc.syscall(numbers["seccomp"], _SET_FILTER, flags, program)], calls
    except (OSError, Unavailable):
        # A process can have only one listener, so a run inside a contained run goes without.
        return [], {}
