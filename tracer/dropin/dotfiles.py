"""The old sweep's files in the mesh folder. They belong to the owner, and may be half written."""

import codecs
import fcntl
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tracer import limits
from tracer.config.options import Options
from tracer.errors import Locked, os_errors
from tracer.report.terminal import section
from tracer.system.paths import open_regular, replace_file
from tracer.text import plain
from tracer.views.overview import Overview
from tracer.views.view import View

log = logging.getLogger(__name__)

LOCK = b".forgery-sweep.lock"
CURSOR = b".forgery-sweep.cursor"
ACCUSATIONS = b".forgery-sweep.state"
TAPE = b"forgery-sweep.log"  # the old sweep calls its log "the tape"
_MOST_BYTES = 16 * limits.MIB
_STATES = ("confirmed", "not reproduced", "not yet rechecked")
_CONFIRMED, _NOT_REPRODUCED, _UNCHECKED = _STATES
_SHOWN = 30


def path_of(options: Options, name: bytes) -> bytes:
    return os.path.join(options.watch[0], name)


def read_lines(options: Options, name: bytes) -> list[bytes]:
    """The lines that hold anything. A power cut leaves NULs where text was, so they end a line."""
    path = path_of(options, name)
    try:
        with options.owner.acting(), open(open_regular(path), "rb") as file:
            content = file.read(_MOST_BYTES)
    except FileNotFoundError:
        return []
    except OSError as error:
        log.warning("cannot read %s (%s); going on without it", os.fsdecode(path), error.strerror)
        return []
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        log.warning("%s is UTF-16, and is ignored; save it as UTF-8", os.fsdecode(path))
        return []
    lines = content.removeprefix(codecs.BOM_UTF8).replace(b"\0", b"\n").splitlines()
    return [line.strip() for line in lines if line.strip()]


def save_cursor(options: Options, tool: bytes) -> None:
    with _writing(options, CURSOR) as path:
        replace_file(path, tool + b"\n", 0o644)


def append_to_tape(options: Options, line: str) -> None:
    with _writing(options, TAPE) as path:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
        with open(open_regular(path, flags), "ab", buffering=0) as tape:
            size = os.fstat(tape.fileno()).st_size
            is_torn = size and os.pread(tape.fileno(), 1, size - 1) != b"\n"
            tape.write((b"\n" if is_torn else b"") + line.encode() + b"\n")


@contextmanager
def _writing(options: Options, name: bytes) -> Iterator[bytes]:
    """The store has the results, so a file that cannot be written does not end the pass."""
    path = path_of(options, name)
    try:
        with options.owner.acting():
            yield path
    except OSError as error:
        log.warning("cannot write %s (%s); check its owner", os.fsdecode(path), error.strerror)


@contextmanager
def old_lock(options: Options) -> Iterator[None]:
    path = path_of(options, LOCK)
    hint = "check MESH_HOME, or remove that file"
    owner = options.owner
    with os_errors(f"{owner.name} cannot open {os.fsdecode(path)}", hint), owner.acting():
        descriptor = open_regular(path, os.O_RDONLY | os.O_CREAT)
    with open(descriptor, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Locked(f"another sweep holds {os.fsdecode(path)}", "wait for it") from None
        yield


class Accusation(View, frozen=True, order=True):
    """A finding of the old sweep, often false, and what tracing has shown since."""

    tool: bytes
    path: bytes
    state: str


def old_accusations(view: Overview) -> list[Accusation]:
    proven = {(finding.tool, finding.path) for finding in view.findings_in("open", "accepted")}
    rechecked = {row.name for row in view.tools if row.status.complete_at is not None}
    found = []
    for line in read_lines(view.options, ACCUSATIONS):
        tool, *rest = line.split(None, 1)
        if not rest:
            continue  # torn
        path = os.path.normpath(path_of(view.options, view.options.expand(rest[0])))
        state = _NOT_REPRODUCED if tool in rechecked else _UNCHECKED
        found.append(Accusation(tool, path, _CONFIRMED if (tool, path) in proven else state))
    return sorted(set(found), key=lambda each: (_STATES.index(each.state), each))


def accusation_lines(accusations: list[Accusation], in_full: bool) -> Iterator[str]:
    counts = Counter(each.state for each in accusations)
    title = "Old accusations: " + ", ".join(f"{n:,} {state}" for state, n in counts.items())
    rows = [(plain(each.tool), plain(each.path), each.state) for each in accusations]
    return section(title, rows, len(rows) if in_full else _SHOWN)
