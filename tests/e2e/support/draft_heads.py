"""Tiny random draft heads in their published layouts, each with a reference that gives its logits.

A reference keeps its rows as the original implementations do: row i is token i + 1 with the hidden states of
token i.
"""

import copy
import json
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpLayerHC
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from support.families import ALL_VARIANTS
from support.parity import edit_config
from support.server import SLUICE
from support.tiny import FULL, GEMMA4_DENSE, SLIDING, VOCABULARY_SIZE, randomize, write_checkpoint

DRAFT_TOKENS = 3
SHARED_TOKENS = 38  # of the probe's two sequences
IMPOSSIBLE = -1e30


def probe(device, model, head, tokens, env=None):
    """Two lists of (draft token, logits): from an empty cache, and after a prefix hit."""
    command = [SLUICE.parent / "draft_head_probe", device, model, head or "", *map(str, tokens)]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    assert (device == "ranks") == ("tensor parallelism over" in result.stderr)
    lines = [line.split() for line in result.stdout.splitlines()]
    drafts = [(int(token), torch.tensor([float(logit) for logit in logits])) for token, *logits in lines]
    assert len(drafts) == 2 * DRAFT_TOKENS
    return drafts[:DRAFT_TOKENS], drafts[DRAFT_TOKENS:]


def decoder_of(model):
    return getattr(model.model, "language_model", model.model)


def random_weights(module):
    """As tiny.randomize, and exact in bf16."""
    for tensor in module.parameters():
        if tensor.dim() == 1:
            tensor.data.add_(torch.randn_like(tensor), alpha=0.15)
        else:
            tensor.data.normal_(0, tensor.shape[-1] ** -0.5)
        tensor.data.copy_(tensor.bfloat16())
    return module


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    save_file(load_file(file) | {name: tensor.clone() for name, tensor in tensors.items()}, file)


def input_of(module, run):
    """The first argument that `module` gets during `run`."""
    seen = []
    with module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        run()
    return seen[0]


class AutoregressiveHead:
    """Subclasses have `target_hidden_states` and `step`."""

    path = None

    @torch.no_grad()
    def logits(self, tokens, drafts, hit=None):
        """For each draft token. With `hit`, the token at that position gets zeros as hidden states."""
        hidden = self.target_hidden_states(torch.tensor([tokens[:-1]])).clone()
        if hit:
            hidden[0, hit - 1] = 0
        for count in range(len(drafts)):
            own, logits = self.step(torch.tensor([tokens[1:] + drafts[:count]]), hidden)
            hidden = torch.cat([hidden, own[:, -1:]], dim=1)
            yield logits[0, -1]


class BorrowedLayer(torch.nn.Module):
    """One layer of another model, which gives it the mask and the angles that its family needs."""

    def __init__(self, donor, index):
        super().__init__()
        self.donor, self.layer = [decoder_of(donor)], decoder_of(donor).layers[index]

    def forward(self, hidden_states, **_):
        def keep(_module, _arguments, output):
            self.output = output[0] if isinstance(output, tuple) else output

        feed = self.layer.register_forward_pre_hook(lambda _, arguments: (hidden_states, *arguments[1:]))
        with feed, self.layer.register_forward_hook(keep):
            self.donor[0](torch.ones(hidden_states.shape[:2], dtype=torch.long), use_cache=False)
        return self.output


QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
QWEN_NAMES |= {"post_norm": "norm", "e_proj": "fc_embedding", "h_proj": "fc_hidden"}


