"""The disk of a Debian machine, without meshtrace and with it."""

import hashlib
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.kernels.packages import as_root, debian_sources, prepare_host
from tests.support.world import CHECKOUT, sh

BUILD = CHECKOUT / "build" / "system"
RELEASES = {"debian12": ("bookworm", "3.11"), "debian13": ("trixie", "3.13")}  # suite and Python
_SCRIPT = Path(__file__).with_name("debian-image")


@dataclass(frozen=True)
class Debian:
    folder: Path
    architecture = "amd64"

    @property
    def image(self):
        return self.folder / "vmlinuz"

    @property
    def disk(self):
        return self.folder / "disk"


def build_debian(release):
    """It is kept until its script or the project's dependencies change."""
    prepare_host("mmdebstrap", "openssh-client", "qemu-utils")
    suite, python = RELEASES[release]
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    # hatchling asks for editables when `make demo` builds its virtual environment.
    wheels = [
        *project["project"]["dependencies"],
        *project["build-system"]["requires"],
        "editables",
    ]
    recipe = hashlib.sha256(_SCRIPT.read_bytes() + " ".join(wheels).encode()).hexdigest()
    folder = BUILD / f"{release}-{recipe[:12]}"
    if not folder.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            unfinished = Path(scratch, "debian")
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
            sh(*pip, f"--python-version={python}", "--dest", unfinished / "wheels", *wheels)
            sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", unfinished / "key")
            as_root(_SCRIPT, unfinished, suite, *debian_sources("Label: Debian", suite))
            unfinished.rename(folder)
    return Debian(folder)


@contextmanager
def installed_disk(debian, sources):
    """A copy of its disk, on which these sources have been installed."""
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        disk = Path(scratch, "disk")
        sh("cp", "--sparse=always", debian.disk, disk)
        as_root("unshare", "--mount", _SCRIPT.with_name("preinstall"), disk, input=sources)
        yield disk
