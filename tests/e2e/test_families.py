"""Every family against transformers, on tiny random checkpoints that it wrote."""

import copy
import json
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.adapters import write_adapter
from support.families import ALL_VARIANTS, MORE_VARIANTS
from support.families.dense import older_rope_keys, published_gemma4
from support.parity import (
    TINY_BOUNDS,
    assert_as_close_as_bf16,
    assert_close,
    assert_matches,
    edit_config,
    logprobs_with_f16_cache,
    prompt_logprobs,
    random_tokens,
    served_logprobs,
)
from support.server import run, serve
from support.tiny import FULL, SLIDING, WINDOW, make_model, randomize, write_checkpoint


@pytest.fixture(scope="module", params=ALL_VARIANTS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, write_checkpoint(folder, ALL_VARIANTS[request.param])


def test_variant(checkpoint):
    assert_matches(*checkpoint)


def test_default_arithmetic(checkpoint):
    assert_as_close_as_bf16(*checkpoint)


def test_same_bits_in_a_batch_and_from_the_cache(checkpoint):
    tokens = random_tokens()
    prompts = [tokens[:length] + tokens[-5:] for length in (37, 70, 100)]
    fields = {"max_tokens": 12, "ignore_eos": True, "temperature": 0, "logprobs": 2}
    with serve(checkpoint[0], "--max-model-len", 128, "--max-num-batched-tokens", 44) as server:

        def complete(prompts, salt):
            reply = server.post("/v1/completions", prompt=prompts, cache_salt=salt, **fields)
            return [choice["logprobs"] for choice in reply["choices"]]

        alone = [complete([prompt], str(len(prompt)))[0] for prompt in prompts]
        assert complete(prompts, "shared") == alone
        assert complete(prompts, "shared") == alone
        assert server.metric("vllm:prefix_cache_hits_total") > 100


@pytest.mark.parametrize("name", MORE_VARIANTS)
def test_module_names_and_published_config_keys(tmp_path, name):
    """transformers saves the published tensor names and its own config keys. This is the other way round."""
    variant = MORE_VARIANTS[name]
    model = write_checkpoint(tmp_path, variant, seed=1)
    model.save_pretrained(tmp_path, save_original_format=False)
    if variant.publish:
        edit_config(tmp_path, variant.publish)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gpt-oss"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_sharded_in_other_types(tmp_path, variant, dtype):
    model = write_checkpoint(tmp_path, variant, dtype, shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches(tmp_path, model)


SETTINGS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd-sizes": (
        "llama",
        {"hidden_size": 72, "intermediate_size": 100, "head_dim": 48, "vocab_size": 515},
    ),
    "llama-gelu": ("llama", {"hidden_act": "gelu", "num_key_value_heads": 4}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3-moe-mixed": ("qwen3-moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "gpt2-layer-scale": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 192}),
    # Here RoPE's width is odd, 21, which transformers rounds up.
    "mimo-odd-rope": (ALL_VARIANTS["mimo-v2-flash"], {"head_dim": 64}),
    "gemma3-query-scale": ("gemma3", {"query_pre_attn_scalar": 20, "layer_types": [FULL, SLIDING] * 3}),
}


@pytest.mark.parametrize(("variant", "settings"), SETTINGS.values(), ids=SETTINGS)
def test_setting(tmp_path, variant, settings):
    assert_matches(tmp_path, write_checkpoint(tmp_path, variant, **settings))


ORIGINAL = {"original_max_position_embeddings": 64}
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
    "yarn": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL,
    "yarn-tuned": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}
    | ORIGINAL,
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 16,
        "long_factor": [1 + i / 4 for i in range(16)],
    }
    | ORIGINAL,
}


@pytest.mark.parametrize("scaling", ROPE_SCALINGS.values(), ids=ROPE_SCALINGS)
def test_rope_scaling(tmp_path, scaling):
    rope = scaling | {"rope_theta": 500.0}
    assert_matches(
        tmp_path, write_checkpoint(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=256)
    )


