"""What each writer did to a file, from the observer's reports and the text before and after.

fanotify reports an append just as it does a trim, so only the text can tell them apart. And it
gives no times, so several writers may share one pair of states.
"""

from collections.abc import Iterator, Sequence, Set
from itertools import takewhile
from typing import NamedTuple

from tracer.attribution.history import ADDING, CONTENT, REMOVING
from tracer.events import Action
from tracer.results import Actor, FileEffect

WRITING = (CONTENT - {Action.TOUCH}) | {Action.OUTPUT}
_ATTRIBUTE_SETTERS = frozenset({b"chmod", b"chown", b"chgrp", b"setfacl"})
_DISCARDING = ADDING | REMOVING | {Action.TRUNCATE}


class Writer(NamedTuple):
    """Who changed a file."""

    actor: Actor
    program: bytes = b""  # a test's name, or else the process's
    script: bytes | None = None


class Act(NamedTuple):
    """What one process was reported to do."""

    writer: Writer
    ops: Set[Action]
    file: int = 0  # tells apart the files that had the path
    rewrites: bool = False  # it truncated the file, or put another in its place
    only_cuts: bool = False  # its command shows that it kept some lines and added none
    sample: bytes = b""  # the first bytes that it wrote, if it was traced

    @property
    def discards(self) -> bool:
        return self.rewrites or not self.ops.isdisjoint(_DISCARDING)


class Text(NamedTuple):
    """A file's size, and its last bytes if those are known."""

    size: int
    tail: bytes | None


class Change(NamedTuple):
    """One path, from one look at it to the next."""

    before: Text | None  # None if no file was there
    after: Text | None  # None if it is gone, or has been changed again
    has_new_mtime: bool
    has_same_atime: bool  # its atime is now its mtime, as after `touch`
    is_owned: bool
    acts: Sequence[Act]  # in the order of each one's last report


def effects(change: Change) -> Iterator[tuple[Writer, FileEffect]]:
    """Each writer that may have given the file its mtime, and what it did."""
    acts = [act for act in change.acts if change.has_new_mtime or act.ops & WRITING]
    acts = [act for act in acts if act.ops - REMOVING]
    real = [act for act in acts if act.writer.actor.is_real]
    others = [act for act in change.acts if not act.writer.actor.is_real]
    for act in acts:
        writer = act.writer
        if not writer.actor.is_real:
            yield writer, FileEffect.REWRITTEN if act.ops & WRITING else FileEffect.TOUCHED
        elif act.ops & (WRITING | ADDING):
            effect = _effect_of_write(change, act, real, others)
            if not effect and act.only_cuts:
                effect = FileEffect.TRIMMED
            if effect or writer.actor is Actor.OWNER:
                yield writer, effect or FileEffect.REWRITTEN
            else:
                yield Writer(Actor.UNKNOWN), FileEffect.REWRITTEN
        elif writer.program in _ATTRIBUTE_SETTERS:
            continue
        elif Action.METADATA in act.ops and _is_touch(change, writer, others):
            yield writer, FileEffect.TOUCHED
        elif change.after and len(acts) == 1 and Action.METADATA not in act.ops:
            # Of a write through a mapping, only the close is reported.
            yield writer, text_effect(change.before, change.after) or FileEffect.REWRITTEN
        elif not any(each.ops & (WRITING | ADDING) for each in real):
            yield Writer(Actor.UNKNOWN), FileEffect.TOUCHED


def _is_touch(change: Change, writer: Writer, others: Sequence[Act]) -> bool:
    """fanotify reports a touch as it does chmod. In an owned file it makes no difference."""
    if writer.program == b"touch" or (change.is_owned and others):
        return True
    return change.has_same_atime and not others


def _effect_of_write(
    change: Change, act: Act, real: Sequence[Act], others: Sequence[Act]
) -> FileEffect | None:
    """None if the text does not show it."""
    # The text shows what real runs did if the others only added bytes that were traced.
    added = b"".join(each.sample for each in others)
    is_shown = not any(each.discards or (each.ops & WRITING and not each.sample) for each in others)
    is_alone = is_shown and change.after and not any(each.discards for each in real)
    is_append = act.ops & WRITING and not act.rewrites and not (is_shown and act.ops & ADDING)
    if is_append and not is_alone:
        return FileEffect.EXTENDED
    later = takewhile(lambda each: each is not act, reversed(change.acts))
    if any(_hides(each, act) for each in later):
        return None
    if not change.after:
        return None
    before = change.before or Text(0, b"")
    tail = None if before.tail is None else before.tail + added
    effect = text_effect(Text(before.size + len(added), tail), change.after)
    if effect is FileEffect.TRIMMED or (effect is FileEffect.TOUCHED and change.is_owned):
        return effect
    if not is_shown or (added and act.rewrites):
        return None  # A test may have made up for a trim, since only its first write is sampled.
    if not effect and not change.is_owned and before.size == change.after.size:
        return FileEffect.REWRITTEN
    return effect


def _hides(later: Act, act: Act) -> bool:
    """Whether the text that one process wrote may have been discarded by another."""
    if not later.writer.actor.is_real:
        return later.discards
    truncates = later.ops & WRITING and later.rewrites
    replaces = later.ops & ADDING and later.file != act.file
    return later.writer != act.writer and bool(truncates or replaces)


def text_effect(before: Text | None, after: Text) -> FileEffect | None:
    """How a file's text changed. None if too little is known of it."""
    before = before or Text(0, b"")
    if after.size > before.size:
        return FileEffect.EXTENDED
    if not after.size:
        return FileEffect.TRIMMED if before.size else FileEffect.TOUCHED
    if before.tail is None or after.tail is None:
        return None
    if after.size == before.size:
        is_same = before.tail.endswith(after.tail)
        return FileEffect.TOUCHED if is_same else FileEffect.REWRITTEN
    last = after.tail
    if len(before.tail) < before.size:
        # If lines were dropped from its end, the new tail reaches back further than the old.
        last = last[-len(before.tail) // 2 :]
    lines = last.splitlines()
    is_cut = len(last) < after.size  # perhaps in the middle of a line
    is_old = set(lines[1:] if is_cut else lines) <= set(before.tail.splitlines())
    # `tail -c` cuts a line too. A short file that ends like the last may be a new value, though.
    is_suffix = len(lines) > 1 and before.tail.endswith(last)
    is_trim = is_suffix or (is_old and len(lines) > is_cut)
    return FileEffect.TRIMMED if is_trim else FileEffect.REWRITTEN
