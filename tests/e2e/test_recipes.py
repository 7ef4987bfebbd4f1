"""The recipes in docs/ci.md, pasted into a fresh checkout by a user with sudo."""

import re

import pytest

from tests.support.box import finish
from tests.support.world import CHECKOUT, OWNER, mounted

_BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (CHECKOUT / "docs/ci.md").read_text(), re.M | re.S)
ONE_COMMAND, SCRIPTS = (code for language, code in _BLOCKS if language == "sh")
(CONFIG,) = (code for language, code in _BLOCKS if language == "toml")


@pytest.fixture
def paste(box):
    installed = box.folder("installed")
    (installed / "meshtrace").symlink_to(box.world.meshtrace)
    box.environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "TMPDIR": str(box.root)}
    with mounted("--bind", installed, "/usr/local/bin"):
        yield lambda code: finish(
            box.spawn("bash", "-ec", code, user=OWNER, cwd=box.folder("checkout"))
        )


def test_one_command(box, paste):
    box.write("checkout/Makefile", "all:\n\ttouch built\n")
    assert paste(ONE_COMMAND).code == 0
    box.write("checkout/Makefile", "all:\n\t+touch built\n")
    result = paste(ONE_COMMAND)
    assert (result.code, f"{box.root}/checkout/built" in result.out) == (1, True)


def test_folder_of_scripts(box, paste):
    box.write("checkout/dry-runs.toml", CONFIG)
    box.write("checkout/VERSION", "1\n")
    box.write("checkout/scripts/deploy.sh", "#!/bin/sh\ncat VERSION\n", 0o755)
    box.write("checkout/scripts/migrate.sh", "#!/bin/sh\ncat VERSION && exit 2\n", 0o755)
    box.write("checkout/scripts/release.sh", "#!/bin/sh\necho 2 > VERSION\n", 0o755)
    result = paste(SCRIPTS)
    assert (result.code, "2 clean" in result.out) == (0, True), result.out + result.err
    assert "skipped release.sh: no test" in result.out
    box.write("checkout/scripts/deploy.sh", "#!/bin/sh\ntouch deploy.lock\n", 0o755)
    assert paste(SCRIPTS).code == 1
