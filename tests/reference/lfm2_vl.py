"""A tiny LFM2-VL, with transformers' prompts and logits, and what llama.cpp's converter makes of it.

converter.py says what this needs.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
import vision
from common import save
from converter import recipe_of
from hybrids import LFM2
from vision import COLOURS, TEXT, TOWER

# The converter knows only patches of 16 pixels, and a token has four.
TOKEN_PIXELS = 32 * 32
MIN_TOKENS, MAX_TOKENS = 3, 16
WIDTH = {"block_auto_adjust_ff_dim": False, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
DECODER = {key: value for key, value in (TEXT | LFM2 | WIDTH).items() if value is not ...}
CASE: dict[str, Any] = {
    "config": {
        "architectures": ["Lfm2VlForConditionalGeneration"],
        "text_config": DECODER | {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"]},
        "vision_config": TOWER
        | {"model_type": "siglip2_vision_model", "patch_size": 16, "num_patches": 64, "vision_use_head": False},
        "projector_hidden_size": 128,
        "image_token_id": 260,
    },
    "processor": COLOURS
    | {"image_processor_type": "Lfm2VlImageProcessor", "resample": 3, "tile_size": 64, "max_tiles": 6}
    | {"min_image_tokens": MIN_TOKENS, "max_image_tokens": MAX_TOKENS, "max_pixels_tolerance": 1.5},
    "tokens": ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"],
    "marker": "<image>",
}
# A size that the processor leaves. The 8 by 8 position embeddings shrink along one side of it and grow along the other.
EXACT = [96, 160]


def describe(folder: Path) -> dict[str, Any]:
    saved = vision.describe_checkpoint("lfm2_vl", CASE)
    tensors = vision.write_checkpoint(folder, saved)
    # transformers reads the published names of the tower's tensors, but saves others.
    for tensor in tensors:
        tensor["name"] = tensor["name"].replace("vision_tower.", "vision_tower.vision_model.")
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    chats = vision.answers(model, partial(vision.inputs_of, processor), EXACT)
    recipe = recipe_of(folder, tensors, {}, has_projector=True)
    # The converter leaves out the limits on an image's tokens, which are tiny here.
    recipe["projector"]["clip.vision.image_min_pixels"] = MIN_TOKENS * TOKEN_PIXELS
    recipe["projector"]["clip.vision.image_max_pixels"] = MAX_TOKENS * TOKEN_PIXELS
    return saved | {"tensors": tensors, "gguf": recipe, "chats": chats}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        save("vision/lfm2_vl", describe(Path(scratch)))
