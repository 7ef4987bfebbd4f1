"""The manual's recipes and the program's own advice, pasted by a user with sudo."""

import os
import re
import shutil
from itertools import takewhile

import pytest
import yaml

from tests.support.box import finish
from tests.support.manual import code_blocks, meshtrace_commands, system_config, tutorial_steps
from tests.support.observing import start_observer, stop_observer
from tests.support.world import CHECKOUT, OWNER, mounted

ONE_COMMAND, EXPLAIN, ONE_SCRIPT, GIT_HOOK, SCRIPTS = code_blocks("ci.md", "sh")
# The first is pre-commit's config, which test_check.py installs.
_, WORKFLOW = code_blocks("ci.md", "yaml")
(CONFIG,) = code_blocks("ci.md", "toml")
(WATCHDOG,) = (code for code in code_blocks("protect.md", "sh") if "restart_service" in code)


@pytest.fixture
def paste(box):
    """Runs shell code as the owner, with meshtrace installed and an empty home and /var/lib."""
    installed = box.folder("installed")
    (installed / "meshtrace").symlink_to(box.world.meshtrace)
    box.environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "TMPDIR": str(box.root)}
    box.environment |= {"HOME": str(box.folder("home"))}
    with (
        mounted("--bind", installed, "/usr/local/bin"),
        mounted("--bind", box.folder("home"), box.owner.pw_dir),
        mounted("-t", "tmpfs", "-o", "mode=755", "state", "/var/lib"),
        system_config(box, f'contain = true\ncopy_dir = "{box.world.copies}"\n'),
    ):
        yield lambda code: finish(
            box.spawn("bash", "-ec", code, user=OWNER, cwd=box.folder("checkout"))
        )


@pytest.fixture
def mesh(box, paste):
    """The owner's default folders, with a tool that forges."""
    box.environment["HOME"] = box.owner.pw_dir
    box.bin, box.mesh = box.folder("home/.local/bin"), box.folder("home/.mesh")
    box.forger("mesh-a")
    return box.mesh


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
    assert not changed or f"  {changed}\n" in result.out
    assert (box.root / "checkout/tests/case.py").exists()


@pytest.mark.parametrize(("step", "status"), [("true", 0), ("date >> ~/.mesh/chat.log", 1)])
@pytest.mark.parametrize("recipe", ["script", "hook", "workflow"])
def test_check_on_a_machine_without_a_mesh(box, paste, recipe, step, status):
    box.write("checkout/scripts/mesh-heartbeat", f'#!/bin/sh\n[ "$1" = --test ] && {step}\n', 0o755)
    box.write("checkout/scripts/README")
    settings = "-c user.name=A -c user.email=a@example.org"
    code = {
        "script": ONE_SCRIPT,
        "hook": f"git init -q; {GIT_HOOK}git add .; git {settings} commit -m a 2>&1",
        # The steps before it set up the runner.
        "workflow": yaml.safe_load(WORKFLOW)["jobs"]["check"]["steps"][-1]["run"],
    }
    result = paste(code[recipe])
    assert (result.code, "Checked 1 script" in result.out) == (status, True), (
        result.out + result.err
    )
    assert list((box.root / "home").iterdir()) == []


@pytest.mark.parametrize("recipe", ["script", "command", "explain", "workflow"])
def test_dry_run_that_must_not_touch_home(box, paste, recipe):
    code = {
        "script": ONE_SCRIPT.replace("mesh-heartbeat", "install.sh"),
        "command": ONE_COMMAND,
        "explain": EXPLAIN,
        "workflow": yaml.safe_load(WORKFLOW)["jobs"]["check"]["steps"][-2]["run"],
    }
    profile = box.write("home/.profile", "old\n")
    box.write("checkout/Makefile", "install:\n\t+scripts/install.sh\n")
    for step, status in (("mkdir ~/.cache; date > ~/.cache/a", 0), ("echo new >> ~/.profile", 1)):
        script = f"#!/bin/sh\n# meshtrace: --dry-run\n{step}\n"
        box.write("checkout/scripts/install.sh", script, 0o755)
        result = paste(code[recipe])
        assert (result.code, "~/.profile" in result.out) == (status, bool(status)), (
            result.out + result.err
        )
    assert (list(profile.parent.iterdir()), profile.read_text()) == ([profile], "old\n")


