"""Quantized checkpoints, and transformers' models of their dequantized weights."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

# Those in capitals are compressed-tensors' presets; quantizers.WRITERS has the rest.
FOUR_BIT_FORMATS = [
    "modelopt-nvfp4",
    "NVFP4A16",
    "MXFP4A16",
    "awq",
    "gptq-int4",
    "gptq-int4-act-order",
    "gptq-int4-v2",
    "W4A16",
    "W4A16_ASYM",
]
EIGHT_BIT_FORMATS = [
    "modelopt-fp8",
    "modelopt-fp8-channel",
    "fp8-block",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "MXFP8A16",
    "gptq-int8",
    "W8A16",
    "W8A8",
    "W8A8_ASYM",
]


def quantize(jobs):
    """Each job is a format, the folder of a checkpoint in one file, and a new folder."""
    program = Path(__file__).with_name("quantizers.py")
    subprocess.run([sys.executable, program, json.dumps(jobs, default=str)], check=True)


def place_of(tensors, module):
    """The part of a checkpoint that holds a module's weights. Quantizers split stacks of experts."""
    for name in (f"{module}.weight", module):
        if name in tensors:
            return tensors[name]
    prefix, expert, kind = re.fullmatch(r"(.*)\.(\d+)\.(gate|up|down)_proj", module).groups()
    if kind == "down":
        return tensors[f"{prefix}.down_proj"][int(expert)]
    return tensors[f"{prefix}.gate_up_proj"][int(expert)].chunk(2)[kind == "up"]


def dequantized_model(source, target, scratch):
    tensors = {name: tensor.float() for name, tensor in load_file(source / "model.safetensors").items()}
    weights = torch.load(target / "dequantized.pt")
    assert weights, "nothing was quantized"
    for module, weight in weights.items():
        original = place_of(tensors, module)
        assert 0 < (weight - original).norm() < 0.3 * original.norm(), f"{module} was not rounded properly"
        original.copy_(weight)
    save_file(tensors, scratch / "model.safetensors")
    shutil.copyfile(source / "config.json", scratch / "config.json")
    return load_reference(scratch)


def load_reference(folder):
    is_multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    maker = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
