"""What happened to each file during one run. The rules read nothing else."""

import stat
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tracer.attribution.lineage import PidLifetime, Program
from tracer.events import Condition, FileId, FileState, LinkTarget, Names, Sight
from tracer.results import Op

ADDING = frozenset({Op.CREATE, Op.MOVE_IN, Op.CARRIED_IN})
REMOVING = frozenset({Op.DELETE, Op.MOVE_OUT, Op.REPLACE})
READING = frozenset({Op.OPEN, Op.CLOSE_READ})
CONTENT = frozenset({Op.WRITE, Op.TRUNCATE, Op.ALTER, Op.STORE, Op.TOUCH})
CREATING = frozenset({Op.CREATE, Op.NEW_INODE})


class Temporary(Enum):
    """Whether the run both gave a file some name and took that name away again."""

    NO = auto()
    MAYBE = auto()  # it took the name away, and nobody was seen to give it
    YES = auto()


class LinkChange(NamedTuple):
    """The link at one name, when the run began and when it ended."""

    before: LinkTarget | None
    after: LinkTarget | None
    is_contested: bool = False  # an outsider changed that name too

    @property
    def is_restored(self) -> bool:
        before, after = self.before, self.after
        return bool(before and after and (before.text == after.text or before.path == after.path))

    @property
    def leads_elsewhere(self) -> bool:
        """Whether the tree changed which file or folder a link that was there leads to."""
        if self.before is None or self.is_restored or self.is_contested:
            return False
        return self.before.is_storage or bool(self.after and self.after.is_storage)


@dataclass(slots=True, eq=False)
class FileActivity:
    """What one member of the tree did to one file."""

    program: Program
    reported: set[Op] = field(default_factory=set)  # by fanotify
    traced: set[Op] = field(default_factory=set)  # by the probes
    names: Names = ()  # the file's names when this process first changed it
    names_at_close: Names = ()  # for changes that fanotify does not report
    added: dict[bytes, Op] = field(default_factory=dict)  # the names that it gave the file, and how
    removed: dict[bytes, Op] = field(default_factory=dict)
    size: int | None = None
    ranges: list[tuple[int, int]] = field(default_factory=list)
    clipped: bool = False
    sample: bytes = b""
    in_copy: bool = False  # it acted on the run's private copy of the file
    on_real_file: bool = False

    @property
    def landed(self) -> bool:
        return self.on_real_file or not self.in_copy


