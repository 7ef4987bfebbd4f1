"""Boot a kernel in a virtual machine that has no network."""

import subprocess
from dataclasses import dataclass

_BOOT_SECONDS = 20
_KERNEL_OPTIONS = (
    "console=ttyS0 quiet",
    "panic=-1 softlockup_panic=1",  # a guest that is stuck ends at once, and says where
    "mitigations=off init_on_alloc=0 tsc=reliable",  # each is dear under emulation
    "norandmaps",  # or the emulator translates each library again for every process
)


@dataclass(frozen=True)
class Machine:
    accelerator: str
    processor: str
    cpus: int
    slowness: int

    def run(self, kernel, initramfs, disk, results, seconds):
        """Run a guest until it powers off or its time is up. Its console is kept in `results`."""
        share = "security_model=none,multidevs=remap"
        words = [
            *self._command(kernel),
            *("-smp", str(self.cpus), "-initrd", initramfs),
            *("-drive", f"file={_escaped(disk)},format=raw,if=virtio,cache=unsafe"),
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
            ended = subprocess.run(self._command(kernel), timeout=_BOOT_SECONDS, **streams)
        except subprocess.TimeoutExpired:
            return False
        return b"Unable to mount root fs" in ended.stdout

    def _command(self, kernel):
        return [
            *("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot"),
            *("-display", "none", "-nic", "none", "-serial", "stdio", "-m", "3G"),
            *("-accel", self.accelerator, "-cpu", self.processor),
            *("-kernel", kernel.image, "-append", " ".join(_KERNEL_OPTIONS)),
        ]


KVM = Machine("kvm", "host", cpus=2, slowness=1)
# The oldest model that numpy's wheels accept, since wider vectors are slower to emulate.
# One CPU: with two, QEMU 7.2 guests can lock up while the probes attach.
EMULATOR = Machine("tcg", "Nehalem", cpus=1, slowness=4)


def choose_machine(kernel):
    """/dev/kvm can be there and still not run a guest, as in many nested machines."""
    return KVM if KVM.boots(kernel) else EMULATOR


def _escaped(path):
    return str(path).replace(",", ",,")
