"""What the host needs from Debian: a few programs, and kernels that are only ever unpacked."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.world import CHECKOUT, sh

DOWNLOADS = CHECKOUT / "build" / "kernels"
BACKPORTED = "7.3"  # preemptible by default, so it skips probes
_AS_ROOT = "-oAPT::Sandbox::User=root"
_PROGRAMS = ("qemu-system-x86", "busybox-static", "kmod", "e2fsprogs", "xfsprogs", "btrfs-progs")


@dataclass(frozen=True)
class Kernel:
    series: str
    release: str  # as `uname -r` gives it
    version: str  # the package's, which names the upstream release
    root: Path

    @property
    def image(self):
        return next(self.root.glob("**/vmlinuz*"))


def prepare_host():
    # A stale list names kernels that the archive has dropped.
    script = '. scripts/packages.sh; refresh_package_lists; install_missing "$@"'
    sh("bash", "-ec", script, "packages", *_PROGRAMS, cwd=CHECKOUT)


def fetch_kernel(series):
    apt = _backports() if series == BACKPORTED else []
    release, packages = _newest_release(series, apt)
    root = DOWNLOADS / release
    if not root.exists():
        _unpack(release, packages, apt, root)
    version = (root / "version").read_text().strip()
    return Kernel(series, release, version, root)


def _backports():
    """Options that point apt at trixie-backports, and leave the machine's own lists alone."""
    home = DOWNLOADS / "backports"
    (home / "lists/partial").mkdir(parents=True, exist_ok=True)
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirror = subprocess.check_output(query, text=True).split()[0]
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (home / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} trixie-backports main\n")
    settings = {
        "Dir::Etc::SourceList": home / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": home / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": home,
    }
    apt = [f"-o{name}={value}" for name, value in settings.items()]
    sh("apt-get", *apt, _AS_ROOT, "update", "-qq")
    return apt


def _newest_release(series, apt):
    """Also the packages that hold its image and its modules."""
    names = subprocess.check_output(["apt-cache", *apt, "pkgnames", "linux-"], text=True).split()
    # The cloud and real-time flavours have a word before the architecture.
    pattern = rf"linux-(?:image|binary-unsigned)-({re.escape(series)}\.[\d.-]+(?:\+\w+)?-amd64)"
    releases = {found[1] for name in names if (found := re.match(pattern, name))}
    if not releases:
        raise SystemExit(f"apt offers no Linux {series} for amd64; Debian 12 with its updates does")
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
