"""The commands that set a machine up: doctor, install, uninstall, and the drop-in's back end."""

import logging
import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracer.cli.app import command
from tracer.config.options import PASS, TRACING, Options, Values, keys_in, resolve
from tracer.errors import Status, UsageError
from tracer.report.terminal import show, show_either
from tracer.system.stop import Stop

if TYPE_CHECKING:
    from tracer.install.changes import FileChange

log = logging.getLogger(__name__)

_DryRunFlag = Annotated[bool, Option("--dry-run", help="Only print what would change.")]
_RootFlag = Annotated[str | None, Option(metavar="DIR", help="Stage the files under this folder.")]


@command("control_dir", "copy_dir")
def doctor(flags: Values) -> Status:
    """Say what works on this machine, and how to fix what does not.

    Examples:
      sudo meshtrace doctor
      sudo meshtrace doctor --watch /srv/data
    """
    from tracer.doctor import check_lines, examine, is_ready

    options = resolve(flags, os.environ)
    checks = examine(options)
    document = {"ok": is_ready(checks), "checks": [check._asdict() for check in checks]}
    show_either(options.json, document, check_lines(checks))
    return Status.OK if is_ready(checks) else Status.CANNOT


@command(PASS, TRACING)
def install(
    flags: Values,
    cron: Annotated[bool, Option("--cron", help="Use cron instead of systemd.")] = False,
    at: Annotated[str, Option(metavar="HH:MM", help="When the pass starts.")] = "04:41",
    drop_in: Annotated[
        bool, Option("--drop-in", help="Replace mesh-test-forgery, and add no schedule.")
    ] = False,
    observe: Annotated[
        bool, Option("--observe", help="Also run the observer, as a systemd service.")
    ] = False,
    printing: Annotated[bool, Option("--print", help="Print the drop-in script.")] = False,
    dry_run: _DryRunFlag = False,
    root: _RootFlag = None,
) -> Status:
    """Schedule the daily pass, or drop in for mesh-test-forgery.

    The schedule keeps the owner, the folders and the options that are given here. Its tests are
    contained, unless --no-contain or the config says otherwise.

    Examples:
      sudo meshtrace install --budget 45m --notify 'mail -s meshtrace root'
      sudo meshtrace install --observe
      sudo meshtrace install --cron --dry-run
      sudo meshtrace install --drop-in
    """
    from tracer.install import plans
    from tracer.install.drop_in import script

    if printing:
        show(script().decode().splitlines())
        return Status.OK
    options, staging = resolve(flags, os.environ), _staging(root)
    if not drop_in:
        changes = plans.schedule_changes(options, staging, plans.TimeOfDay.parse(at), cron)
        if not (cron or staging or plans.systemd_is_running()):
            log.warning("systemd is not running, so the timer will not fire; consider --cron")
    elif cron or any(flags[key] is not None for key in keys_in(PASS, TRACING)):
        raise UsageError(
            "the drop-in is the same on every machine, so it takes no schedule and pins no option",
            "put the options in /etc/meshtrace.toml",
        )
    else:
        changes = plans.drop_in_changes(options, staging)
    if observe:
        changes += plans.observer_changes(options, staging)
        if not (staging or plans.systemd_is_running()):
            log.warning("systemd is not running; have your init system run `meshtrace observe`")
    return _change(changes, options, dry_run, staging)


@command()
def uninstall(flags: Values, dry_run: _DryRunFlag = False, root: _RootFlag = None) -> Status:
    """Remove the schedule, the observer's service and the drop-in. The store stays.

    Examples:
      sudo meshtrace uninstall --dry-run
      sudo meshtrace uninstall
    """
    from tracer.install.plans import uninstall_changes

    options, staging = resolve(flags, os.environ), _staging(root)
    return _change(uninstall_changes(options, staging), options, dry_run, staging)


def _staging(root: str | None) -> bytes:
    return os.path.abspath(os.fsencode(root)).rstrip(b"/") if root else b""


def _change(changes: list["FileChange"], options: Options, dry_run: bool, staging: bytes) -> Status:
    from tracer.install.plans import apply
    from tracer.sweep.launch import require_root

    if not dry_run and not staging:
        require_root("changing the schedule or the drop-in")
    changes = [change for change in changes if change.is_needed()]
    if not dry_run:
        apply(changes, options)
    listed = [{"action": change.action, "path": change.path} for change in changes]
    title = "Nothing to change." if not changes else "Would:" if dry_run else "Done:"
    lines = [f"  {line}" for change in changes for line in change.described(dry_run)]
    show_either(options.json, {"dry_run": dry_run, "changes": listed}, [title, *lines])
    return Status.OK


@command("contain", hidden=True)
def drop_in(
    flags: Values,
    caller: Annotated[int, Option(help="The pid of the script.")],
    tool: str | None = None,
    coverage: bool = False,
    test: bool = False,
) -> Status:
    """The back end of the mesh-test-forgery script, which holds our input open.

    Examples:
      mesh-test-forgery --help
    """
    stop = Stop(lifeline=0)
    from tracer.dropin.front import drop_in_sweep, show_coverage, smoke_test

    if test:
        return smoke_test(caller, stop)
    return show_coverage(flags, caller) if coverage else drop_in_sweep(flags, caller, tool, stop)
