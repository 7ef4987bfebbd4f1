"""The archive that a guest boots from: busybox, the modules that it needs, and its job."""

import lzma
import shutil
import subprocess
from pathlib import Path

from tests.support.world import sh

_MODULES = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "overlay", "loop", "crc32c_generic")
# For the tests that mount filesystems of their own.
_MODULES += ("ext4", "xfs", "btrfs", "fuse")


def build_initramfs(kernel, filesystem, userland, job, folder):
    tree, archive = folder / "initramfs", folder / "initramfs.cpio"
    for name in ("bin", "modules"):
        (tree / name).mkdir(parents=True)
    if userland:
        dump = "dump -p /usr/bin/busybox busybox"
        sh("/sbin/debugfs", "-R", dump, userland, cwd=tree / "bin", capture_output=True)
    else:
        shutil.copy("/bin/busybox", tree / "bin")
    shutil.copy(Path(__file__).with_name("init"), tree)
    (tree / "job").write_text(job)
    for place, module in enumerate(_in_load_order(kernel, _MODULES + filesystem.modules)):
        read = lzma.open if module.suffix == ".xz" else open
        with read(module, "rb") as content:
            (tree / "modules" / f"{place:02}.ko").write_bytes(content.read())
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    with archive.open("wb") as output:
        words = ("busybox", "cpio", "-o", "-H", "newc", "-R", "0:0")
        sh(*words, cwd=tree, input=names.encode(), stdout=output, stderr=subprocess.DEVNULL)
    return archive


def _in_load_order(kernel, names):
    words = ["/sbin/modprobe", "--config=/dev/null", "--show-depends", "--all"]
    words += ["--dirname", kernel.root, "--set-version", kernel.release, *names]
    # It fails for a module that this kernel no longer has, and still lists the others.
    listing = subprocess.run(words, text=True, capture_output=True)
    steps = [line.split() for line in listing.stdout.splitlines()]
    paths = dict.fromkeys(Path(step[1]) for step in steps if step[0] == "insmod")
    # These are optional accelerators, which refuse to load on some processors.
    return [path for path in paths if not path.match("arch/*/crypto/*")]
