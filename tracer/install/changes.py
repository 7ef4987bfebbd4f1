"""Changes to files, planned as data so that a dry run shows just what a real one does."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tracer import limits
from tracer.errors import Failure
from tracer.system.paths import as_controller, for_writing, open_regular, replace_file
from tracer.text import plain

_SIGNATURE = b"# Written by `meshtrace install"


class Write(NamedTuple):
    path: bytes
    content: bytes
    mode: int


class Link(NamedTuple):
    path: bytes
    target: bytes


class Move(NamedTuple):
    path: bytes
    to: bytes


class Remove(NamedTuple):
    path: bytes


Change = Write | Link | Move | Remove


def content_of(path: bytes) -> bytes | None:
    """None for anything but a readable regular file. A link is not followed."""
    with (
        suppress(OSError),
        as_controller(os.path.dirname(path)),
        open(open_regular(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file,
    ):
        return file.read(limits.MIB)
    return None


def is_ours(path: bytes) -> bool:
    return _SIGNATURE in (content_of(path) or b"")[:300]


def is_needed(change: Change) -> bool:
    match change:
        case Write(path, content, mode):
            return content_of(path) != content or os.lstat(path).st_mode & 0o7777 != mode
        case Link(path, target):
            return not os.path.islink(path) or os.readlink(path) != target
        case _:
            return True


def described(change: Change, with_content: bool) -> Iterator[str]:
    match change:
        case Write(path, content, _):
            yield f"write {plain(path)}"
            yield from (f"    {plain(line)}" for line in content.splitlines() if with_content)
        case Link(path, target):
            yield f"link {plain(path)} -> {plain(target)}"
        case Move(path, to):
            yield f"move {plain(path)} to {plain(to)}"
        case Remove(path):
            yield f"remove {plain(path)}"


def carry_out(change: Change) -> None:
    folder, umask = os.path.dirname(change.path), os.umask(0o022)
    try:
        with for_writing(folder) as safe:
            os.makedirs(safe, exist_ok=True)
            _make(change, lambda path: os.path.join(safe, os.path.basename(path)))
    except OSError as error:
        raise Failure(
            f"cannot change {os.fsdecode(change.path)} ({error.strerror})",
            "check the owner and mode of its folder",
        ) from None
    finally:
        os.umask(umask)


def _make(change: Change, beside: Callable[[bytes], bytes]) -> None:
    path = beside(change.path)
    match change:
        case Write(_, content, mode):
            replace_file(path, content, mode)
        case Link(_, target):
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(target, path)
        case Move(_, to):
            os.rename(path, beside(to))
        case Remove():
            os.unlink(path)
