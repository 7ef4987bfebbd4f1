"""What is read from disk when a run ends: the lines it wrote, their hashes, and its scripts."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.changes import ProvenChange
from tracer.attribution.verdict import merged
from tracer.corpus.source import digest_of
from tracer.events import Action
from tracer.ledger.spans import anchor_of, range_digest
from tracer.results import Fingerprint, Process, Write
from tracer.system.libc import file_handle
from tracer.system.paths import open_regular

_FIRST_LINES_BYTES = 512
_DISCARDING = frozenset({Action.TRUNCATE, Action.REPLACE, Action.DELETE})

Range = tuple[int, int]


class _Sequence(NamedTuple):
    """One process's writes to a file, up to the point where it went back to an earlier offset."""

    inode: int  # 0 if that file is gone
    ranges: list[Range]
    sample: bytes  # the first bytes, if the kernel copied them


def examine_writes(
    writes: tuple[Write, ...], changes: Collection[ProvenChange], locate: Callable[[bytes], bytes]
) -> tuple[tuple[Write, ...], list[Fingerprint]]:
    """Fill out each write's first lines, and fingerprint the ranges that still hold its bytes.

    `writes` sum up `changes`. `locate` finds the private copy of a file whose write did not land.
    """
    examined = list(writes)
    places: dict[tuple[bytes, bool], list[int]] = defaultdict(list)
    for place, write in enumerate(writes):
        if write.ranges:
            places[write.path, write.landed].append(place)
    rewritten = _rewritten_logs(changes)
    fingerprints: list[Fingerprint] = []
    allowance = limits.HASHED_BYTES
    for (path, landed), group in places.items():
        source = path if landed else locate(os.path.realpath(path))
        with suppress(OSError), open(open_regular(source), "rb") as file:
            descriptor, inode = file.fileno(), os.fstat(file.fileno()).st_ino
            intact = [place for place in group if _is_intact(file, inode, writes[place])]
            for place in intact[: limits.SAMPLED_WRITES]:
                examined[place] = _with_first_lines(descriptor, writes[place])
            if not landed:
                continue
            if path in rewritten:
                spans = _own_spans(file, inode, rewritten[path])
            else:
                spans = _certain_spans(span for place in intact for span in writes[place].ranges)
            handle = file_handle(descriptor)
            for start, end in islice(spans, limits.RANGES - len(fingerprints)):
                if end - start <= allowance and (digest := range_digest(descriptor, start, end)):
                    allowance -= end - start
                    fits = len(fingerprints) < limits.ANCHORS and end - start <= limits.MIB
                    anchor = anchor_of(descriptor, start, end) if fits else None
                    fingerprints.append(Fingerprint(handle, path, start, end, digest, anchor))
    return (
        tuple(
            replace(write, sample=b"") if place >= limits.SAMPLED_WRITES else write
            for place, write in enumerate(examined)
        ),
        fingerprints,
    )


def examine_scripts(
    processes: tuple[Process, ...], folders: tuple[bytes, ...]
) -> tuple[tuple[Process, ...], dict[bytes, str]]:
    """Hash the scripts. A word of argv that names no file is no script, and may be a secret."""
    found: dict[bytes | None, bytes] = {}
    digests: dict[bytes, str] = {}
    named = dict.fromkeys(process.script for process in processes if process.script)
    for script in islice(named, limits.SAMPLED_WRITES):
        for folder in folders:
            path = os.path.normpath(os.path.join(folder, script))
            if not path.startswith((b"/dev/fd/", b"/proc/")) and (digest := digest_of(path)):
                found[script], digests[path] = path, digest
                break
    return tuple(replace(each, script=found.get(each.script)) for each in processes), digests


def _is_intact(file: BinaryIO, inode: int, write: Write | _Sequence) -> bool:
    """Whether the file still has the first bytes that the kernel copied from the writer."""
    file.seek(write.ranges[0][0])
    return write.inode == inode and file.read(len(write.sample)) == write.sample


def _rewritten_logs(changes: Collection[ProvenChange]) -> dict[bytes, list[_Sequence]]:
    """The writes to each name whose earlier content the run discarded."""
    found = {change.name: list[_Sequence]() for change in changes if change.op in _DISCARDING}
    for change in changes:
        activity, after = change.activity, change.file.after
        if change.op is not Action.WRITE or change.name not in found or not activity.landed:
            continue
        sample, reached = activity.sample, None
        for start, end in activity.ranges:
            if reached is None or start < reached:
                inode = after.inode if after else 0
                found[change.name].append(_Sequence(inode, [], sample[: end - start]))
            found[change.name][-1].ranges.append((start, end))
            sample, reached = b"", end
    return found


def _own_spans(file: BinaryIO, inode: int, writes: list[_Sequence]) -> tuple[Range, ...]:
    """The run's own text in a file that it has rewritten.

    A trim writes other programs' lines again, and nothing shows which. So only what the run had
    appended counts, and single lines that it wrote on their own.
    """
    descriptor = file.fileno()
    intact = [write for write in writes if _is_intact(file, inode, write)]
    copied = max((write.ranges[0][1] for write in intact if not write.ranges[0][0]), default=0)
    appends, current = [], []
    for write in writes:
        start = write.ranges[0][0]
        if _is_intact(file, inode, write) and not 0 < start < copied:
            current += write.ranges if write.sample else []
        elif start:
            appends.append(write)
    lines = (
        (start, end)
        for start, end in current
        if (start or not appends) and _is_one_line(descriptor, start, end)
    )
    moved = _moved_appends(descriptor, appends, copied or os.fstat(descriptor).st_size)
    return _certain_spans([*lines, *moved])


def _is_one_line(descriptor: int, start: int, end: int) -> bool:
    return end - start <= limits.MIB and b"\n" not in os.pread(descriptor, end - start - 1, start)


def _moved_appends(descriptor: int, appends: list[_Sequence], length: int) -> Iterator[Range]:
    """Where appended text is now, in the first `length` bytes, which replaced the old content."""
    if not appends or length > limits.TRIMMED_LOG_BYTES:
        return
    text = b"\n" + os.pread(descriptor, length, 0)
    # After a trim, the end of the old content is the end of the new.
    shift = length - max(write.ranges[-1][1] for write in appends)
    for write in appends[: limits.SAMPLED_WRITES]:
        (start, end), line = write.ranges[0], b"\n" + write.sample
        if write.sample and start + shift >= 0 and text.startswith(line, start + shift):
            yield from ((first + shift, last + shift) for first, last in write.ranges)
        # If the file has its old length again, the run has removed its line.
        elif len(write.sample) == end - start and length != start and text.count(line) == 1:
            yield text.index(line), text.index(line) + end - start


def _with_first_lines(descriptor: int, write: Write) -> Write:
    lines = b""
    for start, end in write.ranges[:8]:
        lines += os.pread(descriptor, min(end - start, _FIRST_LINES_BYTES - len(lines)), start)
    return replace(write, sample=lines or write.sample)


def _certain_spans(spans: Iterable[Range]) -> tuple[Range, ...]:
    """Writers that share a descriptor can report one end. Only the shortest span is surely ours."""
    starts: dict[int, int] = {}
    for start, end in spans:
        starts[end] = max(start, starts.get(end, 0))
    return merged([(start, end) for end, start in starts.items()])
