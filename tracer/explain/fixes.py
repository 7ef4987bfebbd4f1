"""Chooses the frame of each write's stack that the reader should edit."""

import os
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from tracer.explain.split.scripts import Part, Split, split_script
from tracer.results import Run, Write


def with_fixes(run: Run, wrapped: tuple[bytes, ...], environment: Mapping[bytes, bytes]) -> Run:
    """Give each write the innermost line of the test's code, or else of the tool's own file.

    The tool's own files are the outermost script and those in `wrapped`.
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
        return replace(write, stack=tuple(frames), fix=frames[(own or 0) if test is None else test])

    return replace(run, writes=tuple(with_fix(each) if each.stack else each for each in run.writes))


def _arguments_of(script: bytes, argv: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """The words after the script's name, which an interpreter or `env` may come before."""
    names, name = [os.path.basename(word) for word in argv], os.path.basename(script)
    return argv[names.index(name) + 1 :] if name in names else argv[1:]
