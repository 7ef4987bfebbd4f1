"""The filesystems that hold the watched folder, and how a guest comes by each."""

from dataclasses import dataclass

from tests.support.world import sh

SCRATCH = "/run/scratch"
_DISK_BYTES = 4 << 30


@dataclass(frozen=True)
class Filesystem:
    name: str
    mount: str  # shell commands that put it at SCRATCH
    modules: tuple[str, ...]
    mkfs: tuple[str, ...]
    disk: str = SCRATCH  # where the disk is mounted; contained runs keep their copies there

    def make_disk(self, path):
        with path.open("wb") as disk:
            disk.truncate(_DISK_BYTES)
        sh(*self.mkfs, path, capture_output=True)
        return path


_MOUNT_DISK = f"mount /dev/vda {SCRATCH}"

EXT4 = Filesystem("ext4", _MOUNT_DISK, ("ext4",), ("/sbin/mkfs.ext4",))
XFS = Filesystem("xfs", _MOUNT_DISK, ("xfs",), ("/sbin/mkfs.xfs",))
BTRFS = Filesystem(
    "btrfs",
    # A subvolume, as distributions lay out /home: its id differs from the filesystem's own.
    f"{_MOUNT_DISK}; btrfs -q subvolume create {SCRATCH}/home; umount {SCRATCH}\n"
    f"{_MOUNT_DISK} -o subvol=home",
    ("btrfs",),
    ("/sbin/mkfs.btrfs",),
)
TMPFS = Filesystem(
    "tmpfs",
    f"mount -t tmpfs -o mode=755 scratch {SCRATCH}; mkdir /run/disk; mount /dev/vda /run/disk",
    EXT4.modules,
    EXT4.mkfs,
    "/run/disk",
)

FILESYSTEMS = {each.name: each for each in (EXT4, XFS, BTRFS, TMPFS)}
