"""The user whose tools are tested, and acting as that user."""

import os
import pwd
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct

from tracer.errors import UsageError
from tracer.system.libc import is_privileged, set_ids


class Owner(Struct, frozen=True):
    """The user whose tools are tested."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: bytes
    shell: bytes

    def variables(self) -> dict[bytes, bytes]:
        name = os.fsencode(self.name)
        return {b"HOME": self.home, b"USER": name, b"LOGNAME": name}

    def run(
        self,
        argv: Sequence[bytes],
        environment: Mapping[bytes, bytes],
        seconds: float | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a program as the owner, and collect its output."""
        is_root = is_privileged()
        return subprocess.run(
            argv,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            user=self.uid if is_root else None,
            group=self.gid if is_root else None,
            extra_groups=self.groups if is_root else None,
        )

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Reach files with the owner's rights only. Without root, this changes nothing.

        Import nothing inside, since the owner may be unable to read the installation. Start no
        thread inside, since it would keep these rights.
        """
        if os.geteuid() != 0 or self.uid == 0:
            yield
            return
        gid, groups = os.getegid(), os.getgroups()
        try:
            set_ids(self.uid, self.gid, self.groups)
            yield
        finally:
            set_ids(0, gid, groups)


def find_owner(who: str | int) -> Owner:
    try:
        entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
    except (KeyError, ValueError):
        if str(who) == str(os.geteuid()):  # as in a container that was started with --user
            home, groups = os.environb.get(b"HOME", b"/"), tuple(os.getgroups())
            return Owner(str(who), os.geteuid(), os.getegid(), groups, home, b"/bin/sh")
        raise UsageError(f"there is no user {who}", "name the tools' owner with --user") from None
    return Owner(
        name=entry.pw_name,
        uid=entry.pw_uid,
        gid=entry.pw_gid,
        groups=tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)),
        home=os.fsencode(entry.pw_dir),
        shell=os.fsencode(entry.pw_shell or "/bin/sh"),
    )
