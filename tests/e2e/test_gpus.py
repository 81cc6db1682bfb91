"""A model on several emulated cards, or with experts on the CPU, against the same model on one card."""

import json
import random
import re
import statistics

import pytest
import test_cuda
from support import mixed_batches
from support.adapters import write_adapter
from support.disk_cache import drafted_before_and_after_restart
from support.emulator import needs_emulator
from support.families import ALL_VARIANTS
from support.mixed_batches import FLAGS
from support.server import run, serve
from support.tiny import write_checkpoint
from support.vision import VisionModel, data_url, picture
from test_cuda import CUDA, FLOAT32, slow_but
from test_plan import SMALL, folder_with, plan
from test_ranks import ranks

pytestmark = needs_emulator

env, checkpoint, quantized = test_cuda.env, test_cuda.checkpoint, test_cuda.quantized

MIB, GIB = 1 << 20, 1 << 30
TOKENS = [random.Random(seed).randrange(20, 500) for seed in range(600)]
NEW_TOKENS = 4
MOES = [
    name
    for name, variant in ALL_VARIANTS.items()
    if any(
        re.fullmatch(r"(num_local|num|n_routed)_experts", key) and value
        for key, value in variant.settings.items()
    )
]
# These miss the aim of 55% in their small checkpoints, whose latents and indexers are a large part, or whose
# heads do not end at a quantization block. docs/multi-gpu.md has the shares at published sizes.
UNEVEN = {"deepseek-v3", "deepseek-v3.2", "deepseek-v4", "kimi-k2.5", "kimi-linear", "glm4-moe-lite", "glm-5"}
UNEVEN |= {"qwen4", "qwen4-moe", "qwen4-exp", "nemotron-h", "nemotron-3", "granite-hybrid-dense"}


def layer_shares(server):
    return [float(share) for share in re.findall(r"([\d.]+)% of the layers' weights", server.log())]


def distances(server, folder, env, *flags):
    """From one card's logprobs. Tokens generated in mixed batches must have the bits of a lone prefill."""
    first, _ = mixed_batches.generate(server.url, [TOKENS[:33], TOKENS[40:45]], NEW_TOKENS)
    second, cached = mixed_batches.generate(server.url, [first[0][0] + TOKENS[:2]], NEW_TOKENS)
    assert cached >= 32
    found = []
    with serve(folder, *CUDA, *FLAGS, *flags, env=env) as one_card:
        for tokens, logprobs in [first[1], *second]:
            own, expected = (
                mixed_batches.score(one.url, tokens, len(tokens) - 1) for one in (server, one_card)
            )
            assert own[-NEW_TOKENS:] == logprobs
            found += [abs(a - b) for a, b in zip(own, expected, strict=True)]
    print(mixed_batches.summary(sorted(found)), layer_shares(server))
    return sorted(found)


