"""Sets up a private copy for each contained run of a session, and takes it down again."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from tracer import limits
from tracer.containment.copy import Copy, Overlays
from tracer.containment.stand_ins import USE_ROOT, namespace_refusal
from tracer.containment.storage import copies_folder, fit_for_upper_layers, require_free_space
from tracer.errors import Failure
from tracer.runner.protocol import Contain, Supervisor
from tracer.system.libc import is_privileged
from tracer.system.paths import folders_above, is_within, open_fd, remove_tree
from tracer.text import plain
from tracer.watch.index import Index

_HINT_AS_ROOT = (
    "the watched folders and --copy-dir must be on local filesystems such as ext4, xfs or btrfs, "
    "and the kernel needs overlayfs; or use --no-contain, which lets tests change the real files"
)
_HINT_WITHOUT_ROOT = (
    "without root that needs Linux 5.11 or later, no AppArmor or SELinux rule against it, spare "
    f"inotify watches, and a --copy-dir on ext4, xfs or btrfs; or {USE_ROOT}"
)
_MOST_REMOVALS = 3


class Container:
    """The private copies of one session. Each step raises Failure, and the run must not start."""

    def __init__(
        self,
        copy_dir: bytes,
        watch: Iterable[bytes],
        open_copy: Callable[[Overlays], Copy],
    ) -> None:
        self._open_copy, self._undo = open_copy, ExitStack()
        self.folder = self._undo.enter_context(copies_folder(copy_dir, watch))
        self._undo.enter_context(fit_for_upper_layers(self.folder))
        self._remover, self._removals = ThreadPoolExecutor(_MOST_REMOVALS), deque[Future[None]]()
        self._numbers = itertools.count(1)
        self._in_use: set[Copy] = set()

    def close(self) -> None:
        self._remover.shutdown()
        for copy in self._in_use:
            copy.close()
        self._undo.close()

    def mount(self, supervisor: Supervisor, make_plan: Callable[[bytes], Contain]) -> Copy:
        """Have the supervisor mount a new copy, and watch it."""
        folder = self.folder + b"/%d" % next(self._numbers)
        plan = make_plan(folder)
        with _refused_on_error(folder):
            os.mkdir(folder, 0o700)
            require_free_space(self.folder)
        if error := supervisor.ask(plan):
            if not is_privileged() and error.startswith("cannot make a namespace"):
                raise namespace_refusal(error.partition("(")[2].removesuffix(")"))
            raise _refusal(error)
        root = b"/proc/%d/root" % supervisor.pid
        with _refused_on_error(plan.layers[0]), ExitStack() as undo:
            tops = {
                at: undo.enter_context(open_fd(root + at, os.O_DIRECTORY)) for at in plan.layers
            }
            return self.adopt(self._open_copy(Overlays(plan, supervisor.tree, tops)), undo)

    def adopt(self, copy: Copy, descriptors: ExitStack) -> Copy:
        """Take charge of a copy in this container's folder, and of what keeps it open."""
        copy.undo.push(descriptors.pop_all())
        self._in_use.add(copy)
        return copy

    def discard(self, copy: Copy, may_wait: bool = False) -> None:
        """Unmounting waits for the kernel, so with `may_wait` it is done beside the next run."""

        def remove() -> None:
            copy.close()
            remove_tree(copy.plan.folder)

        self._in_use.remove(copy)
        self._removals.append(self._remover.submit(remove))
        while len(self._removals) > (_MOST_REMOVALS if may_wait else 0):
            self._removals.popleft().result()


def plan_copy(folder: bytes, index: Index, mount_points: list[bytes]) -> Contain:
    """An overlay on each watched folder, and on each folder that is mounted below one."""
    below = {at for at in mount_points if any(is_within(at, root) for root in index.roots)}
    layers, rebuilt = {*index.roots, *filter(os.path.isdir, below)}, set[bytes]()
    if not is_privileged():
        above_mounts = {above for at in below - index.roots.keys() for above in folders_above(at)}
        layers, rebuilt = _around_mounts(index.roots, above_mounts)
        below = set()
    shared = set(filter(index.is_inside, index.shareable))
    return Contain(
        folder,
        tuple(sorted(layers)),
        tuple(sorted(path for path in shared if shared.isdisjoint(folders_above(path)))),
        tuple(sorted(below - layers - shared)),
        limits.COPY_BYTES,
        tuple(sorted(rebuilt)),
    )


def _around_mounts(
    roots: Iterable[bytes], above_mounts: set[bytes]
) -> tuple[set[bytes], set[bytes]]:
    """The layers without root, and those of them that need a skeleton."""
    layers, rebuilt = list(roots), set()
    for layer in layers:
        if layer in above_mounts:
            with suppress(OSError), os.scandir(layer) as entries:
                layers += [each.path for each in entries if each.is_dir(follow_symlinks=False)]
                rebuilt.add(layer)
        if len(layers) > limits.LAYERS:
            raise Failure(
                f"{plain(layer)} holds a mount and over {limits.LAYERS:,} folders",
                f"name smaller folders with --watch, or {USE_ROOT}",
            )
    return set(layers), rebuilt


def _refusal(why: str) -> Failure:
    hint = _HINT_AS_ROOT if is_privileged() else _HINT_WITHOUT_ROOT
    return Failure(f"the run cannot be contained: {why}", hint)


@contextmanager
def _refused_on_error(folder: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"the copy of {plain(error.filename or folder)}"
        raise _refusal(f"{what} cannot be watched ({error.strerror})") from None
