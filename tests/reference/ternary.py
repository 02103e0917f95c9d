"""Expected logits of tiny folded ternary models, which llama.cpp gives for their unfolded F32 twins.

A matrix is three levels times a scale for each 256 weights, so that every ternary type holds it exactly.
"""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoConfig

import conversion
import tiny
from cases import EXPERTS, QWEN3_5
from common import random_below, save
from models import POSITIONS, TOKENS, kept, write_folder

BLOCK = 128
FOLDED = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down)(_exps)?))\.weight"
)
WIDE = tiny.DECODER | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25}
CASES: dict[str, dict[str, Any]] = {
    "qwen35": WIDE | QWEN3_5 | HEADS | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3moe": WIDE | EXPERTS | {"model_type": "qwen3_moe", "moe_intermediate_size": 256},
}


def ternary(name: str, shape: list[int]) -> NDArray[Any]:
    count = int(np.prod(shape))
    scales = (1 + random_below(f"{name} scales", count // 256, 4)) / 32
    return ((random_below(name, count, 3) - 1).reshape(-1, 256) * scales[:, None]).reshape(shape)


def unfolded(stored: NDArray[Any], signs: NDArray[Any]) -> NDArray[Any]:
    hadamard = np.array([[(-1) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)])
    rows: NDArray[Any] = (stored.reshape(-1, BLOCK) @ hadamard / np.sqrt(BLOCK)).reshape(stored.shape) * signs
    return rows


def tiny_model(name: str, fields: dict[str, Any], folder: Path) -> None:
    config, tensors = AutoConfig.for_model(**copy.deepcopy(fields)), write_folder(folder, fields)
    conversion.name_tensors(tensors, name, config)
    metadata, twin, is_tied = conversion.metadata(config, name), conversion.converted(tensors), name == "qwen35"
    shapes = {own: list(values.shape) for own, values in twin.items() if FOLDED.fullmatch(own)}
    widths = sorted({shape[-1] for shape in shapes.values()})
    signs = {width: 2 * random_below(f"signs {width}", width, 2) - 1 if is_tied else np.ones(width) for width in widths}
    for own, shape in shapes.items():
        values = unfolded(ternary(own, shape), signs[shape[-1]])
        if "ssm_out" in own:
            # The folded matrix has each key head's value heads side by side, and its twin has them spread out.
            values = values.reshape(shape[0], config.linear_num_key_heads, -1, config.linear_value_head_dim).swapaxes(
                1, 2
            )
        twin[own] = values.reshape(shape).astype(np.float32)
    rows = kept(tiny.llama_cpp_logits(metadata, twin, TOKENS)[POSITIONS])

    keys: dict[str, Any] = {
        "version": 2 if is_tied else 1,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if is_tied else "identity",
        "weight_names": [own for own in shapes if own != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
    }
    if is_tied:
        keys |= {"tied_output": True, "gdn_v_grouped": True, "sign_widths": widths}
        keys["sign_values"] = np.concatenate(list(signs.values())).tolist()
    metadata |= {f"prism.hadamard.{key}": value for key, value in keys.items()}
    others = [each for each in tensors if (each.get("gguf") or each["pieces"][0][0]) not in shapes]
    save(
        f"folded/{name}",
        {"config": fields, "tensors": others, "gguf": {"metadata": metadata}, "ternary": shapes, "rows": rows},
    )


if __name__ == "__main__":
    for name, fields in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            tiny_model(name, fields, Path(folder))
