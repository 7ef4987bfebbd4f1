"""The state folder: where it may be, whose corpus it holds, and making it private to the owner."""

import os

from tracer.config.options import Binding, Options
from tracer.errors import Failure, UsageError
from tracer.store.connection import explained, store_path
from tracer.system.paths import controller, for_writing, is_within

_ANOTHER = "name another folder with --state"


def check_placement(options: Options) -> None:
    real = os.path.realpath(options.state)
    if any(is_within(real, os.path.realpath(folder)) for folder in options.watch):
        raise UsageError(f"the store {os.fsdecode(options.state)} is in a watched folder", _ANOTHER)


def check_binding(options: Options, stored: Binding | None) -> None:
    if stored is None:
        return
    real = os.path.realpath
    for flag, was, now, same in (
        ("--tools", stored.tools, options.tools, real(stored.tools) == real(options.tools)),
        ("--watch", stored.watch, options.watch[0], real(stored.watch) == real(options.watch[0])),
        ("--match", stored.match, options.match, stored.match == options.match),
    ):
        if not same:
            raise UsageError(
                f"the store {os.fsdecode(options.state)} belongs to another corpus: "
                f"its {flag} is {os.fsdecode(was)}, not {os.fsdecode(now)}",
                "give this corpus its own store with --state",
            )


def prepare(options: Options) -> None:
    folder, owner = options.state, options.owner
    if controller(folder) not in (0, owner.uid):
        raise Failure(
            f"another user than {owner.name} controls the path {os.fsdecode(folder)}",
            f"name the tools' owner with --user, or {_ANOTHER}",
        )
    # The owner must be able to pass through the folders above, whatever root's umask is.
    umask = os.umask(0o022)
    try:
        with explained(store_path(folder)), for_writing(folder) as safe:
            os.makedirs(safe, 0o700, exist_ok=True)
            # A folder that holds anything is somebody's already, and keeps its owner and mode.
            if not os.listdir(safe) and os.stat(safe).st_uid == os.geteuid():
                os.chmod(safe, 0o700)
                os.chown(safe, owner.uid, owner.gid)
    finally:
        os.umask(umask)
