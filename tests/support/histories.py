"""Ways in which a service's log gets changed, each with its truth, and histories made of them."""

import os
import random
import time
from collections import Counter
from typing import NamedTuple

from tests.support.box import until
from tests.support.observing import shell, start_observer, stop_observer
from tracer.config.options import resolve
from tracer.ledger.liveness import Question, liveness_of
from tracer.ledger.mtime import await_observer
from tracer.store.reader import open_reader

LIFE, NONE = True, False


class Step(NamedTuple):
    """Shell code that changes the log $L. The tool $T runs $DO, in a dry run and in a real one."""

    code: str
    is_life: bool
    rule: str  # that decides it, in a file that the tool declares
    weight: float = 4
    needs_owner: bool = False  # otherwise it has the same truth in a file that no tool owns


ADD = 'echo "$EPOCHREALTIME" >> $L'
SAME_TEXT = 'cat $L > $X; cat $X > $L'  # fmt: skip
TRIM = "tail -n +2 $L > $X; mv $X $L"
TRIM_IN_PLACE = "tail -n +2 $L > $X; cat $X > $L"


def real(code):
    return f"DO='{code}' $T"


def dry(code):
    return f"DO='{code}' $T --test"


def trim(code):
    """An empty file can't be trimmed."""
    return f"[[ ! -s $L ]] || {{ {code}; }}"


def waiting_for(code):
    """Code for another process, which ends before the step does."""
    return f"rm -f $X.done; {code}; until [[ -e $X.done ]]; do sleep 0.005; done"


