"""The CUDA backend through the server, on the emulator: families, the choice of device and the self-check."""

import contextlib
import functools
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import mixed_batches
from support.adapters import write_adapter
from support.disk_cache import NO_LOOKUP, drafted_before_and_after_restart
from support.emulator import LIBRARY, needs_emulator
from support.families import ALL_VARIANTS, MORE_VARIANTS
from support.mixed_batches import CONTEXT, FLAGS
from support.parity import (
    assert_close,
    logprobs_with_f16_cache,
    near_ties_turned,
    prompt_logprobs,
    random_tokens,
)
from support.quantized import dequantized_model, quantize
from support.server import SLUICE, run, serve
from support.tiny import PASSAGE, VARIANTS, write_checkpoint, write_encoder
from support.vision import TOWERS, VisionModel, data_url, picture
from support.voices import WHISPER, encoded, speak
from test_formats import FORMATS, QWEN2_SIZES
from test_published_widths import WIDTHS

pytestmark = needs_emulator

CUDA = ["--device", "cuda", "--threads", 1]
FLOAT32 = ["--dtype", "float32"]
# Queries and attention weights are rounded to f16. A window that is one token too long gives 0.2 or more.
BOUNDS = {"worst": 0.008, "mean": 0.001}
NEW_TOKENS = 4


def slow_but(quick, names):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """All servers share one record of the kernels that have been checked."""
    return {
        "LD_LIBRARY_PATH": str(LIBRARY.parent),
        "SLUICE_EMULATED_GPUS": "2x8GiB",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
    }


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(variant):
        folder = tmp_path_factory.mktemp(variant)
        return folder, write_checkpoint(folder, ALL_VARIANTS[variant])

    return write


def either_side_of_ties(model, tokens):
    """Logprobs with the router's near ties as they fall, and turned: rounding may do either."""
    # transformers scales RoPE by the length of its input, and the server by --max-model-len.
    padded = tokens + [0] * (CONTEXT - len(tokens))
    for ties in (contextlib.nullcontext(), near_ties_turned()):
        with ties:
            logprobs = logprobs_with_f16_cache(model, padded)
        yield logprobs[: len(tokens) - 1]


def exactly(model, tokens):
    return [logprobs_with_f16_cache(model, tokens)]


def check_mixed_batches(server, reference, references=exactly):
    """Two turns of three conversations share steps, and the second comes from the cache.

    Each then has transformers' logprobs, and the very bits that it has alone in a prefill.
    """
    generator = random.Random(2)
    tokens = [generator.randrange(20, 500) for _ in range(100)]
    prompts = [tokens[:37], tokens[:33] + tokens[50:70], tokens[90:95]]
    first, _ = mixed_batches.generate(server.url, prompts, NEW_TOKENS)
    second, cached = mixed_batches.generate(
        server.url, [history + tokens[:3] for history, _ in first], NEW_TOKENS
    )
    assert cached >= 64
    found, expected = [], []
    for (history, early), (whole, late) in zip(first, second, strict=True):
        alone = prompt_logprobs(server, whole)
        assert torch.equal(alone[len(history) - 1 - NEW_TOKENS :][:NEW_TOKENS], torch.tensor(early))
        assert torch.equal(alone[-NEW_TOKENS:], torch.tensor(late))
        found.append(alone)
        expected.append(min(references(reference, whole), key=alone.dist))
    return torch.cat(found), torch.cat(expected)


def assert_close_in_bf16(found, expected):
    """Rounding can change the MoE router's choice, which moves a few tokens far."""
    distances = (found - expected).abs()
    print(f"median {distances.median():.4f}, ninth decile {distances.quantile(0.9):.4f}")
    assert distances.median() <= 0.04 and distances.quantile(0.9) <= 0.15


@pytest.mark.parametrize("variant", VARIANTS)
def test_family(checkpoint, env, variant):
    folder, reference = checkpoint(variant)
    with serve(folder, *CUDA, *FLAGS, *FLOAT32, env=env) as server:
        assert_close(*check_mixed_batches(server, reference), **BOUNDS)
        assert "on cuda:0" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("variant", MORE_VARIANTS)
def test_other_family(checkpoint, env, variant):
    """Some have near ties between experts, which rounding can turn. That moves a few tokens far."""
    folder, reference = checkpoint(variant)
    with serve(folder, *CUDA, *FLAGS, *FLOAT32, env=env) as server:
        found, expected = check_mixed_batches(server, reference, either_side_of_ties)
    distances = (found - expected).abs()
    assert distances.quantile(0.9) <= BOUNDS["worst"] and distances.median() <= BOUNDS["mean"]


