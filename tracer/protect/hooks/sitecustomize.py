"""Loaded by every Python 3.8 or later through PYTHONPATH. It hands a dry run to the service."""

import os
import sys


def _start() -> None:
    hooks, words = os.path.dirname(__file__), os.environ.get("MESHTRACE_PROTECT", "") + "/words/"
    script, word = [*getattr(sys, "argv", ()), "", ""][:2]
    try:
        if os.path.isfile(words + word) and os.path.isfile(script):
            __import__("meshtrace_client").hand_over_python(sys.executable, script)
    finally:
        sys.path[:] = [folder for folder in sys.path if folder != hooks]
    # Go on to the module that this one has hidden. `site` expects an ImportError if there is none.
    _start.__dict__["module"] = sys.modules.pop(__name__)
    __import__(__name__)


_start()
