"""The policy that the options and the corpus add up to."""

import os

from tracer.attribution.policy import Policy
from tracer.config.options import Options
from tracer.corpus.scan import Corpus
from tracer.results import RuleSet
from tracer.system.paths import changeable_by_others, is_within
from tracer.text import plain


def policy_for(options: Options, corpus: Corpus) -> Policy:
    real_watch = {os.path.realpath(folder): folder for folder in options.watch}
    declared = set(corpus.declared)
    # A header may reach the watched folder by another spelling than --watch does.
    for path in corpus.declared:
        real = os.path.realpath(path)
        declared |= {w + real[len(r) :] for r, w in real_watch.items() if is_within(real, r)}
    return Policy(
        options.watch,
        options.exempt,
        frozenset(declared),
        frozenset(corpus.own_logs),
        RuleSet.STRICT if options.strict else RuleSet.MESH,
    )


def acceptance(options: Options, tool: bytes, path: bytes) -> str | None:
    """The config's reason for accepting this finding, if it does."""
    for accepted in options.settings_of(tool).accept:
        if Policy(options.watch).matches(path, options.expand(accepted.path)):
            return accepted.reason
    return None


def refusal_to_run(options: Options, executable: bytes) -> str | None:
    if options.guards_root and (step := changeable_by_others(executable)):
        return (
            f"not run as root, because another user can change {plain(step)}; "
            "name the owner with --user, or insist with --user root"
        )
    return None
