"""The state folder: where it may be, whose corpus it holds, and making it private to the owner."""

import os
from contextlib import suppress

from tracer.config.options import Binding, Options
from tracer.errors import Failure, UsageError
from tracer.store.connection import explained, store_path
from tracer.system.paths import as_controller, controller, is_within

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
        with explained(store_path(folder)), as_controller(folder):
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                # A folder that holds anything is somebody's already, and keeps its owner and mode.
                if not os.listdir(descriptor) and controller(folder) in (0, os.geteuid()):
                    os.fchown(descriptor, owner.uid, owner.gid)
                    os.fchmod(descriptor, 0o700)
            finally:
                os.close(descriptor)
    finally:
        os.umask(umask)
