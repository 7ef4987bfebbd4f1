"""What must hold before anything is armed."""

import os

from tracer.config.options import Options
from tracer.errors import Failure, UsageError
from tracer.system.paths import is_within
from tracer.system.processes import proc_is_ours


def check_usage(options: Options) -> None:
    for folder in options.watch:
        real = os.path.realpath(folder)
        if real == b"/":
            raise UsageError("the whole filesystem cannot be watched", "name a folder in it")
        if options.control_dir and is_within(os.path.realpath(options.control_dir), real):
            raise UsageError(
                f"--control-dir is inside the watched folder {os.fsdecode(folder)}",
                "name a folder beside it, or leave the option out",
            )


def require_root(job: str) -> None:
    if os.geteuid() != 0:
        raise Failure(f"{job} needs root", "run it with sudo")


def check_machine(options: Options) -> None:
    require_root("tracing")
    if not proc_is_ours():
        raise Failure(
            "/proc does not show this pid namespace, so a test's processes could not be ended",
            "mount a fresh /proc (unshare --mount-proc), or run on the host",
        )
    check_folders(options)


def check_folders(options: Options) -> None:
    devices = {_device_of(folder, "the watched folder", "--watch") for folder in options.watch}
    control = options.control_dir
    if control and devices != {_device_of(control, "the control folder", "--control-dir")}:
        raise Failure(
            f"{os.fsdecode(control)} is not on the same filesystem as the watched folders",
            "give --control-dir a folder beside them: elsewhere the control would prove nothing",
        )


def _device_of(folder: bytes, what: str, flag: str) -> int:
    try:
        return os.stat(folder + b"/.").st_dev
    except OSError as error:
        raise Failure(
            f"{what} {os.fsdecode(folder)} cannot be opened ({error.strerror})",
            f"create it, or name another with {flag}",
        ) from None