def assert_matches_one_card(server, folder, env):
    """Attention rounds to f16 even so, and that can turn a near tie between experts."""
    found = distances(server, folder, env, *FLOAT32)
    assert found[len(found) * 9 // 10] <= 0.004 and statistics.median(found) <= 0.001


def assert_each_holds_about_half(server, variant):
    shares = layer_shares(server)
    assert len(shares) == 2
    if variant in UNEVEN and max(shares) > 55:
        pytest.xfail(f"it matches one card, but a card holds {max(shares)}% of the layers' weights")
    assert max(shares) <= 55


@pytest.mark.parametrize("variant", slow_but(["llama"], ALL_VARIANTS))
def test_tensor_parallelism(checkpoint, env, variant):
    folder, _ = checkpoint(variant)
    with serve(folder, *CUDA, *FLAGS, *FLOAT32, "-tp", 2, env=env) as server:
        assert_matches_one_card(server, folder, env)
        assert "tensor parallelism over 2 ranks" in server.log()
        assert_each_holds_about_half(server, variant)


@pytest.mark.parametrize("variant", slow_but(["qwen3-moe"], MOES))
def test_whole_experts(checkpoint, env, variant):
    folder, _ = checkpoint(variant)
    with serve(folder, *CUDA, *FLAGS, *FLOAT32, "-tp", 2, "-ep", env=env) as server:
        assert_matches_one_card(server, folder, env)
        assert "with whole experts" in server.log()
        assert_each_holds_about_half(server, variant)


@pytest.mark.slow
@pytest.mark.parametrize("variant", MOES)
def test_experts_on_the_cpu(checkpoint, env, variant):
    folder, _ = checkpoint(variant)
    with serve(folder, *CUDA, *FLAGS, *FLOAT32, "-tp", 2, "--cpu-offload-gb", 0.0003, env=env) as server:
        assert_matches_one_card(server, folder, env)
        assert "of experts run on the CPU" in server.log()
        assert_each_holds_about_half(server, variant)


def test_a_moe_that_does_not_fit_leaves_experts_to_the_cpu(checkpoint, env):
    folder, _ = checkpoint("qwen3-moe")
    flags = [*CUDA, *FLOAT32, "--max-model-len", 256, "--max-num-batched-tokens", 44]
    whole = plan(folder, *flags, env=env)[1]["devices"][0]["weight_bytes"]
    flags += ["--gpu-memory-utilization", (whole - MIB) / (8 * GIB)]
    assert plan(folder, *flags, "--cpu-offload-gb", 0, env=env)[0] == 4
    with serve(folder, *flags, env=env) as server:
        assert_matches_one_card(server, folder, env)
        assert "of experts run on the CPU" in server.log() and 50 < layer_shares(server)[0] < 95


@pytest.mark.slow
@pytest.mark.parametrize("name", test_cuda.FORMATS)
def test_quantized_shards(quantized, env, name):
    with serve(quantized / name, *CUDA, *FLAGS, "-tp", 2, env=env) as server:
        assert statistics.median(distances(server, quantized / name, env)) <= 0.04
        assert "tensor parallelism over 2 ranks" in server.log()


@pytest.mark.parametrize("gpus", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_mpirun_spans_the_cards_of_several_processes(checkpoint, env, monkeypatch, gpus):
    folder, _ = checkpoint("llama")
    for name, value in (env | {"SLUICE_EMULATED_GPUS": f"{gpus}x8GiB"}).items():
        monkeypatch.setenv(name, value)
    with ranks(2, folder, *FLAGS, *FLOAT32, "-tp", gpus) as server:
        assert_matches_one_card(server, folder, env)
        assert f"on {gpus} GPUs of 2 processes" in server.log()
        assert f"process 1: cuda:{gpus - 1} " in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_draft_model_and_the_disk_cache(checkpoint, env, tmp_path, monkeypatch, processes):
    folder, _ = checkpoint("qwen3.5")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    flags = [*FLAGS, "--kv-cache-dir", tmp_path, "--speculative-config.model", folder]
    cold, warm = drafted_before_and_after_restart(
        lambda: ranks(2, folder, *flags) if processes == 2 else serve(folder, *CUDA, *flags, "-tp", 2),
        tmp_path,
    )
    assert warm["choices"] == cold["choices"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma4", "qwen3.5"])
@pytest.mark.parametrize("place", ["cards", "CPU ranks"])
def test_an_image(tmp_path, env, variant, place):
    vlm = VisionModel(tmp_path, variant)
    file = picture(96, 64)
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}}, {"type": "text", "text": "What?"}]
    flags = [*FLOAT32, "--max-model-len", 1024, "--kv-cache-memory-bytes", "32M"]
    options = {"max_tokens": 2, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    on_cards = place == "cards"
    with (
        serve(tmp_path, *CUDA, *flags, "-tp", 2, env=env)
        if on_cards
        else ranks(2, tmp_path, *flags) as server
    ):
        reply = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": content}], **options
        )
        assert len(layer_shares(server)) == 2 and "split by layers" not in server.log()
    choice = reply["choices"][0]
    _, expected = vlm.logprobs("{}What?", [file], choice["token_ids"])
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert found == pytest.approx(expected[range(2), choice["token_ids"]].tolist(), abs=0.02)


def notes(folder, env, *flags):
    result = run("plan", folder, *CUDA, "--log-level", "info", *flags, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("nccl", "flags", "words"),
    [
        ("missing.so", "-tp 2", r"because NCCL cannot be loaded \(missing.so.*split by layers over 2 stages"),
        ("libm.so.6", "-tp 2", "because libm.so.6 is not NCCL 2.28 or later"),
        ("", "-tp 2 --enable-lora", "because this model's Lora op cannot be divided.*split by layers"),
        (
            "",
            "-tp 2 -pp 2",
            "ask for 4 devices, but the model runs on 2(?s:.*)tensor parallelism over 2 ranks",
        ),
        ("", "--cpu-offload-gb 1", "--cpu-offload-gb has no effect"),
        ("", "-ep", "--enable-expert-parallel has no effect"),
    ],
)
def test_what_cannot_be_done_is_said(tmp_path, env, nccl, flags, words):
    folder_with(tmp_path, SMALL | {"num_hidden_layers": 8})
    log = notes(tmp_path, env | {"SLUICE_NCCL": nccl}, *flags.split())
    assert re.search(words, log), log
    assert all(float(share) <= 55 for share in re.findall(r"([\d.]+)% of the layers'", log))


