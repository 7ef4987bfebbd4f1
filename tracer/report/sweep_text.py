"""A pass's findings and summary, and the list of what a pass would run."""

from collections.abc import Iterator

from tracer.config.options import Options
from tracer.corpus.rules import acceptance, refusal_to_run
from tracer.corpus.scan import Corpus
from tracer.report.terminal import bad, columns, doubtful, faint, heading, some
from tracer.report.words import chain_words, deed_words, exit_words, quarantine_lines, window_words
from tracer.results import Reason, Run, Verdict
from tracer.sweep.state import Sweep
from tracer.text import command_line, counted, plain, span

_PATHS_PER_TOOL = 10


def sweep_lines(sweep: Sweep) -> Iterator[str]:
    undecided, exempt = [], 0
    for run in sweep.tally.runs():
        exempt += len({write.path for write in run.writes if not write.rule.durable})
        if run.verdict is Verdict.FORGERY:
            yield from _forgery_lines(run, sweep.options)
        elif run.reason:
            undecided.append(f"{doubtful('inconclusive')} {plain(run.tool)}: {_why(run)}")
    yield from undecided
    yield from quarantine_lines(sweep.quarantined)
    if folder := sweep.options.control_dir:
        yield f"The control was written in {plain(folder)}, outside the watched folders."
    counts = [f"{sweep.tally.verdicts[verdict]:,} {verdict}" for verdict in Verdict]
    counts += [counted(exempt, "exempt file")] if exempt else []
    if untested := sweep.corpus.untested():
        counts.append(f"{len(untested):,} with no test")
    state = sweep.state
    window = window_words(
        state.swept, len(sweep.corpus.scripts), state.opened_at_name, state.wrapped
    )
    yield ", ".join(counts)
    yield heading(f"{window} backend={sweep.backend} in {span(sweep.seconds)}{cut_words(sweep)}")


def cut_words(sweep: Sweep) -> str:
    if not sweep.truncated:
        return ""
    cause = "a signal" if sweep.stop.signals else f"the budget of {sweep.options.budget:g}s"
    return f" TRUNCATED by {cause}"


def _forgery_lines(run: Run, options: Options) -> Iterator[str]:
    short = f" (the run also fell short: {_why(run)})" if run.shortfall else ""
    yield f"{bad('forgery')} {plain(run.tool)}{short}"
    sizes: dict[bytes, int] = {}
    for write in run.writes:
        sizes[write.path] = sizes.get(write.path, 0) + (write.size or 0)
    lines = []
    for path, write in run.forged().items():
        deed = deed_words(write.op, None if write.size is None else sizes[path])
        reason = acceptance(options, run.tool, path)
        remark = f" (accepted: {plain(reason)})" if reason else ""
        lines.append(f"  {plain(path)}: {deed} by {chain_words(run, write)}{remark}")
    yield from some(lines, _PATHS_PER_TOOL)


def _why(run: Run) -> str:
    details = {
        Reason.FAILED: exit_words(run.exit_code),
        Reason.TIMEOUT: f"after {span(run.limit)}",
        Reason.LEAKED: "ended " + ", ".join(plain(each.comm) for each in run.leaked[:3]),
        Reason.UNEXPLAINED: ", ".join(map(plain, run.unexplained[:3])),
        Reason.EVENTS_LOST: "at " + ", ".join(run.lost),
    }
    assert run.shortfall is not None
    parts = [str(run.shortfall), details.get(run.shortfall), *map(plain, run.notes)]
    return ", ".join(part for part in parts if part)


def listing_lines(corpus: Corpus, options: Options, quarantined: list[bytes]) -> Iterator[str]:
    runs, omitted = [], [(plain(name), str(why)) for name, why in corpus.omitted.items()]
    for script in corpus.scripts.values():
        if refusal := refusal_to_run(options, script.path):
            omitted.append((plain(script.name), refusal))
        elif script.name in quarantined:
            omitted.append((plain(script.name), "in quarantine: tried weekly, or when it changes"))
        else:
            alone = "alone" if script.exclusive else ""
            runs.append((plain(script.name), command_line(script.args), alone))
    yield heading(f"{counted(len(runs), 'tool')} would run, as {plain(options.owner.name)}")
    yield from columns(runs)
    if omitted:
        yield heading(f"{len(omitted):,} would not")
        yield from columns(omitted)
    yield faint(f"From {plain(options.tools)}, matching {plain(options.match)}")
