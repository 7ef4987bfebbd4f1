"""Root traces, the owner runs, and nobody else reads or steers."""

import os

import pytest

from tests.support.box import Box, finish
from tests.support.observing import judged, start_observer, stop_observer
from tests.support.world import EXTRA_GROUP, OWNER, STRANGER


def test_tools_run_as_their_owner_with_a_login_environment(box):
    box.tool(
        "mesh-a",
        'echo "$(id -un) $(id -Gn) $(nice) $HOME $USER $MESH_HOME $SET ${LEAK-} $(sudo -n id -u)"\n'
        'echo "${PATH%%:*}" $(readlink /proc/$$/fd/0) $(ls /proc/self/fd); echo > "$MESH_HOME/made"',
    )
    hook = ("--notify", 'cat > "$MESH_HOME/digest"', "--textfile", box.root / "m.prom")
    result = box.sweep(*box.config('env = {SET = "yes"}'), *hook, env={"LEAK": "root"})
    assert result.runs["mesh-a"]["output"].splitlines() == [
        f"{OWNER} {OWNER} {EXTRA_GROUP} 10 {box.owner.pw_dir} {OWNER} {box.mesh} yes  0",
        f"{box.bin} /dev/null 0 1 2 3",
    ]
    assert {path.lstat().st_uid for path in box.root.rglob("*")} == {box.owner.pw_uid}


def test_owner_is_whoever_called_sudo(box):
    sudo = box.spawn(
        "sudo", "-n", box.world.meshtrace, "run", "--watch", box.mesh, "--", "id", "-un", user=OWNER
    )
    assert finish(sudo).out.startswith(f"{OWNER}\n")


def test_other_users_cannot_read_the_store(box):
    box.forger("mesh-a")
    box.sweep(umask=0)
    assert {path.stat().st_mode & 0o077 for path in [box.state, *box.state.iterdir()]} == {0}
    result = box.meshtrace("status", user=STRANGER)
    assert (result.code, result.out) == (2, "")
    assert "Permission denied" in result.err


def private_folder(box, mode=0o700):
    """A watched folder's subfolder that only root can list. Each name in it has `secret`."""
    (vault := box.mesh / "vault").mkdir(mode)
    (vault / "secret-folder").mkdir()
    for name in ("secret.log", "secret-folder/secret-file", "secret.lock", "secret.tmp"):
        (vault / name).write_text("old\n")
    return vault


def everything_written(box, *results):
    files = [*box.state.iterdir(), *box.root.glob("out.*")]
    texts = [path.read_text("latin-1") for path in files if path.is_file()]
    return "".join([*texts, *(result.out + result.err for result in results)])


OUTLETS = ("--notify", 'cat > "$MESH_HOME/../out.digest"', "--textfile", "out.prom")
ON_A_PRIVATE_FOLDER = {
    "rename": ("mv vault moved", ["moved/(hidden)", "vault/(hidden)"]),
    "rename-twice": ("mv vault a; mv a moved", ["moved/(hidden)", "vault/(hidden)"]),
    "write-as-root": ("sudo -n bash -c 'echo >> vault/*.log'", ["vault/(hidden)"]),
    "lock-as-root": ("sudo -n bash -c 'echo >> vault/*.lock; echo >> vault/*.tmp'", []),
}


@pytest.mark.parametrize("contain", ["--contain", "--no-contain"])
@pytest.mark.parametrize("case", ON_A_PRIVATE_FOLDER)
def test_names_in_a_folder_of_roots_stay_hidden(box, backend, contain, case):
    code, forged = ON_A_PRIVATE_FOLDER[case]
    (box.mesh / "alias").symlink_to(private_folder(box))
    box.tool("mesh-a", f'cd "$MESH_HOME"; {code}')
    result = box.sweep(contain, "-v", *OUTLETS, backend=backend)
    found = {finding["path"] for finding in box.read("status")["findings"]}
    assert (result.code, found) == (bool(forged), {f"{box.mesh}/{name}" for name in forged})
    assert "secret" not in everything_written(box, result)


@pytest.mark.parametrize("mode", [0o711, 0o755])
def test_observer_keeps_no_name_from_a_folder_that_root_has_closed(box, mode):
    vault = private_folder(box, mode)
    box.tool("mesh-a", 'mv "$MESH_HOME/vault" "$MESH_HOME/moved"')
    observer = start_observer(box, *OUTLETS)
    vault.chmod(0o711)
    (vault / "secret.log").write_text("real\n")
    (vault / "secret-new.log").write_text("real\n")
    assert bytes(box.mesh / "moved/(hidden)") in judged(box, "mesh-a").forged()
    stop_observer(observer)
    assert "secret" not in everything_written(box)


@pytest.mark.parametrize(
    "name",
    [
        "mesh/.meshtrace-control",
        "state/meshtrace.db",
        "state/meshtrace.db-wal",
        "state/pass.lock",
        "m.prom",
        "page",
    ],
)
@pytest.mark.parametrize("exists", [True, False])
def test_planted_link_never_makes_root_write_elsewhere(box, name, exists):
    vault = box.root / "vault"
    vault.mkdir()
    if exists:
        (vault / "file").write_text("precious")
    box.tool("mesh-a")
    box.folder("state")
    (box.root / name).symlink_to(vault / "file")
    box.own(box.root / name)
    if name == "page":
        result = box.meshtrace("report", "-o", box.root / "page")
    else:
        result = box.sweep("--textfile", box.root / "m.prom")
    assert result.code in (0, 2)
    assert [path.read_text() for path in vault.iterdir()] == ["precious"] * exists


def test_linked_state_folder_is_not_handed_to_the_owner(box):
    vault = box.root / "vault"
    vault.mkdir()
    box.tool("mesh-a")
    box.state.symlink_to(vault)
    box.own(box.state)
    assert box.sweep().code == 2
    assert (vault.stat().st_uid, list(vault.iterdir())) == (0, [])


@pytest.mark.parametrize(
    "loosen", [lambda tool: tool.chmod(0o777), lambda tool: os.chown(tool, 1, 1)]
)
def test_root_does_not_run_what_another_can_write(world, loosen):
    with Box(world, "root") as box:
        box.tool("mesh-safe")
        loosen(box.tool("mesh-loose", 'touch "$BOX/ran"'))
        for words in ([], ["--user", "root", "--guard-root"]):
            runs = box.sweep(*words).runs
            assert (runs["mesh-safe"]["verdict"], runs["mesh-loose"]["reason"]) == (
                "clean",
                "unrunnable",
            )
        assert "another user can change" in box.meshtrace("sweep", "--list").out
        assert not (box.root / "ran").exists()
        assert box.sweep("--user", "root").runs["mesh-loose"]["verdict"] == "clean"
