"""Putting the drop-in script in the old sweep's place, with a backup, and restoring that."""

import os
from collections.abc import Iterator
from importlib.resources import files
from itertools import count, filterfalse

from tracer.config.options import Options
from tracer.install.changes import FileChange, content_of, exists, is_ours

NAME = b"mesh-test-forgery"


def script() -> bytes:
    return files("tracer.dropin").joinpath(NAME.decode()).read_bytes()


def receipt_path(options: Options) -> bytes:
    """The file that records where the drop-in went. No deploy touches the store's folder."""
    return os.path.join(options.state, b"drop-in")


def installed_path(options: Options) -> bytes:
    receipt = None if "tools" in options.given else content_of(receipt_path(options))
    return os.path.join(receipt or options.tools, NAME)


def place_drop_in(path: bytes) -> Iterator[FileChange]:
    """Back up another script that is there, and write ours. An earlier backup gets a number."""
    if exists(path) and not is_ours(path):
        if exists(_backup(path)):
            numbered = (_backup(path, b".%d" % number) for number in count(1))
            yield FileChange("move", _backup(path), next(filterfalse(exists, numbered)))
        yield FileChange("move", path, _backup(path))
    yield FileChange("write", path, script(), 0o755)


def restore_old_script(path: bytes) -> Iterator[FileChange]:
    if exists(_backup(path)) and (is_ours(path) or not exists(path)):
        yield FileChange("move", _backup(path), path)
    elif is_ours(path):
        yield FileChange("remove", path)


def was_overwritten(options: Options) -> bool:
    path = installed_path(options)
    receipt = content_of(receipt_path(options))
    was_placed = receipt == os.path.dirname(path) or exists(_backup(path))
    # A deployer may link to its own copy of our script, which is as good.
    return was_placed and content_of(os.path.realpath(path)) != script()


def _backup(path: bytes, suffix: bytes = b"") -> bytes:
    """The backup's path. It is hidden, since the owner's other jobs run all of `mesh-*`."""
    return os.path.join(os.path.dirname(path), b".%s.pre-meshtrace%s.bak" % (NAME, suffix))