class Mtp(AutoregressiveHead):
    """transformers' MtpLayer, around layer `index` of a second model of the same kind."""

    def __init__(self, folder, variant, index, **settings):
        self.model = write_checkpoint(folder, ALL_VARIANTS[variant], **settings)
        with tempfile.TemporaryDirectory() as other:
            donor = write_checkpoint(Path(other), ALL_VARIANTS[variant], seed=1, **settings)
            stored = load_file(Path(other, "model.safetensors"))
        self.base, block = decoder_of(self.model), BorrowedLayer(donor, index)
        config = self.base.config
        self.mixer = getattr(self.base, "hyper_connection_mixer", None)
        parts = {"config": config, "decoder_layer_cls": lambda *_: None, "layer_idx": 0}
        if self.mixer:
            self.head = MtpLayerHC(norm_cls=type(self.mixer.hc_norm), mixer_cls=type(self.mixer), **parts)
        else:
            self.head = MtpLayer(norm_cls=type(self.base.norm), **parts)
        own = {name: tensor.bfloat16() for name, tensor in random_weights(self.head).state_dict().items()}
        self.head.mtp_block = block

        is_qwen = variant.startswith("qwen")
        outer = "mtp." if is_qwen else f"model.layers.{config.num_hidden_layers}."
        layer = "mtp.layers.0." if is_qwen else outer
        names = QWEN_NAMES if is_qwen else {"post_norm": "shared_head.norm"}
        tensors = {}
        for name, tensor in own.items():
            module, rest = name.split(".", 1)
            tensors[f"{outer}{names.get(module, module)}.{rest}"] = tensor
        for name, tensor in stored.items():
            if f".layers.{index}." in name:
                tensors[layer + name.split(f".layers.{index}.")[1]] = tensor
        add_tensors(folder, tensors)
        key = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
        edit_config(folder, lambda config: config.update({key: 1}))

    def target_hidden_states(self, tokens):
        if self.mixer:
            return input_of(self.mixer, lambda: self.base(tokens, use_cache=False))
        return self.base(tokens, use_cache=False).last_hidden_state

    def step(self, tokens, hidden):
        output = self.head(self.base.embed_tokens(tokens), hidden, None, None, None, None)
        return self.head.mtp_block.output if self.mixer else output, self.model.lm_head(output)


class Eagle3Layer(torch.nn.Module):
    def __init__(self, config, family):
        super().__init__()
        attention = qwen3.Qwen3Attention if family == "qwen3" else llama.LlamaAttention
        self.self_attn, self.mlp = attention(config, 0), qwen3.Qwen3MLP(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, torch.nn.Linear(2 * config.hidden_size, outputs, bias=False))
        for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
            setattr(self, name, llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps))


class Eagle3(torch.nn.Module, AutoregressiveHead):
    """`layout` is that of the EAGLE repository and SpecForge, of `speculators`, or of NVIDIA's ModelOpt."""

    def __init__(self, folder, variant, layout, family="llama", **target_settings):
        super().__init__()
        self.target = [decoder_of(write_checkpoint(folder, variant, num_hidden_layers=7, **target_settings))]
        width = self.target[0].config.hidden_size
        sizes = {"hidden_size": width, "intermediate_size": 192, "num_hidden_layers": 1, "head_dim": 32}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY_SIZE}
        config = transformers.AutoConfig.for_model(
            family, **sizes, rope_theta=5e4, attn_implementation="eager"
        )
        self.layout, self.layer_ids = layout, [1, 4, 7] if layout == "modelopt" else [2, 3, 4]
        vocab_size = VOCABULARY_SIZE if layout == "modelopt" else 200
        self.midlayer = Eagle3Layer(config, family)
        self.fc = torch.nn.Linear(3 * width, width, bias=False)
        self.norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = torch.nn.Linear(width, vocab_size, bias=False)
        if layout == "speculators":
            self.embed_tokens = torch.nn.Embedding(VOCABULARY_SIZE, width)
        if layout == "modelopt":
            self.input_norm = llama.LlamaRMSNorm(3 * width, config.rms_norm_eps)
        tensors = {name: tensor.bfloat16() for name, tensor in random_weights(self).state_dict().items()}
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.kept = torch.randperm(VOCABULARY_SIZE)[:vocab_size].sort().values
        if vocab_size < VOCABULARY_SIZE:
            tensors["d2t"] = self.kept - torch.arange(vocab_size)
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY_SIZE), self.kept)

        settings = config.to_dict() | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": vocab_size,
        }
        if layout == "speculators":
            settings = {"speculators_model_type": "eagle3", "transformer_layer_config": config.to_dict()}
            settings |= {"architectures": ["Eagle3Speculator"], "draft_vocab_size": vocab_size}
        if layout == "modelopt":
            settings["eagle_config"] = {
                "eagle_aux_hidden_state_layer_ids": self.layer_ids,
                "norm_before_fc": True,
            }
        if layout != "eagle":
            tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
        self.path = folder / "head"
        self.path.mkdir()
        (self.path / "config.json").write_text(json.dumps(settings))
        save_file(tensors, self.path / "model.safetensors")

    def target_hidden_states(self, tokens):
        target = self.target[0]
        readers = [*target.layers, target.norm]
        inputs = [input_of(readers[i], lambda: target(tokens, use_cache=False)) for i in self.layer_ids]
        joined = torch.cat(inputs, dim=-1)
        return self.fc(self.input_norm(joined) if self.layout == "modelopt" else joined)

    def step(self, tokens, hidden):
        layer, length = self.midlayer, tokens.shape[1]
        embeddings = getattr(self, "embed_tokens", self.target[0].embed_tokens)(tokens)
        normed = layer.hidden_norm(hidden)
        attended, _ = layer.self_attn(
            torch.cat([layer.input_layernorm(embeddings), normed], dim=-1),
            position_embeddings=self.rotary(hidden, torch.arange(length)[None]),
            attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
        )
        hidden = attended + (normed if self.layout == "speculators" else hidden)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits = torch.full((1, length, VOCABULARY_SIZE), IMPOSSIBLE)
        logits[..., self.kept] = self.lm_head(self.norm(hidden))
        return hidden, logits


