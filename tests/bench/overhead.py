"""What tracing adds to the tests, and to the rest of the box."""

import os
import shutil
import sys
from functools import partial

from tests.bench.measure import bare_loop, fresh_sweep, ratio, rounds, spread, timed, timed_loop
from tests.support.box import finish
from tests.support.world import CHECKOUT, sh

SHELL_WORK = """
scratch=$(mktemp -d)
for round in 1 2 3; do
    seq 1 12000 | sort -r | grep 7 | sed 's/7/seven/' > "$scratch/$round"
    lines=$(wc -l < "$scratch/$round") stamp=$(date +%s)
    echo "$stamp $lines" >> "$scratch/log"
done
rm -r "$scratch"
"""
FILE_CALLS = "trace=openat,write,writev,pwrite64,rename,renameat2,unlinkat,utimensat,ftruncate"
SIZES = 'stat -c "%n %s" "$MESH_HOME"/*.log'


def shell_corpus(box, count, work=SHELL_WORK):
    for number in range(count):
        forge = f'echo alive >> "$MESH_HOME/{number % 150}.log"' * (number % 20 == 0)
        box.tool(f"mesh-{number:04}", work + forge)


def work_of_70_ms(box):
    """SHELL_WORK with as many rounds as come nearest to that on this machine."""

    def with_rounds(count):
        return SHELL_WORK.replace("1 2 3", f"{{1..{count}}}")

    def distance(count):
        shell_corpus(box, 20, with_rounds(count))
        return abs(bare_loop(box) / 20 - 0.07)

    return with_rounds(min(range(2, 10), key=distance))


def under_fatrace(box):
    """It watches a whole filesystem, so the watched folder must have one of its own."""
    fatrace = box.spawn("/usr/sbin/fatrace", "-c", "-f", "W+D<>", cwd=box.mesh)
    fatrace.stdout.readline()  # The noise shows that it is armed.
    with open(box.root / "fatrace.out", "w") as output:
        box.spawn("cat", stdin=fatrace.stdout, stdout=output)
    seconds = bare_loop(box)
    fatrace.terminate()
    fatrace.wait()
    return seconds


def default_pass(box):
    """Single pairs differ by more than the target allows, so it takes many, and CPU time too."""
    runs = rounds(15, contained=lambda: fresh_sweep(box), bare=lambda: timed_loop(box))
    for figure in ("seconds", "cpu_seconds"):
        ours, bare = ([getattr(each, figure) for each in taken] for taken in runs.values())
        yield f"contained / bare loop, {figure}: {ratio(ours, bare)} s"


def full_pass(box):
    """700 bash tools of 70 ms, 5% forgers, 150 busy logs; start-up included (target 1.10x contained)"""
    box.undo.enter_context(box.on_filesystem("ext4"))
    box.noise(*(f"{number}.log" for number in range(150)))
    shell_corpus(box, 700, work_of_70_ms(box))
    yield from default_pass(box)
    strace = ("strace", "-f", "--seccomp-bpf", "-e", FILE_CALLS, "-o", box.root / "strace.out")
    compare_sizes = f'a=$({SIZES}); {{ "$tool" --test; [[ $a == $({SIZES}) ]]; }}'
    seconds = rounds(
        3,
        strace=lambda: bare_loop(box, wrapper=strace),
        uncontained=lambda: fresh_sweep(box, "--no-contain").seconds,
        bare=lambda: bare_loop(box),
        fatrace=lambda: under_fatrace(box),
        sizes=lambda: bare_loop(box, compare_sizes),
    )
    for name in ("uncontained", "sizes", "strace", "fatrace"):
        yield f"{name} / bare loop: {ratio(seconds[name], seconds['bare'])} s"


