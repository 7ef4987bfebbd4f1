"""Writing lines and JSON. Whatever comes from outside must have been through `plain` first."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TextIO

import typer
from msgspec import Struct

from tracer.errors import Failure
from tracer.text import decoded, pasteable, plain
from tracer.views.view import View, json_members

SCHEMA = 1

Document = dict[str, Any]  # a JSON object. Its keys are a promise to users: add, and never rename.

heading, faint = partial(typer.style, bold=True), partial(typer.style, dim=True)
bad, good = partial(typer.style, fg="red", bold=True), partial(typer.style, fg="green")
doubtful = partial(typer.style, fg="yellow")


def show_either(as_json: bool, document: View | Document, lines: Iterable[str]) -> None:
    if as_json:
        show_json(document)
    else:
        show(lines)


def show(lines: Iterable[str]) -> None:
    colour = os.isatty(1) and not os.environ.get("NO_COLOR")
    for line in map(_inert_in_actions, lines):
        _write(sys.stdout, line + "\n", colour and os.environ.get("TERM") != "dumb")


def show_annotations(lines: Iterable[str]) -> None:
    """Workflow commands for GitHub Actions, which `show` would turn into text."""
    for line in lines:
        _write(sys.stdout, line.replace("##[", r"##\x5b") + "\n")


def is_in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _inert_in_actions(line: str) -> str:
    """Its runner takes a line that starts with `::`, or holds `##[`, for a command."""
    if not is_in_actions():
        return line
    return re.sub(r"^((?:\s|\x1b\[\d+m)*)::", r"\1\\x3a:", line).replace("##[", r"##\x5b")


def show_raw(lines: Iterable[bytes]) -> None:
    """Byte for byte into a file or a pipe, and as inert text on a terminal."""
    if os.isatty(1):
        show(plain(line.removesuffix(b"\n")) for line in lines)
        return
    rest = iter(lines)
    while chunk := b"".join(islice(rest, 1000)):
        _write(sys.stdout, chunk)


def say(line: str) -> None:
    if sys.stderr:
        _write(sys.stderr, _inert_in_actions(line) + "\n")


def show_json(document: View | Document) -> None:
    """Write one object. An iterator in it is streamed, so a long pass needs no more memory."""
    members = json_members(document) if isinstance(document, View) else document
    _write(sys.stdout, f'{{"schema": {SCHEMA}')
    for key, value in members.items():
        _write(sys.stdout, f", {json.dumps(key)}: ")
        if isinstance(value, Iterator):
            _write(sys.stdout, "[")
            for place, item in enumerate(value):
                _write(sys.stdout, (", " if place else "") + _json(item))
            _write(sys.stdout, "]")
        else:
            _write(sys.stdout, _json(value))
    _write(sys.stdout, "}\n")


def _json(value: object) -> str:
    def encodable(item: bytes | Struct) -> object:
        return decoded(item) if isinstance(item, bytes) else json_members(item)

    return json.dumps(value, allow_nan=False, default=encodable)


def _write(stream: TextIO | None, text: str | bytes, colour: bool = False) -> None:
    if stream is None:
        raise Failure("standard output is closed", "redirect it to /dev/null instead")
    try:
        typer.echo(text, stream, nl=False, color=colour)
    except OSError as error:
        # A reader that has gone must not end a pass or change its exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise Failure(
                f"cannot write the output ({error.strerror})", "send it somewhere with room"
            ) from None


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"meshtrace: {plain(pasteable(record.getMessage()))}")


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    """Aligned, and never wrapped or cut, so that a name can be found with grep."""
    widths = [min(48, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield (indent + "  ".join(map(str.ljust, row, widths))).rstrip()


def section(
    title: str, rows: Sequence[Sequence[str]], most: int, indent: str = "", flag: str = "--json"
) -> Iterator[str]:
    """A heading over at most that many aligned rows, or nothing if there are no rows."""
    if rows:
        yield from [heading(indent + title)] if indent else ["", heading(title)]
        yield from clipped(list(columns(rows, indent + "  ")), most, indent + "  ", flag)


def clipped(
    lines: Sequence[str], most: int, indent: str = "  ", flag: str = "--json"
) -> Iterator[str]:
    """The first lines, and a note that `flag` shows the rest."""
    yield from lines[:most]
    if len(lines) > most:
        yield faint(f"{indent}... and {len(lines) - most:,} more; {flag} has them all")
