"""The few libbpf calls that the loader needs. bcc depends on libbpf, so it is there too."""

import ctypes
import errno
import os
import re
import struct
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple, TypeVar

from bpf import Unavailable

INSTALL_BCC = "sudo apt-get install python3-bpfcc"
REPORT_BUG = "this is a bug in meshtrace, so report the output of `sudo meshtrace doctor`"
RING_CALLBACK = ctypes.CFUNCTYPE(c_int, c_void_p, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t)

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "btf__parse_raw": (c_void_p, [c_char_p]),
    "btf__free": (None, [c_void_p]),
    "btf__find_by_name_kind": (c_int, [c_void_p, c_char_p, c_uint32]),
    "btf__type_by_id": (ctypes.POINTER(c_uint32), [c_void_p, c_uint32]),
    "btf__name_by_offset": (c_char_p, [c_void_p, c_uint32]),
    "btf__resolve_type": (c_int, [c_void_p, c_uint32]),
    "bpf_map_create": (c_int, [c_int, c_char_p, c_uint32, c_uint32, c_uint32, c_char_p]),
    "bpf_map_lookup_elem": (c_int, [c_int, c_char_p, c_void_p]),
    "bpf_map_lookup_and_delete_elem": (c_int, [c_int, c_char_p, c_void_p]),
    "bpf_map_update_elem": (c_int, [c_int, c_char_p, c_char_p, c_uint64]),
    "bpf_map_delete_elem": (c_int, [c_int, c_char_p]),
    "bpf_obj_get_info_by_fd": (c_int, [c_int, c_void_p, c_void_p]),
    "bpf_prog_load": (c_int, [c_int, c_char_p, c_char_p, c_char_p, ctypes.c_size_t, c_void_p]),
    "bpf_prog_test_run_opts": (c_int, [c_int, c_void_p]),
    "bpf_raw_tracepoint_open": (c_int, [c_char_p, c_int]),
    "ring_buffer__new": (c_void_p, [c_int, RING_CALLBACK, c_void_p, c_void_p]),
    "ring_buffer__add": (c_int, [c_void_p, c_int, RING_CALLBACK, c_void_p]),
    "ring_buffer__consume": (c_int, [c_void_p]),
    "ring_buffer__free": (None, [c_void_p]),
}
_RAW_TRACEPOINT = 17
_INSTRUCTION_BYTES = 8
_RECURSION_MISSES = 26  # in bpf_prog_info, counted in 64-bit words
_LOG_BYTES = 16 << 20
_MAP_INFO = struct.Struct("I4xIIII16s")  # the start of bpf_map_info
_MAP_OPTIONS = struct.Struct("N20xI")  # bpf_map_create_opts, with its size and its flags
_MISSING_HELPER = re.compile(r"(?:unknown func|invalid func|cannot use helper) (\w+#\d+)")
_HINTS = {
    errno.EPERM: "run as the host's root, where no seccomp filter or security module forbids bpf()",
    errno.ENOMEM: "raise the memory limit",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
}
_NEWER_KERNEL = "boot a distribution's Linux 5.17 or later"

Value = TypeVar("Value", bound=ctypes.Structure | c_uint64)


class MapShape(NamedTuple):
    """All that it takes to create a map."""

    kind: int
    key_size: int
    value_size: int
    entries: int
    flags: int
    name: str  # The kernel keeps 15 characters.


class _LoadOptions(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("unused", c_uint64 * 10),
        ("log_level", c_uint32),
        ("log_size", c_uint32),
        ("log", c_char_p),
    )


class _TestRun(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("data", c_uint64 * 3),
        ("context", c_void_p),
        ("context_out", c_void_p),
        ("context_size", c_uint32),
        ("context_size_out", c_uint32),
        ("result", c_uint32),
        ("repeat", c_int),
    )


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError:
        raise Unavailable("libbpf 1 is not installed", INSTALL_BCC) from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def shape_of(map_fd: int) -> MapShape:
    info, size = ctypes.create_string_buffer(_MAP_INFO.size), c_uint32(_MAP_INFO.size)
    checked(library().bpf_obj_get_info_by_fd(map_fd, info, ctypes.byref(size)))
    *numbers, name = _MAP_INFO.unpack(info.raw)
    return MapShape._make([*numbers, name.rstrip(b"\0").decode()])


