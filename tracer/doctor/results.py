"""The outcome of each check, and what they add up to."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from tracer.report.terminal import bad, doubtful, faint, good
from tracer.text import plain


class Health(StrEnum):
    OK = "ok"
    FAIL = "fail"
    UNCHECKED = "unchecked"


class Check(NamedTuple):
    name: str
    status: Health
    detail: str
    mend: str | None = None
    vital: bool = False  # a failure here is one that no fallback covers


_PAINT = {Health.OK: good, Health.FAIL: bad, Health.UNCHECKED: faint}


def is_sound(checks: Sequence[Check]) -> bool:
    return all(check.status is Health.OK for check in checks if check.vital)


def check_lines(checks: Sequence[Check]) -> Iterator[str]:
    width = max(len(check.name) for check in checks)
    for name, status, detail, mend, _ in checks:
        yield f"{_PAINT[status](f'{status:<9}')} {name:<{width}}  {plain(detail)}"
        if mend:
            yield f"{'':<9} {'':<{width}}  mend: {plain(mend)}"
    if not is_sound(checks):
        yield bad("Not ready: mend what failed, and run this again.")
    elif any(check.status is Health.FAIL for check in checks):
        yield doubtful("A pass can run, without the parts that failed.")
    else:
        yield good("All is well.")