def test_dynamic_rope_is_fixed_for_max_model_len(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
    model = write_checkpoint(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=64)
    tokens = random_tokens()
    # The server's context has room for one token more, so transformers must see as many.
    expected = logprobs_with_f16_cache(model, tokens + [20])[:-1]
    assert_close(served_logprobs(tmp_path, tokens, "--dtype", "float32"), expected, **TINY_BOUNDS)


def published_gemma3(config):
    del config["rope_parameters"], config["layer_types"], config["rms_norm_eps"], config["hidden_activation"]
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("variant", "edit"),
    [("gpt-oss", older_rope_keys), ("gemma3", published_gemma3), ("gemma4", published_gemma4)],
)
def test_config_keys_of_published_checkpoints(tmp_path, variant, edit):
    model = write_checkpoint(tmp_path, variant)
    edit_config(tmp_path, edit)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gemma3", "gemma4-e2b"])
def test_text_only_checkpoint_of_a_multimodal_family(tmp_path, variant):
    write_checkpoint(tmp_path, variant)
    model = transformers.AutoModelForCausalLM.from_config(
        make_model(variant).config.text_config, dtype=torch.float32
    )
    randomize(model.eval())
    model.save_pretrained(tmp_path)
    assert "text_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5-moe"])
def test_stacked_moe_experts(tmp_path, variant):
    model = write_checkpoint(tmp_path, variant)
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("name", ["phi3", "llama4", "qwen3-next"])
def test_lora_applies_to_fused_and_interleaved_projections(tmp_path, name):
    model = write_checkpoint(tmp_path / "base", ALL_VARIANTS[name])
    targets = r".*(self_attn|linear_attn)\.\w*_proj\w*|.*mlp\.gate_up_proj"
    tokens = random_tokens()
    expected = logprobs_with_f16_cache(
        write_adapter(tmp_path / "a", model, target_modules="(?!.*vision)(" + targets + ")"), tokens
    )
    flags = [
        "--dtype",
        "float32",
        "--max-model-len",
        256,
        "--enable-lora",
        "--lora-modules",
        f"a={tmp_path / 'a'}",
    ]
    with serve(tmp_path / "base", *flags) as server:
        server.model = "a"
        assert_close(prompt_logprobs(server, tokens), expected, **TINY_BOUNDS)


def test_mimo_is_qwen2_with_a_layer_to_skip(tmp_path):
    model = write_checkpoint(tmp_path, "qwen2")
    tensors = model.state_dict() | {"model.mtp_layers.0.input_proj.weight": torch.zeros(128, 256)}
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda config: config.update(model_type="mimo", num_nextn_predict_layers=1))
    assert_matches(tmp_path, model)


def test_nemotron_nas_resizes_and_removes_blocks(tmp_path):
    """transformers lacks the type, so the reference is a Llama with zeros where a block is removed."""
    model = write_checkpoint(tmp_path, "llama", num_hidden_layers=3, intermediate_size=512)
    first, second, third = model.model.layers
    second.self_attn.o_proj.weight.data.zero_()
    second.mlp.down_proj.weight.data[:, 256:] = 0
    third.mlp.down_proj.weight.data.zero_()
    shared = [first.self_attn.k_proj, first.self_attn.v_proj]
    for projection in shared:
        projection.weight.data[32:] = projection.weight.data[:32]
    removed = ("1.self_attn.", "1.input_layernorm", "2.mlp.", "2.post_attention_layernorm")
    tensors = {name: t for name, t in model.state_dict().items() if not any(part in name for part in removed)}
    for name, tensor in tensors.items():
        if ".0.self_attn.k_" in name or ".0.self_attn.v_" in name:
            tensors[name] = tensor[:32]
        elif ".1.mlp." in name:
            tensors[name] = (tensor[:, :256] if "down" in name else tensor[:256]).contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    blocks = [
        {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 5.25}},
        {"attention": {"no_op": True, "n_heads_in_group": None}, "ffn": {"ffn_mult": 1.0}},
        {"attention": {"n_heads_in_group": 2}, "ffn": {"no_op": True}},
    ]
    published = {"model_type": "nemotron-nas", "intermediate_size": None, "num_key_value_heads": None}
    edit_config(tmp_path, lambda config: config.update(published, block_configs=blocks))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm4-moe", "n_group", 5),
        ("glm4-moe", "scoring_func", "tanh"),
        ("laguna", "gating", "per-token"),
        ("laguna", "num_attention_heads_per_layer", [4]),
        ("minimax-m2", "qk_norm_type", "per_head"),
        ("step3p7", "sink", True),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, key, value):
    write_checkpoint(tmp_path, ALL_VARIANTS[name])
    edit_config(tmp_path, lambda config: config.update({key: value}))
    result = complete_once(tmp_path)
    assert result.returncode == 1 and f"{key} is " in result.stderr, result.stderr


