"""Compile the probes for the running kernel with the distribution's bcc."""

import importlib.machinery
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bpf import arch, records
from bpf.btf import Layout, kernel_layout
from bpf.errors import Unavailable
from bpf.libbpf import INSTALL_BCC

_HERE = Path(__file__).parent
_DISTRIBUTION_MODULES = "/usr/lib/python3/dist-packages"
# For a quicker start: nothing reads debug information, and bcc optimises the code itself.
_FLAGS = ("-w", "-g0", "-Xclang", "-disable-llvm-passes")

# Each name becomes a constant in the C source. Of several spellings, the first that exists wins.
_OFFSETS = {
    "TASK_FILES": "task_struct.files",
    "TASK_MM": "task_struct.mm",
    "TASK_SIGNAL": "task_struct.signal",
    "TASK_LEADER": "task_struct.group_leader",
    "TASK_PID": "task_struct.thread_pid",
    "SIGNAL_LIVE": "signal_struct.live",
    "PID_LEVEL": "pid.level",
    "PID_NUMBERS": "pid.numbers",
    "UPID_NS": "upid.ns",
    "MM_ARG_START": "mm_struct.arg_start",
    "MM_ARG_END": "mm_struct.arg_end",
    "FILES_TABLE": "files_struct.fdt",
    "TABLE_SIZE": "fdtable.max_fds",
    "TABLE_FILES": "fdtable.fd",
    "FILE_MODE": "file.f_mode",
    "FILE_FLAGS": "file.f_flags",
    "FILE_POS": "file.f_pos",
    "FILE_INODE": "file.f_inode",
    "FILE_DENTRY": "file.f_path.dentry",
    "INODE_MODE": "inode.i_mode",
    "INODE_NUMBER": "inode.i_ino",
    "INODE_LINKS": "inode.i_nlink",
    "INODE_GENERATION": "inode.i_generation",
    "INODE_NAMES": "inode.i_dentry",
    "INODE_MARKS": "inode.i_fsnotify_mask",
    "DENTRY_PARENT": "dentry.d_parent",
    "DENTRY_INODE": "dentry.d_inode",
    "DENTRY_NAME": "dentry.d_name.name",
    "DENTRY_HASH": "dentry.d_name.hash_len",
    "DENTRY_ALIAS": "dentry.d_u.d_alias dentry.d_alias",
    "BUFFER_FOLIO": "buffer_head.b_folio buffer_head.b_page",
    "FOLIO_MAPPING": "folio.mapping",
    "MAPPING_HOST": "address_space.host",
}
# A kernel built without io_uring lacks these, and lacks the hook that reads them too.
_URING_OFFSETS = {
    "REQUEST_FILE": "io_kiocb.file",
    "REQUEST_OPCODE": "io_kiocb.opcode",
    "REQUEST_RESULT": "io_kiocb.cqe.res",
}


@cache
def load_bcc() -> ModuleType:
    """Import bcc by path, since a virtual environment hides the distribution's modules."""
    spec = importlib.machinery.PathFinder.find_spec("bcc", [_DISTRIBUTION_MODULES])
    if spec is None or spec.loader is None:
        raise Unavailable("bcc is not installed", INSTALL_BCC)
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (ImportError, OSError) as error:
        raise Unavailable(f"bcc does not load: {error}", INSTALL_BCC) from None
    return module


def constants() -> dict[str, int]:
    """What the C source must know of this kernel and architecture."""
    machine = arch.current()
    wanted = _OFFSETS | {"CALL_NUMBER": machine.number, "TASK_COMPAT": machine.compat_flags}
    wanted |= {f"CALL_ARG{place}": path for place, path in enumerate(machine.arguments)}
    with kernel_layout() as layout:
        found = {name: _offset(layout, spellings) for name, spellings in wanted.items()}
        found |= {name: layout.offset(path) or 0 for name, path in _URING_OFFSETS.items()}
    found |= {f"NR_{name}": number for name, number in machine.calls().items()}
    return found | {"COMPAT_BIT": machine.compat_bit} | records.SHARED_CONSTANTS


def compile_probes() -> Any:
    flags = [f"-D{name}={value}" for name, value in constants().items()]
    bcc = load_bcc()
    # putenv leaves os.environ alone, so that traced commands do not inherit this.
    os.putenv("BCC_KERNEL_SOURCE", str(_HERE / "shim"))
    try:
        return bcc.BPF(text=(_HERE / "probes.bpf.c").read_bytes(), cflags=[*_FLAGS, *flags])
    except Exception as error:  # bcc raises nothing narrower
        raise Unavailable(
            f"bcc could not build the probes or their maps ({error})",
            "run as the host's root",
        ) from None


def _offset(layout: Layout, spellings: str) -> int:
    for path in spellings.split():
        if (offset := layout.offset(path)) is not None:
            return offset
    raise Unavailable(
        f"Linux {os.uname().release} has no field {spellings}",
        "boot another kernel, and report this line",
    )
