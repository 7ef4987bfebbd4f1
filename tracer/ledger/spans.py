"""Hashing the bytes that a run wrote to a log, and finding them again, also after a trim.

A real run may write the same text, so a span is placed only where the text before it is the same
too, and is unlikely to have been written twice. A sort or a merge parts a line from that
text, so then only a line whose own text is unique is placed.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

from msgspec.structs import replace

from tracer import limits
from tracer.results import Anchor
from tracer.store.entries import Span
from tracer.system.libc import file_handle
from tracer.system.paths import open_regular

# What precedes a range is hashed with it, since logs repeat the same lines after a rewrite.
_CONTEXT_BYTES = 256
_HEAD_BYTES = 32
_WINDOW_LINES = [2**power for power in range(11)]
_WINDOW_BYTES = 32 * 1024
_DISTINCT_LINES = 4
_TIMESTAMP = re.compile(rb"\d[T ]\d\d:\d\d:\d\d|\b[12]\d{9}")
_LINES_OF_A_SPAN = 100
_EARLIER_BYTES = 256 * 1024  # searched for each of those lines, when they are written


def range_digest(descriptor: int, start: int, end: int) -> bytes | None:
    """None if the file no longer reaches that far."""
    digest, at = hashlib.sha256(), max(0, start - _CONTEXT_BYTES)
    while at < end:
        chunk = os.pread(descriptor, min(end - at, limits.MIB), at)
        if not chunk:
            return None
        digest.update(chunk)
        at += len(chunk)
    return digest.digest()[:16]


def _short_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def anchor_of(descriptor: int, start: int, end: int) -> Anchor:
    begin = max(0, start - _WINDOW_BYTES)
    data = os.pread(descriptor, end - begin, begin)
    before, content = data[: start - begin], data[start - begin :]
    *lines, unfinished = before.split(b"\n")
    if begin:
        del lines[:1]  # the read began somewhere inside it
    windows = []
    for count in sorted({min(count, len(lines)) for count in _WINDOW_LINES} - {0}):
        window = b"\n".join([*lines[-count:], unfinished])
        windows.append((len(window), _short_digest(window)))
    status, head = os.fstat(descriptor), content[:_HEAD_BYTES]
    digest, new = _short_digest(content), tuple(_new_lines(descriptor, start, content))
    return Anchor(status.st_ino, head, digest, tuple(windows), status.st_mtime_ns, new)


def _new_lines(descriptor: int, start: int, content: bytes) -> Iterator[bytes]:
    """The digests of the whole lines of a span whose text is nowhere else near it."""
    begin = max(0, start - _EARLIER_BYTES)
    text = b"\n" + os.pread(descriptor, start - begin + len(content) + _WINDOW_BYTES, begin)
    offset, first = 0, 1 + start - begin
    for line in content.split(b"\n", _LINES_OF_A_SPAN)[:-1]:
        whole = b"\n" + line + b"\n"
        if line and text.find(whole) == text.rfind(whole) == first + offset - 1:
            yield _short_digest(line + b"\n")
        offset += len(line) + 1


class SpanFinder:
    """Places recorded spans in one open file. Its work is bounded, so ask for the latest first."""

    def __init__(self, path: bytes, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor
        self.handle = file_handle(descriptor)
        self._allowance = limits.SEARCHED_BYTES
        self._places: dict[tuple[bytes, int], dict[bytes | None, list[int]]] = {}

    def find(self, span: Span) -> list[Span]:
        """The span with the offsets that it has now, or else those of its lines that are found."""
        anchor = span.anchor
        if span.file == self.handle:
            is_intact = range_digest(self._descriptor, span.start, span.end) == span.digest
            if is_intact and (anchor is None or self._is_original(span, anchor)):
                return [span]
        elif anchor and self._was_rotated(span.file, anchor.inode):
            return []
        if anchor is None:
            return []
        if (start := self._moved_to(span, anchor)) is not None:
            return [replace(span, start=start, end=start + span.end - span.start)]
        places = self._sorted_lines(anchor) if anchor.lines else ()
        return [replace(span, start=start, end=end) for start, end in places]

    def _sorted_lines(self, anchor: Anchor) -> Iterator[tuple[int, int]]:
        """Where each of a span's lines is, if the file has it once and no real run wrote it again.

        A real run may write a line without a timestamp after the span's has been dropped. So that
        needs an older line to be there still: the one that came before the span.
        """
        has_older = bool(anchor.windows) and anchor.windows[0][1] in self._lines
        for start in map(self._lines.get, anchor.lines):
            if start is not None:
                end = self._data.index(b"\n", start) + 1
                is_in_a_log = end - start < len(self._data)
                if _TIMESTAMP.search(self._data, start, end) or (has_older and is_in_a_log):
                    yield start, end

    @cached_property
    def _lines(self) -> dict[bytes, int | None]:
        """Each line's offset by its digest, or None if it is there twice."""
        found: dict[bytes, int | None] = {}
        if os.fstat(self._descriptor).st_size > limits.TRIMMED_LOG_BYTES:
            return found
        start = 0
        for line in self._data.split(b"\n")[:-1]:
            digest = _short_digest(line + b"\n")
            found[digest] = None if digest in found else start
            start += len(line) + 1
        return found

    def _is_original(self, span: Span, anchor: Anchor) -> bool:
        """Whether nothing suggests that the bytes at a span's old offset were written again."""
        now, start = os.fstat(self._descriptor), span.start
        if (start, span.end) == (0, now.st_size) and anchor.mtime not in (None, now.st_mtime_ns):
            return False
        return all(
            _short_digest(os.pread(self._descriptor, length, start - length)) == digest
            for length, digest in anchor.windows[-1:]
        )

    def _was_rotated(self, handle: bytes, inode: int) -> bool:
        """Whether the file that was written is still beside this one, as after a rotation."""
        with suppress(OSError, KeyError), open(open_regular(self._siblings[inode]), "rb") as file:
            return file_handle(file.fileno()) == handle
        return False

    @cached_property
    def _siblings(self) -> dict[int, bytes]:
        with os.scandir(os.path.dirname(os.path.realpath(self._path))) as entries:
            return {entry.inode(): entry.path for entry in entries}

    @cached_property
    def _data(self) -> bytes:
        return os.pread(self._descriptor, limits.TRIMMED_LOG_BYTES, 0)

    def _moved_to(self, span: Span, anchor: Anchor) -> int | None:
        size = span.end - span.start
        # Past what was read there could be a second match.
        if min(span.end, os.fstat(self._descriptor).st_size) > limits.TRIMMED_LOG_BYTES:
            return None
        matches = list(islice(self._matches(span, anchor), 2))
        if len(matches) != 1:
            return None
        ((start, before),) = matches
        content = self._data[start : start + size]
        distinct = set(before.splitlines()) - set(content.splitlines())
        is_unique = len(distinct) >= _DISTINCT_LINES or _TIMESTAMP.search(before + content)
        return start if is_unique else None

    def _matches(self, span: Span, anchor: Anchor) -> Iterator[tuple[int, bytes]]:
        """Each offset where every window that fits is the same, with the widest one's text."""
        if not anchor.windows:
            if span.start == 0 and _short_digest(self._data[: span.end]) == anchor.digest:
                yield 0, b""
            return
        for start in self._candidates(anchor, span.end - span.start):
            if start > span.start:  # A trim moves nothing towards the end.
                return
            length, digest = max(window for window in anchor.windows if window[0] <= start)
            before = self._lines_before(start, length)
            self._allowance -= length
            if before and _short_digest(before) == digest:
                yield start, before

    def _candidates(self, anchor: Anchor, size: int) -> list[int]:
        """The offsets, in order, with the span's content after the same one line."""
        if self._allowance <= 0:
            return []
        length, digest = anchor.windows[0]
        # A test writes the same text again and again, so one search serves many spans.
        if (places := self._places.get((anchor.digest, length))) is None:
            places = self._places[anchor.digest, length] = defaultdict(list)
            self._allowance -= len(self._data)
            start = -1
            while (start := self._data.find(anchor.head, start + 1)) >= 0:
                self._allowance -= size + length
                if self._allowance <= 0:
                    return []
                if _short_digest(self._data[start : start + size]) == anchor.digest:
                    before = self._lines_before(start, length)
                    places[before and _short_digest(before)].append(start)
        return places.get(digest, [])

    def _lines_before(self, start: int, length: int) -> bytes | None:
        """That many bytes before the offset, if they begin with a line."""
        begin = start - length
        is_whole = begin == 0 or (begin > 0 and self._data[begin - 1 : begin] == b"\n")
        return self._data[begin:start] if is_whole else None
