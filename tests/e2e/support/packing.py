"""Edits checkpoints, and packs their weights as GPTQ."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 64
SYMMETRIC = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
AUTO_ROUND = SYMMETRIC | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


def rewrite(source, target, edit, **settings):
    """Copies a checkpoint, with `edit` applied to its tensors and `settings` added to its config."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, target / "model.safetensors")
    (target / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | settings)
    )
    return target


def pack_nibbles(codes):
    """Eight codes of the last dimension to each 32-bit word, the first lowest."""
    pairs = codes.to(torch.uint8).contiguous().unflatten(-1, (-1, 2))
    return (pairs[..., 0] | pairs[..., 1] << 4).view(torch.int32)


def round_groups(weight, group, zeros=8):
    """Codes, f16 scales, and the weights that they stand for."""
    groups = weight.float().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).half()
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(-2), scales[..., 0], ((codes - zeros) * scales).flatten(-2)


def pack_gptq(tensors, module, zeros, stored_zeros):
    """Returns the rounded weights. Both kinds of zeros are [rows, groups, 1], or one number."""
    codes, scales, rounded = round_groups(tensors.pop(f"{module}.weight"), GROUP, zeros)
    stored = torch.as_tensor(stored_zeros).expand(*scales.shape, 1)[..., 0]
    tensors[f"{module}.qweight"] = pack_nibbles(codes).T
    tensors[f"{module}.scales"] = scales.T
    tensors[f"{module}.qzeros"] = pack_nibbles(stored.T)
    tensors[f"{module}.g_idx"] = torch.arange(codes.shape[1], dtype=torch.int32) // GROUP
    return rounded


def mlp_modules(tensors):
    return [name.removesuffix(".weight") for name in tensors if ".mlp." in name]
