"""Expected prompts and logits, from transformers, of the tiny vision models that are not read from GGUF."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
import vision
from cases import EXPERTS, LLAMA3, YARN
from common import save
from vision import COLOURS, TEXT, TOWER

SQUARE = {"height": 16, "width": 16}
SMALL_TOWER = TOWER | {"image_size": 16, "patch_size": 4}
CLIP_PROCESSOR = COLOURS | {"size": {"shortest_edge": 16}, "crop_size": SQUARE}
LLAVA: dict[str, Any] = {
    "config": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": SMALL_TOWER | {"model_type": "clip_vision_model", "num_hidden_layers": 3},
        "image_token_index": 260,
    },
    "processor": CLIP_PROCESSOR | {"image_processor_type": "CLIPImageProcessor"},
    "wrapper": {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    "tokens": ["<image>"],
    "marker": "<image>",
    "exact": [27, 16],
}
CANVASES = {"image_grid_pinpoints": [[16, 16], [16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]}
MINISTRAL_ROPE = YARN | {"original_max_position_embeddings": 16, "factor": 64.0, "llama_4_scaling_beta": 0.3}
MINISTRAL_ROPE |= {"rope_theta": 750000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
LLAMA4_TEXT = {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "attention_chunk_size": 16, "floor_scale": 8}
LLAMA4_TEXT |= {"num_local_experts": 4, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
LLAMA4_TEXT |= {"intermediate_size": 64, "intermediate_size_mlp": 160}
QWEN3_VL = vision.CASES["qwen3_vl"]

# What follows a dash names a variant. `exact` is a size that the processor does not resize.
CASES: dict[str, dict[str, Any]] = {
    "llava": LLAVA,
    "llava-padded": LLAVA
    | {"processor": CLIP_PROCESSOR | {"image_processor_type": "LlavaImageProcessor", "do_pad": True}, "exact": [16, 9]},
    "llava_next": LLAVA
    | {
        "config": LLAVA["config"] | CANVASES | {"text_config": TEXT | {"model_type": "mistral"}},
        "processor": CLIP_PROCESSOR | CANVASES | {"image_processor_type": "LlavaNextImageProcessor"},
        "exact": [16, 16],
    },
    "idefics2": {
        "config": {
            "text_config": TEXT | {"model_type": "mistral"},
            "vision_config": TOWER | {"image_size": 28, "patch_size": 4},
            "perceiver_config": {"resampler_n_latents": 3, "resampler_depth": 2, "resampler_head_dim": 16}
            | {"resampler_n_heads": 4, "num_key_value_heads": 2},
            "image_token_id": 260,
        },
        "processor": COLOURS | {"size": {"shortest_edge": 10, "longest_edge": 28}, "do_image_splitting": True},
        "wrapper": {"image_seq_len": 3},
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>"],
        "marker": "<image>",
        "exact": [27, 22],
        "halved": "connector",
    },
    "mistral3": {
        "config": {
            "text_config": TEXT | {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE},
            "vision_config": TOWER | {"model_type": "pixtral", "image_size": 40, "patch_size": 4, "hidden_act": "silu"},
            "image_token_index": 260,
            "tie_word_embeddings": False,
        },
        "processor": COLOURS | {"size": {"longest_edge": 40}, "patch_size": 4},
        "wrapper": {"patch_size": 4, "spatial_merge_size": 2},
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "marker": "[IMG]",
        "exact": [40, 24],
    },
    "llama4": {
        "config": {
            "text_config": TEXT | LLAMA4_TEXT | {"model_type": "llama4_text", "rope_scaling": LLAMA3},
            "vision_config": SMALL_TOWER
            | {"intermediate_size": 256, "vision_output_dim": 128}
            | {"projector_input_dim": 128, "projector_output_dim": 128},
            "image_token_index": 260,
        },
        "processor": COLOURS | {"size": SQUARE, "max_patches": 6},
        "wrapper": {"patch_size": 4},
        "tokens": [
            f"<|{name}|>"
            for name in ["patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
        ],
        "marker": "<|image|>",
        "exact": [16, 11],
    },
    # As in the real model, the image's token has an embedding and no logit.
    "mllama": {
        "config": {
            "text_config": TEXT
            | {"model_type": "mllama_text_model", "vocab_size": 260, "rope_scaling": LLAMA3}
            | {"num_hidden_layers": 4, "cross_attention_layers": [1, 3], "num_attention_heads": 3}
            | {"num_key_value_heads": 1, "bos_token_id": 256, "eos_token_id": 258},
            "vision_config": {"hidden_size": 64, "intermediate_size": 96, "attention_heads": 2, "image_size": 16}
            | {"patch_size": 4, "num_hidden_layers": 3, "num_global_layers": 2}
            | {"intermediate_layers_indices": [0, 1], "vision_output_dim": 192},
            "image_token_index": 260,
        },
        "processor": COLOURS | {"size": SQUARE, "max_image_tiles": 4},
        "tokens": ["<|image|>", "<|python_tag|>"],
        "marker": "<|image|>",
        "template_start": "{{ bos_token }}",
        "exact": [27, 16],
    },
    "qwen3_vl_moe": QWEN3_VL
    | {
        "config": QWEN3_VL["config"]
        | {"text_config": QWEN3_VL["config"]["text_config"] | EXPERTS | {"model_type": "qwen3_vl_moe_text"}}
    },
}


def centre_scales(tensors: tiny.Tensors) -> None:
    """Gives values around one to the norms that are not named so."""
    for tensor in tensors:
        if ".ln_" in tensor["name"] and tensor["name"].endswith("weight"):
            tensor |= {"shrink": 4 / (1 << (tensor["shape"][0].bit_length() - 1) // 2), "offset": -1}


def tiny_model(name: str, case: dict[str, Any], folder: Path) -> None:
    saved = vision.describe_checkpoint(name.partition("-")[0], case)
    template = saved["files"]["chat_template.json"]
    template["chat_template"] = case.get("template_start", "") + template["chat_template"]
    tensors = vision.write_checkpoint(folder, saved)
    centre_scales(tensors)
    # A long chain of layers that each have a gain above one would magnify every rounding.
    for tensor in tensors:
        if case.get("halved") in tensor["name"].split(".") and tensor["name"].endswith("proj.weight"):
            tensor["shrink"] = 2
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    # Llama 4's processor gives BF16.
    chats = vision.answers(model, lambda chat: vision.inputs_of(processor, chat).to(torch.float32), case["exact"])
    save(f"vision/{name}", saved | {"tensors": tensors, "chats": chats})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            tiny_model(name, CASES[name], Path(folder))
