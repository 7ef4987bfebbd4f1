"""The rules. Each is a pure function from one file's history to proofs, a doubt or nothing.

docs/attribution.md lists them, and a test holds that list to the table at the end of this file.
"""

import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct

from tracer.attribution.history import (
    ADDING,
    CONTENT,
    CREATING,
    READING,
    REMOVING,
    Answer,
    FileActivity,
    FileHistory,
)
from tracer.attribution.policy import LOCK_ENDINGS
from tracer.events import FILE_TIME_TICK, Action, Condition, Names, Sight
from tracer.results import ProcessInfo
from tracer.system.argv import script_in
from tracer.text import plain

_OTHER_WRITERS = frozenset(
    {
        Condition.HELD_BY_OUTSIDER,
        Condition.MAPPED_BY_OUTSIDER,
        Condition.UNCERTAIN_PID,
        Condition.UNREPORTED,
    }
)
_USE_EBPF = "the ebpf backend on ext4 can tell"


class Proof(Struct, frozen=True, gc=False):
    """A member of the tree changed the file."""

    activity: FileActivity
    op: Action
    names: Names | None = None  # the names given or taken; None for a change to the file itself


Proofs = Iterator[Proof]


# ---- Proofs without a tracer ----


def upper_layer(file: FileHistory) -> Proofs:
    """The overlay's upper layer shows the change, and only the tree could reach that overlay."""
    for activity in file.own.values():
        if activity.in_upper_layer:
            yield from (Proof(activity, Action.CREATE, (name,)) for name in activity.added)
            for name, op in activity.removed.items():
                yield Proof(
                    activity, Action.REPLACE if op is Action.REPLACE else Action.DELETE, (name,)
                )
            changes = (Action.WRITE, Action.TOUCH, Action.METADATA)
            yield from (Proof(activity, op) for op in changes if op in activity.reported)


# ---- Proofs about names ----


def name_added(file: FileHistory) -> Proofs:
    """fanotify reported that a member created the file, or linked or moved it to a name."""
    if _may_be_special(file):
        return
    for activity in file.own.values():
        for name, op in activity.added.items():
            if op is not Action.CARRIED_IN:
                yield Proof(activity, Action.CREATE, (name,))


def name_removed(file: FileHistory) -> Proofs:
    """fanotify reported that a member deleted a name, or moved it or its folder, or replaced it."""
    for activity in file.own.values():
        for name, op in activity.removed.items():
            yield Proof(
                activity, Action.REPLACE if op is Action.REPLACE else Action.DELETE, (name,)
            )


def carried_in(file: FileHistory) -> Proofs:
    """A member moved a folder, and the file is older than the move or a member made it."""
    was_moved = file.was_unwatched and any(Action.MOVE_IN in each.reported for each in file.folders)
    for activity in file.own.values():
        for name, op in activity.added.items():
            if op is Action.CARRIED_IN:
                yield Proof(activity, Action.CREATE, (name,))
        if was_moved and Action.MADE_HERE in activity.traced:
            yield Proof(activity, Action.CREATE)


def traced_create(file: FileHistory) -> Proofs:
    """The probes saw a member create the file in a new folder, before that had a mark."""
    # If fanotify never saw the file, the probes must have seen who removed it.
    is_confirmed = file.is_known_to_fanotify or Action.DELETE in file.outside_ops | file.traced
    if is_confirmed and not file.before and Action.CREATE not in file.reported | file.outside_ops:
        yield from (Proof(a, Action.CREATE) for a in file.own.values() if a.traced & CREATING)


def traced_move(file: FileHistory) -> Proofs:
    """The probes saw one member move or link the file, and put something in its new folder."""
    if not (file.was_unwatched and file.is_regular and file.folders):
        return
    for lifetime, activity in file.own.items():
        on_folder = file.folders[0].own.get(lifetime)
        if (
            Action.MOVED_ANYWHERE in activity.traced
            and on_folder
            and Action.ENTRIES_MOVED in on_folder.traced
        ):
            yield Proof(activity, Action.CREATE)


