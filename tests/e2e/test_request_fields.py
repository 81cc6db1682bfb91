"""The rest of vLLM's request fields, in the forms that its clients send and expect, on real weights."""

import gzip
import json
import re
import resource
import subprocess

import pytest
from support.apis import stream
from support.replay import replay, thought_text
from support.server import serve, wait_for

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Say hi"}]
GREEDY = {"messages": HI, "max_tokens": 3, "temperature": 0}
STORY = {"prompt": "Once upon a", "max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}
VOCABULARY = 49152
BODY_LIMIT = 2 << 20


@pytest.fixture(scope="module")
def server(smollm2):
    flags = ["--max-logprobs", -1, "--enable-per-request-metrics", "--max-body-bytes", BODY_LIMIT]
    flags += ["--enable-prompt-tokens-details"]
    with serve(smollm2, "--max-model-len", 1024, *flags) as running:
        yield running


def choice(server, route=CHAT, **body):
    return server.post(route, **body)["choices"][0]


def alternatives(server, **body):
    """By token id, after STORY's prompt."""
    (top,) = choice(server, PLAIN, **STORY | body)["logprobs"]["top_logprobs"]
    return {int(key.removeprefix("token_id:")): value for key, value in top.items()}


def test_only_allowed_tokens_are_drawn(server):
    drawn = choice(server, messages=HI, max_tokens=3, allowed_token_ids=[10539, 5230], return_token_ids=True)
    assert len(drawn["token_ids"]) == 3 and set(drawn["token_ids"]) <= {10539, 5230}
    clash = server.http.post(CHAT, json=GREEDY | {"allowed_token_ids": [10539], "guided_regex": "[0-9]+"})
    assert clash.status_code == 400 and "allowed_token_ids" in clash.text


def test_a_bad_word_is_banned_at_its_last_token(server):
    usual = choice(server, **GREEDY)["message"]["content"]
    word = re.match(r"\w+", usual)[0]
    assert word not in choice(server, **GREEDY, bad_words=[word, "Hello"])["message"]["content"]
    body = {"prompt": "One, two, three,", "max_tokens": 3, "temperature": 0}
    assert choice(server, PLAIN, **body)["text"] == " four, five"
    text = choice(server, PLAIN, **body, bad_words=["four, five"])["text"]
    assert text.startswith(" four,") and text != " four, five"


def test_all_logprobs_and_chosen_ones_agree(server):
    everything = alternatives(server, logprobs=-1)
    assert len(everything) == VOCABULARY
    best = max(everything, key=everything.get)
    assert alternatives(server, logprob_token_ids=[9, 5230]) == {
        token: everything[token] for token in (best, 9, 5230)
    }
    (entry,) = choice(server, messages=HI, max_tokens=1, logprobs=True, top_logprobs=-1)["logprobs"][
        "content"
    ]
    assert len(entry["top_logprobs"]) == VOCABULARY


def test_parts_of_characters_have_their_own_keys_and_the_actual_token_is_first(server):
    table = choice(server, PLAIN, prompt="a 好🙂 b", echo=True, logprobs=5, max_tokens=0)["logprobs"]
    for token, logprob, top in list(
        zip(table["tokens"], table["token_logprobs"], table["top_logprobs"], strict=True)
    )[1:]:
        assert len(top) >= 5 and next(iter(top.items())) == (token, logprob)
    spelled = [
        bytes.fromhex(token[6:].replace("\\x", "")) if token.startswith("bytes:") else token.encode()
        for token in table["tokens"]
    ]
    assert b"".join(spelled).decode() == "a 好🙂 b" and any(
        token.startswith("bytes:") for token in table["tokens"]
    )


def test_a_response_has_the_logprobs_of_a_chat(server):
    include = ["message.output_text.logprobs"]
    reply = server.post(
        "/v1/responses", input=HI, include=include, top_logprobs=2, max_output_tokens=3, temperature=0
    )
    expected = choice(server, **GREEDY, logprobs=True, top_logprobs=2)["logprobs"]["content"]
    assert reply["output"][0]["content"][0]["logprobs"] == expected


def test_beam_search_finds_what_a_plain_search_does(server):
    width, steps = 3, 3
    prompt = server.post("/tokenize", prompt="The best way to")["tokens"]
    beams = [(0.0, [])]
    for _ in range(steps):
        longer = [
            (total + logprob, [*tokens, token])
            for total, tokens in beams
            for token, logprob in alternatives(server, prompt=prompt + tokens, logprobs=width).items()
        ]
        beams = sorted(longer, reverse=True)[:width]
    body = {"prompt": prompt, "n": width, "max_tokens": steps, "use_beam_search": True, "logprobs": 0}
    found = server.post(PLAIN, **body, return_token_ids=True)["choices"]
    assert [each["token_ids"] for each in found] == [tokens for _, tokens in beams]
    assert [sum(each["logprobs"]["token_logprobs"]) for each in found] == pytest.approx(
        [total for total, _ in beams]
    )
    chunks = [chunk["choices"][0] for chunk in stream(server, PLAIN, **body)[:-1]]
    texts = ["".join(each["text"] for each in chunks if each["index"] == index) for index in range(width)]
    assert texts == [each["text"] for each in found]


def test_a_beam_ends_at_a_stop_token_and_penalties_are_refused(server):
    body = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "use_beam_search": True,
    }
    best = choice(server, **body, n=2, max_tokens=10)
    assert (best["message"]["content"], best["finish_reason"]) == ("The capital of France is Paris.", "stop")
    assert (
        server.http.post(CHAT, json=body | {"presence_penalty": 1}).json()["error"]["param"]
        == "presence_penalty"
    )


