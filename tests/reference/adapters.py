"""Expected logits of tiny checkpoints with adapters, from peft.

The adapters' weights come from their names. Arguments name the only cases to make.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from peft import LoraConfig, PeftModel, XLoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import conversion
import models
import tiny
import vision
from common import EXPECTED, save, write_gguf

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ALL = {"target_modules": "all-linear", "r": 4, "lora_alpha": 1}
USUAL = ALL | {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]}
EXPERTS = ALL | {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LORAS: dict[str, tuple[str, dict[str, Any]]] = {
    "lora": ("llama", ALL),
    "rslora": ("llama", ALL | {"r": 9, "use_rslora": True}),
    "patterns": (
        "llama",
        ALL
        | {
            "target_modules": ["q_proj", "k_proj", "down_proj"],
            "rank_pattern": {"k_proj": 1, "layers.1.mlp.down_proj": 6},
            "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 3},
        },
    ),
    "feed-forward": ("llama", ALL | {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "embeddings": ("llama", ALL | {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
    "fused": ("phi3", ALL),
    "hybrid": ("qwen3_5_text", ALL),
    "experts": ("qwen3_moe", USUAL),
    "experts-stacked": ("qwen3_5_moe_text-stacked", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts-interleaved": ("gpt_oss", EXPERTS),
}
# The usual targets name layers of these models' image encoders too.
VISION_LORAS = {"sight-gemma3": "gemma3", "sight-qwen2_5_vl": "qwen2_5_vl"}
X_LORAS: dict[str, dict[str, Any]] = {
    "xlora": {"xlora_depth": 1},
    "xlora-layerwise": {
        "xlora_depth": 3,
        "xlora_size": 24,
        "layerwise_scalings": True,
        "top_k_lora": 2,
        "enable_softmax_topk": True,
        "softmax_temperature": 0.7,
        "scaling_pass_value": 0.2,
        "global_scaling_weight": 1.5,
    },
}


def base_of(name: str, scratch: Path) -> Any:
    models.write_folder(scratch / "base", models.recorded(name)["config"], is_original=not name.endswith("-stacked"))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_cache": False}
    return AutoModelForCausalLM.from_pretrained(scratch / "base", **options)


def save_named(model: Any, folder: Path, prefix: str) -> tuple[dict[str, Any], tiny.Tensors]:
    """Saves an adapter as peft does, and then gives each tensor the values of its name."""
    model.save_pretrained(folder, save_embedding_layers=False)
    shapes = {name: list(values.shape) for name, values in load_file(folder / WEIGHTS).items()}
    save_file({name: tiny.weights(prefix + name, shape) for name, shape in shapes.items()}, folder / WEIGHTS)
    config = json.loads((folder / CONFIG).read_text()) | {"base_model_name_or_path": None}
    config |= {key: sorted(value) for key, value in config.items() if isinstance(value, list)}
    return config, [{"name": prefix + name, "shape": shape} for name, shape in sorted(shapes.items())]


def lora(case: str, scratch: Path) -> None:
    (base, options), folder = LORAS[case], scratch / "adapter"
    config, tensors = save_named(get_peft_model(base_of(base, scratch), LoraConfig(**options)), folder, f"{case}/:")
    model = PeftModel.from_pretrained(base_of(base, scratch), folder)
    rows = models.rows_of(model)
    save(f"adapters/{case}", {"base": base, "configs": {"": config}, "tensors": tensors, "rows": models.kept(rows)})
    if case == "patterns":
        as_gguf(model, rows, scratch)


def vision_lora(case: str, scratch: Path) -> None:
    name, folder = VISION_LORAS[case], scratch / "adapter"
    vision.write_checkpoint(scratch / "base", vision.describe_checkpoint(name, vision.CASES[name]))
    base = partial(AutoModelForImageTextToText.from_pretrained, scratch / "base")
    config, tensors = save_named(get_peft_model(base(), LoraConfig(**USUAL)), folder, f"{case}/:")
    prepare = partial(vision.inputs_of, AutoProcessor.from_pretrained(scratch / "base"))
    chats = vision.answers(PeftModel.from_pretrained(base(), folder), prepare, vision.CASES[name]["exact"])
    save(f"adapters/{case}", {"base": name, "configs": {"": config}, "tensors": tensors, "chats": chats})


def as_gguf(model: Any, rows: Any, scratch: Path) -> None:
    """GGUF has no scale for each layer, so those are folded in. llama.cpp must then agree with peft."""
    base, path = models.recorded("llama"), EXPECTED / "stored/lora.gguf"
    names, tensors, alpha = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}, 2.0
    for name, layer in model.base_model.model.named_modules():
        if hasattr(layer, "lora_A"):
            down, up = (each["default"].weight.numpy() for each in (layer.lora_A, layer.lora_B))
            if name.endswith(("q_proj", "k_proj")):
                up = up.reshape(-1, 2, tiny.DECODER["head_dim"] // 2, len(down)).swapaxes(1, 2).reshape(up.shape)
            tensors[f"{names.get_name(name)}.weight.lora_a"] = down.astype(np.float16)
            tensors[f"{names.get_name(name)}.weight.lora_b"] = up * np.float32(
                layer.scaling["default"] * len(down) / alpha
            )
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    write_gguf(path, metadata | {"adapter.lora.alpha": alpha}, tensors)

    weights = conversion.converted(base["tensors"])
    theirs, context = tiny.open_in_llama_cpp(scratch / "base.gguf", base["gguf"]["metadata"], weights)
    adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(llama_cpp.llama_adapter_lora_init(theirs, bytes(path)))
    llama_cpp.llama_set_adapters_lora(context, adapters, 1, np.ctypeslib.as_ctypes(np.ones(1, np.float32)))
    tiny.decode(context, models.TOKENS[: models.POSITIONS[3] + 1])
    tiny.require_agreement("lora.gguf", np.array(llama_cpp.llama_get_logits(context)[: rows.shape[1]]), rows[3])


def x_lora(case: str, scratch: Path) -> None:
    configs, tensors, folder = {}, [], scratch / "adapter"
    for name, rank in [("0", 2), ("1", 4), ("2", 3)]:
        options = LoraConfig(target_modules=["q_proj", "v_proj", "o_proj", "up_proj"], r=rank, lora_alpha=1)
        configs[name], own = save_named(
            get_peft_model(base_of("llama", scratch), options), folder / name, f"{case}/{name}:"
        )
        tensors += own
    places = {name: str(folder / name) for name in configs}
    options = XLoraConfig(
        task_type="CAUSAL_LM", hidden_size=tiny.DECODER["hidden_size"], adapters=places, **X_LORAS[case]
    )
    model = get_peft_model(base_of("llama", scratch), options).eval()
    config, own = save_named(model, scratch / "mixer", f"{case}/:")
    classifier = model.base_model.internal_xlora_classifier
    saved = load_file(scratch / "mixer" / WEIGHTS)
    classifier.load_state_dict(
        {name.partition("classifier.")[2]: torch.tensor(values) for name, values in saved.items()}
    )
    configs[""] = config | {"adapters": {name: name for name in places}}
    rows = models.kept(models.rows_of(model))
    save(f"adapters/{case}", {"base": "llama", "configs": configs, "tensors": tensors + own, "rows": rows})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for cases, make in [(LORAS, lora), (VISION_LORAS, vision_lora), (X_LORAS, x_lora)]:
        for name in cases:
            if name in sys.argv or len(sys.argv) == 1:
                with tempfile.TemporaryDirectory() as scratch:
                    make(name, Path(scratch))
