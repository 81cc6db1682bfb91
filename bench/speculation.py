"""Measures what speculation gains on an edit of a file, and what it costs on new prose.

    python bench/speculation.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct
    python bench/speculation.py --model MODEL --config '{"model": "DRAFT_MODEL", "prompt_lookup_max": 0}'

Use real weights that read ChatML: random ones loop, which flatters lookup. Two servers take turns, and each
piece of work counts with its fastest round. Only decoding is timed. The run fails if a reply changes.
"""

import argparse
import json
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from completions import OPENER, PROGRAM, post
from conversation import message
from conversation_turns import INVENTORY
from engines import Engine, Setting

TOPICS = ["a lighthouse keeper", "a bridge that failed", "baking bread", "the first frost"]
FORMS = ["a story", "an essay", "a letter to a friend", "a speech"]


def prompt(question: str, opening: str = "") -> str:
    return f"{message('user', question)}<|im_start|>assistant\n{opening}"


PROSE = [prompt(f"Write {form} about {topic}.") for form in FORMS for topic in TOPICS]
EDIT = prompt(
    f"```python\n{INVENTORY}```\nRename qty to quantity, and give the whole file.", "```python\nfrom"
)

# Prose is sampled, as chat is. A small model that decodes greedily soon repeats itself.
SAMPLED = {"temperature": 0.7, "seed": 1}
WORK: dict[str, list[dict[str, Any]]] = {
    "edit": [{"prompt": [EDIT], "max_tokens": 200, "temperature": 0}],
    "prose": [{"prompt": [one], "max_tokens": 64, **SAMPLED} for one in PROSE[::5][:2]],
    "prose16": [{"prompt": PROSE, "max_tokens": 48, **SAMPLED}],
}


@dataclass(frozen=True)
class Run:
    texts: tuple[str, ...]
    seconds: float


def counter(url: str, name: str) -> float:
    with OPENER.open(f"{url}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith(f"vllm:spec_decode_num_{name}_total")
    )


def decode(url: str, request: dict[str, Any]) -> Run:
    # A new salt keeps the replies of earlier rounds from being looked up.
    request = request | {"ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    post(f"{url}/v1/completions", request | {"max_tokens": 1}).close()  # caches the prompts
    start = time.perf_counter()
    with post(f"{url}/v1/completions", request) as answer:
        choices = json.load(answer)["choices"]
    return Run(tuple(choice["text"] for choice in choices), time.perf_counter() - start)


def measure(plain: str, drafting: str, requests: list[dict[str, Any]], rounds: int) -> str:
    drafted, accepted = counter(drafting, "draft_tokens"), counter(drafting, "accepted_tokens")
    seconds = dict.fromkeys([plain, drafting], 0.0)
    for request in requests:
        turns = [{url: decode(url, request) for url in seconds} for _ in range(rounds)]
        if len({run.texts for turn in turns for run in turn.values()}) != 1:
            raise SystemExit("speculation changed a reply")
        for url in seconds:
            seconds[url] += min(turn[url].seconds for turn in turns)
    drafted = (counter(drafting, "draft_tokens") - drafted) / rounds
    accepted = (counter(drafting, "accepted_tokens") - accepted) / rounds
    tokens = sum(request["max_tokens"] * len(request["prompt"]) for request in requests)
    return (
        f"{tokens / seconds[plain]:.1f} | {tokens / seconds[drafting]:.1f} | "
        f"{seconds[plain] / seconds[drafting]:.2f}x | {accepted:.0f} of {drafted:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--config", help="a --speculative-config to measure, in place of the default")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--program", default=str(PROGRAM))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    engine = Engine("sluice", arguments.program)
    setting = Setting(arguments.model, arguments.threads, clients=1, context=2048)
    config = ["--speculative-config", arguments.config] if arguments.config else []
    with engine.serve(setting, "--no-speculation") as plain, engine.serve(setting, *config) as drafting:
        print("| Work | Plain, tokens/s | With drafts | Ratio | Drafted tokens accepted |")
        print("| --- | --- | --- | --- | --- |")
        for name in arguments.work:
            print(f"| {name} | {measure(plain, drafting, WORK[name], arguments.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
