"""Drives one headless Chromium through its DevTools pipe, so that keys, the mouse and fingers are the browser's own."""

import itertools
import json
import os
import select
import shutil
import signal
import subprocess

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--disable-extensions"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *("--remote-debugging-pipe", "--disable-smooth-scrolling", *(["--no-sandbox"] if os.geteuid() == 0 else [])),
]
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}
KEY_CODES |= {"ArrowDown": 40}
WATCHER = """
window.troubles = [];
addEventListener("error", (event) => troubles.push(event.message));
addEventListener("unhandledrejection", (event) => troubles.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => troubles.push(event.blockedURI));
window.all = (selector) => [...document.querySelectorAll(selector)];
"""


class Browser:
    def __init__(self, profile):
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, f"--user-data-dir={profile}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([*command, *FLAGS, "about:blank"], bufsize=0, start_new_session=True, **pipes)
        self._ids, self._unread, self._session = itertools.count(1), b"", {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        self.send("Page.enable")
        self.send("Page.addScriptToEvaluateOnNewDocument", source=WATCHER)
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        self._process.stdin.close()  # which ends it
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdout.close()

    def send(self, method, until=None, **params):
        """Gives the result, once the event `until` has come too."""
        message = {"id": next(self._ids), "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        result = None
        while result is None or until:
            reply = self._receive()
            until = None if reply.get("method") == until else until
            if reply.get("id") == message["id"]:
                assert "error" not in reply, reply
                result = reply["result"]
        return result

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "the browser does not answer"
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "the browser has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def __call__(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def pretend(self, phone=False, dark=False):
        width, height = (390, 800) if phone else (1280, 800)
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=phone)
        self.send("Emulation.setTouchEmulationEnabled", enabled=phone)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.send("Emulation.setEmulatedMedia", features=[scheme])

    def open(self, page):
        self.send("Page.navigate", until="Page.loadEventFired", url=page.as_uri())
        self.settle()

    def reload(self):
        self.send("Page.reload", until="Page.loadEventFired")
        self.settle()

    def settle(self):
        """Until what the page has put off is done, and drawn."""
        self("new Promise((done) => setTimeout(() => requestAnimationFrame(() => setTimeout(done))))")

    def texts(self, selector):
        return self(f"all({json.dumps(selector)}).map((node) => node.textContent)")

    def spot(self, selector, share=0.5):
        """Scrolls the element into view, and gives the point at that share of its width."""
        node = f"all({json.dumps(selector)})[0]"
        box = self(f"{node}.scrollIntoView({{block: 'center'}}), {node}.getClientRects()[0].toJSON()")
        self.settle()
        return {"x": box["left"] + share * box["width"], "y": box["top"] + box["height"] / 2}

    def mouse(self, kind, spot, button="none"):
        self.send("Input.dispatchMouseEvent", type=f"mouse{kind}", button=button, clickCount=1, **spot)

    def drag(self, start, end):
        for kind, spot in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.mouse(kind, spot, "left")
        self.settle()

    def click(self, selector):
        self.drag(*[self.spot(selector)] * 2)

    def tap(self, spot):
        self.send("Input.synthesizeTapGesture", gestureSourceType="touch", **spot)
        self.settle()

    def swipe(self, spot, right, down):
        self.send("Input.dispatchTouchEvent", type="touchStart", touchPoints=[spot])
        for share in (0.25, 0.5, 0.75, 1, 1):
            moved = {"x": spot["x"] + share * right, "y": spot["y"] + share * down}
            self.send("Input.dispatchTouchEvent", type="touchMove", touchPoints=[moved])
        self.send("Input.dispatchTouchEvent", type="touchCancel", touchPoints=[])  # lifting it would fling the page
        self.settle()

    def press(self, *keys):
        for key in keys:
            text = "\r" if key == "Enter" else key if len(key) == 1 else ""
            code = KEY_CODES.get(key, 0)
            self.send("Input.dispatchKeyEvent", type="keyDown", key=key, text=text, windowsVirtualKeyCode=code)
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)
        self.settle()
