"""Draws docs/report.png from real passes: `sudo .venv/bin/pytest tests/report/picture.py`."""

import base64
import itertools
import os
import re

from tests.report.real import append, start_on, write_page
from tests.support.box import finish
from tests.support.observing import judged, start_observer, stop_observer
from tests.support.world import CHECKOUT

SUBJECTS = """audio auth backup cam cert chat clock cpu cron disk dns door fan feed gate gpu job
    key lan log mail map net node power queue relay sensor task time voice vpn web wifi zone"""
VERBS = """beat check clean count fetch find get list load ping poll probe pull push read scan
    send stat sync watch"""
EMIT = 'echo "$*" >> "$MESH_HOME/events.log"'
BODIES = {
    "cam-probe": "emit camera found",
    "chat-send": "emit message sent",
    "wifi-scan": "emit scan done",
    "voice-beat": '# doctor-artifact: $MESH_HOME/voice-beat.log 30m\necho alive >> "$MESH_HOME/voice-beat.log"',
    "dns-ping": 'date > "$MESH_HOME/dns.cache"',
    "job-send": 'echo sent >> "$MESH_HOME/jobs.log"',
    "cam-scan": "exit 2",
    "key-probe": "exit 1",
}
# A machine with the default folders needs none of these.
_BOX_FLAGS = r' <span class="word">--(?:state|config|user|copy-dir|watch|tools)</span> (?:<span.*?</span>|\w+)'
CONFIG = """[tool.mesh-dns-ping]
accept = [{path = "dns.cache", reason = "only a cache"}]
"""


def test_draw_the_page(box, browser):
    for subject, verb in itertools.product(SUBJECTS.split(), VERBS.split()):
        box.tool(f"mesh-{subject}-{verb}", BODIES.get(f"{subject}-{verb}", "sleep 0.02"))
    box.write(box.bin / "emit", f"#!/bin/bash\n{EMIT}\n", 0o755)
    config = box.config(CONFIG)
    for days_ago in range(20, -1, -1):
        if days_ago == 9:
            box.tool("mesh-job-send")
        if days_ago not in (12, 5, 4):
            finish(start_on(box, days_ago + 0.2, "sweep", "--budget", "6s", *config))
    observer = start_observer(box, *config)
    judged(box, "mesh-voice-beat")
    for name in ("mesh-gate-push", "mesh-lan-list"):
        append(box.bin / name, "# edited")
    box.tool("mesh-zone-wake")

    page = write_page(box)
    stop_observer(observer)
    text = page.read_text().replace(f"{box.mesh}", "~/.mesh").replace(f"{box.bin}", "~/.local/bin")
    text = re.sub(_BOX_FLAGS, "", text).replace(f"{box.root}/shifted-", "/usr/local/bin/")
    page.write_text(text.replace(f"on {os.uname().nodename}", "on node-1"))
    browser.open(page)
    assert "forgeries were contained" in browser.text("#action")
    clip = {"x": 0, "y": 0, "width": 1280, "height": 1560, "scale": 1}
    shot = browser.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
    (CHECKOUT / "docs/report.png").write_bytes(base64.b64decode(shot["data"]))
