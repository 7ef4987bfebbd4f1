"""A real pass, killed at random moments. `make soak` does it 2,000 times."""

import os
import random
import re
import time

import pytest

from tests.support.box import finish

KILLS = 2000 if os.environ.get("MESHTRACE_TEST_SOAK") else 8
NAMES = [f"mesh-{number:02}" for number in range(40)]


@pytest.mark.timeout(300 + 10 * KILLS)
def test_random_kills_lose_no_result_and_the_corpus_is_covered(box):
    rng = random.Random(2700)
    for name in NAMES:
        box.tool(name, f'sleep 0.01; echo alive >> "$MESH_HOME/{name}.out"')
    reported, last_run = set(), 0
    for kill in range(KILLS):
        backend = "ebpf" if kill % 8 == 7 else "fanotify"
        sweep = box.start("sweep", "--backend", backend, bufsize=0)
        # One kill in four lands in start-up; the rest after a few results, at any point of a run.
        lines = [sweep.stderr.readline() for _ in range(rng.randint(5, 9) if kill % 4 else 0)]
        time.sleep(rng.uniform(0, 0.03 if lines else 0.6))
        sweep.kill()
        told = re.findall(r"(mesh-\d+) forgery", b"".join(lines).decode() + finish(sweep).err)
        reported.update(told)

        status = box.read("status")
        assert reported <= {finding["tool"] for finding in status["findings"]}
        assert reported.isdisjoint(status["never_swept"])
        newest = max((finding["run"] for finding in status["findings"]), default=0)
        assert newest >= last_run + len(told)
        last_run = newest
    assert len(reported) >= min(len(NAMES), 5 * (KILLS - KILLS // 4))
    assert status["quarantined"] == []
