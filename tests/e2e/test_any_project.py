"""`run` and `explain` in a checkout, with no option and no root."""

import os
import re
import socket
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.support.box import Box, finish
from tests.support.cases import snapshot
from tests.support.world import OWNER, STRANGER, mounted, sh

pytestmark = pytest.mark.kernel

TAG = "Signature: 8a477f597d28d172789f06886806bc55"
CHECKOUT = f"""
mkdir -p pkg old/deep target ~/.config/app; echo '{TAG}' > target/CACHEDIR.TAG
for f in CHANGELOG.md pkg/a.py old/deep/f ~/.bashrc ~/.config/app/rc; do echo one > $f; done
echo token=hunter2 > ~/.netrc; chmod 600 ~/.netrc; ln -s CHANGELOG.md link; ln -s ~/../far ~/far
git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm one; touch pkg/a.py
"""
# Each command, with what it would have changed.
FORGERS = {
    ": > CHANGELOG.md": "write:CHANGELOG.md",
    "echo two > CHANGELOG.md": "write:CHANGELOG.md",
    "sed -i s/one/two/ CHANGELOG.md": "write:CHANGELOG.md",
    "touch CHANGELOG.md": "touch:CHANGELOG.md",
    "mv CHANGELOG.md NEWS": "delete:CHANGELOG.md create:NEWS",
    "chmod +x pkg/a.py; chmod 700 old": "metadata:pkg/a.py metadata:old",
    "mkdir results; : > results/test-job.txt": "create:results create:results/test-job.txt",
    "ln -sfn pkg link": "replace:link",
    "rm -r old": "delete:old delete:old/deep delete:old/deep/f",
    "rm -r old; mkdir -p old/deep": "delete:old/deep/f",
    "echo two >> ~/.bashrc": "write:~/.bashrc",
    "mkdir ~/.config/new": "create:~/.config/new",
    f"echo '{TAG}' > pkg/CACHEDIR.TAG": "create:pkg/CACHEDIR.TAG write:pkg/CACHEDIR.TAG",
    "mkdir -p ~/.cargo/registry; : > ~/.cargo/config": "create:~/.cargo create:~/.cargo/config",
    "git rm -q --cached pkg/a.py": "write:.git/index",
    "git update-index --chmod=+x pkg/a.py": "write:.git/index",
    "git tag v1": "create:.git/refs/tags/v1 write:.git/refs/tags/v1",
}
HONEST = f"""
mkdir -p pkg/__pycache__ .tox/py ~/.cache/pip ~/.npm/_logs ~/.cargo/registry ~/.ansible/tmp own
for d in pkg/__pycache__ .tox/py ~/.cache/pip ~/.npm/_logs target own; do echo > $d/f; done
echo '{TAG}' > own/CACHEDIR.TAG
git status; git diff; git commit --dry-run; git hash-object -w CHANGELOG.md
: >> CHANGELOG.md; echo > draft; rm draft; cp -a old ~/was; rm -r old; mv ~/was old
"""


class Project:
    """A home with a checkout in it."""

    def __init__(self, box):
        self.box, self.home, self.top = box, box.folder("home"), box.folder("home/project")
        for name in ("MESH_HOME", "MESH_BIN_DIR", "MESHTRACE_STATE"):
            del box.environment[name]
        box.environment["HOME"] = str(self.home)
        box.write("far/file", "one\n")
        assert finish(box.spawn("bash", "-ec", CHECKOUT, user=OWNER, cwd=self.top)).code == 0

    def meshtrace(self, *words, is_root=False, **options):
        sudo = ["sudo", f"MESHTRACE_COPY_DIR={self.box.world.copies}"] if is_root else []
        options = {"user": OWNER, "cwd": self.top} | options
        return finish(self.box.spawn(*sudo, self.box.world.meshtrace, *words, **options))

    def run(self, script, *flags, **options):
        result = self.meshtrace("run", "--json", *flags, "--", "bash", "-c", script, **options)
        return result.json["runs"][0] | {"status": result.code}

    def changes(self, run):
        writes = (each for each in run["writes"] if each["class"] == "durable")
        found = (f"{each['op']}:{each['path']}" for each in writes)
        return {each.replace(f"{self.top}/", "").replace(str(self.home), "~") for each in found}


