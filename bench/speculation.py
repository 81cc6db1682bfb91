"""Measures what speculation gains on a reply that repeats a file, and what it costs on replies that do not.

    python bench/speculation.py --config '{"method": "ngram", "num_speculative_tokens": 16}'

Use real weights: random ones loop, which flatters n-gram lookup. Two servers take turns, request by
request, and each request counts with its fastest round. The run fails if speculation changes any reply.
"""

import argparse
import os
import textwrap
from inspect import getsource
from pathlib import Path
from typing import Any

from completions import OPENER, PROGRAM, complete
from engines import Engine, Setting

FILE = getsource(textwrap.dedent) + "\n\n" + getsource(textwrap.indent)
TOPICS = ["a story about a lighthouse keeper", "an essay on why bridges fail", "a guide to baking bread"]

WORK: dict[str, list[dict[str, Any]]] = {
    "repeats a file": [
        {
            "prompt": f"Here is text.py:\n```python\n{FILE}```\nHere it is again, in full:\n```python\ndef",
            "max_tokens": 400,
            "temperature": 0,
        }
    ],
    # Sampled, because a small model that decodes greedily soon repeats itself.
    "writes new text": [
        {"prompt": f"What follows is {topic}.\n\n", "max_tokens": 200, "temperature": 1, "seed": 1}
        for topic in TOPICS
    ],
}


def counter(url: str, name: str) -> float:
    with OPENER.open(f"{url}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith(f"vllm:spec_decode_num_{name}_total")
    )


def measure(plain: str, drafting: str, requests: list[dict[str, Any]], rounds: int) -> str:
    drafted, accepted = counter(drafting, "draft_tokens"), counter(drafting, "accepted_tokens")
    seconds = dict.fromkeys([plain, drafting], 0.0)
    for request in requests:
        for url in seconds:
            complete(url, request | {"max_tokens": 1})  # caches the prompt, so that decoding alone is timed
        turns = [{url: complete(url, request) for url in seconds} for _ in range(rounds)]
        if len({reply.text for turn in turns for reply in turn.values()}) != 1:
            raise SystemExit("speculation changed a reply")
        for url in seconds:
            seconds[url] += min(turn[url].seconds for turn in turns)
    drafted = (counter(drafting, "draft_tokens") - drafted) / rounds
    accepted = (counter(drafting, "accepted_tokens") - accepted) / rounds
    tokens = sum(request["max_tokens"] for request in requests)
    return (
        f"{tokens / seconds[plain]:.1f} | {tokens / seconds[drafting]:.1f} | "
        f"{seconds[plain] / seconds[drafting]:.2f}x | {accepted:.0f} of {drafted:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--config", default='{"method": "ngram"}', help="the --speculative-config to measure")
    parser.add_argument("--program", default=str(PROGRAM))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    engine = Engine("sluice", arguments.program)
    setting = Setting(arguments.model, arguments.threads, clients=1, context=2048)
    with (
        engine.serve(setting) as plain,
        engine.serve(setting, "--speculative-config", arguments.config) as drafting,
    ):
        print("| Reply | Plain, tokens/s | With drafts | Ratio | Drafted tokens accepted |")
        print("| --- | --- | --- | --- | --- |")
        for label, requests in WORK.items():
            print(f"| {label} | {measure(plain, drafting, requests, arguments.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
