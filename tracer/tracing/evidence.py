"""What is read from disk when a run ends: the lines it wrote, their hashes, and its scripts."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from tracer import limits
from tracer.attribution.verdict import merged
from tracer.corpus.source import digest_of
from tracer.results import Anchor, Fingerprint, Process, Write
from tracer.system.libc import file_handle
from tracer.system.paths import open_regular

_FIRST_LINES_BYTES = 512
# What precedes a range is hashed with it, since logs repeat the same lines after a rewrite.
_CONTEXT_BYTES = 256
_HEAD_BYTES = 32
_WINDOW_LINES = [2**power for power in range(11)]
_WINDOW_BYTES = 32 * 1024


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


def short_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def _anchor(descriptor: int, inode: int, start: int, end: int) -> Anchor:
    begin = max(0, start - _WINDOW_BYTES)
    data = os.pread(descriptor, end - begin, begin)
    before, content = data[: start - begin], data[start - begin :]
    *lines, unfinished = before.split(b"\n")
    if begin:
        del lines[:1]  # the read began somewhere inside it
    windows = []
    for count in sorted({min(count, len(lines)) for count in _WINDOW_LINES} - {0}):
        window = b"\n".join([*lines[-count:], unfinished])
        windows.append((len(window), short_digest(window)))
    return Anchor(inode, content[:_HEAD_BYTES], short_digest(content), tuple(windows))


def examine_writes(
    writes: tuple[Write, ...], locate: Callable[[bytes], bytes]
) -> tuple[tuple[Write, ...], list[Fingerprint]]:
    """Fill out each write's first lines, and fingerprint the ranges that still hold its bytes.

    `locate` finds the private copy of a file, for the writes that did not land.
    """
    examined = list(writes)
    places: dict[tuple[bytes, int, bool], list[int]] = defaultdict(list)
    for place, write in enumerate(writes):
        if write.ranges:
            places[write.path, write.inode, write.landed].append(place)
    fingerprints: list[Fingerprint] = []
    allowance = limits.HASHED_BYTES
    for (path, inode, landed), group in places.items():
        source = path if landed else locate(os.path.realpath(path))
        with suppress(OSError), open(open_regular(source), "rb", buffering=0) as file:
            descriptor = file.fileno()
            if os.fstat(descriptor).st_ino != inode:
                continue
            intact = [place for place in group if _is_intact(descriptor, writes[place])]
            for place in intact[: limits.SAMPLED_WRITES]:
                examined[place] = _with_first_lines(descriptor, writes[place])
            if not landed:
                continue
            spans = _certain_spans(span for place in intact for span in writes[place].ranges)
            handle = file_handle(descriptor)
            for start, end in islice(spans, limits.RANGES - len(fingerprints)):
                if end - start <= allowance and (digest := range_digest(descriptor, start, end)):
                    allowance -= end - start
                    fits = len(fingerprints) < limits.ANCHORS and end - start <= limits.MIB
                    anchor = _anchor(descriptor, inode, start, end) if fits else None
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


def _is_intact(descriptor: int, write: Write) -> bool:
    """The kernel copied the first bytes from the writer, so a rewrite during the run shows."""
    return os.pread(descriptor, len(write.sample), write.ranges[0][0]) == write.sample


def _with_first_lines(descriptor: int, write: Write) -> Write:
    lines = b""
    for start, end in write.ranges[:8]:
        lines += os.pread(descriptor, min(end - start, _FIRST_LINES_BYTES - len(lines)), start)
    return replace(write, sample=lines or write.sample)


def _certain_spans(spans: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Writers that share a descriptor can report one end. Only the shortest span is surely ours."""
    starts: dict[int, int] = {}
    for start, end in spans:
        starts[end] = max(start, starts.get(end, 0))
    return merged([(start, end) for end, start in starts.items()])
