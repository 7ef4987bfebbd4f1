"""The digest as plain text."""

from collections.abc import Iterator

from tracer.findings import by_cause
from tracer.report.terminal import columns
from tracer.report.text.status import headline_words
from tracer.report.text.sweeps import step_lines
from tracer.store.entries import FindingState
from tracer.text import counted, plain
from tracer.views.digest import DigestView

_ROWS = 5


def digest_lines(digest: DigestView) -> Iterator[str]:
    # The first line is often all that is seen, as a subject.
    worst, news = digest.concerns[0], counted(len(digest.findings), "new or reopened finding")
    yield f"meshtrace on {plain(digest.host)}: {worst.headline} ({news})"
    for concern in digest.concerns:
        yield from ["", headline_words(concern)]
        found = [each.stored for each in digest.findings if each.reach == concern.kind]
        for cause in by_cause(found):
            yield f"  written by {plain(cause.author)}"
            for each in cause.findings:
                state = "new" if each.state is FindingState.OPEN else each.state
                yield f"    {state}: {plain(each.tool)} -> {plain(each.path)} ({each.op})"
        if not found:
            yield from columns(concern.rows[:_ROWS])
        yield from step_lines(concern.step, "  ")
    if digest.held_back:
        yield from ["", f"{digest.held_back:,} more will follow later."]
