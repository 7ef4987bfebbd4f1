"""Exit statuses, and the errors that carry one with a cause and a hint."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class Status(IntEnum):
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
    status = Status.USAGE


class Locked(Failure):
    status = Status.LOCKED


@contextmanager
def os_errors(cause: str, hint: str, kind: type[Failure] = Failure) -> Iterator[None]:
    """Turn an OSError into a failure, with the system's own words after the cause."""
    try:
        yield
    except OSError as error:
        raise kind(f"{cause} ({error.strerror})", hint) from None
