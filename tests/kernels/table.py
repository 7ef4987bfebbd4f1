"""The printed results."""

import textwrap

_ROW = "{:<12} {:<10} {:>6} {:>7} {:>6} {:>7} {:>7}  {}"
_TAIL_LINES = 20


def details(cell, outcome):
    if outcome is None or not (outcome.is_good or outcome.failed):
        logs = [cell.results / "console.log", cell.results / "pytest.log"]
        lines = [line for log in logs if log.exists() for line in _tail(log)]
    else:
        lines = [f"FAILED {name}" for name in outcome.failed]
        if outcome.excused:
            listed = f"Inconclusive, as allowed: {', '.join(outcome.excused)}"
            lines += textwrap.wrap(listed, 96, break_on_hyphens=False)
    return "\n".join(f"    {line}" for line in [*lines, f"Logs: {cell.results}"])


def table(outcomes):
    rows = [("kernel", "filesystem", "passed", "excused", "failed", "skipped", "seconds", "")]
    rows += [
        (cell.kernel.version.partition("-")[0], cell.filesystem.name, *_figures(cell, outcome))
        for cell, outcome in outcomes.items()
    ]
    return "\n".join(_ROW.format(*row).rstrip() for row in rows)


def _figures(cell, outcome):
    if outcome is None:
        return "-", "-", "-", "-", "-", "NO RESULT"
    good = "ok (refused, as it must be)" if cell.is_refused else "ok"
    note = good if outcome.is_good else "FAILED"
    counts = outcome.passed, len(outcome.excused), len(outcome.failed), outcome.skipped
    return *counts, round(outcome.seconds), note


def _tail(log):
    return log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