# ---- Proofs about content and times ----


def traced_write(file: FileHistory) -> Proofs:
    """The probes saw a member write to the file, truncate it or allocate in it."""
    for activity in _confirmed(file):
        if Action.TRUNCATE in activity.traced:
            yield Proof(activity, Action.TRUNCATE)
        if activity.traced & {Action.WRITE, Action.ALTER}:
            yield Proof(activity, Action.WRITE)
        if Action.OUTPUT in activity.traced:
            yield Proof(activity, Action.OUTPUT)


def mapped_store(file: FileHistory) -> Proofs:
    """The filesystem dirtied a page of the file for a member's store through a mapping."""
    yield from (Proof(a, Action.WRITE) for a in _confirmed(file) if Action.STORE in a.traced)


def traced_touch(file: FileHistory) -> Proofs:
    """The probes saw a member set the file's mtime, and it is not what it was."""
    if file.has_changed:
        yield from (Proof(a, Action.TOUCH) for a in _confirmed(file) if Action.TOUCH in a.traced)


def reported_write(file: FileHistory) -> Proofs:
    """fanotify reported that a member modified the file."""
    for activity in file.own.values():
        # It reports a truncation, and a touch of the mtime alone, in the same way.
        is_known = activity.traced & {Action.TRUNCATE, Action.TOUCH}
        may_be_output = Condition.REDIRECTED in file.conditions
        if (
            Action.WRITE in activity.reported
            and file.is_regular
            and not (is_known or may_be_output)
        ):
            yield Proof(activity, Action.WRITE)


def failed_write(file: FileHistory) -> Proofs:
    """A member's write call set the mtime, and then wrote nothing."""
    for activity in _confirmed(file):
        has_written = (activity.traced | activity.reported) & {
            Action.WRITE,
            Action.ALTER,
            Action.OUTPUT,
        }
        if Action.WRITE_STARTED in activity.traced and not has_written:
            yield Proof(activity, Action.TOUCH)


def sole_touch(file: FileHistory) -> Proofs:
    """A member set an attribute, the mtime moved, and nobody else can have moved it.

    This proves a plain `touch` without the probes: fanotify reports that only as "attributes set".
    """
    before, after = file.before, file.after
    if not file.may_hide_touch or not before or not after or before.mtime == after.mtime:
        return
    has_other_writers = file.outside_ops - READING or file.conditions & _OTHER_WRITERS
    # A write that nothing reports leaves the atime alone, and an mtime of when it happened.
    is_recent = before.ctime - FILE_TIME_TICK <= after.mtime <= after.ctime
    may_be_a_write = Action.WRITE in file.reported or (is_recent and before.atime == after.atime)
    if has_other_writers or may_be_a_write:
        return
    yield from (Proof(a, Action.TOUCH) for a in file.own.values() if Action.METADATA in a.reported)


def attributes(file: FileHistory) -> Proofs:
    """fanotify reported that a member set the file's mode, owner or other attributes."""
    yield from (
        Proof(a, Action.METADATA) for a in file.own.values() if Action.METADATA in a.reported
    )


def _confirmed(file: FileHistory) -> Iterator[FileActivity]:
    """The activities whose traced changes are real changes of this very file."""
    is_own = any(traced_create(file)) or any(traced_move(file))
    is_exact = Sight.INODES in file.sight and file.has_changed
    for activity in file.own.values():
        # A descriptor can come to mean another file during the call, so it proves nothing alone.
        if is_exact or is_own or activity.reported & {Action.WRITE, Action.METADATA}:
            yield activity


def _may_be_special(file: FileHistory) -> bool:
    """Whether it was gone before anyone looked, and may have been a link, pipe or socket."""
    return not file.type and file.reported == {Action.CREATE} and not file.traced


# ---- Doubts ----


