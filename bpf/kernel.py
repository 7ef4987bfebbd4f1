"""What the probes must know of the running kernel: struct offsets and system call numbers.

Offsets are read from the kernel's BTF, so no kernel headers are needed.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from bpf import Unavailable
from bpf.libbpf import library
from bpf.syscalls import call_number

_VMLINUX = "/sys/kernel/btf/vmlinux"
_STRUCT, _UNION = 4, 5

# Each name becomes a constant in the C source. Of several spellings, the first that exists wins.
_OFFSETS = {
    "TASK_FILES": "task_struct.files",
    "TASK_FLAGS": "task_struct.flags",
    "TASK_MM": "task_struct.mm",
    "TASK_SIGNAL": "task_struct.signal",
    "TASK_LEADER": "task_struct.group_leader",
    "TASK_PARENT": "task_struct.real_parent",
    "TASK_PID": "task_struct.thread_pid",
    "TASK_TGID": "task_struct.tgid",
    "TASK_STARTED": "task_struct.start_time",
    "TASK_BORN": "task_struct.start_boottime",
    "TASK_STACK": "task_struct.stack",
    "TASK_STATE": "task_struct.__state task_struct.state",
    "TASK_COMM": "task_struct.comm",
    "TASK_EXIT_CODE": "task_struct.exit_code",
    "TASK_EXECS": "task_struct.self_exec_id",
    "TASK_FS": "task_struct.fs",
    "FS_CWD_DENTRY": "fs_struct.pwd.dentry",
    "FS_CWD_MOUNT": "fs_struct.pwd.mnt",
    "MOUNT_VFS": "mount.mnt",
    "MOUNT_ROOT": "mount.mnt.mnt_root",
    "MOUNT_PARENT": "mount.mnt_parent",
    "MOUNT_POINT": "mount.mnt_mountpoint",
    "EXEC_FILENAME": "linux_binprm.filename",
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
    "FILE_PRIVATE": "file.private_data",
    "FILE_INODE": "file.f_inode",
    "FILE_DENTRY": "file.f_path.dentry",
    "FILE_MOUNT": "file.f_path.mnt",
    "INODE_MODE": "inode.i_mode",
    "INODE_NUMBER": "inode.i_ino",
    "INODE_LINKS": "inode.i_nlink",
    "INODE_GENERATION": "inode.i_generation",
    "INODE_NAMES": "inode.i_dentry",
    "INODE_MARKS": "inode.i_fsnotify_mask",
    "INODE_SUPER": "inode.i_sb",
    "SUPER_DEVICE": "super_block.s_dev",
    "SUPER_MAGIC": "super_block.s_magic",
    "DENTRY_PARENT": "dentry.d_parent",
    "DENTRY_INODE": "dentry.d_inode",
    "DENTRY_NAME": "dentry.d_name.name",
    "DENTRY_HASH": "dentry.d_name.hash_len",
    "DENTRY_ALIAS": "dentry.d_u.d_alias dentry.d_alias",
    "BUFFER_FOLIO": "buffer_head.b_folio buffer_head.b_page",
    "FOLIO_MAPPING": "folio.mapping",
    "MAPPING_HOST": "address_space.host",
    "MAPPING_WRITERS": "address_space.i_mmap_writable",
    "FILE_MAPPING": "file.f_mapping",
    "KIOCB_FILE": "kiocb.ki_filp",
    "KIOCB_POS": "kiocb.ki_pos",
    "SOCKET_FILE": "socket.file",
    "SOCKET_SOCK": "socket.sk",
    "SOCK_SOCKET": "sock.sk_socket",
    "SOCK_FAMILY": "sock_common.skc_family",
    "SOCK_PORT": "sock_common.skc_num",
    "SOCK_PEER_PORT": "sock_common.skc_dport",
    "UNIX_ADDRESS": "unix_sock.addr",
}
# The probes can do without these, or are not attached on a kernel that lacks them.
_OPTIONAL_OFFSETS = {
    "IOMAP_INODE": "iomap_iter.inode",
    "IOMAP_FLAGS": "iomap_iter.flags",
    "PROGRAM_STATS": "bpf_prog.stats",
    "PROGRAM_ACTIVE": "bpf_prog.active",
    "STATS_MISSES": "bpf_prog_stats.misses",
    "ARRAY_PER_CPU": "bpf_array.pptrs",
    "REQUEST_FILE": "io_kiocb.file",
    "REQUEST_OPCODE": "io_kiocb.opcode",
    "REQUEST_RESULT": "io_kiocb.cqe.res",
}


@dataclass(frozen=True)
class Architecture:
    """Where a processor keeps the current system call."""

    number: str
    arguments: tuple[str, ...]
    compat_flags: str  # a field of the task with a bit for "this is a 32-bit call"
    compat_bit: int


_ARCHITECTURES = {
    "x86_64": Architecture(
        number="pt_regs.orig_ax",
        arguments=tuple(f"pt_regs.{name}" for name in ("di", "si", "dx", "r10", "r8", "r9")),
        compat_flags="task_struct.thread_info.status",
        compat_bit=0x2,
    ),
    "aarch64": Architecture(
        number="pt_regs.syscallno",
        # The call's result overwrites x0.
        arguments=("pt_regs.orig_x0", *(f"pt_regs.regs+{8 * n}" for n in range(1, 6))),
        compat_flags="task_struct.thread_info.flags",
        compat_bit=1 << 22,
    ),
}


def architecture() -> Architecture:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise Unavailable(
            f"the probes know x86_64 and aarch64, not {machine}", "add it to bpf/kernel.py"
        )
    return _ARCHITECTURES[machine]


def kernel_constants() -> dict[str, int]:
    """The offsets, by their names in the C source."""
    machine = architecture()
    required = _OFFSETS | {"CALL_NUMBER": machine.number, "TASK_COMPAT": machine.compat_flags}
    required |= {f"CALL_ARG{place}": path for place, path in enumerate(machine.arguments)}
    btf = library().btf__parse_raw(_VMLINUX.encode())
    if not btf:
        raise Unavailable(
            f"this kernel offers no BTF at {_VMLINUX}",
            "boot a distribution kernel (CONFIG_DEBUG_INFO_BTF)",
        )
    try:
        layout = _Layout(btf)
        found = {name: layout.require(spellings) for name, spellings in required.items()}
        found |= {name: layout.offset(path) or 0 for name, path in _OPTIONAL_OFFSETS.items()}
    finally:
        library().btf__free(btf)
    return found | {"COMPAT_BIT": machine.compat_bit}


def kernel_stamp() -> object:
    """A value that differs whenever `kernel_constants` may, and is far quicker to get."""
    system, has_btf = os.uname(), os.path.exists(_VMLINUX)
    return system.release, system.version, has_btf, architecture(), _OFFSETS, _OPTIONAL_OFFSETS


def call_constants(source: str) -> dict[str, int]:
    """The number of each system call that the C source names as NR_call."""
    try:
        return {f"NR_{name}": call_number(name) for name in re.findall(r"NR_(\w+)", source)}
    except OSError as error:
        raise Unavailable(str(error), "sudo apt-get install libseccomp2") from None


class _Layout:
    """The layout of the kernel's structs."""

    def __init__(self, btf: int) -> None:
        self._btf = btf
        self._members: dict[int, dict[str, tuple[int, int]]] = {}
        self._structs: dict[str, int] = {}

    def require(self, spellings: str) -> int:
        for path in spellings.split():
            if (offset := self.offset(path)) is not None:
                return offset
        raise Unavailable(
            f"Linux {os.uname().release} has no field {spellings}",
            "boot another kernel, and report this line",
        )

    def offset(self, path: str) -> int | None:
        """The offset of `struct.field.field+bytes`, or None where this kernel has no such field."""
        path, _, extra = path.partition("+")
        struct, *fields = path.split(".")
        if struct not in self._structs:
            found = library().btf__find_by_name_kind(self._btf, struct.encode(), _STRUCT)
            self._structs[struct] = found
        type_id, total = self._structs[struct], int(extra or 0)
        for field in fields:
            if type_id > 0 and type_id not in self._members:
                self._members[type_id] = dict(self._walk(type_id, 0))
            member = self._members.get(type_id, {}).get(field)
            if member is None:
                return None
            total += member[0]
            type_id = member[1]
        return total

    def _walk(self, type_id: int, base: int) -> Iterator[tuple[str, tuple[int, int]]]:
        libbpf = library()
        words = libbpf.btf__type_by_id(self._btf, libbpf.btf__resolve_type(self._btf, type_id))
        if (words[1] >> 24) & 0x1F not in (_STRUCT, _UNION):
            return
        for start in range(3, 3 + 3 * (words[1] & 0xFFFF), 3):
            name_at, member_type, bits = words[start : start + 3]
            offset = base + (bits & 0xFFFFFF) // 8
            if name := libbpf.btf__name_by_offset(self._btf, name_at):
                yield name.decode(), (offset, member_type)
            else:
                yield from self._walk(member_type, offset)
