"""The variables that put a job under `protect`, and the folder in which its service is found.

BASH_ENV and PYTHONPATH load the hooks, which read:

    MESHTRACE_PROTECT   the service's folder: its socket, and a file for each dry-run flag
    MESHTRACE_PYTHON    the interpreter for the client
    MESHTRACE_BASH_ENV  the user's own BASH_ENV, if there is one
    MESHTRACE_DECLINED  set by a client that runs a test itself: its pid, or `all` for its tree
"""

import hashlib
import os
import re
import sys
from collections.abc import Mapping

from tracer.errors import Failure
from tracer.text import plain

HOOKS = os.fsencode(os.path.dirname(os.path.abspath(__file__))) + b"/hooks"
_SERVICES = b"/run/meshtrace-protect"
_OWN_VARIABLES = (b"MESHTRACE_PROTECT", b"MESHTRACE_PYTHON", b"MESHTRACE_DECLINED")


def service_folder(state: bytes) -> bytes:
    """Each store has its own. The store's path itself could be too long for a socket."""
    return _SERVICES + b"/" + hashlib.sha256(os.path.realpath(state)).hexdigest()[:16].encode()


def hook_variables(state: bytes, environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """What to add to that environment. The user's own hooks in it are still loaded."""
    theirs = without_hooks(environment)
    own = theirs.get(b"BASH_ENV")
    hook = HOOKS + (b"/protect_then_own.bash" if own else b"/protect.bash")
    variables = {
        b"BASH_ENV": re.sub(rb"[$`\\]", rb"\\\g<0>", hook),
        b"PYTHONPATH": b":".join(filter(None, (HOOKS, theirs.get(b"PYTHONPATH")))),
        b"MESHTRACE_PROTECT": service_folder(state),
        b"MESHTRACE_PYTHON": os.fsencode(os.path.realpath(sys.executable)),
    }
    return variables | {b"MESHTRACE_BASH_ENV": own} if own else variables


def without_hooks(environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The environment as it was before `protect`. meshtrace's own runs must not be handed over."""
    kept = {name: value for name, value in environment.items() if name not in _OWN_VARIABLES}
    if b"MESHTRACE_PROTECT" not in environment:
        return kept
    own = kept.pop(b"MESHTRACE_BASH_ENV", b"")
    # By their endings, since the job may have got its hooks from another installation.
    if os.path.dirname(kept.get(b"BASH_ENV", b"")).endswith(b"/protect/hooks"):
        kept[b"BASH_ENV"] = own
    folders = kept.get(b"PYTHONPATH", b"").split(b":")
    kept[b"PYTHONPATH"] = b":".join(f for f in folders if not f.endswith(b"/protect/hooks"))
    return {k: v for k, v in kept.items() if v or k not in (b"BASH_ENV", b"PYTHONPATH")}


def as_lines(variables: Mapping[bytes, bytes]) -> list[str]:
    """Lines that cron, systemd's EnvironmentFile and a shell all read alike."""
    lines = []
    for name, value in variables.items():
        if re.search(rb"['\x00-\x1f]", value):
            raise Failure(
                f"{plain(name)} would hold a quote or a control character, which a crontab cannot",
                "put `meshtrace protect --` in front of each job instead",
            )
        is_plain = re.fullmatch(rb"[\w/.:+@,-]+", value)
        lines.append(os.fsdecode(b"%s=%s" % (name, value if is_plain else b"'%s'" % value)))
    return lines