@pytest.mark.parametrize("variant", slow_but(["gemma4", "qwen3.5"], VARIANTS))
def test_family_in_bf16_on_two_gpus(checkpoint, env, variant):
    folder, reference = checkpoint(variant)
    with serve(folder, *CUDA, *FLAGS, "--tensor-parallel-size", 2, env=env) as server:
        assert_close_in_bf16(*check_mixed_batches(server, reference))
        assert "on cuda:0, cuda:1" in server.log() and "tensor parallelism over 2 ranks" in server.log()


def test_async_scheduling_changes_no_reply(checkpoint, env):
    """When a reply meets its stop token, the next row is on the GPU already, and so gets cached."""
    options = {"max_tokens": 20, "seed": 1, "logprobs": 1, "frequency_penalty": 0.5, "return_token_ids": True}

    def replies(*flags):
        with serve(checkpoint("qwen3.5")[0], *CUDA, *FLAGS, *NO_LOOKUP, *flags, env=env) as server:

            def complete(prompt, **more):
                reply = server.post("/v1/completions", prompt=prompt, ignore_eos=True, **options, **more)
                return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

            prompts = [list(range(20, 50)), list(range(90, 95))]
            whole, _ = complete(prompts, cache_salt="apart")
            stopped, _ = complete(prompts[0], stop_token_ids=whole[0]["token_ids"][8:9])
            resumed, cached = complete(prompts[0] + stopped[0]["token_ids"] + [7])
            return [whole, stopped, resumed], cached

    (ahead, cached_ahead), (in_turn, cached) = replies(), replies("--no-async-scheduling")
    assert ahead == in_turn and cached_ahead == cached + 1


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    write_checkpoint(root / "source", "qwen2", **QWEN2_SIZES)
    quantize([(name, root / "source", root / name) for name in FORMATS])
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_format(quantized, tmp_path, env, name):
    reference = dequantized_model(quantized / "source", quantized / name, tmp_path)
    tokens = random_tokens()
    with serve(quantized / name, *CUDA, *FLAGS, env=env) as server:
        assert_close_in_bf16(prompt_logprobs(server, tokens), logprobs_with_f16_cache(reference, tokens))
        assert re.search(r"iB as (uint\d|e4m3|fp4)", server.log())


def test_an_adapter_matches_peft(tmp_path, env):
    adapted = write_adapter(tmp_path / "a", write_checkpoint(tmp_path, "llama"))
    tokens = random_tokens()[:50]
    with serve(tmp_path, *CUDA, *FLAGS, *FLOAT32, "--lora-modules", f"a={tmp_path / 'a'}", env=env) as server:
        server.model = "a"
        assert_close(prompt_logprobs(server, tokens), logprobs_with_f16_cache(adapted, tokens), **BOUNDS)
        assert "on cuda:0" in server.log()


@pytest.mark.parametrize("variant", slow_but(["gemma4"], TOWERS))
def test_an_image_matches_transformers(tmp_path, env, variant):
    vlm = VisionModel(tmp_path, variant)
    file = picture(96, 64)
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}}, {"type": "text", "text": "What?"}]
    flags = ["--max-model-len", 1024, "--kv-cache-memory-bytes", "32M"]
    with serve(tmp_path, *CUDA, *FLOAT32, *flags, env=env) as server:
        options = {"max_tokens": 2, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
        reply = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": content}], **options
        )
        assert re.search(r"images: .* on cuda:0", server.log())
    choice = reply["choices"][0]
    _, expected = vlm.logprobs("{}What?", [file], choice["token_ids"])
    found = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    assert_close(found, expected[range(2), choice["token_ids"]], worst=0.02, mean=0.02)


def test_a_pooling_model_matches_transformers(tmp_path, env):
    model, tokenizer = write_encoder(tmp_path, "bert", transformers.AutoModelForSequenceClassification)
    texts = ["Hi", PASSAGE[:150]]
    with serve(tmp_path, *CUDA, *FLOAT32, env=env) as server:
        together = [item["probs"] for item in server.post("/classify", input=texts)["data"]]
        assert [server.post("/classify", input=text)["data"][0]["probs"] for text in texts] == together
        assert "on cuda:0" in server.log()
    with torch.no_grad():
        expected = [model(torch.tensor([tokenizer.encode(text)])).logits[0].softmax(-1) for text in texts]
    np.testing.assert_allclose(together, expected, rtol=0, atol=1e-3)


