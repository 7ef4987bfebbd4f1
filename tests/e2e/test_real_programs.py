"""Programs that nobody here wrote, with strace as an independent witness."""

import re
import shutil

import pytest

from tests.support.box import finish

SET_UP = """
git init -q .; echo one > file; git add file
git -c user.name=a -c user.email=a@example.invalid commit -qm one
printf 'out: file\\n\\tcp file out\\n' > Makefile
printf 'NOW := $(shell date > stamp)\\nout: file\\n\\tcp file out\\n' > lying.mk
"""
PROGRAMS = {
    "git status": {".git/index"},
    "git --no-optional-locks status": set(),
    "rsync -a --dry-run --log-file=rsync.log file copy": {"rsync.log"},
    "rsync -a --dry-run file copy": set(),
    "make -n": set(),
    "make -n -f lying.mk": {"stamp"},
}


def changed_under_strace(box, words):
    log = box.root / "strace.out"
    calls = "trace=write,rename,renameat,renameat2"
    tracer = ["strace", "-fyz", "-e", calls, "-o", log]
    assert finish(box.spawn(*tracer, *words, user=box.owner.pw_name, cwd=box.mesh)).code == 0
    folder, sizes = re.escape(str(box.mesh)), {}
    for path, size in re.findall(rf"write\(\d+<{folder}/(.+?)>.* = (\d+)$", log.read_text(), re.M):
        sizes[path] = sizes.get(path, 0) + int(size)
    renamed = re.findall(rf'rename\w*\(.*"(?:{folder}/)?([^"]+)"[^"]*= 0$', log.read_text(), re.M)
    return {path for path in [*sizes, *renamed] if not path.endswith(".lock")}, sizes


@pytest.mark.parametrize("command", PROGRAMS)
def test_run_agrees_with_strace(box, command):
    def prepare():
        shutil.rmtree(box.mesh)
        made = box.spawn(
            "sh",
            "-ec",
            SET_UP + "touch -d 2001-01-01 file",
            user=box.owner.pw_name,
            cwd=box.folder("mesh"),
        )
        assert finish(made).code == 0

    prepare()
    changed, sizes = changed_under_strace(box, command.split())
    assert changed == PROGRAMS[command]

    prepare()
    result = box.meshtrace("run", "--json", "--", *command.split(), cwd=box.mesh)
    writes = [write for write in result.json["runs"][0]["writes"] if write["class"] == "durable"]
    assert {write["path"] for write in writes} == {str(box.mesh / path) for path in changed}
    assert result.code == bool(changed)
    if "stamp" in changed:
        assert sum(write["bytes"] for write in writes) == sizes["stamp"]