STEPS = {
    # The service runs.
    "appends": Step(real(ADD), LIFE, "own-run", 12),
    "appends-the-same-line": Step(real("echo alive >> $L"), LIFE, "own-run"),
    "appends-by-a-child": Step(real("date +%s%N >> $L"), LIFE, "own-run"),
    "touches": Step(real("touch $L"), LIFE, "own-run"),
    "touches-from-an-orphan": Step(waiting_for(real('setsid -f sh -c "touch $L $X.done"')), LIFE, "own-run", 1),
    "writes-the-same-text": Step(real(SAME_TEXT), LIFE, "own-run"),
    "writes-a-shorter-value": Step(real("echo $RANDOM.$BASHPID > $L"), LIFE, "own-run"),
    "trims-its-own": Step(real(TRIM), LIFE, "own-run", needs_owner=True),
    "appends-and-trims": Step(real(f"{ADD}; {ADD}; {TRIM}"), LIFE, "own-run"),
    "renames-new-text-in": Step(real("date +%s%N > $L.tmp; mv $L.tmp $L"), LIFE, "own-run"),
    "rotates": Step(real(f"mv $L $L.1; {ADD}"), LIFE, "own-run", 2),
    "is-piped-to-tee": Step(real("date +%s%N") + " | tee -a $L", LIFE, "own-run", 2),
    "is-redirected-and-silent": Step("DO=: timeout 60 $T > $L", LIFE, "own-run", 2, True),
    "is-redirected-by-dash": Step("DO=: sh -c '$T > $L; true'", LIFE, "own-run", 2, True),
    "crashes-into-it": Step("DO=no-such-command sh -c '$T >> $L 2>&1'", LIFE, "own-run", 2),
    "stores-through-a-mapping": Step(real(f"{ADD}; $DEEDS mmap $L"), LIFE, "own-run", 1),
    "another-job-appends": Step("date +%s%N >> $L", LIFE, "real-change"),
    # It does not.
    "dry-run-appends": Step(dry(ADD), NONE, "dry-run", 12),
    "dry-run-touches": Step(dry("touch $L"), NONE, "dry-run"),
    "dry-run-overwrites": Step(dry("echo test > $L"), NONE, "dry-run"),
    "dry-run-trims": Step(dry(f"{ADD}; {TRIM}"), NONE, "dry-run"),
    "dry-run-makes-it-again": Step(dry(f"rm $L; {ADD}"), NONE, "dry-run"),
    "dry-run-maps-it": Step(dry(f"{ADD}; $DEEDS mmap $L"), NONE, "dry-run", 1),
    "dry-run-leaves-a-writer": Step(waiting_for(dry('setsid -f sh -c "echo x >> $L; touch $X.done"')), NONE, "dry-run", 1),
    "dry-run-is-redirected": Step("DO='echo ok' timeout 60 $T --test >> $L 2>&1", NONE, "dry-run", 2),
    "dry-run-is-redirected-by-dash": Step("DO='echo ok' sh -c '$T --test > $L; true'", NONE, "dry-run", 2),
    "tee": Step(dry("echo ok") + " | tee -a $L", NONE, "copied-output"),
    "tee-after-filters": Step("DO='echo ok' timeout 60 $T --test 2>&1 | sed s/^/x/ | cat | tee $L", NONE, "copied-output", 2),
    "read-loop": Step(dry("echo ok") + " | while read -r line; do echo $line >> $L; done", NONE, "copied-output", 2),
    "tee-after-a-group": Step("{ " + dry("echo ok") + "; echo $?; } | tee -a $L", NONE, "copied-output", 1, True),
    "another-job-trims": Step(trim(TRIM), NONE, "trim", 8),
    "another-job-trims-in-place": Step(trim(TRIM_IN_PLACE), NONE, "trim"),
    "another-job-trims-with-sed": Step(trim("sed -i 1d $L"), NONE, "trim"),
    "another-job-trims-beside-it": Step(trim("tail -n +2 $L > $L.t; mv $L.t $L"), NONE, "trim", 2),
    "another-job-empties": Step(trim(": > $L"), NONE, "trim", 2),
    "another-job-rotates": Step(trim("mv $L $L.1; : > $L"), NONE, "trim", 2),
    "another-job-trims-nothing": Step("tail -n 9999 $L > $X; mv $X $L", NONE, "no-new-text", 2, True),
    "another-job-touches": Step("touch $L", NONE, "no-new-text", needs_owner=True),
    "another-job-writes-the-same-text": Step(SAME_TEXT, NONE, "no-new-text", 2, True),
    "tool-not-yet-deployed": Step(f"cd $BOX; DO='{ADD}' bash scripts/mesh-new --test", NONE, "other-test", 2),
    "flag-only-in-a-comment": Step(f"DO='{ADD}' mesh-comment --test", NONE, "other-test", 2),
    "test-script": Step(f"DO='{ADD}' $BOX/tests/test-a.sh", NONE, "other-test"),
    "test-script-in-its-folder": Step("cd $BOX/tests; DO='touch $L' sh ./test-a.sh", NONE, "other-test", 2),
    "test-script-is-piped": Step("DO='echo ok' $BOX/tests/test-a.sh | tee -a $L", NONE, "copied-output", 1),
    "test-script-is-redirected": Step("DO='echo ok' timeout 60 $BOX/tests/test-a.sh > $L", NONE, "other-test", 1),
    "copy-that-is-deleted": Step(f"cp $T $X.sh; DO='rm $0; {ADD}' $X.sh --test", NONE, "other-test", 2),
    "copy-that-stays": Step(f"cp $T $X.copy; DO='{ADD}' $X.copy --test", NONE, "other-test", 2),
    "new-version-that-is-renamed": Step(f"cp $T $BOX/scripts/mesh-$N.new; DO='{ADD}' $BOX/scripts/mesh-$N.new --test; mv $BOX/scripts/mesh-$N.{{new,old}}", NONE, "other-test", 2),
    # Nobody can tell.
    "relayed-by-a-fifo": Step(waiting_for(dry("echo $L $X > $BOX/fifo")), NONE, "relayed", 0.3),
    "relayed-by-tmux": Step(waiting_for(dry('tmux run-shell "echo x >> $L; touch $X.done"')), NONE, "relayed", 0.3),
}  # fmt: skip
# These leave the mtime as it was. A pass comes at the end of the round.
OTHER_STEPS = {
    "renamed-and-back": Step("mv $L $L.2; mv $L.2 $L", NONE, "", 2),
    "chmod": Step("chmod u+w $L", NONE, "", 1),
    "pass": Step(": > $BOX/scratch/$N.swept", NONE, "dry-run", 2),
}

_TOOL = """#!/bin/bash
{header}
[[ $1 == --test && $MESH_TEST_SANDBOX ]] && DO='echo swept >> $MESH_HOME/{name}.out'
eval "$DO"
"""
_DAEMON = 'exec 3<> "$0"; while read -r -u 3 log done; do echo x >> $log; : > $done.done; done'


