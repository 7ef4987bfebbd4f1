"""The commands that set a machine up: doctor, install, uninstall, and the drop-in's back end."""

import logging
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tracer.cli.flags import PASS, TRACING, command
from tracer.config.options import Flags, Options, resolve
from tracer.errors import Status, UsageError
from tracer.report.terminal import show, show_json
from tracer.system.stop import Stop
from tracer.text import decoded

if TYPE_CHECKING:
    from tracer.install.changes import Change

log = logging.getLogger(__name__)

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only print what would change.")]
Root = Annotated[str | None, typer.Option(metavar="DIR", help="Stage the files under this folder.")]


@command(
    {"control_dir": TRACING["control_dir"]},
    examples="""
    sudo meshtrace doctor
    sudo meshtrace doctor --watch /srv/data
    """,
)
def doctor(flags: Flags) -> Status:
    """Say what works on this box, and how to mend what does not."""
    from tracer.doctor.checks import examine
    from tracer.doctor.results import check_lines, is_sound

    options = resolve(flags, os.environ)
    checks = examine(options)
    if options.json:
        show_json({"ok": is_sound(checks), "checks": [check._asdict() for check in checks]})
    else:
        show(check_lines(checks))
    return Status.OK if is_sound(checks) else Status.CANNOT


@command(
    PASS,
    TRACING,
    examples="""
    sudo meshtrace install --budget 45m --notify 'mail -s meshtrace root'
    sudo meshtrace install --cron --dry-run
    sudo meshtrace install --drop-in
    """,
)
def install(
    flags: Flags,
    cron: Annotated[bool, typer.Option("--cron", help="Use cron instead of systemd.")] = False,
    at: Annotated[str, typer.Option(metavar="HH:MM", help="When the pass starts.")] = "04:41",
    drop_in: Annotated[
        bool, typer.Option("--drop-in", help="Replace mesh-test-forgery, and add no schedule.")
    ] = False,
    printing: Annotated[bool, typer.Option("--print", help="Print the drop-in script.")] = False,
    dry_run: DryRun = False,
    root: Root = None,
) -> Status:
    """Schedule the daily pass, or drop in for mesh-test-forgery.

    The schedule keeps the owner, the folders and the options that are given here.
    """
    from tracer.install import plans, schedule
    from tracer.install.placing import script

    if printing:
        show(script().decode().splitlines())
        return Status.OK
    options, staging = resolve(flags, os.environ), _staging(root)
    if not drop_in:
        changes = plans.schedule_changes(options, staging, schedule.TimeOfDay.parse(at), cron)
        if not (cron or staging or schedule.systemd_is_running()):
            log.warning("systemd is not running, so the timer will not fire; consider --cron")
    elif cron or any(flags[key] is not None for key in PASS | TRACING):
        raise UsageError(
            "the drop-in is the same on every machine, so it takes no schedule and pins no option",
            "put the options in /etc/meshtrace.toml",
        )
    else:
        changes = plans.drop_in_changes(options, staging)
    return _change(changes, options, dry_run, staging)


@command(
    examples="""
    sudo meshtrace uninstall --dry-run
    sudo meshtrace uninstall
    """
)
def uninstall(
    flags: Flags,
    dry_run: DryRun = False,
    root: Root = None,
    # Accepted so that an install command can be undone by changing its verb.
    cron: Annotated[bool, typer.Option("--cron", hidden=True)] = False,
    drop_in: Annotated[bool, typer.Option("--drop-in", hidden=True)] = False,
) -> Status:
    """Remove the schedule and the drop-in. The store stays."""
    from tracer.install.plans import uninstall_changes

    options, staging = resolve(flags, os.environ), _staging(root)
    return _change(uninstall_changes(options, staging), options, dry_run, staging)


def _staging(root: str | None) -> bytes:
    return os.path.abspath(os.fsencode(root)).rstrip(b"/") if root else b""


def _change(changes: list["Change"], options: Options, dry_run: bool, staging: bytes) -> Status:
    from tracer.install.changes import described, is_needed
    from tracer.install.plans import apply
    from tracer.tracing.preflight import require_root

    if not dry_run and not staging:
        require_root("changing the schedule or the drop-in")
    changes = [change for change in changes if is_needed(change)]
    if not dry_run:
        apply(changes, options)
    if options.json:
        listed = [{"action": type(c).__name__.lower(), "path": decoded(c.path)} for c in changes]
        show_json({"dry_run": dry_run, "changes": listed})
    elif changes:
        show(["Would:" if dry_run else "Done:"])
        show(f"  {line}" for change in changes for line in described(change, dry_run))
    else:
        show(["Nothing to change."])
    return Status.OK


@command(examples="mesh-test-forgery --help", hidden=True)
def drop_in(
    flags: Flags,
    caller: Annotated[int, typer.Option(help="The pid of the script.")],
    tool: str | None = None,
    coverage: bool = False,
    test: bool = False,
) -> Status:
    """The back end of the mesh-test-forgery script, which holds our input open."""
    stop = Stop(lifeline=sys.stdin.fileno())
    if test:
        from tracer.dropin.smoke import smoke_test

        return smoke_test(caller, stop)
    from tracer.dropin.front import show_coverage, sweep_as_of_old

    return show_coverage(flags, caller) if coverage else sweep_as_of_old(flags, caller, tool, stop)
