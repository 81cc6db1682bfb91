"""Measures a stream's inter-token latency during another request's long prefill, and the cost of a grammar.

python bench/streams.py MODEL
"""

import argparse
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from completions import PROGRAM, complete, post
from engines import Engine, Setting

# Inside a string nearly every token is allowed, which makes the mask slowest, and none is forced.
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 500}


def report_pauses(url: str, length: int) -> None:
    with post(f"{url}/tokenize", {"prompt": "a"}) as answer:
        letter = json.load(answer)["tokens"][-1]
    # Random weights may choose incomplete UTF-8, and holding that back would look like a pause.
    stream = {"prompt": "a", "logit_bias": {letter: 100}, "max_tokens": length, "stream": True}
    prompt = random.Random(0).choices(range(300, 500), k=length)
    with post(f"{url}/v1/completions", stream) as lines, ThreadPoolExecutor() as background:
        lines.readline()
        pauses, last = [], time.perf_counter()
        prefill = background.submit(complete, url, {"prompt": prompt, "max_tokens": 1})
        while not prefill.done() and (line := lines.readline()):
            if line.startswith(b"data:"):
                pauses.append(time.perf_counter() - last)
                last += pauses[-1]
    pauses.sort()
    print(
        f"beside a prefill of {length:,} tokens ({length / prefill.result().seconds:.1f} tokens/s), "
        f"a stream paused {1000 * pauses[len(pauses) // 2]:.0f} ms (median), {1000 * pauses[-1]:.0f} at most",
        flush=True,
    )


def report_grammar(url: str, rounds: int) -> None:
    plain = {"prompt": "A list of sentences, as JSON: ", "max_tokens": 64, "seed": 1}
    requests = [plain, plain | {"structured_outputs": {"json": SCHEMA}}]
    turns = [[complete(url, request) for request in requests] for _ in range(rounds)]
    free, held = (
        min(reply.seconds / reply.tokens for reply in replies) for replies in zip(*turns, strict=True)
    )
    print(
        f"a step takes {1000 * free:.2f} ms, and {1000 * held:.2f} ms with a schema ({held / free - 1:+.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--program", default=str(PROGRAM))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prefill", type=int, default=8192, help="tokens of the long prompt")
    parser.add_argument("--rounds", type=int, default=5, help="of the grammar's measure; the fastest counts")
    arguments = parser.parse_args()

    setting = Setting(arguments.model, arguments.threads, clients=2, context=arguments.prefill + 128)
    with Engine("sluice", arguments.program).serve(setting, "--no-speculation") as url:
        report_pauses(url, arguments.prefill)
        report_grammar(url, arguments.rounds)


if __name__ == "__main__":
    main()
