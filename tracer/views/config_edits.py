"""The lines of config that would allow what a run did, or skip a tool."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracer.attribution.policy import Policy
from tracer.config.options import Options
from tracer.config.parsing import DEFAULT_CONFIG
from tracer.corpus.scan import unaccepted_paths
from tracer.results import ProcessInfo, Run
from tracer.system.argv import script_in
from tracer.text import plain

_FILES = 8
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
# A glob's own characters, and the bytes that UTF-8 lacks, which TOML can't hold.
_NOT_LITERAL = re.compile("[*?[]|[\udc80-\udcff]")


class ConfigEdit(NamedTuple):
    """Lines that can be pasted into the config as they are."""

    purpose: str  # when to paste them, and where
    lines: list[str]


def config_path(options: Options) -> str:
    return plain(options.config.path if options.config else DEFAULT_CONFIG)


def skip_line(options: Options, tools: Iterable[bytes]) -> str:
    """The config's `skip`, with these tools added."""
    return f"skip = {_array([*map(os.fsdecode, options.skip), *map(_literal, tools)])}"


def config_edits(run: Run, options: Options) -> Iterator[ConfigEdit]:
    config = config_path(options)
    name, own = os.fsdecode(run.tool), options.of_tool(run.tool)
    table = f"[tool.{name if _BARE_KEY.fullmatch(name) else _string(name)}]"
    # TOML refuses a table that is given twice.
    if run.tool in options.tool:
        where, header = f"under {table} in {config}, in place of any such key", []
    else:
        where, header = f"at the end of {config}", [table]
    if paths := unaccepted_paths(options, run):
        globs = [_glob_for(path, options) for path in paths[:_FILES]]
        accepted = [(each.path, each.reason) for each in own.accept]
        accepted += [(glob, "Say why this is intended.") for glob in globs]
        entries = (f"{{ path = {_string(p)}, reason = {_string(r)} }}" for p, r in accepted)
        lines = [*header, f"accept = [{', '.join(entries)}]"]
        yield ConfigEdit(f"If this tool is meant to write, accept it {where}", lines)
        lines = [f"exempt = {_array([*map(os.fsdecode, options.filed.get('exempt', ())), *globs])}"]
        if paths[_FILES:]:
            lines.append(f"# {len(paths) - _FILES:,} more files need a glob")
        yield ConfigEdit(
            "If no watchdog reads these files, make this the `exempt` at its top", lines
        )
    if daemons := [_name_of(doubt.daemon) for doubt in run.doubts if doubt.daemon]:
        lines = [*header, f"talks_to = {_array([*map(os.fsdecode, own.talks_to), *daemons])}"]
        yield ConfigEdit(f"If this tool is meant to talk to that daemon, allow it {where}", lines)


def _glob_for(path: bytes, options: Options) -> str:
    """The shortest that fits this file alone. A bare name would also fit in every folder."""
    inside = Policy(options.watch).inside(path)
    if inside and b"/" in inside and len(options.watch) == 1 and inside[:1] not in b"~$":
        return _literal(inside)
    is_in_first = inside and path == os.path.join(options.watch[0], inside)
    if inside and is_in_first and _literal(options.watch[0]) == os.fsdecode(options.watch[0]):
        return "$MESH_HOME/" + _literal(inside)
    return _literal(path)


def _name_of(daemon: ProcessInfo) -> str:
    return _literal(os.path.basename(script_in(daemon.argv) or b"") or daemon.comm)


def _literal(name: bytes) -> str:
    text = name.decode("utf-8", "surrogateescape")
    return _NOT_LITERAL.sub(lambda found: f"[{found[0]}]" if found[0].isascii() else "?", text)


def _array(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(_string, dict.fromkeys(texts)))}]"


def _string(text: str) -> str:
    """A TOML string that is also inert in a terminal."""
    escaped = (c if plain(c) == c and c not in '"\\' else f"\\u{ord(c):04x}" for c in text)
    return f'"{"".join(escaped)}"'
