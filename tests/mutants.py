"""python -m tests.mutants [WORD]: plant each bug in a copy of the project, and see a test go red."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.world import CHECKOUT
from tracer.attribution.rules import RULES

# Each is the test that must notice, then the edits: a file, some text in it, and what replaces that.
MUTANTS = {
    "the cursor saved after the loop": (
        "e2e/test_passes.py::test_kill_loses_nothing_and_ends_the_tree",
        ("sweep/driver.py", "else []\n            store.save_ledger(state.ledger)", "else []"),
        (
            "sweep/driver.py",
            "self._save_pass(closed=True",
            "self._store.save_ledger(self._state.ledger); self._save_pass(closed=True",
        ),
    ),
    "the cursor as an index": (
        "e2e/test_passes.py::test_cursor_is_a_name",
        (
            "sweep/driver.py",
            "        if not request.names:\n            return open_pass(",
            "        if before.ledger.cursor:\n"
            "            index = sorted(before.records).index(before.ledger.cursor)\n"
            "            before.ledger = structs.replace(before.ledger, cursor=[*tools][index].name)\n"
            "        if not request.names:\n            return open_pass(",
        ),
    ),
    "a silent restart at the head": (
        "e2e/test_passes.py::test_lost_cursor_is_announced_and_no_survivor_is_skipped",
        ("../scheduler/opening.py", "lost_cursor=lost", "lost_cursor=None"),
    ),
    "a truncated pass exiting 0": (
        "e2e/test_passes.py::test_truncated_pass_exits_4",
        ("sweep/state.py", "return Status.TRUNCATED", "return Status.OK"),
    ),
    "a file replaced during the scan mixed up with its successor": (
        "tracer/test_session.py",
        ("watch/scanner.py", "handle_of(descriptor)", "handle_of(path)"),
    ),
    "the probes on files trusted after a skipped fork": (
        "e2e/test_skipped_probes.py",
        ("backends/ebpf.py", 'if "on_fork" in skipped:\n', "if False:\n"),
    ),
    "a contained write named after an outsider's later move": (
        "tracer/test_session.py",
        ("watch/branch.py", "if is_first and place and", "if False and"),
    ),
    "a contained write lost with the folder that an outsider removed": (
        "tracer/test_session.py",
        ("containment/traced_copy.py", "events += self._moved_folders(place, new_place)", "pass"),
    ),
    "the control always reported": (
        "e2e/test_blindness.py::test_detached_source_is_blind_and_is_armed_again",
        (
            "tracing/session.py",
            "if missing := self._missing_control(supervisor):",
            "if (missing := self._missing_control(supervisor)) and False:",
        ),
    ),
    "the control never written": (
        "e2e/test_passes.py::test_truncated_pass_exits_4",
        ("runner/spawn.py", "file.write(", "len("),
    ),
    "loss ignored": (
        "e2e/test_blindness.py::test_overflow_is_counted_for_that_run",
        ("attribution/verdict.py", "if run.lost:", "if False:"),
    ),
    "doubt called clean": (
        "e2e/test_generated.py",
        ("attribution/verdict.py", "if found.doubts else", "if False else"),
    ),
    "an outsider's write charged to the tree": (
        "e2e/test_clean.py",
        (
            "attribution/recorder.py",
            "        candidates = self._candidates(report, batch)",
            "        roots = [run.root for run in self._runs.values() if run.root]\n"
            "        candidates = self._candidates(report, batch) or roots",
        ),
    ),
    "writes not summed in the kernel": (
        "e2e/test_forgery.py",
        ("../bpf/probes.bpf.c", "tally->total += change->bytes;", ""),
    ),
    "a member's entry trusted without its start time": (
        "e2e/test_skipped_probes.py::test_outsider_that_gets_a_members_pid_is_not_charged",
        ("../bpf/probes.bpf.c", "who && who->started == start_time(bpf_get_current_task())", "who"),
    ),
    "compiled probes kept for other headers": (
        "e2e/test_compilers.py::test_cache_is_used_until_the_compiler_its_flags_its_headers_or_the_kernel_change",
        ("../bpf/compiler.py", "_FLAGS, headers, compiler", "_FLAGS, compiler"),
    ),
    "compiled probes kept for another compiler": (
        "e2e/test_compilers.py::test_cache_is_used_until_the_compiler_its_flags_its_headers_or_the_kernel_change",
        ("../bpf/compiler.py", ", *libraries)", ")"),
    ),
    "two subvolumes' files mixed up": (
        "e2e/test_watching.py::test_link_to_files_with_the_same_ids_is_named_and_can_be_exempted",
        ("watch/scanner.py", "if filesystem.can_be_mistaken_for(other):", "if False:"),
    ),
    "a moved private folder's names shown": (
        "e2e/test_privilege.py::test_names_in_a_folder_of_roots_stay_hidden",
        ("watch/watcher.py", "index.set_private(moved, carried[0][1].is_private)", "pass"),
    ),
    "a trim's lines blamed on the test": (
        "e2e/test_findings.py::test_blame_spares_the_lines_that_a_test_only_copied",
        ("tracing/evidence.py", "if path in rewritten:", "if False:"),
    ),
    "no adoption after a skipped fork": (
        "e2e/test_skipped_probes.py",
        ("../bpf/probes.bpf.c", "step < MAX_ANCESTORS", "step < 1"),
    ),
    "the files never compared": (
        "e2e/test_hidden_writes.py::test_change_below_an_overlay_is_found_by_comparing",
        ("watch/comparison.py", "differing | misplaced", "misplaced"),
    ),
    "a busy writer not waited for": (
        "e2e/test_hidden_writes.py::test_outsider_that_is_slow_to_close_leaves_no_doubt",
        ("watch/comparison.py", "and writers and", "and False and"),
    ),
    "an mtime accounted for before its report": (
        "e2e/test_liveness.py::test_change_that_is_traced_before_it_is_reported_is_forged",
        ("tracing/mtimes.py", "if traced.op in _TRACED and", "if False and"),
    ),
    "earlier runs left clean after a late comparison": (
        "e2e/test_hidden_writes.py::test_late_comparison_takes_back_the_clean_verdicts_since_the_last",
        ("sweep/driver.py", "status in uncompared:", "status in ():"),
    ),
    "a changed mount ignored": (
        "e2e/test_hidden_writes.py::test_filesystem_mounted_during_the_pass",
        ("watch/watcher.py", "for point in self.filesystems.changed_mounts():", "for point in ():"),
    ),
    "a daemon spared with a log open": (
        "e2e/test_inconclusive.py",
        ("tracing/engine.py", " if pid in foreign or durable.isdisjoint(held[pid])", ""),
    ),
    "a new file's other names ignored": (
        "e2e/test_hidden_writes.py::test_new_file_is_written_through_an_outside_link_before_it_has_a_mark",
        ("../bpf/probes.bpf.c", "MAX_ALIASES 4", "MAX_ALIASES 0"),
    ),
    "a new link among the names at the start": (
        "e2e/test_clean.py::test_temporary_link_stays_temporary_while_other_runs_start",
        ("watch/index.py", "if self._baselines:  # Their", "if False:  # Their"),
    ),
    "depth: an untraced second start is hollow": (
        "e2e/test_depth.py::test_hollow_only_on_proof[mesh-unknown-cleared]",
        ("explain/depth.py", "elif not is_traced and path not in", "elif False and path not in"),
    ),
    "project: a change to git's index is a cache": (
        "e2e/test_any_project.py::test_forger[git rm -q --cached pkg/a.py]",
        ("tracing/caches.py", "return list(_entries(name, hash_bytes)) ==", "return [] !="),
    ),
    "project: a private file's text is printed": (
        "e2e/test_any_project.py::test_no_text_of_a_private_file_is_printed",
        ("containment/diff.py", "if pair.is_private:", "if False:"),
    ),
    "project: a write through a link out of the home is clean": (
        "e2e/test_any_project.py::test_a_write_through_a_link_out_of_the_home_is_not_clean",
        ("runner/contained.py", "self._attempts.note_bypass(path, name)", "pass"),
    ),
    "depth: a failed test is hollow": (
        "e2e/test_depth.py::test_hollow_only_on_proof[mesh-unknown-fails]",
        ("explain/depth.py", "elif run.shortfall:", "elif False:"),
    ),
    "observed: a write before the exec charged to the test": (
        "e2e/test_observed_cases.py::test_only_what_follows_the_exec_is_the_tests[ext4]",
        ("attribution/exec_boundary.py", "root.after_exec(report) if root else ", ""),
    ),
    "observed: a redirection taken for a real change": (
        "e2e/test_liveness.py::test_redirecting_a_dry_runs_output_is_no_sign_of_life",
        ("tracing/mtimes.py", "if is_real and (program :=", "if False and (program :="),
    ),
    "observed: a tree forgotten at its limit": (
        "e2e/test_observed_cases.py::test_run_past_its_limit_is_left_alone_and_can_still_be_accused",
        (
            "tracing/observer.py",
            "if run.root and run.ending and run.ending.leaked and not each.protected:",
            "if False:",
        ),
    ),
    "a removal from the copy missed": (
        "e2e/test_contained_cases.py::test_net[ebpf-removes-empty-folder]",
        ("containment/traced_copy.py", " or removed", ""),
    ),
    "the test started outside its copy": (
        "e2e/test_containment.py::test_diff",
        ("runner/spawn.py", "if is_contained else", "if False else"),
    ),
    "mounts shared with the machine": (
        "e2e/test_containment.py::test_no_mount_leaks_even_where_mounts_are_shared",
        ("runner/namespace.py", "RECURSIVE | _SLAVE", "RECURSIVE | 0x10_0000"),
    ),
    "contained: a refused removal called clean": (
        "e2e/test_containment.py::test_shared_and_mounted_files_cannot_be_removed_or_written_unnoticed",
        ("runner/moves.py", "if path in self._namespace.shared or", "if"),
    ),
    "contained: a mounted file left writable": (
        "e2e/test_containment.py::test_shared_and_mounted_files_cannot_be_removed_or_written_unnoticed",
        ("runner/namespace.py", "_KEPT_FLAGS | os.ST_RDONLY", "_KEPT_FLAGS"),
    ),
    "contained: a difference on an exempt file called clean": (
        "e2e/test_comparison.py::test_idiom[renames-in]",
        ("attribution/changes.py", "if file.conditions & _DIFFERENCES:", "if False:"),
    ),
    "contained: locks not taken on the real files": (
        "e2e/test_comparison.py::test_idiom[meets-flock]",
        ("runner/locks.py", "fcntl.flock(lock.real, kind | fcntl.LOCK_NB)", "pass"),
    ),
    "contained: the copy never remounted": (
        "e2e/test_comparison.py::test_idiom[looks-again]",
        ("runner/namespace.py", "libc.remount(top)", "pass"),
    ),
    "contained: a stale read called clean": (
        "e2e/test_comparison.py::test_idiom[reads-own-sink-again]",
        (
            "runner/follow.py",
            "if is_private and self._real_version",
            "if False and self._real_version",
        ),
    ),
    "contained: a moved file's source removed": (
        "e2e/test_containment.py::test_file_that_is_moved_in_stays_unless_the_run_made_it",
        ("runner/moves.py", "if targets and path not in self._made:", "if False:"),
    ),
    "contained: a checkpoint in the copy accused": (
        "e2e/test_containment.py::test_database_that_its_service_reopens_keeps_every_row",
        ("containment/differences.py", "    _mark_checkpoints(run, seen, names_at, began)\n", ""),
    ),
    "contained: a commit taken for a checkpoint": (
        "e2e/test_containment.py::test_only_a_readers_checkpoint_of_a_live_database_is_excused",
        ("containment/differences.py", "if any(CONTENT &", "if False and any(CONTENT &"),
    ),
    "contained: outsiders let onto the run's tmux": (
        "e2e/test_containment.py::test_service_that_joins_the_tests_tmux_lives_and_is_not_blamed_on_it",
        ("runner/contained.py", "return self._tmux.bind(call)", "pass"),
    ),
    "contained: an outsider's tmux job charged to the test": (
        "e2e/test_containment.py::test_service_that_joins_the_tests_tmux_lives_and_is_not_blamed_on_it",
        ("tracing/files.py", "        _doubt_tmux_jobs(run)", "        pass"),
    ),
    "contained: old bytes kept with the new": (
        "e2e/test_containment.py::test_what_is_new_in_the_copy_is_kept_for_the_owner_alone",
        ("containment/kept.py", "if 0 < start < status.st_size:", "if False:"),
    ),
    "contained: what is kept never pruned": (
        "e2e/test_containment.py::test_what_is_kept_is_bounded_in_size_and_age",
        ("containment/kept.py", "made < oldest or ", ""),
    ),
    "contained: a syntax error taken for opting out": (
        "e2e/test_check.py::test_exit_2_is_not_applicable_only_for_a_mesh_script_that_parses",
        ("corpus/syntax.py", "done.returncode == 2", "False"),
    ),
    "contained: a hook's variables given to the test": (
        "e2e/test_check.py::test_hook_in_a_linked_worktree_keeps_gits_variables_from_the_test",
        ("sweep/launch.py", "if name not in _GIT_VARIABLES", "if name"),
    ),
    "contained: a late event taken for the closing control": (
        "e2e/test_blindness.py::test_detached_connector_clears_nobody",
        (
            "runner/supervisor.py",
            "        step, owner =",
            '        from tracer.system import libc; libc.set_process_name(b"meshtrace-super"); step, owner =',
        ),
    ),
    "protect: a confined caller served": (
        "e2e/test_protect.py::test_confined_caller_keeps_its_confinement",
        ("protect/client.py", "if confinement := self._confinement():", "if confinement := None:"),
    ),
    "protect: a script's caller started in its place": (
        "e2e/test_protect.py::test_tool_with_no_interpreter_line_does_not_start_its_job_again",
        ("protect/hooks/dry_run.bash", '${__meshtrace_argv[*]: -$#} != "$0 ${*:2}" || ', ""),
    ),
    "protect: a token from any process": (
        "e2e/test_protect.py::test_bad_request_is_declined",
        ("protect/client.py", "if has_exited or attached !=", "if False and attached !="),
    ),
    "protect: the caller's limits dropped": (
        "e2e/test_protect.py::test_the_test_inherits_what_it_would_have",
        ("protect/client.py", "resource.prlimit(0, kind, limit)", "pass"),
    ),
    "protect: a folder that leads past the copy": (
        "e2e/test_protect.py::test_each_way_to_start_a_dry_run_is_contained",
        ("protect/supervisor.py", "if plan.layer_of(folder):", "if False:"),
    ),
    "protect: a new FIFO left private": (
        "e2e/test_protect.py::test_fifo_that_the_job_has_just_made_is_shared",
        ("runner/follow.py", "self._folders.special.add(path)", "pass"),
        ("runner/follow.py", "namespace.share_if_due(path)", "pass"),
        ("runner/follow.py", "namespace.share_if_due(path)", "pass"),
    ),
    "protect: the client judged as a run too": (
        "e2e/test_protect.py::test_forgery_is_judged_once_and_does_not_land",
        ("tracing/observer.py", "            each.dry_run = None", "            pass"),
    ),
    "protect: groups counted against root": (
        "e2e/test_protect.py::test_more_runs_at_once_than_a_user_has_fanotify_groups",
        ("watch/fanotify.py", ", libc.spare_user():", ":"),
    ),
    "protect: a lost service taken for a pass": (
        "e2e/test_protect_service.py::test_caller_never_sees_a_pass_when_the_service_ends",
        ("protect/hooks/meshtrace_client.py", "posix._exit(LOST)", "posix._exit(0)"),
    ),
    "marks never removed": (
        "e2e/test_watching.py::test_marks_and_memory_stay_flat_as_files_come_and_go",
        ("watch/scanner.py", "self._group.unmark(descriptor, is_folder)", "pass"),
    ),
    "the queue left alone while arming": (
        "e2e/test_watching.py::test_pass_starts_during_a_burst_of_outside_writes",
        ("watch/fanotify.py", "if is_overdue and", "if False and"),
    ),
    "a link followed where the owner may not look": (
        "e2e/test_watching.py::test_link_into_a_folder_of_roots_gives_no_name_away",
        ("watch/scanner.py", "return os.access(folder", "return True or os.access(folder"),
    ),
    "tools run as root": (
        "e2e/test_privilege.py::test_tools_run_as_their_owner_with_a_login_environment",
        ("runner/spawn.py", 'set_ids(owner.uid, owner.gid, owner.groups, also="real")', "pass"),
    ),
    "the tape written as root": (
        "e2e/test_dropin.py::test_planted_links_never_make_root_write_elsewhere",
        (
            "dropin/dotfiles.py",
            "with options.owner.acting():\n            yield path",
            "if True:\n            yield path",
        ),
    ),
    "a failed hook counted as told": (
        "e2e/test_findings.py::test_what_a_failed_hook_or_a_kill_left_goes_out_at_the_next_start",
        ("outlets/notify.py", "if problem := self.hook.problem:", "if problem := None:"),
    ),
    "an inconclusive run closing a finding": (
        "e2e/test_findings.py::test_life_of_a_finding",
        ("findings.py", "if run.shortfall is None:", "if True:"),
    ),
    "blame without verifying": (
        "e2e/test_findings.py::test_blame_among_other_writers_and_after_rotation",
        ("ledger/spans.py", "if is_intact and (", "if True or ("),
    ),
    "a header-only WAL read without its index": (
        "e2e/test_crashes.py::test_kill_at_each_call",
        ("store/connection.py", "if 0 < wal_bytes <= _WAL_HEADER_BYTES:", "if False:"),
    ),
    "a stored field renamed": (
        "compat/test_releases.py::test_store_opens_whole_and_the_next_pass_goes_on",
        ("store/migration.py", 'pop("untold", [])', 'pop("unsent", [])'),
    ),
    "a JSON key renamed": (
        "compat/test_releases.py::test_exit_statuses_and_json_keys",
        ("views/runs.py", 'name="first_lines"', 'name="sample"'),
    ),
    "a flag dropped": (
        "compat/test_releases.py::test_commands_and_flags",
        ("cli/reading.py", '@command("jobs", WHAT_IF)', "@command(WHAT_IF)"),
    ),
    "a wrapper that shifts its arguments started": (
        "tracer/test_corpus.py::test_wrapper",
        ("corpus/wrappers.py", '"shift" in words or ', ""),
    ),
    "the caller's environment given to another user": (
        "e2e/test_gate.py::test_plain_sudo_hands_on_the_callers_environment",
        ("sweep/launch.py", ' and os.environ.get("SUDO_UID") == str(owner.uid)', ""),
    ),
    "any two new files taken for one finding": (
        "e2e/test_faults.py::test_another_file_is_still_another_finding",
        ("findings.py", "old.created and is_unedited", "old.created"),
    ),
    "binary data shown as text": (
        "tracer/test_reports.py::test_first_lines",
        ("report/text/runs.py", '"\\0" in text or ', ""),
    ),
    "an endless flood worked through": (
        "tracer/test_session.py::test_backlog_is_worked_through_unless_it_is_endless_or_a_signal_has_come",
        ("tracing/sources.py", "(is_losing and self._is_endless(events)) or ", ""),
    ),
    "a backlog dropped without a word": (
        "tracer/test_session.py::test_backlog_is_worked_through_unless_it_is_endless_or_a_signal_has_come",
        ("watch/fanotify.py", "self._is_cut_short |= bool(self._backlog)", "pass"),
    ),
    "a run started outside the copy that it was to use again": (
        "tracer/test_session.py::test_run_after_an_unchanged_copy_is_where_it_should_be",
        ("tracing/session.py", "supervisor.entered == self._plan(quiet.plan.folder)", "True"),
    ),
    "an uncontained run started in the last copy": (
        "tracer/test_session.py::test_run_after_an_unchanged_copy_is_where_it_should_be",
        ("tracing/session.py", "if supervisor.entered and not copy:", "if False:"),
    ),
    "a copy used again for a watch that has moved": (
        "tracer/test_session.py::test_unchanged_copy_is_not_used_for_a_watch_that_has_moved",
        ("tracing/session.py", "may_reuse=not problem", "may_reuse=True"),
    ),
    "an idle job's copy used again after a rescan": (
        "tracer/test_session.py::test_no_job_keeps_its_copy_once_another_has_found_the_watch_moved",
        ("tracing/session.py", "self._control_valid_until.clear()", "pass"),
    ),
    "a blind run's copy used again": (
        "tracer/test_session.py::test_no_job_keeps_its_copy_once_another_has_found_the_watch_moved",
        ("tracing/session.py", "if not run.history.blind and not run.history.lost:", "if True:"),
    ),
    "a copy used again after an event in it": (
        "tracer/test_session.py::test_run_finds_nothing_of_the_one_before",
        ("tracing/session.py", " and last.is_quiet", ""),
    ),
    "a copy used again after a mount": (
        "tracer/test_session.py::test_copy_is_not_used_again_after_a_change_that_it_cannot_follow",
        ("runner/namespace.py", " or self._mount_changes.poll(0)", ""),
    ),
    "a copy used again after a real folder has changed": (
        "tracer/test_session.py::test_copy_is_not_used_again_after_a_change_that_it_cannot_follow",
        ("runner/follow.py", "self._may_differ or ", ""),
    ),
    "a copy used again with a watch in it": (
        "tracer/test_session.py::test_failed_attempt_does_not_freeze_a_folder_for_later_runs",
        ("runner/follow.py", "self._private or self.problem", "self.problem"),
    ),
    "an open for reading too taken for a repeated write": (
        "tracer/test_session.py::test_file_that_was_opened_many_times_is_still_followed",
        ("runner/contained.py", "access == os.O_WRONLY and path in", "path in"),
    ),
    "a removed file taken for one that is private already": (
        "tracer/test_session.py::test_file_that_was_opened_many_times_is_still_followed",
        ("runner/contained.py", "self._reopened.clear()", "pass"),
    ),
    "no test waiting for its claim": (
        "e2e/test_passes.py::test_tool_that_kills_the_pass_before_its_claim_is_stored_still_reaches_quarantine",
        ("sweep/driver.py", "_FLUSHED_FIRST = 3, 8", "_FLUSHED_FIRST = 3, 0"),
    ),
    "a result lost with a failed start": (
        "e2e/test_passes.py::test_result_is_stored_although_the_next_test_cannot_start",
        (
            "sweep/driver.py",
            "finally:\n",
            "except EOFError:\n                raise\n            else:\n",
        ),
    ),
    "a finding closed ahead of the comparison": (
        "e2e/test_hidden_writes.py::test_finding_is_not_closed_ahead_of_the_comparison",
        ("sweep/driver.py", "may_compare_later=self._without_findings", "self._corpus.scripts"),
    ),
    "a full copy unmounted beside the next run": (
        "e2e/test_containment.py::test_space_that_a_test_filled_is_free_for_the_next",
        ("tracing/session.py", "may_wait=_has_written_little(run.history)", "may_wait=True"),
    ),
    "compiled probes kept for another kernel": (
        "e2e/test_compilers.py::test_cache_is_used_until_the_compiler_its_flags_its_headers_or_the_kernel_change",
        ("../bpf/kernel.py", "system.release, system.version,", "system.release,"),
    ),
    "deferred records: none are deferred": (
        "tracer/test_session.py::test_processes_are_decoded_only_beside_another_run",
        ("backends/ebpf.py", "self._deferred.begin(tree, state.supervisor)", "pass"),
    ),
    "deferred records: kept back from a probe's record": (
        "tracer/test_session.py::test_late_change_has_its_whole_chain_of_programs",
        ("backends/deferred.py", "passed + self.release() + records", "passed + records"),
    ),
    "deferred records: kept back from fanotify's report": (
        "tracer/test_session.py::test_late_change_has_its_whole_chain_of_programs",
        ("backends/deferred.py", "and self._last.keys().isdisjoint(pids)", ""),
    ),
    "deferred records: a daemon stays a member": (
        "tracer/test_session.py::test_spared_daemon_that_did_nothing_leaves_the_probes_table",
        ("backends/ebpf.py", "if raw[0] == RecordType.FORK)", "if False)"),
    ),
    "deferred records: orphans outlive their supervisor": (
        "e2e/test_inconclusive.py",
        ("tracing/session.py", "self.sources.deliver_processes()", "pass"),
    ),
    "deferred records: beside another run": (
        "tracer/test_session.py::test_processes_are_decoded_only_beside_another_run",
        ("backends/ebpf.py", "len(self._trees) == 1 and ", ""),
    ),
    "deferred records: no bound": (
        "e2e/test_limits.py::test_too_many_processes_in_one_run",
        ("backends/deferred.py", "if is_full else", "if False else"),
    ),
    "a folder entered through a link forgotten": (
        "e2e/test_any_project.py::test_too_many_folders_entered_through_links_are_not_clean",
        ("runner/attempts.py", "return has_room", "return True"),
    ),
    "an edited script taken for unchanged": (
        "tracer/test_corpus.py::test_old_script_that_loses_its_test_during_a_pass_is_not_run",
        (
            "corpus/scan.py",
            "status.st_ino, status.st_ctime_ns",
            "status.st_ino, status.st_mtime_ns",
        ),
    ),
    "an edited target of a wrapper taken for unchanged": (
        "tracer/test_corpus.py::test_old_script_that_loses_its_test_during_a_pass_is_not_run",
        ("corpus/scan.py", " and source.files == (path,)", ""),
    ),
    "terminal escapes passed through": (
        "e2e/test_terminal.py::test_hostile_text_is_inert_in_every_output",
        ("text.py", "ascii(found[0])[1:-1]", "found[0]"),
    ),
    "the proof of an open finding pruned": (
        "tracer/test_store.py::test_history_is_bounded_and_keeps_the_proof_of_open_findings",
        ("store/writer.py", "tool = :tool AND closed_at IS NULL", "0"),
    ),
    "observed runs pushing sweeps out of the history": (
        "tracer/test_store.py::test_hourly_runs_push_neither_forgeries_nor_sweeps_out_of_the_history",
        ("store/writer.py", "_bounded(run), _quota(run))", "_bounded(run), 0)"),
    ),
    "an observed finding closed by any kind of run": (
        "tracer/test_store.py::test_finding_closes_through_the_kinds_of_run_that_made_it",
        ("findings.py", "in unedited if seen.kind != kind", "in unedited if False"),
    ),
    "an observed real run judged": (
        "tracer/test_recognise.py::test_exec",
        ("observe/tools.py", "args[: len(way)] == way", "way[0] in args"),
    ),
    "an observed finding announced twice": (
        "e2e/test_observe.py::test_beside_a_pass_a_finding_neither_flaps_nor_is_announced_twice",
        ("outlets/notify.py", "self._lock = undo.pop_all()", "pass"),
    ),
    "an observed file called forged after an unseen change": (
        "e2e/test_liveness.py::test_observer_tells_a_dead_service_from_a_live_one",
        ("ledger/entries.py", "*_unseen(entry, known), ", ""),
    ),
    "observed: /dev/stderr taken for the file's name": (
        "e2e/test_observed_cases.py::test_only_what_follows_the_exec_is_the_tests",
        ("../bpf/probes.bpf.c", "who->has_reopened = true;", ""),
    ),
    "liveness: a trim taken for new text": (
        "e2e/test_signs_of_life.py::test_step",
        ("ledger/changes.py", "is_trim = is_suffix or", "is_trim = False and is_suffix and"),
    ),
    "liveness: a tool's own touch not counted": (
        "e2e/test_signs_of_life.py::test_step",
        (
            "tracing/writers.py",
            "if not owners.isdisjoint(origin.tools | process.fed_by):",
            "if False:",
        ),
    ),
    "liveness: a copied output taken for a real change": (
        "e2e/test_signs_of_life.py::test_step",
        ("tracing/writers.py", "if process.copied:", "if False:"),
    ),
    "liveness: a relayed change taken for a real one": (
        "e2e/test_signs_of_life.py::test_step",
        ("tracing/observer.py", "contacted.add(event.tree)", "pass"),
    ),
    "liveness: a removed copy taken for a real run": (
        "e2e/test_signs_of_life.py::test_step",
        ("observe/tools.py", "if not os.path.lexists(file):", "if False:"),
    ),
    "liveness: an older orphan trusted": (
        "e2e/test_signs_of_life.py::test_processes_that_are_older_than_the_observer",
        ("tracing/origins.py", "inherited = Origin(Actor.ORPHAN)", "pass"),
    ),
    "liveness: a write forgotten with its file": (
        "e2e/test_signs_of_life.py::test_live_service_beside_a_test_is_never_forged",
        ("tracing/mtimes.py", "gone)) is not Sign.NONE:", "gone)) is None:"),
    ),
    "liveness: a mapping ignored": (
        "e2e/test_signs_of_life.py::test_live_service_beside_a_test_is_never_forged",
        ("tracing/writers.py", "if not self._execs.is_mapped(path):", "if True:"),
    ),
    "liveness: --mtime waiting for the store": (
        "e2e/test_liveness.py::test_mtime_is_never_worse_than_stat",
        ("cli/mtime.py", "timeout=max(0.0, deadline - time.monotonic())", ""),
    ),
    "liveness: a run that awaits a relay dropped at the stop": (
        "e2e/test_signs_of_life.py::test_run_that_awaits_a_relay_is_stored_when_the_observer_stops",
        (
            "tracing/observer.py",
            "if not each.run.ending:\n                self._end(each, Outcome.INT",
            "if True:\n                self._end(each, Outcome.INT",
        ),
    ),
    "a line that a log has twice blamed after a merge": (
        "e2e/test_liveness.py::test_blame_follows_unique_lines_through_a_merge",
        ("ledger/spans.py", "None if digest in found else start", "start"),
    ),
    "a real line blamed after a trim": (
        "e2e/test_liveness.py::test_blame_follows_trims_and_spares_real_lines_with_the_same_text",
        ("ledger/spans.py", "start if is_unique else None", "start"),
    ),
    "the first of two matches blamed after a trim": (
        "e2e/test_liveness.py::test_blame_names_nothing_where_a_trimmed_log_repeats_itself",
        ("ledger/spans.py", "self._matches(span, anchor), 2)", "self._matches(span, anchor), 1)"),
    ),
    "coverage: an edit goes unmarked": (
        "report/test_three_weeks.py",
        ("views/coverage.py", "status.conclusive_digest not in (digest, None)", "False"),
    ),
    "coverage: a tool that is never judged counts as covered": (
        "report/test_three_weeks.py",
        ("views/coverage.py", "Coverage.NEVER_JUDGED if", "Coverage.COVERED if"),
    ),
    "coverage: an accepted finding counts as open": (
        "report/test_three_weeks.py",
        ("views/findings.py", '"accepted" if self.accepted else "open"', '"open"'),
    ),
    "coverage: a signal to the pass counts as a change of verdict": (
        "report/test_three_weeks.py",
        ("store/entries.py", " and not is_interrupted:", ":"),
    ),
    "coverage: the page's ages are frozen": (
        "report/test_three_weeks.py",
        ("report/page/page.js", "Math.max(written, Date.now() / 1000)", "written"),
    ),
    "coverage: the metrics take the jobs of whoever writes them": (
        "report/test_coverage.py::test_the_metrics_keep_the_passes_jobs_and_budget_whoever_writes_them",
        ("report/metrics.py", "load.jobs", "view.options.jobs"),
    ),
    "advice: limits that grow are ignored": (
        "scheduler/test_advice.py",
        ("../scheduler/capacity.py", "record.timed_out and not record.hangs", "False"),
    ),
    "advice: hung tests go unnamed": (
        "scheduler/test_advice.py",
        ("../scheduler/advice.py", "else _slow_tests(costs)", "else ()"),
    ),
    "advice: the cadence stands for the real spacing": (
        "scheduler/test_forecast.py::test_a_lap_is_five_times_the_real_spacing",
        ("../scheduler/forecast.py", "real_spacing(past, cadence)", "cadence"),
    ),
    "advice: passes that all die go unmentioned": (
        "report/test_next_steps.py::test_passes_that_all_die_are_a_warning_at_the_top",
        ("views/concerns.py", "if early and (", "if False and ("),
    ),
    "advice: a write from before a fix counts as landed": (
        "report/test_next_steps.py::test_each_finding_says_whether_it_landed_since_it_opened",
        ("findings.py", "before.is_open and before.landed", "before.landed"),
    ),
    "advice: another user's store chooses the tools": (
        "report/test_next_steps.py::test_another_users_store_does_not_choose_what_is_run",
        ("views/store.py", ".st_uid == resolve(joined, environment).owner.uid", ""),
    ),
    "advice: a phone breaks flags and times": (
        "report/test_page.py::test_nothing_overflows_even_with_everything_open",
        ("report/page/page.css", ".word { display: inline-block;", ".word {"),
    ),
    "coverage: a phone hides a column": (
        "report/test_page.py::test_a_phone_loses_no_text",
        ("report/page/page.css", "flex: 0 0 20%;", "display: none;"),
    ),
}

# Each rule in turn is made to find nothing.
MUTANTS |= {
    f"the rule {rule.name} broken": (
        f"tracer/test_replay.py::test_rule[{rule.name}]",
        (
            "attribution/rules.py",
            f"={function.__name__})",
            f"=lambda file: {'()' if rule.prove else None})",
        ),
    )
    for rule in RULES
    for function in [rule.prove or rule.doubt]
}


def patched(edits):
    """The text of each edited file, by its path in the checkout. Fails if an edit does not apply."""
    texts = {}
    for file, old, new in edits:
        path = Path("tracer", file)
        text = texts.get(path) or (CHECKOUT / path).read_text()
        assert old in text, f"{file} no longer holds {old!r}"
        texts[path] = text.replace(old, new, 1)
    return texts


def is_caught(test, *edits):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        for path, text in patched(edits).items():
            (copy / path).write_text(text)
        words = [sys.executable, "-m", "pytest", "-xq", f"tests/{test}"]
        return subprocess.run(words, cwd=copy, stdout=subprocess.DEVNULL).returncode == 1


def main():
    survivors = 0
    for name, mutant in MUTANTS.items():
        if all(word in name for word in sys.argv[1:]):
            caught = is_caught(*mutant)
            survivors += not caught
            print(f"{'caught  ' if caught else 'SURVIVED'} {name}", flush=True)
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main()
