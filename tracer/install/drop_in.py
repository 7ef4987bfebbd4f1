"""Putting the drop-in script in the old sweep's place, with a backup, and restoring that."""

import os
from collections.abc import Iterator
from importlib.resources import files
from itertools import count, filterfalse, takewhile

from tracer.config.options import Options
from tracer.install.changes import FileChange, content_of, exists, is_ours

NAME = b"mesh-test-forgery"
_BACKUP = b".pre-meshtrace"


def script() -> bytes:
    return files("tracer.dropin").joinpath(NAME.decode()).read_bytes()


def receipt_path(options: Options) -> bytes:
    """The file that records where the drop-in went. No deploy touches the store's folder."""
    return os.path.join(options.state, b"drop-in")


def installed_path(options: Options) -> bytes:
    receipt = None if "tools" in options.given else content_of(receipt_path(options))
    return os.path.join(receipt or options.tools, NAME)


def place_drop_in(path: bytes) -> Iterator[FileChange]:
    """Whatever is kept goes to a backup name. The latest script gets the one without a number."""
    kept = [path] if exists(path) and not is_ours(path) else []
    kept += [name for name in (_backup(path), _legacy_backup(path)) if exists(name)]
    kept += takewhile(exists, (_legacy_backup(path, number) for number in count(1)))
    free = filterfalse(exists, (_backup(path, number) for number in count(1)))
    yield from (FileChange("move", older, next(free)) for older in kept[1:])
    if kept and kept[0] != _backup(path):
        yield FileChange("move", kept[0], _backup(path))
    yield FileChange("write", path, script(), 0o755)


def restore_old_script(path: bytes) -> Iterator[FileChange]:
    if (backup := _latest_backup(path)) and (is_ours(path) or not exists(path)):
        yield FileChange("move", backup, path)
    elif is_ours(path):
        yield FileChange("remove", path)


def was_overwritten(options: Options) -> bool:
    path = installed_path(options)
    receipt = content_of(receipt_path(options))
    was_placed = receipt == os.path.dirname(path) or bool(_latest_backup(path))
    # A deployer may link to its own copy of our script, which is as good.
    return was_placed and content_of(os.path.realpath(path)) != script()


def _backup(path: bytes, number: int = 0) -> bytes:
    """Hidden, since the owner's other jobs run whatever matches `mesh-*`."""
    folder, name = os.path.split(_legacy_backup(path, number))
    return os.path.join(folder, b"." + name)


def _legacy_backup(path: bytes, number: int = 0) -> bytes:
    """The name that earlier releases gave it."""
    return path + _BACKUP + (b".%d" % number if number else b"") + b".bak"


def _latest_backup(path: bytes) -> bytes | None:
    return next(filter(exists, (_backup(path), _legacy_backup(path))), None)
