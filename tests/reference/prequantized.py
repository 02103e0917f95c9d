"""One layer of the tiny Llama, packed by each format's own package, and the logits with what that package unpacks."""

import copy
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import bitsandbytes as bnb
import compressed_tensors.quantization as ct
import mlx.core as mx
import numpy as np
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import models
from common import EXPECTED, random_below, save

LAYER = "model.layers.0.self_attn.o_proj"
# The layer's tensors, what the config gains, and the weight that they stand for.
Packed = tuple[dict[str, Any], dict[str, Any], Any]


def module_alone(name: str) -> Any:
    """These packages import models that transformers no longer has, so their `__init__` is not run."""
    package = name.partition(".")[0]
    if package not in sys.modules and (spec := importlib.util.find_spec(package)):
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def grid(weight: Any, groups: Any, bits: int, is_centred: bool) -> tuple[Any, Any, Any]:
    """A layer that is rounded to the nearest code, and its scales and zero points. Zero points start at one."""
    parts = [weight[:, groups == group] for group in groups.unique()]
    scales = torch.stack([part.amax(1) - part.amin(1) for part in parts], 1).div(2**bits - 1).half().float()
    zeros = 2 ** (bits - 1) - (not is_centred) * torch.tensor(random_below("zeros", scales.numel(), 2)).view_as(scales)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros.float()


def gptq(layer: Any, bits: int, group: int, sym: bool = False, desc_act: bool = False, v2: bool = False) -> Packed:
    rows, columns = layer.weight.shape
    places = np.argsort(random_below("order", columns, 1 << 30)) if desc_act else np.arange(columns)
    groups = torch.tensor(places // group, dtype=torch.int32)
    rounded, scales, zeros = grid(layer.weight, groups, bits, sym)
    packer = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = packer(bits, group, columns, rows, False, weight_dtype=torch.float32)
    packed.pack(rounded, scales, zeros, groups)
    tensors, weight = packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(columns)).T
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    if v2:
        # GPTQModel's conversion, for four bits.
        tensors["qzeros"], settings["checkpoint_format"] = packed.qzeros + 0x11111111, "gptq_v2"
    return tensors, {"quantization_config": settings}, weight


