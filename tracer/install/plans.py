"""What install and uninstall change, and carrying that out."""

import logging
import os
import sys

from tracer.config.options import Options
from tracer.config.pinning import pinned_flags
from tracer.errors import Failure
from tracer.install import placing, schedule
from tracer.install.changes import Change, Remove, Write, carry_out, content_of
from tracer.store import folder
from tracer.system.paths import changeable_by_others
from tracer.tracing.preflight import check_usage

log = logging.getLogger(__name__)


def schedule_changes(
    options: Options, root: bytes, at: schedule.TimeOfDay, by_cron: bool
) -> list[Change]:
    """One kind of schedule replaces the other, so that the pass never runs twice a day."""
    check_usage(options)
    folder.check_placement(options)
    program = os.path.abspath(os.fsencode(sys.argv[0]))
    _check_trust(options, program, root)
    words = [program, b"sweep", *pinned_flags(options)]
    if by_cron:
        return [*schedule.cron_files(root, words, at), *schedule.without_systemd(root)]
    return [*schedule.systemd_files(root, words, at), *schedule.without_cron(root)]


def drop_in_changes(options: Options, root: bytes) -> list[Change]:
    if not root and not os.path.isdir(options.tools):
        raise Failure(f"there is no folder {os.fsdecode(options.tools)}", "name it with --tools")
    return [
        *placing.placing(root + os.path.join(options.tools, placing.NAME)),
        *([] if root else [Write(placing.receipt_path(options), options.tools, 0o600)]),
        *schedule.without_systemd(root),
        *schedule.without_cron(root),
    ]


def uninstall_changes(options: Options, root: bytes) -> list[Change]:
    receipt = placing.receipt_path(options)
    return [
        *schedule.without_systemd(root),
        *schedule.without_cron(root),
        *placing.restoring(root + placing.installed_path(options)),
        *([Remove(receipt)] if not root and content_of(receipt) else []),
    ]


def apply(changes: list[Change], options: Options) -> None:
    """Staged paths differ from the live ones, so systemd hears only of its own files."""
    paths = [change.path for change in changes]
    units = schedule.systemd_is_running() and {schedule.SERVICE, schedule.TIMER} & set(paths)
    is_leaving = Remove(schedule.TIMER) in changes
    if placing.receipt_path(options) in paths:
        folder.prepare(options)
    if units and is_leaving:
        schedule.systemctl("stop", "meshtrace.timer")
    for change in changes:
        carry_out(change)
    if units:
        schedule.systemctl("daemon-reload")
    if units and not is_leaving:
        schedule.systemctl("restart", "meshtrace.timer")


def _check_trust(options: Options, program: bytes, root: bytes) -> None:
    code = (program, os.fsencode(sys.executable), os.fsencode(__file__))
    if step := next(filter(None, map(changeable_by_others, code)), None):
        failure = Failure(
            f"root would run this meshtrace daily, but another user can change {os.fsdecode(step)}",
            "run `sudo make install`, then `sudo meshtrace install`",
        )
        if not root:
            raise failure
        log.warning("%s", failure)
    if options.config and (step := changeable_by_others(options.config.path)):
        log.warning(
            "another user can change %s, and so the options of a pass that runs as root",
            os.fsdecode(step),
        )
