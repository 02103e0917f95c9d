"""A tiny DeepSeek V4 under its published names: as floats, and with the codes that DeepSeek and NVIDIA publish.

It needs `LLAMA_CPP`, as converter.py does. Run `steady.py deepseek_v4` after it.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_torch_file

import adapters
import conversion
import converter
import tiny
from common import save
from models import POSITIONS, TOKENS, kept, logits_of, rows_of, write_folder

EXPERTS = 4
CONFIG: dict[str, Any] = {key: value for key, value in tiny.DECODER.items() if key != "intermediate_size"} | {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 21,
    # The last ratio is that of the layer for multi-token prediction.
    "compress_ratios": [0, 4, 128, 0],
    "num_nextn_predict_layers": 1,
    "compress_rope_theta": 5000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    # With few heads, entries tie at a score of zero.
    "index_n_heads": 16,
    # llama.cpp takes no smaller head, nor one as large as those of attention.
    "index_head_dim": 64,
    "index_topk": 8,
    "hc_mult": 4,
    # So few iterations do not converge, so their number shows.
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.001,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "moe_intermediate_size": 64,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
NVFP4 = FP8 | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}

# transformers reads these published names, but does not save them.
PUBLISHED_NAMES = {r"^model\.": "", "embed_tokens": "embed", r"head\.hc": "head", r"attn\.norm": "attn.kv_norm"}
IS_FP8 = re.compile(r"(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d)\.weight")
TORCH_TYPES = {"I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
EXPERT_TENSORS = {"w1": "ffn_gate_exps", "w2": "ffn_down_exps", "w3": "ffn_up_exps"}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def float_tensors(folder: Path) -> tiny.Tensors:
    tensors = write_folder(folder, CONFIG)
    for tensor in tensors:
        for pattern, published in PUBLISHED_NAMES.items():
            tensor["name"] = re.sub(pattern, published, tensor["name"])
        if tensor["name"].endswith("tid2eid"):
            tensor["bytes"] = [0, EXPERTS]
    return sorted(tensors, key=lambda tensor: tensor["name"])


def coded(tensor: dict[str, Any], is_nvfp4: bool) -> tiny.Tensors:
    """The tensors that a published checkpoint has in the place of this one."""
    layer = tensor["name"].removesuffix(".weight")

    def part(name: str, shape: list[int], kind: str, least: int, count: int) -> dict[str, Any]:
        return {"name": f"{layer}.{name}", "shape": shape, "bytes": [least, count], "type": kind}

    if IS_FP8.search(tensor["name"]):
        blocks = [-(-size // 128) for size in tensor["shape"]]
        # Without the highest bit of its exponent, a code is below two and is never NaN.
        codes = part("weight", tensor["shape"], "F8_E4M3", 0, 256) | {"mask": 0b1011_1111}
        return [codes, part("scale", blocks, "F8_E8M0", 124, 2)]
    if ".experts." not in layer:
        return [tensor]
    rows, columns = tensor["shape"]
    if not is_nvfp4:
        return [
            part("weight", [rows, columns // 2], "I8", 0, 256),
            part("scale", [rows, columns // 32], "F8_E8M0", 121, 3),
        ]
    return [
        part("weight", [rows, columns // 2], "U8", 0, 256),
        part("weight_scale", [rows, columns // 16], "F8_E4M3", 16, 16),
        {"name": f"{layer}.weight_scale_2", "shape": [1], "shrink": 4},
        {"name": f"{layer}.input_scale", "shape": [1]},
    ]


def in_torch(tensors: tiny.Tensors) -> dict[str, torch.Tensor]:
    stored = {}
    for tensor in tensors:
        values = tiny.stored(tensor)
        own = torch.from_numpy(values & tensor["mask"] if "mask" in tensor else values)
        stored[tensor["name"]] = own.view(TORCH_TYPES.get(tensor.get("type", ""), own.dtype))
    return stored


def with_float_experts(stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """transformers reads NVFP4 only on a GPU."""
    stored = dict(stored)
    for layer in [name.removesuffix(".weight_scale_2") for name in stored if name.endswith("_scale_2")]:
        codes = stored[f"{layer}.weight"].long()
        levels = FP4_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
        scales = stored.pop(f"{layer}.weight_scale").float() * stored.pop(f"{layer}.weight_scale_2")
        stored[f"{layer}.weight"] = levels * scales.repeat_interleave(16, 1)
        del stored[f"{layer}.input_scale"]
    return stored


def write_coded(folder: Path, stored: dict[str, torch.Tensor], quantization: dict[str, Any]) -> None:
    (folder / "model.safetensors").unlink()
    save_torch_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))


def save_coded(name: str, tensors: tiny.Tensors, quantization: dict[str, Any], folder: Path) -> None:
    write_coded(folder, with_float_experts(in_torch(tensors)), FP8 | {"dequantize": True})
    config = CONFIG | {"expert_dtype": "fp4", "quantization_config": quantization}
    save(f"formats/deepseek_v4-{name}", {"config": config, "tensors": tensors, "rows": kept(logits_of(folder)[1])})


def gguf_recipe(tensors: tiny.Tensors, published: tiny.Tensors, folder: Path) -> dict[str, Any]:
    """Adds each tensor's place in GGUF. llama.cpp's converter takes only FP4 experts, so it is given `published`."""
    write_coded(folder, in_torch(published), FP8)
    reader = converter.convert(folder, {}, is_projector=False)
    shapes = {made.name: [int(size) for size in reversed(made.shape)] for made in reader.tensors}
    maker = converter.import_converter().get_model_class(CONFIG["architectures"][0])
    for tensor in tensors:
        parts = tensor["name"].split(".")
        layer = int(parts[1]) if parts[0] == "layers" else None
        if "experts" in parts:
            name = f"blk.{layer}.{EXPERT_TENSORS[parts[-2]]}.weight"
            tensor["pieces"] = [[name, shapes[name], 0, [int(np.prod(tensor["shape"]))], [1]]]
        else:
            key, suffix = maker._map_dsv4_tensor_name(None, tensor["name"], layer)
            tensor["gguf"] = gguf.TENSOR_NAMES[key].format(bid=layer) + suffix
            assert shapes[tensor["gguf"]] == tensor["shape"]
    fields = {key: field.contents() for key, field in reader.fields.items()}
    is_kept = {key: key == "general.architecture" or not converter.is_incidental(key) for key in fields}
    return {"metadata": {key: value for key, value in fields.items() if is_kept[key]}}


def check_in_llama_cpp(recipe: dict[str, Any], tensors: tiny.Tensors, rows: Any) -> None:
    tables = {tensor["gguf"]: tiny.stored(tensor).astype(np.int32) for tensor in tensors if "bytes" in tensor}
    metadata = recipe["metadata"] | {"deepseek4.vocab_size": CONFIG["vocab_size"]}
    theirs = tiny.llama_cpp_logits(metadata, conversion.converted(tensors) | tables, TOKENS)
    tiny.require_agreement("deepseek_v4", theirs[POSITIONS], rows)


def save_lora(folder: Path) -> None:
    """An adapter for the layers of attention, its compressors and its indexer, and for the shared expert."""
    options = LoraConfig(target_modules=r".*\.(q_a|q_b|kv|gate|weights|o_b|up)_proj", r=4, lora_alpha=1)
    adapter = folder / "adapter"
    config, tensors = adapters.save_named(get_peft_model(logits_of(folder)[0], options), adapter, "deepseek_v4/:")
    rows = kept(rows_of(PeftModel.from_pretrained(logits_of(folder)[0], adapter)))
    save("adapters/deepseek_v4", {"base": "deepseek_v4", "configs": {"": config}, "tensors": tensors, "rows": rows})


def main(folder: Path) -> None:
    tensors = float_tensors(folder)
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    rows = logits_of(folder)[1]
    save_lora(folder)

    fp4 = [part for tensor in tensors for part in coded(tensor, is_nvfp4=False)]
    save_coded("fp4", fp4, FP8, folder)
    save_coded("nvfp4", [part for tensor in tensors for part in coded(tensor, is_nvfp4=True)], NVFP4, folder)

    recipe = gguf_recipe(tensors, fp4, folder)
    save("models/deepseek_v4", {"config": CONFIG, "tensors": tensors, "gguf": recipe, "rows": kept(rows)})
    check_in_llama_cpp(recipe, tensors, rows)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
