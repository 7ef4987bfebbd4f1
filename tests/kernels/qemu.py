"""Boot a kernel in a virtual machine that has no network."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

_BOOT_SECONDS = 20
_KERNEL_OPTIONS = (
    "quiet",
    "panic=-1 softlockup_panic=1",  # a guest that is stuck ends at once, and says where
    "mitigations=off init_on_alloc=0 tsc=reliable",  # each is dear under emulation
    "norandmaps",  # or the emulator translates each library again for every process
)
# The guest's clock goes by its instructions, at one a nanosecond. By the host's clock, timers and
# polling would take most of an emulated CPU.
_SLOW_CLOCK = ("-icount", "shift=0")


@dataclass(frozen=True)
class Machine:
    accelerator: str
    processor: str
    cpus: int
    slowness: int
    board: tuple[str, ...] = ("qemu-system-x86_64",)
    console: str = "ttyS0"

    def run(self, kernel, initramfs, disks, results, seconds):
        """Run a guest until it powers off or its time is up. Its console is kept in `results`."""
        share = "security_model=none,multidevs=remap"
        words = [
            *self.command(kernel.image),
            *("-smp", str(self.cpus), "-initrd", initramfs),
            *(_SLOW_CLOCK if self.accelerator == "tcg" else ()),
            *(word for disk in disks for word in drive(disk, "format=raw,snapshot=on")),
            *("-virtfs", f"local,path=/,mount_tag=host,readonly=on,{share}"),
            *("-virtfs", f"local,path={_escaped(results)},mount_tag=results,{share}"),
        ]
        with (results / "console.log").open("w") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            try:
                subprocess.run(words, timeout=seconds, **streams)
            except subprocess.TimeoutExpired:
                print(f"\nStopped after {seconds:.0f} s", file=console)

    def boots(self, kernel):
        """Given no root, a kernel that runs at all gets as far as saying so."""
        streams = {"stdin": subprocess.DEVNULL, "capture_output": True}
        try:
            ended = subprocess.run(self.command(kernel.image), timeout=_BOOT_SECONDS, **streams)
        except subprocess.TimeoutExpired:
            return False
        return b"Unable to mount root fs" in ended.stdout

    def command(self, image, *kernel_options):
        options = (f"console={self.console}", *_KERNEL_OPTIONS, *kernel_options)
        return [
            *(*self.board, "-nodefaults", "-no-user-config", "-no-reboot"),
            *("-display", "none", "-nic", "none", "-serial", "stdio", "-m", "3G"),
            *("-accel", self.accelerator, "-cpu", self.processor),
            *("-kernel", image, "-append", " ".join(options)),
        ]


KVM = Machine("kvm", "host", cpus=2, slowness=1)
# The oldest model that numpy's wheels accept, since wider vectors are slower to emulate.
# One CPU: with two, QEMU 7.2 guests can lock up while the probes attach.
EMULATOR = Machine("tcg", "Nehalem", cpus=1, slowness=4)
# A model without pointer authentication, which is slow to emulate.
ARM64 = Machine("tcg", "cortex-a72", 1, 4, ("qemu-system-aarch64", "-machine", "virt"), "ttyAMA0")


def choose_machine(kernel):
    """/dev/kvm can be there and still not run a guest, as in many nested machines."""
    if kernel.architecture == "arm64":
        return ARM64
    is_supported = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    return KVM if is_supported and KVM.boots(kernel) else EMULATOR


def drive(path, options):
    return "-drive", f"file={_escaped(path)},if=virtio,{options}"


def _escaped(path):
    return str(path).replace(",", ",,")