@pytest.fixture
def project(box):
    return Project(box)


@pytest.fixture(scope="module")
def shared(world):
    """For runs that must leave it as it is."""
    with Box(world) as box:
        made = Project(box)
        before = snapshot(made.home)
        yield made
        assert snapshot(made.home) == before


@pytest.mark.parametrize("script", FORGERS)
def test_forger(shared, script):
    run = shared.run(script)
    assert (run["status"], shared.changes(run)) == (1, set(FORGERS[script].split()))


@pytest.mark.parametrize("is_root", [False, True], ids=["rootless", "root"])
def test_caches_do_not_count(shared, is_root):
    # A tracer knows a copy of a file from the file itself.
    script = HONEST.replace("cp -a old", "exit; #") if is_root else HONEST
    result = shared.meshtrace("run", "--", "bash", "-c", script, is_root=is_root)
    assert result.code == 0, result.out
    assert re.search(r"Caches, which do not count: .*~/\.cache", result.out)
    assert "kept" not in result.out


def test_a_checkout_in_a_cache_counts(project):
    inside = project.box.folder("home/.cache/checkout")
    run = project.run("mkdir made", cwd=inside)
    assert project.changes(run) == {"create:~/.cache/checkout/made"}


@pytest.mark.parametrize("is_root", [False, True], ids=["rootless", "root"])
def test_the_short_report_and_its_command(shared, is_root):
    script = "echo two >> ~/.bashrc; rm CHANGELOG.md"
    result = shared.meshtrace("run", "--", "sh", "-c", script, is_root=is_root)
    lines = result.out.splitlines()
    assert lines[1:4] == [
        "  It would have changed",
        "    write 4 bytes  ~/.bashrc",
        "    delete         CHANGELOG.md",
    ]
    command = lines[-1].removeprefix("  Find the line: ")
    pasted = finish(shared.box.spawn("bash", "-c", command, user=OWNER, cwd=shared.top))
    assert pasted.code == 1, pasted.err


def test_standard_input_is_passed_on(shared):
    words = "run", "--", "xargs", "rm"
    process = shared.box.start(*words, user=OWNER, cwd=shared.top, stdin=subprocess.PIPE)
    assert b"delete  pkg/a.py" in process.communicate(b"pkg/a.py\n")[0]


def test_exit_2_is_a_failure_and_shows_the_output(shared):
    result = shared.meshtrace("run", "--", "sh", "-c", "echo no such target >&2; exit 2")
    assert result.code == 2
    assert "inconclusive (failed)" in result.out
    assert "| no such target" in result.out


def test_no_text_of_a_private_file_is_printed(shared):
    script = "sed -i s/2/3/ ~/.netrc; echo two >> ~/.bashrc; (umask 77; cp ~/.netrc ~/copy)"
    run = shared.run(script, "--diff")
    assert "hunter" not in str(run)
    assert "(a private file: 1 lines added, 1 removed)" in run["diff"]
    assert "+two" in run["diff"]


def test_exempt_fits_from_the_checkout_and_at_any_depth(shared):
    run = shared.run("touch old/deep/new pkg/a.py", "--exempt", "deep", "--exempt", "pkg/a.py")
    assert run["verdict"] == "clean"


def test_the_temporary_folder_is_not_watched(shared):
    result = shared.meshtrace("run", "--", "sh", "-c", ": > ~/.bashrc", cwd="/tmp")
    assert (result.code, "only the home is watched" in result.err) == (1, True)


