"""Tiny checkpoints of Muse Glimmer and GLM-4.6V, with the GGUF and mmproj files that llama.cpp's converter writes.

converter.py says what this needs. Arguments name the only cases to make. Run steady.py for the mixture afterwards.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import conversion
import tiny
import vision
from cases import SCALED_EXPERTS, Config
from common import random_below, save
from converter import recipe_of
from models import kept, rows_of
from vision import COLOURS, TEXT, TOWER
from vision_folders import centre_scales

PATCHING = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
# The converter leaves out the processors' limits, which are tiny here.
MMPROJ_LIMITS = {"clip.vision.image_min_pixels": 256, "clip.vision.image_max_pixels": 4096}

GLIMMER_TEXT: Config = {
    "model_type": "muse_glimmer_text",
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "layer_rope_theta": [TEXT["rope_theta"], 0],
    "qk_scale_factor": 1.25,
    "output_multiplier": 0.7,
    "final_logit_softcapping": 8.0,
}
# With five layers, the fourth and the last have full attention. The windows' side is not a multiple of a token's.
GLIMMER_TOWER = TOWER | {"num_hidden_layers": 5, "patch_size": 4, "pos_emb_height": 5, "pos_emb_width": 5}
GLIMMER: dict[str, Any] = {
    "config": {
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "text_config": TEXT | GLIMMER_TEXT,
        "vision_config": GLIMMER_TOWER | {"layer_norm_eps": 0.02},
        "out_hidden_size": 256,
        "projector_hidden_size": 128,
        "image_token_id": 260,
        "video_token_id": 263,
    },
    "processor": COLOURS | PATCHING | {"image_processor_type": "MuseGlimmerImageProcessor", "max_image_tokens": 64},
    "tokens": ["<|patch|>", "<|image_start|>", "<|image_end|>", "<|video|>"],
    "marker": "<|patch|>",
    "exact": [56, 40],
}
GLIMMER_KERNEL = "model.vision_tower.patch_embedder.patch_embedding.weight"

GLM_ROPE = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5, "rope_theta": 500.0}
GLM_TEXT = TEXT | {"num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": True}
GLM_TEXT |= {"rope_parameters": GLM_ROPE, "rope_theta": GLM_ROPE["rope_theta"]}
GLM_TOWER = {"depth": 2, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 96, "intermediate_size": 128}
GLM_TOWER |= {"image_size": 24, "patch_size": 4}
GLM_PROCESSOR = {"image_processor_type": "Glm46VImageProcessor", "size": {"shortest_edge": 512, "longest_edge": 8192}}


def glm(architecture: str, text: Config) -> dict[str, Any]:
    ids = {"image_token_id": 260, "image_start_token_id": 261, "image_end_token_id": 262, "video_token_id": 263}
    parts = {"text_config": text, "vision_config": GLM_TOWER | {"rms_norm_eps": 0.02}}
    return {
        "config": {"architectures": [architecture]} | ids | parts,
        "processor": COLOURS | PATCHING | GLM_PROCESSOR,
        "tokens": ["<|image|>", "<|begin_of_image|>", "<|end_of_image|>", "<|video|>"],
        "marker": "<|begin_of_image|><|image|><|end_of_image|>",
        "exact": [56, 40],
    }


CASES = {
    "muse_glimmer": GLIMMER,
    "glm4v": glm("Glm4vForConditionalGeneration", GLM_TEXT),
    "glm4v_moe": glm(
        "Glm4vMoeForConditionalGeneration",
        GLM_TEXT | SCALED_EXPERTS | {"n_routed_experts": 5, "n_group": 1, "topk_group": 1},
    ),
}


def write_checkpoint(folder: Path, saved: dict[str, Any]) -> tuple[tiny.Tensors, Any]:
    """Returns the tensors and the model."""
    tensors = vision.write_checkpoint(folder, saved)
    centre_scales(tensors)
    is_glimmer = saved["config"]["model_type"] == "muse_glimmer"
    for tensor in tensors:
        if is_glimmer and tensor["name"].endswith("layernorm.weight"):
            tensor["offset"] = 1
        # With no QK norms, attention would be sharp enough to magnify every rounding.
        if not is_glimmer and tensor["name"].endswith(("q_proj.weight", "qkv.weight")):
            tensor["shrink"] = 2
        if tensor["name"].endswith("downsample.weight"):
            tensor["shrink"] = 16
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return tensors, model


def token_counts(image_processor: Any) -> list[list[int]]:
    """Widths and heights, each with the tokens of such an image. For a square, two grids can fit equally well."""
    squares = [[side, side] for side in range(1, 80, 3)]
    others = (1 + random_below("sizes", 80, 120)).reshape(-1, 2).tolist()
    return [
        [width, height, image_processor.get_number_of_image_patches(height, width, {}) // PATCHING["merge_size"] ** 2]
        for width, height in squares + others
    ]


def glimmer_recipe(folder: Path, tensors: tiny.Tensors) -> dict[str, Any]:
    """The converter sums the frames of the patch kernel, which hides where weights go. So it is shown one frame."""
    config = AutoConfig.from_pretrained(folder)
    frames, config.vision_config.patch_temporal = config.vision_config.patch_temporal, 1
    config.save_pretrained(folder)
    kernel = next(tensor for tensor in tensors if tensor["name"] == GLIMMER_KERNEL)
    rows, columns = kernel["shape"]
    kernel["shape"] = [rows, columns // frames]
    recipe = recipe_of(folder, tensors, {}, has_projector=True)

    ((name, shape, *_),) = kernel["pieces"]
    kernel["shape"] = [rows, columns]
    kernel["pieces"] = [
        conversion.piece(name, frame, shape) for frame in np.split(conversion.places(kernel), frames, 1)
    ]
    return recipe


def tiny_model(name: str, folder: Path) -> None:
    case = CASES[name]
    saved = vision.describe_checkpoint(name, case)
    tensors, model = write_checkpoint(folder, saved)
    processor = AutoProcessor.from_pretrained(folder)
    chats = vision.answers(model, partial(vision.inputs_of, processor), case["exact"])
    if name == "muse_glimmer":
        recipe = glimmer_recipe(folder, tensors)
    else:
        recipe = recipe_of(folder, tensors, {}, has_projector=True)
    recipe["projector"] |= MMPROJ_LIMITS
    expected = {"chats": chats, "token_counts": token_counts(processor.image_processor)}
    save(f"vision/{name}", saved | {"tensors": tensors, "gguf": recipe} | expected)


def glimmer_decoder(folder: Path) -> None:
    """Muse Glimmer without its tower, for the tests of text models."""
    text = tiny.DECODER | GLIMMER_TEXT
    saved = vision.describe_checkpoint("muse_glimmer", GLIMMER)
    # The reference tokens include those that stand for images in the vision model.
    saved["config"] |= {"text_config": text, "image_token_id": 300, "video_token_id": 301}
    tensors, model = write_checkpoint(folder, saved)
    rows = kept(rows_of(model))
    tensors = [tensor for tensor in tensors if ".vision_" not in tensor["name"]]
    recipe = recipe_of(folder, tensors, {})
    save("models/muse_glimmer_text", {"config": text, "tensors": tensors, "gguf": recipe, "rows": rows})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    makers = {name: partial(tiny_model, name) for name in CASES} | {"muse_glimmer_text": glimmer_decoder}
    for name in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as scratch:
            makers[name](Path(scratch))
