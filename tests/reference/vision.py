"""Expected prompts and logits of tiny vision models from transformers, and SmolVLM's reading of a drawn word."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import conversion
import tiny
from cases import QWEN3_5, SHARED_EXPERT
from common import IGNORE_LOG, random_below, rounded, save, write_gguf

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEPT_LOGITS = slice(None, None, 11)

TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
TEXT = tiny.DECODER | {"vocab_size": 272, "pad_token_id": 257}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IDS = {"image_token_id": 260, "vision_start_token_id": 261, "vision_end_token_id": 262, "video_token_id": 263}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4, "temporal_patch_size": 2, "spatial_merge_size": 2}
QWEN2_TEXT = TEXT | {"num_attention_heads": 3, "num_key_value_heads": 1} | QWEN_IDS
QWEN2_TEXT |= {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
QWEN_PROCESSOR = COLOURS | {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
QWEN_PROCESSOR |= {"min_pixels": 256, "max_pixels": 4096}
QWEN: dict[str, Any] = {
    "tokens": QWEN_TOKENS,
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "exact": [56, 40],
}


def qwen3_5(changes: dict[str, Any], architecture: str) -> dict[str, Any]:
    tower = QWEN_TOWER | {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 96}
    parts = {"text_config": TEXT | QWEN3_5 | changes, "vision_config": tower | {"num_position_embeddings": 36}}
    config = QWEN_IDS | parts | {"tie_word_embeddings": False}
    return QWEN | {"config": config, "processor": QWEN_PROCESSOR, "gguf": (architecture, "qwen3vl_merger")}


# `exact` is a size that the processor does not resize.
CASES: dict[str, dict[str, Any]] = {
    "idefics3": {
        "config": {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": TOWER | {"image_size": 32, "patch_size": 4},
            "scale_factor": 2,
            "image_token_id": 260,
            "pad_token_id": 257,
            "tie_word_embeddings": False,
        },
        "processor": COLOURS | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "wrapper": {"image_seq_len": 16},
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "marker": "<image>",
        "exact": [32, 32],
        "gguf": ("llama", "idefics3"),
    },
    "qwen2_vl": QWEN
    | {
        "config": QWEN2_TEXT | {"vision_config": QWEN_TOWER | {"embed_dim": 64, "hidden_size": 96, "mlp_ratio": 2}},
        "processor": QWEN_PROCESSOR,
        "gguf": ("qwen2vl", "qwen2vl_merger"),
    },
    "qwen2_5_vl": QWEN
    | {
        "config": QWEN2_TEXT
        | {
            "vision_config": QWEN_TOWER
            | {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 96}
            | {"window_size": 112, "fullatt_block_indexes": [1]}
        },
        "processor": QWEN_PROCESSOR | {"max_pixels": 20480},
        "exact": [128, 120],
        "gguf": ("qwen2vl", "qwen2.5vl_merger"),
    },
    "qwen3_vl": QWEN
    | {
        "config": QWEN_IDS
        | {
            "text_config": TEXT
            | {"model_type": "qwen3_vl_text", "num_hidden_layers": 3}
            | {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}},
            "vision_config": QWEN_TOWER
            | {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 96}
            | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]},
            "tie_word_embeddings": False,
        },
        "processor": QWEN_PROCESSOR,
        "gguf": ("qwen3vl", "qwen3vl_merger"),
    },
    "qwen3_5": qwen3_5({}, "qwen35"),
    "qwen3_5_moe": qwen3_5(SHARED_EXPERT, "qwen35moe"),
    "gemma3": {
        "config": {
            "text_config": TEXT | tiny.GEMMA | {"model_type": "gemma3_text"},
            "vision_config": TOWER | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": 260,
        },
        "processor": COLOURS | {"size": {"height": 32, "width": 32}},
        "wrapper": {"image_seq_length": 16},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "names": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "marker": "<start_of_image>",
        "exact": [32, 32],
        "gguf": ("gemma3", "gemma3"),
    },
}

# Each message is a role and its parts. An image is its width and height.
CHATS: list[list[tuple[str, list[Any]]]] = [
    [("user", ["No image here."])],
    [("user", [[60, 36], "What is it?"])],
    [("user", ["This ", [37, 150], " or ", [9, 7], "?"]), ("assistant", ["That."]), ("user", [[200, 171]])],
]

# Five rows of three cells for each letter, which the Rust test draws too.
LETTERS = {
    "H": "101101111101101",
    "O": "111101101101111",
    "T": "111010010010010",
    "E": "111100111100111",
    "L": "100100100100111",
}


def noise(width: int, height: int) -> Image.Image:
    """Noise shows the smallest difference between resampling filters."""
    values = random_below(f"{width}x{height}", 3 * width * height, 256)
    return Image.fromarray(values.astype(np.uint8).reshape(height, width, 3))


def template(marker: str) -> str:
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}:{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{marker}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>"
    )


def inputs_of(processor: Any, chat: list[tuple[str, list[Any]]], draw: Any = noise) -> Any:
    def part(item: Any) -> dict[str, Any]:
        return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": draw(*item)}

    messages = [{"role": role, "content": [part(item) for item in parts]} for role, parts in chat]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def name_for_projector(tensors: tiny.Tensors, vision: Any) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    for tensor in tensors:
        name = tensor["name"].replace("model.visual", "visual").replace("_weight", ".weight")
        name = name.replace(".vision_model", "") if "vision_tower" in name else name
        name = name.replace("vision_tower", "vision_tower.vision_model")
        words, places = name.split("."), conversion.places(tensor)
        tensor["gguf"] = names.get_name(name, [".weight", ".bias"])
        if "deepstack" in name:
            layer = vision.deepstack_visual_indexes[int(words[2])]
            tensor["gguf"] = f"v.deepstack.{layer}.{words[3].removeprefix('linear_')}.{words[4]}"
        elif "merger" in name:
            layer = {"linear_fc1": "mm.0", "0": "mm.0", "linear_fc2": "mm.2", "2": "mm.2"}.get(words[-2], "v.post_ln")
            tensor["gguf"] = f"{layer}.{words[-1]}"
        elif "qkv" in name and hasattr(vision, "num_position_embeddings"):
            tensor["gguf"] = f"v.blk.{words[2]}.attn_qkv.{words[-1]}"
        elif "qkv" in name:
            parts = [f"v.blk.{words[2]}.attn_{part}.{words[-1]}" for part in "qkv"]
            tensor |= {"gguf": None, "pieces": list(map(conversion.piece, parts, np.split(places, 3)))}
        elif len(tensor["shape"]) == 5:
            parts = ["v.patch_embd.weight", "v.patch_embd.weight.1"]
            tensor |= {"gguf": None, "pieces": list(map(conversion.piece, parts, np.moveaxis(places, 2, 0)))}
        tensor["in_projector"] = True


def projector_metadata(kind: str, vision: Any) -> dict[str, Any]:
    is_qwen = kind.startswith("qwen")
    settings = {
        "projection_dim": TEXT["hidden_size"],
        "image_size": 24 if is_qwen else vision.image_size,
        "patch_size": vision.patch_size,
        "embedding_length": TOWER["hidden_size"],
        "feed_forward_length": getattr(vision, "intermediate_size", 128),
        "block_count": vision.depth if is_qwen else vision.num_hidden_layers,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
    } | COLOURS
    if is_qwen:
        settings |= {"spatial_merge_size": 2, "image_min_pixels": 256, "image_max_pixels": 4096}
    settings |= {
        "idefics3": {"projector.scale_factor": 2, "preproc_image_size": 96},
        "gemma3": {"projector.scale_factor": 2},
        "qwen2.5vl_merger": {"n_wa_pattern": 2, "image_max_pixels": 20480},
        "qwen3vl_merger": {
            "is_deepstack_layers": [at in getattr(vision, "deepstack_visual_indexes", []) for at in range(3)]
        },
    }.get(kind, {})
    activation = {"qwen2vl_merger": {}, "qwen2.5vl_merger": {"clip.use_silu": True}}.get(kind, {"clip.use_gelu": True})
    metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": kind}
    return metadata | activation | {f"clip.vision.{key}": value for key, value in settings.items()}


def llama_cpp_features(folder: Path, recipe: dict[str, Any], tensors: tiny.Tensors, case: dict[str, Any]) -> Any:
    """What llama.cpp's encoder makes of the last tile of an image."""
    # Not every build of llama.cpp has it, and the scripts that import this one do without.
    from llama_cpp import mtmd_cpp as mtmd

    mtmd.mtmd_log_set(IGNORE_LOG, None)
    tokens = tiny.byte_tokens() + tiny.ADDED_TOKENS + case["tokens"]
    tokens += [f"<unused{at}>" for at in range(len(tokens), TEXT["vocab_size"])]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["\x01 \x02"]}
    metadata = recipe["metadata"] | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    decoder, tower = ([each for each in tensors if each.get("in_projector", False) == side] for side in (False, True))
    model, _ = tiny.open_in_llama_cpp(folder / "tiny.gguf", metadata, conversion.converted(decoder))
    write_gguf(folder / "mmproj.gguf", recipe["projector"], conversion.converted(tower))
    options = mtmd.mtmd_context_params_default()
    options.warmup, options.n_threads, options.image_min_tokens, options.image_max_tokens = False, 1, 4, 320
    context = mtmd.mtmd_init_from_file(bytes(folder / "mmproj.gguf"), model, options)
    pixels = np.ctypeslib.as_ctypes(np.array(noise(*case["exact"])).ravel())
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*case["exact"], pixels))
    marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
    mtmd.mtmd_tokenize(context, chunks, mtmd.mtmd_input_text(text=marker, text_len=len(marker)), bitmaps, 1)
    found = [mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))]
    last = [chunk for chunk in found if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE][-1]
    mtmd.mtmd_encode_chunk(context, last)
    layers = 1 + recipe["metadata"].get("qwen3vl.n_deepstack_layers", 0)
    shape = (mtmd.mtmd_input_chunk_get_n_tokens(last), layers, TEXT["hidden_size"])
    return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape)[:, 0]


