"""Random trees of processes doing random things to files, with a record of what they changed."""

import random
import shlex
from collections import Counter
from dataclasses import dataclass, field

SHARED = [f"shared-{number}.log" for number in range(4)] + ["deep/er/.beat"]

# Each entry is a command on the file $F, and the bytes that it writes where those can be counted.
CHANGES = {
    'echo alive >> "$F"': 6,
    'echo alive | tee -a "$F"': 6,
    'touch "$F"': 0,
    'touch -m "$F"': 0,
    '$DEEDS utime "$F"': 0,
    '$DEEDS mmap "$F"': None,
    '$DEEDS aio "$F"': None,
    **{f'$DEEDS {way} "$F"': 6 for way in ("thread", "writev", "pwrite", "sendfile", "uring")},
}
# These get a file of their own, since they would make other processes' operations fail.
RUINS = ['rm "$F"', ': > "$F"', 'sed -i s/old/new/ "$F"', 'mv "$F" "$BOX/$RANDOM$RANDOM"']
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
    'echo x > "$BOX/elsewhere"',
]
MAP_ONLY = '$DEEDS map-only "$F"'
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
    maps: bool = False  # so even eBPF may be unable to clear it


def generate(seed):
    program, rng = Program(), random.Random(seed)
    program.body = _tree(rng, program, f"p{seed}", rng.choice([0, 0, 0.15, 0.4]), depth=0)
    return program


def outsider_loop(seed):
    rng = random.Random(seed)
    pool = [*CHANGES, *HARMLESS, MAP_ONLY]
    steps = [_on(rng.choice(SHARED), rng.choice(pool)) for _ in range(200)]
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
            program.maps = True
            steps.append(_on(rng.choice(SHARED), MAP_ONLY))
        else:
            steps.append(_on(rng.choice(SHARED), rng.choice(HARMLESS)))
    return "\n".join(steps)


def _change(rng, program, name):
    kind, own = rng.random(), f"{name}-{len(program.changed)}"
    if kind < 0.15:
        file, command, size = f"{own}/a/b", 'mkdir -p "${F%/*}"; echo alive > "$F"', 6
    elif kind < 0.35:
        file, command, size = own, rng.choice(RUINS), None
        program.private.append(file)
    else:
        file, (command, size) = rng.choice(SHARED), rng.choice(list(CHANGES.items()))
    program.changed.add(file)
    program.sizes[file] += size or 0
    if size is None:
        program.uncounted.add(file)
    return _on(file, command)


def _on(file, command):
    return f'F="$MESH_HOME/{file}"; {command}'
