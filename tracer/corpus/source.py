"""What a tool's files say, read without running them: its hash, its dry run, its declared files."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from tracer import limits
from tracer.corpus.declarations import Declared, declarations_in, shell_words
from tracer.corpus.wrappers import targets_of
from tracer.system.paths import open_regular

_HEADER_LINES = 100
_MOST_WRAPPERS = 8
_WRAPPER_BYTES = 32768
_STRIPPED_BYTES = 4 * limits.MIB
# The literal comes first, which lets the engine skip ahead to it.
_TEST_WORD = re.compile(rb"--test(?<![\w-]--test)(?![\w-])")
_FAST_WORD = re.compile(rb"--test-fast(?<![\w-]--test-fast)(?![\w-])")
_FAST_HEADER = re.compile(rb"^[ \t]*#[ \t]*test-fast:[ \t]*yes\b", re.M)
_OPT_IN = re.compile(rb"[ \t]*#[ \t]*meshtrace:[ \t]*(\S.*)")

# By interpreter, a pattern for its comments. Group 1 matches quoted text, where none can start.
# A quote ends with its line, so that an apostrophe in a here-document affects nothing after it.
_QUOTED = rb""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|\\."""
_LONG_STRING = rb'"""[\s\S]*?"""' + rb"|'''[\s\S]*?'''"
_COMMENTS = {
    rb"python|pypy|\buv\b": rb"^[ \t]*r?(?:%b)|(%b|%b)|#.*" % (_LONG_STRING, _LONG_STRING, _QUOTED),
    rb"\b(node|deno|bun|php)": rb"(%b)|//.*|/\*[\s\S]*?\*/|^#.*" % _QUOTED,
    rb"perl|ruby": rb"(%b)|(?<!\$)#.*|^=\w[\s\S]*?(?:^=(?:cut|end)|\Z)" % _QUOTED,
    rb"lua": rb"(%b)|--\[\[[\s\S]*?\]\]|--.*" % _QUOTED,
}
_SHELL_COMMENTS = (
    rb"(%b)|(?<![^\s;&|()])#.*" % _QUOTED
    + rb"""|^[ \t]*:[ \t]*(?:<<-?[ \t]*["'\\]?(\w+)[\s\S]*?^\s*\2$|'[^']*')"""
)


TEST, TEST_FAST = b"--test", b"--test-fast"


class Source(NamedTuple):
    """What was read from a tool's file, and from those that it wraps."""

    digest: str  # of all its files
    args: tuple[bytes, ...] | None
    declared: list[Declared]
    files: tuple[bytes, ...]  # itself, and those that it wraps
    mentions_test: bool  # true also if only a comment does
    test_flags: frozenset[bytes]  # which of --test and --test-fast it takes


def read_source(path: bytes, environment: Mapping[bytes, bytes], depth: int = 0) -> Source:
    """A wrapper with no test of its own has that of its target. `environment` is the test's."""
    content = _content(path)
    declared = declarations_in(content, path)
    mentions_test = bool(_TEST_WORD.search(content))
    flags = frozenset(_test_flags(content))
    args = _header_args(content) or ((TEST,) if TEST in flags else None)
    own = Source(_digest(content), args, declared, (path,), mentions_test, flags)
    is_small_script = len(content) <= _WRAPPER_BYTES and _comment_syntax(content) == _SHELL_COMMENTS
    if own.args is not None or not is_small_script or depth == _MOST_WRAPPERS:
        return own
    code = re.sub(_SHELL_COMMENTS, rb"\1", content, flags=re.M)
    with suppress(OSError):
        paths = targets_of(code, path, environment)
        targets = [read_source(each, environment, depth + 1) for each in paths]
        if len({target.args for target in targets}) == 1:
            return Source(
                _digest("".join(each.digest for each in (own, *targets)).encode()),
                targets[0].args,
                [name for each in (own, *targets) for name in each.declared],
                tuple(file for each in (own, *targets) for file in each.files),
                any(each.mentions_test for each in (own, *targets)),
                flags | frozenset.intersection(*(each.test_flags for each in targets)),
            )
    return own


def digest_of(path: bytes) -> str | None:
    try:
        return _digest(_content(path))
    except OSError:
        return None


class Hashes(NamedTuple):
    """The hash of a script, and one that ignores its comments and blank lines."""

    digest: str
    code: str


def script_hashes(path: bytes) -> Hashes | None:
    try:
        content = _content(path)
    except OSError:
        return None
    syntax = _comment_syntax(content)
    if syntax is None or len(content) > _STRIPPED_BYTES:
        return Hashes(_digest(content), _digest(content))
    shebang = content.partition(b"\n")[0] if content.startswith(b"#!") else b""
    lines = re.sub(syntax, rb"\1", content, flags=re.M).split(b"\n")
    trimmed = map(bytes.strip if syntax == _SHELL_COMMENTS else bytes.rstrip, lines)
    return Hashes(_digest(content), _digest(b"\n".join([shebang, *filter(None, trimmed)])))


def tool_hashes(path: bytes, environment: Mapping[bytes, bytes]) -> Hashes | None:
    """As `script_hashes`, over a tool and the files that it wraps."""
    try:
        source = read_source(path, environment)
    except OSError:
        return None
    if len(source.files) == 1:
        return script_hashes(path)
    codes = [hashes and hashes.code for hashes in map(script_hashes, source.files)]
    return Hashes(source.digest, _digest(repr(codes).encode()))


def _content(path: bytes) -> bytes:
    with open(open_regular(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limits.TOOL_BYTES:
            raise OSError(0, f"Over {limits.TOOL_BYTES // limits.MIB} MiB")
        return file.read(size)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _header_args(content: bytes) -> tuple[bytes, ...] | None:
    if b"meshtrace:" in content:
        for line in content.split(b"\n", _HEADER_LINES)[:_HEADER_LINES]:
            if (found := _OPT_IN.match(line)) and (words := shell_words(found[1])):
                return words
    return None


def _test_flags(content: bytes) -> Iterator[bytes]:
    if _TEST_WORD.search(content) and _is_in_code(_TEST_WORD, content):
        yield TEST
    if b"test-fast" in content and (
        _FAST_HEADER.search(content) or _is_in_code(_FAST_WORD, content)
    ):
        yield TEST_FAST


def _is_in_code(flag: re.Pattern[bytes], content: bytes) -> bool:
    """Reads only as far as the first use in code, which most tools have near the top."""
    syntax = _comment_syntax(content)
    spans = re.finditer(syntax, content, re.M) if syntax else iter(())
    span = next(spans, None)
    for word in flag.finditer(content):
        while span and span.end() <= word.start():
            span = next(spans, None)
        if span is None or span.start() > word.start() or span[1]:
            return True
    return False


def _comment_syntax(content: bytes) -> bytes | None:
    """None for a compiled program."""
    line = content[:256].partition(b"\n")[0]
    if not line.startswith(b"#!"):
        return None if b"\0" in line else _SHELL_COMMENTS
    return next(
        (each for name, each in _COMMENTS.items() if re.search(name, line)), _SHELL_COMMENTS
    )
