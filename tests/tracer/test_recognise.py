"""Which execs the observer takes for dry runs, over a real tool folder."""

import os
import shutil

import pytest

from tracer.backends.execs import Started
from tracer.observe.tools import ToolIndex

CONFIG = '[tool.mesh-own]\nargs = ["sync", "-n"]\n[tool.mesh-real]\nargs = []\n'
FILES = {
    "bin/mesh-a": "#!/bin/bash\n: --test\n",
    "bin/mesh-fast": "#!/bin/bash\n# test-fast: yes\n: --test\n",
    "bin/mesh-header": "#!/bin/bash\n# meshtrace: --check\n# no --test here\n",
    "bin/mesh-own": "#!/bin/bash\n",
    "bin/mesh-real": "#!/bin/bash\n",
    "bin/mesh-binary": "\x7fELF\0 --test\0",
    "bin/mesh-wrapper": '#!/bin/sh\nexec "$(dirname "$0")/../lib/target" "$@"\n',
    "lib/target": "#!/bin/sh\n: --test --test-fast\n",
    "lib/multi": "#!/bin/sh\n: --test\n",
    "same/mesh-a": "#!/bin/bash\n: --test\n",
    "edited/mesh-a": "#!/bin/bash\n: --test more\n",
    "untested/mesh-a": "#!/bin/bash\n",
}
LINKS = {"link": "bin/mesh-a", "bin/mesh-one": "lib/multi", "bin/mesh-two": "lib/multi"}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def tools(options_with, tmp_path):
    for name, text in FILES.items():
        write(tmp_path / name, text)
    for name, target in LINKS.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    with (index := ToolIndex(options_with(CONFIG))).watching_edits():
        yield index


def recognised(tools, folder, command):
    """The tool's name, with `?` after a copy's. The exec is given as the kernel reports it."""
    argv = command.split()
    program = os.path.join(folder, argv[0]) if "/" in argv[0] else f"/usr/bin/{argv[0]}"
    if "/" in argv[0] and (folder / argv[0]).read_text().startswith("#!"):
        argv = ["/usr/bin/env", "bash", *argv]
    found = tools.recognise(Started(program.encode(), tuple(map(str.encode, argv)), bytes(folder)))
    return found and found.invocation.tool.decode() + "?" * (not found.is_the_tool)


@pytest.mark.parametrize(
    ("command", "tool"),
    [
        ("bin/mesh-a --test", "mesh-a"),
        ("./bin/../bin/mesh-a --test more", "mesh-a"),
        ("./link --test", "mesh-a"),
        ("bash bin/mesh-a --test", "mesh-a"),
        ("bash -x -euo pipefail link --test", "mesh-a"),
        ("bash mesh-a --test", "mesh-a"),
        ("python3 -u bin/mesh-a --test", "mesh-a"),
        ("bin/mesh-fast --test-fast", "mesh-fast"),
        ("bin/mesh-header --check", "mesh-header"),
        ("bin/mesh-own sync -n", "mesh-own"),
        ("bin/mesh-binary --test", "mesh-binary"),
        ("bin/mesh-wrapper --test-fast", "mesh-wrapper"),
        ("lib/target --test", "mesh-wrapper"),
        ("bin/mesh-two --test", "mesh-two"),
        ("same/mesh-a --test", "mesh-a"),
        ("edited/mesh-a --test", "mesh-a?"),
        ("untested/mesh-a --test", None),
        ("bin/mesh-a say --test", None),
        ("bin/mesh-a bin/mesh-a --test", None),
        ("bin/mesh-binary bin/mesh-binary --test", None),
        ("bin/mesh-a --test-fast", None),
        ("bin/mesh-header --test", None),
        ("bin/mesh-own sync", None),
        ("bin/mesh-real --test", None),
        ("cat bin/mesh-a --test", None),
        ("env cat bin/mesh-a --test", None),
        ("bash -n bin/mesh-a --test", None),
        ("bash -ce bin/mesh-a --test", None),
    ],
)
def test_exec(tools, tmp_path, command, tool):
    assert recognised(tools, tmp_path, command) == tool


def test_tools_are_followed_as_they_come_change_and_go(tools, tmp_path):
    write(tmp_path / "bin/mesh-new", "#!/bin/sh\n# meshtrace: --pretend\n")
    assert recognised(tools, tmp_path, "bin/mesh-new --pretend") == "mesh-new"
    assert tools.refresh()
    assert {b"--pretend", b"sync", b"--check", b"--test"} <= tools.words
    write(tmp_path / "bin/mesh-a", "#!/bin/bash\n: --tesx\n")
    assert recognised(tools, tmp_path, "bin/mesh-a --test") is None
    shutil.move(tmp_path / "bin/mesh-new", tmp_path / "lib")
    assert tools.refresh()
    assert b"--pretend" not in tools.words
    assert not tools.refresh()


@pytest.mark.parametrize("file", ["bin/mesh-a", "lib/multi"])
def test_edit_in_place_is_noticed_without_a_start(tools, tmp_path, monkeypatch, file):
    monkeypatch.setattr("tracer.observe.tools._POLL_SECONDS", 0)
    monkeypatch.setattr("tracer.observe.tools.FILE_TIME_TICK", 0)
    tools.refresh()
    (tmp_path / file).write_text("#!/bin/sh\n# meshtrace: --pretend\n")
    assert tools.refresh()
    assert b"--pretend" in tools.words
