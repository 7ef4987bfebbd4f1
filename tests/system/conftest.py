import signal
import subprocess

import pytest

from tests.kernels.qemu import choose_machine
from tests.support.world import CHECKOUT
from tests.system.guest import Guest
from tests.system.image import build_debian

# The demo's tools, and a real service, which mesh-guardian's test waits for.
_MESH = """set -e
install -D -t ~/.local/bin demo/tools/*
mkdir ~/.mesh
cd ~/.mesh
for log in chat guardian heartbeat voice; do echo started >$log.log; done
echo 0 >.disk-state
printf 'alpha up\\nbeta down\\n' >peers.txt
sudo tee /etc/systemd/system/heartbeat.service <<END
[Service]
User=owner
ExecStart=sh -c 'while sleep 2; do echo beat >>$PWD/heartbeat.log; done'
[Install]
WantedBy=multi-user.target
END
sudo systemctl enable heartbeat
"""


@pytest.fixture(scope="session")
def debian():
    # Unwind on TERM as on Ctrl-C, so that no guest outlives us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return build_debian()


@pytest.fixture(scope="session")
def machine(debian):
    return choose_machine(debian)


@pytest.fixture(scope="session")
def checked_out(debian, machine, tmp_path_factory):
    """The disk of a machine that has a mesh and a checkout."""
    pack = "git ls-files -z --cached --others --exclude-standard | tar -c --null -T -"
    sources = subprocess.check_output(pack, shell=True, cwd=CHECKOUT)
    with Guest(debian, machine, tmp_path_factory.mktemp("checked-out")) as guest:
        guest.run("mkdir meshtrace && tar -xm -C meshtrace", input=sources)
        guest.run(_MESH)
        guest.shut_down()
    return guest.disk


@pytest.fixture(scope="session")
def installed(debian, machine, checked_out, tmp_path_factory):
    """That disk after `sudo make install`."""
    with Guest(debian, machine, tmp_path_factory.mktemp("installed"), checked_out) as guest:
        guest.run("sudo make install")
        guest.shut_down()
    return guest.disk


@pytest.fixture
def fresh(debian, machine, checked_out, tmp_path_factory):
    with Guest(debian, machine, tmp_path_factory.mktemp("fresh"), checked_out) as booted:
        yield booted


@pytest.fixture
def guest(debian, machine, installed, tmp_path_factory):
    with Guest(debian, machine, tmp_path_factory.mktemp("guest"), installed) as booted:
        yield booted
        print(booted.attempt("sudo journalctl -n 40 -u 'meshtrace*' -u cron").out)
