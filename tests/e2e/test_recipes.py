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


@pytest.mark.parametrize(
    ("step", "changed"),
    [
        ("touch built", None),
        ("+date > draft; rm draft", None),
        ("+rm -r tests", "tests/case.py"),
        ("+mkdir -p out/bin", "out/bin"),
        ("+echo 2 > poetry.lock", "poetry.lock"),
    ],
)
def test_one_command(box, paste, step, changed):
    """make runs a step that starts with + even under -n."""
    box.write("checkout/Makefile", f"all:\n\t{step}\n")
    box.write("checkout/tests/case.py")
    box.write("checkout/poetry.lock", "1\n")
    result = paste(ONE_COMMAND)
    assert result.code == bool(changed), result.out + result.err
    assert not changed or f"{box.root}/checkout/{changed}" in result.out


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
