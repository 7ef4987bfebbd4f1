"""Random trees of processes doing random things to files, with a record of what they changed."""

import random
import shlex
from collections import Counter
from dataclasses import dataclass, field

SHARED = [f"shared-{number}.log" for number in range(4)] + ["deep/er/.beat"]
# Outsiders delete, replace and rename these. Whoever needs the name to hold still takes a lock.
CHURNED = [f"churned-{number}.log" for number in range(3)]
DATABASE, MAPPED = "notes.db", "table.map"
SECOND_NAME = ".link"  # what outsiders add to a name when they link to it

# Each entry is a command on the file $F, and the bytes that it writes where those can be counted.
CHANGES = {
    'echo alive >> "$F"': 6,
    'echo alive | tee -a "$F"': 6,
    'touch "$F"': 0,
    'touch -m "$F"': 0,
    '$DEEDS utime "$F"': 0,
    '$DEEDS mmap "$F"': None,
    '$DEEDS aio "$F"': None,
    'h="$BOX/hard$BASHPID.$RANDOM"; ln "$F" "$h"; echo alive >> "$h"; rm "$h"': 6,
    's="$F.$BASHPID.lock"; ln -s "$F" "$s"; echo alive >> "$s"; rm "$s"': 6,
    **{f'$DEEDS {way} "$F"': 6 for way in ("thread", "writev", "pwrite", "sendfile", "uring")},
}
# These get a file of their own, since they would make other processes' operations fail.
RUINS = [
    'rm "$F"',
    ': > "$F"',
    'sed -i s/old/new/ "$F"',
    'mv "$F" "$BOX/$RANDOM$RANDOM"',
    'ln -sf "$MESH_HOME/shared-0.log" "$F"',
]
# What outsiders do to a churned file. Each leaves a file under its name.
CHURN = [
    'rm "$F"; echo new > "$F"',
    'tail -n 5 "$F" > "$F.new"; mv "$F.new" "$F"',
    'mv "$F" "$F.1"; echo new > "$F"',
    'mv "$F" "$BOX/away"; echo new > "$BOX/back"; mv "$BOX/back" "$F"',
    'sed -i s/old/new/ "$F"',
    'echo new > "$F.new"; $DEEDS exchange "$F.new" "$F"; rm "$F.new"',
    'echo job > "$F.new"; echo more >> "$F.new"; rm "$F.new"',
]
HARMLESS = [
    'cat "$F"',
    ': >> "$F"',
    'flock -s "$F" true',
    'chmod 644 "$F"',
    '$DEEDS atime "$F"',
    'stat "$F"',
    'echo x >> "$F.lock"',
    't=$(mktemp -p "$MESH_HOME"); echo x > "$t"; rm "$t"',
    'd=$(mktemp -dp "$MESH_HOME"); echo x > "$d/f"; rm -r "$d"',
    'd=$(mktemp -dp "$MESH_HOME"); mkdir "$d/e"; touch "$d"/e/{1..20}; rm -r "$d"',
    'd=$(mktemp -dp "$BOX"); touch "$d"/{1..20}; mv "$d" "$MESH_HOME"; rm -r "$MESH_HOME/${d##*/}"',
    'h="$BOX/hard$BASHPID.$RANDOM"; ln "$F" "$h"; rm "$h"',
    'echo x > "$BOX/elsewhere"',
    '$DEEDS map-only "$F"',
    '$DEEDS swap-descriptor "$F"',
    '$DEEDS nameless "$MESH_HOME"',
    'h="$F.$BASHPID.lock"; ln "$F" "$h"; rm "$h"',
    f'cat "$MESH_HOME/{MAPPED}"',
    f'sqlite3 -readonly "$MESH_HOME/{DATABASE}" "SELECT count(*) FROM t" || true',
]
REUSES_NAME = 'echo x > "$F.new"; rm "$F.new"'
WRAPPERS = [
    "( {} )",
    "{{ {} ; }} &\n:",
    "bash -ec {quoted}",
    "timeout 600 bash -ec {quoted}",
    "setsid -f bash -ec {quoted}",
]


@dataclass
class Program:
    body: str = ""
    private: list[str] = field(default_factory=list)  # files to make before it runs
    changed: set[str] = field(default_factory=set)
    sizes: Counter = field(default_factory=Counter)
    uncounted: set[str] = field(default_factory=set)
    # Its only changes are of a kind that docs/visibility.md puts out of the fallback's view.
    may_escape_fanotify: bool = True


def generate(seed):
    program, rng = Program(), random.Random(seed)
    program.body = _tree(rng, program, f"p{seed}", rng.choice([0, 0, 0.15, 0.4]), depth=0)
    return program


def outsider_loop(seed):
    rng = random.Random(seed)
    steps = [
        _on(rng.choice(SHARED + CHURNED), rng.choice([*CHANGES, *HARMLESS])) for _ in range(150)
    ]
    steps += [_on(rng.choice(CHURNED), rng.choice(CHURN)) for _ in range(60)]
    link = f'ln -f "$F" "$F{SECOND_NAME}"; echo >> "$F{SECOND_NAME}"; rm -f "$F{SECOND_NAME}"'
    steps += [_on(rng.choice(SHARED), link) for _ in range(10)]
    insert = f'sqlite3 -cmd ".timeout 1000" "$MESH_HOME/{DATABASE}" "INSERT INTO t VALUES (1)"'
    steps += [insert] * 15
    rng.shuffle(steps)
    steps += [f'mkdir -p "$MESH_HOME/o{seed}/a"; echo > "$MESH_HOME/o{seed}/a/f"']
    steps += [f'rm -r "$MESH_HOME/o{seed}"']
    return "while :; do\n" + "\n".join(steps) + "\ndone"


def _tree(rng, program, name, guilt, depth):
    steps = []
    for _ in range(rng.randint(1, 3)):
        if depth < 3 and rng.random() < 0.35:
            inner = _tree(rng, program, name, guilt, depth + 1)
            steps.append(rng.choice(WRAPPERS).format(inner, quoted=shlex.quote(inner)))
        elif rng.random() < guilt:
            steps.append(_change(rng, program, name))
        elif rng.random() < 0.1:
            steps.append(_on(rng.choice(CHURNED), REUSES_NAME))
        else:
            steps.append(_on(rng.choice(SHARED + CHURNED), rng.choice(HARMLESS)))
    return "\n".join(steps)


def _change(rng, program, name):
    kind, own = rng.random(), f"{name}-{len(program.changed)}"
    if kind < 0.15:
        file, command, size = f"{own}/a/b", 'mkdir -p "${F%/*}"; echo alive > "$F"', 6
    elif kind < 0.35:
        file, command, size = own, rng.choice(RUINS), None
        program.private.append(file)
    else:
        file, (command, size) = rng.choice(SHARED + CHURNED), rng.choice(list(CHANGES.items()))
    program.changed.add(file)
    program.may_escape_fanotify &= file in CHURNED and "hard" in command
    program.sizes[file] += size or 0
    if size is None:
        program.uncounted.add(file)
    return _on(file, command)


def _on(file, command):
    if file in CHURNED:
        command = f'( flock 9; {command} ) 9< "$BOX/bin"'
    return f'F="$MESH_HOME/{file}"; {command}'
