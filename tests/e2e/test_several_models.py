"""`sluice serve --models`: several models on one port, under one memory budget."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.browser import ENTER, chromium
from support.plain_llama import sampled, write_llama, write_lora
from support.server import run, serve, wait_for

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Each small model then counts a little over 1 GiB, so a budget says how many fit.
BIG_CACHE = ["--kv-cache-memory-bytes", "1G"]


def serve_models(folder, models, *flags, **options):
    (folder / "models.yaml").write_text(json.dumps(models, default=str))
    return serve(f"--models={folder / 'models.yaml'}", "--threads", 1, *flags, **options)


def statuses(server):
    return {card["id"]: card["status"] for card in server.http.get("/v1/models").json()["data"]}


def loaded(server):
    return "".join(name for name, status in statuses(server).items() if status == "loaded")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return {name: write_llama(tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("abc")}


def test_one_server_chats_embeds_and_reranks_with_real_models(smollm2, tmp_path):
    models = {"embedder": MINILM, "reranker": {"model": MARCO, "pinned": True}}
    models["chat"] = {"model": smollm2, "max-model-len": 2000, "served-model-name": "gpt-4o"}
    with serve_models(tmp_path, models) as server:
        cards = {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}
        assert statuses(server) == dict.fromkeys(["embedder", "chat", "gpt-4o"], "unloaded") | {
            "reranker": "loaded"
        }
        assert [cards[name]["max_model_len"] for name in models] == [256, 512, 2000]
        assert [cards[name]["supported_tasks"][0] for name in models] == ["embed", "classify", "generate"]

        question = "What is the capital of France?"
        texts = ["Bananas are yellow.", "Paris is the capital of France."]
        data = server.openai.embeddings.create(model="embedder", input=[question, *texts]).data
        query, far, near = (np.array(item.embedding) for item in data)
        assert query @ near > 0.7 and query @ far < 0.2
        best = server.post("/v1/rerank", model="reranker", query=question, documents=texts)["results"][0]
        assert best["index"] == 1
        ask = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 12}
        assert (
            "Paris"
            in server.post("/v1/chat/completions", model="gpt-4o", **ask)["choices"][0]["message"]["content"]
        )
        # With no name, the first model that serves the route answers.
        assert server.http.post("/v1/messages", json=ask).json()["model"] == "chat"

        for name, card in cards.items():
            assert server.http.get(f"/v1/models/{name}").json() == card | {"status": "loaded"}
        wrong = server.http.post("/v1/chat/completions", json={"model": "embedder", **ask})
        assert wrong.status_code == 404 and "the model embedder cannot serve" in wrong.text
        unknown = server.http.post("/v1/embeddings", json={"model": "other", "input": "Hi"})
        assert unknown.status_code == 404 and "embedder, reranker, chat, gpt-4o" in unknown.text
        assert "eos_token" in server.http.get("/tokenizer_info?model=chat").json()

        for name in models:
            assert server.metric("vllm:prompt_tokens_total", f'model_name="{name}"') > 0
        kinds = re.findall("# TYPE (.*)", server.http.get("/metrics").text)
        assert len(kinds) == len(set(kinds))

        (tmp_path / "claude").write_text(
            '#!/bin/sh\necho "$ANTHROPIC_MODEL $CLAUDE_CODE_MAX_CONTEXT_TOKENS"\n'
        )
        (tmp_path / "opencode").write_text('#!/bin/sh\necho "$OPENCODE_CONFIG_CONTENT"\n')
        for client in ("claude", "opencode"):
            (tmp_path / client).chmod(0o755)

        def launch(*arguments):
            return run("launch", *arguments, "--url", server.url, env={"PATH": str(tmp_path)})

        assert launch("claude").stdout == "chat 2000\n"
        assert "embedder at" in launch("claude", "--model", "embedder").stderr
        assert list(json.loads(launch("opencode").stdout)["provider"]["sluice"]["models"]) == [
            "chat",
            "gpt-4o",
        ]


def test_the_least_recently_used_model_makes_room_and_a_pinned_one_never_does(small, tmp_path):
    models = {"p": {"model": small["a"], "pinned": "yes"}, **small}
    with serve_models(tmp_path, models, *BIG_CACHE, "--models-memory-bytes", "3.5G") as server:
        assert loaded(server) == "p"
        for name, expected in zip("abacb", ["pa", "pab", "pab", "pac", "pbc"], strict=True):
            sampled(server, name)
            assert loaded(server) == expected
        assert 3 * 2**30 < server.metric("sluice:model_budget_bytes") <= 3.5 * 2**30
        assert server.metric("sluice:model_loads_total", 'model_name="b"') == 2
        assert sampled(server, "p") == sampled(server, "a") != sampled(server, "b")


def test_swaps_under_a_tight_budget_lose_no_request_and_change_no_bit(small, tmp_path):
    expected = {}
    for name, folder in small.items():
        with serve(folder, "--threads", 1) as alone:
            expected[name] = sampled(alone, max_tokens=40)
    names = random.Random(0).choices("abc", k=150)
    with serve_models(tmp_path, small, *BIG_CACHE, "--models-memory-bytes", "1.5G") as server:

        def ask(index, name):
            if index % 5 == 0:  # a client that leaves must hold nothing
                body = {"model": name, "prompt": "Hi", "stream": True, "max_tokens": 5000, "ignore_eos": True}
                with server.http.stream("POST", "/v1/completions", json=body) as reply:
                    assert reply.status_code == 200
            assert server.metric("sluice:model_budget_bytes") <= 1.5 * 2**30
            return sampled(server, name, max_tokens=40)

        with ThreadPoolExecutor(12) as threads:
            assert list(threads.map(ask, range(len(names)), names)) == [expected[name] for name in names]
        assert server.metric("sluice:model_loads_total") > 3
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_busy_model_finishes_before_it_makes_room(small, tmp_path):
    flags = [*BIG_CACHE, "--models-memory-bytes", "1.5G", "--enable-control-routes"]
    with serve_models(tmp_path, small, *flags) as server, ThreadPoolExecutor() as threads:
        server.http.post("/pause?mode=keep&model=a")
        background = server.post(
            "/v1/responses", model="a", input="Hi", background=True, max_output_tokens=20
        )
        other = threads.submit(sampled, server, "b")
        wait_for(lambda: statuses(server)["b"] == "loading")
        assert loaded(server) == "a" and not other.done()
        server.http.post("/resume")
        assert other.result() and loaded(server) == "b"
        assert server.http.get(f"/v1/responses/{background['id']}").json()["status"] in (
            "completed",
            "incomplete",
        )
        assert loaded(server) == "b"
        server.http.post("/sleep")
        assert set(statuses(server).values()) == {"sleeping"}
        server.http.post("/wake_up")
        assert loaded(server) == "b"


def test_a_sleep_does_not_wait_for_a_load_that_a_paused_model_holds_up(small, tmp_path):
    flags = [*BIG_CACHE, "--models-memory-bytes", "1.5G", "--enable-control-routes"]
    with serve_models(tmp_path, small, *flags) as server, ThreadPoolExecutor() as threads:
        server.http.post("/pause?mode=keep&model=b")
        server.post("/v1/responses", model="b", input="Hi", background=True)
        other = threads.submit(server.http.post, "/v1/completions", json={"model": "a", "prompt": "Hi"})
        wait_for(lambda: statuses(server)["a"] == "loading")
        assert server.http.post("/sleep", timeout=60).status_code == 200
        assert other.result().status_code == 503 and loaded(server) == ""


def test_caches_share_the_budget_so_that_models_which_fit_together_stay(small, tmp_path):
    models = {**small, "c": {"model": small["c"], "lora-modules": [f"tuned={write_lora(tmp_path / 'lora')}"]}}
    with serve_models(tmp_path, models, "--models-memory-bytes", "1G") as server:
        assert sampled(server, "tuned") != sampled(server, "c")
        sampled(server, "a")
        sampled(server, "b")
        assert loaded(server) == "abctuned"
        assert 0.99 * 2**30 < server.metric("sluice:model_budget_bytes") <= 2**30


def test_a_model_that_fails_to_load_fails_only_its_own_requests(small, tmp_path):
    damaged = write_llama(tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{")
    models = {"absent": {"model": tmp_path / "absent", "pinned": True}, "damaged": damaged, "a": small["a"]}
    models["huge"] = {"model": small["b"], "kv-cache-memory-bytes": "2G"}
    with serve_models(tmp_path, models, "--models-memory-bytes", "1G") as server:
        for name, cause in (("absent", "log has"), ("damaged", "log has"), ("huge", "--models-memory-bytes")):
            reply = server.http.post("/v1/completions", json={"model": name, "prompt": "Hi"})
            assert reply.status_code == 503 and cause in reply.text and str(tmp_path) not in reply.text
            assert sampled(server, "a") and server.http.get("/health").status_code == 200
        assert statuses(server) == dict.fromkeys(models, "failed") | {"a": "loaded"}
        assert "tokenizer" in server.log()
        write_llama(tmp_path / "absent")
        body = {"model": "absent", "prompt": "Hi", "max_tokens": 1}
        wait_for(lambda: server.http.post("/v1/completions", json=body).status_code == 200, pause=0.5)


def test_the_page_offers_every_model(small, tmp_path):
    with (
        serve_models(tmp_path, {"a": small["a"], "<b>": small["b"], "e": MINILM}) as server,
        chromium() as browser,
    ):
        browser.open(server.url)
        browser.wait_for_text("#models", "a (unloaded)<b> (unloaded)e (unloaded)")
        browser.click("#models option:nth-child(2)")
        browser.fill("#max_tokens", "3")
        browser.type("#text", "Hi" + ENTER)
        browser.wait_for_text("#models", "a (unloaded)<b>e (unloaded)")
        browser.click("#models option:nth-child(3)")
        browser.wait_for_text("#task", "Embed")
        browser.type("#texts", "Hello")
        browser.click("#run")
        browser.wait_for_text("#results", "Vector of 384")
        assert loaded(server) == "<b>e" and not browser.script_errors()


def dry_run(folder, text, *flags):
    (folder / "models.yaml").write_bytes(text.encode())
    return run("serve", "--models", folder / "models.yaml", "--dry-run", *flags)


def test_an_entry_is_laid_over_the_command_line(tmp_path):
    text = "\ufeff1.10: &base\r\n  Model: org/one\r\n  max_model_len: 4k\r\n\r\n"
    text += "two:\r\n  <<: *base\r\n  Pinned: Yes\r\n"
    result = dry_run(tmp_path, text + "three: org/three\r\n", "--max-model-len", 100)
    models = json.loads(result.stdout)["models"]
    assert {name: (one["model"], one["max_model_len"], one["pinned"]) for name, one in models.items()} == {
        "1.10": ("org/one", 4000, False),
        "two": ("org/one", 4000, True),
        "three": ("org/three", 100, False),
    }


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("# none yet\n", [], "lists no model"),
        ("- model: x\n", [], "line 1: expected lines of the form `name:"),
        ("a:\n  model: x\n  port: 1\n", [], "line 3: --port is for the whole server"),
        ("a:\n  model: x\n  max-modle-len: 1\n", [], "line 3: unknown flag --max-modle-len"),
        ("a:\n  model: x\n  pinned: often\n", [], "line 3: pinned must be true or false"),
        ("a:\n  model: x\nmax-model-len: 5\n", [], 'line 3: "max-model-len" is a flag'),
        ("a:\n  model: x\n  model: y\n", [], "line 3: a second `model`"),
        ("a:\n\tmodel: x\n\tdtype: half\n", [], "indented with tabs"),
        ("a:\n  dtype: half\n", [], 'line 1: "a" has no `model`'),
        ("a: x\nb: y\na: z\n", [], 'line 3: the name "a" is used twice'),
        ("a: x\nb: {model: y, served-model-name: a}\n", [], 'line 2: the name "a" is used twice'),
        ("a: {model: x, tool-call-parser: nothing}\n", [], "line 1: --tool-call-parser"),
        ("a: x\n", ["--model", "y"], "--model cannot be used with --models"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(tmp_path, text, flags, words):
    result = dry_run(tmp_path, text, *flags)
    assert result.returncode == 2 and words in result.stderr


def test_only_serve_takes_several_models():
    assert "only `sluice serve`" in run("check", "--models", "models.yaml").stderr
    assert "needs --models" in run("serve", "x", "--models-memory-bytes", "1G").stderr
