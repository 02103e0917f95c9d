"""Tiny checkpoints of Mistral Small 4 and Kimi K2.5, with the GGUF files that llama.cpp's converter makes of them.

converter.py says what this needs. Arguments name the only cases to make.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
import vision
from cases import DEEPSEEK, LATENT, YARN, Config
from common import save
from converter import recipe_of
from models import kept, logits_of, write_folder

ONE_GROUP = {"n_group": 1, "topk_group": 1}
MISTRAL4_ROPE = YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
MISTRAL4 = LATENT | ONE_GROUP | {"first_k_dense_replace": 0, "rope_theta": ..., "rope_parameters": MISTRAL4_ROPE}

# Moonshot's files and transformers spell the same settings differently. The checkpoint has both.
KIMI_TOWER = vision.TOWER | {f"vt_{key}": value for key, value in vision.TOWER.items()}
KIMI_TOWER |= {f"{start}pos_emb_{side}": 6 for start in ("", "init_") for side in ("height", "width")}
KIMI_TOWER |= {"patch_size": 4, "merge_kernel_size": [2, 2], "merge_type": "sd2_tpool", "projector_ln_eps": 1e-5}
MOONSHOT_PROCESSOR = {"in_patch_limit": 256, "patch_limit_on_one_side": 64, "merge_kernel_size": 2, "patch_size": 4}
KIMI_PROCESSOR = vision.COLOURS | {"max_patches": 256, "size": {"max_height": 64, "max_width": 64}, "patch_size": 4}
KIMI_PROCESSOR |= {"media_proc_cfg": vision.COLOURS | MOONSHOT_PROCESSOR | {"fixed_output_tokens": None}}
# transformers reads Moonshot's names, and saves others.
MOONSHOT_NAMES = {"model.blocks": "model.layers", "model.mm_": "mm_", "encoder.patch_embed": "patch_embed"}


def stated(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not ...}


def mistral4(folder: Path) -> None:
    config = stated({"model_type": "mistral4"} | tiny.DECODER | MISTRAL4)
    tensors = write_folder(folder, config, is_original=False)
    _, rows = logits_of(folder)
    # The converter knows it only as the decoder of Mistral 3.
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Mistral3ForConditionalGeneration"]}))
    recipe = recipe_of(folder, tensors, {})
    save("models/mistral4", {"config": config, "tensors": tensors, "gguf": recipe, "rows": kept(rows)})


def kimi_k25(folder: Path) -> None:
    text = stated(vision.TEXT | DEEPSEEK | ONE_GROUP | {"model_type": "kimi_k2", "scoring_func": "sigmoid"})
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text, "vision_config": KIMI_TOWER}
    config |= {"projection_hidden_size": 64, "image_token_id": 260, "video_token_id": 263, "tie_word_embeddings": False}
    case: dict[str, Any] = {
        "config": config,
        "processor": KIMI_PROCESSOR,
        "tokens": ["<|media_pad|>", "<|media_begin|>", "<|media_end|>", "<|kimi_k25_video_placeholder|>"],
        "marker": "<|media_begin|><|media_pad|><|media_end|>",
    }
    saved = vision.describe_checkpoint("kimi_k25", case)
    tensors = vision.write_checkpoint(folder, saved)
    for tensor in tensors:
        for theirs, published in MOONSHOT_NAMES.items():
            tensor["name"] = tensor["name"].replace(theirs, published)
        if "q_b_proj" in tensor["name"] or "down_proj" in tensor["name"]:
            # At full size these magnify rounding so much that it would hide a fault in the quantized tower.
            tensor["shrink"] = 2
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    chats = vision.answers(model, partial(vision.inputs_of, AutoProcessor.from_pretrained(folder)), [54, 37])
    recipe = recipe_of(folder, tensors, {}, has_projector=True)
    save("vision/kimi_k25", saved | {"tensors": tensors, "gguf": recipe, "chats": chats})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for make in (mistral4, kimi_k25):
        if make.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                make(Path(scratch))
