"""What happened to each file during one run. The rules read nothing else."""

import itertools
import stat
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from tracer import limits
from tracer.attribution.lineage import PidLifetime, Program
from tracer.events import (
    UNKNOWN_PID,
    Action,
    Condition,
    Contacted,
    FileId,
    FileState,
    LinkTarget,
    Names,
    Sight,
)
from tracer.results import ProcessInfo
from tracer.system.paths import folders_above

ADDING = frozenset({Action.CREATE, Action.MOVE_IN, Action.CARRIED_IN})
REMOVING = frozenset({Action.DELETE, Action.MOVE_OUT, Action.REPLACE})
READING = frozenset({Action.OPEN, Action.CLOSE_READ})
CONTENT = frozenset({Action.WRITE, Action.TRUNCATE, Action.ALTER, Action.STORE, Action.TOUCH})
CREATING = frozenset({Action.CREATE, Action.NEW_INODE})
_NUMBERS = itertools.count()


class Answer(Enum):
    """Yes, no or unknown. A proof needs a certain answer, and MAYBE gives a doubt."""

    NO = auto()
    MAYBE = auto()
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


class FileActivity(Struct, eq=False):
    """What one member of the tree did to one file."""

    program: Program
    reported: set[Action] = set()  # by fanotify
    traced: set[Action] = set()  # by the probes
    names: Names = ()  # the file's names when this process first changed it
    names_at_close: Names = ()  # for changes that fanotify does not report
    added: dict[bytes, Action] = {}  # the names that it gave, and how
    removed: dict[bytes, Action] = {}
    size: int | None = None
    ranges: list[tuple[int, int]] = []
    clipped: bool = False
    sample: bytes = b""
    in_copy: bool = False  # it acted on the run's private copy of the file
    on_real_file: bool = False
    in_upper_layer: bool = False  # known from that copy alone, and standing for the whole tree
    is_checkpoint: bool = False  # SQLite applied a live database's journal to its copy

    @property
    def landed(self) -> bool:
        return self.on_real_file or not self.in_copy


class FileHistory(Struct, eq=False):
    """One file during one run."""

    id: FileId
    type: int = 0  # as in st_mode, or 0 if it was gone before anyone looked
    names: dict[bytes, None] = {}  # all that matter to this run, in order
    own: dict[PidLifetime, FileActivity] = {}
    outside: dict[int, set[Action]] = {}  # by pid
    outside_names: dict[bytes, set[Action]] = {}  # the same, by name
    last_outside_change: dict[int, int] = {}  # journal positions, by pid
    conditions: set[Condition] = set()
    folders: tuple["FileHistory", ...] = ()  # see ConditionFound
    # Where the probes saw it, in order: a watched folder, and the path below that.
    traced_paths: dict[tuple[FileId, bytes], None] = {}
    named_pid: int | None = None  # if a pid file: the pid in it before the tree's first change

    # Filled in when the run has ended
    sight: Sight = Sight.NONE
    before: FileState | None = None
    after: FileState | None = None
    names_before: Names = ()
    names_after: Names = ()
    names_live_outsider: bool = False  # it was the pid file of a process that still runs
    # For a file that only the probes saw: what the tree did to a folder above it.
    folder_removed: bool = False
    folder_moved_in: bool = False
    # By each name of a link that the tree changed.
    links: dict[bytes, LinkChange] = {}
    # By the pid of an outside writer: the daemon that it is, or that started it, for this run.
    relayed: dict[int, ProcessInfo] = {}

    @property
    def is_relevant(self) -> bool:
        """Whether it can bear on the verdict. Otherwise only outsiders used it."""
        return bool(self.own or self.conditions or self.relayed)

    @property
    def is_regular(self) -> bool:
        return self.type in (stat.S_IFREG, 0)

    @property
    def reported(self) -> set[Action]:
        return set().union(*[activity.reported for activity in self.own.values()])

    @property
    def traced(self) -> set[Action]:
        return set().union(*[activity.traced for activity in self.own.values()])

    @property
    def outside_ops(self) -> set[Action]:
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
        return self.differs or Action.WRITE in self.reported | self.outside_ops

    @property
    def is_unexplained(self) -> bool:
        """Whether it differs although nobody was reported to change it."""
        return (
            bool(self.own and self.before and self.after)
            and self.differs
            and Action.WRITE not in self.reported
            and self.outside_ops.isdisjoint({Action.WRITE, Action.METADATA, Action.OPEN_WRITABLE})
            and Condition.MAPPED_BY_OUTSIDER not in self.conditions
        )

    @property
    def may_hide_touch(self) -> bool:
        """fanotify reports touch just as it does chmod."""
        return (
            self.is_regular and Action.METADATA in self.reported and Sight.TOUCHES not in self.sight
        )

    @property
    def was_unwatched(self) -> bool:
        """Whether it was in a new folder for a while, with no mark on either."""
        if Condition.UNWATCHED not in self.conditions or self.before:
            return False
        return Action.CREATE not in self.reported | self.outside_ops

    @property
    def may_be_put_there_unseen(self) -> bool:
        """Whether the tree had a way to put it in its new folder that nothing would report."""
        if not self.was_unwatched:
            return False
        return Sight.NEW_FOLDERS not in self.sight or any(
            Action.MOVE_IN in each.reported or Action.ENTRIES_MOVED in each.traced
            for each in self.folders
        )

    @property
    def is_more_than_a_lock(self) -> Answer:
        """Whether it holds more than a pid or a note, or is the pid file of a live outsider."""
        ends = [end for activity in self.own.values() for _, end in activity.ranges]
        size_before = self.before.size if self.before else 0
        if self.names_live_outsider or max([size_before, *ends]) > limits.LOCK_BYTES:
            return Answer.YES
        has_other_writers = Action.WRITE in self.outside_ops
        if self.named_pid == UNKNOWN_PID and has_other_writers:
            return Answer.MAYBE
        # Where the probes gave no ranges, only its final size tells how much the tree put in it.
        is_unmeasured = any(
            (each.added and not each.names and not each.names_at_close)
            or Action.ALTER in each.traced
            or (
                Action.WRITE in each.reported
                and not each.ranges
                and Action.TRUNCATE not in each.traced
            )
            for each in self.own.values()
        )
        if not is_unmeasured or (self.after and self.after.size <= limits.LOCK_BYTES):
            return Answer.NO
        if self.after:
            return Answer.MAYBE if has_other_writers else Answer.YES
        return Answer.NO if self.reported & REMOVING else Answer.MAYBE


