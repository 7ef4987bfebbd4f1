"""Finds the commands that a script can reach, with or without its dry-run flag.

This is abstract interpretation. A value is the set of all that an expression can give, and it is
empty if control does not come back. A variable's value only grows, and the script is walked again
if one grew after it was read. The subclasses know the languages.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple, Self

Value = frozenset[object]


class Unknown(Enum):
    """A value that only running the script could give."""

    ANYTHING = auto()
    ARGUMENT = auto()  # a word of the command line
    OPTION = auto()  # such a word without its dashes, as from getopts


ANYTHING: Value = frozenset({Unknown.ANYTHING})
ARGUMENT: Value = frozenset({Unknown.ARGUMENT})
OPTION: Value = frozenset({Unknown.OPTION})
NEVER: Value = frozenset()
YES: Value = frozenset({True})
NO: Value = frozenset({False})
EITHER = YES | NO

_TEST_FUNCTION = re.compile(r"_*((run|do|cmd|self|smoke)_?)*tests?([_-].*)?", re.IGNORECASE)


class Kind(Enum):
    """What a command does."""

    ACTION = auto()
    CONDITION = auto()
    SETTING = auto()  # it only sets a variable, or steps through the arguments


class Command(NamedTuple):
    """A simple command, or the head of a compound one."""

    file: bytes
    first: int  # line
    last: int
    columns: tuple[int, int]
    kind: Kind
    text: bytes  # its first line


class Function(NamedTuple):
    """A function's definition."""

    file: bytes
    first: int  # line
    last: int
    name: str


class Step(NamedTuple):
    """An arm of a choice that the walk is in. Without a choice, it is a call of that function."""

    choice: Hashable | None
    arm: Hashable


class Walk(ABC):
    """The walk of a dry run. Given that walk as `dry`, it is the walk of the real job."""

    def __init__(self, flags: frozenset[str], dry: "Walk | None") -> None:
        self.flags, self.dry = flags, dry
        self.reached: dict[Command, tuple[Step, ...]] = {}  # in order, each with the way to it
        self.variables: dict[str, Value] = {}
        self.inherited: set[str] = set()  # the variables that were read before they were set
        self.trusts_variables = True
        self.choices: set[Command] = set()  # the conditions that the flag decides
        self.may_start_any = False  # it starts a program whose name is not known
        self._last: Command | None = None
        self._outcomes: dict[Hashable, Value] = {}
        self._way: tuple[Step, ...] = ()
        self._results: dict[Hashable, Value] = {}  # of the functions called in this round
        self._returns: list[Value] = []
        self._has_grown = True
        self._read: set[str] = set()  # in this round

    @abstractmethod
    def start(self) -> None:
        """Walk the script's top level once."""

    @abstractmethod
    def function_names(self) -> Iterable[str]: ...

    @abstractmethod
    def functions(self) -> Iterator[Function]: ...

    @abstractmethod
    def mention(self, name: str) -> None:
        """Walk the functions of that name, as if they were called with any arguments."""

    def run(self) -> Self:
        while self._has_grown:
            self._has_grown, self._results, self.choices = False, {}, set()
            self._read.clear()
            self.start()
        return self

    def run_every_function(self) -> Self:
        """Walk as any script might that loads this one."""
        self.trusts_variables = False
        self.run()
        for name in list(self.function_names()):
            self.mention(name)
        return self

    def call_unknown(self) -> None:
        """Walk a call by a computed name. It may be of any function but one named as a test."""
        for name in list(self.function_names()):
            if not _TEST_FUNCTION.fullmatch(name):
                self.mention(name)

    def reach(self, command: Command) -> None:
        self.reached.setdefault(command, self._way)
        self._last = command

    def assign(self, name: str, value: Value) -> None:
        before = self.variables.get(name, NEVER)
        if not value <= before:
            self.variables[name] = before | value
            self._has_grown |= name in self._read

    def read(self, name: str) -> Value:
        if not self.trusts_variables:
            return ANYTHING
        self._read.add(name)
        return self.variables.get(name, ANYTHING)

    def has_flag(self) -> Value:
        """A walk of the dry run also takes in the real job, so that both have the same doubts."""
        return NO if self.dry else EITHER

    def equal(self, left: Value, right: Value) -> Value:
        return NEVER.union(*(self._equal(one, other) for one in left for other in right))

    def _equal(self, one: object, other: object) -> Value:
        if isinstance(other, Unknown):
            one, other = other, one
        if not isinstance(one, Unknown):
            return frozenset({one == other})
        spellings = [f"-{other}", f"--{other}"] if one is Unknown.OPTION else [other]
        # Any variable may hold a word like `test` or `-n`, for reasons of its own.
        may_be_other = one is Unknown.ANYTHING and not str(other).startswith("--")
        return EITHER if may_be_other or self.flags.isdisjoint(spellings) else self.has_flag()

    def outcomes(self, place: Hashable, condition: Value) -> Value:
        """The ways to go on from a condition.

        The real job leaves out a way only because of the flag. One that no run seems to take,
        as under `DEBUG=0`, may be switched on.
        """
        found = truth_of(condition)
        if not self.dry:
            self._outcomes[place] = found | self._outcomes.get(place, NEVER)
        elif found:
            found |= EITHER - self.dry._outcomes.get(place, NEVER)
        return found

    def branch(
        self, place: Hashable, condition: Value, yes: Callable[[], Value], no: Callable[[], Value]
    ) -> Value:
        result, outcomes = NEVER, self.outcomes(place, condition)
        is_choice = self.dry and len(outcomes) == 1
        if is_choice and self._last and self._last.kind is Kind.CONDITION:
            self.choices.add(self._last)
        for outcome, arm in ((True, yes), (False, no)):
            if outcome in outcomes:
                with self.inside(Step(place, outcome)):
                    result |= arm()
        return result

    @contextmanager
    def inside(self, step: Step) -> Iterator[None]:
        self._way += (step,)
        yield
        self._way = self._way[:-1]

    def call(self, function: Hashable, body: Callable[[], Value]) -> Value:
        """What a function can return. Its body is walked once in a round."""
        if function not in self._results:
            self._results[function] = ANYTHING  # for a recursive call
            with self.inside(Step(None, function)):
                self._results[function] = self.returned_by(body)
        return self._results[function]

    def returned_by(self, body: Callable[[], Value]) -> Value:
        """Walk a body that a `return` leaves."""
        self._returns.append(NEVER)
        return body() | self._returns.pop()

    def leave(self, value: Value) -> Value:
        """Walk a `return`."""
        if self._returns:
            self._returns[-1] |= value
        return NEVER


def truth_of(value: Value) -> Value:
    return EITHER if is_unknown(value) else frozenset(map(bool, value))


def negated(value: Value) -> Value:
    return frozenset(not each for each in truth_of(value))


def is_unknown(value: Value) -> bool:
    return any(isinstance(each, Unknown) for each in value)