def test_numbers_may_be_strings_or_have_a_point(server):
    usual = {
        "messages": HI,
        "max_tokens": 3,
        "temperature": 1.5,
        "seed": 7,
        "stop_token_ids": [9],
        "logprobs": True,
    }
    expected = choice(server, **usual)
    as_strings = {
        "max_tokens": "3",
        "temperature": "1.5",
        "seed": "7",
        "stop_token_ids": ["9"],
        "logprobs": "true",
    }
    assert choice(server, **usual | as_strings) == expected
    assert choice(server, **usual | {"max_tokens": 3.0, "seed": 7.0, "stop_token_ids": [9.0]}) == expected
    reply = server.post("/v1/responses", input="Hi", max_output_tokens="1", temperature="0.5", store="false")
    assert (reply["max_output_tokens"], reply["temperature"], reply["store"]) == (1, 0.5, False)
    for wrong in ("3 tokens", "nan", "", "1.5"):
        assert (
            server.http.post(CHAT, json=usual | {"max_tokens": wrong}).json()["error"]["param"]
            == "max_tokens"
        )


def zstd(data):
    return subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout


@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("zstd", zstd)])
def test_a_compressed_body_is_read_within_the_limit(server, name, compress):
    def send(data):
        return server.http.post("/tokenize", content=data, headers={"Content-Encoding": name})

    body = json.dumps({"prompt": "Hi"}).encode()
    expected = server.post("/tokenize", prompt="Hi")
    assert send(compress(body)).json() == expected
    assert send(compress(body[:5]) + compress(body[5:].ljust(BODY_LIMIT - 5))).json() == expected
    assert send(compress(body.ljust(BODY_LIMIT + 1))).status_code == 413
    for damaged in (compress(body)[:-3], body):
        assert (send(damaged).status_code, name in send(damaged).text) == (400, True)


