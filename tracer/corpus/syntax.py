"""Whether a shell script parses. A shell exits 2 if it does not, just as a test does to opt out."""

import os
import re
import subprocess
from contextlib import suppress

from tracer.system.argv import SHELL, script_in
from tracer.system.owner import Owner
from tracer.system.paths import first_line

# As bash and dash report it, also for a file that the script sources or starts.
_REPORTED = re.compile(rb"^.+: (line )?\d+: ([Ss]yntax error|unexpected EOF while)", re.MULTILINE)
_SECONDS = 10


def has_syntax_error(
    executable: bytes, argv: tuple[bytes, ...], folder: bytes, output: bytes, owner: Owner
) -> bool:
    """Whether a run's output reports one, or its shell finds one in the script with -n."""
    if _REPORTED.search(output):
        return True
    script = os.path.join(os.path.realpath(folder), script_in(argv) or executable)
    with owner.acting():
        line = first_line(script)
    words = [argv[0]] if script_in(argv) else line.removeprefix(b"#!").split()[:3]
    if not (shell := next(filter(SHELL.fullmatch, map(os.path.basename, words)), None)):
        return False
    # A script can turn on extglob for its later lines, which -n would not notice.
    options = [b"-O", b"extglob"] if shell == b"bash" else []
    with suppress(OSError, subprocess.TimeoutExpired):
        done = owner.run([shell, *options, b"-n", script], {b"PATH": os.defpath.encode()}, _SECONDS)
        return done.returncode == 2
    return False
