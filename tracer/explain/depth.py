"""How much of a tool's real code its test ran, from the line trace and the split of its files."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from tracer.explain.split.scripts import Part, Split, is_set_up, read_script
from tracer.explain.split.walk import Command, Kind
from tracer.explain.stacks import Stack, Stacks
from tracer.explain.timeline import Image, Position, Timeline
from tracer.explain.trace import Kind as RecordKind
from tracer.explain.trace import Record, Trace
from tracer.results import FileLines, MeasuredDepth, Run
from tracer.runner.calls import Calls, ScriptStart
from tracer.system.argv import INTERPRETER, SHELL
from tracer.text import counted, plain

_Line = tuple[bytes, int]

_WORD = re.compile(rb"\w+")
_NAME = re.compile(rb"\w[\w-]*")
# Commands that only leave, or that decide whether to leave because this is a test.
_NO_WORK = re.compile(
    rb"""(:|true|pass|shift|break|continue|return)( (\d+|None|"?\$\?"?))?$|exit( \S+)?$"""
    rb"|(raise SystemExit|(sys\.)?exit)\(\w*\)$"
    rb"""|(\[|\(\(|test |case |not |os\.|["']).*MESH_TEST_SANDBOX"""
)
_CALL = re.compile(rb"([\w:-]+)($|\(| [^=])")
_COMPUTED = re.compile(rb"(\w+) ?= ?.*[(`]")
_REDIRECT = re.compile(rb"\d*[<>]|&>")
_LOADS_CODE = re.compile(rb"(^|[\s;&|(])(\.|source|eval)\s")
_TAKES_CODE = re.compile(INTERPRETER.pattern + rb"|[gm]?awk|jq")
_INLINE = re.compile(rb"-[a-zA-Z]*[cmeEr]|--eval")
_RUNS_NO_CODE = re.compile(rb"-n|-V|--version|--help")
_STARTS_ELSEWHERE = (b"tmux", b"ssh", b"systemd-run", b"systemctl", b"docker", b"podman")
_OPTION_PARSERS = re.compile(rb".*-packages/(click|typer)/")
_SYSTEM = (b"/usr/bin/", b"/usr/sbin/", b"/usr/lib/", b"/usr/share/", b"/bin/", b"/sbin/")
_DISTINCT_LINE_BYTES = 8


def depth_of(run: Run, splits: Mapping[bytes, Split], trace: Trace, calls: Calls) -> MeasuredDepth:
    """`splits` are those of the tool and the files that it wraps. Use it as the tools' owner."""
    for file, split in splits.items():
        if split.problem:
            return unknown_depth(run.tool, run.digest, f"{_name(file)}: {split.problem}")
    code = _Code(splits)
    reading = _Reading(code, run, trace, calls)
    lines_run, proofs, doubts = reading.lines_run, reading.proofs, reading.doubts
    hollow = None
    if not code.has_test and (proofs or reading.has_run_own_code):
        why = "no branch of it is selected by the dry-run flag, so its test cannot be told apart"
    elif reading.has_run_own_code:
        hollow, why = False, f"it ran {len(lines_run):,} of {counted(len(code.lines), 'real line')}"
    elif proofs:
        hollow, why = False, proofs[0]
    elif run.shortfall:
        status = "" if run.exit_code is None else f", exit status {run.exit_code}"
        why = f"the test did not succeed ({run.shortfall}{status})"
    elif doubts:
        why = doubts[0]
    else:
        hollow, why, lines_run = True, "it succeeded, and ran none of the real code", set()
    entered = set() if hollow else reading.entered
    files = [
        FileLines(
            file,
            {line: (file, line) in lines_run for at, line in sorted(code.lines) if at == file},
            [(f.name, f.first, f in entered) for f in code.functions if f.file == file],
        )
        for file in code.tool_files
    ]
    unrun = tuple(name for each in files for name, _, has_run in each.functions if not has_run)
    counts = len(lines_run), len(code.lines)
    return MeasuredDepth(run.tool, run.digest, hollow, why, *counts, unrun, tuple(files))


def unknown_depth(tool: bytes, digest: str | None, why: str) -> MeasuredDepth:
    return MeasuredDepth(tool, digest, None, why)


class _Code:
    """The commands of a tool, of what it wraps and of its libraries, by line."""

    def __init__(self, splits: Mapping[bytes, Split]) -> None:
        by_file = {os.path.realpath(file): split for file, split in splits.items()}
        tested = [file for file, split in by_file.items() if Part.TEST in split.commands.values()]
        self.has_test, self.tool_files = bool(tested), tested or list(by_file)
        self.wrappers = by_file.keys() - self.tool_files
        self.may_start_any = any(by_file[file].may_start_any for file in self.tool_files)
        self.parts: dict[Command, Part] = {}
        for file in self.wrappers:
            self.parts |= dict.fromkeys(by_file[file].commands, Part.PREAMBLE)
        for file in self.tool_files:
            self.parts |= by_file[file].commands
        self.files = {*by_file, *(command.file for command in self.parts)}
        self.on_line: dict[_Line, list[Command]] = defaultdict(list)
        for command in self.parts:
            if not _REDIRECT.match(command.text):  # bash does not report one by itself
                for line in range(command.first, command.last + 1):
                    self.on_line[command.file, line].append(command)
        real = [each for each in self.commands_of(Part.REAL) if each.file in self.tool_files]
        self.lines = {self.line_of(each) for each in real if not _REDIRECT.match(each.text)}
        defined = [each for split in by_file.values() for each in split.functions]
        self.function_names = {os.fsencode(each.name) for each in defined}
        self.functions = sorted(
            each
            for each in set(defined)
            if any((each.file, line) in self.lines for line in range(each.first, each.last + 1))
        )
        stubs = {each.name for each in defined if each not in self.functions}
        self._real_names = {os.fsencode(f.name) for f in self.functions if f.name not in stubs}
        self.source, self.text = cache(read_script), cache(self._text)
        self._lines_of = cache(lambda file: self.source(file).split(b"\n"))

    def commands_of(self, part: Part) -> list[Command]:
        return [command for command, its_part in self.parts.items() if its_part == part]

    def line_of(self, command: Command) -> _Line:
        """A command that spans lines counts as its first, and so do those inside it."""
        return command.file, min(each.first for each in self.on_line[command.file, command.first])

    def is_preamble(self, file: bytes, line: int | None) -> bool:
        return {self.parts[each] for each in self.on_line[file, line or 0]} == {Part.PREAMBLE}

    def is_work(self, command: Command) -> bool:
        """False for an exit, a guard, and a call of a real function, whose own lines will tell."""
        callee = _CALL.match(command.text)
        return not _NO_WORK.match(command.text) and not (callee and callee[1] in self._real_names)

    def is_used(self, name: bytes) -> bool:
        """Whether the real code has that name, or a variable that the preamble sets to it."""
        words = set(_NAME.findall(self.text(Part.REAL)))
        setting = rb"(\w+) ?= ?(?!\"?\$\(%s).*(?<![\w-])%s(?![\w-])" % ((re.escape(name),) * 2)
        return not words.isdisjoint([name, *re.findall(setting, self.text(Part.PREAMBLE))])

    def _text(self, part: Part) -> bytes:
        pieces = []
        for file, first, last, (left, right), *_ in self.commands_of(part):
            lines = self._lines_of(file)[first - 1 : last] or [b""]
            pieces.append(b"\n".join([*lines[:-1], lines[-1][:right]])[left:])
        return b"\n".join(pieces)


class _Reading:
    """Goes through one run's trace, and collects what shows that real code ran or may have."""

    def __init__(self, code: _Code, run: Run, trace: Trace, calls: Calls) -> None:
        self._code, self._run, self._real_path = code, run, cache(os.path.realpath)
        self.lines_run: set[_Line] = set()
        self.has_run_own_code = False
        self.proofs: list[str] = []  # of real code outside the tool's files
        self.doubts: list[str] = []
        self._frames_seen: set[tuple[bytes, bytes | None, int | None]] = set()
        self._preamble_run: set[Command] = set()
        self._copies = _identical_copies(calls, code.files)
        timeline = Timeline(calls.events())
        timeline.follow(self._records(trace), 0)
        images = [image for each in timeline.images.values() for image in each]
        traced = {image.program for image in images if image.has_records}
        for image in images:
            if image.argv and not image.is_fork:
                self._read_program(image, image in traced, calls.scripts.get(image.since))
        stacks = Stacks(trace, ())
        for position, image in timeline.examples.items():
            self._read_position(position, stacks.frames_at(position, image.program))
        self._read_preamble()
        if problem := calls.problem or trace.broken_by or timeline.problem:
            self.doubts.insert(0, f"its line trace is incomplete, because {problem}")
        self.entered = {
            each
            for each in code.functions
            for file, function, line in self._frames_seen
            if function == os.fsencode(each.name)
            if file not in code.files
            or (file == each.file and each.first <= (line or 0) <= each.last)
        }

    def _records(self, trace: Trace) -> Iterator[tuple[int, int, Record]]:
        """The records, with a copy's lines as the tool's. Notes those that announce a gap."""

        def original(folder: bytes, file: bytes) -> bytes:
            path = os.path.normpath(os.path.join(folder, file))
            return self._copies.get(file) or self._copies.get(path) or file

        for pid, at, record in trace.records():
            places = tuple(p._replace(file=original(record.folder, p.file)) for p in record.places)
            if record.kind is RecordKind.STOP:
                self.doubts.append(f"line tracing had to stop at `{plain(record.text)}`")
            elif record.kind is not RecordKind.GAP:
                yield pid, at, record._replace(places=places)
            elif not _OPTION_PARSERS.match(record.text):
                lines = [
                    (self._real_path(os.path.join(record.folder, p.file)), p.line) for p in places
                ]
                own = [line for line in lines if line[0] in self._code.files]
                if not own or not self._code.is_preamble(*own[0]):
                    self.doubts.append(f"it ran code that gives no lines: {plain(record.text)}")

    # ---- Programs ----

    def _read_program(self, image: Image, is_traced: bool, script: ScriptStart | None) -> None:
        assert image.argv
        program, *words = image.argv
        program = os.path.basename(program)
        options = words[: words.index(script.name)] if script else words[:1]
        if program == b"env" or any(map(_RUNS_NO_CODE.fullmatch, options)):
            return
        if script:
            path = self._copies.get(script.path) or self._real_path(script.path)
            if path not in self._code.files:
                self._read_other_script(path, is_traced)
            elif not is_traced and path not in self._code.wrappers:
                self.doubts.append(
                    f"{_name(path)} ran under {plain(program)} and gave no lines; only bash and "
                    "Python do, and not after `env -i`, `sudo` or `python -I`"
                )
        elif program in _STARTS_ELSEWHERE and self._run.tool in b" ".join(words):
            self.doubts.append(f"it may have had {plain(program)} start the tool")
        elif _TAKES_CODE.fullmatch(program) and self._may_run_real_code(program, words, is_traced):
            self.doubts.append(f"it gave {plain(program)} code that may be the real code's")

    def _may_run_real_code(self, program: bytes, words: list[bytes], is_traced: bool) -> bool:
        """For an interpreter that has no script."""
        given, code = b"\n".join(words), self._code
        if INTERPRETER.fullmatch(program) and not any(map(_INLINE.fullmatch, words)):
            return True  # It reads its standard input.
        may_load = _LOADS_CODE.search(given) if SHELL.fullmatch(program) else b"python" in program
        lines = (line.strip() for line in given.split(b"\n"))
        return bool(may_load and not is_traced) or any(
            any(line in code.source(file) for file in code.tool_files)
            for line in lines
            if len(line) >= _DISTINCT_LINE_BYTES and line not in code.text(Part.TEST)
        )

    def _read_other_script(self, path: bytes, is_traced: bool) -> None:
        name, code = os.path.basename(path), self._code
        if path.startswith(_SYSTEM) and not code.tool_files[0].startswith(_SYSTEM):
            return
        is_new = not os.path.exists(path) or os.stat(path).st_ctime >= self._run.started - 0.02
        if is_new or name == self._run.tool:
            self.doubts.append(f"it ran {plain(path)}, which may be an edited copy of the tool")
        elif code.is_used(name.partition(b".")[0] or name):
            self.proofs.append(f"it ran {plain(name)}, which the real code uses too")
        elif code.may_start_any or not is_traced:
            self.doubts.append(f"it ran {plain(name)}, which may share code with the real job")

    # ---- Lines ----

    def _read_position(self, position: Position, stack: Stack) -> None:
        code, innermost = self._code, position.record.places[0]
        self._frames_seen |= {(self._real_path(f.file), f.function, f.line) for f in stack}
        if innermost.file == b"environment":  # a function from `export -f`
            self._frames_seen.add((b"", innermost.function, None))
            if any(os.fsencode(each.name) == innermost.function for each in code.functions):
                self.proofs.append(f"it ran {plain(innermost.function)} in another shell")
            return
        files = [self._real_path(frame.file) for frame in stack]
        own = next((at for at, file in enumerate(files) if file in code.files), None)
        if any(not each.line and self._real_path(each.file) not in code.files for each in stack):
            self.doubts.append(f"it ran lines of {plain(stack[0].file)}, which cannot be read")
        elif own is None and stack:
            self._read_other_script(files[-1], is_traced=True)
        elif own:
            self._read_call(files[own - 1], stack[own - 1].function, files[own], stack[own].line)
        elif stack:
            # A library's top level is part of whatever loads it.
            outer = zip(stack[:-1], files, strict=False)
            if all(frame.function or file in code.tool_files for frame, file in outer):
                self._read_line(position, files[0], stack[0].line)

    def _read_call(
        self, file: bytes, function: bytes | None, caller: bytes, line: int | None
    ) -> None:
        """A line of the tool has called into a file that the split does not cover, or loaded it."""
        if function and self._code.is_used(function):
            what = f"{plain(function)} of {_name(file)}"
            self.proofs.append(f"it ran {what}, which the real code uses too")
        elif not self._code.is_preamble(caller, line):
            self.doubts.append(f"it ran lines of {_name(file)}, which the real code may use too")

    def _read_line(self, position: Position, file: bytes, line: int | None) -> None:
        code, record = self._code, position.record
        commands = code.on_line[file, line or record.places[0].line]
        if record.kind is RecordKind.BASH and position.trap_depth is None:
            if record.text.partition(b" ")[0] == record.places[0].function:
                return  # bash reports a call once more, at the top of the function.
            commands = _best_fits(commands, record.text)
            if record.text.startswith(b"eval ") and not code.is_preamble(file, line):
                self.doubts.append(f"it used `eval` in {_name(file)}, which may have run real code")
        self._preamble_run.update(each for each in commands if code.parts[each] == Part.PREAMBLE)
        real = [each for each in commands if code.parts[each] == Part.REAL]
        work = list(filter(code.is_work, real))
        if line and len(real) == len(commands):
            self.lines_run |= code.lines.intersection(map(code.line_of, real))
            if work and file in code.tool_files:
                self.has_run_own_code = True
            elif work:
                self.proofs.append(f"it ran lines of {_name(file)} that the real code uses too")
        # The line is shared. If its real part called a function, that function's lines would tell.
        elif any(code.function_names.isdisjoint(_NAME.findall(each.text)) for each in work):
            self.doubts.append(f"it may have run the real code at {_name(file)}:{work[0].first}")

    def _read_preamble(self) -> None:
        """A script may do its real work at the top, and have its test only print the result."""
        read_by_test = _WORD.findall(self._code.text(Part.TEST))
        for command in sorted(self._preamble_run, key=lambda each: each.first):
            found = command.kind is Kind.SETTING and _COMPUTED.search(command.text)
            if found and found[1] in read_by_test and not is_set_up(command):
                place = f"{_name(command.file)}:{command.first}"
                self.doubts.append(f"the test uses a result from {place}, which may be real work")


def _best_fits(commands: list[Command], text: bytes) -> list[Command]:
    """Those of a line's commands that bash may mean by this text."""
    words = set(_WORD.findall(text))
    fits = {each: len(own) for each in commands if (own := set(_WORD.findall(each.text))) <= words}
    return [each for each in fits if fits[each] == max(fits.values())] or commands


def _identical_copies(calls: Calls, files: Iterable[bytes]) -> dict[bytes, bytes]:
    """The file that each name stood for, if every script started by that name had its content."""
    by_digest = {hashlib.sha256(read_script(file)).hexdigest(): file for file in files}
    found: dict[bytes, bytes] = {}
    for start in calls.scripts.values():
        file = by_digest.get(start.digest or "", b"")
        for name in (start.name, start.path):
            found[name] = file if found.get(name, file) == file else b""
    return found


def _name(path: bytes) -> str:
    return plain(os.path.basename(path))