def relayed(file: FileHistory) -> str | None:
    """A daemon that had got data from the tree changed the file, or its new child did."""
    if daemon := relaying_daemon(file):
        name = os.path.basename(script_in(daemon.argv) or daemon.comm)
        return (
            f"The test sent data to {plain(name)} [{daemon.pid}], and that process or a "
            "child of it then changed this file; keep the test from talking to it, or list it "
            "under `talks_to`."
        )
    return None


def relaying_daemon(file: FileHistory) -> ProcessInfo | None:
    ops = {op for pid in file.relayed for op in file.outside[pid]}
    if Action.CREATE in ops and Action.DELETE in ops and not file.before and not file.after:
        return None
    for pid, daemon in file.relayed.items():
        # It may only have set the mode, or have opened the file without writing.
        if file.differs or file.outside[pid] & (ADDING | REMOVING | CONTENT):
            return daemon
    return None


def uncertain_pid(file: FileHistory) -> str | None:
    """A process changed the file, and its pid may have been a member's."""
    if Condition.UNCERTAIN_PID in file.conditions:
        return (
            "A process changed it whose pid was being reused, whose start the kernel did not "
            "report, or that was just becoming the test, so it may have been the test's; run the "
            "test again."
        )
    return None


def hidden_write(file: FileHistory) -> str | None:
    """The file changed while the tree could write to it in a way that the backend can't see."""
    reported, outside = file.reported, file.outside.values()
    could_write = Action.POSSIBLE_WRITE in file.traced
    if Sight.WRITES not in file.sight:
        could_write |= Action.OPEN_WRITABLE in reported | file.traced
        # The last close can fall to a kernel worker, and come late or under its pid.
        could_write |= Action.OPEN in reported and (
            Action.CLOSE_READ not in reported or {Action.OPEN_WRITABLE} in outside
        )
    is_new_and_empty = not file.before and file.after and not file.after.size
    if could_write and file.is_regular and file.has_changed and not is_new_and_empty:
        return (
            "It changed while the test had it open for writing or mapped, and writes through a "
            f"mapping or asynchronous I/O could not be seen; open it read-only, or {_USE_EBPF}."
        )
    return None


def output_or_write(file: FileHistory) -> str | None:
    """A member modified the file that holds the run's output, and the probes did not see how."""
    if Condition.REDIRECTED in file.conditions and any(
        Action.WRITE in each.reported
        and (Action.OUTPUT not in each.traced or Sight.WRITES not in file.sight)
        for each in file.own.values()
    ):
        return (
            "The test's output was redirected to it, and it could not be seen whether the test "
            "also wrote it by name; redirect the output elsewhere."
        )
    return None


def touch_or_chmod(file: FileHistory) -> str | None:
    """The tree set some attribute of a file that others changed or held too."""
    if file.may_hide_touch and file.has_changed:
        return (
            "The test set its mode or its times while others were changing it, and it could not be "
            f"seen which; {_USE_EBPF}."
        )
    return None


def unwatched_folder(file: FileHistory) -> str | None:
    """The file was in a new folder before that had a mark, and the tree may have put it there."""
    if file.may_be_put_there_unseen:
        return (
            "It was in a new folder before that could be watched, or another program changed it "
            "too, and the test may have had a part; run the test again."
        )
    return None


def emptied_folder(file: FileHistory) -> str | None:
    """Something was removed from a folder that the tree had made, before that had a mark."""
    is_own = any(Action.CREATE in folder.reported for folder in (file, *file.folders))
    if Condition.EMPTIED in file.conditions and is_own and not file.sight:
        return (
            "A file came and went in this new folder before it could be watched, and another "
            f"process may have taken it; {_USE_EBPF}."
        )
    return None


def unconfirmed_change(file: FileHistory) -> str | None:
    """The probes saw a member change the file, and neither fanotify nor stat shows that."""
    is_unseen = not file.is_known_to_fanotify or file.was_unwatched
    # On a marked file, fanotify would have confirmed what a system call really did.
    if not is_unseen and Sight.INODES not in file.sight and file.before:
        return None
    # fanotify reports what becomes of a marked file's watched names, so these were other names.
    changes = CONTENT | CREATING | REMOVING if is_unseen else CONTENT
    if file.is_regular and file.traced & changes and not any(_confirmed(file)):
        return (
            "A probe saw the test change it, but the file shows no change or is gone; "
            "run the test again."
        )
    return None


