"""Exit statuses, and the errors that carry one with a cause and its mend."""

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
