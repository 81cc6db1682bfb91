"""What the families with latent caches, indexers or recurrent state promise beyond matching transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import ALL_VARIANTS
from support.llama_cpp import convert
from support.parity import assert_matches, edit_config, random_tokens, reference_logprobs, served_logprobs
from support.quantized import dequantized_model, quantize
from support.server import run, serve
from support.tiny import write_checkpoint

CONTEXT = ["--max-model-len", 256]


def complete(server, tokens):
    request = {"prompt": tokens, "max_tokens": 24, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    return server.post("/v1/completions", **request)["choices"][0]["logprobs"]


@pytest.mark.parametrize("name", ["glm-5", "deepseek-v4", "qwen4-moe", "nemotron-3", "kimi-linear"])
def test_same_bits_in_a_batch_from_the_cache_and_with_drafts(tmp_path, name):
    write_checkpoint(tmp_path, ALL_VARIANTS[name])
    tokens = random_tokens()
    # They diverge inside a compressor's group, and end in a repeat so that n-gram lookup finds drafts.
    prompts = [tokens[:shared] + tokens[shared - 9 : shared - 2] * 3 for shared in (141, 131, 70, 33)]
    with serve(
        tmp_path, *CONTEXT, "--no-enable-prefix-caching", "--no-speculation", "--threads", 1
    ) as server:
        expected = [complete(server, prompt) for prompt in prompts]
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
    flags = ["--threads", 2, "--max-num-batched-tokens", 37, "--speculative-config", drafts]
    with serve(tmp_path, *CONTEXT, *flags) as server, ThreadPoolExecutor(len(prompts)) as clients:
        for _ in range(2):
            assert list(clients.map(lambda prompt: complete(server, prompt), prompts)) == expected
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_mla_caches_only_the_latent(tmp_path):
    """Keys and values for each of these 32 heads would take 17 times as much."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    write_checkpoint(tmp_path, ALL_VARIANTS["deepseek-v3"], num_hidden_layers=1, **sizes, **heads)
    with serve(tmp_path, *CONTEXT, "--kv-cache-memory-bytes", 1 << 20) as server:
        (line,) = [
            line for line in server.http.get("/metrics").text.splitlines() if "num_gpu_blocks=" in line
        ]
    tokens = 32 * int(line.split('num_gpu_blocks="')[1].split('"')[0])
    assert 2 * 576 <= (1 << 20) / tokens < 2.4 * 576


def test_deepseek_v4_with_other_compression_rates(tmp_path):
    rates = {"compressed_sparse_attention": 3, "heavily_compressed_attention": 40}
    assert_matches(tmp_path, write_checkpoint(tmp_path, ALL_VARIANTS["deepseek-v4"], compress_rates=rates))


def test_a_time_step_limit_of_1e308(tmp_path):
    """That is how Nemotron 3 Ultra's config says that there is none."""
    model = write_checkpoint(tmp_path, ALL_VARIANTS["nemotron-3"])
    edit_config(tmp_path, lambda config: config.update(time_step_limit=[0.0, 1e308]))
    assert_matches(tmp_path, model)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write_as_deepseek_publishes_v4(folder):
    """With DeepSeek's names for all tensors, and experts in FP4."""
    variant = ALL_VARIANTS["deepseek-v4"]
    model = write_checkpoint(folder, variant)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensor.copy_(E2M1[torch.randint(16, tensor.shape)] / 16)
    model.save_pretrained(folder)
    tensors = {}
    for saved, tensor in load_file(folder / "model.safetensors").items():
        name = (
            saved.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        )
        name = name.replace(".attn.norm.", ".attn.kv_norm.")
        tensors[name] = tensor
        if ".experts." in name:
            codes = (16 * tensor[..., None] - E2M1).abs().argmin(-1).to(torch.uint8)
            tensors[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            exponents = torch.full((len(codes), codes.shape[1] // 32), 127 - 4, dtype=torch.uint8)
            tensors[name.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, variant.publish)
    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_config(folder, lambda config: config.update(expert_dtype="fp4", quantization_config=quantization))
    return model


def test_deepseek_v4_as_it_is_published(tmp_path):
    assert_matches(tmp_path, write_as_deepseek_publishes_v4(tmp_path))


@pytest.mark.slow
def test_deepseek_v4_in_gguf(tmp_path):
    model = write_as_deepseek_publishes_v4(tmp_path / "source")
    convert([(tmp_path / "source", tmp_path / "model.gguf")])
    assert_matches(tmp_path / "model.gguf", model)


REFUSED = [
    ("kimi-linear", "mla_use_output_gate", True),
    ("glm-5", "indexer_types", ["shared", "full", "full"]),
    ("glm-5", "indexer_rope_interleave", False),
    ("nemotron-3", "layers_block_type", ["mamba", "conv", "attention", "moe"]),
    ("qwen4-exp", "ple_layer_ids", [3, 9]),
]


@pytest.mark.parametrize(("name", "key", "value"), REFUSED, ids=[key for _, key, _ in REFUSED])
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, key, value):
    write_checkpoint(tmp_path, ALL_VARIANTS[name])
    edit_config(tmp_path, lambda config: config.update({key: value}))
    result = run("serve", tmp_path)
    assert result.returncode != 0 and f"{key} is " in result.stderr, result.stderr


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4", "nemotron-3"])
def test_quantization_at_load(tmp_path, name):
    """The grouped projections and the experts with no gate then take integer inputs."""
    model = write_checkpoint(tmp_path, ALL_VARIANTS[name])
    tokens = random_tokens()
    errors = (
        served_logprobs(tmp_path, tokens, "--quantization", "int8") - reference_logprobs(model, tokens)
    ).abs()
    print(f"median {errors.median():.4f}")
    assert 0.001 < errors.median() < 0.1


@pytest.mark.slow
def test_quantized_checkpoints(tmp_path):
    """MLA transposes part of kv_b_proj, which no format's scales allow."""
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "moe_intermediate_size": 128,
        "n_shared_experts": 1,
    }
    sizes |= {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 32}
    write_checkpoint(tmp_path / "source", ALL_VARIANTS["deepseek-v3"], **sizes)
    formats = ["fp8-block", "modelopt-nvfp4", "W4A16"]
    quantize([(name, tmp_path / "source", tmp_path / name) for name in formats])
    for name in formats:
        assert_matches(tmp_path / name, dequantized_model(tmp_path / "source", tmp_path / name, tmp_path))
