"""The systemd units and the cron entry."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

from tracer.errors import Failure, UsageError
from tracer.install.changes import Change, Link, Remove, Write, is_ours
from tracer.text import command_line, hex_escaped

SERVICE = b"/etc/systemd/system/meshtrace.service"
TIMER = b"/etc/systemd/system/meshtrace.timer"
_ENABLED = b"/etc/systemd/system/timers.target.wants/meshtrace.timer"
_CRON = b"/etc/cron.d/meshtrace"
_LONGEST_CRON_LINE = 990
_BARE_WORD = re.compile(rb"[\w/.=:,+*-]+")


class TimeOfDay(NamedTuple):
    hour: int
    minute: int

    @classmethod
    def parse(cls, text: str) -> "TimeOfDay":
        if not (found := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", text.strip())):
            raise UsageError(f"--at: '{text}' is not a time of day", "write it as 04:41")
        return cls(int(found[1]), int(found[2]))


def systemd_files(root: bytes, words: Sequence[bytes], at: TimeOfDay) -> Iterator[Change]:
    command = " ".join(map(_unit_word, words))
    yield _from_template(root + SERVICE, "meshtrace.service", command, at)
    yield _from_template(root + TIMER, "meshtrace.timer", command, at)
    yield Link(root + _ENABLED, b"../meshtrace.timer")


def cron_files(root: bytes, words: Sequence[bytes], at: TimeOfDay) -> Iterator[Change]:
    # cron gives % and backslash meanings of its own, before the shell sees the line.
    command = command_line(words, unsafe=b"%\\")
    entry = _from_template(root + _CRON, "meshtrace.cron", command, at)
    if len(entry.content.splitlines()[-1]) > _LONGEST_CRON_LINE:
        raise UsageError("the command is too long for cron", "move options to the config file")
    yield entry


def without_systemd(root: bytes) -> Iterator[Change]:
    if os.path.islink(root + _ENABLED) and is_ours(root + TIMER):
        yield Remove(root + _ENABLED)
    yield from (Remove(root + path) for path in (TIMER, SERVICE) if is_ours(root + path))


def without_cron(root: bytes) -> Iterator[Change]:
    if is_ours(root + _CRON):
        yield Remove(root + _CRON)


def systemd_is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def systemctl(*words: str) -> None:
    done = subprocess.run(["systemctl", *words], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Failure(
            f"systemctl {' '.join(words)} failed: {done.stderr.strip()}", "run it again by hand"
        )


def _from_template(path: bytes, name: str, command: str, at: TimeOfDay) -> Write:
    if os.path.lexists(path) and not is_ours(path):
        raise Failure(f"{os.fsdecode(path)} was not written by meshtrace", "move it away first")
    template = files(__package__).joinpath("templates", name).read_text()
    return Write(path, template.format(command=command, **at._asdict()).encode(), 0o644)


def _unit_word(word: bytes) -> str:
    if _BARE_WORD.fullmatch(word):
        return word.decode()
    return '"' + hex_escaped(word, b'"\\').replace("%", "%%").replace("$", "$$") + '"'