def unknown_type(file: FileHistory) -> str | None:
    """A member made a name, which was gone before anyone saw whether it was a regular file."""
    if _may_be_special(file):
        return (
            "The test made this name and another process removed it at once, so it is unknown "
            "whether it was a file, a link or a socket; exempt it if it is harmless."
        )
    return None


def unknown_lock(file: FileHistory) -> str | None:
    """The tree changed a lock or pid file that may have been more than a lock."""
    is_lock = any(name.endswith(LOCK_ENDINGS) for name in file.names)
    is_changed = file.reported & (ADDING | REMOVING | CONTENT)
    if is_lock and is_changed and file.is_more_than_a_lock is Answer.MAYBE:
        return (
            "The test and another process both changed this lock or pid file, so it is unknown "
            "what it held; run the test again."
        )
    return None


def named_by_outsider(file: FileHistory) -> str | None:
    """The tree changed the file under an exempt name, and an outsider gave it a durable one."""
    if file.own and file.outside_ops & ADDING and _changes(file) & CONTENT:
        return (
            "The test changed it under an exempt name, and another process gave it this one; "
            "have the test use a file of its own."
        )
    return None


def restored_mtime(file: FileHistory) -> str | None:
    """The tree wrote the file, and its size and mtime are as before. Only `net` asks for more."""
    if not file.differs and _changes(file) & {Action.WRITE, Action.TRUNCATE}:
        return (
            "The test wrote it and put its size and mtime back, so it is unknown whether its "
            "content differs; have the test work on a copy."
        )
    return None


def link_race(file: FileHistory) -> str | None:
    """A member removed or replaced a link, and an outsider did so too."""
    if any(link.is_contested and link.before for link in file.links.values()):
        return "The test and another process both changed this link; run the test again."
    return None


def new_link_target(file: FileHistory) -> str | None:
    """A link came to lead to a file with no mark, or elsewhere without itself being changed."""
    on_its_way = [each for each in file.folders if each.type == stat.S_IFLNK]
    is_outsiders = any(each.outside for each in on_its_way) and not any(
        each.own for each in on_its_way
    )
    if Condition.RETARGETED in file.conditions and not is_outsiders:
        return (
            "This link came to lead to another file, because a link or folder on its way changed; "
            "make sure that the test leaves those alone."
        )
    if Condition.NEW_LINK_TARGET in file.conditions:
        return (
            "This link came to lead to a file that was not being watched, which anyone may have "
            "changed; it is watched from now on, so run the test again."
        )
    return None


def written_by_proxy(file: FileHistory) -> str | None:
    """A kernel thread or a FUSE server changed the file, on behalf of somebody unknown."""
    if Condition.PROXY in file.conditions:
        return (
            "A kernel thread or a FUSE server changed it, perhaps for the test; "
            "exempt it if it is a disk image or a backing file."
        )
    return None


def refused_move(file: FileHistory) -> str | None:
    """A call failed, or went otherwise, that would have worked on the real folder."""
    if Condition.REFUSED in file.conditions:
        return (
            "The test tried to move, link, remove, write or lock it in a way that does not work "
            "in the private copy, so it may have done less than on the real files; have it keep "
            "to files that it has made, on one side of the watched folder's edge."
        )
    return None


def stale_copy(file: FileHistory) -> str | None:
    """An outsider changed the real file, and the tree went on with its own copy."""
    if Condition.STALE in file.conditions:
        return (
            "Another program changed it after the test had got a private copy, so the test may "
            "have missed that change; run the test again, or have it open the file read-only."
        )
    return None


def after_difference(file: FileHistory) -> str | None:
    """The tree changed its copy of the file only after that copy had made a difference to it."""
    if Condition.AFTER_DIFFERENCE in file.conditions and _changes(file) - {Action.METADATA}:
        return (
            "The test changed it after a call had gone otherwise in the private copy, so it may "
            "not do that on the real files; remove that difference, and run the test again."
        )
    return None