@dataclass(slots=True, eq=False)
class FileHistory:
    """One file during one run."""

    id: FileId
    type: int = 0  # as in st_mode, or 0 if it was gone before anyone looked
    names: dict[bytes, None] = field(default_factory=dict)  # all that matter to this run, in order
    own: dict[PidLifetime, FileActivity] = field(default_factory=dict)
    outside: dict[int, set[Op]] = field(default_factory=dict)  # by pid
    outside_names: dict[bytes, set[Op]] = field(default_factory=dict)  # what outsiders did to each
    conditions: set[Condition] = field(default_factory=set)
    folders: tuple["FileHistory", ...] = ()  # if it was UNWATCHED: the new folders above it
    # Where the probes saw it, in order: a watched folder, and the path below that.
    traced_paths: dict[tuple[FileId, bytes], None] = field(default_factory=dict)
    named_pid: int = 0

    # Filled in when the run has ended
    sight: Sight = Sight.NONE
    before: FileState | None = None
    after: FileState | None = None
    names_before: Names = ()
    names_after: Names = ()
    names_live_outsider: bool = False  # it was the pid file of a process that still runs
    folder_removed: bool = False  # the tree removed or moved a folder above it
    links: dict[bytes, LinkChange] = field(
        default_factory=dict
    )  # by each name that the tree changed

    @property
    def is_relevant(self) -> bool:
        """Whether it can bear on the verdict. Otherwise only outsiders were at it."""
        return bool(self.own or self.conditions)

    @property
    def is_regular(self) -> bool:
        return self.type in (stat.S_IFREG, 0)

    @property
    def reported(self) -> set[Op]:
        return {op for activity in self.own.values() for op in activity.reported}

    @property
    def traced(self) -> set[Op]:
        return {op for activity in self.own.values() for op in activity.traced}

    @property
    def outside_ops(self) -> set[Op]:
        return {op for ops in self.outside.values() for op in ops}

    @property
    def is_known_to_fanotify(self) -> bool:
        """False for a file that came and went before its new folder had a mark."""
        has_reports = bool(self.reported) or any(self.outside)
        return has_reports or bool(self.conditions or self.names_before or self.names_after)

    @property
    def differs(self) -> bool:
        """Whether its size, mtime or content is not what it was."""
        before, after = self.before, self.after
        if before is None or after is None:
            return True
        return (before.size, before.mtime, before.checksum) != (
            after.size,
            after.mtime,
            after.checksum,
        )

    @property
    def has_changed(self) -> bool:
        """Whether stat or fanotify shows a change, by anybody."""
        if not self.is_known_to_fanotify:
            return False
        return self.differs or Op.WRITE in self.reported | self.outside_ops

    @property
    def is_unexplained(self) -> bool:
        """Whether it differs although nobody was reported to change it."""
        return (
            bool(self.own and self.before and self.after)
            and self.differs
            and Op.WRITE not in self.reported
            and self.outside_ops.isdisjoint({Op.WRITE, Op.METADATA, Op.OPEN_WRITABLE})
            and Condition.MAPPED_BY_OUTSIDER not in self.conditions
        )

    @property
    def may_hide_touch(self) -> bool:
        """fanotify reports touch just as it does chmod."""
        return self.is_regular and Op.METADATA in self.reported and Sight.TOUCHES not in self.sight

    @property
    def was_unwatched(self) -> bool:
        """Whether it was in a new folder for a while, with no mark on either."""
        is_announced = not (self.reported | self.outside_ops).isdisjoint({Op.CREATE})
        return Condition.UNWATCHED in self.conditions and not is_announced

    @property
    def may_be_put_there_unseen(self) -> bool:
        """Whether the tree had a way to put it in its new folder that nothing would report."""
        if not self.was_unwatched:
            return False
        return Sight.NEW_FOLDERS not in self.sight or any(
            Op.MOVE_IN in folder.reported | folder.traced for folder in self.folders
        )


class NameChanges:
    """The names that the tree gave to one file, and those that it took away."""

    def __init__(self, file: FileHistory) -> None:
        self._file, traced = file, file.traced
        self._added = {name for activity in file.own.values() for name in activity.added}
        self._removed = {name for activity in file.own.values() for name in activity.removed}
        self._is_removed = bool(self._removed or traced & REMOVING or file.folder_removed)
        self._is_made = not (traced | file.reported).isdisjoint(CREATING) and not file.names_before
        self._origin = Temporary.NO
        if file.may_be_put_there_unseen:
            in_own_folder = any(folder.reported & ADDING for folder in file.folders)
            self._origin = Temporary.YES if in_own_folder else Temporary.MAYBE

    def is_temporary(self, name: bytes) -> Temporary:
        file = self._file
        if name in file.names_before or name in file.names_after:
            return Temporary.NO
        if not REMOVING.isdisjoint(file.outside_names.get(name, ())) and name not in self._removed:
            return Temporary.NO
        # If it has other names now, they decide.
        if not (self._is_removed or file.names_after):
            return Temporary.NO
        if name in self._added or (
            self._is_made and ADDING.isdisjoint(file.outside_names.get(name, ()))
        ):
            return Temporary.YES
        return self._origin


@dataclass
class RunHistory:
    """One process tree, from its start to its end."""

    tree: int
    parent: int  # the pid that starts the tree's first process
    root: PidLifetime | None = None
    pids: set[int] = field(default_factory=set)
    files: dict[FileId, FileHistory] = field(default_factory=dict)
    outsider_names: dict[int, bytes | None] = field(default_factory=dict)
    lost: Counter[str] = field(default_factory=Counter)
    blind: list[str] = field(default_factory=list)  # why it may have been missed as a whole
    forks: int = 0
    file_uses: int = 0
    argv_bytes: int = 0
