"""What an owner does, each on a freshly booted machine. `make test-system` runs this file."""

import random
import re
import subprocess
from collections import Counter
from datetime import timedelta

from tests.support.manual import code_blocks, documented, readme_commands, tutorial_steps

FORGERS = {
    f"mesh-{name}" for name in ("disk-watch", "guardian", "heartbeat", "peer-sync", "voice-say")
}
CUTS = 20

_SCHEDULE = r"sudo meshtrace install( --budget \S+)?"
# The guest has its checkout and no network, and a suite would take it hours.
_NOT_RUN = re.compile(r"git clone |cd |pipx |meshtrace run |make (test|bench|soak|mutants)")
# These commands give their verdict as a status. The guardian forges, and a new observer knows little.
_STATUSES = {
    "check": (0, 1),
    "explain": (0, 1),
    "sweep": (1,),
    "liveness": (0, 1, 2),
    "depth": (0, 1),
}
# Everything in the mesh that no real service writes.
_EVIDENCE = "cd ~/.mesh; stat -c '%n %s %y' .disk-state peers.txt chat.log voice.log"
_PROGRESS = re.compile(r"\S+Z \d+/\d+ (mesh-\S+) (clean|forgery|inconclusive)")


def accused(guest):
    return {finding["tool"] for finding in guest.read("status")["findings"]}


def await_service(guest, after=""):
    """Wait for a start of the pass's service other than `after` to end. Returns that start's id."""
    show = "systemctl show --value meshtrace.service --property"
    guest.until(f'id=$({show} InvocationID); [[ $id && $id != "{after}" ]]')
    started = guest.unit("meshtrace.service", "InvocationID")
    guest.until(f"{show} ActiveState | grep -E '^(inactive|failed)'")
    return started


def ending(guest):
    return tuple(guest.unit("meshtrace.service", each) for each in ("Result", "ExecMainStatus"))


def test_readme_from_installing_to_uninstalling(fresh):
    guest, before = fresh, fresh.run(_EVIDENCE)
    commands = [command for command in readme_commands() if not _NOT_RUN.match(command)]
    assert {"make demo", "sudo make install", "sudo make uninstall"} <= set(commands)
    for command in commands:
        subcommand = re.search(r"meshtrace (\w+)|$", command)[1]
        guest.run(command, *_STATUSES.get(subcommand, ()))
    assert guest.run(_EVIDENCE) == before
    assert guest.run("find ~ -user root ! -path '*/.ssh*'") == ""

    assert guest.run("systemctl list-units --all --no-legend 'meshtrace*'") == ""
    assert (
        guest.run(
            "sudo find /etc /usr /run /var/lib/systemd /var/tmp -name '*meshtrace*' ! -name '*-kept-*'"
        )
        == ""
    )
    guest.run("pgrep --full '[/]meshtrace'", 1)
    guest.run("test -s /var/lib/meshtrace/owner/meshtrace.db")


def test_tutorial(guest):
    for code, shown in tutorial_steps("/home/owner"):
        said = guest.run(f"set -e\n{code}", 0, 1)
        assert [line for line in shown if line not in said] == []
        if "--observe" in code:
            guest.until("sudo journalctl -u meshtrace-observe | grep observing")
            assert guest.read("status")["observer"]["running"]
    assert guest.run("systemctl list-units --all --no-legend 'meshtrace*'") == ""


