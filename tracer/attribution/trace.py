"""Everything that the witnesses have said about one run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tracer import limits
from tracer.attribution.lineage import Holder, Image
from tracer.witnesses.events import Act

Controls = dict[str, frozenset[bytes]]  # what each witness must return


@dataclass(slots=True)
class Deed:
    """What one process did to one file under one name."""

    image: Image
    inode: int
    regular: bool = True
    acts: set[Act] = field(default_factory=set)
    size: int | None = None
    ranges: list[tuple[int, int]] = field(default_factory=list)
    clipped: bool = False
    sample: bytes = b""


@dataclass
class Trace:
    tree: int
    supervisor: int
    expected: Controls
    started: bool = False
    opening: set[tuple[str, bytes]] = field(default_factory=set)
    closing: set[tuple[str, bytes]] = field(default_factory=set)
    # Witnesses that returned the closing control. What follows is a spared daemon's own doing.
    sealed: set[str] = field(default_factory=set)
    root: Holder | None = None
    pids: set[int] = field(default_factory=set)
    forks: int = 0
    argv_bytes: int = 0
    # Keyed by path, or by inode number where eBPF saw the file under a name outside the watch.
    deeds: dict[tuple[Holder, bytes | int], Deed] = field(default_factory=dict)
    opaque: bool = False
    unplaced: set[Holder] = field(default_factory=set)
    outside: dict[bytes, dict[int, set[Act]]] = field(default_factory=dict)
    outsider_names: dict[int, bytes | None] = field(default_factory=dict)
    found: set[bytes] = field(default_factory=set)
    disputed: set[bytes] = field(default_factory=set)  # by a pid that two held, or unreported
    lost: Counter[str] = field(default_factory=Counter)
    blinded: list[str] = field(default_factory=list)

    @property
    def root_image(self) -> Image | None:
        return self.root.image if self.root else None

    def add_control(self, witness: str, path: bytes) -> None:
        (self.closing if self.started else self.opening).add((witness, path))
        if self.started and witness not in self.missed(self.closing):
            self.sealed.add(witness)

    def missed(self, returned: set[tuple[str, bytes]]) -> list[str]:
        return [
            witness
            for witness, paths in self.expected.items()
            if any((witness, path) not in returned for path in paths)
        ]

    def deed(self, holder: Holder, file: bytes | int, inode: int) -> Deed | None:
        deed = self.deeds.get((holder, file))
        if deed is None and holder.image:
            if len(self.deeds) >= limits.DEEDS:
                self.lost["limit"] += 1
                return None
            deed = self.deeds[holder, file] = Deed(holder.image, inode)
        return deed

    def add_outside(self, pid: int, path: bytes, acts: Iterable[Act]) -> None:
        writers = self.outside.get(path)
        if writers is None:
            if len(self.outside) >= limits.OUTSIDE_FILES:
                self.lost["limit"] += 1
                return
            writers = self.outside[path] = {}
        # Past a screenful of writers, the rest are kept as one, with no pid.
        key = pid if pid in writers or len(writers) < limits.LISTED_OTHERS else 0
        writers.setdefault(key, set()).update(acts)

    def may_hide_touch(self, holder: Holder, deed: Deed) -> bool:
        """fanotify reports touch as it does chmod, and eBPF cannot always say which it was."""
        blind_spot = "ebpf" not in self.expected or self.opaque or holder in self.unplaced
        return blind_spot and Act.ATTRIB in deed.acts

    def paths(self) -> set[bytes]:
        """The paths whose state before and after the run bears on its verdict."""
        named = {file for _, file in self.deeds if isinstance(file, bytes)}
        return named | self.found | self.disputed
