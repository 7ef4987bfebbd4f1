"""`blame`: which lines of a file traced dry runs wrote."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, NamedTuple

from tracer.errors import os_errors
from tracer.ledger.spans import SpanFinder
from tracer.store.entries import Span
from tracer.store.reader import Reader
from tracer.system.paths import open_regular

_SHOWN_BYTES = 4096


class BlamedLine(NamedTuple):
    number: int
    text: bytes
    span: Span
    is_whole: bool  # False if someone else wrote part of it


@dataclass
class Blame:
    """The lines of one file that dry runs wrote."""

    path: bytes
    lines: list[BlamedLine]  # a line that several tools wrote is here once for each
    total_lines: int
    unverified: int  # recorded writes to this file or name that are no longer there as written
    without_ranges: list[bytes]  # tools with a finding here that left no verifiable bytes

    @property
    def blamed_lines(self) -> int:
        return len({line.number for line in self.lines})


@contextmanager
def open_log(path: bytes) -> Iterator[BinaryIO]:
    cause, hint = f"cannot read {os.fsdecode(path)}", "name a file in a watched folder"
    with os_errors(cause, hint), open(open_regular(path), "rb") as file:
        yield file


def blame_file(store: Reader, path: bytes, file: BinaryIO) -> Blame:
    finder = SpanFinder(path, file.fileno())
    recorded = store.spans(finder.handle, path)
    found = [finder.find(span) for span in recorded]
    lines, total = _blame_lines(file, [part for parts in found for part in parts])
    unverified = sum(map(_is_incomplete, recorded, found))
    accused = {
        finding.tool for finding in store.findings() if finding.path == path and finding.landed
    }
    silent = sorted(accused - {span.tool for span in recorded})
    return Blame(path, lines, total, unverified, silent)


def _is_incomplete(span: Span, parts: list[Span]) -> bool:
    return sum(part.end - part.start for part in parts) < span.end - span.start


def real_lines(found: Blame, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """The lines that were examined and that no dry run wrote whole, with their numbers."""
    forged = {line.number for line in found.lines if line.is_whole}
    file.seek(0)
    for number, line in enumerate(islice(file, found.total_lines), 1):
        if number not in forged:
            yield number, line


def _blame_lines(file: BinaryIO, spans: list[Span]) -> tuple[list[BlamedLine], int]:
    waiting = sorted(spans, key=lambda span: span.start, reverse=True)
    reaching: list[Span] = []
    blamed, number = [], 0
    for number, (start, end, text) in enumerate(_lines(file), 1):
        while waiting and waiting[-1].start < end:
            reaching.append(waiting.pop())
        if not reaching:
            continue
        reaching = [span for span in reaching if span.end > start]
        for span in _authors(reaching, start, end):
            blamed.append(BlamedLine(number, text, span, span.start <= start and span.end >= end))
    return blamed, number


def _authors(spans: list[Span], start: int, end: int) -> list[Span]:
    """Each tool's latest write to a line, unless another tool has since written over it."""
    latest: dict[bytes, Span] = {}
    for span in sorted(spans, key=lambda span: span.run, reverse=True):
        first, last = max(span.start, start), min(span.end, end)
        if not any(later.start <= first and later.end >= last for later in latest.values()):
            latest.setdefault(span.tool, span)
    return sorted(latest.values(), key=lambda span: span.start)


def _lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Each line's span and first bytes. Its newline counts only if the line has nothing else."""
    start = 0
    while head := file.readline(_SHOWN_BYTES):
        length, part = len(head), head
        while part and not part.endswith(b"\n"):
            part = file.readline(_SHOWN_BYTES)
            length += len(part)
        yield start, start + max(1, length - bool(part)), head.removesuffix(b"\n")
        start += length