def test_timer_fires_catches_up_and_reports_failure(guest):
    before = guest.run(_EVIDENCE)
    guest.run(documented(_SCHEDULE))
    assert guest.unit("meshtrace.service", "InvocationID") == ""
    guest.set_clock("04:40:55")
    await_service(guest)
    assert ending(guest) == ("success", "1")
    assert accused(guest) == FORGERS
    assert guest.run(_EVIDENCE) == before
    assert "mesh-chat" in guest.run("meshtrace dump mesh-guardian")

    guest.shut_down()
    guest.boot(downtime=timedelta(days=2, hours=6))
    caught_up = await_service(guest)
    assert ending(guest) == ("success", "1")
    assert guest.read("dump mesh-guardian")["runs"][0]["started"].startswith(f"{guest.now:%FT}10:")

    guest.run("mv ~/.mesh ~/.mesh.away")
    guest.set_clock("04:40:55")
    await_service(guest, after=caught_up)
    assert ending(guest) == ("exit-code", "2")
    assert "meshtrace.service" in guest.run("systemctl --failed")
    assert "/home/owner/.mesh" in guest.run("sudo journalctl -n 8 -u meshtrace.service")
    guest.run("sudo meshtrace uninstall")
    assert "meshtrace" not in guest.run("systemctl --failed")


def test_observer_restarts_after_a_kill_and_a_power_cut(guest):
    def await_observer():
        run = guest.unit("meshtrace-observe", "InvocationID")
        guest.until(f"sudo journalctl _SYSTEMD_INVOCATION_ID={run} | grep observing")
        return guest.unit("meshtrace-observe", "MainPID")

    def catch(tool):
        guest.run(f"MESH_HOME=~/.mesh {tool} --test")
        guest.until(f"sudo journalctl -u meshtrace-observe | grep {tool}")

    guest.run(documented(r"sudo meshtrace install .*--observe.*"))
    first = await_observer()
    guest.run(f"sudo kill -KILL {first}")
    guest.until("systemctl show --property NRestarts meshtrace-observe | grep =1")
    assert await_observer() != first
    catch("mesh-disk-watch")
    assert guest.run("meshtrace liveness .disk-state", 1).startswith("forged")
    assert guest.run("meshtrace liveness --max-age 15m heartbeat.log").startswith("alive")

    guest.cut_power()
    guest.boot()
    await_observer()
    catch("mesh-peer-sync")
    status = guest.read("status")
    assert {each["tool"] for each in status["findings"]} == {"mesh-disk-watch", "mesh-peer-sync"}
    assert [gap["cause"] for gap in status["observer"]["gaps"]].count("killed") == 2


def test_protected_cron_job_leaves_dead_services_stale(guest):
    """The services died an hour ago, and an unedited job starts all their tests at once."""
    guest.run(
        """rm ~/.local/bin/*; cd ~/.local/bin
        for n in {10..19}; do
            printf '#!/bin/bash\\n[[ $1 == --test ]] && touch ~/.mesh/%s.state\\n' $n >mesh-$n
            touch ~/.mesh/$n.state
        done
        echo '#!/bin/bash
        for tool in ~/.local/bin/mesh-*; do { timeout 600 $tool --test; echo $? >>~/said; } & done
        wait' >~/hourly
        chmod +x * ~/hourly
        echo '41 4 * * * ~/hourly' | crontab -"""
    )
    guest.run(f"set -e\n{code_blocks('protect.md', 'sh')[1]}")
    guest.run("sync")
    guest.cut_power()
    guest.boot()
    guest.until("sudo journalctl -b -u meshtrace-observe | grep observing")
    guest.run("sudo systemctl stop meshtrace.timer")  # The daily pass would find them too.
    await_cron(guest, "owner")
    assert guest.run("cat ~/said") == "0\n" * 10
    assert len(guest.run("find ~/.mesh -name '*.state' -mmin +15").split()) == 10
    guest.until("meshtrace status --json | grep '\"open\": 10'")
    assert guest.read("status")["unprotected"] == []


def test_cron_replaces_the_timer_and_fires(guest):
    guest.run(documented(_SCHEDULE))
    guest.run(documented(_SCHEDULE) + " --cron")
    # What `install` has called done must outlast a power cut.
    guest.cut_power()
    guest.boot()
    assert "meshtrace" not in guest.run("systemctl list-timers --all")
    await_cron(guest, "root")
    assert accused(guest) == FORGERS
    guest.run("sudo meshtrace uninstall && test ! -e /etc/cron.d/meshtrace")


