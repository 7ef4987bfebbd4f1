"""`check`: the dry runs of scripts that lie anywhere, contained, with or without root."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache

from msgspec import structs

from tracer.config.options import CHECK_KEYS, Options, Values, repeat_command
from tracer.containment import stand_ins
from tracer.containment.storage import copies_folder, remove_abandoned_copies
from tracer.corpus.scan import (
    Corpus,
    Omission,
    add_tool,
    policy_for,
    refusal_to_run,
    scan,
    unaccepted_paths,
)
from tracer.corpus.staged import Repository
from tracer.errors import Failure, Status, UsageError, os_errors
from tracer.results import Reason, Run
from tracer.sweep import launch
from tracer.system.paths import absolute_path, is_within
from tracer.system.stop import Stop
from tracer.text import plain
from tracer.tracing.jobs import Job
from tracer.tracing.session import open_session


@dataclass
class CheckResult:
    backend: str | None = None  # None if nothing was run
    runs: list[Run] = field(default_factory=list)
    omitted: dict[bytes, str] = field(default_factory=dict)  # by path, with the reason
    has_unreadable: bool = False
    is_truncated: bool = False

    def status(self, options: Options, may_be_empty: bool) -> Status:
        if any(unaccepted_paths(options, run) for run in self.runs):
            return Status.FORGERY
        is_unjudged = any(
            run.doubts or run.shortfall not in (None, Reason.NOT_APPLICABLE) for run in self.runs
        )
        is_incomplete = is_unjudged or self.has_unreadable or self.is_truncated
        is_void = not self.runs and not may_be_empty
        return Status.CANNOT if is_incomplete or is_void else Status.OK


def check_options(flags: Values) -> tuple[Options, dict[bytes, bytes] | None]:
    """As for `run`, but always contained."""
    options, environment = launch.run_options(flags)
    return replace(options, contain=True, control_dir=None, cwd=None), environment


class Checker:
    """Finds the scripts for one `check`, and runs them."""

    def __init__(self, options: Options, environment: dict[bytes, bytes] | None) -> None:
        launch.check_usage(options)
        context = launch.context_of(os.getpid(), options.owner)
        # By its path, since a supervisor in a user namespace can't follow our descriptors.
        folder = os.path.realpath(context.folder)
        self._context = launch.ExecContext(
            environment or context.environment, folder, context.umask
        )
        self._options, self._is_root = options, launch.has_root()
        self._result, self._corpus = CheckResult(), Corpus()
        self._given_watch = options.watch  # --staged adds to it
        self._export: tuple[bytes, bytes] | None = None  # of --staged: its folder, the repository's
        self._undo = ExitStack()
        self._scratch = cache(self._make_scratch)

    def run(self, paths: Sequence[bytes], is_staged: bool, stop: Stop) -> CheckResult:
        remove_abandoned_copies(self._options.copy_dir)
        with self._undo:
            files = self._staged(paths) if is_staged else self._named(paths)
            if jobs := list(self._jobs(files, is_staged)):
                self._run_all(jobs, stop)
        return self._result

    def _make_scratch(self) -> bytes:
        folder = self._undo.enter_context(
            copies_folder(self._options.copy_dir, self._options.watch)
        )
        if self._is_root:
            os.chmod(folder, 0o711)  # The owner runs staged scripts from here.
        return folder

    # ---- What to run ----

    def _named(self, paths: Sequence[bytes]) -> dict[bytes, bytes]:
        """Each file's absolute path, by the path that the user knows it under."""
        options, files = self._options, []
        for path in paths or [options.tools]:
            hint = "check the path" if paths else "name a script, or a folder of them"
            with os_errors(f"cannot read {plain(path)}", hint, UsageError), options.owner.acting():
                os.lstat(path)
                if not os.path.isdir(path):
                    files.append(path)
                    continue
                names = sorted(n for n in os.listdir(path) if fnmatchcase(n, options.match))
            if not names:
                raise UsageError(
                    f"nothing in {plain(path)} matches {plain(options.match)}",
                    "name the scripts, or give their pattern with --match",
                )
            files += [os.path.join(path, name) for name in names]
        return {path: _absolute(path) for path in files}

    def _staged(self, paths: Sequence[bytes]) -> dict[bytes, bytes]:
        options = self._options
        repository = Repository(options.owner, self._context.environment)
        top, scripts, others = repository.staged(paths)
        shown = {name: os.path.relpath(top + b"/" + name) for name in (*scripts, *others)}
        self._result.omitted |= {shown[name]: Omission.NOT_EXECUTABLE for name in others}
        if not scripts:
            return {}
        export = self._scratch() + b"/staged"
        os.mkdir(export, 0o700)
        if self._is_root:
            os.chown(export, options.owner.uid, options.owner.gid)
        repository.export(export)
        self._export = export, top
        # What a script writes beside itself goes to the export, so that is watched in the same way.
        reals = [os.path.realpath(folder) for folder in options.watch]
        mirrors = [export + r[len(top) :] for r in reals if is_within(r, top)]
        mirrors += [export for real in reals if real != top and is_within(top, real)]
        for mirror in mirrors:
            with suppress(OSError), options.owner.acting():
                os.makedirs(mirror)
        self._options = replace(options, watch=(*options.watch, *filter(os.path.isdir, mirrors)))
        return {shown[name]: export + b"/" + name for name in scripts}

    def _jobs(self, files: dict[bytes, bytes], is_staged: bool) -> Iterator[Job]:
        options, folders = self._options, {self._options.tools: None}
        for shown, path in files.items():
            folder, name = os.path.split(path)
            context, found = self._context_in(folder), Corpus()
            try:
                with options.owner.acting():
                    add_tool(found, name, replace(options, tools=folder), context.environment)
            except OSError as error:
                found.note_unreadable(name, error, options)
                self._result.has_unreadable = True
            self._note_files(found)
            if not (script := found.scripts.get(name)):
                self._result.omitted[shown] = found.omitted[name]
                continue
            folders[folder] = None
            job = launch.make_job(
                options,
                context,
                path,
                (path, *script.args),
                digest=script.digest,
                limit=script.timeout,
                repeat=self._repeat(shown, is_staged),
                refusal=refusal_to_run(options, *script.wraps),
            )
            yield replace(job, contain=True, hides_private=True)
        # Files that the other tools in these folders declare are durable too.
        for folder in folders:
            with suppress(Failure):
                self._note_files(scan(replace(options, tools=folder), self._context.environment))

    def _note_files(self, corpus: Corpus) -> None:
        self._corpus.declared |= corpus.declared
        self._corpus.own_logs |= corpus.own_logs

    def _context_in(self, folder: bytes) -> launch.ExecContext:
        """The caller's context, with the watch as MESH_HOME and that folder first on PATH."""
        options = self._options
        environment = launch.without_hook_variables(self._context.environment)
        first = [each for each in dict.fromkeys([folder, options.tools]) if b":" not in each]
        path = b":".join([*first, environment.get(b"PATH") or os.fsencode(os.defpath)])
        added = {b"PATH": path, b"MESH_HOME": options.mesh}
        return replace(self._context, environment=environment | added)

    def _repeat(self, path: bytes, is_staged: bool) -> tuple[bytes, ...]:
        given = {key: value for key, value in self._options.given.items() if key in CHECK_KEYS}
        options = replace(self._options, given=given, watch=self._given_watch)
        words = repeat_command(options, b"check", options.timeout)
        return (*words, *[b"--staged"] * is_staged, b"--", path)

    # ---- Running it ----

    def _run_all(self, jobs: list[Job], stop: Stop) -> None:
        options, result = self._options, self._result
        policy = policy_for(options, self._corpus)
        missing = [folder for folder in options.watch if not os.path.exists(folder)]
        launch.require_own_proc()
        if missing:
            stand_ins.enter_own_namespaces(self._is_root)
        for folder in missing:
            stand_ins.supply_folder(folder, options.owner, self._scratch())
        settings = launch.enter_tracing(options, self._context.environment)
        notes = [f"{plain(each)} does not exist, so it was an empty folder" for each in missing]
        # A mesh tool may need its folder, even on a machine that has none.
        if options.mesh_folders and any(job.tool.startswith(b"mesh-") for job in jobs):
            settings = settings._replace(supplied=(os.path.realpath(options.mesh),))
        session = self._undo.enter_context(open_session(settings, policy))
        result.backend = session.sources.name
        for job in jobs:
            if not stop.requested:
                run = self._with_repository_paths(session.trace_alone(job, stop))
                result.runs.append(structs.replace(run, notes=(*run.notes, *notes)))
        result.is_truncated = stop.requested

    def _with_repository_paths(self, run: Run) -> Run:
        """Name a staged script where it can be edited, since the export will be gone."""
        if not self._export:
            return run
        export, top = self._export

        def moved(path: bytes) -> bytes:
            return top + path[len(export) :] if is_within(path, export) else path

        return structs.replace(
            run,
            argv=tuple(map(moved, run.argv)),
            processes=tuple(
                structs.replace(each, script=each.script and moved(each.script))
                for each in run.processes
            ),
            scripts={moved(path): digest for path, digest in run.scripts.items()},
        )


def _absolute(path: bytes) -> bytes:
    """An absolute path that keeps the file's own name. Links are resolved only before a `..`."""
    folder, name = os.path.split(path)
    has_dots = b".." in folder.split(b"/")
    return os.path.join(os.path.realpath(folder) if has_dots else absolute_path(folder), name)
