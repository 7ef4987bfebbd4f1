"""What install and uninstall change: the systemd units, the cron entry and the drop-in script."""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

from msgspec.structs import replace

from tracer.config.options import OBSERVER_KEYS, PASS, TRACING, Options, keys_in, pinned_flags
from tracer.errors import Failure, UsageError
from tracer.install.changes import FileChange, content_of, exists, is_ours
from tracer.install.drop_in import (
    NAME,
    installed_path,
    place_drop_in,
    receipt_path,
    restore_old_script,
)
from tracer.store import folder
from tracer.store.connection import store_path
from tracer.store.writer import open_writer
from tracer.sweep.launch import check_usage
from tracer.system import paths
from tracer.text import command_line, hex_escaped

log = logging.getLogger(__name__)
SERVICE = b"/etc/systemd/system/meshtrace.service"
TIMER = b"/etc/systemd/system/meshtrace.timer"
OBSERVER = b"/etc/systemd/system/meshtrace-observe.service"
_LINKS = {
    TIMER: b"/etc/systemd/system/timers.target.wants/meshtrace.timer",
    OBSERVER: b"/etc/systemd/system/multi-user.target.wants/meshtrace-observe.service",
}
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


def _systemd_files(root: bytes, words: Sequence[bytes], at: TimeOfDay) -> Iterator[FileChange]:
    command = " ".join(map(_unit_word, words))
    yield _from_template(root + SERVICE, "meshtrace.service", command, at)
    yield _from_template(root + TIMER, "meshtrace.timer", command, at)
    yield FileChange("link", root + _LINKS[TIMER], b"../meshtrace.timer")


def _cron_files(root: bytes, words: Sequence[bytes], at: TimeOfDay) -> Iterator[FileChange]:
    # cron gives % and backslash meanings of its own, before the shell sees the line.
    command = command_line(words, unsafe=b"%\\")
    entry = _from_template(root + _CRON, "meshtrace.cron", command, at)
    if len(entry.data.splitlines()[-1]) > _LONGEST_CRON_LINE:
        raise UsageError("the command is too long for cron", "move options to the config file")
    yield entry


def _removals(root: bytes, *installed: bytes) -> Iterator[FileChange]:
    """Remove those of these files that we wrote, each after the link that enables it."""
    for path in installed:
        if is_ours(root + path):
            if path in _LINKS and os.path.islink(root + _LINKS[path]):
                yield FileChange("remove", root + _LINKS[path])
            yield FileChange("remove", root + path)


def systemd_is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def systemctl(*words: str) -> None:
    done = subprocess.run(["systemctl", *words], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Failure(
            f"systemctl {' '.join(words)} failed: {done.stderr.strip()}", "run it again by hand"
        )


def _from_template(path: bytes, name: str, command: str, at: TimeOfDay | None = None) -> FileChange:
    if os.path.lexists(path) and not is_ours(path):
        raise Failure(f"{os.fsdecode(path)} was not written by meshtrace", "move it away first")
    template = files(__package__).joinpath("templates", name).read_text()
    text = template.format(command=command, **(at._asdict() if at else {}))
    return FileChange("write", path, text.encode())


def _unit_word(word: bytes) -> str:
    if _BARE_WORD.fullmatch(word):
        return word.decode()
    return '"' + hex_escaped(word, b'"\\').replace("%", "%%").replace("$", "$$") + '"'


def schedule_changes(
    options: Options, root: bytes, at: TimeOfDay, by_cron: bool
) -> list[FileChange]:
    """Add one kind of schedule and remove the other, so that the pass never runs twice a day."""
    words = [
        _checked_program(options, root),
        b"sweep",
        *pinned_flags(options, keys_in(PASS, TRACING)),
    ]
    if by_cron:
        return [*_cron_files(root, words, at), *_removals(root, TIMER, SERVICE)]
    return [*_systemd_files(root, words, at), *_removals(root, _CRON)]


def observer_changes(options: Options, root: bytes) -> list[FileChange]:
    words = [_checked_program(options, root), b"observe", *pinned_flags(options, OBSERVER_KEYS)]
    command = " ".join(map(_unit_word, words))
    return [
        _from_template(root + OBSERVER, "meshtrace-observe.service", command),
        FileChange("link", root + _LINKS[OBSERVER], b"../meshtrace-observe.service"),
    ]


def _checked_program(options: Options, root: bytes) -> bytes:
    """This program's path, if it is safe for root to run with these options."""
    check_usage(options)
    folder.check_placement(options.state, options.watch)
    program = os.path.abspath(os.fsencode(sys.argv[0]))
    _check_trust(options, program, root)
    return program


def drop_in_changes(options: Options, root: bytes) -> list[FileChange]:
    if not root and not os.path.isdir(options.tools):
        raise Failure(f"there is no folder {os.fsdecode(options.tools)}", "name it with --tools")
    return [
        *place_drop_in(root + os.path.join(options.tools, NAME)),
        *([] if root else [FileChange("write", receipt_path(options), options.tools, 0o600)]),
        *_removals(root, TIMER, SERVICE, _CRON),
    ]


def uninstall_changes(options: Options, root: bytes) -> list[FileChange]:
    receipt = receipt_path(options)
    return [
        *_removals(root, TIMER, SERVICE, _CRON, OBSERVER),
        *restore_old_script(root + installed_path(options)),
        *([FileChange("remove", receipt)] if not root and content_of(receipt) else []),
    ]


def apply(changes: list[FileChange], options: Options) -> None:
    """Make the changes, and tell systemd if its live units (not staged ones) are among them."""
    changed = [change.path for change in changes]
    units = {TIMER: {SERVICE, TIMER}, OBSERVER: {OBSERVER}} if systemd_is_running() else {}
    touched = [unit for unit, its_files in units.items() if its_files & set(changed)]
    leaving = [unit for unit in touched if FileChange("remove", unit) in changes]
    if receipt_path(options) in changed:
        folder.prepare(options.state, options.owner)
    for unit in leaving:
        _stop_unit(os.path.basename(unit).decode())
    for change in changes:
        change.apply()
    if touched:
        systemctl("daemon-reload")
    for unit in touched:
        if unit not in leaving:
            systemctl("restart", os.path.basename(unit).decode())
    if FileChange("remove", OBSERVER) in changes:
        expect_no_observer(options)


def _stop_unit(unit: str) -> None:
    """Stop a unit, and have systemd forget what would outlast its files."""
    stem, kind = unit.split(".")
    systemctl("stop", unit)
    # A pattern, since a unit that is not loaded is an error by name.
    systemctl("reset-failed", f"{stem}.*")
    if kind == "timer":
        # Or a later install would at once catch up on the days between.
        systemctl("clean", "--what=state", unit)


def expect_no_observer(options: Options) -> None:
    """Record that the observer was removed on purpose, so that no alert says that it is down."""
    if exists(store_path(options.state)):
        with open_writer(options.state, options.owner) as store, store.transaction():
            if record := store.observer():
                store.save_observer(replace(record, expected=False))


def _check_trust(options: Options, program: bytes, root: bytes) -> None:
    code = (program, os.fsencode(sys.executable), os.fsencode(__file__))
    if step := next(filter(None, map(paths.changeable_by_others, code)), None):
        failure = Failure(
            f"root would run this meshtrace daily, but another user can change {os.fsdecode(step)}",
            "run `sudo make install`, then `sudo meshtrace install`",
        )
        if not root:
            raise failure
        log.warning("%s", failure)
    if options.config and (step := paths.changeable_by_others(options.config.path)):
        log.warning(
            "another user can change %s, and so the options of a pass that runs as root",
            os.fsdecode(step),
        )
