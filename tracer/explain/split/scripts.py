"""The split of a bash or Python script, from its parse tree.

- The test's code is what a run can reach with the dry-run flag, and cannot reach without it.
- The preamble is what leads up to the choice of the test's branch, without the functions it calls.
- The real code is every other command. A command that is in doubt is never the test's.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Flag, auto
from functools import cache, partial
from typing import NamedTuple

from tracer import limits
from tracer.explain.split.bash import BashWalk, parse_file
from tracer.explain.split.python import PythonWalk, parse_module
from tracer.explain.split.walk import Command, Function, Kind, Step, Walk
from tracer.system.paths import open_regular

_DRY_RUN_FLAGS = {b"--test", b"--test-fast", b"--selftest", b"--self-test", b"--dry-run"}
_PYTHON = re.compile(rb"#!.*(python|pypy|\buv\b)")
_SET_UP = re.compile(
    rb"^(set|shopt|cd|pwd|mkdir|source|\.|umask|trap|getopts|import|from) "
    rb"|\$\{?0|\b(BASH_SOURCE|dirname|basename|readlink|realpath|mktemp|getopt|__file__|argv"
    rb"|parse_\w*args|environ|getenv|Path|path|logging|re\.compile)\b"
)
_SHELL = re.compile(rb"(?!#!)|#!.*\b(ba|da)?sh\b")


class Part(Flag):
    """The parts that have a command on a line."""

    TEST = auto()
    PREAMBLE = auto()
    REAL = auto()


class Split(NamedTuple):
    """The parts of a script and of the libraries that it sources."""

    lines: dict[tuple[bytes, int], Part]  # by real path and line
    problem: str | None = None  # why there are none
    commands: Mapping[Command, Part] = {}  # without a library's that this script has no use for
    functions: Sequence[Function] = ()
    may_start_any: bool = False  # the real code starts a program whose name is not known


def split_script(path: bytes, args: Sequence[bytes], environment: Mapping[bytes, bytes]) -> Split:
    """`args` and `environment` are those of the script's dry run."""
    content, file = read_script(path), os.path.realpath(path)
    walk: Callable[[frozenset[str], Walk | None], Walk]
    try:
        if not content:
            return Split({}, "it is empty or too large, or cannot be read")
        if _PYTHON.match(content) or path.endswith(b".py"):
            walk = partial(PythonWalk, file, content.splitlines(), parse_module(content))
        elif _SHELL.match(content):
            parse = cache(lambda each: parse_file(read_script(each)))
            walk = partial(BashWalk, path, parse, environment)
        else:
            return Split({}, "it is neither a shell script nor Python")
        dry = walk(_flags_in(args), None).run()
        real = walk(dry.flags, dry).run()
        anyone = walk(dry.flags, dry).run_every_function()
    except SyntaxError as error:
        return Split({}, f"line {error.lineno or 1} cannot be parsed")
    except (RecursionError, MemoryError):
        return Split({}, "it is nested too deeply")
    # Other tools may call a library's functions in ways that this one does not.
    shared = real.reached.keys() | {each for each in anyone.reached if each.file != file}
    test = [each for each in dry.reached if each not in shared]
    parts = dict.fromkeys([*anyone.reached, *real.reached], Part.REAL)
    parts |= dict.fromkeys([*_preamble(dry.reached, test), *real.choices], Part.PREAMBLE)
    parts |= dict.fromkeys(test, Part.TEST)
    commands = {
        each: part
        for each, part in parts.items()
        if each.file == file or each in real.reached or part != Part.REAL
    }
    functions = sorted({*dry.functions(), *anyone.functions()})
    return Split(_by_line(parts), None, commands, functions, real.may_start_any)


def is_set_up(command: Command) -> bool:
    """Whether it only reads the arguments, finds files or prepares the shell."""
    return bool(_SET_UP.search(command.text))


def read_script(path: bytes) -> bytes:
    """A script's content. Empty if it cannot be read, or is too large."""
    with suppress(OSError), open(open_regular(path), "rb") as file:
        content = file.read(limits.SOURCE_BYTES + 1)
        return content if len(content) <= limits.SOURCE_BYTES else b""
    return b""


def _flags_in(args: Sequence[bytes]) -> frozenset[str]:
    """The words that select a dry run. In `sync --dry-run`, the real job has `sync` too."""
    return frozenset(map(os.fsdecode, _DRY_RUN_FLAGS.union(args if len(args) == 1 else ())))


def _preamble(reached: dict[Command, tuple[Step, ...]], test: list[Command]) -> list[Command]:
    """The commands before the test's first, apart from those of other branches and of calls.

    If the flag first only sets a variable, the work that is done after that is real.
    """
    if not test:
        return []
    first = next((each for each in test if each.kind is not Kind.SETTING), test[0])
    way, before = set(reached[first]), list(reached)
    choices = {step.choice for step in way}
    start, end = before.index(test[0]), before.index(first)
    later = (each for each in before[start:end] if each.kind is not Kind.ACTION or is_set_up(each))
    return [
        command
        for command in (*before[:start], *later)
        if all(step in way or step.choice not in {*choices, None} for step in reached[command])
    ]


def _by_line(parts: dict[Command, Part]) -> dict[tuple[bytes, int], Part]:
    lines: dict[tuple[bytes, int], Part] = defaultdict(lambda: Part(0))
    # A condition counts only on a line with nothing else, so `[[ $1 = -n ]] && f` is the test's.
    for command in sorted(parts, key=lambda each: each.kind is Kind.CONDITION):
        for line in range(command.first, command.last + 1):
            if command.kind is not Kind.CONDITION or (command.file, line) not in lines:
                lines[command.file, line] |= parts[command]
    return dict(lines)
