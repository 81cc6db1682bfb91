"""GGUF files that llama.cpp's converter wrote, against transformers on the same weights."""

import json
import unicodedata

import gguf
import numpy as np
import openai_harmony
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import vocabularies
from support.adapters import write_adapter
from support.llama_cpp import convert, source_tree
from support.parity import (
    TINY_BOUNDS,
    assert_close,
    assert_matches,
    logprobs_with_f16_cache,
    prompt_logprobs,
    random_tokens,
)
from support.server import run, serve
from support.tiny import PASSAGE, VARIANTS, make_model, write_checkpoint

ORIGINAL = {"original_max_position_embeddings": 64, "factor": 4.0, "rope_theta": 500.0}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WIDE = {"hidden_size": 256, "intermediate_size": 512}

# A variant, changes to its settings, and the converter's arguments.
CASES = {variant: (variant, {}, []) for variant in VARIANTS} | {
    "mistral": ("mistral", {"sliding_window": None}, []),  # the converter drops the window
    "qwen3.5": ("qwen3.5", {"linear_num_value_heads": 4}, []),
    "qwen3.5-moe": ("qwen3.5-moe", {}, ["--no-mtp"]),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}, []),
    "yarn": (
        "qwen3",
        {"rope_parameters": ORIGINAL | {"rope_type": "yarn"}, "max_position_embeddings": 256},
        [],
    ),
    "fused-qkv": ("qwen2", {}, ["--fuse-qkv"]),
    "fused-experts": ("qwen3.5-moe", {}, ["--no-mtp", "--fuse-gate-up-exps"]),
    "f16": ("llama", {"dtype": torch.float16}, ["--outtype", "f16"]),
    "f32": ("llama", {"dtype": torch.float32}, ["--outtype", "f32"]),
}
TYPES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "IQ1_S",
    "IQ1_M",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
]


def write_mxfp4_checkpoint(folder):
    write_checkpoint(folder, "gpt-oss")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    widen = transformers.Mxfp4Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=widen
    ).float()


def add_mtp_layer(folder):
    """Published Qwen3.5 checkpoints have one, and the converter counts it among the model's layers."""
    tensors = load_file(folder / "model.safetensors")
    last = "model.language_model.layers.3."
    for name in [name for name in tensors if name.startswith(last)]:
        tensors[name.replace(last, "mtp.layers.0.")] = tensors[name].clone()
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder of NAME.gguf files, and transformers' model for each name."""
    root = tmp_path_factory.mktemp("gguf")
    models = {
        name: write_checkpoint(root / name, variant, **settings)
        for name, (variant, settings, _) in CASES.items()
    }
    add_mtp_layer(root / "qwen3.5")
    models["mxfp4"] = write_mxfp4_checkpoint(root / "mxfp4")
    write_checkpoint(root / "wide", "qwen3", **WIDE)
    transformers.GenerationConfig(do_sample=True, top_k=1).save_pretrained(root / "qwen3")
    (root / "parts").mkdir()
    convert(
        [(root / name, root / f"{name}.gguf", *arguments) for name, (_, _, arguments) in CASES.items()]
        + [(root / name, root / f"{name}.gguf") for name in ("wide", "mxfp4")]
        + [(root / "qwen3", root / "parts" / "tiny-BF16.gguf", "--split-max-tensors", "10")]
    )
    return root, models


@pytest.mark.parametrize("name", CASES)
def test_converted_file(converted, name):
    root, models = converted
    assert_matches(root / f"{name}.gguf", models[name])


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_lora_applies_to_permuted_gguf_weights(converted, tmp_path, name):
    root, models = converted
    tokens = random_tokens()
    expected = logprobs_with_f16_cache(write_adapter(tmp_path, models[name]), tokens)
    flags = ["--dtype", "float32", "--max-model-len", 256, "--enable-lora", "--lora-modules", f"a={tmp_path}"]
    with serve(root / f"{name}.gguf", *flags) as server:
        server.model = "a"
        assert_close(prompt_logprobs(server, tokens), expected, **TINY_BOUNDS)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp4.gguf"])
def test_gpt_oss_in_mxfp4(converted, name):
    root, models = converted
    assert_matches(root / name, models["mxfp4"])


@pytest.mark.parametrize("spelling", ["parts", "parts:bf16", "parts/tiny-BF16-00002-of-00003.gguf"])
def test_split_file(converted, spelling):
    root, models = converted
    assert_matches(root / spelling, models["qwen3"])