def forking_pass(box):
    """700 bash tools that each start 65 processes, 150 busy logs; start-up included (target 1.10x)"""
    box.undo.enter_context(box.on_filesystem("ext4"))
    box.noise(*(f"{number}.log" for number in range(150)))
    count = int(os.environ.get("MESHTRACE_BENCH_TOOLS", "700"))
    shell_corpus(box, count, "for i in {1..32}; do date | tr a b; done\n")
    yield from default_pass(box)
    seconds = rounds(3, fatrace=lambda: under_fatrace(box), bare=lambda: bare_loop(box))
    yield f"fatrace / bare loop: {ratio(seconds['fatrace'], seconds['bare'])} s"


def empty_tools(box):
    """700 tools that exit at once, uncontained; start-up aside (target 2 ms more a tool)"""
    for number in range(700):
        box.tool(f"mesh-{number:04}")
    seconds = rounds(
        7,
        whole=lambda: fresh_sweep(box, "--no-contain").seconds,
        start_up=lambda: fresh_sweep(box, "--no-contain", "--budget", "1ms", ok=(4,)).seconds,
        bare=lambda: bare_loop(box),
    )
    extra = [((w - s) / 699 - b / 700) * 1000 for w, s, b in zip(*seconds.values(), strict=True)]
    yield f"added for each tool: {spread(extra, ' ms')}"


def containment(box):
    """what containment adds to a run, with 10,000 and 100,000 watched files (target 5 ms)"""
    for number in range(400):
        box.tool(f"mesh-{number:04}", 'echo alive >> "$MESH_HOME/chat.log"' * (number % 20 == 0))

    def milliseconds_a_run(*words):
        start_up = fresh_sweep(box, *words, "--budget", "1ms", ok=(1, 4)).seconds
        return (fresh_sweep(box, *words).seconds - start_up) / 399 * 1000

    for folders in (range(100), range(100, 1000)):
        for number in folders:
            sh(box.world.deeds, "files", box.folder(f"mesh/{number}") / "file", 100)
        costs = rounds(
            3, contained=milliseconds_a_run, plain=partial(milliseconds_a_run, "--no-contain")
        )
        extra = [a - b for a, b in zip(costs["contained"], costs["plain"], strict=True)]
        yield f"{folders.stop * 100:,} files: {spread(extra, ' ms')}"


def bystander(box):
    """shell work outside the tree, during a pass (target 1.10x)"""
    gate = box.gate()
    box.tool("mesh-waits", gate.code)

    def work():
        return timed(box, "bash", "-c", f"for i in {{1..40}}; do {SHELL_WORK} done").seconds

    def work_while_armed():
        sweep = box.start("sweep", "--backend", "ebpf")
        gate.reached()
        seconds = work()
        gate.open()
        assert finish(sweep).code == 0
        return seconds

    seconds = rounds(9, armed=work_while_armed, unarmed=work)
    yield f"armed / unarmed: {ratio(seconds['armed'], seconds['unarmed'])} s"


def start_up(box):
    """run -- true, beside a process that loads an empty bcc program (target 2.5x)"""
    box.environment["BCC_KERNEL_SOURCE"] = str(CHECKOUT / "bpf/shim")
    empty = (
        "import bcc; module = bcc.BPF(text='int empty(void *context) { return 0; }');"
        "module.load_func('empty', module.RAW_TRACEPOINT)"
    )
    seconds = rounds(
        11,
        ours=lambda: timed(box, box.world.meshtrace, "run", "--backend", "ebpf", "true").seconds,
        empty=lambda: timed(box, sys._base_executable, "-c", empty, ok=(0,)).seconds,
    )
    yield f"run -- true / empty program: {ratio(seconds['ours'], seconds['empty'])} s"


def check_start_up(box):
    """check of one small script without root, beside --help (target 3x)"""
    script, user = box.tool("mesh-a"), box.owner.pw_name
    box.write(box.mesh / "chat.log", "old\n")
    seconds = rounds(
        21,
        ours=lambda: timed(box, box.world.meshtrace, "check", script, user=user, ok=(0,)).seconds,
        help=lambda: timed(box, box.world.meshtrace, "--help", user=user, ok=(0,)).seconds,
    )
    yield f"check / --help: {ratio(seconds['ours'], seconds['help'])} s"


