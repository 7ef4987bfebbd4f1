"""python -m tests.mutants [WORD]: plant each bug in a copy of the project, and see a test go red."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.world import CHECKOUT

# Each is the test that must notice, then the edits: a file, some text in it, and what replaces that.
MUTANTS = {
    "the cursor saved after the loop": (
        "e2e/test_passes.py::test_kill_loses_nothing_and_ends_the_tree",
        ("sweep/driver.py", "else []\n                store.save_ledger(state.ledger)", "else []"),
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
            "            object.__setattr__(before.ledger, 'cursor', [*tools][index].name)\n"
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
    "the control always reported": (
        "e2e/test_blindness.py::test_detached_witness_is_blind_and_is_armed_again",
        ("attribution/verdict.py", "in trace.missed(returned)", "in ()"),
    ),
    "the control never written": (
        "e2e/test_passes.py::test_truncated_pass_exits_4",
        ("runner/control.py", "                _write(path)", "                pass"),
    ),
    "loss ignored": (
        "e2e/test_blindness.py::test_overflow_is_counted_for_that_run",
        ("attribution/verdict.py", "if trace.lost:", "if False:"),
    ),
    "doubt called clean": (
        "e2e/test_generated.py",
        ("attribution/changes.py", "result.unexplained.append(path)", "pass"),
    ),
    "an outsider's write charged to the tree": (
        "e2e/test_clean.py",
        (
            "attribution/recorder.py",
            "            if Act.FOUND in notice.acts and",
            "            own = own or [trace.root] * bool(trace.root)\n            if Act.FOUND in notice.acts and",
        ),
    ),
    "writes not summed in the kernel": (
        "e2e/test_forgery.py",
        ("../bpf/probes.bpf.c", "tally->total += deed->bytes;", ""),
    ),
    "tools run as root": (
        "e2e/test_privilege.py::test_tools_run_as_their_owner_with_a_login_environment",
        ("runner/spawn.py", "os.setresuid(owner.uid, owner.uid, 0)", "pass"),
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
        ("outlets/notify.py", "            return False\n", ""),
    ),
    "an inconclusive run closing a finding": (
        "e2e/test_findings.py::test_life_of_a_finding",
        ("findings.py", "if run.shortfall is None:", "if True:"),
    ),
    "blame without verifying": (
        "e2e/test_findings.py::test_blame_among_other_writers_and_after_rotation",
        ("report/blame.py", "== span.digest", "is not None"),
    ),
    "a header-only WAL read without its index": (
        "e2e/test_crashes.py::test_kill_at_each_call",
        ("store/reader.py", "if 0 < wal_bytes <= _WAL_HEADER_BYTES:", "if False:"),
    ),
    "a stored field renamed": (
        "compat/test_releases.py::test_store_opens_whole_and_the_next_pass_goes_on",
        ("store/entries.py", 'name="untold"', 'name="unsent"'),
    ),
    "a JSON key renamed": (
        "compat/test_releases.py::test_exit_statuses_and_json_keys",
        ("report/runs.py", '"first_lines":', '"sample":'),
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
        ("report/runs.py", '"\\0" in text or ', ""),
    ),
    "terminal escapes passed through": (
        "e2e/test_terminal.py::test_hostile_text_is_inert_in_every_output",
        ("text.py", "ascii(found[0])[1:-1]", "found[0]"),
    ),
    "the proof of an open finding pruned": (
        "tracer/test_store.py::test_history_is_bounded_and_keeps_the_proof_of_open_findings",
        ("store/writer.py", "tool = :tool AND closed_at IS NULL", "0"),
    ),
}


def is_caught(test, *edits):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        for file, old, new in edits:
            path = copy / "tracer" / file
            assert old in path.read_text(), f"{file} no longer holds {old!r}"
            path.write_text(path.read_text().replace(old, new, 1))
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


main()
