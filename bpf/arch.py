"""Everything that depends on the processor architecture."""

import os
from dataclasses import dataclass

from bpf.errors import Unavailable

# Call numbers as (x86-64, arm64). None where the architecture lacks the call.
_CALLS: dict[str, tuple[int | None, int | None]] = {
    "write": (1, 64),
    "writev": (20, 66),
    "pwrite64": (18, 68),
    "pwritev": (296, 70),
    "pwritev2": (328, 287),
    "sendfile": (40, 71),
    "splice": (275, 76),
    "copy_file_range": (326, 285),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "mmap": (9, 222),
    "truncate": (76, 45),
    "ftruncate": (77, 46),
    "fallocate": (285, 47),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "io_submit": (209, 2),
    "io_getevents": (208, 4),
    "io_pgetevents": (333, 292),
    "io_uring_setup": (425, 425),
    "io_uring_enter": (426, 426),
}


@dataclass(frozen=True)
class Architecture:
    column: int  # in _CALLS
    number: str  # where the call number is kept
    arguments: tuple[str, ...]  # where its arguments are when it returns
    compat_flags: str  # a word of the task with a bit for "this is a 32-bit call"
    compat_bit: int

    def calls(self) -> dict[str, int]:
        """Call numbers, with a distinct impossible one for each call that is lacking."""
        numbers = {name: row[self.column] for name, row in _CALLS.items()}
        return {
            name: -1000 - place if number is None else number
            for place, (name, number) in enumerate(numbers.items())
        }


_ARCHITECTURES = {
    "x86_64": Architecture(
        column=0,
        number="pt_regs.orig_ax",
        arguments=("pt_regs.di", "pt_regs.si", "pt_regs.dx", "pt_regs.r10", "pt_regs.r8"),
        compat_flags="task_struct.thread_info.status",
        compat_bit=0x2,
    ),
    "aarch64": Architecture(
        column=1,
        number="pt_regs.syscallno",
        # The result has overwritten x0 by then.
        arguments=("pt_regs.orig_x0", *(f"pt_regs.regs+{8 * n}" for n in range(1, 5))),
        compat_flags="task_struct.thread_info.flags",
        compat_bit=1 << 22,
    ),
}


def current() -> Architecture:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES:
        raise Unavailable(
            f"the probes know x86_64 and aarch64, not {machine}", "add its calls to bpf/arch.py"
        )
    return _ARCHITECTURES[machine]
