"""A seccomp filter that pauses chosen system calls until a listener has answered them."""

import ctypes
import fcntl
import os
import select
import struct
from ctypes import c_uint, c_void_p
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from bpf.syscalls import call_number, libseccomp
from tracer.system import libc

_ALLOW, _NOTIFY = 0x7FFF_0000, 0x7FC0_0000
_OTHER_ARCHITECTURES, _MASKED_EQUAL = 2, 7
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 0x4, 0x8
_RECEIVE, _SEND, _IS_WAITING, _CONTINUE = 0xC050_2100, 0xC018_2101, 0x4008_2102, 1
_REQUEST, _RESPONSE = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")
_COMPARISON = struct.Struct("IIQQ")
_INSTRUCTION_BYTES = 8


class Rule(NamedTuple):
    """A call to pause, if each (argument's index, mask, value) fits."""

    name: str
    tests: tuple[tuple[int, int, int], ...] = ()


class Call(Struct, frozen=True):
    """A paused system call."""

    id: int
    thread: int
    number: int
    name: str
    arguments: list[int]


class Listener:
    """Filters the calling thread and all that it starts. Raises OSError.

    Another thread must answer, or this one would wait for itself. The flag that wakes both sides on
    one CPU is left off, since it makes a test's pipelines run there too.
    """

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        code, self._names = compile_filter(rules)
        program = struct.pack("HP", len(code) // _INSTRUCTION_BYTES, ctypes.addressof(code))
        flags = _KEEP_SPECULATION | _NEW_LISTENER
        self.descriptor: int = libc.syscall(call_number("seccomp"), _SET_FILTER, flags, program)
        self._poll = select.poll()
        self._poll.register(self.descriptor, select.POLLIN)

    def close(self) -> None:
        os.close(self.descriptor)

    def receive(self) -> Call | None:
        """The next call, or None if none is waiting."""
        ready, request = self._poll.poll(0), bytearray(_REQUEST.size)
        if not ready or not ready[0][1] & select.POLLIN or not self._control(_RECEIVE, request):
            return None
        call_id, thread, number, *arguments = _REQUEST.unpack(request)
        return Call(call_id, thread, number, self._names[number], arguments)

    def answer(self, call: Call, error: int | None = None) -> None:
        """Let the call go on, or end it at once with that errno, where 0 is success."""
        flags = _CONTINUE if error is None else 0
        self._control(_SEND, _RESPONSE.pack(call.id, 0, -(error or 0), flags))

    def is_waiting(self, call: Call) -> bool:
        return self._control(_IS_WAITING, struct.pack("Q", call.id))

    def _control(self, command: int, argument: bytes | bytearray) -> bool:
        """False if the caller has been killed or interrupted meanwhile."""
        try:
            fcntl.ioctl(self.descriptor, command, argument)
        except OSError:
            return False
        return True


@cache
def compile_filter(rules: tuple[Rule, ...]) -> tuple["ctypes.Array[ctypes.c_char]", dict[int, str]]:
    """The filter's code, and each call's name by its number."""
    library = libseccomp()
    context, names = c_void_p(library.seccomp_init(c_uint(_ALLOW))), {}
    library.seccomp_attr_set(context, _OTHER_ARCHITECTURES, c_uint(_ALLOW))
    for name, tests in rules:
        if (number := call_number(name)) >= 0:
            packed = b"".join(_COMPARISON.pack(at, _MASKED_EQUAL, *rest) for at, *rest in tests)
            if error := library.seccomp_rule_add_array(
                context, c_uint(_NOTIFY), number, len(tests), packed
            ):
                raise OSError(-error, os.strerror(-error))
            names[number] = name
    with open(os.memfd_create("filter"), "rb") as file:
        library.seccomp_export_bpf(context, file.fileno())
        file.seek(0)
        code = file.read()
    library.seccomp_release(context)
    return ctypes.create_string_buffer(code, len(code)), names
