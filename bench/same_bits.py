"""Checks that two builds of sluice give bit-identical tokens, logprobs and vectors on every model family.

    python bench/same_bits.py RELEASE/sluice build/sluice

Both programs serve the same checkpoints on the CPU and get the same requests. The exit status is 1 if any
case differs or cannot be run.
"""

import argparse
import fnmatch
import json
import os
import random
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/e2e"))
from support import adapters, llama_cpp, quantized, tiny, vision, voices
from support.server import Server, serve

Outputs = dict[str, Any]  # by the request's name

# The prompts are longer than a prefill chunk, a KV block and the tiny models' sliding window.
CHUNKED = ["--max-model-len", "512", "--max-num-batched-tokens", "44"]
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.4}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "tide": {"enum": ["high", "low"]}},
    "required": ["name", "tide"],
    "additionalProperties": False,
}
TEXTS = ["Hi", "The tide comes in twice a day.", tiny.PASSAGE[:400], tiny.PASSAGE[300:500]]


def prompt(seed: int) -> list[int]:
    """The prompts share a prefix, for the cache, and end in a repeat, for n-gram lookup."""
    prefix = random.Random(0).choices(range(20, 500), k=40 + 5 * seed)
    return prefix + random.Random(seed + 1).choices(range(20, 500), k=7) * 3


def complete(server: Server, seed: int, **fields: Any) -> Any:
    body = {"prompt": prompt(seed), "max_tokens": 24, "ignore_eos": True, "seed": seed, "logprobs": 5}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = server.post("/v1/completions", **body | fields)["choices"]
    keys = ["token_ids", "logprobs", "text", "finish_reason"]
    keys += ["prompt_logprobs"] if "prompt_logprobs" in fields else []
    return [{key: choice[key] for key in keys} for choice in choices]


def chat(server: Server, content: Any, **fields: Any) -> Any:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 32, "seed": 1}
    body |= {"logprobs": True, "top_logprobs": 5, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", **body | fields)
    choice = reply["choices"][0]
    return {key: choice[key] for key in ("token_ids", "logprobs", "message", "finish_reason")} | {
        "prompt_token_ids": reply["prompt_token_ids"]
    }


def generation(server: Server) -> Outputs:
    json_schema = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}
    outputs = {
        "greedy": complete(server, 0, temperature=0),
        "sampled": complete(server, 1, temperature=1, n=2),
        "penalties": complete(server, 2, temperature=0.8, top_p=0.9, logit_bias={"30": 3}, **PENALTIES),
        "top_k": complete(server, 3, temperature=1.3, top_k=20, min_p=0.05),
        "prompt_logprobs": complete(server, 4, temperature=0, max_tokens=1, prompt_logprobs=2),
        "json_schema": chat(server, "When is high water?", temperature=1, response_format=json_schema),
        # Tokens that the grammar forces skip sampling only if no logprobs are asked for.
        "forced_tokens": chat(
            server, "And low?", temperature=1, response_format=json_schema, logprobs=False, top_logprobs=None
        ),
    }
    with ThreadPoolExecutor(8) as clients:
        replies = clients.map(lambda seed: complete(server, seed, temperature=seed % 2), range(8))
        return outputs | {"concurrent": list(replies)}


def speculation(server: Server) -> Outputs:
    outputs = generation(server)
    if server.metric("vllm:spec_decode_num_draft_tokens_total") == 0:
        raise RuntimeError("no tokens were drafted")
    return outputs


def lora(server: Server) -> Outputs:
    base = complete(server, 0, temperature=0)
    server.model = "adapter"
    outputs = generation(server)
    if outputs["greedy"] == base:
        raise RuntimeError("the adapter had no effect")
    return outputs | {"base": base}


