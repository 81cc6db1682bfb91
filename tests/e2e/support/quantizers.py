"""Quantizes with each format's own library, so that a loader cannot share a mistake with its test.

The libraries patch torch and transformers when imported, so support/quantized.py runs this file as a program.
Each writer fills `target` and returns the weights that the library reads back, by module name.
"""

import copy
import importlib.util
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import regex
import torch
import transformers
from safetensors.torch import load_file, save_file

GROUP = 64
PROJECTION = regex.compile(r"(?!.*vis).*\.layers\.\d+\..*(_proj|_proj_qkv|_proj_z)\.weight")


def save(source, target, tensors, settings):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (target / "config.json").write_text(json.dumps(config))


def rewrite(source, target, settings, pack):
    """`pack` takes a Linear, and returns its quantized tensors and their dequantized weights."""
    tensors = load_file(source / "model.safetensors")
    weights = {}
    for name in filter(PROJECTION.fullmatch, list(tensors)):
        module = name.removesuffix(".weight")
        linear = torch.nn.Linear(*reversed(tensors[name].shape), bias=False, device="meta")
        linear.weight = torch.nn.Parameter(tensors.pop(name), requires_grad=False)
        parts, weights[module] = pack(linear)
        tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    save(source, target, tensors, settings)
    return weights


def block_extremes(weight, shape, block):
    """The least and greatest weight of each block, in a tensor of `shape`."""
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=block, ceil_mode=True)
    return (-pool(-weight[None])).reshape(shape), pool(weight[None]).reshape(shape)


def compressed_tensors(preset, source, target, symmetric=True):
    from compressed_tensors import quantization
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights
    unpack_to_f32 = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    arguments.symmetric &= symmetric
    if arguments.group_size == 128:
        arguments.group_size = GROUP

    def pack(linear):
        quantization.initialize_module_for_quantization(linear, scheme)
        weight = linear.weight.data
        rows = len(weight) if arguments.strategy == "tensor" else 1
        block = arguments.block_structure or (rows, arguments.group_size or weight.shape[1])
        global_scale = None
        if hasattr(linear, "weight_global_scale"):
            global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        low, high = block_extremes(weight, linear.weight_scale.shape, block)
        scale, zero = calculate_qparams(low, high, arguments, global_scale)
        linear.weight_scale.copy_(scale)
        linear.weight_zero_point.copy_(zero)
        compress_module(linear)
        parts = copy.deepcopy(linear.state_dict())
        # The library would otherwise dequantize in bf16.
        if linear.weight_scale.dtype == torch.bfloat16:
            linear.weight_scale.data = linear.weight_scale.float()
        with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", unpack_to_f32):
            decompress_module(linear)
        return parts, linear.weight.data

    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    return rewrite(source, target, config.model_dump(mode="json"), pack)


def import_modelopt():
    # It decorates one function with TorchScript, which torch has dropped.
    torch.jit.script = lambda function: function
    return importlib.import_module("modelopt.torch.quantization")


def modelopt(recipe, source, target, skip=None):
    quantization = import_modelopt()
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    recipe = copy.deepcopy(getattr(quantization, recipe))
    if skip:
        recipe["quant_cfg"].append({"quantizer_name": skip, "enable": False})
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantization.quantize(model, recipe, lambda model: model(torch.arange(16, 144)[None]))
    export_hf_checkpoint(model, export_dir=target)
    tensors = load_file(target / "model.safetensors")
    weights = {}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        codes, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
        if codes.dtype == torch.uint8:
            stored = NVFP4QTensor(torch.Size([len(codes), codes.shape[1] * 2]), torch.float32, codes)
            weights[module] = stored.dequantize(
                scale=scale, double_scale=tensors[f"{module}.weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            weights[module] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(
                scale=scale.reshape(-1, 1)
            )
    return weights


def mxfp4(source, target):
    """gpt-oss's experts, packed by ModelOpt and read back by transformers."""
    import_modelopt()
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(source / "model.safetensors")
    weights = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name).transpose(1, 2).contiguous()
        packed, scales = MXFP4QTensor.quantize(stack, 32)
        scales = tensors[f"{name}_scales"] = scales.reshape(*stack.shape[:2], -1)
        blocks = tensors[f"{name}_blocks"] = packed._quantized_data.reshape(*scales.shape, 16)
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save(source, target, tensors, {"quant_method": "mxfp4"})
    return weights


