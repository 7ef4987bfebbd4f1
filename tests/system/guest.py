"""A running machine, as its owner reaches it over ssh. It can reach nothing itself."""

import json
import shlex
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta

from tests.kernels.qemu import drive
from tests.support.box import Result
from tests.support.world import sh

_PATIENCE = 150  # seconds, multiplied by the machine's slowness
# For a shorter boot under emulation. No unit of meshtrace has a seccomp filter.
_UNNEEDED = ("e2scrub_reap.service", "getty.target", "modprobe@.service")
_BOOT = ("root=/dev/vda", "ro", "SYSTEMD_SECCOMP=0", *(f"systemd.mask={u}" for u in _UNNEEDED))


class Guest:
    def __init__(self, debian, machine, folder, base):
        """Its disk is a layer over the image `base`, which stays as it is."""
        self.machine, self.disk = machine, folder / "disk.qcow2"
        self._debian, self._folder, self._qemu = debian, folder, None
        self._patience = _PATIENCE * machine.slowness
        self._ahead = timedelta()  # of its clock over the host's
        sh("qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", base, self.disk)

    def __enter__(self):
        try:
            self.boot()
        except BaseException:
            self.cut_power()
            raise
        return self

    def __exit__(self, *_):
        self.cut_power()

    @property
    def now(self):
        return datetime.now(UTC) + self._ahead

    def boot(self, downtime=timedelta()):
        self._ahead += downtime
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        words = [
            *self.machine.command(self._debian.image, *_BOOT),
            *("-smp", str(self.machine.cpus), "-initrd", self._debian.folder / "initrd"),
            *drive(self.disk, "format=qcow2"),
            *("-rtc", f"base={self.now:%Y-%m-%dT%H:%M:%S}", "-device", "virtio-rng-pci"),
            *("-netdev", f"user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:{self._port}-:22"),
            *("-device", "virtio-net-pci,netdev=ssh,romfile="),
        ]
        with (self._folder / "console.log").open("a") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            self._qemu = subprocess.Popen(words, **streams)
        self.until("systemctl is-system-running --wait | grep -E 'running|degraded'")

    def cut_power(self):
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def shut_down(self):
        self.attempt("sudo systemctl poweroff")
        self._qemu.wait(self._patience)

    def set_clock(self, time_of_day):
        """Go forward to that time tomorrow."""
        then = datetime.fromisoformat(f"{self.now + timedelta(days=1):%F}T{time_of_day}Z")
        self.run(f"sudo date --set @{then.timestamp():.0f}")
        self._ahead += then - self.now

    def start(self, command, **streams):
        """Start a command in the owner's login shell, in the checkout if there is one."""
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": 3 * self.machine.slowness,
            # One connection for each boot, since a login is slow under emulation.
            "ControlMaster": "auto",
            "ControlPath": self._folder / str(self._port),
            "ControlPersist": "yes",
            "IdentitiesOnly": "yes",
            "IdentityFile": self._debian.folder / "key",
            "KexAlgorithms": "curve25519-sha256",
            "LogLevel": "ERROR",
            "Port": self._port,
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
        }
        ssh = ["ssh", "-F", "none", *(f"-o{name}={value}" for name, value in options.items())]
        script = shlex.quote(f"cd meshtrace 2>/dev/null\n{command}")
        return subprocess.Popen([*ssh, "owner@127.0.0.1", f"bash -lc {script}"], **streams)

    def attempt(self, command, input=b""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.start(command, **pipes) as process:
            try:
                out, err = process.communicate(input, timeout=2 * self._patience)
            finally:
                process.kill()
        return Result(process.returncode, out.decode(), err.decode())

    def run(self, command, *statuses, input=b""):
        """Expects one of these statuses, or 0. Returns the output, and prints a transcript."""
        began, result = time.monotonic(), self.attempt(command, input)
        said = (result.out + result.err)[-3000:]
        print(f"$ {command}\n{said}[status {result.code}, {time.monotonic() - began:.0f} s]")
        assert result.code in (statuses or (0,)), f"{command}\n{said}"
        assert "Traceback" not in result.err
        return result.out

    def read(self, command):
        return json.loads(self.run(f"meshtrace {command} --json"))

    def until(self, command):
        """Wait for a command to succeed."""
        deadline = time.monotonic() + self._patience
        while (result := self.attempt(command)).code:
            assert self._qemu.poll() is None, (self._folder / "console.log").read_text()
            assert time.monotonic() < deadline, f"gave up waiting for {command}: {result}"
            time.sleep(0.5 * self.machine.slowness)
        return result.out

    def unit(self, name, property):
        return self.run(f"systemctl show --value --property {property} {name}").strip()
