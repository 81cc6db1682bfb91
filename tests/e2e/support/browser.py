"""Headless Chromium, through the few calls of the WebDriver protocol that the tests need."""

import base64
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import httpx

from support.server import free_port, wait_for

ENTER, ESCAPE = "\ue007", "\ue00c"
ARGUMENTS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
ARGUMENTS += " --disable-component-update --disable-sync --no-proxy-server"


class Browser:
    def __init__(self, http):
        self.http = http
        arguments = [*ARGUMENTS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        options = {
            "binary": shutil.which("chromium"),
            "args": arguments + ["--no-sandbox"] * (os.geteuid() == 0),
        }
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
        started = http.post("/session", json={"capabilities": {"alwaysMatch": wanted}})
        self.session = "/session/" + started.raise_for_status().json()["value"]["sessionId"]

    def post(self, path, **body):
        reply = self.http.post(self.session + path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["value"]

    def devtools(self, command, **params):
        return self.post("/goog/cdp/execute", cmd=command, params=params)

    def open(self, url):
        self.post("/url", url=url)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **size)

    def throttle(self, bytes_per_second):
        """-1 takes the limit off."""
        self.devtools("Network.enable")
        speeds = {"downloadThroughput": bytes_per_second, "uploadThroughput": -1}
        self.devtools("Network.emulateNetworkConditions", offline=False, latency=0, **speeds)

    def evaluate(self, expression, *arguments):
        return self.post("/execute/sync", script=f"return {expression}", args=arguments)

    def element(self, selector):
        (name,) = self.post("/element", using="css selector", value=selector).values()
        return "/element/" + name

    def type(self, selector, text):
        self.post(self.element(selector) + "/value", text=text)

    def fill(self, selector, text):
        """As pasting over what is there."""
        paste = "Object.assign(document.querySelector(arguments[0]), {value: arguments[1]})"
        self.evaluate(paste + ".dispatchEvent(new Event('input', {bubbles: true}))", selector, text)

    def click(self, selector):
        self.post(self.element(selector) + "/click")

    def each(self, selector, expression):
        return self.evaluate(
            f"[...document.querySelectorAll(arguments[0])].map((it) => {expression})", selector
        )

    def texts(self, selector):
        return self.each(selector, "it.textContent")

    def wait_for_text(self, selector, text):
        try:
            wait_for(
                lambda: text in " ".join(self.each(selector, "it.hidden ? '' : it.textContent")), pause=0.1
            )
        except AssertionError:
            raise AssertionError(f"{selector} never had {text!r}: {self.texts(selector)}") from None

    def overflows(self):
        return self.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")

    def script_errors(self):
        return [
            entry["message"] for entry in self.post("/se/log", type="browser") if entry["source"] != "network"
        ]

    def keep_picture(self, name):
        if folder := os.environ.get("SLUICE_SCREENSHOTS"):
            picture = self.http.get(self.session + "/screenshot").json()["value"]
            Path(folder, name).write_bytes(base64.b64decode(picture))


@contextlib.contextmanager
def chromium():
    port = free_port()
    with (
        subprocess.Popen(["chromedriver", f"--port={port}"], stdout=subprocess.DEVNULL) as driver,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return http.get("/status").status_code == 200

        try:
            wait_for(is_up)
            browser = Browser(http)
            yield browser
            http.delete(browser.session)
        finally:
            driver.terminate()
