"""Headless Chromium, driven over its debugging pipe. Every wait is for a reply or an event."""

import itertools
import json
import os
import signal
import subprocess
from contextlib import contextmanager

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --remote-debugging-pipe"""
# Chromium reads commands on descriptor 3 and answers on 4.
_ON_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'

_KEYS = {"Tab": (9, ""), "Enter": (13, "\r"), "Backspace": (8, ""), "ArrowRight": (39, "")}


@contextmanager
def start_browser(program, profile):
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    with subprocess.Popen(
        ["sh", "-c", _ON_PIPES, "sh", program, *flags, "about:blank"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PATH": os.environ["PATH"], "HOME": str(profile)},
        start_new_session=True,
    ) as process:
        try:
            yield Browser(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._numbers = process, b"", itertools.count(1)
        self._session, self._events = {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")
        self.call("Page.setLifecycleEventsEnabled", enabled=True)

    def open(self, path, width=1280, scheme="light"):
        # A window cannot be made as narrow as a phone, so the viewport is emulated.
        size = {"width": width, "height": 860, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])
        self._events.clear()
        load = ("load", self.call("Page.navigate", url=path.as_uri())["loaderId"])
        while load not in [(e["name"], e["loaderId"]) for e in self.seen("Page.lifecycleEvent")]:
            self._receive()

    @contextmanager
    def clock_ahead(self, seconds):
        """For the pages that are opened inside."""
        source = f"{{ const now = Date.now; Date.now = () => now() + {seconds * 1000}; }}"
        script = self.call("Page.addScriptToEvaluateOnNewDocument", source=source)
        try:
            yield
        finally:
            self.call("Page.removeScriptToEvaluateOnNewDocument", **script)

    def evaluate(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, selector):
        """What the first such element shows, with single spaces."""
        shown = self.evaluate(f"document.querySelector({json.dumps(selector)}).innerText")
        return " ".join(shown.split())

    def visible(self, selector):
        """The text of each such element that is shown."""
        every = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{every}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def press(self, *keys):
        for key in keys:
            code, text = _KEYS.get(key, (0, key))
            event = {"key": key, "windowsVirtualKeyCode": code}
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def seen(self, method):
        """These events, since the page was opened."""
        return [event["params"] for event in self._events if event["method"] == method]

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message
