"""Counts the prompt tokens that eight agents make a server compute, when its cache is too small for them.

    python bench/agents.py Qwen/Qwen3-0.6B Qwen/Qwen3.5-2B openai/gpt-oss-20b=template.jinja

The first model should have full attention only; the others are compared with it. Each agent takes user turns
and tool turns, asks for titles, and runs a subagent. The requests are fixed and sent one at a time, so the
counts do not depend on the machine, and random weights give the same ones as real weights.

A model's 100% is the cache in which all eight agents' longest prompts could run at once, with the prefix
that they share held once.
"""

import argparse
import json
import os.path
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from completions import PROGRAM, post
from engines import Engine, Setting

AGENTS = 8
USER_TURNS = 3
TOOL_TURNS = 3
SUBAGENT_TURNS = 4
REPLY_TOKENS = 8
SHARES = (1, 0.5, 0.25)
STEP = ["--max-num-batched-tokens", "128"]
TEXT = "the river ran over the old stone wall into a field where no one had been"
WORDS = TEXT.split()
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Reads a file.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string", "description": ""}}},
        },
    }
]

Messages = list[dict[str, Any]]


def prose(draw: random.Random, words: int) -> str:
    return " ".join(draw.choices(WORDS, k=words))


def opening(role: str, words: int, message: str) -> Messages:
    return [
        {"role": "system", "content": prose(random.Random(role), words)},
        {"role": "user", "content": message},
    ]


def tool_turn(draw: random.Random, scale: int) -> Messages:
    name = f"call_{draw.getrandbits(32)}"
    function = {"name": "read_file", "arguments": json.dumps({"path": prose(draw, 1)})}
    call = {"id": name, "type": "function", "function": function}
    return [
        {"role": "assistant", "reasoning": prose(draw, scale // 4), "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": prose(draw, draw.randint(scale // 2, 2 * scale))},
    ]


def agent(seed: int, scale: int) -> Iterator[Messages]:
    draw = random.Random(seed)
    messages = opening("agent", 3 * scale, prose(draw, scale))
    for user_turn in range(USER_TURNS):
        if user_turn > 0:
            messages = [*messages, {"role": "assistant", "content": prose(draw, scale // 4)}]
            messages.append({"role": "user", "content": prose(draw, scale // 2)})
        yield messages
        yield opening("title", scale // 4, messages[-1]["content"])
        for turn in range(TOOL_TURNS):
            if (user_turn, turn) == (1, 1):
                child = opening("subagent", 2 * scale, prose(draw, scale // 2))
                for _ in range(SUBAGENT_TURNS):
                    yield child
                    child = child + tool_turn(draw, scale // 2)
            messages = messages + tool_turn(draw, scale)
            yield messages


def interleave(agents: list[list[Messages]], seed: int) -> list[Messages]:
    order = [index for index, requests in enumerate(agents) for _ in requests]
    random.Random(seed).shuffle(order)
    remaining = [iter(requests) for requests in agents]
    return [next(remaining[index]) for index in order]


def send(url: str, route: str, messages: Messages, **fields: Any) -> Any:
    body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    with post(url + route, body | fields) as answer:
        return json.load(answer)


def computed_tokens(url: str, requests: list[Messages]) -> int:
    total = 0
    for messages in requests:
        usage = send(url, "/v1/chat/completions", messages, max_tokens=REPLY_TOKENS, seed=0)["usage"]
        total += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return total


def needed_bytes(program: str, model: str, tokens: int) -> int:
    """Of one sequence, as the server says when it is given too little."""
    flags = ["--port", "0", "--max-model-len", str(tokens), "--kv-cache-memory-bytes", "1", *STEP]
    refusal = subprocess.run([program, "serve", model, *flags], capture_output=True, text=True).stderr
    found = re.search(r"needs (\d+) (bytes|MiB) of KV cache", refusal)
    if not found:
        raise SystemExit(refusal)
    return int(found[1]) << (20 if found[2] == "MiB" else 0)


def measure(program: str, choice: str, agents: list[list[Messages]], requests: list[Messages]) -> list[int]:
    model, _, template = choice.partition("=")
    engine = Engine("sluice", program)
    flags = [*STEP, *(["--chat-template", template] if template else [])]
    with engine.serve(Setting(Path(model), 1, 1, 256), *flags) as url:
        prompts = [send(url, "/tokenize", turns[-1])["tokens"] for turns in agents]
    longest = [len(prompt) + REPLY_TOKENS for prompt in prompts]
    # The system prompt and tools are held once, and templates render them to very different lengths.
    shared = len(os.path.commonprefix(prompts))
    own = [longest[0], *(tokens - shared for tokens in longest[1:])]
    needed = sum(needed_bytes(program, model, tokens) for tokens in own)
    counts = []
    for share in SHARES:
        size = ["--kv-cache-memory-bytes", int(share * needed)]
        with engine.serve(Setting(Path(model), 1, 1, max(longest) + 256), *flags, *size) as url:
            counts.append(computed_tokens(url, requests))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[=TEMPLATE]")
    parser.add_argument("--program", default=str(PROGRAM))
    parser.add_argument("--scale", type=int, default=48, help="the words in a typical tool result")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=1.2, help="fail if a ratio is above this")
    arguments = parser.parse_args()

    agents = [list(agent(arguments.seed * AGENTS + index, arguments.scale)) for index in range(AGENTS)]
    requests = interleave(agents, arguments.seed)
    print("| Model | " + " | ".join(f"{share:.0%}" for share in SHARES) + " |")
    print("| --- |" + " --- |" * len(SHARES))
    baseline: list[int] = []
    worst = 0.0
    for choice in arguments.models:
        counts = measure(arguments.program, choice, agents, requests)
        baseline = baseline or counts
        ratios = [count / base for count, base in zip(counts, baseline, strict=True)]
        cells = [f"{count:,} ({ratio:.2f}x)" for count, ratio in zip(counts, ratios, strict=True)]
        print(f"| {Path(choice.partition('=')[0]).name} | {' | '.join(cells)} |", flush=True)
        worst = max(worst, *ratios)
    if worst > arguments.limit:
        sys.exit(f"a model computed {worst:.2f} times the tokens of the first")


if __name__ == "__main__":
    main()
