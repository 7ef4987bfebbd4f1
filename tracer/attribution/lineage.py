"""Which process held which pid when, and the programs that led to it."""

import os
import re
from dataclasses import dataclass

_INTERPRETER = re.compile(rb"(env|(ba|da|k|z|a)?sh|python[\d.]*|perl[\d.]*|ruby|node|php|lua)")
_INLINE_CODE = re.compile(rb"-[a-zA-Z]*[cm]|--eval")
UNKNOWN = b"?"


@dataclass(frozen=True, eq=False, slots=True)
class Image:
    """One program in one process. Its parent is the program that started it."""

    pid: int
    comm: bytes
    argv: tuple[bytes, ...] | None
    parent: "Image | None"
    inherited: bool = False  # a fork that still runs its parent's program

    def after_exec(self, comm: bytes | None, argv: tuple[bytes, ...] | None) -> "Image":
        # A script that ends in `exec other` stays in the chain; `env bash script` is one step.
        script = None if self.inherited else script_in(self.argv)
        stays = script is not None and script not in (argv or ())
        return Image(self.pid, comm or UNKNOWN, argv, self if stays else self.parent)


@dataclass(eq=False, slots=True)
class Holder:
    """A process, for as long as it held its pid. No tree: an outsider."""

    tree: int | None
    since: int
    image: Image | None = None
    until: int | None = None
    previous: "Holder | None" = None


def script_in(argv: tuple[bytes, ...] | None) -> bytes | None:
    """The file that an interpreter was asked to run."""
    if not argv or not _INTERPRETER.fullmatch(program := os.path.basename(argv[0])):
        return None
    if program == b"env":
        # As a #! line leaves it: the interpreter, perhaps with options, then the script.
        return argv[2] if len(argv) > 2 and b"/" in argv[2] and b"=" not in argv[1] else None
    for word in argv[1:]:
        if _INLINE_CODE.fullmatch(word) or (word == b"-e" and not program.endswith(b"sh")):
            return None
        if not word.startswith(b"-"):
            return word
    return None


class Lineage:
    def __init__(self) -> None:
        self.holders: dict[int, Holder] = {}

    def begin(self, pid: int, holder: Holder, vacated: int = 0) -> None:
        previous = self.holders.get(pid)
        if previous is None and vacated:
            previous = Holder(None, 0)
        if previous:
            if previous.until is None:
                previous.until = vacated if vacated > previous.since else holder.since
            if previous.previous:
                previous.previous.previous = None
        holder.previous = previous
        self.holders[pid] = holder

    def suspects(self, pid: int, since: int, until: int, closing: bool) -> list[Holder]:
        """Who may have held the pid in that interval, the latest first.

        A process's files are closed after its exit is seen, so a close may come later.
        """
        found: list[Holder] = []
        holder = self.holders.get(pid)
        while holder:
            is_over = holder.until is not None and holder.until < since
            if holder.since <= until and (not is_over or (closing and not found)):
                found.append(holder)
            holder = holder.previous
        return found

    def forget(self, tree: int, pids: set[int]) -> None:
        for pid in pids:
            holder = self.holders.get(pid)
            if holder and holder.tree in (tree, None):
                del self.holders[pid]
            elif holder and holder.previous and holder.previous.tree == tree:
                holder.previous.tree = None