def jobs(box):
    """64 tools that sleep 1 s; start-up included (target 12x)"""
    for number in range(64):
        box.tool(f"mesh-{number:04}", "sleep 1")
    seconds = rounds(
        3,
        one=lambda: fresh_sweep(box).seconds,
        many=lambda: fresh_sweep(box, "--jobs", "16").seconds,
    )
    yield f"--jobs 1 / --jobs 16: {ratio(seconds['one'], seconds['many'])} s"


def depth(box):
    """`depth` beside a contained pass, on 700 tools of 70 ms and 120 lines (target 2x, flat memory)"""
    work, count = work_of_70_ms(box), int(os.environ.get("MESHTRACE_BENCH_TOOLS", "700"))
    steps = "".join(
        f'step_{n}() {{\n  local x=$1\n  [[ $x ]] && echo "$x"\n}}\n' for n in range(25)
    )
    calls = "; ".join(f"step_{n} a" for n in range(25))
    text = f"#!/bin/bash\nwork() {{{work}}}\n{steps}[[ $1 != --test ]] || {{ work; exit; }}\nwork; {calls}\n"
    for number in range(count):
        box.write(box.bin / f"mesh-{number:04}", text, 0o755)

    def measured(*words, user=None):
        shutil.rmtree(box.state, ignore_errors=True)
        return timed(box, box.world.meshtrace, "depth", *words, user=user, ok=(0,))

    runs = rounds(
        3,
        sweep=lambda: fresh_sweep(box),
        root=measured,
        rootless=lambda: measured(user=box.owner.pw_name),
    )
    seconds = {name: [each.seconds for each in found] for name, found in runs.items()}
    for name in ("root", "rootless"):
        yield f"{name} / pass: {ratio(seconds[name], seconds['sweep'])} s"
    tenth = measured("mesh-*0").peak_mb
    yield f"memory: {runs['root'][0].peak_mb:.0f} MB, and {tenth:.0f} MB for a tenth of the tools"


def large_home(box):
    """`run -- true` without root, with a million files in the home and with none (target 2x, 150 MB)"""
    homes = {name: box.folder(f"{name}/project").parent for name in ("empty", "large")}
    for number in range(1_000_000):
        if number % 100 == 0:
            folder = box.folder(f"large/{number // 10_000}/{number // 100}")
        os.mknod(folder / str(number))
    owner, large = box.owner.pw_name, homes["large"]
    del box.environment["MESH_HOME"]

    def in_home(home, *words):
        box.environment["HOME"] = str(home)
        return timed(box, "env", "-C", home / "project", *words, user=owner, ok=(0,))

    others = {
        "bwrap": ("--dev-bind", "/", "/", "--overlay-src", large, "--tmp-overlay", large, "true"),
        "try": ("-n", "true"),
    }
    commands = {
        name: (home, box.world.meshtrace, "run", "--", "true") for name, home in homes.items()
    }
    commands |= {
        name: (large, path, *words)
        for name, words in others.items()
        if (path := shutil.which(name))
    }
    for name in commands.keys() - homes.keys():
        if finish(box.spawn(*commands[name][1:], user=owner)).code:
            del commands[name]
    runs = rounds(11, **{name: partial(in_home, *words) for name, words in commands.items()})
    seconds = {name: [each.seconds for each in found] for name, found in runs.items()}
    yield f"large / empty: {ratio(seconds['large'], seconds['empty'])} s"
    yield f"memory: {spread([each.peak_mb for each in runs['large']], ' MB')}"
    for name in others:
        yield f"{name}: {spread(seconds[name], ' s') if name in seconds else 'not installed, or it fails here'}"