def test_tutorial_up_to_the_schedule(box, paste):
    """`make test-system` follows the rest, which needs systemd."""
    home = box.environment["HOME"] = box.owner.pw_dir
    steps = list(takewhile(lambda step: "install" not in step[0], tutorial_steps(home)))
    results = [paste(code) for code, _ in steps]
    for (_, shown), result in zip(steps, results, strict=True):
        assert [line for line in shown if line not in result.out] == [], result.out + result.err
    assert [result.code for result in results] == [0, 1, 1, 0, 0]
    assert (box.root / "home/.mesh/example.log").read_text() == "started\n"
    assert paste("~/.local/bin/mesh-example; grep -c awake ~/.mesh/example.log").out == "1\n"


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


def test_git_hook_recipe_keeps_a_hook_that_is_there(box, paste):
    hook = box.write("checkout/.git/hooks/pre-commit", "mine\n")
    result = paste(f"git init -q; {GIT_HOOK}")
    assert (result.code, hook.read_text()) == (1, "mine\n")


@pytest.mark.parametrize(
    ("option", "command"),
    [
        ("--exempt build", "mkdir lib/build"),
        ("--exempt '*.pyc'", "touch lib/a.pyc"),
        ("--ok-exit 1", "make -q"),
    ],
)
def test_options_for_any_command(box, paste, option, command):
    assert f"`{option}`" in (CHECKOUT / "docs/ci.md").read_text()
    box.write("checkout/Makefile", "all:\n\ttrue\n")
    box.write("checkout/lib/a.py")
    assert paste(ONE_COMMAND.replace("-- make -n", f"-- {command}")).code
    assert paste(ONE_COMMAND.replace("-- make -n", f"{option} -- {command}")).code == 0


# These change the machine, or run until they are stopped. `make test-system` has them.
_NOT_RUN = re.compile(
    r"meshtrace (install|uninstall|observe(?!.* 1s)|--install|COMMAND|protect( --)?$)|[{]"
)
_PLACEHOLDERS = {
    r"TOOL(\.\.\.)?": "mesh-heartbeat",
    r"blame FILE": "blame chat.log",
    r"(PATH|FILE)(\.\.\.)?": "./mesh-heartbeat",
    r"FOLDER|/srv/data": "~/.local/bin",
    r"\bS\b": "2",
}


def test_every_command_that_is_shown_or_advised_runs(box, paste, mesh):
    for name in ("heartbeat", "guardian", "backup", "voice-say"):
        box.tool(f"mesh-{name}", "# doctor-artifact: chat.log 15m\ndate >> ~/.mesh/chat.log")
    box.write(box.bin / "hourly-tests", "#!/bin/sh\n", 0o755)
    box.environment["PATH"] += f":{box.bin}"
    for name in ("chat.log", "chat.log.1", "heartbeat.log"):
        box.write(mesh / name, "old\n")
    for name in ("mesh-heartbeat", "deploy.sh", "scripts/deploy.sh"):
        box.write(f"checkout/{name}", "#!/bin/sh\n: --test\n", 0o755)
    box.write("checkout/Makefile", "all:\n\ttrue\n")
    metrics = "/var/lib/prometheus/node-exporter"
    paste(f"sudo install -d -o {OWNER} {metrics}; git init -q; git add .; sudo meshtrace sweep")
    commands = [each for each in meshtrace_commands() if not _NOT_RUN.search(each)]
    assert len(commands) > 50
    failed = {}
    for command in commands:
        for placeholder, word in _PLACEHOLDERS.items():
            command = re.sub(placeholder, word, command)
        result = paste(command)
        # In prose, `meshtrace sweep` is the command's name.
        if command.startswith("meshtrace sweep") and "needs root" in result.err:
            result = paste(f"sudo {command}")
        # 2 with no error is an answer: `unknown`, or a `doctor` without root.
        if result.code not in (0, 1, 2) or "meshtrace: " in result.err:
            failed[command] = result.code, result.err
    assert failed == {}
    assert "meshtrace_findings_open" in paste(f"cat {metrics}/meshtrace.prom").out


