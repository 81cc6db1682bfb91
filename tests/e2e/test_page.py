"""The web page, in headless Chromium. Set SLUICE_SCREENSHOTS to a folder to keep pictures of it."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from support.apis import TIDES
from support.replay import MODEL, call_text, replay, thought_text
from support.server import free_port, wait_for

MARKUP = "<img src=x onerror=\"document.title='taken'\"> High water is at <b>noon</b>."
QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
QUIET += " --disable-component-update --disable-sync --no-proxy-server --window-size=1200,900"


class Browser:
    """The few calls of the WebDriver protocol that these tests need."""

    def __init__(self, http):
        self.http = http
        arguments = QUIET.split() + (["--no-sandbox"] if os.geteuid() == 0 else [])
        options = {"binary": shutil.which("chromium"), "args": arguments}
        started = http.post(
            "/session", json={"capabilities": {"alwaysMatch": {"goog:chromeOptions": options}}}
        )
        self.session = "/session/" + started.raise_for_status().json()["value"]["sessionId"]

    def post(self, path, **body):
        reply = self.http.post(self.session + path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["value"]

    def element(self, selector):
        (name,) = self.post("/element", using="css selector", value=selector).values()
        return "/element/" + name

    def type(self, selector, text):
        self.post(self.element(selector) + "/value", text=text)

    def click(self, selector):
        self.post(self.element(selector) + "/click")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((found) => found.textContent)"
        return self.post("/execute/sync", script=script, args=[selector])

    def keep_picture(self, name):
        if folder := os.environ.get("SLUICE_SCREENSHOTS"):
            picture = self.http.get(self.session + "/screenshot").json()["value"]
            Path(folder, name).write_bytes(base64.b64decode(picture))


@pytest.fixture
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromium-driver are not installed")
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
            started = Browser(http)
            yield started
            http.delete(started.session)
        finally:
            driver.terminate()


def test_a_chat_shows_reasoning_calls_and_text_apart_and_as_text(browser):
    enter = "\ue007"
    call = thought_text("hermes", "I need the table.") + call_text("hermes", "tides", {"harbour": "Marram"})
    with replay([call, MARKUP], "--api-key", "k", client={"headers": {"x-api-key": "k"}}) as server:
        browser.post("/url", url=server.url)
        wait_for(lambda: "API key" in browser.texts("#model")[0])
        browser.type("#key", "k" + enter)
        wait_for(lambda: MODEL in browser.texts("#model")[0])
        browser.click("form summary")
        browser.type("#tools", json.dumps([{"type": "function", "function": TIDES}]))
        browser.type("#text", "When is high water?" + enter)
        wait_for(lambda: browser.texts("article details"))
        assert [text.strip() for text in browser.texts(".reasoning")] == ["I need the table."]
        assert [text.replace(" ", "") for text in browser.texts(".call")] == ['tides{"harbour":"Marram"}']

        browser.type("#text", "12:00" + enter)
        wait_for(lambda: len(browser.texts("article details")) == 4)
        assert (browser.texts(".content"), browser.texts("article img, article b")) == ([MARKUP], [])
        for place in (
            "article:last-child details:first-of-type",
            "article:nth-child(2) details:last-of-type",
        ):
            browser.click(place + " summary")
        wait_for(lambda: "tool\n12:00" in browser.texts("article:last-child details pre")[0])
        wait_for(lambda: browser.texts("article details pre")[1] == call + "<|im_end|>")

        wait_for(lambda: "peak 0" not in browser.texts("figcaption b")[0])
        assert f"sluice launch claude --url {server.url} --api-key KEY" in browser.texts("#clients pre")
        browser.click("#clients summary")
        browser.keep_picture("chat.png")