def test_a_draft_model_and_the_disk_cache(checkpoint, env, tmp_path):
    folder, _ = checkpoint("qwen3.5")
    flags = ["--kv-cache-dir", tmp_path, "--speculative-config.model", folder, *NO_LOOKUP]
    cold, warm = drafted_before_and_after_restart(
        lambda: serve(folder, *CUDA, *FLAGS, *flags, env=env), tmp_path
    )
    assert warm["choices"] == cold["choices"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", WIDTHS)
def test_one_layer_cycle_at_published_widths(tmp_path, env, variant):
    tokens = random_tokens()[:8]
    try:
        expected = logprobs_with_f16_cache(write_checkpoint(tmp_path, variant, **WIDTHS[variant]), tokens)
        flags = ["--max-model-len", 64, "--kv-cache-memory-bytes", "256M"]
        with serve(tmp_path, *CUDA, *flags, env=env, client={"timeout": 3600}) as server:
            assert_close_in_bf16(prompt_logprobs(server, tokens), expected)
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_smollm2_names_the_capital_of_france(smollm2, env):
    with serve(smollm2, *CUDA, "--max-model-len", 64, env=env, client={"timeout": 3600}) as server:
        reply = server.post("/v1/completions", prompt="The capital of France is", max_tokens=2, temperature=0)
    assert "Paris" in reply["choices"][0]["text"]


@pytest.mark.slow
def test_whisper_transcribes(env):
    own_hub_cache = {key: value for key, value in env.items() if key != "XDG_CACHE_HOME"}
    with serve(WHISPER, *CUDA, env=own_hub_cache, client={"timeout": 3600}) as server:
        file = encoded(speak("Good morning."))
        reply = server.http.post("/v1/audio/transcriptions", files={"file": file}, data={"language": "en"})
        assert "morning" in reply.json()["text"].lower() and "on cuda:0" in server.log()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "on cuda:0\n"),
        ("--device CUDA1", "on cuda:1\n"),
        ("--device cuda --device-ids 1,0", "on cuda:1, cuda:0\n"),
        ("-tp 4", "ask for 4 devices, but the model runs on 2"),
        ("--device cpu", "kernels\n"),
    ],
)
def test_flags_choose_the_devices(checkpoint, env, flags, words):
    with serve(checkpoint("llama")[0], *FLAGS, *FLOAT32, *flags.split(), env=env) as server:
        assert words in server.log()


def test_the_cache_takes_the_share_of_the_card_that_is_left(checkpoint, env):
    with serve(checkpoint("llama")[0], *FLOAT32, "--gpu-memory-utilization", 0.5, env=env) as server:
        assert 3.5 < float(re.search(r"in at most ([\d.]+) GiB", server.log())[1]) <= 4


def test_an_absent_gpu(checkpoint, env):
    assert re.search(r"^cuda:1 +8.0+ GiB.*auto takes cuda:0", run("devices", env=env).stdout, re.M | re.S)
    arguments = ["serve", checkpoint("llama")[0], "--port", 0, "--device"]
    result = run(*arguments, "cuda:2", env=env)
    assert result.returncode == 2 and "has only cpu, cuda:0, cuda:1" in result.stderr, result.stderr
    if "cuda:0" not in run("devices").stdout:
        result = run(*arguments, "cuda")
        assert result.returncode == 2 and "NVIDIA's driver" in result.stderr, result.stderr


def test_kernels_are_checked_at_the_first_start_only(checkpoint, env, tmp_path):
    def checks(**changes):
        with serve(
            checkpoint("llama")[0], *FLAGS, env=env | {"XDG_CACHE_HOME": str(tmp_path)} | changes
        ) as server:
            return "kernels agree with the CPU" in server.log()

    assert checks() and not checks()
    assert checks(SLUICE_EMULATED_GPUS="1x8GiB:sm_90")


def test_a_wrong_kernel_never_serves(checkpoint, env, tmp_path, monkeypatch):
    """The fault is planted in a copy of the program, whose PTX is plain text in a test build."""
    program = SLUICE.read_bytes()
    start = program.find(b".entry attention_64_f16")
    if start < 0:
        pytest.skip("this build's kernels are compressed")
    right = b"ex2.approx.ftz.f32"
    faulty = tmp_path / "sluice"
    end = program.index(b"\0", start)
    faulty.write_bytes(
        program[:start] + program[start:end].replace(right, b"rcp" + right[3:]) + program[end:]
    )
    faulty.chmod(0o755)
    monkeypatch.setattr("support.server.SLUICE", faulty)
    folder, _ = checkpoint("llama")

    result = run("serve", folder, "--port", 0, *CUDA, env=env)
    words = "CUDA kernel attention_64_f16 or attention_merge does not give the CPU's results"
    assert result.returncode == 1 and words in result.stderr, result.stderr
    with serve(folder, *FLAGS, env=env) as server:
        assert re.search(f"{words} .* so the model runs on the CPU", server.log())
    assert re.search(
        r"\| CUDA kernels \| FAILED \| .*attention_64_f16", run("check", folder, *FLAGS, env=env).stdout
    )


@pytest.mark.slow
def test_check_reports_the_kernels_and_the_bandwidth(checkpoint, env):
    table = run("check", checkpoint("llama")[0], *CUDA, "--max-model-len", 1024, env=env).stdout
    assert re.search(
        r"\| CUDA kernels \| ok \| [1-9]\d* agree with the CPU on cuda:0 .*% of its bandwidth", table
    )