def test_overrides_turn_on_yarn(tmp_path):
    write_checkpoint(tmp_path, "qwen3", max_position_embeddings=64)
    model = make_model("qwen3", max_position_embeddings=256, rope_parameters=ROPE_SCALINGS["yarn"])
    assert_matches(tmp_path, model, "--hf-overrides", json.dumps({"rope_scaling": ROPE_SCALINGS["yarn"]}))


WRONG_NUMBERS = [0, -1, 1, 3, 4096, 2**27, 2**32 + 2, 0.5, 1e-30, 1e30]


def number_paths(settings, path=()):
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from number_paths(value, (*path, key))
        elif type(value) in (int, float):
            yield (*path, key)


def with_number(settings, path, value):
    changed = holder = copy.deepcopy(settings)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return changed


def complete_once(folder):
    body = {"prompt": [5, 6, 7], "max_tokens": 1}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (folder / "in.jsonl").write_text(json.dumps(line))
    return run("run-batch", "--model", folder, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl")


@pytest.mark.parametrize(
    "variant",
    ["gpt2", "gpt-oss", "qwen3.5-moe", "gemma4-moe", "gemma4-e2b"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in MORE_VARIANTS],
)
def test_a_wrong_number_in_the_config_runs_or_is_refused_by_name(tmp_path, variant):
    write_checkpoint(tmp_path, ALL_VARIANTS[variant])
    file = tmp_path / "config.json"
    sound = json.loads(file.read_text())
    changes = [(path, value) for path in number_paths(sound) for value in WRONG_NUMBERS]
    statuses = set()
    for path, value in random.Random(1).sample(changes, 25):
        file.write_text(json.dumps(with_number(sound, path, value)))
        result = complete_once(tmp_path)
        statuses.add(result.returncode)
        if result.returncode != 0:
            message = result.stderr.splitlines()[-1]
            assert result.returncode == 1 and str(tmp_path) in message and "; " in message, (
                path,
                value,
                message,
            )
    assert statuses == {0, 1}


@pytest.mark.parametrize(
    ("variant", "tower", "processor", "words"),
    [
        ("gemma4", {"hidden_size": 60000}, {}, "vision_config.hidden_size is 60000"),
        ("qwen3.5", {}, {"image_std": [1, 0, 1]}, "image_std is a list of 3, but must be three positive"),
    ],
)
def test_a_wrong_vision_config_value_is_named(tmp_path, variant, tower, processor, words):
    write_checkpoint(tmp_path, variant, hidden_size=16)  # what the tiny encoders put out
    config = json.loads((tmp_path / "config.json").read_text())
    config["vision_config"] |= tower
    config |= {"vision_start_token_id": 1, "image_token_id": 2, "vision_end_token_id": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    result = complete_once(tmp_path)
    assert result.returncode == 0 and words in result.stderr, result.stderr
