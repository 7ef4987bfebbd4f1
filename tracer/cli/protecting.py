"""The command that puts a job's dry runs under the observer's service: protect."""

import errno
import logging
import os
import shutil
import signal
import sys
from typing import Annotated

from typer import Argument, Option

from tracer.cli.app import command
from tracer.config.options import Values, resolve
from tracer.errors import Failure, UsageError
from tracer.report.terminal import show_either
from tracer.text import plain

log = logging.getLogger(__name__)

_CANNOT_EXECUTE, _NOT_FOUND = 126, 127  # as a shell has them


@command(context_settings={"allow_interspersed_args": False})
def protect(
    flags: Values,
    words: Annotated[list[str] | None, Argument(metavar="-- COMMAND...")] = None,
    env: Annotated[
        bool, Option("--env", help="Print the lines that protect a whole crontab or unit.")
    ] = False,
) -> None:
    """Run a job so that the dry runs which it starts can't change the watched files.

    If COMMAND is itself a dry run, it is contained. Otherwise it runs on the real files, and each
    bash or Python dry run that it starts is contained. The output and exit status are COMMAND's.
    `meshtrace observe` does the containing; without it, tests run where they are.

    Examples:
      meshtrace protect -- ~/.local/bin/hourly-tests
      meshtrace protect -- mesh-heartbeat --test
      meshtrace protect --env
    """
    from tracer.protect.environment import as_lines, hook_variables
    from tracer.protect.hooks.meshtrace_client import first_environment

    if env == bool(words):
        raise UsageError(
            "protect takes either a command or --env", "see `meshtrace protect --help`"
        )
    environment = first_environment()
    if not words:
        options = resolve(flags, os.environ)
        variables = hook_variables(options.state, environment)
        document = {os.fsdecode(name): value for name, value in variables.items()}
        show_either(options.json, {"env": document}, as_lines(variables))
        return
    try:
        environment |= hook_variables(resolve(flags, os.environ).state, environment)
    except Failure as failure:  # A broken config must not stop the job.
        log.warning("running it unprotected, since %s", failure)
    _become([*map(os.fsencode, words)], environment)


def _become(argv: list[bytes], environment: dict[bytes, bytes]) -> None:
    """Replace this process with the command, or with the client for it."""
    from tracer.protect.hooks import meshtrace_client as client

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has ignored these for itself.
        signal.signal(number, signal.SIG_DFL)
    executable = argv[0] if b"/" in argv[0] else shutil.which(argv[0])
    flag_files = (environment.get(b"MESHTRACE_PROTECT", b"") + b"/words/" + each for each in argv)
    try:
        if not executable:
            raise FileNotFoundError(errno.ENOENT, "command not found")
        if any(map(os.path.isfile, flag_files)) and client.hand_over(executable, argv, environment):
            environment[client.MARKER] = client.WHOLE_TREE
        os.execve(executable, argv, environment)
    except OSError as error:
        if executable and error.errno == errno.ENOEXEC:  # Shells and cron give such a file to sh.
            _become([b"/bin/sh", executable, *argv[1:]], environment)
        log.error("%s cannot be started (%s)", plain(argv[0]), error.strerror)
        sys.stderr.flush()
        os._exit(_NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_EXECUTE)
