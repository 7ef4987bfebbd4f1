"""Names, arguments and log content as inert text, and small figures in words."""

import difflib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterable
from functools import cache

_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
# Controls, line separators and the marks that reorder text on a screen.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def decoded(raw: bytes) -> str:
    """For formats that quote for themselves. Bytes that are not UTF-8 become `\\xNN`."""
    return raw.decode("utf-8", "backslashreplace")


def plain(value: bytes | str) -> str:
    """One line that a terminal or a log cannot take for anything but text."""
    raw = value if isinstance(value, bytes) else value.encode("utf-8", "surrogateescape")
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], decoded(raw))


def command_line(words: Iterable[bytes | str], unsafe: bytes = b"") -> str:
    """A line that bash reads back as exactly these words."""
    return " ".join(_quoted(os.fsencode(word), unsafe) for word in words)


def pasteable_words(words: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """A command that starts with `meshtrace` or `sudo meshtrace`, with its path if it needs one."""
    at = words[:1] == (b"sudo",)
    if words[at : at + 1] != (b"meshtrace",):
        return words
    return (
        *words[:at],
        _program(_SUDO_PATH if at else os.environ.get("PATH", "")),
        *words[at + 1 :],
    )


def pasteable(text: str) -> str:
    """The same for each `sudo meshtrace` in a sentence of ours."""
    return text.replace("sudo meshtrace ", f"sudo {command_line([_program(_SUDO_PATH)])} ")


@cache
def _program(search_path: str) -> bytes:
    """sudo does not search a virtual environment, or pipx's folder."""
    started_as = os.path.abspath(sys.argv[0])
    if os.path.basename(started_as) != "meshtrace" or shutil.which("meshtrace", path=search_path):
        return b"meshtrace"
    return os.fsencode(started_as)


def _quoted(word: bytes, unsafe: bytes) -> str:
    if plain(word).encode() == word and set(unsafe).isdisjoint(word):
        return shlex.quote(word.decode())
    return "$'" + hex_escaped(word, b"\\'" + unsafe) + "'"


def hex_escaped(word: bytes, unsafe: bytes) -> str:
    return "".join(chr(b) if 32 <= b < 127 and b not in unsafe else f"\\x{b:02x}" for b in word)


def timestamp(wall: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(wall))


def date(wall: float) -> str:
    return timestamp(wall).partition("T")[0]


def span(seconds: float) -> str:
    for unit, size, from_size in (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 2)):
        if seconds >= size * from_size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def did_you_mean(word: str, choices: Iterable[str], otherwise: str) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f"did you mean {nearest[0]}?" if nearest else otherwise


def time_of(wall: float | None) -> str | None:
    return None if wall is None else timestamp(wall)
