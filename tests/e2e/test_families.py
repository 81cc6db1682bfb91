"""Every family against transformers, on tiny random checkpoints that it wrote."""

import copy
import json
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.parity import (
    TINY_BOUNDS,
    assert_close,
    assert_matches,
    edit_config,
    logprobs_with_f16_cache,
    random_tokens,
    served_logprobs,
)
from support.server import run
from support.tiny import FULL, SLIDING, VARIANTS, WINDOW, make_model, randomize, write_checkpoint


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, variant):
    assert_matches(tmp_path, write_checkpoint(tmp_path, variant))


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


def older_rope_keys(config):
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}


def published_gemma3(config):
    del config["rope_parameters"], config["layer_types"], config["rms_norm_eps"], config["hidden_activation"]
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}


def published_gemma4(config):
    (full,) = config.pop("per_layer_config").values()
    config |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full["num_key_value_heads"]}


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


@pytest.mark.parametrize("variant", ["gpt2", "gpt-oss", "qwen3.5-moe", "gemma4-moe", "gemma4-e2b"])
def test_a_wrong_number_in_the_config_runs_or_is_refused_by_name(tmp_path, variant):
    write_checkpoint(tmp_path, variant)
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
