"""Expected prompts and logits of tiny models that see and hear, from transformers."""

import copy
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import save_file
from timm.models._efficientnet_builder import decode_arch_def

import tiny
from common import random_below, rounded, save
from vision import COLOURS, KEPT_LOGITS, QWEN_IDS, QWEN_PROCESSOR, QWEN_TOKENS, QWEN_TOWER, TEXT, TOWER, noise

Chat = list[tuple[str, list[Any]]]

RATE = 16_000
NOTE = 800
BANDS = 24

MOBILENET = [
    ["er_r1_k3_s2_e2_c16", "er_r1_k3_s1_e2_c16"],
    ["uir_r1_a3_k5_s2_e2_c32", "mqa_r1_k3_h2_v2_s1_d32_c32", "uir_r1_a5_k0_s1_e2_c32"],
    ["uir_r1_a5_k5_s2_e2_c32", "mqa_r1_k3_h3_s1_d32_c32", "uir_r1_a0_k0_s1_e2_c32"],
]
GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "boa_token": "<start_of_audio>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
    "eoa_token": "<end_of_audio>",
    "audio_token": "<audio_soft_token>",
}
OMNI_TOKENS = dict(
    zip(["image_token", "vision_bos_token", "vision_eos_token", "video_token"], QWEN_TOKENS, strict=True)
) | {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
OMNI_IDS = QWEN_IDS | {"audio_token_id": 264, "audio_start_token_id": 265, "audio_end_token_id": 266}

# `exact` is a size that is not resized, and `long` is the samples of a recording that reaches the model's limits.
CASES: dict[str, dict[str, Any]] = {
    "gemma3n": {
        "class": "Gemma3nForConditionalGeneration",
        "config": {
            "text_config": TEXT
            | {"model_type": "gemma3n_text", "vocab_size": 267, "vocab_size_per_layer_input": 262}
            | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "intermediate_size": [96, 64, 96, 64, 64]}
            | {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]}
            | {"activation_sparsity_pattern": [0.95, 0.3, 0.0, 0.0, 0.0], "sliding_window": 21, "laurel_rank": 8}
            | {"hidden_size_per_layer_input": 32, "altup_num_inputs": 3, "final_logit_softcapping": 8.0}
            | {"rope_local_base_freq": 300.0, "tie_word_embeddings": True},
            "vision_config": {"vocab_offset": 262, "vocab_size": 2, "rms_norm_eps": 0.01}
            | {"model_args": {"block_args": decode_arch_def(MOBILENET), "stem_size": 8, "msfa_output_resolution": 4}},
            "audio_config": {"vocab_offset": 264, "vocab_size": 3, "input_feat_size": BANDS, "hidden_size": 64}
            | {"conf_num_attention_heads": 2, "conf_num_hidden_layers": 2, "sscp_conv_channel_size": [8, 16]}
            | {"conf_attention_logit_cap": 3.0, "conf_attention_chunk_size": 4, "conf_attention_context_left": 5},
            "vision_soft_tokens_per_image": 16,
        }
        | {f"{name}_id": at for at, name in enumerate(GEMMA_TOKENS, 260)},
        "processor": {
            "image_processor": COLOURS
            | {"image_processor_type": "SiglipImageProcessor", "size": {"height": 60, "width": 60}, "resample": 2},
            "feature_extractor": {"feature_extractor_type": "Gemma3nAudioFeatureExtractor", "feature_size": BANDS},
            "image_seq_length": 16,
        },
        "tokens": GEMMA_TOKENS,
        "markers": ["<image_soft_token>", "<audio_soft_token>"],
        "exact": [60, 60],
        "long": 30 * RATE,
    },
    "phi4_multimodal": {
        "class": "Phi4MultimodalForCausalLM",
        "config": TEXT
        | {"num_attention_heads": 3, "num_key_value_heads": 1, "partial_rotary_factor": 0.75}
        | {"bos_token_id": 256, "eos_token_id": 258}
        | {
            "vision_config": TOWER
            | {"num_hidden_layers": 3, "image_size": 32, "crop_size": 32, "patch_size": 4, "image_token_id": 260},
            "audio_config": {"hidden_size": 64, "intermediate_size": 96, "num_blocks": 2, "num_attention_heads": 2}
            | {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64, "nemo_conv_channels": 16}
            | {"input_size": BANDS, "bias_max_distance": 9, "audio_token_id": 261},
        },
        "processor": {
            "image_processor": COLOURS
            | {"image_processor_type": "Phi4MultimodalImageProcessor", "size": {"height": 32, "width": 32}}
            | {"patch_size": 4, "dynamic_hd": 6},
            "audio_processor": {"feature_extractor_type": "Phi4MultimodalFeatureExtractor", "feature_size": BANDS},
        },
        "tokens": {"image_token": "<|image|>", "audio_token": "<|audio|>"},
        "markers": ["<|image|>", "<|audio|>"],
        "exact": [64, 43],
        "long": 41 * RATE,
    },
    "qwen3_omni_moe": {
        "class": "Qwen3OmniMoeForConditionalGeneration",
        "config": {
            "enable_audio_output": False,
            "thinker_config": OMNI_IDS
            | {
                "text_config": TEXT
                | {"model_type": "qwen3_omni_moe_text", "num_hidden_layers": 3, "norm_topk_prob": True}
                | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
                | {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}},
                "vision_config": QWEN_TOWER
                | {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 96}
                | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
                "audio_config": {"d_model": 64, "encoder_ffn_dim": 96, "encoder_layers": 2, "output_dim": 96}
                | {"encoder_attention_heads": 2, "num_mel_bins": BANDS, "downsample_hidden_size": 16}
                | {"n_window": 50, "n_window_infer": 200},
            },
        },
        "processor": {
            "image_processor": QWEN_PROCESSOR,
            "video_processor": {"video_processor_type": "Qwen2VLVideoProcessor"},
            "feature_extractor": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": BANDS},
        },
        "tokens": OMNI_TOKENS,
        "markers": ["<|vision_start|><|image_pad|><|vision_end|>", "<|audio_start|><|audio_pad|><|audio_end|>"],
        "exact": [56, 40],
        "long": 31 * RATE + 77,
    },
}

