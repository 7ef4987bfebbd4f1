"""Exit statuses, and the errors that carry one with a cause and a hint."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class Status(IntEnum):
    """The exit statuses."""

    OK = 0
    FORGERY = 1
    CANNOT = 2
    LOCKED = 3
    TRUNCATED = 4
    USAGE = 64
    FAULT = 70


class Failure(Exception):
    """Something on this machine stops the job."""

    status = Status.CANNOT

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(f"{cause}; {hint}")
        self.cause = cause
        self.hint = hint


class UsageError(Failure):
    """The command line or the config is wrong."""

    status = Status.USAGE


class Locked(Failure):
    """Another pass or observer holds the lock."""

    status = Status.LOCKED


@contextmanager
def os_errors(cause: str, hint: str, kind: type[Failure] = Failure) -> Iterator[None]:
    """Turn an OSError into a failure, with the system's own words after the cause."""
    try:
        yield
    except OSError as error:
        raise kind(f"{cause} ({error.strerror})", hint) from None


def _out_of_memory(text: str) -> Failure:
    return Failure(f"out of memory ({text})", "raise the memory limit")


def as_shortage(text: str) -> Failure | None:
    """The failure, if an error's text says that memory, threads or descriptors ran out."""
    if re.search("MemoryError|failed to map|allocate memory", text):
        return _out_of_memory(text)
    if "can't start new thread" in text:
        return Failure(f"out of memory or processes ({text})", "raise the limit on both")
    if "Too many open files" in text:
        return Failure(text, "raise the limit on open files (ulimit -n)")
    return None


def as_failure(error: Exception) -> Failure | None:
    """The error as a fault of the machine, or None if it can only be a bug in meshtrace."""
    if isinstance(error, Failure):
        return error
    cause: BaseException = error
    while isinstance(cause, ImportError) and cause.__cause__:  # numpy wraps it in a page of advice
        cause = cause.__cause__
    text = str(cause).strip()
    if failure := as_shortage(text or type(cause).__name__):
        return failure
    if isinstance(cause, MemoryError):
        return _out_of_memory(text)
    if isinstance(cause, ImportError | SyntaxError):
        return Failure(f"the installation is broken ({text})", "reinstall it")
    return Failure(text, "run `sudo meshtrace doctor`") if isinstance(cause, OSError) else None
