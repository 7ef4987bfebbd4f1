"""The entry point. Status 1 means a forgery and counts as success, so no fault may end in it."""

import gc
import os
import sys

_SPARE_DESCRIPTORS = 12
# With Python's 700, a run of many processes has its growing history searched again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main() -> None:
    # Watchdogs call this one in loops, so nothing else is imported for it.
    if sys.argv[1:2] == ["liveness"]:
        from tracer.cli import mtime

        if call := mtime.parse(sys.argv[1:]):
            os._exit(mtime.print_mtimes(*call))
    from tracer.errors import Status, as_failure

    try:
        _exit_with(Status.CANNOT)
        _prepare_process()
        gc.disable()  # Modules leave no garbage, so searching them only slows the start and exit.
        # In the order of the help.
        from tracer.cli import running, protecting, reading, setup  # noqa: F401  # isort: skip
        from tracer.cli.app import dispatch
    except Exception as error:
        print(f"meshtrace: {as_failure(error) or repr(error)}", file=sys.stderr)
        sys.exit(Status.CANNOT)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    status = dispatch()
    gc.freeze()
    _exit_with(status)
    sys.exit(status)


def _exit_with(status: int) -> None:
    """Override the status of any later exit(). OpenBLAS and LLVM call exit(1) when they give up."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(status), None)


def _prepare_process() -> None:
    import signal

    # The config and all output are UTF-8, so paths and arguments must be too, whatever the locale.
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # A closed standard stream's number would go to the next file opened, such as the store.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    # Run out of descriptors here, if at all: SQLite would not say that this was why it failed.
    for spare in [descriptor, *(os.dup(descriptor) for _ in range(_SPARE_DESCRIPTORS))]:
        os.close(spare)
    # If our parent left it ignored, every child would seem to have exited 0.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Otherwise numpy reserves memory for a thread on each core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
