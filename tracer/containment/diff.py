"""What a contained run would have changed, as a unified diff of bounded size."""

import difflib
import os
import re
import stat
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import BinaryIO, NamedTuple

from tracer import limits
from tracer.system.paths import lstat_or_none, open_regular
from tracer.text import plain

_CONTEXT_LINES = 3
_COMPARED_BYTES = 64 * 1024  # of each side, from the first difference on
_SHOWN_LINES = 100
_FILE = b"file"
_KINDS = {
    stat.S_IFREG: _FILE,
    stat.S_IFDIR: b"folder",
    stat.S_IFIFO: b"FIFO",
    stat.S_IFSOCK: b"socket",
}
_HUNK = re.compile(rb"@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@")


class FilePair(NamedTuple):
    """One name, and where its real file and its copy can be read."""

    name: bytes
    real: bytes
    copy: bytes
    outsiders_append_from: int | None = None  # its size at the start, if others have written it
    is_private: bool = False  # only its owner may read it


def unified_diff(pairs: Iterable[FilePair]) -> bytes:
    pairs, diff = list(pairs), b""
    for shown, pair in enumerate(pairs):
        if len(diff) > limits.DIFF_BYTES:
            return diff + b"... and %d more files\n" % (len(pairs) - shown)
        diff += b"".join(_file_diff(pair))
    return diff


def common_length(old: BinaryIO, new: BinaryIO) -> int:
    """How many bytes two files have in common at their start."""
    return _skip_common_lines(old, new)[2]


def _opened(path: bytes) -> BinaryIO:
    """A file's content. It is empty if there is no such file, or it is no regular one."""
    if not (status := lstat_or_none(path)) or not stat.S_ISREG(status.st_mode):
        return BytesIO()
    return open(open_regular(path, os.O_RDONLY | os.O_NOFOLLOW), "rb")


def _file_diff(pair: FilePair) -> Iterator[bytes]:
    name, kinds = plain(pair.name).encode(), [_kind_of(path) for path in (pair.real, pair.copy)]
    if not any(kinds):
        return
    yield b"--- %s\n+++ %s\n" % tuple(name if each else b"/dev/null" for each in kinds)
    was, now = kinds
    if was == now:
        change = b"the same %s: only its times or mode differ" % (b"text" if now == _FILE else now)
    elif was and now:
        change = b"was a %s, and is now a %s" % (was, now)
    else:
        change = b"a new %s" % now if now else b"a removed %s" % was
    try:
        with _opened(pair.real) as old, _opened(pair.copy) as new:
            lines = list(_content_diff(pair, old, new))
    except OSError:
        yield b"(%s, which cannot be read)\n" % (b"a changed file" if was == now else change)
        return
    if not lines or (was != now and was and now):
        yield b"(%s%s)\n" % (change, b", empty" if {was, now} == {b"", _FILE} else b"")
    yield from lines


def _kind_of(path: bytes) -> bytes:
    """What is at a path, in words. Empty for nothing."""
    try:
        mode = os.lstat(path).st_mode
    except PermissionError:
        return _FILE
    except OSError:
        return b""
    if stat.S_ISLNK(mode):
        return b"link to " + plain(os.readlink(path)).encode()
    return _KINDS.get(stat.S_IFMT(mode), b"device")


def _content_diff(pair: FilePair, old: BinaryIO, new: BinaryIO) -> Iterator[bytes]:
    context, skipped, common = _skip_common_lines(old, new)
    before, after = old.read(_COMPARED_BYTES), new.read(_COMPARED_BYTES)
    # What others have appended to the real file is none of the run's doing.
    if pair.outsiders_append_from is not None and common >= pair.outsiders_append_from:
        before = b""
    if before == after:
        return
    if b"\0" in before + after:
        yield b"(binary content differs)\n"
        return
    old_lines, new_lines = ([*context, *BytesIO(side).readlines()] for side in (before, after))
    lines = list(difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines))[2:]
    if pair.is_private:
        added, removed = (sum(line[:1] == sign for line in lines) for sign in (b"+", b"-"))
        yield b"(a private file: %d lines added, %d removed)\n" % (added, removed)
        return
    for line in lines[:_SHOWN_LINES]:
        if hunk := _HUNK.match(line):
            old_start, new_start = (int(hunk[at]) + skipped for at in (1, 3))
            yield b"@@ -%d%s +%d%s @@\n" % (old_start, hunk[2] or b"", new_start, hunk[4] or b"")
        elif len(line) > limits.OUTPUT_BYTES:
            yield line[: limits.OUTPUT_BYTES] + b"...\n"
        else:
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
    if len(lines) > _SHOWN_LINES or _COMPARED_BYTES in (len(before), len(after)):
        yield b"... (the rest is left out)\n"


def _skip_common_lines(old: BinaryIO, new: BinaryIO) -> tuple[list[bytes], int, int]:
    """Move to the first line that differs.

    Returns the last few lines before it, how many come before those, and its offset.
    """
    count, common, tail = 0, 0, b""
    while True:
        ours, theirs = old.read(limits.MIB), new.read(limits.MIB)
        same = _common_prefix(ours, theirs)
        count, common = count + same.count(b"\n"), common + len(same)
        tail = (tail + same)[-_COMPARED_BYTES // 4 :]
        if len(same) < limits.MIB:
            break
    *lines, partial = tail.split(b"\n")
    context = [line + b"\n" for line in lines[-_CONTEXT_LINES:]]
    for file in (old, new):
        file.seek(common - len(partial))
    return context, count - len(context), common


def _common_prefix(ours: bytes, theirs: bytes) -> bytes:
    if ours == theirs:
        return ours
    ends = range(1, min(len(ours), len(theirs)) + 1)
    return ours[: bisect_left(ends, True, key=lambda end: ours[:end] != theirs[:end])]