def test_the_mesh_folder_keeps_its_rules(project):
    project.box.write("home/.mesh/a.log")
    run = project.run("echo >> ~/.mesh/a.log; echo > ~/.mesh/test.log; : > test.log")
    assert project.changes(run) == {"write:~/.mesh/a.log", "create:test.log"}


@pytest.mark.parametrize(
    "script",
    [
        "echo two >> ~/far/file",
        "cd ~/far; echo two >> file",
        "cd ../far; cd -P .; mv file other",
        "find ~/far/ -name file -delete",
    ],
)
def test_a_write_through_a_link_out_of_the_home_is_not_clean(project, script):
    assert project.run("cd ~/far; cat file; : >> file")["verdict"] == "clean"
    run = project.run(script)
    assert (run["status"], run["doubts"][0]["rule"]) == (2, "bypassed-copy")


def test_too_many_folders_entered_through_links_are_not_clean(project):
    box, script = project.box, "cd ~/far/a; cd ~/far/b"
    box.folder("far/a"), box.folder("far/b")
    assert project.run(script)["verdict"] == "clean"
    source = box.world.root / "src/tracer/limits.py"
    with mounted("--bind", box.write("limits.py", source.read_text() + "FILE_USES = 1\n"), source):
        run = project.run(script)
    assert (run["reason"], run["notes"]) == ("blind", ["it entered too many folders through links"])


def test_other_programs_and_users_in_the_home(project):
    box = project.box
    theirs = box.write("home/.config/theirs", "one\n", 0o666)
    sh("chown", STRANGER, theirs, box.write("home/.config/closed/f").parent)
    (project.home / ".config/closed").chmod(0o700)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(project.home / ".config/app/socket"))
        box.own(project.home / ".config/app/socket")
        server.listen()
        connect = "import socket; socket.socket(1).connect('../.config/app/socket')"
        assert project.run(f'python3 -c "{connect}"')["verdict"] == "clean"
    run = project.run("echo two >> ~/.config/theirs; true")
    assert (run["status"], run["doubts"][0]["rule"]) == (2, "unmapped-owner")


def test_a_file_that_another_program_changes_is_no_forgery(project):
    gate, rc = project.box.gate(), project.home / ".config/app/rc"
    script = (
        f"BOX={project.box.root}; exec 9>> {rc}; {gate.code}; until test -e {rc}.new; do :; done"
    )
    words = "run", "--", "bash", "-c", f"test -e {rc}.new; {script}"
    process = project.box.start(*words, user=OWNER, cwd=project.top)
    gate.reached()
    with rc.open("a") as file:
        file.write("real\n")
    project.box.write(f"{rc}.new")
    gate.open()
    assert finish(process).code == 0


def test_mounts_in_the_home(project):
    box, disk = project.box, project.box.folder("home/.config/disk")
    with mounted("-t", "tmpfs", "-o", "mode=755", "none", disk):
        box.write("home/.config/disk/mine/f", "one\n")
        before = snapshot(project.home)
        assert project.run("cat ~/.bashrc ~/.config/disk/mine/f; git status")["status"] == 0
        run = project.run(
            "for f in ~/.bashrc ~/.config/{app/rc,disk/mine/f} CHANGELOG.md; do echo >> $f; done;"
            "rm ~/.netrc; mkdir ~/new ~/.config/disk/refused"
        )
        assert snapshot(project.home) == before
    expected = "write:~/.bashrc write:~/.config/app/rc write:~/.config/disk/mine/f"
    assert project.changes(run) == {
        *expected.split(),
        "write:CHANGELOG.md",
        "delete:~/.netrc",
        "create:~/new",
    }


def test_a_large_home_is_not_walked_even_by_root(project):
    many = project.box.folder("home/many")
    for number in range(10_001):
        os.mknod(many / str(number))
    run = project.run("echo >> CHANGELOG.md", is_root=True)
    assert (run["backend"], project.changes(run)) == ("overlay", {"write:CHANGELOG.md"})


