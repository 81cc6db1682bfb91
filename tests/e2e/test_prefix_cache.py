"""What an agent's turns cost under each family's published template, as `cached_tokens` shows it."""

import json
import os.path
import random
import socket

import pytest
from support import templates, tiny
from support.disk_cache import wait_until_quiet
from support.server import serve, wait_for

TEMPLATES = {"qwen3.5": "qwen3.5-2b.jinja", "gemma4": "gemma-4-31b-it.jinja", "gpt-oss": "gpt-oss.jinja"}
SLACK = 64
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Reads a file.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string", "description": "Where it is."}},
                "required": ["path"],
            },
        },
    }
]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(tiny.PASSAGE.split(), k=words))


def conversation(seed):
    """The messages of ten requests: three questions, each followed by calls that come with reasoning."""
    messages = [{"role": "system", "content": prose(0, 150)}]
    for turn in range(seed, seed + 10):
        thought = {"role": "assistant", "reasoning": prose(turn + 100, 40)}
        if (turn - seed) % 4 == 0:
            if turn > seed:
                messages.append(thought | {"content": prose(turn + 200, 30)})
            messages.append({"role": "user", "content": prose(turn + 300, 40)})
        else:
            function = {"name": "read_file", "arguments": json.dumps({"path": f"src/{turn}.py"})}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages.append(thought | {"content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": prose(turn + 400, 50)})
        yield list(messages)


class Agent:
    def __init__(self):
        self.prompts = [[]]
        self.rewrites = 0

    def take_turn(self, server, messages):
        body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
        prompt = server.post("/tokenize", **body)["tokens"]
        usage = server.post("/v1/chat/completions", **body, max_tokens=8, temperature=0)["usage"]
        assert usage["prompt_tokens"] == len(prompt)
        unchanged = [len(os.path.commonprefix([earlier, prompt])) for earlier in self.prompts]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= max(unchanged) - SLACK
        self.rewrites += unchanged[-1] < len(self.prompts[-1]) - SLACK
        self.prompts.append(prompt)


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / request.param
    tiny.write_checkpoint(folder, request.param)
    return folder


@pytest.fixture
def template(model):
    return ["--chat-template", templates.TEMPLATES / TEMPLATES[model.name]]


def test_each_turn_computes_only_its_changed_suffix(model, template):
    agent = Agent()
    with serve(model, *template) as server:
        for messages in conversation(1):
            agent.take_turn(server, messages)
        assert agent.rewrites == 2, "the template should strip the reasoning when the user speaks again"
        agent.take_turn(server, next(conversation(50)))


def test_each_turn_hits_the_disk_cache_after_kill_9(model, template, tmp_path):
    agent = Agent()
    for messages in [*conversation(1), next(conversation(50))]:
        with serve(model, *template, "--kv-cache-dir", tmp_path) as server:
            agent.take_turn(server, messages)
            wait_until_quiet(tmp_path)


def test_choices_of_one_request_compute_the_prompt_once(model):
    with serve(model) as server:
        server.post("/v1/completions", prompt=list(range(20, 420)), n=6, max_tokens=4)
        assert server.metric("vllm:prefix_cache_hits_total") == 5 * 399


def test_a_client_that_hangs_up_keeps_its_prefill(model):
    prompt = random.Random(1).choices(range(20, 500), k=30_000)
    with serve(model, "--max-num-batched-tokens", 16) as server:
        body = json.dumps({"model": server.model, "prompt": prompt, "max_tokens": 1}).encode()
        hits = []
        for _ in range(3):
            queried = server.metric("vllm:prefix_cache_queries_total")
            with socket.create_connection(("127.0.0.1", server.port)) as client:
                head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
                client.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
                wait_for(lambda before=queried: server.metric("vllm:prefix_cache_queries_total") > before)
            wait_for(lambda: server.metric("vllm:num_requests_running") == 0)
            hits.append(server.metric("vllm:prefix_cache_hits_total") - sum(hits))
        assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert 0 == hits[0] < hits[1] < hits[2] < len(prompt) - 1
