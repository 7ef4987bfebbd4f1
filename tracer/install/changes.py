"""A planned change to one file, and telling meshtrace's files from other people's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from tracer import limits
from tracer.errors import Failure
from tracer.system import paths
from tracer.text import plain

_SIGNATURE = b"# Written by `meshtrace install"


class FileChange(NamedTuple):
    """A planned change. Dry runs and real ones share the plan, so they cannot differ."""

    action: Literal["write", "link", "move", "remove"]
    path: bytes
    data: bytes = b""  # the content, the link's target, or the new path in the same folder
    mode: int = 0o644

    def is_needed(self) -> bool:
        action, path, data, mode = self
        if action == "write":
            return content_of(path) != data or os.lstat(path).st_mode & 0o7777 != mode
        return action != "link" or not os.path.islink(path) or os.readlink(path) != data

    def described(self, with_content: bool) -> Iterator[str]:
        target = {"link": f" -> {plain(self.data)}", "move": f" to {plain(self.data)}"}
        yield f"{self.action} {plain(self.path)}{target.get(self.action, '')}"
        if self.action == "write" and with_content:
            yield from (f"    {plain(line)}" for line in self.data.splitlines())

    def apply(self) -> None:
        try:
            with paths.umask(0o022), paths.for_writing(os.path.dirname(self.path)) as folder:
                os.makedirs(folder, exist_ok=True)
                self._apply_in(folder)
                paths.sync_folder(folder)
        except OSError as error:
            raise Failure(
                f"cannot change {os.fsdecode(self.path)} ({error.strerror})",
                "check the owner and mode of its folder",
            ) from None

    def _apply_in(self, folder: bytes) -> None:
        path = os.path.join(folder, os.path.basename(self.path))
        match self.action:
            case "write":
                paths.replace_file(path, self.data, self.mode)
            case "link":
                with suppress(FileNotFoundError):
                    os.unlink(path)
                os.symlink(self.data, path)
            case "move":
                os.rename(path, os.path.join(folder, os.path.basename(self.data)))
            case "remove":
                os.unlink(path)


def content_of(path: bytes) -> bytes | None:
    """The content of a readable regular file, else None. A link is not followed."""
    with (
        suppress(OSError),
        paths.as_controller(os.path.dirname(path)),
        open(paths.open_regular(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file,
    ):
        return file.read(limits.MIB)
    return None


def is_ours(path: bytes) -> bool:
    return _SIGNATURE in (content_of(path) or b"")[:300]


def exists(path: bytes) -> bool:
    with suppress(OSError), paths.as_controller(os.path.dirname(path)):
        return os.path.lexists(path)
    return False
