"""Small checkpoints with random weights, written by transformers in each family's published layout."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

transformers.logging.disable_progress_bar()

PASSAGE = Path(__file__).with_name("passage.txt").read_text()
VOCABULARY_SIZE = 512
WINDOW = 20
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@dataclass
class SpecialTokens:
    """A family's added tokens. The first special one is EOS; decoding keeps the visible ones."""

    special: str
    visible: str = ""
    bos: str | None = None
    turn: str = "{{ m.role }}: {{ m.content }}\n"
    reply: str = "assistant:"


PLAIN = SpecialTokens("</s> <s>", bos="<s>")
QWEN = SpecialTokens(
    "<|im_end|> <|im_start|> <|endoftext|>",
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    turn="<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n",
    reply="<|im_start|>assistant\n",
)
GEMMA3 = SpecialTokens("<eos> <bos> <start_of_turn> <end_of_turn>", bos="<bos>")
GEMMA4 = SpecialTokens(
    "<eos> <bos> <|turn> <turn|> <|tool> <tool|> <|think|> <|tool_call> <tool_call|> <|tool_response> "
    '<tool_response|> <|"|> <|channel> <channel|>',
    bos="<bos>",
    turn="<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n",
    reply="<|turn>model\n",
)
HARMONY = SpecialTokens(
    "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|endoftext|>",
    turn="<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
    reply="<|start|>assistant",
)


@dataclass
class Variant:
    type: str
    special_tokens: SpecialTokens
    settings: dict
    towers: dict = field(default_factory=dict)  # the rest of a multimodal model's config
    adjust: Callable | None = None  # changes the random model, so that a cap or a limit is reached
    publish: Callable | None = None  # gives the text model's config the keys of published checkpoints
    gguf: dict | None = None  # settings under which llama.cpp's converter loses nothing, if it takes the type
    gguf_arguments: tuple = ()
    converts_published_config: bool = False  # the converter reads only the keys that `publish` gives
    publish_tensors: Callable | None = None  # changes the saved tensors, where transformers does not


COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
DECODER = COMMON | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN3 = DECODER | {"head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
QWEN3_5 = QWEN3 | {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
GEMMA = DECODER | {"head_dim": 32, "sliding_window": WINDOW, "num_hidden_layers": 3}
GEMMA4_DENSE = GEMMA | {
    "layer_types": [SLIDING, SLIDING, FULL],
    "pad_token_id": 0,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 10.0,
}
GEMMA4_EDGE = GEMMA4_DENSE | {
    "num_hidden_layers": 8,
    "layer_types": [SLIDING, FULL] * 4,
    "num_kv_shared_layers": 4,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
SIGLIP_TOWER = {"vision_config": TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
GEMMA4_TOWER = {"vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 16}}
QWEN_TOWER = {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 1, "out_hidden_size": 16}}
ENCODER = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
ENCODER |= {"num_attention_heads": 4, "max_position_embeddings": 400, "pad_token_id": 2}

VARIANTS = {
    "llama": Variant("llama", PLAIN, DECODER),
    "mistral": Variant("mistral", PLAIN, DECODER | {"sliding_window": WINDOW}),
    "qwen2": Variant("qwen2", QWEN, DECODER),
    "qwen3": Variant("qwen3", QWEN, QWEN3 | {"tie_word_embeddings": True}),
    "qwen3-moe": Variant("qwen3_moe", QWEN, QWEN3 | EXPERTS | {"norm_topk_prob": True}),
    "gpt2": Variant(
        "gpt2",
        PLAIN,
        COMMON | {"max_position_embeddings": 1024, "n_embd": 128, "n_layer": 2, "n_head": 4, "n_ctx": 1024},
    ),
    "qwen3.5": Variant("qwen3_5", QWEN, QWEN3_5 | {"tie_word_embeddings": True}, QWEN_TOWER),
    "qwen3.5-moe": Variant(
        "qwen3_5_moe",
        QWEN,
        QWEN3_5 | EXPERTS | {"linear_num_value_heads": 6, "shared_expert_intermediate_size": 64},
        QWEN_TOWER,
    ),
    "gemma3": Variant(
        "gemma3",
        GEMMA3,
        GEMMA
        | {
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 32,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        SIGLIP_TOWER,
    ),
    "gemma4": Variant("gemma4", GEMMA4, GEMMA4_DENSE, GEMMA4_TOWER),
    "gemma4-moe": Variant(
        "gemma4",
        GEMMA4,
        GEMMA4_DENSE
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64},
        GEMMA4_TOWER,
    ),
    "gemma4-e4b": Variant("gemma4", GEMMA4, GEMMA4_EDGE, GEMMA4_TOWER),
    "gemma4-e2b": Variant(
        "gemma4", GEMMA4, GEMMA4_EDGE | {"use_double_wide_mlp": True, "num_key_value_heads": 1}, GEMMA4_TOWER
    ),
    "gpt-oss": Variant(
        "gpt_oss",
        HARMONY,
        QWEN3
        | {
            "hidden_size": 96,
            "intermediate_size": 160,
            "sliding_window": WINDOW,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "max_position_embeddings": 131072,
        },
    ),
}


def randomize(model):
    """A fresh model's norms, biases and sinks are constants, which would hide a loader that drops them."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith(("sinks", "A_log", "dt_bias")):
            tensor.normal_(-1, 1)
        elif tensor.dim() <= 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.15)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            tensor.mul_(len(tensor) ** -0.5)  # Gemma 4 folds the attention scale into q_norm
        if model.config.model_type == "gpt_oss" and name.endswith("_proj"):
            tensor.mul_(6 if "gate_up" in name else 0.1)  # so that swiglu_limit is reached


def find_variant(variant):
    """From a name in VARIANTS, or the Variant itself."""
    return VARIANTS[variant] if isinstance(variant, str) else variant


def scale_weights(factors):
    """For Variant.adjust: multiplies each tensor whose name ends with a key."""

    def adjust(model):
        for ending, factor in factors.items():
            tensors = [tensor for name, tensor in model.state_dict().items() if name.endswith(ending)]
            assert tensors, ending
            for tensor in tensors:
                tensor.mul_(factor)

    return adjust


def make_model(variant, dtype=torch.bfloat16, seed=0, **settings):
    """An f32 model whose weights are exact in `dtype`. `settings` override the variant's."""
    chosen = find_variant(variant)
    settings = chosen.settings | settings
    if chosen.towers:
        tied = settings.get("tie_word_embeddings", chosen.type.startswith("gemma"))
        settings = {"text_config": settings, "tie_word_embeddings": tied, **chosen.towers}
    config = transformers.AutoConfig.for_model(chosen.type, **copy.deepcopy(settings))
    maker = transformers.AutoModelForImageTextToText if chosen.towers else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    model = maker.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    randomize(model)
    if chosen.adjust:
        chosen.adjust(model)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.to(dtype))
    return model


def write_tokenizer(folder, special_tokens):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - len(special_tokens.visible.split()),
        special_tokens=special_tokens.special.split(),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PASSAGE], trainer)
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, normalized=False) for text in special_tokens.visible.split()]
    )
    turns = "{% for m in messages %}" + special_tokens.turn + "{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=special_tokens.bos,
        eos_token=special_tokens.special.split()[0],
        chat_template=turns + "{% if add_generation_prompt %}" + special_tokens.reply + "{% endif %}",
    ).save_pretrained(folder)


def write_checkpoint(folder, variant, dtype=torch.bfloat16, seed=0, shard_size="5GB", **settings):
    """Writes a folder that can be served, and returns the same model in f32."""
    model = make_model(variant, dtype, seed, **settings)
    buffers = dict(model.named_buffers())
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if publish_tensors := find_variant(variant).publish_tensors:
        file = Path(folder, "model.safetensors")
        save_file(publish_tensors(load_file(file)), file)
    model.float()
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])  # the cast rounded the rope frequencies
    write_tokenizer(folder, find_variant(variant).special_tokens)
    return model


def write_encoder(folder, kind, maker, **settings):
    """Writes a BERT-style checkpoint, and returns the model and its tokenizer."""
    write_tokenizer(folder, PLAIN)
    (folder / "chat_template.jinja").unlink()
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(
        ("</s>", 0), ("<s>", 1), add_prefix_space=False
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="!")
    assert wrapped.pad_token_id == ENCODER["pad_token_id"]
    wrapped.save_pretrained(folder)
    torch.manual_seed(0)
    model = maker.from_config(transformers.AutoConfig.for_model(kind, **ENCODER, **settings)).eval()
    randomize(model)
    model.save_pretrained(folder)
    return model, wrapped
