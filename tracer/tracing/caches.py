"""Which of a run's changed files are caches, which the `project` rules do not count."""

import os
import re
import stat
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache

from tracer.attribution.history import FileHistory, RunHistory
from tracer.system.paths import first_line, folders_above, is_within, open_regular

_TAG = b"Signature: 8a477f597d28d172789f06886806bc55"
# docs/verdicts.md lists both tables.
_ANYWHERE = frozenset(
    b"__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .tox .nox .eslintcache "
    b"node_modules/.cache".split()
)
_IN_HOME = (
    b".npm .cargo/registry .cargo/git .cargo/.global-cache .cargo/.package-cache "
    b".cargo/.package-cache-mutate .ansible/tmp .ansible/cp .ansible/galaxy_cache go/pkg "
    b".config/go/telemetry .gradle/caches .m2/repository .kube/cache .wget-hsts"
).split()
_GIT_FILE = re.compile(rb"(.*/\.git)(/(?:modules|worktrees)/.+?)?/(index$|objects/)")
_INDEX_HEADER, _ENTRY_STAT = struct.Struct(">4sII"), struct.Struct(">24xI12x")
_EXTENDED = 0x4000

Locate = Callable[[bytes], bytes]


def caches_in(
    run: RunHistory, locate: Locate, project: bytes, environment: Mapping[bytes, bytes]
) -> frozenset[bytes]:
    """The names in a run's history that are caches. `locate` finds what the run left at a name."""
    files = {name: file for file in run.files.values() if file.is_relevant for name in file.names}
    before = {name: file for file in run.files.values() for name in file.names_before}
    real_folder, project = cache(os.path.realpath), os.path.realpath(project)
    known = set(map(os.path.realpath, _folders_of(environment)))

    @cache
    def is_cache(name: bytes) -> bool:
        above, last = os.path.split(name)
        path = os.path.join(real_folder(above), last)
        if is_within(project, path):  # A checkout counts, even if it lies in a cache.
            return False
        if path in known or not _ANYWHERE.isdisjoint([last, os.path.basename(above) + b"/" + last]):
            return True
        # A tag that the run has put in a folder which was there before excuses nothing.
        tag = name + b"/CACHEDIR.TAG"
        is_new = name in files and name not in before
        is_tagged = first_line(locate(tag) if is_new else tag).startswith(_TAG)
        return (is_tagged and (is_new or tag in before or tag not in files)) or is_cache(above)

    found = {
        name for name in files if is_cache(name) or _is_gits_own(name, before.get(name), locate)
    }
    # A new folder that holds only caches, as ~/.cargo may
    holders = {folder for name in found for folder in folders_above(name)}
    left = {name for file in run.files.values() if file.own for name in file.names_after}
    counting = {folder for name in left - found - holders for folder in folders_above(name)}
    return frozenset(found | ((holders & files.keys()) - counting - before.keys()))


def _folders_of(environment: Mapping[bytes, bytes]) -> Iterator[bytes]:
    home = environment.get(b"HOME", b"/")
    cargo = environment.get(b"CARGO_HOME") or home + b"/.cargo"
    yield environment.get(b"XDG_CACHE_HOME") or home + b"/.cache"
    for name in _IN_HOME:
        yield cargo + name[6:] if name.startswith(b".cargo/") else home + b"/" + name


def _is_gits_own(name: bytes, old: FileHistory | None, locate: Locate) -> bool:
    """Whether git has only refreshed its index, or has added or touched an object."""
    if not (found := _GIT_FILE.match(name)):
        return False
    before, left = old and old.before, locate(name)
    if found[3] != b"index":
        with suppress(OSError):
            now = os.lstat(left)
            return not before or stat.S_ISDIR(now.st_mode) or now.st_size == before.size
        return not before
    # Without a copy, the old index is gone.
    if left == name:
        return False
    with suppress(OSError, ValueError, IndexError, struct.error):
        with open(open_regular(found[1] + b"/config"), "rb") as config:
            hash_bytes = 32 if re.search(rb"(?i)objectformat *= *sha256", config.read()) else 20
        return list(_entries(name, hash_bytes)) == list(_entries(left, hash_bytes))
    return False


def _entries(path: bytes, hash_bytes: int) -> Iterable[tuple[object, ...]]:
    """What an index has staged: each entry's mode, hash, flags and name, without its times."""
    if not os.path.lexists(path):
        return
    with open(open_regular(path), "rb") as file:
        index = file.read()
    _, version, count = _INDEX_HEADER.unpack_from(index)
    at = _INDEX_HEADER.size
    for _ in range(count):
        start, flags_at = at, at + _ENTRY_STAT.size + hash_bytes
        name_at = flags_at + (
            4 if int.from_bytes(index[flags_at : flags_at + 2]) & _EXTENDED else 2
        )
        end = name_at
        # Version 4 starts a name with how much of the one before to drop, and has no padding.
        while version == 4 and index[end] & 0x80:
            end += 1
        end = index.index(b"\0", end + (version == 4))
        at = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        yield _ENTRY_STAT.unpack_from(index, start), index[start + _ENTRY_STAT.size : end]
