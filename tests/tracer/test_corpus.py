import os

import pytest

from tests.support.box import until
from tracer.corpus.declarations import declarations_in, limits_of
from tracer.corpus.scan import policy_for, reread, scan
from tracer.results import Category


def put(options, name, content, mode=0o755):
    path = os.path.join(options.tools, name.encode())
    with open(path, "w") as file:
        file.write(content)
    os.chmod(path, mode)
    return path


@pytest.mark.parametrize(
    ("content", "args"),
    [
        ("case $1 in --test) ;; esac", (b"--test",)),
        ("--test", (b"--test",)),
        ("--testing --test-all a--test", None),
        ("# meshtrace: --dry-run  # never writes\r\n--test", (b"--dry-run",)),
        ("# meshtrace:\n", None),
        ("#!/bin/sh\n  # TODO: add a --test\r\njob", None),
        ("job 'a # b' \"it's\";# no --test yet", None),
        (": <<'END'\nno --test yet\nEND\njob", None),
        (": '\nno --test yet\n'\njob", None),
        ('[ $# = 1 ] && [ "${1#x}" = --test ] # a remark', (b"--test",)),
        ("echo ' # ' \\# ; [ $1 = --test ]", (b"--test",)),
        ("case $1 in\n/*) ;;\n--test) ;;\n*/) ;; esac", (b"--test",)),
        ('#!/usr/bin/env python3\n"""A job.\n\nNo --test yet."""\njob()#--test', None),
        ('#!/usr/bin/python3\nA = """\n"""\nif "--test" in argv: """b"""', (b"--test",)),
        ("#!/usr/bin/env node\n// --test\n/*\n --test */ job()", None),
        ("#!/usr/bin/env node\nget('http://a', argv.includes('--test'))", (b"--test",)),
        ("#!/usr/bin/perl\njob();\n\n=pod\n\n--test\n\n=cut\n", None),
        ("\x7fELF\0 # --test", (b"--test",)),
        ('echo "# meshtrace: --dry-run"', None),
    ],
)
def test_what_counts_as_a_test(options_with, content, args):
    options = options_with()
    put(options, "mesh-a", content)
    script = scan(options).scripts.get(b"mesh-a")
    assert (script and script.args) == args


def test_what_is_left_out(options_with):
    options = options_with('skip = ["mesh-skip*"]')
    for name in ("mesh-a", "mesh-a~", "mesh-a.bak", "mesh-a.tmp.12", "mesh-skipped", "other"):
        put(options, name, "--test")
    put(options, "mesh-plain", "--test", 0o644)
    os.symlink(b"other", options.tools + b"/mesh-link")
    os.symlink(b"absent", options.tools + b"/mesh-broken")
    os.mkfifo(options.tools + b"/mesh-pipe", 0o755)
    corpus = scan(options)
    assert list(corpus.scripts) == [b"mesh-a", b"mesh-link"]
    assert len(corpus.omitted) == 7


def test_tool_that_loses_its_test_during_a_pass_is_not_run(options_with):
    options = options_with()
    put(options, "mesh-a", "--test")
    script = scan(options).scripts[b"mesh-a"]
    put(options, "mesh-a", "do the real job")
    assert "no test" in reread(script, options, {})[1]


@pytest.mark.parametrize(
    ("path", "rule"),
    [
        ("chat.log", Category.LOG),
        ("log-attest.log", Category.LOG),
        ("test-forgery.log", Category.LOG),
        (".hidden", Category.FILE),
        ("guardian-test.log", Category.SINK),
        ("Dry_Run/x", Category.SINK),
        ("x.pid", Category.SCRATCH),
        ("__pycache__/x.pyc", Category.SCRATCH),
        ("a.lock", Category.DECLARED),
        ("b.lock", Category.DECLARED),
        ("c d.lock", Category.DECLARED),
        ("cache/declared", Category.CONFIG),
    ],
)
def test_first_rule_that_fits_decides(options_with, tmp_path, path, rule):
    options = options_with('exempt = ["cache/*"]', {"HOME": str(tmp_path)})
    header = (
        "# reflex-state: ~/mesh/a.lock\r\n"
        "  # doctor-artifact: ${MESH_HOME:-$HOME/.mesh}/b.lock 3600\n"
        '# reflex-state: "c d.lock" it\'s a remark\n'
        "# reflex-state: cache/declared\n"
    )
    put(options, "mesh-test-forgery", header)
    policy = policy_for(options, scan(options))
    assert policy.category(bytes(tmp_path / "mesh" / path)) is rule


