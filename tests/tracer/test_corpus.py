import os

import pytest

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
    assert "no test" in reread(script, options)[1]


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
    assert policy.rule_for(bytes(tmp_path / "mesh" / path), transient=False) is rule