class Gemma4Assistant:
    """transformers' model, driven as its SinglePositionMultiTokenCandidateGenerator drives it."""

    def __init__(self, folder, variant, **settings):
        self.target = decoder_of(write_checkpoint(folder, ALL_VARIANTS[variant]))
        text = copy.deepcopy(GEMMA4_DENSE | ALL_VARIANTS[variant].settings)
        text |= {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 3,
            "num_kv_shared_layers": 3,
        }
        text |= {"layer_types": [SLIDING, SLIDING, FULL], "final_logit_softcapping": None}
        text |= {
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
        }
        kind = self.target.config.model_type
        config = transformers.AutoConfig.for_model(
            kind.replace("_text", "_assistant"),
            text_config=text | {"model_type": kind},
            backbone_hidden_size=self.target.config.hidden_size,
            **settings,
        )
        self.head = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        randomize(self.head)
        if self.head.masked_embedding:
            self.head.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY_SIZE))
        self.path = folder / "head"
        self.head.save_pretrained(self.path)

    @torch.no_grad()
    def logits(self, tokens, drafts, hit=None):
        """Those of the tokens that the centroids leave out are NaN."""
        position, window = len(tokens) - 1, self.target.config.sliding_window
        output = self.target(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        hidden, shared = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
        # The oldest key is masked when its block of 32 has left the target's window.
        window -= (position - window + 1) % 32 == 0
        shared[SLIDING] = tuple(states[:, :, -window:] for states in shared[SLIDING])
        for token in [tokens[-1], *drafts[:-1]]:
            inputs = torch.cat([self.target.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
            output = self.head(
                inputs_embeds=inputs, position_ids=torch.tensor([[position]]), shared_kv_states=shared
            )
            hidden, logits = output.last_hidden_state, output.logits[0, 0]
            yield (
                logits.masked_fill(logits == logits.min(), torch.nan)
                if self.head.masked_embedding
                else logits
            )


def write_right_head(folder):
    """Qwen3.5 whose first layers do almost nothing, with a copy of its last as the MTP head."""
    write_checkpoint(folder, "qwen3.5", num_hidden_layers=12, layer_types=["linear_attention"] * 11 + [FULL])
    stored, base = load_file(folder / "model.safetensors"), "model.language_model."
    last, width = f"{base}layers.11.", stored[f"{base}norm.weight"].numel()
    tensors = {
        f"{base}embed_tokens.weight": torch.nn.functional.normalize(stored[f"{base}embed_tokens.weight"])
    }
    for name, tensor in stored.items():
        if name.startswith(last):
            tensors[name.replace(last, "mtp.layers.0.")] = tensor
        elif name.endswith(("out_proj.weight", "down_proj.weight")):
            tensors[name] = tensor * 1e-3
    tensors["mtp.fc.weight"] = (torch.eye(width, 2 * width) * width**-0.5).bfloat16()
    tensors["mtp.norm.weight"] = stored[f"{base}norm.weight"]
    for name in ("embedding", "hidden"):
        tensors[f"mtp.pre_fc_norm_{name}.weight"] = torch.zeros(width, dtype=torch.bfloat16)
    add_tensors(folder, tensors)