def images(server: Server) -> Outputs:
    def ask(*seeds: int) -> Any:
        urls = [vision.data_url(vision.picture(150 - 30 * seed, 90, seed=seed)) for seed in seeds]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return chat(server, [{"type": "text", "text": "What is this?"}, *parts], temperature=0, max_tokens=8)

    outputs = {"one": ask(0), "other": ask(1), "both": ask(0, 1)}
    if outputs["one"]["logprobs"] == outputs["other"]["logprobs"]:
        raise RuntimeError("the images had no effect")
    return outputs


def embeddings(server: Server) -> Outputs:
    pooled = server.post("/v1/embeddings", input=TEXTS)["data"]
    per_token = server.post("/pooling", input=TEXTS[1], task="token_embed")["data"]
    return {"embed": [item["embedding"] for item in pooled], "token_embed": per_token[0]["data"]}


def reranking(server: Server) -> Outputs:
    return {"rerank": server.post("/rerank", query="When is high water?", documents=TEXTS)["results"]}


def transcription(server: Server) -> Outputs:
    audio = voices.encoded(voices.speak("The water comes in twice a day, and the people go home."))

    def transcribe(**fields: Any) -> Any:
        form = {"response_format": "verbose_json", **fields}
        reply = server.http.post("/v1/audio/transcriptions", files={"file": ("a.wav", audio)}, data=form)
        return reply.raise_for_status().json()["segments"]

    return {"greedy": transcribe(), "sampled": transcribe(temperature=0.7, seed=1, max_completion_tokens=16)}


class Checkpoints:
    """Writes each checkpoint on first use, and reuses those of an earlier run."""

    def __init__(self, root: Path):
        self.root = root

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.root / name
        if not path.exists():
            # Renamed when complete, so that an interrupted run leaves nothing half written.
            with tempfile.TemporaryDirectory(dir=self.root) as scratch:
                write(Path(scratch, name))
                Path(scratch, name).rename(path)
        return path

    def text(self, variant: str) -> Path:
        return self.cached(variant, lambda path: tiny.write_checkpoint(path, variant))

    def quantized(self, variant: str, method: str) -> Path:
        def write(path: Path) -> None:
            quantized.quantize([(method, self.text(variant), path)])
            shutil.copy(self.text(variant) / "chat_template.jinja", path)

        return self.cached(f"{variant}-{method}", write)

    def gguf(self, variant: str) -> Path:
        return self.cached(
            f"{variant}.gguf",
            lambda path: llama_cpp.convert([(self.text(variant), path, "--outtype", "q8_0", "--no-mtp")]),
        )

    def adapter(self, variant: str) -> Path:
        return self.cached(
            f"{variant}-lora", lambda path: adapters.write_adapter(path, tiny.make_model(variant))
        )

    def vision(self, variant: str) -> Path:
        return self.cached(f"{variant}-vision", lambda path: vision.VisionModel(path, variant))

    def encoder(self, kind: str, maker: Any) -> Path:
        return self.cached(kind, lambda path: tiny.write_encoder(path, kind, maker, num_labels=1))


@dataclass
class Case:
    name: str
    model: Callable[[], Path | str]
    send: Callable[[Server], Outputs] = generation
    flags: Callable[[], Sequence[str]] = lambda: CHUNKED


