"""Writes a full-size checkpoint with random weights, in a published model's layout, for benchmarks.

    python bench/make_checkpoint.py qwen3-0.6b FOLDER --vocabulary llama.cpp/models/ggml-vocab-qwen2.gguf

Every shape gets Qwen2's vocabulary and a ChatML template. llama.cpp's converter accepts the result (give it
--no-mtp for Qwen3.5).
"""

import argparse
import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SHARD_BYTES = 4 << 30
CHUNK_ELEMENTS = 1 << 20
ORDINARY_TOKENS = 151643
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Config = dict[str, Any]


@dataclass
class Normal:
    """A BF16 tensor."""

    shape: tuple[int, ...]
    deviation: float
    mean: float = 0
    dtype = "BF16"
    element_bytes = 2

    def chunks(self, random: np.random.Generator) -> Iterator[NDArray[Any]]:
        # Picking from a table is several times faster than drawing each value.
        values = (random.standard_normal(1 << 16) * self.deviation + self.mean).astype(np.float32)
        table = (values.view(np.uint32) >> 16).astype(np.uint16)
        for count in chunk_lengths(self.shape):
            yield table.take(random.integers(0, 1 << 16, count, np.uint16))


@dataclass
class Bytes:
    """A U8 tensor of values from `low` to `high`."""

    shape: tuple[int, ...]
    low: int = 0
    high: int = 255
    dtype = "U8"
    element_bytes = 1

    def chunks(self, random: np.random.Generator) -> Iterator[NDArray[Any]]:
        for count in chunk_lengths(self.shape):
            values = random.bit_generator.random_raw((count + 7) // 8).view(np.uint8)[:count]
            yield values if self.high - self.low == 255 else values % (self.high - self.low + 1) + self.low


Tensors = dict[str, Normal | Bytes]


def chunk_lengths(shape: tuple[int, ...]) -> list[int]:
    total = math.prod(shape)
    return [min(CHUNK_ELEMENTS, total - start) for start in range(0, total, CHUNK_ELEMENTS)]


def projection(outputs: int, inputs: int) -> Normal:
    return Normal((outputs, inputs), inputs**-0.5)


def norm(width: int, mean: float = 1) -> Normal:
    return Normal((width,), 0.05, mean)


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def attention(config: Config, query_copies: int = 1) -> Tensors:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "self_attn.q_proj.weight": projection(queries * query_copies, hidden),
        "self_attn.k_proj.weight": projection(keys, hidden),
        "self_attn.v_proj.weight": projection(keys, hidden),
        "self_attn.o_proj.weight": projection(hidden, queries),
    }


def mlp(config: Config) -> Tensors:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    return {
        "mlp.gate_proj.weight": projection(inner, hidden),
        "mlp.up_proj.weight": projection(inner, hidden),
        "mlp.down_proj.weight": projection(hidden, inner),
    }


def decoder(config: Config, layers: list[Tensors], norm_mean: float = 1) -> Tensors:
    hidden = config["hidden_size"]
    tensors: Tensors = {"embed_tokens.weight": Normal((config["vocab_size"], hidden), 0.05)}
    for index, layer in enumerate(layers):
        norms: Tensors = {
            f"{name}_layernorm.weight": norm(hidden, norm_mean) for name in ("input", "post_attention")
        }
        tensors |= prefixed(f"layers.{index}.", layer | norms)
    return tensors | {"norm.weight": norm(hidden, norm_mean)}


def qwen3() -> tuple[Config, Tensors]:
    config: Config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "silu",
        "rope_theta": 1000000,
        "max_position_embeddings": 40960,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
    }
    layer = attention(config) | mlp(config) | {f"self_attn.{x}_norm.weight": norm(128) for x in "qk"}
    return config, prefixed("model.", decoder(config, [layer] * 28))


