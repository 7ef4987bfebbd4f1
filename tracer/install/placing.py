"""Putting the drop-in script in the tool folder, and the old one back."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files

from tracer.config.options import Options
from tracer.install.changes import Change, Move, Remove, Write, content_of, is_ours
from tracer.system.paths import as_controller

NAME = b"mesh-test-forgery"
_BACKUP = b".pre-meshtrace"


def script() -> bytes:
    return files("tracer.dropin").joinpath(NAME.decode()).read_bytes()


def receipt_path(options: Options) -> bytes:
    """Says which folder got the script. Kept with the store, out of the deployer's reach."""
    return os.path.join(options.state, b"drop-in")


def installed_path(options: Options) -> bytes:
    receipt = None if options.given.tools else content_of(receipt_path(options))
    return os.path.join(receipt or options.tools, NAME)


def placing(path: bytes) -> Iterator[Change]:
    if _exists(path) and not is_ours(path):
        if _exists(_backup(path)):
            older = (_backup(path, number) for number in itertools.count(1))
            yield Move(_backup(path), next(name for name in older if not _exists(name)))
        yield Move(path, _backup(path))
    yield Write(path, script(), 0o755)


def restoring(path: bytes) -> Iterator[Change]:
    if _exists(_backup(path)) and (is_ours(path) or not _exists(path)):
        yield Move(_backup(path), path)
    elif is_ours(path):
        yield Remove(path)


def was_overwritten(options: Options) -> bool:
    path = installed_path(options)
    receipt = content_of(receipt_path(options))
    was_placed = receipt == os.path.dirname(path) or _exists(_backup(path))
    # A deployer may link to its own copy of our script, which is as good.
    return was_placed and content_of(os.path.realpath(path)) != script()


def _backup(path: bytes, number: int = 0) -> bytes:
    """The ending keeps it out of the corpus."""
    return path + _BACKUP + (b".%d" % number if number else b"") + b".bak"


def _exists(path: bytes) -> bool:
    with suppress(OSError), as_controller(os.path.dirname(path)):
        return os.path.lexists(path)
    return False
