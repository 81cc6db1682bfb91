"""Writes a full-size checkpoint with random weights, in a published model's layout, for benchmarks.

    python bench/make_checkpoint.py qwen3-0.6b FOLDER --vocabulary llama.cpp/models/ggml-vocab-qwen2.gguf

Every shape gets Qwen2's vocabulary and a ChatML template. llama.cpp's converter accepts the result (give it
--no-mtp for Qwen3.5).
"""

import argparse
import json
import math
import struct
from pathlib import Path

import gguf
import numpy as np
from model_shapes import SHAPES, Bytes, Config, Normal, Tensors, as_w8a8
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SHARD_BYTES = 4 << 30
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
    parser.add_argument("--w8a8", action="store_true", help="the projections as compressed-tensors' W8A8")
    arguments = parser.parse_args()
    if not arguments.vocabulary.is_file():
        parser.error(f"--vocabulary {arguments.vocabulary} is not a file")
    if any(arguments.folder.glob("*.safetensors")):
        parser.error(f"{arguments.folder} holds weights already; give a new folder")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    config, tensors = SHAPES[arguments.shape]()
    if arguments.w8a8:
        config, tensors = as_w8a8(config, tensors)
    config |= {"dtype": "bfloat16", "eos_token_id": ORDINARY_TOKENS + CONTROL_TOKENS.index("<|im_end|>")}
    write_tokenizer(arguments.folder, arguments.vocabulary, config.get("text_config", config)["vocab_size"])
    write_weights(arguments.folder, tensors)
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