# Microsoft's names for parts of transformers' names.
PHI4_ORIGINAL = {
    "in.gate_up_proj": "in.net.0.linear",
    "out.gate_up_proj": "out.net.0.linear",
    "in.down_proj": "in.net.2",
    "out.down_proj": "out.net.2",
    "img_projection_up": "img_projection.0",
    "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN",
    "sub_img_feature_extensor": "sub_GN",
    "up_proj_for_speech": "audio_projection.speech.0",
    "down_proj_for_speech": "audio_projection.speech.2",
    "up_proj_for_vision_speech": "audio_projection.vision.0",
    "down_proj_for_vision_speech": "audio_projection.vision.2",
}
PHI4_LORAS = {"vision": {"r": 4, "lora_alpha": 2}, "speech": {"r": 8, "lora_alpha": 2}}
TEXT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + ':' + message.content + '<|im_end|>' }}"
    "{% endfor %}<|im_start|>"
)

# These endings get other sizes than their shapes give, so that each matters and none drowns the rest.
SHRINKS = {"bn.weight": 0.25, "bn1.weight": 0.25, "bn2.weight": 0.25, "gamma": 0.5, "global_mean": 1 / 64}
SHRINKS |= {"per_dim_scale": 0.25, "correct_output_scale": 0.25, "prediction_coefs.weight": 4, "q_norm.weight": 4}


