"""Joins a run's durable writes with the system calls that made them, and so with their stacks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from tracer.events import Action, Changed
from tracer.explain.effects import resolved_path
from tracer.explain.stacks import Stack, Stacks
from tracer.explain.timeline import ProcessMoment, Timeline
from tracer.results import Frame, Op, Run, Write
from tracer.system.paths import folders_above

# The calls that can be behind each kind of write.
_CALLS = {
    Op.WRITE: {Action.WRITE, Action.POSSIBLE_WRITE, Action.ALTER},
    Op.TRUNCATE: {Action.TRUNCATE},
    Op.TOUCH: {Action.TOUCH},
    Op.METADATA: {Action.METADATA},
    Op.CREATE: {Action.CREATE, Action.MOVE_IN, Action.REPLACE},
    Op.REPLACE: {Action.CREATE, Action.MOVE_IN, Action.REPLACE},
    Op.DELETE: {Action.DELETE, Action.MOVE_OUT, Action.REPLACE},
}
_CARRIED = _CALLS[Op.WRITE] | {
    Action.TRUNCATE,
    Action.TOUCH,
    Action.METADATA,
}  # to a file's later names
_MOVES = {Action.MOVE_IN, Action.MOVE_OUT, Action.REPLACE}
_UNTIMED = "the system call behind it was not recorded; see the limits of `explain`"


class WriteStacks:
    """Finds each write's stack. Create it before `Timeline.follow`, and ask it afterwards."""

    def __init__(self, timeline: Timeline, changes: list[Changed], is_traced: bool) -> None:
        """Without a tracer, a write has no process, and a call does not say how much it wrote."""
        self._is_traced = is_traced
        self._timeline, self._resolve = timeline, cache(resolved_path)
        self._moments: dict[tuple[int, bytes], list[ProcessMoment]] = defaultdict(
            list
        )  # by pid and path
        content: dict[bytes, list[ProcessMoment]] = defaultdict(list)
        old_names: dict[int, bytes] = {}  # by pid
        self._first_writes: dict[int, ProcessMoment] = {}  # by the time that the file was opened
        for change in changes:
            if not (image := timeline.image_at(change.pid, change.at)):
                continue
            moment, path = image.moment(change.at, change), self._resolve(change.path, change.op)
            self._moments[change.pid if is_traced else 0, path].append(moment)
            if change.op is Action.WRITE:
                self._first_writes.setdefault(change.opened, moment)
            if change.op in _CARRIED:
                content[path].append(moment)
            elif change.is_new_name:
                content[path] = content.pop(old_names.get(change.pid, b""), [])
                for each in content[path]:
                    self._moments[each.image.pid, path].append(each)
            elif change.op is Action.DELETE:
                content.pop(path, None)
            old_names[change.pid] = path

    def added_to(self, run: Run, stacks: Stacks, why_untimed: str | None) -> tuple[Write, ...]:
        """The writes with their stacks. One that came from several lines is split."""
        why = why_untimed or _UNTIMED
        return tuple(
            part
            for write in run.writes
            for part in (self._parts(run, write, stacks, why) if write.rule.durable else [write])
        )

    def _parts(self, run: Run, write: Write, stacks: Stacks, why: str) -> Iterator[Write]:
        process, sizes = run.processes[write.process], Counter[Stack]()
        for moment in self._moments_of(process.pid if self._is_traced else 0, write):
            assert moment.change
            sizes[stacks.at(moment, self._is_redirect(moment))] += moment.change.size
        rest = (write.size or 0) - sizes.total()
        if (rest > 0 and self._is_traced) or not sizes:
            images = [
                each
                for each in self._timeline.images[process.pid]
                if each.argv == (process.argv and process.argv[: len(each.argv or ())])
            ]
            sizes[stacks.without_line(images[-1], why) if images else ()] += max(rest, 0)
        tool = Frame(run.author(write), None, why="no script was on the way to this write")
        for place, (stack, size) in enumerate(sizes.items()):
            test = next((frame.test for frame in stack if frame.test), None)
            part = replace(write, stack=stack or (tool,), test=test)
            if len(sizes) > 1 and write.op is Op.WRITE:
                sample = write.sample[:size] if place == 0 else b""
                known = size if self._is_traced else None
                part = replace(part, size=known, sample=sample, ranges=(), ranges_clipped=True)
            yield part

    def _moments_of(self, pid: int, write: Write) -> list[ProcessMoment]:
        names = {self._resolve(write.path, op) for op in (Action.CREATE, Action.TOUCH)}
        above = {folder for name in names for folder in folders_above(name)}
        calls = _CALLS[write.op]
        if not self._is_traced and write.op is not Op.DELETE:
            calls = calls | {Action.OPEN_WRITABLE, Action.MOVE_IN, Action.METADATA}
        for paths, ops in ((names, calls), (above, calls & _MOVES)):
            moments = {each for path in paths for each in self._moments.get((pid, path), ())}
            if found := [each for each in moments if each.change and each.change.op in ops]:
                return sorted(found, key=lambda each: each.at)
        return []

    def _is_redirect(self, moment: ProcessMoment) -> bool:
        """Whether this opens a file that the same command does not write, as a group's `>` does."""
        if not moment.change or moment.change.opened != moment.at:
            return False
        write = self._first_writes.get(moment.at)
        return not (write and write.position and write.position is moment.position)
