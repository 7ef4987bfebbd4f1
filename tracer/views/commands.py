"""The next steps that reports give: short commands that work as pasted, for this store."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile

from tracer.config.options import OPTIONS, Options, default_state
from tracer.config.parsing import DEFAULT_CONFIG
from tracer.corpus.scan import Corpus
from tracer.results import Run, RunSource
from tracer.store.connection import store_path
from tracer.text import command_line, pasteable_words
from tracer.views.view import View

_Flag = tuple[bytes, ...]  # with its value, if it takes one
_CONTAINMENT = (b"--contain", b"--no-contain")


class Step(View, frozen=True):
    """One thing to do: a sentence, and what to paste."""

    text: str
    command: str | None = None


@dataclass
class Commands:
    """Builds command lines, with only the flags that a default or the store would not give."""

    _options: Options
    _corpus: Corpus
    _load_run: Callable[[int], Run | None]

    def __post_init__(self) -> None:
        # Thousands of findings can share one run, and it is then large.
        self._repeat_of = cache(self._read_repeat)

    def reading(self, command: str, *words: bytes | str) -> str:
        """A command that needs no root. It takes the corpus and the config from the store."""
        state = self._state_flag() if self._has_store() else self._all_flags(with_match=False)
        return _line(["meshtrace", command], state, *words)

    def as_root(self, command: str) -> str:
        """`sweep`, `observe` or `doctor`, which must be told the corpus."""
        return _line(["sudo", "meshtrace", command], self._all_flags(command != "doctor"))

    def without_root(self, command: str, tool: bytes) -> str:
        """A command that runs a test as the owner, and must be told the corpus."""
        return _line(["meshtrace", command], self._all_flags(with_match=True), tool)

    def sweep(self, choice: str, like: int | None) -> str:
        """`sweep --open` or `--changed`, under the rules that the run with that id had."""
        return _line(["sudo", "meshtrace", "sweep", choice], self._flags_like(like))

    def explain(self, tool: bytes, like: int | None, purpose: str) -> Step:
        """How to see more of that run. It never holds the run's arguments."""
        if like is not None and not self._repeat_of(like)[1]:
            return Step("See that run, and how to explain it:", self.reading("dump", tool))
        flags = [flag for flag in self._flags_like(like) if flag[0] not in _CONTAINMENT]
        return Step(purpose, _line(["sudo", "meshtrace", "explain"], flags, tool))

    def _read_repeat(self, number: int) -> tuple[list[_Flag], bool]:
        """A run's flags, and whether its tool's name is enough to repeat it."""
        if (run := self._load_run(number)) is None:
            return [], True
        words = run.repeat[: run.repeat.index(b"--") if b"--" in run.repeat else -1]
        flags: list[_Flag] = []
        for word in dropwhile(lambda word: not word.startswith(b"--"), words):
            flags.append((word,) if word.startswith(b"--") else (*flags.pop(), word))
        # An observed run's limit ended nothing, so it is worth repeating only for a slow test.
        if run.source is RunSource.OBSERVED and run.seconds < self._options.timeout / 2:
            flags = [flag for flag in flags if flag[0] != b"--timeout"]
        script = self._corpus.scripts.get(run.tool)
        return flags, bool(script and not run.is_copy and run.argv[1:] == script.args)

    def _flags_like(self, number: int | None) -> list[_Flag]:
        if not self._has_store():
            return self._all_flags(with_match=True)
        flags = [] if number is None else self._repeat_of(number)[0]
        implied: set[_Flag] = {(b"--tools", self._options.tools), (b"--match", self._options.match)}
        # The store knows only the first watched folder, and any --watch replaces that.
        if len(watch := [flag for flag in flags if flag[0] == b"--watch"]) == 1:
            implied.update(watch)
        implied.add((b"--rules", self._options.rules.encode()))
        if self._options.owner.uid:
            implied.add((b"--user", os.fsencode(self._options.owner.name)))
        replaced = (b"--state", b"--config", b"--backend")
        kept = [flag for flag in flags if flag not in implied and flag[0] not in replaced]
        return [*self._own_flags(), *kept]

    def _all_flags(self, with_match: bool) -> list[_Flag]:
        options, flags = self._options, self._own_flags()
        if options.watch != (self._default("watch"),):
            flags += [(b"--watch", folder) for folder in options.watch]
        if options.tools != self._default("tools"):
            flags.append((b"--tools", options.tools))
        if with_match and options.match != self._default("match"):
            flags.append((b"--match", options.match))
        return flags

    def _own_flags(self) -> list[_Flag]:
        options, flags = self._options, self._state_flag()
        # `--user root` would turn off the refusal to run scripts that others can change.
        if options.owner.uid and not self._is_for_owner():
            flags.append((b"--user", os.fsencode(options.owner.name)))
        if options.config and options.config.path != DEFAULT_CONFIG:
            flags.append((b"--config", options.config.path))
        return flags

    def _state_flag(self) -> list[_Flag]:
        state = self._options.state
        is_default = state == default_state(self._options.owner)
        return [] if is_default and self._is_for_owner() else [(b"--state", state)]

    def _default(self, key: str) -> bytes:
        value = OPTIONS[key].default
        return self._options.expand(value[0] if isinstance(value, list) else value)

    def _is_for_owner(self) -> bool:
        """Whether the owner is asking, and so is who will paste the command."""
        owner = self._options.owner
        if os.geteuid() == 0 and "SUDO_USER" in os.environ:
            return os.environ["SUDO_USER"] == owner.name
        return os.geteuid() == owner.uid

    def _has_store(self) -> bool:
        return os.path.exists(store_path(self._options.state))


def _line(start: list[str], flags: list[_Flag], *words: bytes | str) -> str:
    end = ["--"] if any(os.fsencode(word).startswith(b"-") for word in words) else []
    first = pasteable_words(tuple(map(os.fsencode, start)))
    return command_line([*first, *(word for flag in flags for word in flag), *end, *words])
