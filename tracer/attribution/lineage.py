"""Which process had which pid when, and the chain of programs that led to each."""

from collections.abc import Set

from msgspec import Struct

from tracer.system.argv import script_in

UNKNOWN, TMUX = b"?", b"tmux"


class Program(Struct, frozen=True, eq=False):
    """One program in one process. Its parent is the program that started it."""

    pid: int
    comm: bytes
    argv: tuple[bytes, ...] | None
    parent: "Program | None"
    inherited: bool = False  # a fork that still runs its parent's program
    # A tmux server that started it or an ancestor, if the tree is not known to have asked for that.
    server: "Program | None" = None

    def after_exec(
        self, comm: bytes | None, argv: tuple[bytes, ...] | None, tmux_words: Set[bytes]
    ) -> "Program":
        """`tmux_words` are those of the tree's own tmux commands."""
        # A script that ends in `exec other` stays in the chain; `env bash script` is one step.
        script = None if self.inherited else script_in(self.argv)
        stays = script is not None and script not in (argv or ())
        server = self.server
        if not server and self.inherited and self.comm.startswith(TMUX):
            command = argv[2:] if argv and argv[1:2] == (b"-c",) else argv
            server = None if command and tmux_words >= set(command) else self.parent
        return Program(
            self.pid, comm or UNKNOWN, argv, self if stays else self.parent, False, server
        )


class PidLifetime(Struct, eq=False, gc=False):
    """A process, for as long as it had its pid. An outsider has no tree."""

    tree: int | None
    since: int
    program: Program | None = None
    until: int | None = None
    previous: "PidLifetime | None" = None


class Lineage:
    """The latest lifetimes of every pid that a member has had."""

    def __init__(self) -> None:
        self.lifetimes: dict[int, PidLifetime] = {}

    def begin(self, pid: int, lifetime: PidLifetime, vacated: int = 0) -> None:
        previous = self.lifetimes.get(pid)
        if previous is None and vacated:
            previous = PidLifetime(None, 0)
        if previous:
            if previous.until is None:
                previous.until = vacated if vacated > previous.since else lifetime.since
            if previous.previous:
                previous.previous.previous = None
        lifetime.previous = previous
        self.lifetimes[pid] = lifetime

    def candidates(self, pid: int, since: int, until: int, closing: bool) -> list[PidLifetime]:
        """Who may have held the pid in that interval, the latest first.

        A process's files are closed after its exit is seen, so a close may come later.
        """
        found: list[PidLifetime] = []
        lifetime = self.lifetimes.get(pid)
        while lifetime:
            is_over = lifetime.until is not None and lifetime.until < since
            if lifetime.since <= until and (not is_over or (closing and not found)):
                found.append(lifetime)
            lifetime = lifetime.previous
        return found

    def forget(self, tree: int, pids: set[int]) -> None:
        for pid in pids:
            lifetime = self.lifetimes.get(pid)
            if lifetime and lifetime.tree in (tree, None):
                del self.lifetimes[pid]
            elif lifetime and lifetime.previous and lifetime.previous.tree == tree:
                lifetime.previous.tree = None
