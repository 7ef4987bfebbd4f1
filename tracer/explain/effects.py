"""What a run did outside the watch: files that stay changed, connections and signals."""

import os
from collections.abc import Iterable
from functools import cache

from tracer.events import Action, Addressed, Changed, Event
from tracer.results import ChangedFile, Effects, Op, Run, SentSignal
from tracer.system.paths import folders_above, is_within

_FOLLOWS_LINKS = frozenset({Action.TOUCH, Action.TRUNCATE, Action.METADATA})
# Of several changes to one file, the first of these is the one that is listed.
_LISTED = (
    Action.CREATE,
    Action.REPLACE,
    Action.WRITE,
    Action.TRUNCATE,
    Action.TOUCH,
    Action.METADATA,
)
_ANY_HOST = (b"0.0.0.0", b"[::]")
_LOOPBACK = (b"127.", b"[::1]", b"[::ffff:127.", *_ANY_HOST)


def resolved_path(path: bytes, op: Action) -> bytes:
    """The file that a call of this kind acted on, with the links on its way resolved."""
    folder, name = os.path.split(path)
    if op in _FOLLOWS_LINKS:
        return os.path.realpath(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def effects_of(run: Run, events: list[Event], ignored: Iterable[bytes]) -> Effects:
    """`ignored` are the watched folders and meshtrace's own."""
    files, resolve = _Files(), cache(resolved_path)
    for event in events:
        if isinstance(event, Changed):
            files.enter(event, resolve(event.path, event.op))
    folders = [os.path.realpath(folder) for folder in ignored]
    judged = {os.path.realpath(write.path) for write in run.writes}
    changed = (
        ChangedFile(path, Op(op))
        for path, op in sorted(files.lasting(run.started).items())
        if path not in judged and not any(is_within(path, folder) for folder in folders)
    )
    addresses = [event for event in events if isinstance(event, Addressed)]
    bound = {each.address for each in addresses if each.is_bound}
    connects = (a.address for a in addresses if not a.is_bound and not _is_own(a.address, bound))
    signals = (event for event in events if isinstance(event, SentSignal))
    return Effects(tuple(changed), (*dict.fromkeys(connects),), (*dict.fromkeys(signals),))


def _is_own(address: bytes, bound: set[bytes]) -> bool:
    port = address.rpartition(b":")[2]
    is_bound_to_any = any(host + b":" + port in bound for host in _ANY_HOST)
    return address in bound or (address.startswith(_LOOPBACK) and is_bound_to_any)


class _Files:
    """What has happened to each path so far."""

    def __init__(self) -> None:
        self._ops: dict[bytes, set[Action]] = {}
        self._folders: set[bytes] = set()  # above those paths
        self._old: dict[int, tuple[bytes, bool]] = {}  # by pid: a rename's source, and if it is new

    def enter(self, change: Changed, path: bytes) -> None:
        ops, op = self._ops.setdefault(path, set()), change.op
        self._folders.update(folders_above(path))
        if change.is_new_name and change.pid in self._old:
            source, is_new = self._old.pop(change.pid)
            self._move_below(source, path)
            # rename() does not say whether the name was in use. If it was not, this is temporary.
            ops |= {Action.MOVE_IN} if is_new and not ops else set()
        if op in (Action.DELETE, Action.MOVE_OUT):
            is_new = bool(ops & {Action.CREATE, Action.MOVE_IN})
            self._ops[path] = set() if is_new else {Action.DELETE}
            if op is Action.MOVE_OUT:
                self._old[change.pid] = path, is_new
        elif op in (Action.CREATE, Action.MOVE_IN, Action.REPLACE) and Action.DELETE in ops:
            self._ops[path] = {Action.REPLACE}
        else:
            ops.add({Action.MOVE_IN: Action.CREATE, Action.ALTER: Action.WRITE}.get(op, op))

    def lasting(self, began: float) -> dict[bytes, Action]:
        found: dict[bytes, Action] = {}
        for path, ops in self._ops.items():
            try:
                mtime = os.lstat(path).st_mtime
            except (FileNotFoundError, NotADirectoryError):
                found |= {path: Action.DELETE} if Action.DELETE in ops else {}
                continue
            except OSError:
                mtime = began
            # A mapping may never have been stored to.
            ops = ops | {Action.WRITE} if Action.POSSIBLE_WRITE in ops and mtime >= began else ops
            if op := next((op for op in (*_LISTED, Action.DELETE) if op in ops), None):
                found[path] = op
        return found

    def _move_below(self, source: bytes, target: bytes) -> None:
        if source not in self._folders:
            return
        for path in [*self._ops]:
            if path.startswith(source + b"/"):
                moved = target + path[len(source) :]
                self._ops[moved] = self._ops.pop(path)
                self._folders.update(folders_above(moved))
