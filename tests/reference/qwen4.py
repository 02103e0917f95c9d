"""Tiny checkpoints of Qwen 4 and Qwen3.8-Flash-Next, with what transformers and llama.cpp's converter make of them.

converter.py says what this needs. Arguments name the only cases to make. Run steady.py afterwards.
"""

import copy
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import tiny
import vision
from cases import QWEN3_5, SHARED_EXPERT, Config
from common import save
from converter import recipe_of
from models import TOKENS, kept, logits_of

# With few heads, many groups score exactly zero, and torch chooses among equals in no fixed way.
DENSE: Config = QWEN3_5 | {"hc_lowrank": 32, "indexer_n_heads": 16, "indexer_head_dim": 32}
# The switches of Qwen3.8-Flash-Next.
FLASH_NEXT: Config = DENSE | SHARED_EXPERT
FLASH_NEXT |= {"hc_count": 4, "output_gate_type": "sigmoid"}
FLASH_NEXT |= {"indexer_kv_heads": 1, "indexer_budget": 24, "indexer_compress_ratio": 4}
FLASH_NEXT |= {"ple_embed_dim": 128, "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 2}
FLASH_NEXT |= {"ngram_vocab_size_base": 50, "make_ngram_vocab_size_divisible_by": 16, "split_ngram_parts": 3}
# The n-grams at position 40 start after this token.
EOS = TOKENS[39]

DECODERS: dict[str, Config] = {
    "qwen4_exp_text": FLASH_NEXT
    | {"architectures": ["Qwen4ExpForCausalLM"], "num_hidden_layers": 3, "ple_layer_ids": [2], "eos_token_id": EOS}
    | {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "full_attention_interval": 3},
    # Each switch has another value here, and the groups of three positions straddle the cache's blocks.
    "qwen4_moe_text": FLASH_NEXT
    | {"num_hidden_layers": 3, "hc_count": 2, "output_gate_type": None, "norm_topk_prob": False}
    | {"indexer_head_dim": 16, "indexer_budget": 30, "indexer_compress_ratio": 3}
    | {"ple_layer_ids": [1, 3], "ple_embed_dim": 96, "ple_conv_kernel_size": 3, "ngram_size": 4, "heads_per_ngram": 1}
    | {"eos_token_id": [EOS, 258]},
    "qwen4_text": DENSE,
}
VIEWERS: dict[str, Config] = {
    "qwen4_exp": FLASH_NEXT | {"ple_layer_ids": [1], "eos_token_id": 258},
    # Its rope has the default sections.
    "qwen4": DENSE | {"hc_count": 2, "rope_scaling": None},
}


def describe(name: str, values: Any) -> dict[str, Any]:
    tensor = {"name": name, "shape": list(values.shape)}
    if "ple_embedding" in name and "ngram_embedding" not in name:
        return tensor | {"integers": values.tolist()}
    if name.endswith(("linear_attn.out_proj.weight", "mlp.down_proj.weight")):
        # At full size these outweigh the embeddings, and rounding to 8 bits moves the logits by a tenth, in torch too.
        return tensor | {"shrink": 8}
    is_offset = "norm" in name and "visual" not in name and "linear_attn" not in name
    return tensor | ({"offset": 1} if is_offset else {})


def write_weights(folder: Path, model: Any, is_original: bool = True) -> tiny.Tensors:
    model.save_pretrained(folder, save_original_format=is_original)
    path = folder / "model.safetensors"
    tensors = [describe(name, values) for name, values in load_file(path).items()]
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, path)
    return tensors


def convert(folder: Path, tensors: tiny.Tensors) -> tuple[dict[str, Any], tiny.Tensors]:
    """The GGUF recipe, and the tensors with what becomes of each. The converter turns the integers into keys."""
    integers = [tensor for tensor in tensors if "integers" in tensor]
    tower = [tensor for tensor in tensors if "visual" in tensor["name"]]
    decoder = [tensor for tensor in tensors if tensor not in integers + tower]
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in integers}, folder / "model-hash.safetensors")
    recipe = recipe_of(folder, decoder, {})
    if tower:
        # The converter leaves out the processor's limits, which are tiny here.
        limits = {"clip.vision.image_min_pixels": 256, "clip.vision.image_max_pixels": 4096}
        recipe["projector"] = recipe_of(folder, tower, {}, has_projector=True)["projector"] | limits
    return recipe, decoder + integers + tower


def decoder(name: str, folder: Path) -> None:
    fields = {"model_type": name} | tiny.DECODER | DECODERS[name]
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    # One checkpoint is as transformers holds it: every key stated, its experts stacked and its tables whole.
    is_original = name != "qwen4_moe_text"
    tensors = write_weights(folder, AutoModelForCausalLM.from_config(config), is_original)
    fields = fields if is_original else config.to_dict()
    tiny.write_files(folder, fields, {}, [])
    rows = kept(logits_of(folder)[1])
    recipe, tensors = convert(folder, tensors) if name == "qwen4_exp_text" else (None, tensors)
    save(f"models/{name}", {"config": fields, "tensors": tensors, "gguf": recipe, "rows": rows})


def viewer(name: str, folder: Path) -> None:
    case = vision.qwen3_5(VIEWERS[name], "")
    saved = vision.describe_checkpoint(name, case)
    config = AutoConfig.for_model(**copy.deepcopy(saved["config"]))
    tensors = write_weights(folder, AutoModelForImageTextToText.from_config(config))
    tiny.write_files(folder, saved["config"], saved["files"], saved["more_tokens"])
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    chats = vision.answers(model, partial(vision.inputs_of, processor), case["exact"])
    recipe = None
    if name == "qwen4_exp":
        # The converter wants a config that states all its defaults, as published ones do.
        config.architectures = ["Qwen4ExpForConditionalGeneration"]
        config.save_pretrained(folder)
        recipe, tensors = convert(folder, tensors)
    save(f"vision/{name}", saved | {"tensors": tensors, "gguf": recipe, "chats": chats})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case, make in (dict.fromkeys(DECODERS, decoder) | dict.fromkeys(VIEWERS, viewer)).items():
        if case in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                make(case, Path(scratch))