def awq(layer: Any, group: int) -> Packed:
    rounded, scales, zeros = grid(layer.weight, torch.arange(layer.in_features) // group, 4, False)
    gemm = module_alone("awq.modules.linear.gemm")
    packed = gemm.WQLinear_GEMM.from_linear(rounded, 4, group, scales=scales.T, zeros=zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    weight = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
    return packed.state_dict(), {"quantization_config": settings}, weight


def hqq(layer: Any, bits: int, axis: int) -> Packed:
    settings = BaseQuantizeConfig(nbits=bits, group_size=64, axis=axis)
    packed = HQQLinear(layer, settings, compute_dtype=torch.float32, device="cpu")
    return packed.state_dict(), {"quantization_config": {"quant_method": "hqq"}}, packed.dequantize()


def fp8(layer: Any) -> Packed:
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantizer = SimpleNamespace(quantization_config=config)
    saved = Fp8Quantize(quantizer)._quantize_one("layer.weight", layer.weight)
    tensors = {name.removeprefix("layer."): values for name, values in saved.items()}
    weight = Fp8Dequantize(quantizer)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"], torch.float32)
    return tensors, {"quantization_config": config.to_dict()}, weight


def compressed(layer: Any, **options: Any) -> Packed:
    model, arguments = torch.nn.Sequential(layer), ct.QuantizationArgs(**options)
    inputs = (
        ct.QuantizationArgs(num_bits=8, type="float", strategy="token", dynamic=True) if "type" in options else None
    )
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=inputs)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    down, across = (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.view(down, layer.out_features // down, across, -1)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    layer.weight_scale.data = scale.view_as(layer.weight_scale)
    if not arguments.symmetric:
        layer.weight_zero_point.data = zero
    weight = fake_quantize(layer.weight, layer.weight_scale, zero.view_as(layer.weight_scale), arguments)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return layer.state_dict(), {"quantization_config": compressor.quantization_config.model_dump(mode="json")}, weight


def bnb_four(layer: Any, kind: str, is_nested: bool) -> Packed:
    packed = bnb.nn.Linear4bit(
        layer.in_features, layer.out_features, False, quant_type=kind, compress_statistics=is_nested
    )
    packed.load_state_dict(layer.state_dict())
    packed = packed.to("cpu")
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    weight = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
    return packed.state_dict(), {"quantization_config": settings}, weight


def bnb_eight(layer: Any) -> Packed:
    packed = bnb.nn.Linear8bitLt(layer.in_features, layer.out_features, False, has_fp16_weights=False)
    packed.load_state_dict(layer.state_dict())
    tensors = packed.to("cpu").state_dict()
    weight = bnb.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    return tensors, {"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, weight


def mlx(layer: Any, bits: int, group: int) -> Packed:
    codes, *lines = mx.quantize(mx.array(layer.weight.numpy()).astype(mx.float16), group, bits)
    weight = mx.dequantize(codes, *(each.astype(mx.float32) for each in lines), group, bits)
    tensors = {
        name: torch.tensor(np.array(each))
        for name, each in zip(["weight", "scales", "biases"], [codes, *lines], strict=True)
    }
    return tensors, {"quantization": {"group_size": group, "bits": bits}}, torch.tensor(np.array(weight))


def modelopt_fp8(layer: Any) -> Packed:
    packed, scale = FP8QTensor.quantize(layer.weight.data)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale.reshape(()), "input_scale": torch.ones(())}
    settings = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return tensors, {"quantization_config": settings}, packed.dequantize(torch.float32, scale=scale)


def modelopt_nvfp4(layer: Any) -> Packed:
    packed, scales, overall = NVFP4QTensor.quantize(layer.weight.data, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    weight = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return tensors | {"input_scale": torch.ones(())}, {"quantization_config": settings}, weight


def compressed_nvfp4(layer: Any) -> Packed:
    model, scheme = torch.nn.Sequential(layer), ct.preset_name_to_scheme("NVFP4A16", ["Linear"])
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    groups = layer.weight.unflatten(1, (-1, 16))
    overall = generate_gparam(layer.weight.min(), layer.weight.max())
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
    layer.weight_scale.data, layer.weight_global_scale.data = scale, overall
    weight = fake_quantize(layer.weight, scale, zero, scheme.weights, global_scale=overall)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return layer.state_dict(), {"quantization_config": compressor.quantization_config.model_dump(mode="json")}, weight


FLOATS: dict[str, Any] = {"num_bits": 8, "type": "float"}
# Each has the type that the engine should keep it in.
CASES: dict[str, tuple[str, Callable[[Any], Packed]]] = {
    "gptq-2": ("AFQ2", partial(gptq, bits=2, group=64)),
    "gptq-3": ("AFQ3", partial(gptq, bits=3, group=64)),
    "gptq-4": ("Q4_0", partial(gptq, bits=4, group=128, sym=True)),
    "gptq-4-act-order": ("Q4_1", partial(gptq, bits=4, group=32, desc_act=True)),
    "gptq-4-v2": ("AFQ4", partial(gptq, bits=4, group=64, v2=True)),
    "gptq-8": ("Q8_0", partial(gptq, bits=8, group=64, sym=True)),
    "awq": ("AFQ4", partial(awq, group=64)),
    "hqq-2-down": ("Q8_0", partial(hqq, bits=2, axis=0)),
    "hqq-3": ("AFQ3", partial(hqq, bits=3, axis=1)),
    "hqq-4": ("AFQ4", partial(hqq, bits=4, axis=1)),
    "fp8-block": ("Q8_0", fp8),
    "compressed-fp8-tensor": ("Q8_0", partial(compressed, strategy="tensor", **FLOATS)),
    "compressed-fp8-channel": ("Q8_0", partial(compressed, strategy="channel", **FLOATS)),
    "compressed-int4": ("Q4_0", partial(compressed, num_bits=4, group_size=64)),
    "compressed-int4-zeros": ("AFQ4", partial(compressed, num_bits=4, group_size=64, symmetric=False)),
    "bitsandbytes-int8": ("Q8_0", bnb_eight),
    "bitsandbytes-nf4-nested": ("NF4", partial(bnb_four, kind="nf4", is_nested=True)),
    "bitsandbytes-fp4": ("FP4", partial(bnb_four, kind="fp4", is_nested=False)),
    "mlx-3": ("AFQ3", partial(mlx, bits=3, group=64)),
    "mlx-4": ("AFQ4", partial(mlx, bits=4, group=64)),
    "mlx-5": ("Q5_1", partial(mlx, bits=5, group=32)),
    "mlx-6": ("AFQ6", partial(mlx, bits=6, group=128)),
    "modelopt-fp8": ("Q8_0", modelopt_fp8),
    "modelopt-nvfp4": ("NVFP4S", modelopt_nvfp4),
    "compressed-nvfp4": ("NVFP4S", compressed_nvfp4),
}


def main(folder: Path) -> None:
    models.write_folder(folder, models.recorded("llama")["config"])
    model, cases = models.logits_of(folder)[0], []
    original = copy.deepcopy(model.get_submodule(LAYER))
    # The weights are spread evenly, so that without this all groups would have much the same scale.
    original.weight *= torch.outer(torch.linspace(0.6, 1.4, 96), torch.linspace(1.5, 0.5, 128))
    for name, (kept_as, pack) in CASES.items():
        tensors, config, weight = pack(copy.deepcopy(original))
        print(f"{name} is off by {(weight - original.weight).norm() / original.weight.norm():.3f}")
        save_file(
            {f"{LAYER}.{key}": value.contiguous() for key, value in tensors.items()},
            EXPECTED / f"prequantized/{name}.safetensors",
        )
        model.get_submodule(LAYER).weight.data = weight.float()
        cases.append(
            {"name": name, "kept_as": kept_as, "config": config, "rows": models.kept(models.rows_of(model))[:4]}
        )
    save("prequantized", {"cases": cases})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
