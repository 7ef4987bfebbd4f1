"""What a command line says: which script an interpreter is to run."""

import os
import re
from functools import lru_cache
from itertools import pairwise

SHELL = re.compile(rb"(ba|da|k|z|a)?sh")
INTERPRETER = re.compile(SHELL.pattern + rb"|env|python[\d.]*|perl[\d.]*|ruby|node|php|lua")
_INLINE_CODE = re.compile(rb"-[a-zA-Z]*[cm]|--eval")
_SETS_OPTION = re.compile(rb"-[a-zA-Z]*[oO]")


@lru_cache(maxsize=32)  # Forks share their parent's argv.
def script_in(argv: tuple[bytes, ...] | None) -> bytes | None:
    """The file that an interpreter was asked to run."""
    if not argv or not INTERPRETER.fullmatch(program := os.path.basename(argv[0])):
        return None
    if program == b"env":
        # As a #! line leaves it: the interpreter, perhaps with options, then the script.
        return argv[2] if len(argv) > 2 and b"/" in argv[2] and b"=" not in argv[1] else None
    with_value = (b"-W", b"-X") if program.startswith(b"python") else (b"--rcfile", b"--init-file")
    for previous, word in pairwise(argv):
        if previous in with_value or (program.endswith(b"sh") and _SETS_OPTION.fullmatch(previous)):
            continue
        if _INLINE_CODE.fullmatch(word) or (word == b"-e" and not program.endswith(b"sh")):
            return None
        if word == (b"-s" if program.endswith(b"sh") else b"-"):
            return None  # The code comes from stdin, and what follows are its arguments.
        if not word.startswith(b"-"):
            return word
    return None
