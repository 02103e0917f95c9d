"""Tiny checkpoints, as folders and as GGUF files. The Rust tests make the same ones from what is saved here."""

import json
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from common import random_below, write_gguf

Tensors = list[dict[str, Any]]

DECODER: dict[str, Any] = {
    "vocab_size": 263,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.02,
    "rope_theta": 750000.0,
    "tie_word_embeddings": False,
}
GEMMA = {"sliding_window": 21, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
GGUF_NAMES = {"mistral": "llama", "gemma3_text": "gemma3"}
ADDED_TOKENS = ["<s>", "<|im_start|>", "<|im_end|>", "<plan>"]


def weights(name: str, shape: list[int]) -> NDArray[np.float32]:
    """Values of seven bits, which every float type holds exactly."""
    levels = (random_below(name, int(np.prod(shape)), 128) - 64).reshape(shape).astype(np.float32)
    if "norm" in name.lower() and not name.endswith("bias"):
        return 1 + levels / 128
    return levels / np.float32(32 << (shape[-1].bit_length() - 1) // 2)


def describe(name: str, shape: list[int], model_type: str) -> dict[str, Any]:
    """Gemma stores a norm as its difference from one, though not in GGUF."""
    is_offset = model_type.startswith("gemma") and name.endswith("norm.weight") and "vision" not in name
    return {"name": name, "shape": shape} | ({"offset": 1} if is_offset else {})


def stored(tensor: dict[str, Any]) -> NDArray[np.float32]:
    return weights(tensor["name"], tensor["shape"]) - np.float32(tensor.get("offset", 0))


def byte_tokens() -> list[str]:
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if 33 <= byte <= 126 or (byte >= 161 and byte != 173) else next(stand_ins)) for byte in range(256)]


def added_tokens(tokens: list[str], first: int) -> list[dict[str, Any]]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [
        {"id": at, "content": token, "special": token != "<plan>"} | flags for at, token in enumerate(tokens, first)
    ]


def write_folder(folder: Path, model: Any, config: dict[str, Any], files: dict[str, Any], more: list[str]) -> Tensors:
    """Saves the model with its tensors under the names that transformers publishes, and `more` control tokens."""
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = [describe(name, list(values.shape), config["model_type"]) for name, values in load_file(path).items()]
    save_file({tensor["name"]: stored(tensor) for tensor in tensors}, path)
    spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    usual = {
        "config.json": config,
        "tokenizer.json": {
            "added_tokens": added_tokens(ADDED_TOKENS + more, 256),
            "pre_tokenizer": spelling,
            "decoder": spelling,
            "model": {"type": "BPE", "vocab": {token: at for at, token in enumerate(byte_tokens())}, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "TokenizersBackend",
            "bos_token": "<s>",
            "pad_token": "<|im_start|>",
        },
    }
    for name in usual | files:
        (folder / name).parent.mkdir(exist_ok=True)
        contents = usual[name] | files.get(name, {}) if name in usual else files[name]
        (folder / name).write_text(json.dumps(contents))
    return tensors


def decoder_metadata(config: Any, name: str) -> dict[str, Any]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "mrope_section" in rope:
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if name.startswith("gemma"):
        settings |= {"attention.sliding_window": GEMMA["sliding_window"], "attention.sliding_window_pattern": 2}
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in settings.items()}


def name_for_gguf(tensors: Tensors, architecture: str, head_dim: int = 0) -> None:
    """Adds each tensor's GGUF name, and what converters do to its values."""
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, 8)
    for tensor in tensors:
        name = tensor["name"].replace("language_model.", "").replace("text_model.", "")
        tried = [name, f"model.{name}", name.partition(".")[2]]
        tensor["gguf"] = next(filter(None, (names.get_name(each, [".weight", ".bias"]) for each in tried)), None)
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor["interleave"] = head_dim


def converted(tensors: Tensors) -> dict[str, NDArray[np.float32]]:
    in_file = {}
    for tensor in tensors:
        values = weights(tensor["name"], tensor["shape"])
        if head := tensor.get("interleave"):
            values = values.reshape(len(values) // head, 2, head // 2, -1).swapaxes(1, 2).reshape(values.shape)
        for name, axis, start, count in tensor.get("slices", []):
            in_file[name] = values.take(start if count == 1 else range(start, start + count), axis)
        if tensor.get("gguf"):
            in_file[tensor["gguf"]] = values
    return in_file


def open_in_llama_cpp(path: Path, metadata: dict[str, Any], tensors: dict[str, Any], embeds: bool = False) -> Any:
    """Returns the model and a context."""
    write_gguf(path, {"tokenizer.ggml.model": "no_vocab"} | metadata, tensors)
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise SystemExit("llama.cpp refuses the GGUF file")
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch, options.embeddings = 1024, 1, 1, embeds
    return model, llama_cpp.llama_init_from_model(model, options)


def decode(context: Any, tokens: list[int]) -> None:
    ids = (llama_cpp.llama_token * len(tokens))(*tokens)
    llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(tokens)))


def require_agreement(case: str, theirs: NDArray[Any], reference: NDArray[Any]) -> None:
    error = np.abs(theirs - reference).max()
    print(f"{case}: llama.cpp is within {error:.4f}, where the values' size is {np.abs(reference).mean():.2f}")
    if error > 0.05:
        raise SystemExit("llama.cpp reads the GGUF file as another model")
