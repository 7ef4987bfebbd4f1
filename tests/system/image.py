"""A Debian machine on which meshtrace has never been installed."""

import hashlib
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tests.kernels.packages import as_root, debian_sources, prepare_host
from tests.support.world import CHECKOUT, sh

BUILD = CHECKOUT / "build" / "system"
_SCRIPT = Path(__file__).with_name("debian-image")


@dataclass(frozen=True)
class Debian:
    folder: Path
    architecture = "amd64"

    @property
    def image(self):
        return self.folder / "vmlinuz"


def build_debian():
    """It is kept until its script or the project's dependencies change."""
    prepare_host("mmdebstrap", "openssh-client", "qemu-utils")
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    # hatchling asks for editables when `make demo` builds its virtual environment.
    wheels = [
        *project["project"]["dependencies"],
        *project["build-system"]["requires"],
        "editables",
    ]
    recipe = hashlib.sha256(_SCRIPT.read_bytes() + " ".join(wheels).encode()).hexdigest()
    folder = BUILD / f"debian-{recipe[:12]}"
    if not folder.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            unfinished = Path(scratch, "debian")
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
            sh(*pip, "--python-version=3.11", "--dest", unfinished / "wheels", *wheels)
            sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", unfinished / "key")
            as_root(_SCRIPT, unfinished, *debian_sources())
            unfinished.rename(folder)
    return Debian(folder)