def fp8_blocks(source, target):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, GROUP))
    quantizer = SimpleNamespace(quantization_config=settings)

    def pack(linear):
        parts = Fp8Quantize(quantizer).convert({"m.weight": linear.weight.data})
        weight = Fp8Dequantize(quantizer)._dequantize_one(
            parts["m.weight"], parts["m.weight_scale_inv"], torch.float32
        )
        return {name.removeprefix("m."): tensor for name, tensor in parts.items()}, weight

    return rewrite(source, target, settings.to_dict(), pack)


def awq(source, target):
    # The package's own start-up imports every model that it knew, some of which transformers has dropped.
    sys.modules.setdefault("awq", importlib.util.module_from_spec(importlib.util.find_spec("awq")))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(linear):
        groups = linear.weight.float().unflatten(1, (-1, GROUP))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales = ((high - low) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        linear.weight.data = ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).flatten(1)
        packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales[..., 0].T, zeros=zeros[..., 0].T)
        return packed.state_dict(), dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP
        ).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}
    return rewrite(source, target, settings, pack)


def gptq(source, target, **options):
    # GPTQModel matches names with a binding of PCRE that has no wheel.
    flags = SimpleNamespace(CASELESS=regex.I, DOTALL=regex.S, MULTILINE=regex.M)
    sys.modules["pcre"] = SimpleNamespace(**vars(regex) | {"Flag": flags})
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(
        **{"bits": 4, "group_size": GROUP, "desc_act": False, "offload_to_disk": False} | options
    )

    def pack(linear):
        rows, columns = linear.weight.shape
        size = config.group_size if config.group_size > 0 else columns
        order = torch.randperm(columns) if config.desc_act else torch.arange(columns)
        groups = linear.weight.float()[:, order].reshape(-1, size)
        quantizer = Quantizer(config)
        quantizer.configure(perchannel=True)
        quantizer.find_params(groups, weight=True)
        linear.weight.data = quantizer.quantize(groups).reshape(rows, columns)[:, order.argsort()]
        packed = TorchLinear(
            bits=config.bits,
            group_size=config.group_size,
            sym=config.sym,
            desc_act=config.desc_act,
            in_features=columns,
            out_features=rows,
            bias=False,
            pack_dtype=torch.int32,
            register_buffers=True,
        )
        packed.pack_original(
            linear,
            quantizer.scale.reshape(rows, -1),
            quantizer.zero.reshape(rows, -1),
            (order.argsort() // size).int(),
        )
        scales, packed.scales = packed.scales, packed.scales.float()
        weight = packed.dequantize_weight().T
        packed.scales = scales
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), weight

    return rewrite(source, target, config.to_dict(), pack)


WRITERS = {
    "mxfp4": mxfp4,
    "fp8-block": fp8_blocks,
    "awq": awq,
    "W8A8_ASYM": partial(compressed_tensors, "W8A8", symmetric=False),
    "gptq-int4": gptq,
    "gptq-int4-act-order": partial(gptq, desc_act=True, sym=False),
    "gptq-int4-v2": partial(gptq, sym=False, format="gptq_v2"),
    "gptq-int8": partial(gptq, bits=8, sym=False, group_size=-1),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-nvfp4-mlp": partial(modelopt, "NVFP4_DEFAULT_CFG", skip="*self_attn*"),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-channel": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}


def main(jobs):
    torch.set_grad_enabled(False)
    for name, source, target in jobs:
        source, target = Path(source), Path(target)
        target.mkdir(parents=True)
        torch.manual_seed(0)
        weights = WRITERS.get(name, partial(compressed_tensors, name))(source, target)
        torch.save(weights, target / "dequantized.pt")
        for file in source.glob("tokenizer*"):
            shutil.copyfile(file, target / file.name)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
