"""Models on ggml's devices against the CPU backend. Mesa's software Vulkan driver stands in for GPUs."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import mixed_batches
from support.disk_cache import NO_LOOKUP, drafted_before_and_after_restart
from support.families import MORE_VARIANTS
from support.mixed_batches import FLAGS, distances, within_f16_rounding, within_f32_rounding
from support.server import ROOT, SLUICE, run, serve
from support.tiny import VARIANTS, write_checkpoint

GGML = Path(os.environ.get("SLUICE_TEST_GGML", ROOT / "build" / "ggml"))
NO_GPU = {"SLUICE_GGML": str(GGML), "GGML_VK_VISIBLE_DEVICES": ""}
# ggml's cooperative matrix shaders compute wrongly on that driver: see docs/ggml.md.
TWO_GPUS = NO_GPU | {"GGML_VK_VISIBLE_DEVICES": "0,0", "GGML_VK_DISABLE_COOPMAT": "1"}
FLOAT32 = ["--dtype", "float32"]
QUICK_ON_VULKAN = ("llama", "qwen3.5", "gemma4-moe", "gpt-oss")

pytestmark = pytest.mark.skipif(not GGML.exists(), reason="the build found no ggml")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """In f16: ggml rounds activations to the weights' type, and bf16's noise could hide a fault."""

    @functools.cache
    def write(variant):
        folder = tmp_path_factory.mktemp(variant)
        # Of two layers, both caches could fall to the first device.
        depths = ("num_hidden_layers", "n_layer")
        deeper = {key: 3 for key in depths if VARIANTS[variant].settings.get(key) == 2}
        write_checkpoint(folder, variant, torch.float16, **deeper)
        return folder

    return write


def compare(model, *flags, env=NO_GPU):
    """The distances from the CPU backend in f32, and the log."""
    with (
        serve(model, *FLAGS, *flags, "--threads", 1, env=env) as server,
        serve(model, *FLAGS, *FLOAT32, "--device", "cpu", "--threads", 1) as reference,
    ):
        found = distances(server.url, reference.url)
        print(mixed_batches.summary(found))
        assert "through ggml" in server.log()
        return found, server.log()


@pytest.mark.parametrize("variant", VARIANTS)
def test_family_on_ggmls_cpu(checkpoint, variant):
    assert within_f32_rounding(compare(checkpoint(variant), "--device", "ggml-cpu", *FLOAT32)[0])
    assert within_f16_rounding(compare(checkpoint(variant), "--device", "ggml-cpu")[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_VARIANTS)
def test_ggml_matches_or_refuses_the_family(tmp_path, name):
    write_checkpoint(tmp_path, MORE_VARIANTS[name], torch.float16)
    try:
        found, _ = compare(tmp_path, "--device", "ggml-cpu", *FLOAT32)
    except AssertionError as error:
        assert "the server exited" in str(error) and "ggml" in str(error).splitlines()[-1], error
        pytest.skip("ggml refuses one of its ops")
    assert within_f32_rounding(found)


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(variant, marks=[] if variant in QUICK_ON_VULKAN else pytest.mark.slow)
        for variant in VARIANTS
    ],
)
def test_family_split_over_vulkan_and_ggmls_cpu(checkpoint, variant):
    # Mesa takes some 15 s to compile each shader for larger steps, or for fused ops.
    flags = ["--device", "Vulkan0,ggml-cpu", "--max-num-batched-tokens", 8]
    found, log = compare(checkpoint(variant), *flags, env=TWO_GPUS | {"GGML_VK_DISABLE_FUSION": "1"})
    assert within_f16_rounding(found)
    assert "split by layers over 2 devices" in log
    first, second = re.findall(r"\): (\d+) layers, ([\d.]+) MiB of weights", log)
    assert float(first[1]) > 0 and float(second[1]) > 0 and int(first[0]) > 0
    # Where the later layers share the earlier ones' caches, they read them on the first device.
    assert (int(second[0]) == 0) == ("num_kv_shared_layers" in VARIANTS[variant].settings)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["Vulkan0", "Vulkan0,Vulkan1"])
def test_every_op_and_format_on_vulkan(devices):
    env = os.environ | TWO_GPUS | {"SLUICE_TEST_DEVICE": devices}
    result = subprocess.run([ROOT / "build" / "ggml_test"], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_family_on_two_vulkan_devices(checkpoint, variant):
    found, log = compare(checkpoint(variant), "--tensor-parallel-size", 2, env=TWO_GPUS)
    assert within_f16_rounding(found)
    assert "on Vulkan0, Vulkan1 through ggml" in log


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--quantization int8", "--kv-cache-dtype fp8"])
def test_real_weights(smollm2, flags):
    found, _ = compare(smollm2, "--device", "ggml-cpu", *flags.split(), "--kv-cache-memory-bytes", "64M")
    assert found[len(found) // 2] < (0.1 if flags else 0.03)


def test_a_draft_model_and_the_disk_cache(checkpoint, tmp_path):
    model = checkpoint("qwen3.5")
    flags = [
        "--device",
        "ggml-cpu",
        *FLOAT32,
        "--kv-cache-dir",
        tmp_path,
        "--speculative-config.model",
        model,
        *NO_LOOKUP,
    ]
    replies = drafted_before_and_after_restart(lambda: serve(model, *FLAGS, *flags, env=NO_GPU), tmp_path)
    cold, warm = (reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies)
    assert warm == pytest.approx(cold, abs=0.003)


def start_up_log(model, *flags, env=TWO_GPUS):
    with serve(model, "--max-model-len", 256, *flags, env=env) as server:
        return server.log()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "on Vulkan0 through"),
        ("--device vulkan:1", "on Vulkan1 through"),
        ("--device vulkan --device-ids 1,0", "on Vulkan1, Vulkan0 through"),
        ("-pp 2", "on Vulkan0, Vulkan1 through"),
        ("-tp 2 -pp 2", "ask for 4 devices, but the model runs on 2"),
        ("--device cpu -tp 2", "ask for 2 devices, but the model runs on the CPU"),
    ],
)
def test_flags_choose_the_devices(checkpoint, flags, words):
    assert words in start_up_log(checkpoint("llama"), *FLAGS, *flags.split())


def test_utilization_is_a_share_of_the_devices_memory(checkpoint):
    listed = run("devices", env=TWO_GPUS).stdout
    total = float(re.search(r"^Vulkan0 .* of ([\d.]+) GiB", listed, re.M)[1]) * 1024
    log = start_up_log(checkpoint("llama"), "--gpu-memory-utilization", 100 / total)
    taken = re.search(r"([\d.]+) MiB of weights, ([\d.]+) MiB for activations", log).groups()
    cache = re.search(r"in at most ([\d.]+) MiB", log)[1]
    assert sum(map(float, (*taken, cache))) == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize(
    ("flags", "env", "status", "words"),
    [
        ("--device cuda", TWO_GPUS, 2, '--device is "cuda", but this machine has only cpu, Vulkan0'),
        ("--device Vulkan0,vulkan0", TWO_GPUS, 2, "names Vulkan0 twice"),
        ("--device-ids 2", TWO_GPUS, 2, "there are 2 GPUs"),
        ("--gpu-memory-utilization 0.0001", TWO_GPUS, 1, "too little memory on Vulkan0"),
        ("--device cuda", {"SLUICE_GGML": "/nowhere"}, 2, "SLUICE_GGML names /nowhere"),
    ],
)
def test_an_unavailable_device(checkpoint, flags, env, status, words):
    result = run("serve", checkpoint("llama"), "--port", 0, *flags.split(), env=env)
    assert result.returncode == status and words in result.stderr, result.stderr


def test_a_model_that_ggml_cannot_run(tmp_path):
    write_checkpoint(tmp_path, "qwen3.5", linear_key_head_dim=16)
    result = run("serve", tmp_path, "--port", 0, "--device", "vulkan", env=TWO_GPUS)
    assert result.returncode == 1 and "are 16 and 32; use --device cpu" in result.stderr, result.stderr
    assert "are 16 and 32, so the model runs on the CPU" in start_up_log(tmp_path)


def test_the_program_needs_no_ggml(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("support.server.SLUICE", shutil.copy(SLUICE, tmp_path))
    env = TWO_GPUS | {"SLUICE_GGML": "", "CONDA_PREFIX": ""}
    assert "No GPU can be used: ggml is not installed" in run("devices", env=env).stdout
    assert "no GPU is used: ggml is not installed" in start_up_log(checkpoint("llama"), env=env)
    assert "Vulkan0" in run("devices", env=env | {"CONDA_PREFIX": str(GGML.resolve().parent)}).stdout
