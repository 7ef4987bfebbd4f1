"""What the host needs from Debian: a few programs, and kernels that are only ever unpacked."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.world import CHECKOUT, sh

DOWNLOADS = CHECKOUT / "build" / "kernels"
_PROGRAMS = ("qemu-system-x86", "busybox-static", "kmod", "e2fsprogs", "xfsprogs", "btrfs-progs")


@dataclass(frozen=True)
class Kernel:
    series: str
    release: str  # as `uname -r` gives it
    version: str  # the package's, which names the upstream release
    root: Path

    @property
    def image(self):
        return self.root / "boot" / f"vmlinuz-{self.release}"


def prepare_host():
    # A stale list names kernels that the archive has dropped.
    script = '. scripts/packages.sh; refresh_package_lists; install_missing "$@"'
    sh("bash", "-ec", script, "packages", *_PROGRAMS, cwd=CHECKOUT)


def fetch_kernel(series):
    release = _newest_release(series)
    root = DOWNLOADS / release
    if not root.exists():
        _unpack(release, root)
    version = (root / "version").read_text().strip()
    return Kernel(series, release, version, root)


def _newest_release(series):
    names = subprocess.check_output(["apt-cache", "pkgnames", f"linux-image-{series}."], text=True)
    # The cloud and real-time flavours have a word before the architecture.
    releases = re.findall(r"^linux-image-([\d.-]+(?:\+\w+)?-amd64)-unsigned$", names, re.MULTILINE)
    if not releases:
        raise SystemExit(f"apt offers no Linux {series} for amd64; Debian 12 with its updates does")
    return max(releases, key=lambda release: [int(n) for n in re.findall(r"\d+", release)])


def _unpack(release, root):
    package = f"linux-image-{release}-unsigned"
    print(f"Unpacking {package}", flush=True)
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
        sh("apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", package, cwd=scratch)
        (archive,) = Path(scratch).glob("*.deb")
        tree = Path(scratch, "tree")
        sh("dpkg-deb", "--extract", archive, tree)
        if not (tree / "lib").exists():
            (tree / "lib").symlink_to("usr/lib")
        sh("/sbin/depmod", "--basedir", tree, release)
        (tree / "version").write_bytes(
            subprocess.check_output(["dpkg-deb", "-f", archive, "Version"])
        )
        # Last, so that an interrupted download is never taken for a whole one.
        tree.rename(root)