def all_cases(files: Checkpoints) -> list[Case]:
    def chunked(*flags: str) -> Callable[[], list[str]]:
        return lambda: [*CHUNKED, *flags]

    def speculative(**config: Any) -> list[str]:
        return [*CHUNKED, "--speculative-config", json.dumps(config | {"num_speculative_tokens": 4})]

    def with_adapter() -> list[str]:
        return [*CHUNKED, "--enable-lora", "--lora-modules", f"adapter={files.adapter('llama')}"]

    def with_draft_model() -> list[str]:
        return speculative(method="draft_model", model=str(files.text("qwen3")))

    llama, qwen3, hybrid = (partial(files.text, variant) for variant in ("llama", "qwen3", "qwen3.5"))
    classifier = transformers.AutoModelForSequenceClassification
    return [
        *(Case(variant, partial(files.text, variant)) for variant in tiny.VARIANTS),
        Case("float32", llama, flags=chunked("--dtype", "float32")),
        Case("int4", llama, flags=chunked("--quantization", "int4")),
        Case("fp8-kv-cache", llama, flags=chunked("--kv-cache-dtype", "fp8")),
        Case("awq", partial(files.quantized, "qwen3-moe", "awq")),
        Case("gguf", partial(files.gguf, "qwen3.5-moe")),
        *(Case(f"images-{variant}", partial(files.vision, variant), images) for variant in vision.TOWERS),
        Case("lora", llama, lora, with_adapter),
        # The target drafts for itself in the first, so drafts are accepted; in the second most are rejected.
        Case("draft-model-same", qwen3, speculation, with_draft_model),
        Case("draft-model-other", hybrid, speculation, with_draft_model),
        Case("ngram", hybrid, speculation, partial(speculative, method="ngram", prompt_lookup_min=1)),
        Case("embed-bert", partial(files.encoder, "bert", transformers.AutoModel), embeddings, list),
        Case("embed-decoder", qwen3, embeddings, chunked("--runner", "pooling")),
        Case("rerank", partial(files.encoder, "xlm-roberta", classifier), reranking, list),
        Case("whisper", lambda: voices.WHISPER, transcription, list),
    ]


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each scalar's path and repr. Unlike ==, repr tells 0.0 from -0.0 and takes NaN as equal to itself."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, repr(value)


def compare(baseline: Outputs, candidate: Outputs) -> tuple[bool, str]:
    """Whether they are identical, and a line that says so."""
    expected, found = dict(leaves(baseline)), dict(leaves(candidate))
    paths = expected | found
    different = [path for path in paths if expected.get(path) != found.get(path)]
    if not different:
        return bool(paths), f"identical  {len(paths)} values" if paths else "FAILED     no output"
    first = different[0]
    example = f"{first} is {expected.get(first, 'absent')}, then {found.get(first, 'absent')}"
    return False, f"DIFFERENT  {len(different)} of {len(paths)} values; {example}"


def run(case: Case, program: Path, flags: list[str]) -> Outputs:
    try:
        with serve(case.model(), *case.flags(), "--device", "cpu", *flags, program=program) as server:
            return case.send(server)
    except Exception as error:
        raise RuntimeError(f"{program}: {error!r}") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline", type=Path, help="the program whose outputs are taken as right")
    parser.add_argument("candidate", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="the cases to run")
    parser.add_argument("--models", type=Path, metavar="DIR", help="keeps the checkpoints for the next run")
    parser.add_argument("--candidate-flags", type=shlex.split, default=[], help="as in ='-q int8'")
    options = parser.parse_args()
    for program in (options.baseline, options.candidate):
        if not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{program} is not an executable file")

    with tempfile.TemporaryDirectory() as scratch:
        files = Checkpoints((options.models or Path(scratch)).resolve())
        files.root.mkdir(parents=True, exist_ok=True)
        cases = all_cases(files)
        names = [case.name for case in cases]
        for pattern in options.only:
            if not fnmatch.filter(names, pattern):
                parser.error(f"--only {pattern} matches none of: {', '.join(names)}")
        cases = [case for case in cases if any(fnmatch.fnmatch(case.name, each) for each in options.only)]
        passed = 0
        for case in cases:
            try:
                baseline = run(case, options.baseline.resolve(), [])
                candidate = run(case, options.candidate.resolve(), options.candidate_flags)
                is_identical, verdict = compare(baseline, candidate)
            except RuntimeError as error:
                is_identical, verdict = False, f"FAILED     {error}"
            passed += is_identical
            print(f"{case.name:20}{verdict}", flush=True)
    print(f"{passed} of {len(cases)} cases are bit-identical")
    return 0 if passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
