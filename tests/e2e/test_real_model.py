"""Real models behind the official client."""

import json
import re
import socket

import pytest
from support.apis import APIS, TIDES, ask, request_body
from support.replay import write_model
from support.server import GPT2, GPT2_CHAT, run, serve, wait_for

PLAIN = "/v1/completions"
STORY = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 1.5}


@pytest.fixture(scope="module")
def server():
    with serve(
        *GPT2_CHAT,
        "--seed",
        7,
        "--max-num-seqs",
        4,
        "--scheduling-policy",
        "priority",
        "--enable-control-routes",
    ) as running:
        yield running


def texts(server, **body):
    return [choice["text"] for choice in server.post(PLAIN, **{**STORY, **body})["choices"]]


def test_the_official_client_gets_an_answer_that_ends_by_itself(smollm2):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(smollm2) as server:
        reply = server.openai.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=100
        )
        assert "Maximum concurrency for 8192 tokens" in server.log()
    assert "Paris" in reply.choices[0].message.content and reply.choices[0].finish_reason == "stop"


def test_every_api_gives_the_same_answer_streamed_and_whole(server):
    first, *others = (
        ask(server, api, request_body(api, "Name a fruit.", limit=6) | {"temperature": 0}, streamed)
        for api in APIS
        for streamed in (False, True)
    )
    assert first.text and others == [first] * 5


def test_choices_differ_and_a_seed_repeats_them(server):
    choices = texts(server, n=3, seed=1)
    assert len(set(choices)) == 3 and texts(server, n=3, seed=1) == choices
    assert texts(server) != texts(server)


def test_sampling_fields_reach_the_sampler(server):
    greedy = texts(server, temperature=0)
    assert texts(server, top_k=1) == texts(server, top_p=0.001) == texts(server, min_p=1) == greedy
    (token,) = server.post("/tokenize", prompt=" fish")["tokens"]
    fish = {"logit_bias": {token: 100}, "temperature": 0}
    assert texts(server, **fish) == [" fish" * 8]
    stopped = server.post(PLAIN, **STORY | fish, stop_token_ids=[token], min_tokens=2)
    assert (stopped["choices"][0]["stop_reason"], stopped["usage"]["completion_tokens"]) == (token, 3)
    loop = {"prompt": "The cat sat on the mat.", "temperature": 0, "max_tokens": 14}
    plain = texts(server, **loop)
    for penalty in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
        assert texts(server, **loop, **{penalty: 2}) != plain, penalty


def test_structured_output(server):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    forms = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}},
    }
    for api, form in forms.items():
        turn = ask(
            server, api, request_body(api, "All well?", limit=40) | form | {"temperature": 0}, streamed=True
        )
        assert list(json.loads(turn.text)) == ["ok"]
    assert texts(server, guided_choice=["yes", "no"])[0] in ("yes", "no")
    assert texts(server, structured_outputs={"regex": "[0-9]{3}"})[0].isdigit()


def test_an_opened_call_names_an_offered_tool_unless_the_grammar_is_off(server):
    body = request_body("chat", "What is the capital of France?", [TIDES], limit=8)
    body["messages"].append({"role": "assistant", "content": '<tool_call>\n{"name": "'})
    body |= {"continue_final_message": True, "add_generation_prompt": False, "temperature": 0}
    with serve(*GPT2_CHAT, "--no-constrain-tool-calls") as free:
        held, unheld = (
            running.post("/v1/chat/completions", **body)["choices"][0]["message"]
            for running in (server, free)
        )
    assert held["tool_calls"][0]["function"]["name"] == "tides"
    assert "tides" not in json.dumps(unheld)


def test_usage_shows_cached_tokens_until_the_cache_is_reset(server):
    body = request_body("messages", "Count the sheep. " * 30, limit=1)
    cold, warm = (server.post("/v1/messages", **body)["usage"] for _ in range(2))
    assert warm["cache_read_input_tokens"] > 100
    parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
    assert sum(warm[part] for part in parts) == sum(cold[part] for part in parts)
    assert server.post("/v1/messages", **body, cache_salt="other")["usage"]["cache_read_input_tokens"] == 0
    server.post("/reset_prefix_cache")
    assert server.post("/v1/messages", **body)["usage"]["cache_read_input_tokens"] == 0