def test_commands_that_status_and_dump_print_lead_to_a_closed_finding(box, paste, mesh):
    paste("sudo meshtrace sweep")
    (repeat,) = re.findall(r"Repeat: (.*)", paste("meshtrace dump mesh-a").out)
    assert "forgery mesh-a" in paste(repeat).out
    status = paste("meshtrace status").out
    assert "To fix" in paste(re.search(r"sudo meshtrace explain .*", status)[0]).out
    box.tool("mesh-a")
    assert "closed 1 finding" in paste(re.search(r"sudo .*--open.*", status)[0]).out
    assert not (mesh / "chat.log").exists()


@pytest.mark.parametrize("before", ["", 'exempt = ["a"]\n[tool.mesh-a]\naccept = []\n[tool.b]\n'])
@pytest.mark.parametrize("key", ["accept", "exempt"])
def test_config_lines_of_dump_work_in_a_config_with_and_without_those_keys(box, before, key):
    box.forger("mesh-a")
    box.sweep(*(config := box.config(before)))
    text = box.meshtrace("dump", "mesh-a", *config).out
    where, lines = re.search(rf"  If (.*)\n((?:    \[.*\n)?    {key} = .*\n)", text).groups()
    if "at the end" in where:
        after = before + lines
    elif "at its top" in where:
        after = lines + re.sub(r"exempt = .*", "", before)
    else:
        assert "under [tool.mesh-a]" in where
        after = re.sub(r"accept = .*\n", lambda _: lines, before)
    result = box.sweep(*box.config(after))
    assert result.code == 0, result.err


def test_sample_config(box):
    (sample,) = code_blocks("config.md", "toml")
    backup = '#!/bin/sh\n[ "$1$MESH_NODE" = --dry-runattic ] && cd "$MESH_HOME" || exit 1\n'
    box.write(box.bin / "mesh-backup", backup + "touch backup.log cache/a; exit 3\n", 0o755)
    box.forger("mesh-firmware-a")
    box.folder("mesh/cache")
    result = box.sweep(*box.config(sample))
    assert (result.code, list(result.runs)) == (0, ["mesh-backup"]), result.err
    run = result.runs["mesh-backup"]
    assert run["shortfall"] is None and any(write["accepted"] for write in run["writes"])


@pytest.mark.parametrize("fault", ["not on PATH", "damaged store"])
def test_watchdog_goes_by_the_mtime_when_meshtrace_fails(box, paste, mesh, fault):
    fresh, old = box.write(mesh / "fresh.log"), box.write(mesh / "old.log")
    os.utime(old, (1e9, 1e9))
    box.write("state/meshtrace.db", "not a database\n" * 100)
    setting = "PATH=/usr/bin" if fault == "not on PATH" else f"export MESHTRACE_STATE={box.state}"
    start = f"{setting}; restart_service() {{ echo restarted; }}"
    answers = [paste(f"{start}; log={log}; {WATCHDOG}").out for log in (fresh, old, "missing")]
    assert answers == ["", "restarted\n", "restarted\n"]


def test_store_is_restored_from_each_documented_backup_or_started_again(box):
    def accused():
        return [finding["tool"] for finding in box.read("status")["findings"]]

    box.forger("mesh-a")
    box.sweep()
    store = box.state / "meshtrace.db"
    shutil.copy(store, box.root / "copied")
    observer = start_observer(box)
    assert finish(box.spawn("sqlite3", store, ".backup live", user=OWNER)).code == 0
    stop_observer(observer)
    for backup in ("copied", "live"):
        store.write_text("not a database\n" * 100)
        assert "damaged" in box.meshtrace("status").err
        store.write_bytes((box.root / backup).read_bytes())
        assert accused() == ["mesh-a"]
    box.state.rename(box.root / "aside")
    assert (box.sweep().code, accused()) == (1, ["mesh-a"])


def test_a_short_run_of_the_observer_ends_the_warning_that_it_is_down(box):
    box.tool("mesh-a")
    observer = start_observer(box)
    observer.kill()
    finish(observer)
    assert "go unjudged" in box.meshtrace("status").out
    assert box.meshtrace("observe", "--for", "1s").code == 0
    assert "go unjudged" not in box.meshtrace("status").out
