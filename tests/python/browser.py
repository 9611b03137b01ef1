"""Headless Chromium, driven over the DevTools protocol on a pair of pipes."""

import base64
import json
import os
import select
import signal
import subprocess
import time

FLAGS = [
    "--headless",
    "--no-sandbox",  # which needs more than a container allows
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
]
PATIENCE = 120


class Browser:
    def __init__(self, profile):
        # Chromium reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", *FLAGS]
        self.process = subprocess.Popen(
            [*command, f"--user-data-dir={profile}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self.unread, self.last_id, self.events, self.session = b"", 0, [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Network", "Log", "Runtime":
            self.call(f"{domain}.enable")

    def ask(self, method, **params):
        self.last_id += 1
        message = {"id": self.last_id, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"no answer to {method}"
                received = self.process.stdout.read(1 << 20)
                assert received, "Chromium has ended"
                self.unread += received
            text, _, self.unread = self.unread.partition(b"\0")
            reply = json.loads(text)
            if reply.get("id") == self.last_id:
                return reply
            self.events.append(reply)

    def call(self, method, **params):
        reply = self.ask(method, **params)
        assert "error" not in reply and "exceptionDetails" not in reply["result"], reply
        return reply["result"]

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def wait_for(self, condition):
        """It may raise, or be cut off by a reload, until it holds."""
        deadline = time.monotonic() + PATIENCE
        while True:
            reply = self.ask("Runtime.evaluate", expression=f"Boolean({condition})")
            if reply.get("result", {}).get("result", {}).get("value") is True:
                return
            assert time.monotonic() < deadline, f"never true: {condition}"
            time.sleep(0.05)

    def open(self, path, width=1280, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.value("window.left = true")
        self.events = []
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for("!window.left && document.readyState == 'complete'")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map(each => each.textContent)")

    def rows(self, table):
        cells = "[...row.cells].map(cell => cell.textContent)"
        return self.value(f"[...document.querySelectorAll('#{table} tr')].map(row => {cells})")

    def requests(self):
        sent = (event for event in self.events if event.get("method") == "Network.requestWillBeSent")
        return [event["params"]["request"]["url"] for event in sent]

    def complaints(self):
        """Exceptions, and what the console would show, such as a refusal under the page's policy."""
        return [
            each
            for each in self.events
            if each.get("method") in ("Log.entryAdded", "Runtime.exceptionThrown")
        ]

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
