"""One kernel with one filesystem: what its guest runs."""

import shlex
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.kernels.filesystems import BTRFS, EXT4, SCRATCH, Filesystem
from tests.kernels.initramfs import build_initramfs
from tests.kernels.outcome import read_outcome
from tests.kernels.packages import BACKPORTED, DOWNLOADS, Kernel

# The other kernel-facing tests run on ext4 only.
_FOR_EVERY_FILESYSTEM = {
    f"tests/e2e/test_{name}.py"
    for name in (
        "forgery",
        "clean",
        "inconclusive",
        "generated",
        "contained_cases",
        "observed_cases",
    )
}
# Both are multiplied by the machine's slowness.
_TEST_SECONDS = 300
_GUEST_SECONDS = 1800

# At the tests' own priority, so that they are preempted and not starved.
_CPU_LOAD = "for _ in $(seq $(nproc)); do nice sh -c 'while :; do :; done' & done"
_JOB = """set -e
trap 'busybox poweroff -f' EXIT
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8
export MESHTRACE_TEST_SCRATCH={scratch} MESHTRACE_TEST_SLOWNESS={slowness}
export MESHTRACE_TEST_DISK={disk}
{mount}
[ -d {sources} ] || {{ mkdir -p {sources}; mount --bind /run/host{sources} {sources}; }}
cd {sources}
{load}
{pytest} </dev/null >/run/results/pytest.log 2>&1 && status=0 || status=$?
echo $status >/run/results/status
"""


@dataclass(frozen=True)
class Cell:
    kernel: Kernel
    filesystem: Filesystem
    userland: Path | None = None  # a disk image, for a guest that cannot run the host's programs

    @property
    def results(self):
        name = f"{self.kernel.series}-{self.kernel.architecture}-{self.filesystem.name}"
        return DOWNLOADS / "results" / name

    @property
    def is_refused(self):
        """Linux 6.1 cannot put a fanotify mark on a btrfs subvolume."""
        return self.kernel.series == "6.1" and self.filesystem is BTRFS

    def run(self, machine, sources, arguments):
        shutil.rmtree(self.results, ignore_errors=True)
        self.results.mkdir(parents=True)
        began = time.monotonic()
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
            job = self._job(machine.slowness, sources, arguments)
            initramfs = build_initramfs(
                self.kernel, self.filesystem, self.userland, job, Path(scratch)
            )
            disk = self.filesystem.make_disk(Path(scratch, "disk"))
            seconds = _GUEST_SECONDS * machine.slowness
            machine.run(
                self.kernel, initramfs, filter(None, [disk, self.userland]), self.results, seconds
            )
        return read_outcome(self.results, time.monotonic() - began)

    def _job(self, slowness, sources, arguments):
        python = "/usr/bin/python3" if self.userland else sys.executable
        pytest = [
            *(python, "-m", "pytest", "-v", "-rx"),
            f"--timeout={_TEST_SECONDS * slowness}",
            f"--basetemp={SCRATCH}/pytest",
            "--junit-xml=/run/results/junit.xml",
            *self._selection(sources, arguments),
        ]
        return _JOB.format(
            scratch=SCRATCH,
            disk=self.filesystem.disk,
            slowness=slowness,
            mount=self.filesystem.mount,
            load=_CPU_LOAD if self.kernel.series == BACKPORTED else "",
            sources=shlex.quote(str(sources.root)),
            pytest=shlex.join(pytest),
        )

    def _selection(self, sources, arguments):
        if self.is_refused:
            return ["tests/kernels/refusal.py"]
        files = sources.test_files
        if self.filesystem is not EXT4:
            files = [file for file in files if file in _FOR_EVERY_FILESYSTEM]
        # As defaults, so that a path among the arguments replaces them.
        return ["-m", "kernel", "-o", f"testpaths={' '.join(files)}", *arguments]
