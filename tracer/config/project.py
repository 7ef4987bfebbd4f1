"""The defaults of `run`, `check` and `explain -- COMMAND`, which are for any project."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tracer.config.options import Options, outermost
from tracer.errors import UsageError
from tracer.results import RuleSet
from tracer.system.paths import absolute_path, is_within
from tracer.text import plain

log = logging.getLogger(__name__)


def for_any_project(options: Options, environment: Mapping[str, str]) -> Options:
    """With no folder given, watch the current one and the home. With no rules, choose by folder."""
    here, home = absolute_path(b"."), options.owner.home
    mesh = [home + b"/.mesh", *(each for each in options.watch if each.endswith(b"/.mesh"))]
    if named := environment.get("MESH_HOME"):
        mesh.append(absolute_path(options.expand(named)))
    if not options.given.get("watch"):
        folders = [home] if home != b"/" and os.path.isdir(home) else []
        if not _is_shared(here, options):
            folders.append(here)
        elif folders:
            log.warning("%s is not a project's folder, so only the home is watched", plain(here))
        else:
            raise UsageError(f"neither {plain(here)} nor the home can be watched", "use --watch")
        # The last adds something only if it is a link that leads out of the home.
        watch = outermost([*folders, *filter(os.path.isdir, mesh[:1])])
        project = next(_spelled_within(watch, here), None)
        options = replace(options, watch=watch, project=project, mesh_home=mesh[0])
        mesh += [here] if here.endswith(b"/.mesh") else []
    if "rules" in options.given:
        return options
    reals = [os.path.realpath(folder) for folder in mesh]
    inner = [
        folder
        for folder in options.watch
        if any(is_within(os.path.realpath(folder), m) for m in reals)
    ]
    if len(inner) == len(options.watch):
        return options
    inner += [name for folder in mesh for name in _spelled_within(options.watch, folder)]
    return replace(options, rules=RuleSet.PROJECT, mesh_folders=tuple(dict.fromkeys(inner)))


def _is_shared(folder: bytes, options: Options) -> bool:
    """Whether it is /, a temporary folder of all users, or one that would hold the copies."""
    is_temporary = folder in (b"/tmp", b"/var/tmp", b"/dev/shm")
    return is_temporary or is_within(os.path.realpath(options.copy_dir), folder)


def _spelled_within(watch: tuple[bytes, ...], folder: bytes) -> Iterator[bytes]:
    """A folder's name below each watched folder that holds it."""
    real = os.path.realpath(folder)
    for name in watch:
        if is_within(real, top := os.path.realpath(name)):
            yield name + real[len(top) :]
