"""`check`, run by an ordinary user: the same verdicts as the tracer's, and no real file changes."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.e2e import test_clean, test_forgery, test_net_rules
from tests.support.box import PATIENCE, Box, finish, is_alive
from tests.support.cases import OLD, Case, prepare_table, snapshot
from tests.support.world import CHECKOUT, EXTRA_GROUP, OWNER, STRANGER, mounted, sh

pytestmark = pytest.mark.kernel


def start(box, *words, user=OWNER, **options):
    return box.start("check", "--json", *words, user=user, **options)


def check(box, *words, **options):
    return finish(start(box, *words, **options))


def outcome(run):
    """The verdict, the rule of its first doubt, or its reason."""
    if run["reason"] == "unexplained-change":
        return run["doubts"][0]["rule"]
    return run["reason"] or run["verdict"]


def outcomes(result):
    return {name: outcome(run) for name, run in result.runs.items()}


def pick(table, names):
    return {name: table[name] for name in names.split()}


# ---- Tables of behaviours, with what each must give ----

APPEND, REWRITE = 'outside "echo real >> $L"', 'outside "echo new > $L"'
REPLACE, REMOVE = 'outside "echo new > $L.new; mv $L.new $L"', 'outside "rm $L"'
OUTSIDERS = {"appends": APPEND, "rewrites": REWRITE, "replaces": REPLACE}
FOLDER = 'outside "mkdir $L.d; echo old > $L.d/a"'
LINK_OUT = 'mv "$L" far; ln -s "$BOX/far" "$L"'

MESH = {
    "clean": pick(
        test_clean.CASES,
        "outsider-writes sinks flock open open-busy select select-read-only map-only chmod "
        "chmod-busy atime refused temporary temporary-folder mkdir outsider-rotates relinks "
        "outsider-makes-folder name-reused name-used-before nameless unlinked link-as-lock "
        "own-pid stale-pid lock-with-note outsider-trims relinks-inside",
    )
    | {
        f"opens-as-outsider-{name}": Case(f'{deed}; exec 9>> "$L"; {deed}; : >> "$L"')
        for name, deed in OUTSIDERS.items()
    }
    | {
        "opens-after-outsider-removed": Case(f'{REMOVE}; : >> "$L"'),
        "opens-as-outsider-backdates": Case('outside "touch -d 2001-01-01 $L"; chmod 600 "$L"'),
        "sets-atime-busy": Case(f'{APPEND}; chmod 600 "$L"; touch -a "$L"'),
        "opens-in-outsiders-folder": Case(f'{FOLDER}; : >> "$L.d/a"'),
        "renames-own-folder": Case('mkdir -p "$L.d/a"; mv "$L.d/a" "$L.d/b"; rm -r "$L.d"'),
    },
    "forgery": pick(
        test_forgery.CASES,
        "helper other-tool same-size touch touch-m touch-past utime-busy touch-busy first-run "
        "then-exit-2 is-rotated rotated-after setsid busy test-own declared truncate delete "
        "delete-folder move-folder-out move-folder-in stage-inside fallocate replace sed mmap aio "
        "uring subfolder fresh-touch symlink log-to-link unlinks-log link-to-sink second-name "
        "strange-name removes-outsiders-file repoints-inside repoints-folder touches-hard-link "
        "linked-folder large-lock-emptied large-lock-replaced new-large-lock live-pid-removed "
        "live-pid-taken daemon-holds-log",
    )
    | {
        f"writes-as-outsider-{name}": Case(f'{deed}; echo alive >> "$L"; {deed}')
        for name, deed in OUTSIDERS.items()
    }
    | {
        "backdates-busy": Case(f'{APPEND}; touch -c -d 2001-01-01 "$L"'),
        "touches-after-outsider-removed": Case(f'{REMOVE}; touch "$L"'),
        "fills-lock": Case('head -c 4096 /dev/zero > "$L.lock"', before=': > "$L.lock"'),
        "empties-by-removal": Case('rm "$L"; : >> "$L"'),
        "hides-its-write": Case('cp -p "$L" was; printf X 1<> "$L"; touch -r was "$L"'),
        "locks-its-folder": Case('mkdir "$L.d"; echo > "$L.d/a"; chmod 0 "$L.d"'),
        "removes-in-outsiders-folder": Case(f'{FOLDER}; rm "$L.d/a"'),
        "creates-in-outsiders-folder": Case(f'{FOLDER}; echo > "$L.d/b"'),
    },
    "hidden-write": pick(test_forgery.CASES, "mmap-busy aio-busy")
    | {"new-link-busy": Case(f'{APPEND}; ln "$L" "$L.lock"; echo >> "$L.lock"; rm "$L.lock"')},
    "unwatched-folder": {
        "writes-in-outsiders-folder": Case(f'{FOLDER}; echo alive >> "$L.d/a"'),
        "removes-outsiders-folder": Case(f'{FOLDER}; rm -r "$L.d"'),
    },
    "bypassed-copy": pick(test_forgery.CASES, "hard-link linked-outside-folder")
    | {
        "linked-log": Case('echo alive >> "$L"', before=LINK_OUT.replace("far", "away")),
    },
    "refused-move": {
        "renames-in": Case("""echo > new; perl -e 'rename "new", shift' "$L" """),
        "renames-folder": Case(
            """perl -e 'rename shift, shift' "$L.d" "$L.e" """, before='mkdir "$L.d"'
        ),
    },
    "stale-copy": {"opens-as-outsider-removes": Case(f'{APPEND}; exec 9>> "$L"; {REMOVE}')},
    "new-link-target": {
        "links-to-its-own": Case('echo > own; ln -s "$BOX/own" "$L.new"'),
        "repoints-the-way": Case(
            'ln -sfn "$L.b" "$L.tmp"',
            before='mv "$L" "$L.a"; echo > "$L.b"; ln -s "$L.a" "$L.tmp"; ln -s "$L.tmp" "$L"',
        ),
    },
    "blind": {"uses-sudo": Case('echo alive | sudo -n tee -a "$L" 2>&- || true')},
}
NET = {
    "clean": pick(
        test_net_rules.SAME,
        "temporary temporary-folder temporary-link moves-back moves-folder-back chmod-back "
        "same-mode-busy same-link reads",
    ),
    # inotify reports `touch -m` as a write.
    "restored-mtime": pick(test_net_rules.SAME, "touches-back"),
    "forgery": pick(
        test_net_rules.DIFFERS,
        "removes-tests makes-folders removes-empty-folder rewrites-small-lock chmod chmod-folder "
        "links repoints hard-links makes-pipe renames touches",
    ),
}
STRICT = {
    "clean": pick(test_net_rules.SAME, "reads"),
    "forgery": pick(test_net_rules.SAME, "temporary temporary-folder moves-back chmod-back"),
}
TABLES = {"mesh": MESH, "net": NET, "strict": STRICT}


@pytest.fixture(scope="module")
def checked(world):
    found = {}
    for rules, table in TABLES.items():
        with Box(world) as box:
            cases = {name: case for group in table.values() for name, case in group.items()}
            config = prepare_table(box, cases)
            found[rules] = check(box, *config, "--rules", rules).runs
    return found


@pytest.mark.parametrize(
    ("rules", "name", "expected"),
    [(r, name, o) for r, table in TABLES.items() for o, group in table.items() for name in group],
)
def test_verdict(checked, rules, name, expected):
    run = checked[rules][f"mesh-{name}"]
    assert outcome(run) == expected, run
    assert {(w["evidence"], w["landed"]) for w in run["writes"]} <= {("upper-layer", False)}


@pytest.mark.parametrize(
    ("name", "op", "size", "lines"),
    [
        ("helper", "write", 6, "alive\n"),
        ("busy", "write", None, ""),
        ("touch", "touch", 0, ""),
        ("touch-busy", "touch", 0, ""),
        ("replace", "replace", None, ""),
        ("delete", "delete", 0, ""),
    ],
)
def test_write_is_described(checked, name, op, size, lines):
    (write,) = [w for w in checked["mesh"][f"mesh-{name}"]["writes"] if w["class"] == "durable"]
    assert (write["op"], write["bytes"], write["first_lines"]) == (op, size, lines)


@pytest.mark.parametrize(
    "deed", ["echo real >> $0", "echo real > $0", "echo real > $0.new; mv $0.new $0", "touch $0"]
)
def test_outsider_that_never_pauses(box, deed):
    """Its changes fall in the same clock tick as the copy-up."""
    logs = [box.write(box.mesh / f"{number}.log", OLD) for number in range(2)]
    for log in logs:
        box.spawn("bash", "-c", f"while :; do {deed}; done", log, user=OWNER)
    box.tool("mesh-opens", 'for f in "$MESH_HOME"/*.log; do : >> "$f"; chmod 644 "$f"; done')
    box.tool("mesh-touches", 'touch "$MESH_HOME/0.log"')
    box.forger("mesh-writes", "1.log")
    assert list(outcomes(check(box)).values()) == ["clean", "forgery", "forgery"]


# ---- The command ----


@pytest.mark.parametrize("user", [OWNER, None])
def test_forger_is_caught_and_no_real_file_changes(box, user):
    log = box.write(box.mesh / "chat.log", OLD)
    script = box.forger("../work/beat")
    before = snapshot(box.root)
    result = check(box, "--diff", "work/beat", user=user)
    run = result.runs["beat"]
    assert (result.code, run["contained"], run["argv"]) == (
        1,
        True,
        [str(script.resolve()), "--test"],
    )
    assert (result.json["backend"] == "overlay") == bool(user)
    assert run["diff"] == f"--- {log}\n+++ {log}\n@@ -1 +1,2 @@\n {OLD}+alive\n"
    assert (snapshot(box.root), box.copies) == (before, [])
    again = finish(box.spawn(box.world.meshtrace, *run["repeat"][1 + (not user) :], user=user))
    assert (again.code, "Checked 1 script: 1 forgery" in again.out) == (1, True), again.err


@pytest.mark.parametrize(
    ("body", "words", "status"),
    [
        ("exit 2", [], 0),
        ("exit 3", [], 2),
        ("exit 3", ["--ok-exit", "3"], 0),
        ("sleep 600", ["--timeout", "0.1"], 2),
        ('echo > "$MESH_HOME/a"', ["--exempt", "a"], 0),
        ('echo > b; ln -s "$BOX/b" "$MESH_HOME/a"; exit 2', [], 2),
    ],
)
def test_exit_status_beside_a_clean_test(box, body, words, status):
    assert check(box, *words, box.tool("a", body), box.tool("b")).code == status


def test_other_files_are_omitted_and_never_started(box):
    files = [
        box.write("README.md", "Run it with --test"),
        box.write("-deploy\n", "#!/bin/sh\ntouch started\n", 0o755),
    ]
    result = check(box, "--", *(file.name for file in files))
    assert (result.code, result.runs, (box.root / "started").exists()) == (2, {}, False)
    assert "use --allow-empty" in result.err
    assert check(box, "--allow-empty", "--", *(file.name for file in files)).code == 0
    assert [(each["tool"], each["reason"]) for each in result.json["omitted"]] == [
        ("README.md", "not executable"),
        ("-deploy\n", "no test"),
    ]


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["mesh-typo"], 64, "cannot read mesh-typo"),
        (["mesh"], 64, "nothing in mesh matches mesh-*"),
        (["--staged"], 64, "not a git repository"),
        (["--user", STRANGER], 2, "needs root"),
        (["--watch", "bin/mesh-a"], 2, "Not a directory"),
        (["--copy-dir", "mesh"], 2, "which is watched"),
    ],
)
def test_bad_input(box, words, status, said):
    box.tool("mesh-a")
    result = check(box, *words)
    assert (result.code, said in result.err) == (status, True), result.err


def test_script_gets_the_callers_context_and_its_config(box):
    box.write("work/fellow", '#!/bin/sh\necho "$MINE $MESH_TEST_SANDBOX $MESH_HOME $PWD"', 0o755)
    script = box.write("work/plan", '#!/bin/sh\necho "$1 $(fellow)"; exit 7', 0o755)
    config = box.config('[tool.plan]\nargs = ["-n"]\nok_exit = [7]\ncontain = false')
    other = box.folder("other")
    result = check(box, *config, "--watch", other, script, env={"MINE": "mine"})
    run = result.runs["plan"]
    assert (result.code, run["contained"]) == (0, True)
    assert run["output"] == f"-n mine 1 {other} {box.root}\n"


@pytest.mark.parametrize("user", [OWNER, None])
def test_missing_watch_is_never_created(box, user):
    home = box.folder("home")
    box.write("home/settings", "1\n")
    (home / "link").symlink_to("settings")
    box.tool("mesh-a", "mkdir -p ~/.mesh; echo alive >> ~/.mesh/chat.log")
    box.tool("mesh-b", "[[ $(< ~/link) == 1 && -d ~/.mesh && ! -e ~/.mesh/chat.log ]]")
    box.environment |= {"HOME": str(home), "MESH_HOME": str(home / ".mesh")}
    before = snapshot(home)
    words = ("sudo", box.world.meshtrace) if user is None else (box.world.meshtrace,)
    flags = ("--json", "--copy-dir", box.world.copies, box.bin)
    result = finish(box.spawn(*words, "check", *flags, user=OWNER, cwd=home))
    assert outcomes(result) == {"mesh-a": "forgery", "mesh-b": "clean"}
    assert "does not exist" in result.runs["mesh-b"]["notes"][0]
    assert (snapshot(home), box.copies) == (before, [])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (f"chgrp {EXTRA_GROUP} d/a.log", "unmapped-owner"),
        (f"chgrp {EXTRA_GROUP} d", "unmapped-owner"),
        ("chown root d/a.log; chmod 666 d/a.log", "unmapped-owner"),
        ("chown -R root d; chmod 711 d; chmod 666 d/a.log", "unmapped-owner"),
        ("chown -R root d", "clean"),
        (f"chgrp {EXTRA_GROUP} .", "forgery"),
    ],
)
def test_file_that_cannot_be_copied_up(box, change, expected):
    box.write(box.mesh / "d/a.log", OLD)
    sh("sh", "-ec", change, cwd=box.mesh)
    box.tool("mesh-a", 'echo alive >> "$MESH_HOME/d/a.log" || true')
    assert outcomes(check(box)) == {"mesh-a": expected}


BROKEN = {
    "own": "#!/bin/bash\n[[ $1 == --test ]] && echo fine\nif then",
    "silent": "#!/bin/bash\n[[ $1 == --test ]] && exec 2>&-\nif then",
    "dash": '#!/usr/bin/env sh\n[ "$1" = --test ] && exec 2>&-\nif then',
    "sourced": '#!/bin/bash -e\n[[ $1 == --test ]] && . <(echo "if then")',
}


@pytest.mark.parametrize("user", [OWNER, None])
def test_exit_2_is_not_applicable_only_for_a_mesh_script_that_parses(box, user):
    broken = [box.write(name, text, 0o755) for name, text in BROKEN.items()]
    sound = box.tool("sound", "shopt -s extglob\ncase a in @(a|b)) exit 2; esac")
    result = check(box, sound, *broken, user=user)
    assert (result.code, {run["exit_code"] for run in result.runs.values()}) == (2, {2})
    assert outcomes(result) == {"sound": "not-applicable"} | dict.fromkeys(BROKEN, "failed")
    result = check(box, "--rules", "net", sound, user=user)
    assert (result.code, outcomes(result)) == (2, {"sound": "failed"})


def test_failed_write_to_an_exempt_file_of_another_group_is_not_clean(box):
    sh("chgrp", EXTRA_GROUP, box.write(box.mesh / "a.tmp"))
    box.tool("mesh-a", 'echo >> "$MESH_HOME/a.tmp" || exit 0')
    box.tool("mesh-b")
    assert outcomes(check(box)) == {"mesh-a": "unmapped-owner", "mesh-b": "clean"}


def test_outsiders_write_in_a_shared_folder_is_only_a_doubt(box):
    log = box.write(box.mesh / "spool/a.log", OLD)
    box.serve_outside()
    box.tool("mesh-a", f'outside "echo real >> {log}"')
    result = check(box, *box.config('pass_through = ["spool"]'))
    assert outcomes(result) == {"mesh-a": "bypassed-copy"}


def test_mount_inside_the_watch_is_copied_too(box):
    box.write("mesh/chat.log", "old\n")
    box.tool("mesh-a", 'cat "$MESH_HOME/chat.log"')
    box.forger("mesh-b")
    box.forger("mesh-c", "below/a.log")
    with mounted("-t", "tmpfs", "none", box.folder("mesh/below")):
        before, result = snapshot(box.mesh), check(box)
        assert snapshot(box.mesh) == before
    assert outcomes(result) == {"mesh-a": "clean", "mesh-b": "forgery", "mesh-c": "forgery"}


# ---- The end of a run ----


@pytest.mark.parametrize(("last", "expected"), [("", "clean"), ("kill -KILL $PPID", "blind")])
def test_no_daemon_is_left(box, last, expected):
    box.tool("mesh-a", f"cp /bin/sleep ssh; setsid ./ssh 600 &>/dev/null & echo $! > pid; {last}")
    assert outcomes(check(box)) == {"mesh-a": expected}
    assert not is_alive(int((box.root / "pid").read_text()))


def test_size_limit(box):
    box.tool("mesh-a", 'fallocate -l 3G "$MESH_HOME/big"; sleep 600')
    run = check(box, "--timeout", str(PATIENCE)).runs["mesh-a"]
    assert (run["verdict"], run["events_lost_by_stage"]) == ("forgery", {"limit": 1})


def test_overflow_is_not_clean(box):
    before, after = box.gate("before"), box.gate("after")
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    flood = f"for _ in {{0..{most // 2}}}; do echo >&3; echo >&4; done 3> a.tmp 4> b.tmp"
    box.tool("mesh-a", f'cd "$MESH_HOME"; {before.code}; {flood}; {after.code}')
    process = start(box, "--timeout", str(PATIENCE))
    before.reached()
    process.send_signal(signal.SIGSTOP)
    before.open()
    after.reached()
    process.send_signal(signal.SIGCONT)
    after.open()
    assert outcomes(finish(process)) == {"mesh-a": "events-lost"}


def test_signal_ends_the_test_and_is_no_success(box):
    gate = box.gate()
    box.tool("mesh-a", gate.code)
    box.tool("mesh-b")
    process = start(box, "--timeout", str(PATIENCE))
    gate.reached()
    process.terminate()
    result = finish(process)
    assert (result.code, outcomes(result)) == (2, {"mesh-a": "interrupted"})


def test_next_check_removes_what_a_kill_left(box):
    gate = box.gate()
    box.tool("mesh-a", f'mkdir -p "$MESH_HOME/a/b"; chmod 0 "$MESH_HOME/a"; {gate.code}')
    process = start(box, "--timeout", str(PATIENCE))
    test = gate.reached()
    process.kill()
    finish(process)  # The supervisor holds the same pipes until it has ended the test.
    assert (is_alive(test), len(box.copies)) == (False, 1)
    assert check(box, box.tool("other")).code == 0
    assert box.copies == []


# ---- Where user namespaces are refused ----

# In a user namespace of its own, so that the machine's setting stays as it is.
NO_MORE = "echo 0 > /proc/sys/user/max_user_namespaces"
WITHOUT_CAPABILITIES = 'exec setpriv --inh-caps=-all --ambient-caps=-all "$@"'
NESTED = ["unshare", "--user", "--map-current-user", "--keep-caps", "sh", "-ec"]
FAILING = ["strace", "-f", "-o", "/dev/null"]


@pytest.mark.parametrize(
    ("wrapper", "said"),
    [
        ([*NESTED, f"{NO_MORE}; {WITHOUT_CAPABILITIES}", "sh"], "user.max_user_namespaces is 0"),
        ([*FAILING, "-e", "inject=unshare:error=EPERM"], "seccomp"),
        ([*FAILING, "-e", "inject=mount:error=EACCES"], "apparmor_restrict_unprivileged_userns"),
        ([*FAILING, "-P", "/proc/self/uid_map", "-e", "inject=openat:error=EPERM"], "AppArmor"),
    ],
)
def test_refused_namespace(box, wrapper, said):
    box.tool("mesh-a", "touch started")
    result = finish(box.spawn(*wrapper, box.world.meshtrace, "check", user=OWNER))
    assert (result.code, said in result.err) == (2, True), result.err
    assert f"sudo {box.world.meshtrace} check" in result.err
    assert not (box.root / "started").exists()


@pytest.mark.parametrize("user", [OWNER, None])
def test_run_without_its_seccomp_filter_is_not_clean(box, user):
    box.tool("mesh-a")
    words = (*FAILING, "-e", "inject=seccomp:error=EBUSY", box.world.meshtrace, "check", "--json")
    assert outcomes(finish(box.spawn(*words, user=user))) == {"mesh-a": "blind"}


# ---- git ----

HONEST, FORGING = "say() { :; }\n", 'say() { echo alive >> "$MESH_HOME/chat.log"; }\n'
USES_LIBRARY = '#!/bin/sh\n[ "$1" = --test ] || exit 9\n. "$(dirname "$0")/../lib.sh"\nsay\n'


@pytest.fixture
def in_repository(box):
    """Runs shell code as the owner, in a new repository that has a script and its library."""
    box.write("repo/tools/beat", USES_LIBRARY, 0o755)
    box.write("repo/lib.sh", HONEST)
    box.environment |= {"HOME": str(box.root), "M": str(box.world.meshtrace)}
    box.write(".gitconfig", "[user]\nname = A\nemail = a@example.org\n")

    def run(code):
        return finish(box.spawn("bash", "-ec", code, user=OWNER, cwd=box.root / "repo"))

    assert run("git init -q; git add .").code == 0
    return run


@pytest.mark.parametrize("command", ["$M", "sudo $M"])
def test_staged_is_what_the_index_has(box, in_repository, command):
    staged = f"cd tools; {command} check --json --staged --copy-dir {box.world.copies}"
    box.write("repo/lib.sh", FORGING)
    assert outcomes(in_repository(staged)) == {"beat": "clean"}
    result = in_repository(f"git add .; echo > lib.sh; chmod -x tools/beat; {staged}")
    assert (result.code, outcomes(result)) == (1, {"beat": "forgery"})
    assert [each["path"] for each in result.json["omitted"]] == ["../lib.sh"]
    assert box.copies == []
    text = in_repository(staged.replace("--json ", "")).out
    assert f"Written by {box.root}/repo/tools/beat\n" in text


def test_staged_takes_what_has_changed_or_is_named(box, in_repository):
    result = in_repository("git commit -qm a; $M check --json --staged")
    assert (result.code, result.runs) == (0, {})
    assert outcomes(in_repository("$M check --json --staged tools")) == {"beat": "clean"}
    result = in_repository("git add --chmod=-x tools/beat; $M check --json --staged")
    assert (result.runs, result.json["omitted"][0]["reason"]) == ({}, "not executable")


def test_staged_script_that_writes_beside_itself(box, in_repository):
    box.write("repo/lib.sh", 'say() { touch "$0.state"; }')
    assert in_repository("git add .; $M check --staged --watch . --rules net").code == 1


@pytest.mark.parametrize("command", ["$M check --staged", "sudo $M run -- tools/scratch --test"])
def test_hook_in_a_linked_worktree_keeps_gits_variables_from_the_test(box, in_repository, command):
    box.tool(
        "../repo/tools/scratch",
        'env | grep -Ff <(git rev-parse --local-env-vars | sed "s/$/=/") && exit 7\n'
        'cd "$(mktemp -dp "$BOX")"; git init -q; echo > only; git add -A',
    )
    box.write("repo/.git/hooks/pre-commit", f"#!/bin/sh\nexec {command}", 0o755)
    result = in_repository(
        "git add .; git commit -qnm a; git worktree add -q ../linked; cd ../linked\n"
        "echo >> tools/scratch; git -c a.b=c commit -qam b >&2; git ls-tree -r --name-only HEAD"
    )
    assert result.out.split() == ["lib.sh", "tools/beat", "tools/scratch"], result.err
    assert "scratch: clean" in result.err


def test_pre_commit_hook(box, in_repository):
    """pre-commit installs the hook from a clone. The dependencies are borrowed, not downloaded."""
    source, site = box.folder("source"), box.world.root / "site"
    needed = "bpf scheduler tracer scripts pyproject.toml README.md .pre-commit-hooks.yaml"
    sh("cp", "-r", *needed.split(), source, cwd=CHECKOUT)
    sh("chown", "-R", f"{OWNER}:", source)
    publish = f"cd {source}; git init -q; git add .; git commit -qm a; git rev-parse HEAD"
    hook = {"repo": str(source), "rev": in_repository(publish).out.strip()}
    (documented,) = re.findall(
        r"^```yaml\n(repos:.*?)^```", (CHECKOUT / "docs/ci.md").read_text(), re.M | re.S
    )
    config = re.sub(r"\b(repo|rev): .*", lambda key: f"{key[1]}: {hook[key[1]]}", documented)
    box.write("repo/.pre-commit-config.yaml", config)
    box.environment |= {
        "PYTHONPATH": str(site),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as "build isolation: 0"
        "VIRTUALENV_NO_PERIODIC_UPDATE": "1",
    }
    install = f"git add .; {os.path.realpath(sys.executable)} -m pre_commit install"
    box.write("repo/lib.sh", FORGING)
    box.tool("../repo/python", "[[ $PATH$VIRTUAL_ENV != *py_env* ]]")
    box.write("repo/--help", "#!/bin/sh\n", 0o755)
    refused = in_repository(f"{install}; echo '{HONEST}' > lib.sh; git commit -m a")
    assert (refused.code, "beat: forgery" in refused.err) == (1, True), refused.err
    passed = in_repository("git add .; git commit -m a")
    assert (passed.code, "Passed" in passed.err) == (0, True), passed.err
    box.write("repo/no-test", "#!/bin/sh\n", 0o755)
    assert in_repository("git add .; git commit -m b").code == 0
    assert list(box.mesh.iterdir()) == []
