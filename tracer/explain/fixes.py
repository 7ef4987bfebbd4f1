"""Chooses the frame of each write's stack that the reader should edit."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from tracer.explain.split.scripts import Part, Split, split_script
from tracer.results import Frame, Run, Write
from tracer.system.paths import is_within, lstat_or_none

_INSTALLED = re.compile(rb"/(site-packages|dist-packages|node_modules)/|^/usr/(bin|lib|share)/")
_LAUNCHERS = (b"manage.py", b"__main__.py")


def with_fixes(
    run: Run, wrapped: tuple[bytes, ...], environment: Mapping[bytes, bytes], project: bytes | None
) -> Run:
    """Give each write the innermost line of the test's code, or else of the tool's own file.

    The tool's own files are the outermost script and those in `wrapped`. A command that is no tool
    has a `project` folder, and gets the innermost line of that.
    """
    real_path = cache(os.path.realpath)

    @cache
    def splits_of(script: bytes) -> list[Split]:
        args = _arguments_of(script, run.argv)
        return [split_script(file, args, environment) for file in (script, *wrapped)]

    def with_fix(write: Write) -> Write:
        script = write.stack[-1].file
        own_files = {real_path(file) for file in (script, *wrapped)}
        frames, own, test = list(write.stack), None, None
        for at, frame in enumerate(frames):
            file, parts = real_path(frame.file), Part(0)
            for split in splits_of(script):
                parts |= split.lines.get((file, frame.line or 0), Part(0))
            if own is None and file in own_files:
                own = at
            if test is None and Part.TEST in parts:
                test = at
            frames[at] = replace(frame, is_own=at == own, is_test_only=parts == Part.TEST)
            if project and _is_private(file):
                frames[at] = replace(frames[at], text=b"")
        fix = frames[(own or 0) if test is None else test]
        return replace(
            write, stack=tuple(frames), fix=_in_project(frames, project) if project else fix
        )

    return replace(run, writes=tuple(with_fix(each) if each.stack else each for each in run.writes))


def _in_project(frames: Sequence[Frame], project: bytes) -> Frame:
    """The innermost line of the project. Failing that, of other source, or of a package."""

    def distance(frame: Frame) -> int:
        file = os.path.realpath(frame.file)
        above = os.path.dirname(os.path.dirname(file))
        is_launcher = os.path.basename(file) in _LAUNCHERS and frame is not frames[0]
        if is_launcher or _INSTALLED.search(file) or os.path.exists(above + b"/pyvenv.cfg"):
            return 2 if frame.line else 3
        return 0 if is_within(file, project) else 1

    return min(frames, key=distance)


def _is_private(file: bytes) -> bool:
    status = lstat_or_none(file)
    return bool(status and not status.st_mode & 0o044)


def _arguments_of(script: bytes, argv: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """The words after the script's name, which an interpreter or `env` may come before."""
    names, name = [os.path.basename(word) for word in argv], os.path.basename(script)
    return argv[names.index(name) + 1 :] if name in names else argv[1:]
