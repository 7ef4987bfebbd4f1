"""What the host needs from Debian: a few programs, and kernels that are only ever unpacked."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support.world import CHECKOUT, sh

DOWNLOADS = CHECKOUT / "build" / "kernels"
BACKPORTED = "7.3"  # preemptible by default, so it skips probes
_AS_ROOT = "-oAPT::Sandbox::User=root"
_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"
_PROGRAMS = ("qemu-system-x86", "busybox-static", "kmod", "e2fsprogs", "xfsprogs", "btrfs-progs")


@dataclass(frozen=True)
class Kernel:
    series: str
    architecture: str  # as Debian names it
    release: str  # as `uname -r` gives it
    version: str  # the package's, which names the upstream release
    root: Path

    @property
    def image(self):
        return next(self.root.glob("**/vmlinuz*"))


def as_root(*words, **options):
    sh(*(["sudo"] if os.geteuid() else []), *words, **options)


def prepare_host(*programs):
    # A stale list names kernels that the archive has dropped.
    script = '. scripts/packages.sh; refresh_package_lists; install_missing "$@"'
    sh("bash", "-ec", script, "packages", *_PROGRAMS, *programs, cwd=CHECKOUT)


def debian_sources(label="Origin: Debian", suite="$(RELEASE)"):
    """Lines for a sources.list, which name the mirrors that this machine uses."""
    line = f"deb [signed-by={_KEYS}] $(REPO_URI) {suite} main"
    query = ["apt-get", "indextargets", "--format", line, label, "Created-By: Packages"]
    return tuple(dict.fromkeys(subprocess.check_output(query, text=True).splitlines()))


def fetch_kernel(series, architecture="amd64"):
    if series == BACKPORTED:
        sources = debian_sources("Label: Debian", "trixie-backports")
        apt = _private_apt(f"backports-{architecture}", architecture, sources)
    else:
        apt = _private_apt(f"stable-{architecture}", architecture, debian_sources())
    release, packages = _newest_release(series, architecture, apt)
    root = DOWNLOADS / release
    if not root.exists():
        _unpack(release, packages, apt, root)
    version = (root / "version").read_text().strip()
    return Kernel(series, architecture, release, version, root)


@cache
def _private_apt(name, architecture, sources):
    """Options that point apt at these sources, and leave the machine's own lists alone."""
    home = DOWNLOADS / name
    (home / "lists/partial").mkdir(parents=True, exist_ok=True)
    (home / "sources.list").write_text("\n".join([*sources, ""]))
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::Etc::SourceList": home / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": home / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": home,
    }
    apt = [f"-o{name}={value}" for name, value in settings.items()]
    sh("apt-get", *apt, _AS_ROOT, "update", "-qq")
    return apt


def _newest_release(series, architecture, apt):
    """Also the packages that hold its image and its modules."""
    names = subprocess.check_output(["apt-cache", *apt, "pkgnames", "linux-"], text=True).split()
    # The cloud and real-time flavours have a word before the architecture.
    pattern = rf"linux-(?:image|binary-unsigned)-({re.escape(series)}\.[\d.-]+(?:\+\w+)?-{architecture})(?:-unsigned)?$"
    releases = {found[1] for name in names if (found := re.match(pattern, name))}
    if not releases:
        raise SystemExit(f"apt offers no Linux {series} for {architecture}; Debian 12 does")
    release = max(releases, key=lambda release: [int(n) for n in re.findall(r"\d+", release)])
    # Newer releases come in three packages, and older ones in one.
    parts = [f"linux-{part}-{release}" for part in ("binary-unsigned", "modules", "base")]
    return release, parts if parts[0] in names else [f"linux-image-{release}-unsigned"]


def _unpack(release, packages, apt, root):
    print(f"Unpacking Linux {release}", flush=True)
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
        sh("apt-get", *apt, _AS_ROOT, "download", "-qq", *packages, cwd=scratch)
        tree = Path(scratch, "tree")
        for archive in Path(scratch).glob("*.deb"):
            sh("dpkg-deb", "--extract", archive, tree)
        if not (tree / "lib").exists():
            (tree / "lib").symlink_to("usr/lib")
        sh("/sbin/depmod", "--basedir", tree, release)
        (tree / "version").write_bytes(
            subprocess.check_output(["dpkg-deb", "-f", archive, "Version"])
        )
        # Last, so that an interrupted download is never taken for a whole one.
        tree.rename(root)