def describe_checkpoint(name: str, case: dict[str, Any]) -> dict[str, Any]:
    """All but its tensors."""
    files = {
        "preprocessor_config.json": case["processor"],
        "processor_config.json": case.get("wrapper", {}),
        "tokenizer_config.json": {"extra_special_tokens": case.get("names", {})},
        "chat_template.json": {"chat_template": template(case["marker"])},
    }
    return {"config": {"model_type": name} | case["config"], "files": files, "more_tokens": case["tokens"]}


def write_checkpoint(folder: Path, saved: dict[str, Any]) -> tiny.Tensors:
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(saved["config"])))
    return tiny.write_folder(folder, model, saved["config"], saved["files"], saved["more_tokens"])


def answers(model: Any, prepare: Callable[[Any], Any], exact: list[int]) -> list[dict[str, Any]]:
    """`prepare` makes the model's inputs of a chat."""
    chats = []
    for chat in [*CHATS, [("user", [exact, "As it is."])]]:
        output = model.generate(
            **prepare(chat), max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        ids, logits = output.sequences[0].tolist(), [rounded(row[0, KEPT_LOGITS]) for row in output.logits]
        chats.append({"messages": chat, "prompt": ids[: -len(logits)], "answer": ids[-len(logits) :], "logits": logits})
    return chats


def tiny_model(name: str, case: dict[str, Any], folder: Path) -> None:
    saved = describe_checkpoint(name, case)
    tensors = write_checkpoint(folder, saved)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    chats = answers(model, partial(inputs_of, processor), case["exact"])

    text, (architecture, kind) = model.config.get_text_config(), case["gguf"]
    in_tower = [
        each for each in tensors if any(word in each["name"] for word in ("visi", "visu", "connector", "modal"))
    ]
    conversion.name_tensors([each for each in tensors if each not in in_tower], architecture, text)
    name_for_projector(in_tower, model.config.vision_config)
    metadata = conversion.metadata(text, architecture)
    metadata |= {"qwen3vl.n_deepstack_layers": 2} if architecture == "qwen3vl" else {}
    recipe = {"metadata": metadata, "projector": projector_metadata(kind, model.config.vision_config)}
    pixels = processor.image_processor([noise(*case["exact"])], return_tensors="pt", do_resize=False)
    features = model.get_image_features(
        **{key: pixels[key] for key in ("pixel_values", "image_grid_thw") if key in pixels}
    )
    reference = features.pooler_output[-1].numpy()
    scale = np.abs(reference).max()
    tiny.require_agreement(name, llama_cpp_features(folder, recipe, tensors, case) / scale, reference / scale)
    save(f"vision/{name}", saved | {"tensors": tensors, "gguf": recipe, "chats": chats})


def sign(word: str) -> Image.Image:
    """Black letters on white, with a cell of 24 pixels and a margin of 3 cells."""
    gap = np.zeros((5, 1))
    cells = np.hstack([part for letter in word for part in (np.array(list(LETTERS[letter]), int).reshape(5, 3), gap)])
    return Image.fromarray((255 - 255 * np.kron(np.pad(cells, 3), np.ones((24, 24)))).astype(np.uint8))


def real() -> None:
    model = AutoModelForImageTextToText.from_pretrained(REAL_MODEL, dtype=torch.float32)
    processor, question = AutoProcessor.from_pretrained(REAL_MODEL), "What word is written in this picture?"
    inputs = inputs_of(processor, [("user", [["HOTEL"], question])], sign)
    prompt = inputs["input_ids"][0].tolist()
    answer = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
    print(processor.decode(answer))
    save(
        "smolvlm",
        {"letters": [LETTERS[letter] for letter in "HOTEL"], "question": question, "prompt": prompt, "answer": answer},
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            tiny_model(name, case, Path(folder))
    real()