def sound(tune: str, count: int) -> NDArray[np.float32]:
    """Sawtooth notes over a hiss, in 16 bits."""
    at = np.arange(count)
    notes = random_below(tune, count // NOTE + 1, 4096)[at // NOTE]
    levels = (at * (1 + notes % 64) % 256 - 128) * (notes // 64) + random_below("hiss", count, 256) - 128
    return (levels / 32768).astype(np.float32)


def recording(tune: str, count: int) -> dict[str, Any]:
    return {"tune": tune, "samples": count}


def chats_for(case: dict[str, Any]) -> dict[str, Chat]:
    """A processor pads a chat's recordings to one length, which changes them, so here they have one length."""
    first, second = recording("first", 37_123), recording("second", 37_123)
    chats: dict[str, Chat] = {
        "text": [("user", ["Nothing to see or to hear."])],
        "sound": [("user", [first, "What is it?"])],
        "short": [("user", ["And ", recording("short", 1500)])],
        "long": [("user", [recording("long", case["long"])])],
        "two sounds": [("user", ["This ", first]), ("assistant", ["Yes."]), ("user", [second, "?"])],
    }
    if "exact" in case:
        chats["image"] = [("user", [case["exact"], "As it is."])]
        chats["both"] = [("user", [first, " and ", case["exact"], "?"])]
        chats["resized"] = [("user", ["This ", [37, 150], " or ", [200, 171], "?"])]
    return chats


def template(image: str, audio: str) -> str:
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}:{% for part in message.content %}"
        f"{{{{ {{'image': '{image}', 'audio': '{audio}'}}.get(part.type, part.text) }}}}"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>"
    )