class NameChanges:
    """The names that the tree gave to one file, and those that it took away."""

    def __init__(self, file: FileHistory, temporary_links: Set[bytes] = frozenset()) -> None:
        self._file, self._temporary_links, traced = file, temporary_links, file.traced
        self._added = {name for activity in file.own.values() for name in activity.added}
        self._removed = {name for activity in file.own.values() for name in activity.removed}
        self._is_removed = bool(self._removed or traced & REMOVING or file.folder_removed)
        self._is_made = not (traced | file.reported).isdisjoint(CREATING) and not file.names_before
        # Whether the tree gave it the names that nobody was seen to give.
        self._is_brought = Answer.YES if file.folder_moved_in else Answer.NO
        if file.may_be_put_there_unseen:
            in_own_folder = any(folder.reported & ADDING for folder in file.folders)
            self._is_brought = Answer.YES if in_own_folder else Answer.MAYBE

    def is_temporary(self, name: bytes) -> Answer:
        """Whether the run both gave the file this name and took it away again."""
        file, by_outsiders = self._file, self._file.outside_names.get(name, set())
        if name in file.names_before or name in file.names_after:
            return Answer.NO
        if Condition.UNCERTAIN_PID in file.conditions:
            return Answer.MAYBE
        if self._temporary_links and self._temporary_links & {name, *folders_above(name)}:
            return Answer.YES
        if by_outsiders & REMOVING and name not in self._removed:
            return Answer.NO
        # If it has other names now, they decide.
        if not (self._is_removed or file.names_after):
            return Answer.NO
        if name in self._added:
            return Answer.YES
        if by_outsiders & ADDING:
            return Answer.NO
        return Answer.YES if self._is_made else self._is_brought


@dataclass
class RunHistory:
    """One process tree, from its start to its end."""

    tree: int
    parent: int  # the pid that starts the tree's first process
    root: PidLifetime | None = None
    pids: set[int] = field(default_factory=set)
    files: dict[FileId, FileHistory] = field(default_factory=dict)
    outsider_names: dict[int, bytes | None] = field(default_factory=dict)
    contacts: dict[Contacted, int] = field(default_factory=dict)  # with its journal position
    lost: Counter[str] = field(default_factory=Counter)
    blind: list[str] = field(default_factory=list)  # why it may have been missed as a whole
    forks: int = 0
    file_uses: int = 0
    argv_bytes: int = 0
    entered: int = 0  # how far it has followed the recorder's journal
    tmux_words: set[bytes] = field(default_factory=set)  # from the argv of its tmux commands

    def add_condition(self, condition: Condition, names: Names) -> FileHistory:
        """Enter a fact about some names, whichever file has them."""
        file = FileHistory(FileId(0, next(_NUMBERS), -1), stat.S_IFREG, dict.fromkeys(names))
        file.conditions.add(condition)
        self.files[file.id] = file
        return file
