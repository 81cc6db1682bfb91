"""The models that cases/faults.jsonl names. All have SmolLM2's tokenizer."""

import json
import shutil

import gguf
from tokenizers import Tokenizer

from support.replay import DIALECTS
from support.templates import template

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]


def read(file):
    return json.loads(file.read_text())


def text_only(smollm2, folder, name):
    """A dialect's markers and its published template, with no weights."""
    dialect = DIALECTS[name]
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    tokenizer.add_special_tokens(dialect.special)
    tokenizer.add_tokens(dialect.plain)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": dialect.special[0], "chat_template": template(dialect.published_template[:-6])}
    if "<bos>" in dialect.special:
        config["bos_token"] = "<bos>"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def fim_gguf(smollm2, file):
    model = read(smollm2 / "tokenizer.json")["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), *FIM]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]])
    writer.add_token_types([gguf.TokenType.CONTROL if token.startswith("<|") else 1 for token in tokens])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def wrong_eos(smollm2, folder):
    """Its configs name only the base model's end token, as those of many fine-tunes do."""
    folder.mkdir()
    for name in ("tokenizer.json", "model.safetensors"):
        (folder / name).symlink_to(smollm2 / name)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text(json.dumps(read(smollm2 / name) | {"eos_token_id": 0}))
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).write_text(json.dumps(read(smollm2 / name) | {"eos_token": "<|endoftext|>"}))


def packed_mlps(smollm2, folder, is_auto_round):
    from support.packing import AUTO_ROUND, SYMMETRIC, mlp_modules, pack_gptq, rewrite

    def pack(tensors):
        for module in mlp_modules(tensors):
            pack_gptq(tensors, module, 8, 7 if is_auto_round else 8)

    settings = SYMMETRIC | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}
    if is_auto_round:
        plain = [f"model.layers.{layer}.self_attn.{kind}_proj" for layer in range(30) for kind in "qkvo"]
        settings = AUTO_ROUND | {"extra_config": {name: {"bits": 16} for name in plain}}
    rewrite(smollm2, folder, pack, quantization_config=settings)


def stored_head(smollm2, folder):
    """The head and the final norm have their signs flipped, so the embeddings would be a wrong head."""
    from support.packing import rewrite

    def edit(tensors):
        tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
        tensors["model.norm.weight"] *= -1
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    rewrite(smollm2, folder, edit)
    wrapper = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    wrapper |= {"tie_word_embeddings": True, "text_config": read(smollm2 / "config.json")}
    (folder / "config.json").write_text(json.dumps(wrapper))


def qwen3_shape(smollm2, folder):
    """Random weights with the sizes of Qwen3-0.6B."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    shapes = {"self_attn.q": (2048, 1024), "self_attn.k": (1024, 1024), "self_attn.v": (1024, 1024)}
    shapes |= {"self_attn.o": (1024, 2048), "mlp.gate": (3072, 1024), "mlp.up": (3072, 1024)}
    shapes |= {"mlp.down": (1024, 3072)}
    layer = {f"{name}_proj": torch.randn(shape) / 50 for name, shape in shapes.items()}
    layer |= {f"self_attn.{name}_norm": torch.ones(128) for name in "qk"}
    layer |= {f"{name}_layernorm": torch.ones(1024) for name in ("input", "post_attention")}
    tensors = {f"layers.{index}.{name}": value for index in range(28) for name, value in layer.items()}
    tensors |= {"embed_tokens": torch.randn(151936, 1024) / 50, "norm": torch.ones(1024)}
    folder.mkdir()
    stored = {f"model.{name}.weight": value.bfloat16() for name, value in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    config |= {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(smollm2 / "tokenizer.json", folder)


def make(name, smollm2, parent):
    """What `sluice serve` takes as MODEL. It is written under `parent`, unless it is there."""
    if name in ("smollm2", "reranker"):
        return smollm2 if name == "smollm2" else "cross-encoder/ms-marco-MiniLM-L6-v2"
    path = parent / name
    if path.exists():
        return path
    if name.startswith("text-"):
        text_only(smollm2, path, name.removeprefix("text-"))
    elif name in ("smollm2-gptq-dynamic", "smollm2-autoround"):
        packed_mlps(smollm2, path, name == "smollm2-autoround")
    else:
        writers = {"smollm2-fim.gguf": fim_gguf, "smollm2-wrong-eos": wrong_eos}
        writers |= {"smollm2-stored-head": stored_head, "qwen3-0.6b-shape": qwen3_shape}
        writers[name](smollm2, path)
    return path