def inputs_of(processor: Any, chat: Chat) -> Any:
    def part(item: Any) -> dict[str, Any]:
        if isinstance(item, dict):
            return {"type": "audio", "audio": sound(item["tune"], item["samples"])}
        return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": noise(*item)}

    messages = [{"role": role, "content": [part(item) for item in parts]} for role, parts in chat]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def describe(name: str, shape: list[int]) -> dict[str, Any]:
    shrink = next((own for ending, own in SHRINKS.items() if name.endswith(ending)), 1)
    if len(shape) > 2 and name.endswith("weight"):
        shrink = 2 ** ((math.prod(shape[1:]).bit_length() - 1) // 2 - (shape[-1].bit_length() - 1) // 2)
    return {"name": name, "shape": shape} | ({} if shrink == 1 else {"shrink": shrink})


def written(
    folder: Path, kind: Any, config: dict[str, Any], files: dict[str, Any], tokens: list[str]
) -> tuple[Any, tiny.Tensors]:
    """Saves a model, and loads it again."""
    # timm writes what cannot be saved into the config that it is given.
    used, kept = (transformers.AutoConfig.for_model(**copy.deepcopy(config)) for _ in range(2))
    blank = kind(used)
    blank.config = kept
    tensors = [
        describe(each["name"], each["shape"]) for each in tiny.write_folder(folder, blank, config, files, tokens)
    ]
    save_file({each["name"]: tiny.stored(each) for each in tensors}, folder / "model.safetensors")
    return kind.from_pretrained(folder, attn_implementation="eager"), tensors


def answered(model: Any, inputs: Any) -> dict[str, Any]:
    output = model.generate(
        **inputs, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ids, logits = output.sequences[0].tolist(), [rounded(row[0, KEPT_LOGITS]) for row in output.logits]
    return {"prompt": ids[: -len(logits)], "answer": ids[-len(logits) :], "logits": logits}


def count_for_small_crops(images: Any) -> None:
    """Phi 4's processor counts the small copy's tokens as if it had 16 lines, whatever its size."""
    count = images._get_num_image_tokens
    images._get_num_image_tokens = lambda mask, side: count(mask, side) - 16 * 17 + side // 2 * (side // 2 + 1)


def original_phi4_name(name: str) -> str:
    if name.startswith("model.layers") and name.endswith("proj.weight"):
        return name.replace(".weight", ".base_layer.weight")
    attention = {f"attn.{own}_proj": f"attn.linear_{own.replace('o', 'out')}" for own in "qkvo"}
    for part, original in (PHI4_ORIGINAL | (attention if "audio_embed" in name else {})).items():
        name = name.replace(part, original)
    return name


def original_phi4(model: Any, processor: Any, converted: dict[str, Any]) -> None:
    """Transformers has no class for this layout, so the same weights go into its own, with a chat's LoRA merged."""
    tensors = {each["name"]: describe(original_phi4_name(each["name"]), each["shape"]) for each in converted["tensors"]}
    loras = {
        (name, sense): [
            describe(name.replace("weight", f"lora_{side}.{sense}.weight"), shape)
            for side, shape in (("B", [each["shape"][0], lora["r"]]), ("A", [lora["r"], each["shape"][1]]))
        ]
        for name, each in tensors.items()
        for sense, lora in PHI4_LORAS.items()
        if "base_layer" in each["name"]
    }
    chats = []
    for chat in converted["chats"]:
        sense = {"text": None, "sound": "speech", "image": "vision", "both": "vision"}.get(chat["name"], "")
        if sense == "":
            continue
        weights = {name: tiny.stored(each) for name, each in tensors.items()}
        for (name, own), (up, down) in loras.items():
            if own == sense:
                scale = PHI4_LORAS[own]["lora_alpha"] / PHI4_LORAS[own]["r"]
                weights[name] = weights[name] + scale * tiny.stored(up) @ tiny.stored(down)
        model.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
        chats.append(chat | answered(model, inputs_of(processor, chat["messages"])))
    config = converted["config"] | {f"{sense}_lora": lora for sense, lora in PHI4_LORAS.items()}
    config |= {"model_type": "phi4mm", "audio_processor": {"config": config.pop("audio_config")}}
    parts = converted["files"]["processor_config.json"]
    files = {
        "preprocessor_config.json": parts["image_processor"] | parts["audio_processor"],
        "chat_template.json": {"chat_template": TEXT_TEMPLATE},
    }
    saved = {"config": config, "files": files, "more_tokens": ["<|endoftext10|>", "<|endoftext11|>"]}
    every = [*tensors.values(), *(each for pair in loras.values() for each in pair)]
    save("hearing/phi4mm", saved | {"tensors": every, "chats": chats})


def qwen_vocabulary(folder: Path) -> dict[str, Any]:
    """Qwen 3 Omni is published with these files, and no tokenizer.json."""
    merges = ["Ġ t", "h e", "Ġt he", "' s", "1 2", "Ã ©", "Ċ Ċ", "Ġ Ġ"]
    tokens = tiny.byte_tokens() + [merge.replace(" ", "") for merge in merges]
    added = tiny.added_tokens(["<|endoftext|>", "<|audio_pad|>", "<plan>"], len(tokens))
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {each.pop("id"): each for each in added}}
    files = {
        "vocab.json": json.dumps({token: at for at, token in enumerate(tokens)}, ensure_ascii=False),
        "merges.txt": "\n".join(["#version: 0.2", *merges, ""]),
        "tokenizer_config.json": json.dumps(config),
    }
    folder.mkdir()
    for name, contents in files.items():
        (folder / name).write_text(contents, encoding="utf-8")
    text = "He's at the cafe\u0301, 1212 then\n\n   there<|audio_pad|> <plan>声"
    return {"files": files, "text": text, "tokens": transformers.AutoTokenizer.from_pretrained(folder).encode(text)}


def tiny_model(name: str, case: dict[str, Any], folder: Path) -> None:
    config, tokens = {"model_type": name} | case["config"], list(case["tokens"].values())
    files = {
        "processor_config.json": case["processor"],
        "tokenizer_config.json": {"extra_special_tokens": case["tokens"]},
        "chat_template.json": {"chat_template": template(*case["markers"])},
    }
    model, tensors = written(folder, getattr(transformers, case["class"]), config, files, tokens)
    model, processor = getattr(model, "thinker", model), transformers.AutoProcessor.from_pretrained(folder)
    if name == "phi4_multimodal":
        count_for_small_crops(processor.image_processor)
        processor.chat_template = template(*case["markers"])
    chats = [
        {"name": title, "messages": chat} | answered(model, inputs_of(processor, chat))
        for title, chat in chats_for(case).items()
    ]
    saved = {"config": config, "files": files, "more_tokens": tokens, "tensors": tensors, "chats": chats}
    if name == "qwen3_omni_moe":
        saved["vocabulary"] = qwen_vocabulary(folder / "vocabulary")
    save(f"hearing/{name}", saved)
    if name == "phi4_multimodal":
        original_phi4(model, processor, saved)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            tiny_model(name, case, Path(folder))
