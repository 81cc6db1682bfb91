"""LoRA adapters, against peft."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from support.adapters import write_adapter
from support.parity import (
    TINY_BOUNDS,
    assert_close,
    logprobs_with_f16_cache,
    prompt_logprobs,
    random_tokens,
    reference_logprobs,
)
from support.server import free_port, run, serve, wait_for
from support.tiny import PASSAGE, make_model, write_checkpoint

TOKENS = random_tokens()
EXACT = ["--dtype", "float32", "--max-model-len", 1024, "--enable-lora"]


def scored(server, name, tokens=TOKENS):
    named = copy.copy(server)
    named.model = name
    return prompt_logprobs(named, tokens)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj", "lm_head"], "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 70}, "alpha_pattern": {"layers.1.mlp.up_proj": 30}}),
        ("qwen3.5", {}),
        ("gemma4-e4b", {"exclude_modules": ".*vision.*"}),
    ],
)
def test_logprobs_match_peft(tmp_path, variant, settings):
    model = write_checkpoint(tmp_path, variant)
    adapted = write_adapter(tmp_path / "a", model, **settings)
    expected, plain = (logprobs_with_f16_cache(each, TOKENS) for each in (adapted, model))
    assert (expected - plain).abs().mean() > 0.03
    flags = ["--max-num-batched-tokens", 44, "--lora-modules", f"a={tmp_path / 'a'}"]
    with serve(tmp_path, *EXACT, *flags) as server:
        assert_close(scored(server, "a"), expected, **TINY_BOUNDS)
        assert_close(scored(server, server.model), plain, **TINY_BOUNDS)


def test_target_modules_leave_out_the_rest_of_an_adapter(tmp_path):
    adapted = write_adapter(tmp_path / "a", write_checkpoint(tmp_path, "llama"))
    for name, tensor in adapted.state_dict().items():
        if "lora_B" in name and "self_attn" not in name:
            tensor.zero_()
    flags = ["--lora-modules", f"a={tmp_path / 'a'}", "--lora-target-modules", "qkv_proj", "o_proj"]
    with serve(tmp_path, *EXACT, *flags) as server:
        assert_close(scored(server, "a"), logprobs_with_f16_cache(adapted, TOKENS), **TINY_BOUNDS)


def test_logprobs_match_peft_on_real_weights(tmp_path, gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(gpt2)(PASSAGE[:500])["input_ids"]
    expected = reference_logprobs(write_adapter(tmp_path, model, fan_in_fan_out=True), tokens)
    assert (expected - reference_logprobs(model, tokens)).abs().mean() > 0.03
    with serve(gpt2, *EXACT, "--lora-modules", json.dumps({"name": "a", "path": str(tmp_path)})) as server:
        assert_close(scored(server, "a", tokens), expected, worst=0.02, mean=0.002)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    model = write_checkpoint(folder, "llama")
    write_adapter(folder / "a", model, seed=1)
    write_adapter(folder / "b", model, seed=2, r=3, target_modules=["o_proj", "gate_proj"])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--served-model-name", "base", "--enable-control-routes"]
    flags += ["--lora-modules", f"a={folder / 'a'}", f"b={folder / 'b'}"]
    with serve(folder, *EXACT, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        yield server


def complete(server, name, prompt=TOKENS):
    reply = server.post(
        "/v1/completions", model=name, prompt=prompt, temperature=0, logprobs=0, min_tokens=16
    )
    assert reply["model"] == name
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


def test_different_loras_share_a_batch_with_bit_identical_results(server):
    names = ["a", "base", "b"]
    alone = [complete(server, name, TOKENS[:20])[0] for name in names]
    assert len({tuple(logprobs) for logprobs in alone}) == 3
    server.http.post("/pause?mode=keep").raise_for_status()
    with ThreadPoolExecutor(3) as pool:
        together = pool.map(lambda name: complete(server, name, TOKENS[:20])[0], names)
        wait_for(lambda: server.http.get("/load").json()["server_load"] == 3)
        assert server.metric(
            "vllm:lora_requests_info", 'waiting_lora_adapters="a,b",running_lora_adapters=""'
        )
        server.http.post("/resume").raise_for_status()
        assert list(together) == alone
    assert server.metric("vllm:lora_requests_info", 'waiting_lora_adapters="",running_lora_adapters=""')


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_every_api_takes_an_adapter(server, route):
    def said(name):
        messages = [{"role": "user", "content": "Hi"}]
        limits = {"max_tokens": 12, "max_output_tokens": 12, "temperature": 0}
        reply = server.post(route, model=name, messages=messages, input=messages, **limits)
        return reply.get("choices") or reply.get("content") or reply["output"][0]["content"]

    assert said("a") == said("a") != said("base")


def test_loading_replacing_and_unloading(server, folder):
    def load(path, **fields):
        body = {"lora_name": "new", "lora_path": str(folder / path), **fields}
        return server.http.post("/v1/load_lora_adapter", json=body)

    def cards():
        return {
            card["id"]: (card["root"], card["parent"])
            for card in server.openai.models.list().model_dump()["data"]
        }

    (with_a, cached_a), (with_b, cached_b), (_, cached) = (
        complete(server, n, TOKENS[50:]) for n in ("a", "b", "base")
    )
    assert cached_a == cached_b == cached == 0
    assert load("a").status_code == 200
    assert cards()["new"] == (str(folder / "a"), "base") and cards()["base"][1] is None
    logprobs, cached = complete(server, "new", TOKENS[50:])
    assert logprobs == with_a and cached > 0
    assert '\\"new\\" is taken' in load("b").text
    assert '\\"base\\" is taken' in load("b", lora_name="base", load_inplace=True).text
    assert load("b", load_inplace=True).status_code == 200
    assert complete(server, "new", TOKENS[50:])[0] == with_b
    for status in (200, 404):
        assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "new"}).status_code == status
    refused = server.http.post("/v1/completions", json={"model": "new", "prompt": "a"})
    assert refused.status_code == 404 and "base, a, b" in refused.text and "new" not in cards()


@pytest.mark.parametrize(
    ("sizes", "settings", "words"),
    [
        ({}, {"use_dora": True}, "use_dora is true"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights is"),
        ({}, {"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight is not one of"),
        ({}, {"spread": float("inf")}, "not finite"),
        ({"intermediate_size": 64}, {}, "has the shape [6, 64]"),
        ({"num_hidden_layers": 3}, {}, "changes layers.2."),
    ],
)
def test_an_adapter_that_would_not_match_is_refused(server, tmp_path, sizes, settings, words):
    write_adapter(tmp_path, make_model("llama", **sizes), **settings)
    reply = server.http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": str(tmp_path)})
    assert reply.status_code == 400 and words in reply.text, reply.text


def test_a_refusal_names_neither_the_hub_nor_its_cache(folder, tmp_path):
    repository, hub = tmp_path / "models--some--empty", f"127.0.0.1:{free_port()}"
    snapshot = repository / "snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "adapter_config.json").write_bytes((folder / "a" / "adapter_config.json").read_bytes())
    (snapshot / "adapter_model.safetensors").write_text("damaged")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://{hub}", "HF_HUB_OFFLINE": "1"}
    with serve(folder, *EXACT, "--enable-lora-routes", env=env) as server:
        for source, words in [("some/empty", "some/empty/adapter_model"), ("some/absent", "the log has")]:
            reply = server.http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": source})
            assert reply.status_code == 400 and words in reply.text, reply.text
            assert str(tmp_path) not in reply.text and hub not in reply.text


def test_the_routes_are_off_unless_asked_for_and_a_bad_module_stops_the_start(folder):
    with serve(folder, *EXACT) as server:
        reply = server.http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "a"})
        assert reply.status_code == 404 and "--enable-lora-routes" in reply.text
    for module, words in [("a", "NAME=PATH"), (f"a={folder}", "has no adapter_config.json")]:
        result = run("serve", folder, "--port", 0, *EXACT, "--lora-modules", module)
        assert result.returncode != 0 and words in result.stderr, result.stderr
