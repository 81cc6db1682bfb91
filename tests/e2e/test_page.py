"""The web pages, in headless Chromium. Set SLUICE_SCREENSHOTS to a folder to keep pictures of them."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import pytest
from support.apis import TIDES
from support.browser import ENTER, ESCAPE, chromium
from support.replay import MODEL, call_text, replay, replay_arguments, thought_text
from support.server import SLUICE, free_port, serve, wait_for

MARKUP = "<img src=x onerror=\"document.title='taken'\"> High water is at <b>noon</b>."
CODE = 'print("<b>")\nif a < b:\n    pass'
MARKDOWN = f"Use **this**:\n\n```python\n{CODE}\n```\n\n- one\n- two\n\n![tide](http://example.invalid/t.png)"
MARKDOWN += " [run](javascript:alert(1))\n\n<script>document.title = 'taken'</script>\n\n<pre><img src=x>"
LONG = "\n\n".join(f"Line {number} of a long reply." for number in range(400))
PHONE = 390, 800


@pytest.fixture(scope="module")
def driver():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(driver):
    driver.resize(1200, 800)
    driver.throttle(-1)
    yield driver
    driver.open("about:blank")
    assert driver.script_errors() == []


def say(browser, text):
    replies = len(browser.texts(".assistant details"))
    browser.fill("#text", text)
    browser.type("#text", ENTER)
    wait_for(lambda: len(browser.texts(".assistant details")) == replies + 2, pause=0.1)


def box(browser):
    return browser.each("#text", "it.value")[0]


def last_prompt(browser):
    return browser.texts(".assistant details pre")[-2]


@contextlib.contextmanager
def started(*arguments, **environment):
    """A server that is not waited for."""
    command = [str(part) for part in (SLUICE, "serve", *arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def test_reasoning_calls_and_text_are_apart_and_labelled_and_a_reload_keeps_them(browser):
    calls = [call_text("hermes", "tides", {"harbour": harbour}) for harbour in ("Marram", "Wick")]
    raw = thought_text("hermes", "I need the table.") + "\n".join(calls)
    with replay([raw, MARKUP], "--api-key", "k", client={"headers": {"x-api-key": "k"}}) as server:
        browser.open(server.url)
        browser.wait_for_text("#notice", "needs an API key")
        browser.type("#key", "wrong")
        browser.wait_for_text("#notice", "The API key is wrong")
        browser.type("#text", "When is high water?" + ENTER)
        browser.wait_for_text("#error", "The API key is wrong")
        assert (box(browser), browser.texts("article")) == ("When is high water?", [])
        browser.fill("#key", "k")
        browser.wait_for_text("#model", MODEL)

        browser.fill("#tools", "[{oops")
        browser.type("#text", ENTER)
        browser.wait_for_text("#error", "The tools in Settings are not valid JSON")
        browser.fill("#tools", json.dumps([{"type": "function", "function": TIDES}]))
        say(browser, box(browser))
        assert last_prompt(browser).count("When is high water?") == 1
        assert browser.texts(".reasoning") == ["I need the table."]
        assert browser.texts(".call .title") == ["call 1 of 2 to tides", "call 2 of 2 to tides"]
        assert [json.loads(text)["harbour"] for text in browser.texts(".call pre")] == ["Marram", "Wick"]
        assert browser.texts(".assistant details pre")[1] == raw + "<|im_end|>"

        browser.wait_for_text("#asked", "Marram")
        browser.type("#text", "12:00" + ENTER)
        browser.post("/refresh")
        browser.wait_for_text("#asked", "Wick")
        browser.keep_picture("calls.png")
        say(browser, "12:40")
        assert "tool\n12:00" in last_prompt(browser) and "tool\n12:40" in last_prompt(browser)
        assert [text.strip() for text in browser.texts(".content")] == [MARKUP]
        assert browser.texts("article img, article b") == []


def test_markdown_is_rendered_but_nothing_in_it_runs_or_loads(browser):
    with replay([MARKDOWN], "--max-model-len", 512) as server:
        browser.open(server.url)
        say(browser, "Show me.")
        assert (browser.texts(".content strong"), browser.texts(".content li")) == (["this"], ["one", "two"])
        assert browser.texts(".content pre") == [CODE]
        assert "monospace" in browser.each(".content pre", "getComputedStyle(it).fontFamily")[0]
        assert browser.each(".content a", "it.href") == ["http://example.invalid/t.png", ""]
        assert browser.texts(".content img, .content script") == [] and browser.texts("title") == ["sluice"]
        assert "<script>document.title" in browser.texts(".content")[0]
        browser.click(".content button")
        browser.type("#text", "\ue009v")  # Ctrl-V
        assert box(browser) == CODE

        browser.fill("#text", "long " * 200)
        browser.type("#text", ENTER)
        browser.wait_for_text("#error", "512")
        assert (box(browser), len(browser.texts("article"))) == ("long " * 200, 2)
        browser.keep_picture("chat.png")
        browser.resize(*PHONE)
        assert not browser.overflows()
        browser.keep_picture("chat-phone.png")
        browser.click("#panel")
        browser.click("#clients summary")
        assert not browser.overflows()
        browser.keep_picture("server-phone.png")


def test_the_view_follows_a_long_reply_and_escape_keeps_its_start(browser):
    with replay([LONG, "Going on."]) as server:
        browser.open(server.url)
        browser.wait_for_text("#model", MODEL)
        place = browser.each("#stop", "it.getBoundingClientRect().top")
        browser.throttle(100_000)
        browser.type("#text", "Count." + ENTER)
        browser.wait_for_text(".content", "Line 30 ")
        assert browser.each("#stop", "it.getBoundingClientRect().top") == place
        browser.type("#text", ESCAPE)
        browser.throttle(-1)
        browser.wait_for_text(".assistant details", "Raw output")
        wait_for(lambda: browser.each("#scroller", "it.scrollHeight - it.scrollTop - it.clientHeight")[0] < 2)
        assert browser.each("#scroller", "it.scrollTop")[0] > 0 and browser.texts(".note") == ["Stopped"]
        partial = browser.texts(".assistant details pre")[1]
        assert LONG.startswith(partial) and "Line 30 " in partial and partial != LONG
        say(browser, "Continue")
        assert partial.strip() in last_prompt(browser)


def test_a_server_that_loads_freezes_or_comes_back_with_another_model_is_noticed(browser, tmp_path):
    port = free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        with started("some/model", "--port", port, **hub):
            wait_for(listens)
            browser.open(f"http://127.0.0.1:{port}")
            browser.wait_for_text("#notice", "The model is still loading")
    browser.wait_for_text("#notice", "The server does not answer")
    arguments = [*replay_arguments(tmp_path, ["Hello."]), "--port", port]
    with started(*arguments) as process:
        browser.wait_for_text("#model", MODEL)
        browser.wait_for_text("#plot-running b", "0")
        process.send_signal(signal.SIGSTOP)
        browser.wait_for_text("#notice", "The server does not answer")
        assert set(browser.texts("figcaption b")) == {"–"}
    with started(*arguments, "--served-model-name", "another"):
        browser.wait_for_text("#model", "another")
        wait_for(lambda: browser.each("#notice", "it.hidden") == [True])


def test_a_long_prompt_shows_progress_and_a_cached_turn_its_own_hit_rate(browser, smollm2):
    with serve(smollm2, "--enable-control-routes", "--max-num-batched-tokens", 16) as server:
        browser.open(server.url)
        browser.wait_for_text("#plot-prefill b", "0")
        browser.fill("#max_tokens", "2")
        browser.fill("#text", "The tide comes in. " * 80)
        browser.type("#text", ENTER)
        wait_for(lambda: server.metric("sluice:prompt_tokens_computed_total") > 0)
        server.http.post("/pause?mode=keep&clear_cache=false")
        done, left = (server.metric(f"sluice:prompt_tokens_{name}") for name in ("computed_total", "pending"))
        browser.wait_for_text(".note", f"{left:.0f} prompt tokens are left")
        server.http.post("/resume")
        browser.wait_for_text(".note", f"Cut off at the limit of tokens · 0 of {done + left:.0f} prompt")
        browser.wait_for_text(".assistant details", "Raw output")
        assert browser.texts("#plot-hits b") == ["0%"]
        say(browser, "And?")
        wait_for(lambda: int(browser.texts("#plot-hits b")[0].rstrip("%")) > 90)
        browser.keep_picture("plots.png")


def test_the_snippets_work_when_pasted(browser, tmp_path):
    key, name = "it's $secret", "my 'model'"
    for client in ("claude", "codex", "opencode"):
        (tmp_path / client).write_text(
            '#!/bin/sh\nprintf "%s\\n" "$@"\nenv | grep -E "^(ANTH|CLAUDE|SLUICE_API|OPENCODE)" | sort'
        )
        (tmp_path / client).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{SLUICE.parent}:/usr/bin:/bin"}

    def paste(text):
        return subprocess.run(
            ["sh", "-c", text], env=environment, capture_output=True, text=True, check=True
        ).stdout

    flags = ["--api-key", key, "--served-model-name", name]
    with replay(["Hello."], *flags, client={"headers": {"x-api-key": key}}) as server:
        browser.open(server.url)
        browser.fill("#key", key)
        browser.wait_for_text("#clients", "curl")
        *agents, exports, model, curl = browser.texts("#clients pre")
        assert len(agents) == 6 and model == name
        for launched, manual in zip(agents[::2], agents[1::2], strict=True):
            assert paste(launched) == paste(manual) and key in paste(manual)
        assert (
            paste(exports + "\nsh -c 'echo \"$OPENAI_BASE_URL $OPENAI_API_KEY\"'")
            == f"{server.url}/v1 {key}\n"
        )
        assert json.loads(paste(curl))["choices"][0]["message"]["content"] == "Hello."


def test_the_api_explorer_sends_an_example_under_a_root_path(browser):
    with replay(
        ["Hello."], "--root-path", "/llm", "--api-key", "k", client={"headers": {"x-api-key": "k"}}
    ) as server:
        browser.open(server.url + "/llm")
        browser.fill("#key", "k")
        browser.click("#docs")
        browser.wait_for_text("#explorer", "/v1/chat/completions")
        assert browser.evaluate("location.pathname") == "/llm/docs"
        browser.click('[data-path="/v1/chat/completions"]')
        browser.wait_for_text(".opblock.is-open textarea", "messages")
        browser.click(".opblock.is-open .execute")
        browser.wait_for_text(".live-responses-table", "Hello.")
        assert f"{server.url}/llm/v1/chat/completions" in browser.texts(".request-url")[0]
        browser.keep_picture("docs.png")
        browser.resize(*PHONE)
        assert not browser.overflows()
        browser.keep_picture("docs-phone.png")


def test_an_embedder_gets_its_own_controls(browser):
    with serve("sentence-transformers/all-MiniLM-L6-v2") as server:
        browser.open(server.url)
        browser.wait_for_text("#task-name", "Embed")
        assert browser.each("#chat", "it.hidden") == [True] and "claude" not in browser.texts("#clients")[0]
        browser.fill("#texts", "The tide is high.\n\nIt is high water.\nI like cheese.")
        browser.click("#run")
        browser.wait_for_text("#results", "Vector of 384")
        same, near, far = map(float, browser.texts("#results td:nth-child(2)"))
        assert same == 1 > near > far
        browser.keep_picture("embedder.png")
        browser.click("#task-name option[value=score]")
        browser.type("#query", "Which food?" + ENTER)
        browser.wait_for_text("#results", "Score")
        assert browser.texts("#results td")[0] == "I like cheese."


def test_an_image_reaches_the_model(browser, tmp_path):
    from support.vision import TOWERS, VisionModel, picture

    (tmp_path / "photo.png").write_bytes(picture(64, 48))
    (tmp_path / "model").mkdir()
    with VisionModel(tmp_path / "model", next(iter(TOWERS))).serve() as server:
        browser.open(server.url)
        wait_for(lambda: browser.each("#attach", "it.hidden") == [False])
        browser.type("#images", str(tmp_path / "photo.png"))
        wait_for(lambda: browser.texts("#attached img"))
        browser.fill("#max_tokens", "2")
        say(browser, "What is this?")
        assert browser.each(".user img", "it.naturalWidth") == [64] and browser.texts("#attached img") == []
        assert server.metric("vllm:mm_cache_queries_total") == 1