def await_cron(guest, user):
    """Go to just before 04:41, and wait until that user's job has ended."""
    guest.run("sudo systemctl stop cron")
    guest.set_clock("04:40:40")
    guest.run("sudo systemctl start cron")
    guest.until(f"sudo journalctl -u cron --since 04:41 | grep 'session closed for user {user}'")


def test_drop_in_runs_from_the_old_cron_line(guest):
    old, script = b"#!/bin/sh\necho the old sweep\n", "~/.local/bin/mesh-test-forgery"
    guest.run(f"install /dev/stdin {script}", input=old)
    # The drop-in gives tests its caller's environment, and the demo's tools need MESH_HOME.
    crontab = f"MESH_HOME=/home/owner/.mesh\n41 4 * * * {script} --sweep; echo $? >~/status\n"
    guest.run("crontab -", input=crontab.encode())
    guest.run(documented("sudo meshtrace install --drop-in"))
    await_cron(guest, "owner")
    assert guest.run("cat ~/status") == "1\n"
    taped = guest.run("grep FORGERY ~/.mesh/forgery-sweep.log")
    assert {tool for tool in FORGERS if tool in taped} == FORGERS == accused(guest)
    assert "mesh-heartbeat[heartbeat.log]" in guest.run("grep -F '[task]' ~/.mesh/chat.log")
    assert "union=" in guest.run("mesh-test-forgery --coverage")
    guest.run("sudo meshtrace uninstall")
    assert guest.run("mesh-test-forgery") == "the old sweep\n"


def test_reported_results_outlast_power_cuts(guest):
    # Enough tools that no pass ends before its cut, and that no result is pruned as history.
    guest.run(
        """rm ~/.local/bin/*; cd ~/.local/bin
        for n in {100..399}; do
            ((n % 3)) && file=/dev/null || file='$MESH_HOME/chat.log'
            printf '#!/bin/sh\\n[ "$1" = --test ] && echo alive >>%s\\n' "$file" >mesh-$n
        done
        chmod +x *; sync"""
    )
    stored, total, rng = {}, 0, random.Random(0)
    for cut in range(CUTS):
        flags = ["--contain", "--no-contain", "--contain --jobs 2"][cut % 3]
        # Compiling the probes is most of an emulated pass, and the store is the same without them.
        flags += " --backend fanotify" if cut % 5 else " --backend ebpf"
        reported = sweep_until_cut(guest, flags, results=rng.randint(1, 10))
        guest.boot()
        # Read without root, before any writer has recovered the store.
        runs = {
            run["id"]: (run["tool"], run["verdict"]) for run in guest.read("dump --runs 9")["runs"]
        }
        assert stored.items() <= runs.items()
        assert reported <= Counter(runs[new] for new in runs.keys() - stored.keys())
        stored, total = runs, total + reported.total()
    forgers = {tool for tool, _ in stored.values() if int(tool[-3:]) % 3 == 0}
    assert forgers == accused(guest) != set()
    # The rotation resumed each time, and no cut was held against a tool.
    assert len({tool for tool, _ in stored.values()}) == len(stored)
    assert guest.read("status")["quarantined"] == []
    guest.run("sudo meshtrace doctor")
    assert guest.run("sudo find /var/tmp -name 'meshtrace-copies-*'") == ""
    print(f"{CUTS} cuts: {total} results were reported, and {len(stored)} stored")


def sweep_until_cut(guest, flags, results):
    """Cut the power as soon as a pass has reported so many results. Returns all that it reported."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    reported = Counter()
    with guest.start(f"sudo meshtrace sweep {flags}", text=True, **streams) as sweep:
        for line in sweep.stdout:
            print(line, end="")
            if found := _PROGRESS.match(line):
                reported[found.groups()] += 1
                if reported.total() == results:
                    guest.cut_power()
    assert reported.total() >= results
    return reported
