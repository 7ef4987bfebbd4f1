"""The tutorial and the recipes in docs/ci.md, pasted by a user with sudo."""

import re
from itertools import takewhile

import pytest
import yaml

from tests.support.box import finish
from tests.support.manual import tutorial_steps
from tests.support.world import CHECKOUT, OWNER, mounted

_BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (CHECKOUT / "docs/ci.md").read_text(), re.M | re.S)
ONE_SCRIPT, GIT_HOOK, HOME_SCRIPT, HOME_COMMAND, ONE_COMMAND, SCRIPTS = (
    code for language, code in _BLOCKS if language == "sh"
)
# The first is pre-commit's config, which test_check.py installs.
_, WORKFLOW = (code for language, code in _BLOCKS if language == "yaml")
(CONFIG,) = (code for language, code in _BLOCKS if language == "toml")


@pytest.fixture
def paste(box):
    installed = box.folder("installed")
    (installed / "meshtrace").symlink_to(box.world.meshtrace)
    box.environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "TMPDIR": str(box.root)}
    box.environment |= {"HOME": str(box.folder("home"))}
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


@pytest.mark.parametrize(("step", "status"), [("true", 0), ("date >> ~/.mesh/chat.log", 1)])
@pytest.mark.parametrize("recipe", ["script", "hook", "workflow"])
def test_check_on_a_machine_without_a_mesh(box, paste, recipe, step, status):
    box.write("checkout/scripts/mesh-heartbeat", f'#!/bin/sh\n[ "$1" = --test ] && {step}\n', 0o755)
    box.write("checkout/scripts/README")
    box.write("hooks/pre-commit", f"#!/bin/sh\n{GIT_HOOK}", 0o755)
    settings = f"-c user.name=A -c user.email=a@example.org -c core.hooksPath={box.root}/hooks"
    code = {
        "script": ONE_SCRIPT,
        "hook": f"git init -q; git add .; git {settings} commit -m a 2>&1",
        # The steps before it set up the runner.
        "workflow": yaml.safe_load(WORKFLOW)["jobs"]["check"]["steps"][-1]["run"],
    }
    result = paste(code[recipe])
    assert (result.code, "Checked 1 script" in result.out) == (status, True), (
        result.out + result.err
    )
    assert list((box.root / "home").iterdir()) == []


@pytest.mark.parametrize("recipe", [HOME_SCRIPT, HOME_COMMAND], ids=["script", "command"])
def test_dry_run_that_must_not_touch_home(box, paste, recipe):
    profile = box.write("home/.profile", "old\n")
    box.write("checkout/Makefile", "install:\n\t+scripts/install.sh\n")
    for step, status in (("mkdir ~/.cache; date > ~/.cache/a", 0), ("echo new >> ~/.profile", 1)):
        script = f"#!/bin/sh\n# meshtrace: --dry-run\n{step}\n"
        box.write("checkout/scripts/install.sh", script, 0o755)
        result = paste(recipe)
        assert (result.code, "+new" in result.out) == (status, bool(status)), (
            result.out + result.err
        )
    assert (list(profile.parent.iterdir()), profile.read_text()) == ([profile], "old\n")


def test_tutorial_up_to_the_schedule(box, paste):
    """`make test-system` follows the rest, which needs systemd."""
    home = box.environment["HOME"] = box.owner.pw_dir
    steps = list(takewhile(lambda step: "install" not in step[0], tutorial_steps(home)))
    with mounted("--bind", box.folder("home"), home), mounted("-t", "tmpfs", "state", "/var/lib"):
        results = [paste(code) for code, _ in steps]
    for (_, shown), result in zip(steps, results, strict=True):
        assert [line for line in shown if line not in result.out] == [], result.out + result.err
    assert [result.code for result in results] == [0, 1, 1, 0, 0]
    assert (box.root / "home/.mesh/example.log").read_text() == "started\n"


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
