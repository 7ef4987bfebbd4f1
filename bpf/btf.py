"""Struct offsets of the running kernel, read from its BTF so that no headers are needed."""

from collections.abc import Iterator
from contextlib import contextmanager

from bpf.errors import Unavailable
from bpf.libbpf import library

_STRUCT, _UNION = 4, 5
_VMLINUX = "/sys/kernel/btf/vmlinux"


class Layout:
    def __init__(self, btf: int) -> None:
        self._btf = btf
        self._members: dict[int, dict[str, tuple[int, int]]] = {}
        self._structs: dict[str, int] = {}

    def offset(self, path: str) -> int | None:
        """The offset of `struct.field.field+bytes`, or None where this kernel has no such field."""
        path, _, extra = path.partition("+")
        struct, *fields = path.split(".")
        if struct not in self._structs:
            found = library().btf__find_by_name_kind(self._btf, struct.encode(), _STRUCT)
            self._structs[struct] = found
        type_id, total = self._structs[struct], int(extra or 0)
        for field in fields:
            member = self._members_of(type_id).get(field) if type_id > 0 else None
            if member is None:
                return None
            total += member[0]
            type_id = member[1]
        return total

    def _members_of(self, type_id: int) -> dict[str, tuple[int, int]]:
        if type_id not in self._members:
            self._members[type_id] = dict(self._walk(type_id, 0))
        return self._members[type_id]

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


@contextmanager
def kernel_layout() -> Iterator[Layout]:
    btf = library().btf__parse_raw(_VMLINUX.encode())
    if not btf:
        raise Unavailable(
            f"this kernel offers no BTF at {_VMLINUX}",
            "boot a distribution kernel (CONFIG_DEBUG_INFO_BTF)",
        )
    try:
        yield Layout(btf)
    finally:
        library().btf__free(btf)
