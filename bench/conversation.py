"""Times a coding agent's whole conversation, on real weights, beside other engines.

    python bench/conversation.py SmolLM2-1.7B-Instruct-Q8_0.gguf --peer llama.cpp=LLAMA/llama-server \\
      --peer ik_llama.cpp=IK/llama-server --peer vLLM=VENV/bin/vllm --checkpoint SmolLM2-1.7B-Instruct

The turns are in conversation_turns.py. Each engine starts afresh, decodes greedily, and has its own replies
in its later prompts. The tool results and the length of each reply are fixed, so all do the same work.
"""

import argparse
import json
import os
import shlex
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from completions import PROGRAM, post
from conversation_turns import SYSTEM_PROMPTS, TURNS
from engines import Engine, EngineError, Setting

CONTEXT = 2048
# A reply's text may be tokenized otherwise than it was generated.
TOLERANCE = 0.02

# llama.cpp's cache is slots, and each agent is given its own. ik_llama.cpp speculates only with one slot,
# so it keeps the other agent's cache in RAM.
SINGLE_SLOT = {"ik_llama.cpp"}
# sluice needs none.
SPECULATION = {
    "llama.cpp": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 16",
    "ik_llama.cpp": "--cache-ram 2048 --spec-type suffix:n_max=16,n_min=2,suffix_min_match_len=3",
    "vLLM": """--speculative-config '{"method": "ngram", "num_speculative_tokens": 8,
                                      "prompt_lookup_min": 3, "prompt_lookup_max": 8}'""",
}


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # of each turn
    prompt_tokens: int = 0
    generated_tokens: int = 0
    transcripts: dict[str, str] = field(default_factory=dict)


def message(role: str, text: str) -> str:
    """In ChatML. SmolLM2 was trained to call tools, but its template has none."""
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def complete(url: str, prompt: str, tokens: int, slot: int) -> Any:
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "id_slot": slot}
    with post(f"{url}/v1/completions", request | {"cache_prompt": True}) as answer:
        return json.load(answer)


def converse(url: str, slots: int) -> Result:
    complete(url, "An engine's first request is its slowest. " * 4, 8, 0)
    result = Result(transcripts={agent: message("system", text) for agent, text in SYSTEM_PROMPTS.items()})
    for turn in TURNS:
        prompt = result.transcripts[turn.agent] + message("user", turn.message)
        prompt += f"<|im_start|>assistant\n{turn.opening}"
        start = time.perf_counter()
        reply = complete(url, prompt, turn.tokens, list(SYSTEM_PROMPTS).index(turn.agent) % slots)
        result.seconds.append(time.perf_counter() - start)
        result.prompt_tokens += reply["usage"]["prompt_tokens"]
        result.generated_tokens += reply["usage"]["completion_tokens"]
        result.transcripts[turn.agent] = f"{prompt}{reply['choices'][0]['text']}<|im_end|>\n"
    return result


def report(results: dict[str, Result]) -> None:
    ours = results["sluice"]
    print("| Engine | Seconds | Times sluice's | Of those, edits | Prompt tokens | Generated tokens |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, result in results.items():
        total = sum(result.seconds)
        edits = sum(seconds for seconds, turn in zip(result.seconds, TURNS, strict=True) if turn.is_edit)
        print(
            f"| {name} | {total:.1f} | {total / sum(ours.seconds):.2f} | {edits:.1f} | "
            f"{result.prompt_tokens:,} | {result.generated_tokens:,} |"
        )
    for name, result in results.items():
        same_prompts = abs(result.prompt_tokens / ours.prompt_tokens - 1) <= TOLERANCE
        if not same_prompts or result.generated_tokens != ours.generated_tokens:
            sys.exit(f"{name} did not do the same work as sluice")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", type=Path, help="a model that reads ChatML; a GGUF file for llama.cpp's sake"
    )
    parser.add_argument("--checkpoint", type=Path, help="the same model in safetensors, which vLLM needs")
    parser.add_argument("--peer", type=Engine.parse, action="append", default=[], metavar="NAME=PROGRAM")
    parser.add_argument(
        "--flags",
        action="append",
        default=[],
        metavar="NAME=FLAGS",
        help="replaces an engine's speculation flags",
    )
    parser.add_argument("--program", default=str(PROGRAM))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=1, help="each engine counts with its fastest")
    parser.add_argument("--transcripts", type=Path, help="a folder for what each engine wrote")
    arguments = parser.parse_args()

    flags = SPECULATION | dict(given.partition("=")[::2] for given in arguments.flags)
    results: dict[str, Result] = {}
    for engine in [Engine("sluice", arguments.program), *arguments.peer] * arguments.rounds:
        model = (arguments.checkpoint if engine.name == "vLLM" else None) or arguments.model
        slots = 1 if engine.name in SINGLE_SLOT else len(SYSTEM_PROMPTS)
        setting = Setting(model, arguments.threads, clients=slots, context=CONTEXT)
        try:
            with engine.serve(setting, *shlex.split(flags.get(engine.name, ""))) as url:
                result = converse(url, slots)
        except (EngineError, OSError) as error:
            if engine.name == "sluice":
                raise
            print(f"{engine.name} is left out: {error}", file=sys.stderr)
            continue
        print(f"{engine.name}, by turn:", *(f"{one:.2f}" for one in result.seconds), file=sys.stderr)
        results[engine.name] = min(result, results.get(engine.name, result), key=lambda one: sum(one.seconds))
        if arguments.transcripts:
            arguments.transcripts.mkdir(parents=True, exist_ok=True)
            (arguments.transcripts / f"{engine.name}.txt").write_text("\n".join(result.transcripts.values()))
    report(results)


if __name__ == "__main__":
    main()
