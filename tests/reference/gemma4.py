"""Tiny checkpoints of Gemma 4, with what transformers computes and what llama.cpp's converter writes, and a vocabulary.

converter.py says what this needs. Arguments name the only cases to make. Run `steady.py gemma4_text` afterwards.
"""

import copy
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers.models.gemma4_unified import modeling_gemma4_unified

import tiny
from adapters import ALL, save_named
from cases import Config
from common import EXPECTED, save
from converter import recipe_of
from hearing import BANDS, RATE, Chat, answered, chats_for, describe, inputs_of, template
from models import kept, rows_of
from text import llama_cpp_ids

ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 750000.0},
}
DECODER: Config = {key: value for key, value in tiny.DECODER.items() if key != "rope_theta"} | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": ROPES,
    "sliding_window": 21,
    "global_head_dim": 64,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 8.0,
    "tie_word_embeddings": True,
}
VALUES_FROM_KEYS: Config = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MIXTURE: Config = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}

TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
TOKEN_IDS = {"image_token_id": 260, "audio_token_id": 263, "video_token_id": 266}
VOCABULARY = {"vocab_size": 267, "pad_token_id": 0}
# 70 tokens, the fewest that transformers allows, of 3 by 3 patches.
IMAGES = {"patch_size": 2, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
# The towers keep the published values of the settings that an mmproj file has no key for.
MULTIMODAL: dict[str, dict[str, Any]] = {
    "gemma4": {
        "class": "Gemma4ForConditionalGeneration",
        "text_config": DECODER
        | VOCABULARY
        | {"num_hidden_layers": 4, "layer_types": DECODER["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"intermediate_size": 64, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 267, "hidden_size_per_layer_input": 32},
        "vision_config": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2, "position_embedding_size": 256}
        | {"use_clipped_linears": True, "standardize": True},
        "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"subsampling_conv_channels": [BANDS, 8], "output_proj_dims": 64},
        "processor": {
            "image_processor": IMAGES | {"image_processor_type": "Gemma4ImageProcessor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": BANDS},
        },
        "long": 30 * RATE,
    },
    "gemma4_unified": {
        "class": "Gemma4UnifiedForConditionalGeneration",
        "text_config": DECODER
        | VOCABULARY
        | VALUES_FROM_KEYS
        | {"num_hidden_layers": 3, "layer_types": ["full_attention", *DECODER["layer_types"]]}
        # As in the published model, an image fits in the window.
        | {"use_bidirectional_attention": "vision", "sliding_window": 72},
        "vision_config": {"patch_size": 2, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 70},
        "audio_config": {"audio_embed_dim": 640},
        "processor": {
            "image_processor": IMAGES | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
            "video_processor": {"video_processor_type": "Gemma4UnifiedVideoProcessor"},
            "feature_extractor": {"feature_extractor_type": "Gemma4UnifiedAudioFeatureExtractor"},
        },
        "long": 31 * RATE + 77,
    },
}
UNRESIZED = [60, 42]

# These endings get other values than their shapes give, so that each matters and none drowns the rest.
ADJUSTMENTS: dict[str, dict[str, float]] = {
    "layer_scalar": {"offset": -1, "shrink": 4},
    "per_expert_scale": {"offset": -1, "shrink": 2},
    "router.scale": {"shrink": 1 / 32},
    "std_bias": {"shrink": 1 / 8},
    "std_scale": {"offset": -1},
    "ln1.weight": {"offset": -1, "shrink": 0.5},
    "ln2.weight": {"offset": -1, "shrink": 0.5},
}


def described(name: str, shape: list[int]) -> dict[str, Any]:
    if name.endswith(("put_min", "put_max")):
        # A bound gets the right sign, and a size between 1 and 2 that some activations pass.
        value = float(tiny.weights(name, [1])[0]) or 1.0
        sign = math.copysign(1, value) * (1 if name.endswith("max") else -1)
        return {"name": name, "shape": [1], "shrink": sign * 2.0 ** math.floor(math.log2(abs(value)))}
    return describe(name, shape) | next((own for ending, own in ADJUSTMENTS.items() if name.endswith(ending)), {})


def written(folder: Path, config: Config, files: dict[str, Any], tokens: list[str]) -> tuple[Any, tiny.Tensors]:
    """Saves a model, and loads it again. Unlike the earlier Gemmas', its norms are stored as they are used."""
    maker = getattr(transformers, config["architectures"][0])
    blank = maker(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    blank.save_pretrained(folder)
    tiny.write_files(folder, config, files, tokens)
    shapes = {name: list(values.shape) for name, values in load_file(folder / "model.safetensors").items()}
    tensors = [described(name, shape) for name, shape in shapes.items()]
    weights = {each["name"]: np.reshape(tiny.stored(each), shapes[each["name"]]) for each in tensors}
    save_file(weights, folder / "model.safetensors")
    return maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager"), tensors


def mixture(name: str, folder: Path) -> None:
    config = DECODER | VALUES_FROM_KEYS | MIXTURE
    # The converter drops the embeddings that have no token.
    model, tensors = written(folder, config, {}, ["<unused0>", "<unused1>", "<unused2>"])
    rows = kept(rows_of(model))
    save(f"models/{name}", {"config": config, "gguf": recipe_of(folder, tensors, {}), "tensors": tensors, "rows": rows})


def answers(model: Any, folder: Path, chats: dict[str, Chat]) -> list[dict[str, Any]]:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    # The model reads a placeholder as padding, even one that it has written itself.
    model.generation_config.suppress_tokens = list(TOKEN_IDS.values())
    return [
        {"name": title, "messages": chat} | answered(model, inputs_of(processor, chat)) for title, chat in chats.items()
    ]


def lora(model: Any, folder: Path, chats: dict[str, Chat]) -> None:
    """An adapter of some layers of each part: the towers, the layers that share a KV cache, and those before them."""
    targets = r".*(language_model.*(q_proj|v_proj|up_proj|per_layer_projection)|tower.*q_proj\.linear)"
    blank = get_peft_model(copy.deepcopy(model), LoraConfig(**ALL | {"target_modules": targets}))
    config, tensors = save_named(blank, folder / "adapter", "gemma4/:")
    adapted = answers(PeftModel.from_pretrained(copy.deepcopy(model), folder / "adapter"), folder, chats)
    saved = {"group": "hearing", "base": "gemma4", "configs": {"": config}, "tensors": tensors, "chats": adapted}
    save("adapters/gemma4", saved)


def multimodal(name: str, folder: Path) -> None:
    case, tokens = MULTIMODAL[name], list(TOKENS.values())
    config = {"model_type": name, "architectures": [case["class"]]} | TOKEN_IDS
    config |= {key: value for key, value in case.items() if key.endswith("_config")}
    files = {
        "processor_config.json": case["processor"],
        "tokenizer_config.json": {"extra_special_tokens": TOKENS},
        "chat_template.json": {"chat_template": template("<|image|>", "<|audio|>")},
    }
    model, tensors = written(folder, config, files, tokens)
    chats = chats_for({"exact": UNRESIZED, "long": case["long"]})
    saved = {"config": config, "files": files, "more_tokens": tokens, "chats": answers(model, folder, chats)}
    saved["saved_config"] = json.loads(model.config.to_json_string())
    if name == "gemma4_unified":
        # This mask leaves the full-attention layers causal, as llama.cpp does. The model's forward pass does not.
        masks = modeling_gemma4_unified.create_masks_for_vision_model
        with mock.patch.object(modeling_gemma4_unified, "create_masks_for_generate", masks):
            saved["gguf_chats"] = answers(model, folder, {"both": chats["both"]})
    else:
        lora(model, folder, {"both": chats["both"]})
        # The converter takes the number of mel bins from this key, which transformers does not have.
        audio_config = case["audio_config"] | {"input_feat_size": BANDS}
        (folder / "config.json").write_text(json.dumps(config | {"audio_config": audio_config}))
    save(f"hearing/{name}", saved | {"gguf": recipe_of(folder, tensors, {}, has_projector=True), "tensors": tensors})


def vocabulary(name: str, _: Path) -> None:
    """text.py's SentencePiece vocabulary, with a merge for each way to make each piece, best first."""
    scored = json.loads((EXPECTED / "tokens.json").read_text())["sentencepiece"]["vocabulary"]
    tokens = scored["tokens"]
    cuts = [(token[:at], token[at:]) for token in tokens[259:] for at in range(1, len(token))]
    merges = [f"{left} {right}" for left, right in cuts if left in tokens and right in tokens]
    changes = {"model": "gemma4", "merges": merges, "bos_token_id": 1, "add_bos_token": False}
    save(name, {"changes": changes, "ids": llama_cpp_ids(scored | changes)})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    makers = {"gemma4_text": mixture, "gemma4_tokens": vocabulary} | dict.fromkeys(MULTIMODAL, multimodal)
    for name, make in makers.items():
        if name in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                make(name, Path(scratch))
