"""Headless Chromium behind its DevTools pipe, for real keys and a real window."""

import contextlib
import json
import os
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


def flags(profile):
    quiet = "gpu quic background-networking component-update sync"
    found = ["--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet.split())]
    return [*found, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={profile}"]


class Browser:
    def __init__(self, process):
        self._process, self._session, self._buffer = process, {}, b""
        target = self._ask("Target.createTarget", url="about:blank")
        self._session = self._ask("Target.attachToTarget", **target, flatten=True)
        self._ask("Page.enable")

    def open(self, url, width=1200, height=800):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._ask("Emulation.setDeviceMetricsOverride", **size)
        for address in "about:blank", url:
            self._ask("Page.navigate", url=address)
            while self.read("[location.protocol, document.readyState]") != [
                address.partition(":")[0] + ":",
                "complete",
            ]:
                pass

    def read(self, script):
        answer = self._ask("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.read(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")

    def click(self, selector):
        self.read(f"document.querySelector({selector!r}).click()")

    def type(self, name, keys):
        self.read("document.querySelector('details').open = true")
        self.read(
            f"{{ const e = document.getElementsByName({name!r})[0]; e.focus(); e.select?.() }}"
        )
        for key in keys:
            code = 13 if key == "\r" else 0
            self._ask(
                "Input.dispatchKeyEvent", type="keyDown", text=key, windowsVirtualKeyCode=code
            )
            self._ask("Input.dispatchKeyEvent", type="keyUp", windowsVirtualKeyCode=code)

    def _ask(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while True:
            while b"\0" not in self._buffer:
                data = self._process.stdout.read(1 << 16)
                assert data, "Chromium ended"
                self._buffer += data
            text, _, self._buffer = self._buffer.partition(b"\0")
            if "id" in (answer := json.loads(text)):
                return answer["result"]


@contextlib.contextmanager
def browser(profile):
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 1>&2', "sh", CHROMIUM, "--remote-debugging-pipe"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, *flags(profile)], **pipes) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
