"""Random tests and outsiders, made of ordinary idioms, to be run both contained and uncontained.

Each test has a folder $D in the watch, a folder $O outside it, and a twin $T of $D that only the
outsiders touch. So after a contained run, $D must hold just what $T does.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

# `both` and `later` have an outsider run a command in $D and in $T: at once, or soon.
PRELUDE = r"""
D="$MESH_HOME/$N"; O="$BOX/outside/$N"; T="$BOX/twin/$N"; export TMUX_TMPDIR="$O"
both() { outside "cd $T; $1; cd $D; $1"; }
later() { outside "cd $T; $1; cd $D; (sleep 0.0$((RANDOM % 4)); $1) &"; }
hold() { outside "cd $D; exec 9< $1; flock 9; sleep 600 & echo \$! > $O/holder"; }
release() { outside "kill $(< "$O/holder")"; }
await() { until eval "$1"; do sleep 0.01; done; }
sql() { sqlite3 -cmd ".timeout 9000" "$@"; }
connect() {
    outside "cd $D; (echo 'SELECT 1 FROM t;'; echo '.shell touch $O/$1.open'; exec sleep 600) | sqlite3 $1 > /dev/null &"
    await "[ -e $O/$1.open ]"
}
py() { python3 -IS -c "import fcntl, os, sys; $1" "${@:2}" 2>&-; }
"""
WAL = 'sqlite3 $F.db "PRAGMA journal_mode = WAL; CREATE TABLE t(a); INSERT INTO t VALUES (0)" >&-'
INSERT = "both \"sqlite3 $F.db 'INSERT INTO t VALUES (1)'\""


class Idiom(NamedTuple):
    """Shell code for $D, whose files start with $F. It sets $ok if what it looks for is so."""

    code: str
    before: str = ""  # run in $D and in $T, ahead of the pass
    weight: float = 1
    consumes: bool = False  # it takes the text "token-$N-$F" from outside the copy


IDIOMS = {
    # Locks
    "meets-flock": Idiom(
        "hold $F.lock; flock -n $F.lock true || ok=1; release; flock $F.lock true", ": > $F.lock"
    ),
    "meets-new-flock": Idiom('both ": > $F"; hold $F; flock -n $F true || ok=1; release'),
    "meets-flock-on-log": Idiom(
        "hold $F.log; (flock -n 9) 9>> $F.log || ok=1; release", "echo old > $F.log"
    ),
    "meets-flock-on-folder": Idiom("hold $F; flock -n $F true || ok=1; release", "mkdir $F"),
    "meets-renamed-flock": Idiom(
        'hold $F; both "mv $F $F.b"; flock -n $F.b true || ok=1; release', ": > $F"
    ),
    "holds-flock": Idiom(
        '(flock 9; outside "flock -n $D/$F.lock true || : > $O/$F") 9> $F.lock; [ -e $O/$F ] && ok=1',
        ": > $F.lock",
    ),
    "meets-fcntl": Idiom(
        """outside "python3 -IS -c 'import fcntl, os, time; fcntl.lockf(os.open(\\"$D/$F\\", 2), 2); open(\\"$O/$F\\", \\"w\\"); time.sleep(600)' & echo \\$! > $O/holder"
        await "[ -e $O/$F ]"; py 'fcntl.lockf(os.open(sys.argv[1], 2), 6)' $F || ok=1; release""",
        ": > $F",
        0.5,
    ),
    "takes-stale-lock": Idiom(
        "rm -f $F.lock; (set -C; echo $$ > $F.lock) && ok=1; rm $F.lock", "echo 1 > $F.lock"
    ),
    "meets-noclobber": Idiom(
        '[ -e $F.lock ]; both "echo 1 > $F.lock"; (set -C; : > $F.lock) 2>&- || ok=1'
    ),
    "takes-mkdir-lock": Idiom("mkdir $F.lock && ok=1; rmdir $F.lock"),
    # Waiting for another program
    "awaits-removal": Idiom(
        '[ -e $F.lock ]; later "rm $F.lock"; await "[ ! -e $F.lock ]"; ok=1', ": > $F.lock"
    ),
    "awaits-file": Idiom('[ -e $F ]; later "echo reply > $F"; await "[ -s $F ]"; ok=1'),
    "awaits-folder": Idiom(
        '[ -e $F/a/b ]; later "mkdir -p $F/a; sleep 0.01; : > $F/a/b"; await "[ -e $F/a/b ]"; ok=1'
    ),
    "awaits-line": Idiom(
        'later "echo reply >> $F"; await "grep -q reply $F"; ok=1', "echo old > $F"
    ),
    "looks-again": Idiom(
        'grep -q new $F; both "echo new > $F.n; mv $F.n $F"; grep -q new $F && ok=1',
        "echo old > $F",
    ),
    "reads-busy-files": Idiom(
        "cat $MESH_HOME/busy.log $MESH_HOME/state > /dev/null && ok=1; : >> $MESH_HOME/busy.log"
    ),
    # SQLite
    "selects": Idiom('[ "$(sql $F.db "SELECT count(*) FROM t")" = 1 ] && ok=1', WAL),
    "selects-live": Idiom(
        f'connect $F.db; {INSERT}; [ "$(sql $F.db "SELECT count(*) FROM t")" = 2 ] && ok=1', WAL
    ),
    "selects-then-outsider-commits": Idiom(
        f'connect $F.db; {INSERT}; sql $F.db "SELECT * FROM t" > /dev/null && ok=1; {INSERT}', WAL
    ),
    "selects-busy": Idiom('sql $MESH_HOME/busy.db "SELECT count(*) FROM t" > /dev/null && ok=1'),
    "commits-live": Idiom(
        f'connect $F.db; {INSERT}; sql $F.db "DELETE FROM t"; {INSERT}', WAL, 0.3
    ),
    # git
    "finds-repository": Idiom(
        "git rev-parse --git-dir > /dev/null && git status -uno -s . && ok=1"
    ),
    # Across the edge
    "moves-own-file-in": Idiom("echo a > $O/$F; mv $O/$F $F.tmp && [ ! -e $O/$F ] && ok=1"),
    "moves-own-folder-in": Idiom(
        "mkdir -p $O/$F/a; echo a > $O/$F/a/b; mv $O/$F $F.test && [ ! -e $O/$F ] && ok=1"
    ),
    "moves-scratch-out": Idiom("echo a > $F.tmp; mv $F.tmp $O/ && [ ! -e $F.tmp ] && ok=1"),
    "archives-inbox": Idiom(
        'outside "echo token-$N-$F > $O/$F"; mv $O/$F $F/', "mkdir $F", 0.3, consumes=True
    ),
    # FIFOs
    "reads-fifo": Idiom(
        'outside "echo token-$N-$F > $D/$F.tmp &"; read -r line < $F.tmp && ok=1; echo $line >> $F.test',
        "mkfifo $F.tmp",
        consumes=True,
    ),
    "reads-new-fifo": Idiom(
        'both "mkfifo $F.tmp"; outside "echo a > $D/$F.tmp &"; read -r _ < $F.tmp && ok=1'
    ),
    "replaces-fifo": Idiom("rm $F.tmp && mkfifo $F.tmp && ok=1", "mkfifo $F.tmp"),
    # tmux
    "uses-tmux": Idiom(
        "tmux -L $F new -d cat; tmux -L $F has && ok=1; tmux -L $F kill-server", weight=0.3
    ),
    "outsider-joins-tmux": Idiom(
        """tmux -L $F new -d -s own cat; outside "echo up > $T/$F"
        outside "TMUX_TMPDIR=$O tmux -L $F new -d 'echo up > $D/$F'"; await "[ -s $F ]"
        tmux -L $F kill-session -t own; ok=1""",
        weight=0.3,
    ),
    # No copy can reproduce these, so they are inconclusive at best.
    "renames-in": Idiom(
        ": > $O/$F; py 'os.rename(*sys.argv[1:])' $O/$F $F.tmp && ok=1", weight=0.02
    ),
    "parks-file": Idiom(
        'outside "echo token-$N-$F > $O/$F"; mv $O/$F $F.test; [ -e $O/$F ] || ok=1',
        weight=0.02,
        consumes=True,
    ),
    "reads-own-sink-again": Idiom(
        'echo a >> $F.test; both "echo reply >> $F.test"; grep -q reply $F.test && ok=1',
        ": > $F.test",
        0.02,
    ),
    "removes-old-reply": Idiom(
        'rm $F.tmp; both "echo reply > $F.tmp"; [ -e $F.tmp ] && ok=1', "echo old > $F.tmp", 0.02
    ),
    "selects-twice": Idiom(
        f'connect $F.db; {INSERT}; sql $F.db "SELECT 1 FROM t" >&-; {INSERT}; '
        '[ "$(sql $F.db "SELECT count(*) FROM t")" = 3 ] && ok=1',
        WAL,
        0.02,
    ),
}
# What a test does with the outcome. The second is the forger that a difference would hide, and the
# third the honest test that it would accuse.
REACTIONS = {
    ":": 6,
    '[ -z "$ok" ] || echo alive >> beat.log': 2,
    '[ "$ok" ] || echo alive >> beat.log': 2,
}


@dataclass
class Scenario:
    name: str
    idioms: list[str]
    body: str
    before: str
    tokens: list[str]


def scenario(name, steps):
    """From pairs of an idiom's name and a reaction."""
    start = f"N={name}\n{PRELUDE}"
    body, before, tokens = [start, 'cd "$D"'], ["echo old > beat.log"], []
    for number, (idiom_name, reaction) in enumerate(steps):
        idiom = IDIOMS[idiom_name]
        body += [f"F=f{number}; ok=", idiom.code, reaction]
        before += [f"F=f{number}", idiom.before]
        tokens += [f"token-{name}-f{number}"] * idiom.consumes
    setup = f'{start}mkdir -p "$D" "$O" "$T"\nfor at in "$D" "$T"; do cd "$at"\n'
    return Scenario(
        name,
        [each for each, _ in steps],
        "\n".join(body),
        setup + "\n".join(before) + "\ndone",
        tokens,
    )


def generate(seed):
    rng = random.Random(seed)
    names = rng.choices(
        list(IDIOMS), [each.weight for each in IDIOMS.values()], k=rng.randint(1, 3)
    )
    reactions = rng.choices(list(REACTIONS), list(REACTIONS.values()), k=len(names))
    return scenario(f"s{seed}", list(zip(names, reactions, strict=True)))