class Stage:
    """A box with a log and a tool for each name, the scripts that the steps need, and daemons."""

    def __init__(self, box, owned, unowned=()):
        self.box, self.owned = box, set(owned)
        box.folder("scratch")
        box.environment |= {
            "BOX": str(box.root),
            "DEEDS": str(box.world.deeds),
            "TMUX_TMPDIR": str(box.folder("tmux")),
        }
        for name in (*owned, *unowned):
            header = f"# doctor-artifact: {name}.out 1h" * (name in self.owned)
            box.write(box.bin / f"mesh-{name}", _TOOL.format(header=header, name=name), 0o755)
            log = box.write(self.log(name), "".join(f"line {n}\n" for n in range(50)))
            os.utime(log, (1e9, 1e9))
        box.write("scripts/mesh-new", '#!/bin/bash\n: --test\neval "$DO"\n', 0o644)
        box.write(box.bin / "mesh-comment", '#!/bin/bash\n# --test\neval "$DO"\n', 0o755)
        box.write("tests/test-a.sh", "#!/bin/sh\n$T\n", 0o755)
        os.mkfifo(box.root / "fifo")
        box.spawn("bash", "-c", _DAEMON, box.own(box.root / "fifo"), user=box.owner.pw_name)
        box.spawn("tmux", "-D", "-f", "/dev/null", user=box.owner.pw_name)
        until(
            lambda: shell(box, "tmux start-server; true") and any(box.root.glob("tmux/*/*")), "tmux"
        )

    def log(self, name):
        return self.box.mesh / f"{name}.out"

    def run(self, steps):
        """Run each name's code, one after the other."""
        lines = [
            f"export N={name} L={self.log(name)} T=$MESH_BIN_DIR/mesh-{name} X=$BOX/scratch/{name}; {code}"
            for name, code in steps
        ]
        script = self.box.write("steps", "\n".join(lines))
        result = shell(self.box, f"source {script} > /dev/null; true")
        assert not result.err, result.err

    def settle(self):
        await_observer(bytes(self.box.state), time.time_ns())


class Outcome(NamedTuple):
    """One history, and what meshtrace made of it."""

    name: str
    steps: list[list[str]]  # in each round
    is_owned: bool
    is_live: bool
    has_gap: bool  # the observer was down for one of its steps
    state: str
    is_fresh: bool  # by `liveness --mtime`

    @property
    def is_relayed(self):
        return any(step.startswith("relayed") for steps in self.steps for step in steps)


_ROUNDS = 3
_EVERY = STEPS | OTHER_STEPS


def generate(box, seeds, size, restart_every):
    """For each seed, `size` histories side by side. A file's next history goes on from its last."""
    names = [f"h{number}" for number in range(size)]
    stage = Stage(box, names[size // 5 :], names[: size // 5])
    observer = start_observer(box)
    for seed in seeds:
        dice = random.Random(seed)
        plans = {name: _plan(dice, name in stage.owned) for name in names}
        down_in = dice.randrange(_ROUNDS) if seed % restart_every == 0 else None
        began = _next_second()
        for turn in range(_ROUNDS):
            if turn == down_in:
                stop_observer(observer)
            stage.run((name, _EVERY[step].code) for name in names for step in plans[name][turn])
            _sweep(box, dice)
            if turn == down_in:
                observer = start_observer(box)
            stage.settle()
        yield from _outcomes(stage, plans, began, down_in)
    stop_observer(observer)


def _plan(dice, is_owned):
    """Steps in one round follow each other at once, so the observer may get them as one batch."""
    is_dead = dice.random() < 0.25
    allowed = {
        name: step.weight
        for name, step in _EVERY.items()
        if (is_owned or not step.needs_owner) and not (is_dead and step.is_life)
    }
    counts = dice.choices((0, 1, 2), (30, 60, 10), k=_ROUNDS)
    return [dice.choices([*allowed], [*allowed.values()], k=count) for count in counts]


def _next_second():
    """`--mtime` gives whole seconds, so a history begins with a new one."""
    second = int(time.time()) + 1
    until(lambda: time.time() > second + 0.02, "the clock")
    return second


def _sweep(box, dice):
    if marks := list(box.root.glob("scratch/*.swept")):
        how = dice.choice(("--contain", "--no-contain"))
        assert box.sweep(how, *(f"mesh-{mark.stem}" for mark in marks)).code == 1
    for mark in marks:
        mark.unlink()


def _outcomes(stage, plans, began, down_in):
    box, logs = stage.box, [stage.log(name) for name in plans]
    times = box.meshtrace("liveness", "--mtime", *logs, user=box.owner.pw_name).out.split()
    options = resolve({}, box.environment)
    with open_reader(options.state) as store:
        for (name, steps), log, seconds in zip(plans.items(), logs, times, strict=True):
            found = liveness_of(store, options, Question(bytes(log), time.time() - began), True)
            is_live = any(_EVERY[step].is_life for each in steps for step in each)
            has_gap = down_in is not None and bool(steps[down_in])
            is_owned, is_fresh = name in stage.owned, int(seconds) >= began
            yield Outcome(name, steps, is_owned, is_live, has_gap, found.state, is_fresh)


def summary(outcomes):
    counts = Counter(("live" if each.is_live else "dead", str(each.state)) for each in outcomes)
    return ", ".join(f"{count:,} {' and '.join(kind)}" for kind, count in sorted(counts.items()))