def bypassed_copy(file: FileHistory) -> str | None:
    """A real file changed that the tree could reach, and there was no tracer to say who did it."""
    if Condition.BYPASSED in file.conditions:
        return (
            "It changed, and the test could reach the real file, which is shared or linked from "
            "outside the watch; with sudo, `--backend ebpf` can tell who changed it."
        )
    return None


def unmapped_owner(file: FileHistory) -> str | None:
    """The owner may change the file, but an overlay without root would have refused that."""
    if Condition.UNMAPPED in file.conditions:
        return (
            "It or a folder above it has another owner or group, so without root a change to it "
            "fails unseen; give it your own with chown, exempt it, or use sudo."
        )
    return None


def unreported_change(file: FileHistory) -> str | None:
    """The file changed with no event from anybody, and no outsider has it mapped."""
    if Condition.UNREPORTED in file.conditions or (file.is_regular and file.is_unexplained):
        return (
            "It changed and no process was reported to change it, as happens through a loop device "
            "or a lower filesystem; find what writes it, or exempt it."
        )
    return None


class Rule(NamedTuple):
    """A row of the table. Its name is stored with each result."""

    name: str
    prove: Callable[[FileHistory], Proofs] | None = None
    doubt: Callable[[FileHistory], str | None] | None = None


# In order. The first rule to prove a change gets the credit for it. If nothing durable is proved
# of a file, the first doubt stands.
RULES = (
    Rule("upper-layer", prove=upper_layer),
    Rule("name-added", prove=name_added),
    Rule("name-removed", prove=name_removed),
    Rule("carried-in", prove=carried_in),
    Rule("traced-create", prove=traced_create),
    Rule("traced-move", prove=traced_move),
    Rule("traced-write", prove=traced_write),
    Rule("mapped-store", prove=mapped_store),
    Rule("traced-touch", prove=traced_touch),
    Rule("reported-write", prove=reported_write),
    Rule("failed-write", prove=failed_write),
    Rule("sole-touch", prove=sole_touch),
    Rule("attributes", prove=attributes),
    Rule("relayed", doubt=relayed),
    Rule("after-difference", doubt=after_difference),
    Rule("uncertain-pid", doubt=uncertain_pid),
    Rule("unwatched-folder", doubt=unwatched_folder),
    Rule("emptied-folder", doubt=emptied_folder),
    Rule("hidden-write", doubt=hidden_write),
    Rule("output-or-write", doubt=output_or_write),
    Rule("touch-or-chmod", doubt=touch_or_chmod),
    Rule("unconfirmed-change", doubt=unconfirmed_change),
    Rule("unknown-type", doubt=unknown_type),
    Rule("unknown-lock", doubt=unknown_lock),
    Rule("named-by-outsider", doubt=named_by_outsider),
    Rule("restored-mtime", doubt=restored_mtime),
    Rule("link-race", doubt=link_race),
    Rule("new-link-target", doubt=new_link_target),
    Rule("written-by-proxy", doubt=written_by_proxy),
    Rule("unmapped-owner", doubt=unmapped_owner),
    Rule("refused-move", doubt=refused_move),
    Rule("stale-copy", doubt=stale_copy),
    Rule("bypassed-copy", doubt=bypassed_copy),
    Rule("unreported-change", doubt=unreported_change),
)


def depends_on_unreported_change(file: FileHistory) -> bool:
    """Whether a late report from an outsider, or its mapping, would change the rules' answer."""
    if not file.is_regular or not file.is_unexplained or hidden_write(file):
        return False
    return _changes(file) <= {Action.METADATA}


def proofs(file: FileHistory) -> Proofs:
    """All that is proved of the file, whether or not it counts."""
    return (proof for rule in RULES if rule.prove for proof in rule.prove(file))


def _changes(file: FileHistory) -> set[Action]:
    return {proof.op for proof in proofs(file)}