def create_map(shape: MapShape) -> int:
    sizes = shape.key_size, shape.value_size, shape.entries
    options = _MAP_OPTIONS.pack(_MAP_OPTIONS.size, shape.flags)
    try:
        return checked(library().bpf_map_create(shape.kind, shape.name.encode(), *sizes, options))
    except OSError as error:
        raise _call_failed("the probes' maps cannot be created", error) from None


def _call_failed(cause: str, error: OSError) -> Unavailable:
    return Unavailable(f"{cause} ({error.strerror})", _HINTS.get(error.errno or 0, _NEWER_KERNEL))


def lookup(map_fd: int, key: bytes, layout: type[Value]) -> Value | None:
    value = layout()
    return None if library().bpf_map_lookup_elem(map_fd, key, ctypes.byref(value)) else value


def take(map_fd: int, key: bytes, layout: type[Value]) -> Value | None:
    value = layout()
    is_missing = library().bpf_map_lookup_and_delete_elem(map_fd, key, ctypes.byref(value))
    return None if is_missing else value


def update(map_fd: int, key: bytes, value: bytes) -> None:
    checked(library().bpf_map_update_elem(map_fd, key, value, 0))


def delete(map_fd: int, key: bytes) -> None:
    library().bpf_map_delete_elem(map_fd, key)


def load(name: str, code: bytes, compiler: str) -> int:
    """Load a program. bcc's own loader would print the verifier's log, megabytes of it."""
    program = (_RAW_TRACEPOINT, name.encode(), b"GPL", code, len(code) // _INSTRUCTION_BYTES)
    try:
        return checked(library().bpf_prog_load(*program, None))
    except OSError as error:
        # Logging slows the verifier, so it is turned on only for a second try.
        log = ctypes.create_string_buffer(_LOG_BYTES)
        options = _LoadOptions(ctypes.sizeof(_LoadOptions), log_level=1, log_size=_LOG_BYTES)
        options.log = ctypes.cast(log, c_char_p)
        library().bpf_prog_load(*program, ctypes.byref(options))
        raise _refusal(name, compiler, error, log.value.decode(errors="replace")) from None


def _refusal(name: str, compiler: str, error: OSError, log: str) -> Unavailable:
    """Why a program did not load: the caller's rights or limits, the kernel, or its own code."""
    # The verifier gives its reason last, before its statistics.
    lines = [line for line in log.splitlines() if line and not line.startswith("processed ")]
    kernel = f"Linux {os.uname().release}"
    if not lines or error.errno in _HINTS:
        return _call_failed(f"the probe {name} cannot be loaded", error)
    if helper := _MISSING_HELPER.search(lines[-1]):
        cause = f"{kernel} does not give the probe {name} the helper {helper[1]}"
        return Unavailable(cause, f"{_NEWER_KERNEL}, without lockdown=confidentiality", log)
    cause = f"the verifier refused the probe {name}, as compiled by {compiler}, on {kernel}"
    return Unavailable(f"{cause} ({lines[-1]})", REPORT_BUG, log)


def run_here(program_fd: int, *arguments: int) -> int:
    """Run a program once, in the calling task, and return its result."""
    context = (c_uint64 * len(arguments))(*arguments)
    options = _TestRun(
        size=ctypes.sizeof(_TestRun),
        context=ctypes.addressof(context),
        context_size=ctypes.sizeof(context),
    )
    checked(library().bpf_prog_test_run_opts(program_fd, ctypes.byref(options)))
    return int(options.result)


def skipped_runs(program_fd: int) -> int:
    """How often the kernel skipped a program because it was already running on that CPU."""
    info = (c_uint64 * (_RECURSION_MISSES + 1))()
    size = c_uint32(ctypes.sizeof(info))
    checked(library().bpf_obj_get_info_by_fd(program_fd, info, ctypes.byref(size)))
    return int(info[_RECURSION_MISSES])
