import signal
import subprocess

import pytest

from tests.kernels.qemu import choose_machine
from tests.support.world import CHECKOUT
from tests.system.guest import Guest
from tests.system.image import RELEASES, build_debian, installed_disk

# A checkout from stdin, the demo's tools, and a real service, which mesh-guardian's test waits for.
_MESH = """set -e
mkdir meshtrace
cd meshtrace
tar -xm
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
sudo systemctl enable --now heartbeat
sync
"""


@pytest.fixture(scope="session", params=RELEASES)
def debian(request):
    # Unwind on TERM as on Ctrl-C, so that no guest outlives us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return build_debian(request.param)


@pytest.fixture(scope="session")
def machine(debian):
    return choose_machine(debian)


@pytest.fixture(scope="session")
def sources():
    """The checkout as a tar, with its uncommitted changes."""
    pack = "git ls-files -z --cached --others --exclude-standard | tar -c --null -T -"
    return subprocess.check_output(pack, shell=True, cwd=CHECKOUT)


@pytest.fixture(scope="session")
def installed(debian, sources):
    with installed_disk(debian, sources) as disk:
        yield disk


@pytest.fixture
def fresh(debian, machine, sources, tmp_path_factory):
    """A machine with a mesh and a checkout."""
    with Guest(debian, machine, tmp_path_factory.mktemp("fresh"), debian.disk) as booted:
        booted.run(_MESH, input=sources)
        yield booted


@pytest.fixture
def guest(debian, machine, sources, installed, tmp_path_factory):
    """The same after `sudo make install`."""
    with Guest(debian, machine, tmp_path_factory.mktemp("guest"), installed) as booted:
        booted.run(_MESH, input=sources)
        yield booted
        print(booted.attempt("sudo journalctl -n 40 -u 'meshtrace*' -u cron").out)
