"""The files that a tool's comments declare, and how old each may get."""

import os
import re
import shlex
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import islice, pairwise
from typing import NamedTuple

from tracer.config.parsing import duration

_DECLARATION = re.compile(rb"#[ \t]*(reflex-state|reflex-cadence|doctor-artifact):[ \t]*(.*)")
_WITH_DEFAULT = re.compile(rb"^\$\{(HOME|MESH_HOME):-[^}]*\}")
_KNOWN_START = re.compile(rb"^(\$(HOME|MESH_HOME)|\$\{(HOME|MESH_HOME)\})(?=/|$)")
_DAY = 86400
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_CALENDAR_START, _CALENDAR_END = datetime(2024, 1, 1), datetime(2052, 12, 31)  # one cycle, and more


class Declared(NamedTuple):
    """A comment that names a file or a schedule, as written."""

    keyword: bytes
    words: tuple[bytes, ...]
    file: bytes  # the script that holds the comment
    line: int

    @property
    def path(self) -> bytes | None:
        """The file that it names, not yet expanded."""
        if self.keyword == b"reflex-cadence" or not self.words:
            return None
        return _WITH_DEFAULT.sub(rb"$\1", self.words[0])


class Limit(NamedTuple):
    """How old a declared file may get."""

    path: bytes  # not yet expanded
    seconds: float
    condition: bytes | None = None  # the limit holds only on some machines, or at some times


class Unreadable(NamedTuple):
    """A declaration that gives no limit, although it was meant to."""

    file: bytes
    line: int
    why: str
    path: bytes | None = None  # the file that it names, if only the limit is at fault


def declarations_in(content: bytes, file: bytes) -> list[Declared]:
    return [
        Declared(found[1], shell_words(found[2]), file, content.count(b"\n", 0, found.start()) + 1)
        for found in _DECLARATION.finditer(content)
        if not content[content.rfind(b"\n", 0, found.start()) + 1 : found.start()].strip()
    ]


def shell_words(text: bytes) -> tuple[bytes, ...]:
    """Split as a shell would. A remark may follow, so an unclosed quote only ends the list."""
    lexer = shlex.shlex(os.fsdecode(text.replace(b"\0", b"")), posix=True)
    lexer.whitespace_split = True
    words = []
    with suppress(ValueError):
        for word in lexer:
            words.append(os.fsencode(word))
    return tuple(words)


def limits_of(declared: list[Declared]) -> tuple[list[Limit], list[Unreadable]]:
    """The limits that one tool declares, and the declarations that could not be read."""
    files = [each for each in declared if each.keyword != b"reflex-cadence"]
    limits, unreadable, intervals = [], [], []
    if any(each.keyword == b"reflex-state" for each in files):
        for each in declared:
            try:
                if each.keyword == b"reflex-cadence":
                    intervals.append(longest_interval(_schedule_in(each.words)))
            except ValueError as error:
                unreadable.append(Unreadable(each.file, each.line, str(error)))
    for each in files:
        path = None
        try:
            path = _checked_path(each)
            if each.keyword == b"doctor-artifact":
                limits.append(Limit(path, _ttl_in(each.words), *each.words[2:3]))
            elif intervals:
                limits.append(Limit(path, 2 * min(intervals)))
        except ValueError as error:
            unreadable.append(Unreadable(each.file, each.line, str(error), path))
    return limits, unreadable


def _checked_path(declared: Declared) -> bytes:
    if not (path := declared.path):
        raise ValueError(f"{declared.keyword.decode()} names no file; add its path")
    if re.search(rb"[$`]", _KNOWN_START.sub(b"", path)):
        raise ValueError(
            f"'{os.fsdecode(path)}' can't be expanded; start it with ~, $HOME or $MESH_HOME, "
            "and use no other variable"
        )
    return path


def _ttl_in(words: tuple[bytes, ...]) -> float:
    if len(words) < 2 or not (seconds := duration(os.fsdecode(words[1]))):
        raise ValueError("doctor-artifact has no TTL; add one such as 15m after the path")
    return seconds


def _schedule_in(words: tuple[bytes, ...]) -> str:
    fields = [os.fsdecode(word) for word in words[:5]]
    return _NICKNAMES.get("".join(fields[:1]).lower(), " ".join(fields))


@cache
def longest_interval(schedule: str) -> float:
    """The most seconds between two starts of a cron schedule. Raises ValueError."""
    from cronsim import CronSim, CronSimError  # Few commands need it.

    try:
        parsed = CronSim(schedule, _CALENDAR_START)
    except CronSimError as error:
        raise ValueError(
            f"'{schedule}' is no cron schedule ({str(error).lower()}); write five fields, "
            "as in */5 * * * *"
        ) from None
    # Each day that runs has the same times, so the days and the times are taken apart.
    times = sorted(3600 * hour + 60 * minute for hour in parsed.hours for minute in parsed.minutes)
    overnight = _most_days_apart(schedule.split(None, 2)[2]) * _DAY + times[0] - times[-1]
    return float(max(overnight, *(later - time for time, later in pairwise(times)), 0))


@cache
def _most_days_apart(days: str) -> int:
    from cronsim import CronSim

    dates: list[datetime] = []
    is_weekly = days.split()[:2] == ["*", "*"] and not re.search("[#L]", days.upper())
    for date in islice(CronSim(f"0 0 {days}", _CALENDAR_START), 8 if is_weekly else None):
        dates.append(date)
        if date > _CALENDAR_END:
            break
    if len(dates) < 2:
        raise ValueError(f"no date fits '{days}'; correct the day or the month")
    return max((later - date).days for date, later in pairwise(dates))