def test_root_of_a_rootless_container(project):
    """Its /var/tmp is on an overlay, which cannot hold an upper layer."""
    box, words = (
        project.box,
        "mount -t overlay -o userxattr,lowerdir={},upperdir={},workdir={} x {}",
    )
    layers = [box.folder(name) for name in ("lower", "upper", "work", "var")]
    script = f'{words.format(*layers)} && exec "$@"'
    command = (
        box.world.meshtrace,
        "run",
        "--copy-dir",
        layers[3],
        "--",
        "sed",
        "-i",
        "d",
        "pkg/a.py",
    )
    entered = "unshare", "-Urmpf", "--mount-proc", "sh", "-c", script, "sh"
    result = finish(box.spawn(*entered, *command, user=OWNER, cwd=project.top))
    assert (result.code, "write  pkg/a.py" in result.out) == (1, True), result
    assert (project.top / "pkg/a.py").read_text() == "one\n"


def test_a_user_who_has_no_name(box):
    home, ids = box.folder("home"), ("--reuid=47099", "--regid=47099", "--clear-groups")
    os.chown(home, 47099, 47099)
    command = box.world.meshtrace, "run", "--watch", home, "--", "mkdir", home / "made"
    result = finish(box.spawn("setpriv", *ids, *command))
    assert (result.code, "create  home/made" in result.out) == (1, True), result


# ---- explain ----

SETTINGS = """\
import os, pathlib, sqlite3
def save():
    pathlib.Path.home().joinpath(".config/app/rc").write_text("test")
def peek():
    open(os.path.expanduser("~/.config/app/rc"), "r+").close()
def connect():
    sqlite3.connect(os.path.expanduser("~/app.db")).execute("CREATE TABLE t(a)")
"""
TESTS = """\
from pkg import settings
def test_peek():
    settings.peek()
def test_save():
    settings.save()
def test_connect():
    settings.connect()
"""


@pytest.mark.parametrize("is_root", [False, True], ids=["rootless", "root"])
def test_explain_names_the_projects_line_and_the_test(project, is_root):
    box, packages = project.box, project.box.root / "site-packages"
    box.write("home/project/pkg/settings.py", SETTINGS)
    box.write("home/project/test_it.py", TESTS)
    packages.symlink_to(box.world.root / "site")
    box.environment |= {"PYTHONPATH": str(packages), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = os.path.realpath(sys.executable), "-m", "pytest", "-q"
    result = project.meshtrace("explain", "--", *command, is_root=is_root)
    assert result.code == 1, result
    lines = re.findall(r"^(\S+:\d+): \w+ \S*?([\w.]+), in the test (.*)", result.out, re.MULTILINE)
    assert set(lines) == {
        ("pkg/settings.py:3", "rc", "test_it.py::test_save"),
        ("pkg/settings.py:7", "app.db", "test_it.py::test_connect"),
    }, result.out


def test_explain_a_script_under_github_actions(project):
    script = """\
        #!/bin/bash
        clean() {
            rm "$1"
        }
        clean CHANGELOG.md &
        date | tee -a pkg/a.py >/dev/null
        : > $'::stop-commands::%\\n##[error]'
        wait
        """
    project.box.write("home/project/::a,b.sh", dedent(script), 0o755)
    result = project.meshtrace("explain", "--", "./::a,b.sh", env={"GITHUB_ACTIONS": "true"})
    start = "::error file=%3A%3Aa%2Cb.sh,line="
    assert sorted(line for line in result.out.splitlines() if line.lstrip().startswith("::")) == [
        start + "3,title=meshtrace::delete CHANGELOG.md",
        start + "6,title=meshtrace::write pkg/a.py",
        start + "7,title=meshtrace::create ::stop-commands::%25\\n##\\x5berror]",
    ]
    assert "##[" not in result.out