@pytest.mark.parametrize(
    ("code", "is_swept"),
    [
        ('exec "{home}/my lib/real" "$@"', True),
        (
            '# Also takes --test.\nset -eu\nexport A=1\nexec ~/"my lib"/real "$@" 2>&1  # done\n',
            True,
        ),
        ('"$HOME/my lib/real" "${{@}}"', True),
        ('exec "$(dirname "$0")/other" "$@"', True),
        ('exec "${{0%/*}}/other" \\\n  "$@"', True),
        ('exec other "$@"', True),
        ('cd "$(dirname "$(readlink -f "$0")")" && exec ./other "$@"', True),
        ('D="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"\nexec "$D/other" "$@"', True),
        ('R=${{LIB:-$HOME/my\\ lib}}; exec env A=1 python3 -u "$R/real" "$@"', True),
        ('exec mesh-inner "$@"', True),
        ("exec other", False),
        ('other() {{ job; }}\nother "$@"', False),
        ('exec other start "$@"', False),
        ('shift\nexec other "$@"', False),
        ('set -- start\nexec other "$@"', False),
        ('exec untested "$@"', False),
        ('exec absent "$@"', False),
        ('exec mesh-a "$@"', False),
        ('exec ./other "$@"', False),
        ('exec "$(cat ~/which)" "$@"', False),
        ('exec "$UNKNOWN/other" "$@"', False),
        ('T=untested\nif a; then T=other; fi\nexec $T "$@"', False),
        ('a && exec untested "$@"\nexec other "$@"', False),
        ('other "$@"\njob', False),
        ('job\n# exec other "$@"', False),
        ('exec python3 -c other "$@"', False),
        ('PATH=/elsewhere\nexec other "$@"', False),
    ],
)
def test_wrapper(options_with, tmp_path, code, is_swept):
    options = options_with(environment={"HOME": str(tmp_path)})
    (tmp_path / "my lib").mkdir()
    targets = [put(options, name, "--test") for name in ("other", "../my lib/real")]
    put(options, "untested", "job # --test")
    put(options, "mesh-inner", '#!/bin/sh\nexec other "$@"')
    put(options, "mesh-a", "#!/bin/bash\n" + code.format(home=tmp_path))
    before = scan(options).scripts.get(b"mesh-a")
    assert (before is not None) == is_swept
    if is_swept:
        for target in targets:
            put(options, os.fsdecode(target), "# meshtrace: -n")
        after = scan(options).scripts[b"mesh-a"]
        assert (before.args, after.args, after.digest != before.digest) == (
            (b"--test",),
            (b"-n",),
            True,
        )


def test_rules_and_durable_reach_the_policy(options_with, tmp_path):
    options = options_with('rules = "net"\ndurable = ["$MESH_HOME/a.lock", "*.pid"]')
    policy = policy_for(options, scan(options))
    assert (policy.rules, policy.durable) == ("net", (bytes(tmp_path / "mesh/a.lock"), b"*.pid"))


@pytest.mark.parametrize("edited", ["mesh-a", "target"])
def test_old_script_that_loses_its_test_during_a_pass_is_not_run(options_with, monkeypatch, edited):
    """The edit keeps the size and the mtime, so only the ctime shows it."""
    monkeypatch.setattr("tracer.corpus.scan._COARSEST_CTIME_NANOSECONDS", 0)
    options = options_with()
    target = os.fsdecode(put(options, "target", "#!/bin/sh\n[ $1 = --test ]"))
    put(options, "mesh-a", f'#!/bin/sh\nexec {target} "$@"')
    path = put(options, edited, "#!/bin/sh\n[ $1 = --test ]")
    script, before = scan(options).scripts[b"mesh-a"], os.stat(path)
    assert reread(script, options, {}) == (script, None)

    def edit():
        put(options, edited, "#!/bin/sh\n[ $1 = --real ]")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return os.stat(path).st_ctime_ns > before.st_ctime_ns

    until(edit, "the file clock to tick")
    assert "has changed since the pass began" in reread(script, options, {})[1]


@pytest.mark.parametrize(
    ("cadence", "minutes"),
    [
        ("* * * * *", 1),
        ("*/7 * * * *", 7),
        ("0,10 * * * *", 50),
        ("*/10 8-17 * * *", 14 * 60 + 10),
        ("41 4 * * * --sweep", 24 * 60),
        ("0 9 * * mon-fri", 3 * 24 * 60),
        ("0 0 31 * *", 61 * 24 * 60),
        ("0 0 1 * 1", 7 * 24 * 60),
        ("0 0 29 2 *", 1461 * 24 * 60),
        ("@hourly", 60),
        ("@reboot", None),
        ("0 0 30 2 *", None),
        ("*/0 * * * *", None),
        ("5m", None),
        ("", None),
    ],
)
def test_age_is_twice_the_longest_interval(cadence, minutes):
    content = f"#!/bin/sh\n# reflex-state: a\n# reflex-cadence: {cadence}\n".encode()
    ages, unreadable = limits_of(declarations_in(content, b"tool"))
    assert [age.seconds for age in ages] == ([2 * 60 * minutes] if minutes else [])
    assert [each.line for each in unreadable] == ([] if minutes else [3])
