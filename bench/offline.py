"""Runs one script for vLLM's Python API on sluice and on vLLM, and compares their output and speed.

python bench/offline.py MODEL --vllm-python VENV/bin/python

The prompts are token ids, of mixed lengths. Decoding is greedy, with no prefix cache.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
COMPARED_PROMPTS = 16
COMPARED_TOKENS = 16
FIRST_ANSWER = """
import sys, time
start = time.perf_counter()
from sluice import LLM, SamplingParams
imported = time.perf_counter()
LLM(sys.argv[1]).chat([{"role": "user", "content": "What is the capital of France?"}],
                      SamplingParams(temperature=0), use_tqdm=False)
print(f"sluice: imported in {imported - start:.3f} s, first answer after {time.perf_counter() - start:.2f} s")
"""

Json = dict[str, Any]


def measure(args: argparse.Namespace) -> Json:
    """The script that both run. Under `python -m sluice`, `vllm` is sluice."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        args.model,
        dtype=args.dtype,
        max_model_len=1024,
        enable_prefix_caching=False,
        enforce_eager=args.enforce_eager,
    )
    passage = llm.get_tokenizer().encode((ROOT / "tests/e2e/support/passage.txt").read_text())
    draw = random.Random(0)

    def prompts(count: int) -> list[Json]:
        starts = [draw.randrange(len(passage)) for _ in range(count)]
        texts = [(passage * 2)[start : start + draw.randint(4, args.longest)] for start in starts]
        return [{"prompt_token_ids": text} for text in texts]

    def greedy(tokens: int, **more: Any) -> Any:
        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **more)

    compared = llm.generate(prompts(COMPARED_PROMPTS), greedy(COMPARED_TOKENS, logprobs=5), use_tqdm=False)
    timed = prompts(args.prompts)
    params = [greedy(draw.randint(1, max(1, args.longest // 4))) for _ in timed]
    start = time.perf_counter()
    outputs = llm.generate(timed, params, use_tqdm=False)
    return {
        "seconds": time.perf_counter() - start,
        "prompt_tokens": sum(len(output.prompt_token_ids) for output in outputs),
        "output_tokens": sum(len(output.outputs[0].token_ids) for output in outputs),
        "tokens": [list(output.outputs[0].token_ids) for output in compared],
        "logprobs": [
            [{token: entry.logprob for token, entry in top.items()} for top in output.outputs[0].logprobs]
            for output in compared
        ],
    }


def sluice_environment() -> dict[str, str]:
    """Without what was preloaded for vLLM."""
    kept = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return {"PYTHONPATH": str(ROOT / "build/python")} | kept


def run(python: list[str], environment: dict[str, str], *flags: str) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [*python, __file__, *sys.argv[1:], *flags, "--result", str(result)]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return dict(json.loads(result.read_text()))


def report_agreement(ours: Json, theirs: Json) -> None:
    """Logprobs are compared up to a reply's first differing token, after which the contexts differ."""
    distances, margins = [], []
    for replies in zip(ours["tokens"], theirs["tokens"], ours["logprobs"], theirs["logprobs"], strict=True):
        for our_token, their_token, our_top, their_top in zip(*replies, strict=True):
            distances.append(abs(our_top.get(str(their_token), -99) - their_top[str(their_token)]))
            if our_token != their_token:
                margins.append(their_top[str(their_token)] - their_top.get(str(our_token), -99))
                break
    print(f"{COMPARED_PROMPTS - len(margins)} of {COMPARED_PROMPTS} replies have the same tokens")
    if margins:
        print(f"where they part, vLLM has the two tokens within {max(margins):.4f} of each other")
    mean = statistics.mean(distances)
    print(f"{len(distances)} logprobs differ by {mean:.4f} on average, and by {max(distances):.4f} at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--vllm-python", help="a Python that has vLLM; without it, only sluice runs")
    parser.add_argument("--prompts", type=int, default=500)
    parser.add_argument("--longest", type=int, default=256, help="of prompts; outputs go to a quarter of it")
    parser.add_argument("--vllm-dtype", default="auto", help="float32 suits a CPU with no bf16 instructions")
    parser.add_argument("--dtype", default="auto", help="of sluice")
    parser.add_argument("--enforce-eager", action="store_true", help="spares vLLM's compilation")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.result:
        args.result.write_text(json.dumps(measure(args)))
        return

    results = {"sluice": run([sys.executable, "-m", "sluice"], sluice_environment())}
    subprocess.run([sys.executable, "-c", FIRST_ANSWER, args.model], env=sluice_environment(), check=True)
    if args.vllm_python:
        results["vLLM"] = run([args.vllm_python], dict(os.environ), "--dtype", args.vllm_dtype)
    for name, result in results.items():
        prompt, output, seconds = result["prompt_tokens"], result["output_tokens"], result["seconds"]
        rate = (prompt + output) / seconds
        print(f"{name}: {prompt} prompt and {output} output tokens in {seconds:.1f} s, {rate:.0f} a second")
    if args.vllm_python:
        print(
            f"sluice has {results['vLLM']['seconds'] / results['sluice']['seconds']:.2f}x vLLM's throughput"
        )
        report_agreement(results["sluice"], results["vLLM"])


if __name__ == "__main__":
    main()
