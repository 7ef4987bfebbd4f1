"""The rules that say whether a change in the ledger is a sign of life. The first that fits decides.

docs/liveness.md lists them, and a test holds that list to this table.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from tracer.results import Actor, FileEffect, LedgerEntry


class Sign(Enum):
    """What a change says of the file's service."""

    LIFE = auto()
    MAYBE = auto()
    NONE = auto()


class Rule(NamedTuple):
    """A row of the table."""

    name: str
    sign: Sign
    fits: Callable[[LedgerEntry], bool]


def _by(actor: Actor) -> Callable[[LedgerEntry], bool]:
    return lambda entry: entry.actor is actor


RULES = (
    Rule("dry-run", Sign.NONE, _by(Actor.DRY_RUN)),
    Rule("copied-output", Sign.NONE, _by(Actor.COPIER)),
    Rule("other-test", Sign.NONE, _by(Actor.OTHER_TEST)),
    Rule("relayed", Sign.MAYBE, _by(Actor.RELAY)),
    Rule("older-orphan", Sign.MAYBE, _by(Actor.ORPHAN)),
    Rule("unseen", Sign.MAYBE, _by(Actor.UNKNOWN)),
    Rule("own-run", Sign.LIFE, _by(Actor.OWNER)),
    Rule("trim", Sign.NONE, lambda entry: entry.effect is FileEffect.TRIMMED),
    Rule("no-new-text", Sign.NONE, lambda e: e.is_owned and e.effect is FileEffect.TOUCHED),
    Rule("real-change", Sign.LIFE, lambda _: True),
)


def rule_for(entry: LedgerEntry) -> Rule:
    return next(rule for rule in RULES if rule.fits(entry))


def sign_of(entry: LedgerEntry) -> Sign:
    return rule_for(entry).sign


def last_sign_of_life(entries: Iterable[LedgerEntry]) -> tuple[int, int]:
    """The last mtime that a file's entries explain, and what it would be without false signs.

    The entries are the latest first. The second time is 0 if every change was a false sign.
    """
    changes = [entry for entry in entries if entry.sets_mtime]
    mtime = changes[0].mtime if changes else 0
    for entry in changes:
        if sign_of(entry) is not Sign.NONE:
            return mtime, mtime if entry.mtime == mtime else entry.time
    return mtime, 0
