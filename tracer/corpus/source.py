"""What a tool's own file says: its hash, its dry run and the files it declares."""

import hashlib
import os
import re
import shlex
from typing import NamedTuple

from tracer import limits
from tracer.system.paths import open_regular

_HEADER_LINES = 100
# The literal comes first, which lets the engine skip ahead to it.
_TEST_WORD = re.compile(rb"--test(?<![\w-]--test)(?![\w-])")
_OPT_IN = re.compile(rb"[ \t]*#[ \t]*meshtrace:[ \t]*(\S.*)")
_DECLARATION = re.compile(rb"#[ \t]*(?:reflex-state|doctor-artifact):[ \t]*(\S.*)")
_WITH_DEFAULT = re.compile(rb"^\$\{(HOME|MESH_HOME):-[^}]*\}")


class Source(NamedTuple):
    digest: str
    args: tuple[bytes, ...] | None
    declared: list[bytes]  # as written: not yet expanded


def read_source(path: bytes) -> Source:
    content = _content(path)
    declared = [
        _WITH_DEFAULT.sub(rb"$\1", words[0])
        for found in _DECLARATION.finditer(content)
        if not content[content.rfind(b"\n", 0, found.start()) + 1 : found.start()].strip()
        and (words := _words(found[1]))
    ]
    return Source(_digest(content), _dry_run_args(content), declared)


def digest_of(path: bytes) -> str | None:
    try:
        return _digest(_content(path))
    except OSError:
        return None


def _content(path: bytes) -> bytes:
    with open(open_regular(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limits.TOOL_BYTES:
            raise OSError(0, f"Over {limits.TOOL_BYTES // limits.MIB} MiB")
        return file.read(size)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _dry_run_args(content: bytes) -> tuple[bytes, ...] | None:
    if b"meshtrace:" in content:
        for line in content.split(b"\n", _HEADER_LINES)[:_HEADER_LINES]:
            if (found := _OPT_IN.match(line)) and (words := _words(found[1])):
                return words
    return (b"--test",) if _TEST_WORD.search(content) else None


def _words(text: bytes) -> tuple[bytes, ...]:
    """Split as a shell would. A remark may follow, so an unclosed quote only ends the list."""
    lexer = shlex.shlex(os.fsdecode(text.replace(b"\0", b"")), posix=True)
    lexer.whitespace_split = True
    words = []
    try:
        for word in lexer:
            words.append(os.fsencode(word))
    except ValueError:
        pass
    return tuple(words)