def test_echo_scores_a_cached_prompt_as_lm_eval_needs(server):
    body = {
        "prompt": "The capital of France is Paris. " * 6,
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "temperature": 0,
    }
    cold, warm = (server.post(PLAIN, **body)["choices"][0]["logprobs"] for _ in range(2))
    assert cold == warm and cold["token_logprobs"][0] is None
    for token, logprob, top in list(
        zip(cold["tokens"], cold["token_logprobs"], cold["top_logprobs"], strict=True)
    )[1:]:
        assert top[token] == logprob
    assert cold["token_logprobs"][-1] == max(cold["top_logprobs"][-1].values())


def test_a_disconnect_frees_the_kv_blocks(server):
    content = json.dumps({"prompt": "A", "max_tokens": 1000, "ignore_eos": True})
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            f"POST {PLAIN} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:request_success_total", "abort") == 1


def test_a_lower_priority_runs_first(server):
    server.http.post("/pause?mode=keep&clear_cache=false")
    long = {"input": "Count.", "background": True, "ignore_eos": True, "max_output_tokens": 1000}
    ids = [server.post("/v1/responses", **long)["id"] for _ in range(4)]
    with server.http.stream("POST", PLAIN, json={**STORY, "stream": True, "priority": -1}) as urgent:
        server.http.post("/resume")
        assert urgent.read().endswith(b"[DONE]\n\n")
    assert [server.post(f"/v1/responses/{name}/cancel")["status"] for name in ids] == ["cancelled"] * 4


def test_flags_reach_the_backend_and_the_engine(tmp_path):
    write_model(tmp_path, "hermes", published=False)
    flags = [
        "--threads",
        1,
        "--quantization",
        "int8",
        "--kv-cache-dtype",
        "fp8",
        "--kv-cache-memory-bytes",
        "360M",
    ]
    flags += ["--max-num-batched-tokens", 4]
    with serve(GPT2, *flags, "--tokenizer", tmp_path, "--no-enable-prefix-caching") as server:
        usage = [server.post(PLAIN, prompt="x" * 40, max_tokens=1)["usage"] for _ in range(2)][-1]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (40, 0)
        assert server.metric("sluice:engine_steps_total") >= 19
        weights, tokens = re.search(
            r"([\d.]+) MiB of weights, 1 threads.*?size: (\d+) tokens", server.log(), re.S
        ).groups()
    # Even in 16 bits, the weights are 237 MiB and that cache holds 10,240 tokens.
    assert float(weights) < 200 and int(tokens) > 19000


def test_the_servers_seed_repeats_a_run_and_a_small_cache_shortens_the_context():
    runs = []
    for _ in range(2):
        with serve(GPT2, "--seed", 7, "--num-gpu-blocks-override", 9) as server:
            runs.append(texts(server))
            assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 256
            assert "rather than the model's 1024" in server.log()
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu-memory-utilization 0.0001", "too little memory"),
        ("--kv-cache-memory-bytes 10M --max-model-len 1k", "lower --max-model-len"),
        ("--max-model-len 9k", "--allow-long-max-model-len"),
        ("--quantization awq", "not quantized"),
        ("--chat-template {%", "template"),
    ],
)
def test_what_cannot_be_served_is_one_line(flags, words):
    result = run("serve", GPT2, "--port", 0, "--log-level", "error", *flags.split())
    assert result.returncode != 0 and result.stderr.count("\n") == 1 and words in result.stderr, result.stderr


def test_check_passes_a_good_model_and_fails_a_broken_one(real_model):
    sound = run("check", real_model)
    assert sound.returncode == 0, sound.stdout
    chats = "gpt2" not in str(real_model)
    for row in (
        "perplexity | ok",
        "plain answer | ok" if chats else "plain answer | skipped",
        "tool loop | skipped",
        "cache hit | ok",
        "decode speed | ok",
    ):
        assert row in sound.stdout
    layers = '{"num_hidden_layers": 2, "n_layer": 2}'
    broken = run("check", real_model, "--hf-overrides", layers, "--max-model-len", 400)
    assert broken.returncode == 1 and "perplexity | FAILED" in broken.stdout
