"""Made-up results, for tests and benchmarks that need a history and no kernel."""

from tracer.results import (
    Actor,
    Category,
    FileEffect,
    LedgerEntry,
    Op,
    Process,
    Reason,
    Run,
    Verdict,
    Write,
)


def sample_run(tool=b"mesh-a", forges=False, fails=False, started=0.0):
    otherwise = Verdict.INCONCLUSIVE if fails else Verdict.CLEAN
    return Run(
        tool=tool,
        argv=(tool, b"--test"),
        digest="hash",
        host="box",
        backend="ebpf",
        started=started,
        seconds=1.0,
        limit=30.0,
        verdict=Verdict.FORGERY if forges else otherwise,
        shortfall=Reason.FAILED if fails else None,
        exit_code=int(fails),
        control=True,
        processes=(Process(1, b"sh", (b"sh",)),),
        writes=(Write(b"/mesh/chat.log", Op.WRITE, Category.LOG, 6, 0),) * forges,
    )


def sample_entry(path, at, tool=None):
    """An append by that tool's dry run, or else by a real run."""
    actor = Actor.DRY_RUN if tool else Actor.REAL_RUN
    return LedgerEntry(path, at, actor, tool or b"sh", FileEffect.EXTENDED, None, at)
