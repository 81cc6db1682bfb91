"""Small Llama checkpoints and LoRA adapters with random weights, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file

from support.replay import write_model

WIDTH, VOCABULARY = 64, 288


def write_llama(folder, seed=0):
    folder.mkdir(exist_ok=True)
    write_model(folder, "hermes", published=False)
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    layer = "model.layers.0."
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    shapes |= {f"{layer}self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"{layer}mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    shapes |= dict.fromkeys(
        ["model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"], WIDTH
    )
    generator = np.random.default_rng(seed)
    tensors = {f"{name}.weight": generator.normal(0, 0.3, shape) for name, shape in shapes.items()}
    # A server may have the old file mapped.
    save_file({name: values.astype(np.float16) for name, values in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return folder


def write_lora(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    generator = np.random.default_rng(1)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    shapes = {name.format("A"): (4, WIDTH), name.format("B"): (WIDTH, 4)}
    tensors = {key: generator.normal(0, 0.3, shape).astype(np.float32) for key, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def sampled(server, model=None, **fields):
    """The tokens and logprobs of a seeded completion, which show every bit of the logits."""
    body = {"prompt": "Hello there", "max_tokens": 6, "seed": 1, "logprobs": 2, "ignore_eos": True} | fields
    return server.post("/v1/completions", model=model or server.model, **body)["choices"][0]["logprobs"]
