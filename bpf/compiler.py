"""Compile the probes with bcc, and keep the result until the next boot.

Compiling takes most of a second, which is most of what a short command costs.
"""

import hashlib
import importlib.machinery
import importlib.util
import os
import re
import struct
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import msgspec

from bpf import Unavailable, libbpf, records
from bpf.kernel import call_constants, kernel_constants, kernel_stamp

_HERE = Path(__file__).parent
_CACHE = Path("/run/meshtrace")
_DISTRIBUTION_MODULES = "/usr/lib/python3/dist-packages"
# For a quicker start: nothing reads debug information, and bcc optimises the code itself.
_FLAGS = ("-g0", "-Xclang", "-disable-llvm-passes")
# Every program takes a context, used or not, and records rely on omitted fields being zero.
_WARNINGS = ("-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-missing-field-initializers")
# Only these get -Werror, since another compiler's new warning must not cost a user the probes.
_TESTED = ("bcc 0.26.0 with LLVM 14", "bcc 0.31.0 with LLVM 19")
_SOURCES = ("probes.bpf.c", "relays.bpf.c", "execs.bpf.c")
_EFFECT_SOURCE = "effects.bpf.c"  # compiled in with TRACE_INODE
_INSTRUCTION = struct.Struct("BBhi")
_LOAD_64_BITS, _FROM_MAP_DESCRIPTOR = 0x18, 1
_COMPILER_LIBRARY = re.compile(rb"/.*/lib(?:bcc|clang|LLVM)[^/\n]*$", re.MULTILINE)
_SMALL_ARRAY = libbpf.MapShape(kind=2, key_size=4, value_size=4, entries=1, flags=0, name="trial")


class Bytecode(NamedTuple):
    """One compiled program, not yet linked to its maps."""

    code: bytes
    maps: dict[int, str]  # the map that the instruction at each offset refers to

    def linked(self, descriptors: Mapping[str, int]) -> bytes:
        code = bytearray(self.code)
        for offset, name in self.maps.items():
            struct.pack_into("i", code, offset + 4, descriptors[name])
        return bytes(code)


class Compiled(NamedTuple):
    """The compiler's output, as it is cached."""

    digest: str  # of all that it was made from
    compiler: str  # its name and version
    libraries: list[bytes]  # the compiler's
    maps: dict[str, libbpf.MapShape]
    programs: dict[str, Bytecode]


def _find_bcc() -> importlib.machinery.ModuleSpec:
    """Find bcc by path, since a virtual environment hides the distribution's modules."""
    spec = importlib.machinery.PathFinder.find_spec("bcc", [_DISTRIBUTION_MODULES])
    if spec is None or spec.loader is None:
        raise Unavailable("bcc is not installed", libbpf.INSTALL_BCC)
    return spec


@cache
def load_bcc() -> ModuleType:
    spec = _find_bcc()
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    assert spec.loader
    try:
        spec.loader.exec_module(module)
    except (ImportError, OSError) as error:
        raise Unavailable(f"bcc does not load: {error}", libbpf.INSTALL_BCC) from None
    return module


def compiler_name() -> str:
    """The versions of bcc and, if that is a shared library, of its LLVM."""
    name = f"bcc {load_bcc().__version__}"
    llvm = re.search(rb"libLLVM\D*(\d+)", b" ".join(_compiler_libraries()))
    return f"{name} with LLVM {int(llvm[1])}" if llvm else name


def _compiler_libraries() -> list[bytes]:
    """The shared libraries that `load_bcc` has loaded."""
    return sorted(set(_COMPILER_LIBRARY.findall(Path("/proc/self/maps").read_bytes())))


def _digest(source: str, libraries: list[bytes]) -> str:
    """A hash of all that the bytecode depends on."""
    headers = [(path.name, path.read_bytes()) for path in sorted((_HERE / "shim").rglob("*.h"))]
    # To load the compiler takes too long, so its files and the linker's settings stand for it.
    files = (os.fsencode(_find_bcc().origin or ""), b"/etc/ld.so.cache", *libraries)
    compiler = [*map(_stamp, files), os.environ.get("LD_LIBRARY_PATH")]
    inputs = (source, _FLAGS, headers, compiler, kernel_stamp())
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _stamp(path: bytes) -> tuple[int, int] | None:
    """A value that changes whenever the file is edited or replaced."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_ctime_ns
    return None


def compiled(constants: dict[str, int]) -> Compiled:
    has_effects = "TRACE_INODE" in constants
    names = (*_SOURCES, _EFFECT_SOURCE) if has_effects else _SOURCES
    code = "".join(f"#line 1\n{(_HERE / name).read_text()}" for name in names)
    source = records.header(call_constants(code) | constants) + code
    if has_effects:  # That number is new in every run.
        return _compile(source)
    file = _CACHE / ("observer" if constants["OBSERVER_TREE"] else "probes")
    with suppress(OSError, msgspec.DecodeError):
        kept = msgspec.msgpack.decode(file.read_bytes(), type=Compiled)
        if kept.digest == _digest(source, kept.libraries):
            return kept
    made = _compile(source)
    with suppress(OSError):
        _CACHE.mkdir(0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_CACHE) as draft:
            draft.write(msgspec.msgpack.encode(made))
            draft.flush()
            os.rename(draft.name, file)
    return made


def _compile(source: str) -> Compiled:
    text = records.defines(kernel_constants()) + source
    # bcc also creates the maps, and has one error for that and for code that does not compile.
    os.close(libbpf.create_map(_SMALL_ARRAY))
    bcc, libraries = load_bcc(), _compiler_libraries()
    made = Compiled(_digest(source, libraries), compiler_name(), libraries, {}, {})
    warnings = ("-Werror", *_WARNINGS) if made.compiler in _TESTED else ("-w",)
    # putenv leaves os.environ alone, so that traced commands do not inherit this.
    os.putenv("BCC_KERNEL_SOURCE", str(_HERE / "shim"))
    try:
        module = bcc.BPF(text=text.encode(), cflags=[*warnings, *_FLAGS])
    except Exception as error:  # bcc raises nothing narrower
        cause = f"{made.compiler} could not build the probes ({error})"
        raise Unavailable(cause, f"unless memory ran out, {libbpf.REPORT_BUG}") from None
    try:
        for number in range(bcc.lib.bpf_num_functions(module.module)):
            name = bcc.lib.bpf_function_name(module.module, number).decode()
            program = made.programs[name] = Bytecode(module.dump_func(name), {})
            for offset, descriptor in _map_references(program.code):
                shape = libbpf.shape_of(descriptor)
                made.maps[shape.name], program.maps[offset] = shape, shape.name
    finally:
        module.cleanup()
    return made


def _map_references(code: bytes) -> Iterator[tuple[int, int]]:
    """Each offset at which bcc wrote a map's descriptor into the code, and that descriptor."""
    for number, (opcode, registers, _, value) in enumerate(_INSTRUCTION.iter_unpack(code)):
        if opcode == _LOAD_64_BITS and registers >> 4 == _FROM_MAP_DESCRIPTOR:
            yield number * _INSTRUCTION.size, value