def random_blocks(kind, shape, generator):
    """Random bytes set every bit of every field. Only blocks whose weights have a usable size are kept."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    pool = generator.integers(0, 256, (6000, size), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(gguf.dequantize(pool, kind)).mean(1))
    pool = pool[(sizes > 0.02) & (sizes < 0.1)]
    assert len(pool) > 50
    return generator.choice(pool, (shape[0], shape[1] // weights)).reshape(shape[0], -1)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_random_matrices(source, target, kind):
    """Copies a GGUF file with new matrices of one type, and returns their weights by name."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    generator = np.random.default_rng(0)
    weights = {}
    for tensor in reader.tensors:
        if len(tensor.shape) == 1:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        blocks = random_blocks(kind, [int(extent) for extent in reversed(tensor.shape)], generator)
        writer.add_tensor(tensor.name, blocks, raw_dtype=kind)
        weights[tensor.name] = torch.from_numpy(gguf.dequantize(blocks, kind))
    finish(writer)
    return weights


@pytest.mark.parametrize("kind", TYPES)
def test_type(converted, tmp_path, kind):
    weights = with_random_matrices(
        converted[0] / "wide.gguf", tmp_path / "m.gguf", gguf.GGMLQuantizationType[kind]
    )
    model = make_model("qwen3", **WIDE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            parameter.data.copy_(weights.pop(names.get_name(name, [".weight"])))
    assert not weights
    assert_matches(tmp_path / "m.gguf", model)


def test_other_types_are_refused_by_name(converted, tmp_path):
    with_random_matrices(converted[0] / "wide.gguf", tmp_path / "m.gguf", gguf.GGMLQuantizationType.TQ1_0)
    result = run("serve", tmp_path / "m.gguf")
    assert result.returncode != 0
    assert "has the type TQ1_0, which is not supported" in result.stderr.splitlines()[-1]


def test_file_chats_as_its_folder_does(converted):
    """The template, the tokenizer and the sampling default of top_k 1 all come from the file."""
    root, _ = converted
    messages = [{"role": "user", "content": PASSAGE[:300]}]
    replies = []
    for model in (root / "qwen3", root / "qwen3.gguf"):
        with serve(model) as server:
            reply = server.post("/v1/chat/completions", messages=messages, max_tokens=12)
            replies.append(
                (server.post("/tokenize", messages=messages)["tokens"], reply["choices"][0]["message"])
            )
    assert replies[0] == replies[1]


@pytest.fixture(scope="module")
def any_vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any-vocabulary")
    write_checkpoint(
        folder, "llama", vocab_size=262144, hidden_size=16, head_dim=16, tie_word_embeddings=True
    )
    return folder


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4"])
def test_tokenizer_gives_llama_cpps_test_vectors(any_vocabulary, name):
    file = source_tree() / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    with serve(any_vocabulary, "--tokenizer", file) as server:
        for text, line in zip(texts, lines, strict=True):
            tokens = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
            # Qwen's own tokenizers compose accents first, which llama.cpp leaves out.
            composed = unicodedata.normalize("NFC", text) if name.startswith("qwen") else text
            assert server.post("/detokenize", tokens=tokens)["prompt"] == composed
            assert composed != text or tokens == [int(token) for token in line.split()], repr(text)
        first = server.post("/tokenize", prompt="Hello")["tokens"][:-1]
    assert first == {"llama-spm": [1], "llama-bpe": [128000], "gemma-4": [2]}.get(name, [])


def test_gpt_oss_tokenizer_agrees_with_harmony(any_vocabulary, tmp_path):
    source = json.loads((vocabularies.gpt_oss() / "tokenizer.json").read_text())
    ordinary = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    control = [token["content"] for token in source["added_tokens"]]
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "gpt-oss")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list(ordinary + control)
    writer.add_token_types([1] * len(ordinary) + [3] * len(control))
    writer.add_token_merges([" ".join(merge) for merge in source["model"]["merges"]])
    finish(writer)
    vocabularies.o200k_file()
    text = (
        PASSAGE
        + (source_tree() / "models" / "ggml-vocab-qwen35.gguf.inp").read_text()
        + "camelCase/\n<|call|>"
    )
    expected = openai_harmony.load_harmony_encoding("HarmonyGptOss").encode(text, allowed_special="all")
    with serve(any_vocabulary, "--tokenizer", tmp_path / "vocabulary.gguf") as server:
        assert server.post("/tokenize", prompt=text)["tokens"] == expected