def qwen3_5() -> tuple[Config, Tensors]:
    text: Config = {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "full_attention_interval": 4,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "hidden_act": "silu",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "max_position_embeddings": 262144,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
    }
    full = attention(text, 2) | {f"self_attn.{x}_norm.weight": norm(256, 0) for x in "qk"}
    recurrent: Tensors = {
        "in_proj_qkv.weight": projection(6144, 2048),
        "in_proj_z.weight": projection(2048, 2048),
        "in_proj_b.weight": projection(16, 2048),
        "in_proj_a.weight": projection(16, 2048),
        "conv1d.weight": Normal((6144, 1, 4), 0.5),
        "A_log": Normal((16,), 1),
        "dt_bias": Normal((16,), 1, -3),
        "norm.weight": norm(128),
        "out_proj.weight": projection(2048, 2048),
    }
    layers = [mixer | mlp(text) for mixer in [prefixed("linear_attn.", recurrent)] * 3 + [full]] * 6
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "tie_word_embeddings": True,
    }
    return config, prefixed("model.language_model.", decoder(text, layers, norm_mean=0))


def gpt_oss(layers: int) -> tuple[Config, Tensors]:
    width, experts = 2880, 32
    config: Config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "sliding_window": 128,
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "max_position_embeddings": 131072,
        "vocab_size": 201088,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    }
    layer = attention(config) | {"mlp.router.weight": projection(experts, width)}
    layer |= {name.replace("weight", "bias"): Normal(value.shape[:1], 0.02) for name, value in layer.items()}
    layer["self_attn.sinks"] = Normal((64,), 1)
    for name, rows in (("gate_up_proj", 2 * width), ("down_proj", width)):
        layer[f"mlp.experts.{name}_blocks"] = Bytes((experts, rows, width // 32, 16))
        # Random E2M1 codes are about 3 in size, so 2^-8 and 2^-7 give weights near 1 / sqrt(width).
        layer[f"mlp.experts.{name}_scales"] = Bytes((experts, rows, width // 32), 119, 120)
        layer[f"mlp.experts.{name}_bias"] = Normal((experts, rows), 0.02)
    tensors = prefixed("model.", decoder(config, [layer] * layers))
    return config, tensors | {"lm_head.weight": projection(config["vocab_size"], width)}


SHAPES: dict[str, Callable[[], tuple[Config, Tensors]]] = {
    "qwen3-0.6b": qwen3,
    "qwen3.5-2b": qwen3_5,
    "gpt-oss-20b": lambda: gpt_oss(24),
    "gpt-oss-4-layers": lambda: gpt_oss(4),
}


def byte_count(tensor: Normal | Bytes) -> int:
    return math.prod(tensor.shape) * tensor.element_bytes


def write_shard(file: Path, tensors: Tensors, random: np.random.Generator) -> None:
    header: Config = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + byte_count(tensor)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            for chunk in tensor.chunks(random):
                out.write(chunk.data)


def write_weights(folder: Path, tensors: Tensors) -> None:
    shards: list[Tensors] = [{}]
    for name, tensor in tensors.items():
        if sum(map(byte_count, shards[-1].values())) + byte_count(tensor) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    random = np.random.default_rng(0)
    if len(shards) == 1:
        write_shard(folder / "model.safetensors", tensors, random)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / file, shard, random)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(map(byte_count, tensors.values()))}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_tokenizer(folder: Path, vocabulary: Path, size: int) -> None:
    fields = gguf.GGUFReader(vocabulary).fields
    pieces = fields["tokenizer.ggml.tokens"].contents()[:ORDINARY_TOKENS] + CONTROL_TOKENS + MARKERS
    # Random weights choose any id, and a client times only the tokens that have text.
    pieces += [f"Ġfiller{index}" for index in range(len(pieces), size)]
    merges = [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"].contents()]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vocabulary", type=Path, required=True, help="llama.cpp's ggml-vocab-qwen2.gguf")
    arguments = parser.parse_args()
    if not arguments.vocabulary.is_file():
        parser.error(f"--vocabulary {arguments.vocabulary} is not a file")
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} holds weights already; give a new folder")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    config, tensors = SHAPES[arguments.shape]()
    config |= {"dtype": "bfloat16", "eos_token_id": ORDINARY_TOKENS + CONTROL_TOKENS.index("<|im_end|>")}
    write_tokenizer(arguments.folder, arguments.vocabulary, config.get("text_config", config)["vocab_size"])
    write_weights(arguments.folder, tensors)
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
