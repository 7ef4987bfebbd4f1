"""Stacks of source lines, through every script from the tool down to a process."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

from msgspec.structs import replace

from tracer import limits
from tracer.explain.bash_source import BashSource
from tracer.explain.split.scripts import read_script
from tracer.explain.timeline import Image, Position, ProcessMoment, Timeline
from tracer.explain.trace import Kind, StackLevel, Trace
from tracer.results import Frame, SlowLine
from tracer.system.argv import script_in
from tracer.system.paths import is_within
from tracer.text import decoded, plain

Stack = tuple[Frame, ...]

_TRACEABLE = re.compile(rb"bash|python[\d.]*")
# What bash names as the file of an exported function, or of code from `bash -c`.
_NO_FILE = (b"environment", b"main", b"bash", b"")
_ONLY_SETS_UP = re.compile(rb"(builtin |command )?(trap|ulimit|unset|enable) ")
_TEXT_BYTES = 400
_SLOW_LINES = 5
_NOT_REACHED = (
    "line tracing did not reach it, as happens after `env -i`, with a BASH_ENV or PYTHONPATH of "
    "the script's own, and with `python -I`"
)
_UNANNOUNCED = (
    "no single Python call fits: it was given an open descriptor, a C extension did it, or "
    "several threads could have"
)
_OFF = "bash's line number does not fit the file, as happens in a long `eval` or trap"


class Stacks:
    """Turns trace records into frames. It reads the scripts, so use it as the tools' owner."""

    def __init__(self, trace: Trace, folders: tuple[bytes, ...]) -> None:
        """`folders` are where to look for an untraced script that has a relative name."""
        self._trace, self._folders = trace, folders
        self._content = cache(read_script)
        self._lines = cache(lambda file: self._content(file).split(b"\n"))
        self._bash = cache(lambda file: BashSource(self._content(file)))
        self.frames_at = cache(self._frames_at)
        self._callers: dict[Image, Stack] = {}

    def at(self, moment: ProcessMoment, is_redirect: bool = False) -> Stack:
        """With `is_redirect`, the moment is that of opening a file that may be a group's output."""
        return _merged((*self._own(moment, is_redirect), *self._callers_of(moment.image.program)))

    def of_wait(self, moment: ProcessMoment) -> Stack:
        """Empty for a shell that waits for a subshell, which is on no line then."""
        return self.at(moment) if moment.position or not moment.image.has_records else ()

    def without_line(self, image: Image, why: str) -> Stack:
        """For a change whose time is unknown. A program without lines is placed all the same."""
        own = self._script(image, why if image.position else None)
        return _merged((*own, *self._callers_of(image.program)))

    def slowest(self, timeline: Timeline) -> tuple[SlowLine, ...]:
        time, runs = Counter[Frame](), Counter[Frame]()
        for position, spent in timeline.time.items():
            frames = self.frames_at(position, timeline.examples[position].program)
            if frames and frames[0].line:
                time[frames[0]] += spent
                runs[frames[0]] += timeline.runs[position]
        slowest = time.most_common(_SLOW_LINES)
        return tuple(SlowLine(frame, spent / 1e9, runs[frame]) for frame, spent in slowest)

    def _callers_of(self, program: Image) -> Stack:
        if program not in self._callers:
            frames: list[Frame] = []
            origin = program.origin
            while origin and len(frames) < limits.FRAMES:
                frames += self._own(origin)
                origin = origin.image.program.origin
            self._callers[program] = tuple(frames)
        return self._callers[program]

    def _own(self, moment: ProcessMoment, is_redirect: bool = False) -> Stack:
        """The frames within one program."""
        image, position = moment.image, moment.position
        if moment.at >= self._trace.broken_at:
            return self._script(image, f"the line trace had ended, because {self._trace.broken_by}")
        following = moment.following
        if is_redirect and following and following.kind is Kind.BASH and not position:
            position = Position(following._replace(places=()))  # The script opens with a group.
        if not position:
            return self._script(image, None)
        record = position.record
        if record.kind is Kind.STOP:
            why = f"line tracing stopped at `{plain(record.text)}`, so as not to disturb it"
            return self._script(image, why)
        if record.kind is Kind.PYTHON and not record.places:
            return self._script(image, "it had run too many lines for them all to be followed")
        if record.kind is not Kind.BASH and not record.places:
            return self._script(image, _UNANNOUNCED)
        frames = self.frames_at(position, image.program)
        if is_redirect and record.kind is Kind.BASH and moment.change:
            return self._redirect(moment, position, frames)
        if _ONLY_SETS_UP.match(record.text) and position.trap_depth is None:
            # Such a command does nothing itself, so the records of later ones are missing.
            return self._script(image, f"line tracing broke off at `{plain(record.text)}`")
        return frames

    def _redirect(self, moment: ProcessMoment, position: Position, last: Stack) -> Stack:
        """bash opens a group's output between two records, so it may be no part of the last one."""
        assert moment.change
        path, on_line = moment.change.path, []
        found = self._groups_entered(moment, path, last)
        if last and last[0].line:
            on_line = self._bash(last[0].file).redirects_of_commands(last[0].line)
        if any(each.may_open(path) for each in on_line):
            found.add(last)
        if len(found) == 1:
            return found.pop()
        if found:
            lines = " or ".join(sorted(f"{plain(each[0].file)}:{each[0].line}" for each in found))
            return self._script(moment.image, f"the file was opened by the redirect at {lines}")
        # The code of an `eval` or a trap is not among the file's commands.
        is_in_code = position.trap_depth is not None or b">" in position.record.text
        if not last or not last[0].line or (is_in_code and not on_line):
            return last
        return self._script(moment.image, "the redirect that opened the file could not be found")

    def _groups_entered(self, moment: ProcessMoment, path: bytes, last: Stack) -> set[Stack]:
        """The redirects that may have opened this path, on groups that the next command is in."""
        following = moment.following
        if not following or following.kind is not Kind.BASH:
            return set()
        if not (inside := self.frames_at(Position(following), moment.image.program)):
            return set()
        file, line = inside[0].file, inside[0].line or following.places[0].line
        passed = [frame.line for frame in last if frame.file == file and frame.line]
        return {
            (self._frame(file, each.line, inside[0].function), *inside[1:])
            for each in self._bash(file).redirects
            if each.is_on_group and each.first <= line <= each.last and each.may_open(path)
            if not any(each.first < at <= each.last for at in passed)
        }

    def _frames_at(self, position: Position, program: Image) -> Stack:
        places, frames = position.record.places, []
        for level, place in enumerate(places[: limits.FRAMES]):
            if place.file in _NO_FILE or is_within(place.file, self._trace.folder):
                continue
            if not (file := _only_file(place.file, program.folders)):
                frames.append(Frame(place.file, None, why="the file is gone, or cannot be told"))
                continue
            is_top = place.function in (b"source", b"<module>") or (
                place.function == b"main"
                and position.record.kind is Kind.BASH
                and place is places[-1]
            )
            function = None if is_top else place.function
            if position.record.kind is not Kind.BASH:
                frames.append(self._frame(file, place.line or None, function))
            elif len(places) - level == position.trap_depth:
                frames.append(self._trap(position, places[:level], program, file))
            else:
                frames.append(self._frame(file, self._bash_line(position, level, file), function))
        if test := position.record.context.partition(b" ")[2]:
            return tuple(replace(frame, test=decoded(test)) for frame in frames)
        return tuple(frames)

    def _bash_line(self, position: Position, level: int, file: bytes) -> int | None:
        source, places = self._bash(file), position.record.places
        line = places[level].line
        if level:
            return source.line_of_call(line, places[level - 1].function)
        if position.trap_depth is not None:
            return source.line_of_any(line)
        return source.line_of(line, position.record.text)

    def _trap(
        self, position: Position, called: tuple[StackLevel, ...], program: Image, file: bytes
    ) -> Frame:
        """The `trap` command whose code is running, if only one can be."""
        naming = [t for t in position.running if called and called[-1].function in t.text]
        traps = {self.frames_at(Position(each), program)[:1] for each in naming or position.running}
        if len(traps) == 1 and (only := traps.pop()):
            return only[0]
        return Frame(file, None, why="it was done by a trap, and the script has set several")

    def _frame(self, file: bytes, line: int | None, function: bytes | None) -> Frame:
        if line is None or line > len(lines := self._lines(file)) or not self._content(file):
            why = _OFF if self._content(file) else "the file cannot be read, or is too large"
            return Frame(file, None, function, why=why)
        return Frame(file, line, function, lines[line - 1].strip()[:_TEXT_BYTES])

    def _script(self, image: Image, why: str | None) -> Stack:
        """A frame with no line, if the program is a script. Without `why`, it gave no records."""
        argv = image.program.argv
        if not argv or not (script := script_in(argv)):
            return ()
        if (interpreter := os.path.basename(argv[0])) == b"env":
            return ()
        if not why and _TRACEABLE.fullmatch(interpreter):
            why = _NOT_REACHED
        why = why or f"it ran under {plain(interpreter)}, and only bash and Python give lines"
        found = _only_file(script, image.program.folders or self._folders)
        return (Frame(found, None, why=why),) if found else ()


def _merged(frames: Stack) -> Stack:
    """The stack with one frame for a script that has no line and stands twice in a row.

    An argv that is read from /proc may be that of a later exec, so `env bash x` can look like two.
    """
    return tuple(
        outer
        for inner, outer in pairwise((None, *frames))
        if outer and (outer.line or not inner or inner.file != outer.file)
    )


def _only_file(name: bytes, folders: Iterable[bytes]) -> bytes | None:
    """The one file that a script's name can stand for."""
    paths = (os.path.normpath(os.path.join(folder, name)) for folder in folders or [b"/"])
    found = {
        os.path.realpath(path): path
        for path in paths
        if os.path.isfile(path) and not path.startswith((b"/dev/fd/", b"/dev/std", b"/proc/"))
    }
    return found.popitem()[1] if len(found) == 1 else None