@pytest.mark.slow
def test_an_adapter_runs_split_by_layers(tmp_path, env):
    write_adapter(tmp_path / "a", write_checkpoint(tmp_path, "llama"))
    flags = [*CUDA, *FLAGS, "--lora-modules", f"a={tmp_path / 'a'}"]
    replies = []
    for cards in (1, 2):
        with serve(tmp_path, *flags, "-tp", cards, env=env) as server:
            replies.append(
                server.post("/v1/completions", model="a", prompt=TOKENS[:9], max_tokens=3, seed=1, logprobs=0)
            )
    assert replies[0]["choices"] == replies[1]["choices"]


def counted(folder, env, flags, **request):
    """The emulator's counters for one request."""
    file = folder / "counters"
    with serve(
        folder, *CUDA, "--load-format", "dummy", *flags, env=env | {"SLUICE_EMULATOR_COUNTERS": str(file)}
    ) as server:
        before = len(file.read_text().splitlines()) if file.exists() else 0
        server.post("/v1/completions", ignore_eos=True, **request)
    return [json.loads(line) for line in file.read_text().splitlines()[before:]]


def test_decoding_has_its_collectives_in_graphs_and_moves_the_documented_bytes(tmp_path, env):
    lines = counted(folder_with(tmp_path, SMALL), env, ["-tp", 2], prompt=[5], max_tokens=3)
    sent = [line for line in lines if "collective" in line and line["device"] == 1 and line["captured"]]
    all_reduces = 2 * SMALL["num_hidden_layers"] + 1
    each_step = all_reduces * 2 * SMALL["hidden_size"] + 4 * SMALL["vocab_size"] // 2
    assert sum(line["sent_bytes"] for line in sent) == 2 * each_step


def test_pipeline_stages_work_at_the_same_time(tmp_path, env):
    """Of four microbatches, one at most goes through the shorter stage while the longer waits."""
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "vocab_size": 512}
    folder_with(
        tmp_path,
        SMALL
        | narrow
        | {
            "tie_word_embeddings": True,
            "model_type": "mistral",
            "sliding_window": 8,
            "num_key_value_heads": 1,
            "num_hidden_layers": 4,
        },
    )
    lines = counted(tmp_path, env, ["-pp", 2], prompt=[5] * 1024, max_tokens=1)
    depths = [line["depth"] for line in lines]
    fewer, more = sorted(sum(line["device"] == device for line in lines) for device in (0, 1))
    assert fewer > more / 2 and max(depths) - min(depths) < more + fewer / 2


def gemma_4_31b():
    """The sizes and formats of nvidia/Gemma-4-31B-IT-NVFP4, whose attention is not quantized."""
    text = {
        "model_type": "gemma4_text",
        "hidden_size": 5376,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 21504,
        "num_hidden_layers": 60,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262144,
        "vocab_size": 262144,
    }
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
    vision |= {"num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True}
    unquantized = ["lm_head", "*self_attn*", "model.embed_vision*", "model.vision_tower*"]
    return {
        "model_type": "gemma4",
        "dtype": "bfloat16",
        "image_token_id": 258880,
        "boi_token_id": 255999,
        "eoi_token_id": 258882,
        "text_config": text,
        "vision_config": vision,
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": unquantized},
    }


@pytest.mark.slow
def test_gemma_4_31b_fits_two_24_gib_cards_with_a_context_of_204800(tmp_path, env):
    flags = ["-tp", 2, "--max-model-len", 204800, "--kv-cache-dtype", "fp8", "--max-num-seqs", 4]
    flags += ["--gpu-memory-utilization", 0.9]
    status, found = plan(
        folder_with(tmp_path, gemma_4_31b()), *flags, env=env | {"SLUICE_EMULATED_GPUS": "2x24GiB"}
    )
    assert (status, found["fits"]) == (0, True), found
    first, second, _ = found["devices"]
    assert 14.5 * GIB < second["weight_bytes"] < first["weight_bytes"] - GIB
    assert first["peak_bytes"] <= 0.9 * 24 * GIB and first["kv_cache_bytes"] > 204800 * 10 * 2 * 512 * 2
