"""Measures embeddings beside sentence-transformers, and speech to text beside transformers.

    python bench/encoders.py

The two take turns on the same inputs and threads, and each counts with its median round. sluice is timed
through HTTP, and the reference as a call in this process. The run fails if their results differ.
"""

import argparse
import base64
import io
import json
import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import soundfile
import soxr
import torch
import transformers
from completions import PROGRAM, post
from engines import Engine, Setting
from sentence_transformers import SentenceTransformer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
RATE = 16000
WORDS = (Path(__file__).parents[1] / "tests/e2e/support/passage.txt").read_text().split()
# Idle threads of either side spin for a moment, and would slow the other.
PAUSE_SECONDS = 0.3


def compare(work: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> None:
    seconds: list[list[float]] = [[], []]
    for _ in range(rounds):
        for times, run in zip(seconds, (ours, theirs), strict=True):
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    own, other = map(statistics.median, seconds)
    print(f"| {work} | {own:.3f} | {other:.3f} | {other / own:.2f}x |", flush=True)


def measure_embeddings(url: str, rounds: int) -> None:
    reference = SentenceTransformer(MINILM, device="cpu")
    generator = random.Random(0)
    for count in (32, 256):
        starts = [generator.randrange(len(WORDS) - 160) for _ in range(count)]
        texts = [" ".join(WORDS[start : start + generator.randint(4, 160)]) for start in starts]

        def ours(texts: list[str] = texts) -> Any:
            with post(f"{url}/v1/embeddings", {"input": texts, "encoding_format": "base64"}) as answer:
                items = json.load(answer)["data"]
            return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])

        def theirs(texts: list[str] = texts) -> Any:
            return reference.encode(texts)

        if (ours() * theirs()).sum(1).min() < 0.9999:
            raise SystemExit("the embeddings differ")
        compare(f"all-MiniLM-L6-v2, {count} texts of 4 to 160 words", ours, theirs, rounds)


def measure_speech(url: str, rounds: int) -> None:
    processor: Any = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    client = httpx.Client(base_url=url, timeout=600, trust_env=False)
    for words in (24, 160):
        command = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", " ".join(WORDS[:words])]
        voice, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)), dtype="float32")
        samples, file = soxr.resample(voice, rate, RATE) * 0.7, io.BytesIO()
        soundfile.write(file, samples, RATE, format="WAV", subtype="FLOAT")

        def ours(wav: bytes = file.getvalue()) -> Any:
            reply = client.post("/v1/audio/transcriptions", files={"file": wav}, data={"language": "en"})
            return reply.json()["text"]

        def theirs(samples: Any = samples) -> Any:
            is_long = len(samples) > 30 * RATE
            whole = {"truncation": False, "padding": "longest"} if is_long else {}
            features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
            tokens = model.generate(features, language="en", return_timestamps=is_long)[0]
            return processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        if ours() != theirs():
            raise SystemExit("the transcripts differ")
        compare(f"whisper-tiny, {len(samples) / RATE:.0f} s of speech", ours, theirs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--program", default=str(PROGRAM))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    engine = Engine("sluice", arguments.program)
    print("| Work | sluice, s | Reference, s | Speed ratio |\n| --- | --- | --- | --- |")
    for model, measure in [(MINILM, measure_embeddings), (WHISPER, measure_speech)]:
        with engine.serve(Setting(Path(model), arguments.threads, clients=1, context=256)) as url:
            measure(url, arguments.rounds)


if __name__ == "__main__":
    main()