def test_a_batch_answers_each_conversation_as_it_would_alone(server):
    chats = [HI, [{"role": "user", "content": "Count to five"}]]
    alone = [server.post(CHAT, **GREEDY | {"messages": chat}) for chat in chats]
    batch = server.post(CHAT + "/batch", **GREEDY | {"messages": chats})
    assert batch["choices"] == [reply["choices"][0] | {"index": index} for index, reply in enumerate(alone)]
    assert batch["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)


def test_what_was_not_asked_for_is_null(server):
    chat, plain = server.post(CHAT, **GREEDY), choice(server, PLAIN, **STORY)
    assert [chat[key] for key in ("prompt_logprobs", "prompt_token_ids", "prompt_text")] == [None] * 3
    assert [chat["choices"][0]["token_ids"], plain["token_ids"], plain["prompt_token_ids"]] == [None] * 3


def test_the_first_chunk_has_the_prompt_and_counts_no_output(server):
    options = {
        "return_token_ids": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    first, *others, _ = stream(server, CHAT, **GREEDY, **options)
    assert first["prompt_token_ids"] == server.post("/tokenize", messages=HI)["tokens"]
    assert [chunk["usage"]["completion_tokens"] for chunk in (first, others[0])] == [0, 1]
    assert not any("prompt_token_ids" in chunk for chunk in others)
    first, second, *_ = (
        chunk["choices"][0] for chunk in stream(server, PLAIN, **STORY, return_token_ids=True)[:-1]
    )
    assert (len(first["prompt_token_ids"]), second["prompt_token_ids"]) == (3, None)


def test_message_start_tells_what_was_cached(server):
    server.post("/v1/messages", **GREEDY)
    start, *_, end, _ = stream(server, "/v1/messages", **GREEDY)
    assert (
        start["message"]["usage"]["cache_read_input_tokens"] == end["usage"]["cache_read_input_tokens"] > 20
    )


def test_a_prompt_that_goes_back_as_ids_is_not_echoed_as_text(server):
    body = STORY | {"logprobs": 0, "return_token_ids": True}
    plain = choice(server, PLAIN, **body)
    assert choice(server, PLAIN, **body, echo=True) == plain
    chunks = [chunk["choices"][0] for chunk in stream(server, PLAIN, **body, echo=True)[:-1]]
    assert "".join(chunk["text"] for chunk in chunks) == plain["text"]
    assert chunks[0]["prompt_token_ids"] == plain["prompt_token_ids"]


def test_each_api_counts_the_tokens_that_it_adds_to_the_cache(server):
    text = "Count the sheep. " * 12
    body = GREEDY | {"messages": [{"role": "user", "content": text}]}
    cold, warm = (server.post(CHAT, **body, cache_salt="chat")["usage"] for _ in range(2))
    prompt = cold["prompt_tokens"]
    whole = prompt // 32 * 32
    assert cold["prompt_tokens_details"] == {"cached_tokens": 0, "created_cache_tokens": whole} and whole
    assert warm["prompt_tokens_details"] == {"cached_tokens": prompt - 1, "created_cache_tokens": 0}
    start = stream(server, "/v1/messages", **body, cache_salt="messages")[0]["message"]["usage"]
    assert (start["cache_creation_input_tokens"], start["input_tokens"]) == (whole, prompt - whole)
    usage = server.post("/v1/responses", input=text, max_output_tokens=1, cache_salt="responses")["usage"]
    assert usage["input_tokens_details"] == {"cached_tokens": 0, "cache_write_tokens": whole}


def test_a_stream_times_its_first_text_after_the_reasoning():
    with replay([thought_text("hermes", "Hm.") + "Hi."], "--enable-per-request-metrics") as scripted:
        times = stream(scripted, CHAT, messages=HI, stream_options={"include_usage": True})[-2]["metrics"]
        first, content = times["time_to_first_token_ms"], times["time_to_first_content_token_ms"]
        assert first < content < first + times["generation_time_ms"]
        cut = stream(scripted, CHAT, messages=HI, max_tokens=3, stream_options={"include_usage": True})[-2]
        assert "time_to_first_content_token_ms" not in cut["metrics"]
        assert scripted.post(CHAT, messages=HI)["metrics"]["time_to_first_content_token_ms"] is None
        one = stream(scripted, CHAT, messages=HI, max_tokens=1, stream_options={"include_usage": True})[-2]
        assert "mean_itl_ms" in cut["metrics"] and "mean_itl_ms" not in one["metrics"]


def test_cached_blocks_are_timed_on_request(server, smollm2):
    assert "vllm:kv_block" not in server.http.get("/metrics").text
    flags = ["--kv-cache-metrics", "--kv-cache-metrics-sample", 1, "--num-gpu-blocks-override", 5]
    names = [f"vllm:kv_block_{name}_seconds" for name in ("reuse_gap", "lifetime", "idle_before_evict")]
    with serve(smollm2, "--max-model-len", 128, *flags) as small:

        def counts_after(token, length):
            small.post(PLAIN, prompt=[token] * length, max_tokens=1, cache_salt="salt")
            return [small.metric(name + "_count") for name in names]

        sizes = 'kv_cache_size_tokens="160",kv_cache_max_concurrency="1.25"'
        assert small.metric("vllm:cache_config_info", sizes) == 1
        assert counts_after(100, 65) == [0, 0, 0]
        assert counts_after(100, 65) == [2, 0, 0]
        counts_after(200, 127)
        assert counts_after(300, 127)[1] >= 2
        gaps, lifetimes, idle = (small.metric(name + "_sum") for name in names)
        assert gaps > 0 and lifetimes == pytest.approx(gaps + idle)


def test_a_request_has_its_own_times_and_the_servers_load(server):
    reply = server.http.post(
        CHAT, json=GREEDY | {"ignore_eos": True}, headers={"endpoint-load-metrics-format": "JSON"}
    )
    times = reply.json()["metrics"]
    assert times["mean_itl_ms"] == pytest.approx(times["generation_time_ms"] / 2)
    assert times["tokens_per_second"] == pytest.approx(
        3000 / (times["time_to_first_token_ms"] + times["generation_time_ms"])
    )
    kind, report = reply.headers["endpoint-load-metrics"].split(" ", 1)
    assert (kind, json.loads(report)["named_metrics"]["num_requests_waiting"]) == ("JSON", 0)
    assert server.post(CHAT, **GREEDY, n=2)["metrics"] is None


def test_http_and_process_metrics(server):
    def counts():
        label = 'handler="/detokenize",method="POST"'
        names = [
            ("http_requests_total", label + ',status="4xx"'),
            ("http_request_duration_seconds_count", label),
        ]
        return [server.metric(*name) for name in [*names, ("http_request_size_bytes_sum", "/detokenize")]]

    server.http.post("/detokenize", content=b"{}")
    before = counts()
    server.http.post("/detokenize", content=b"{ }")
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [1, 1, 3]
    with open(f"/proc/{server.process.pid}/statm") as pages:
        resident = int(pages.read().split()[1]) * resource.getpagesize()
    assert server.metric("process_resident_memory_bytes") == pytest.approx(resident, rel=0.2)


def test_a_structural_tag_and_a_custom_tools_grammar_hold_on_real_weights(server):
    content = {"type": "json_schema", "json_schema": {"enum": [{"greeting": "hi"}]}}
    tag = {
        "type": "structural_tag",
        "format": {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"},
    }
    text = choice(server, **GREEDY | {"max_tokens": 30}, response_format=tag)["message"]["content"]
    assert json.loads(re.fullmatch("<a>(.*)</a>", text)[1]) == {"greeting": "hi"}
    broken = server.http.post(
        CHAT, json=GREEDY | {"structured_outputs": {"structural_tag": '{"format": {}}'}}
    )
    assert broken.json()["error"]["param"] == "structured_outputs.structural_tag"

    tool = {
        "type": "custom",
        "name": "say",
        "format": {"type": "grammar", "syntax": "regex", "definition": r'"hi"\n\d'},
    }
    body = {
        "input": "Hi",
        "tools": [tool],
        "tool_choice": {"type": "custom", "name": "say"},
        "temperature": 0,
    }
    (item,) = server.post("/v1/responses", **body, max_output_tokens=60)["output"]
    assert re.fullmatch(r'"hi"\n\d', item["input"])


def test_the_engines_steps_and_the_sources_of_prompts_are_counted(server):
    def counts():
        source = "vllm:prompt_tokens_by_source_total"
        names = [("vllm:iteration_tokens_total_sum",), ("vllm:request_num_preemptions_count",)]
        return [
            server.metric(*name) for name in [*names, (source, "local_compute"), (source, "local_cache_hit")]
        ]

    def settled():
        wait_for(lambda: server.metric("vllm:num_requests_running") == 0)
        return counts()

    before = settled()
    usage = server.post(CHAT, **GREEDY, ignore_eos=True)["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    computed = usage["prompt_tokens"] - cached
    assert [new - old for new, old in zip(settled(), before, strict=True)] == [
        computed + 2,
        1,
        computed,
        cached,
    ]
