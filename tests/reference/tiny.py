"""Tiny checkpoints, as folders and as GGUF files. The Rust tests make the same ones from what is saved here."""

import json
import tempfile
from pathlib import Path
from typing import Any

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
ADDED_TOKENS = ["<s>", "<|im_start|>", "<|im_end|>", "<plan>"]


def weights(name: str, shape: list[int]) -> NDArray[np.float32]:
    """Values of seven bits, which every float type holds exactly."""
    levels = (random_below(name, int(np.prod(shape)), 128) - 64).reshape(shape).astype(np.float32)
    if "norm" in name.lower() and not name.endswith("bias"):
        return 1 + levels / 128
    return levels / np.float32(32 << (shape[-1].bit_length() - 1) // 2)


def describe(name: str, shape: list[int], model_type: str) -> dict[str, Any]:
    """Some models store a norm as its difference from one, though not in GGUF."""
    is_in_decoder = not any(part in name for part in ["vision", "visual", "linear_attn"])
    is_offset = model_type.startswith(("gemma", "qwen3_next", "qwen3_5")) and name.endswith("norm.weight")
    return {"name": name, "shape": shape} | ({"offset": 1} if is_offset and is_in_decoder else {})


def stored(tensor: dict[str, Any]) -> NDArray[Any]:
    if "integers" in tensor:
        return np.array(tensor["integers"], np.int64).reshape(tensor["shape"])
    if "bytes" in tensor:
        least, count = tensor["bytes"]
        values = least + random_below(tensor["name"], int(np.prod(tensor["shape"])), count)
        return values.astype(np.uint8).reshape(tensor["shape"])
    values = weights(tensor["name"], tensor["shape"]) / np.float32(tensor.get("shrink", 1))
    return values - np.float32(tensor.get("offset", 0))


def byte_tokens() -> list[str]:
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if 33 <= byte <= 126 or (byte >= 161 and byte != 173) else next(stand_ins)) for byte in range(256)]


def added_tokens(tokens: list[str], first: int) -> list[dict[str, Any]]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [
        {"id": at, "content": token, "special": token != "<plan>"} | flags for at, token in enumerate(tokens, first)
    ]


def write_folder(
    folder: Path, model: Any, config: dict[str, Any], files: dict[str, Any], more: list[str], is_original: bool = True
) -> Tensors:
    """Saves the model with its tensors under the names that transformers publishes, and `more` control tokens."""
    model.save_pretrained(folder, save_original_format=is_original)
    path = folder / "model.safetensors"
    tensors = [describe(name, list(values.shape), config["model_type"]) for name, values in load_file(path).items()]
    save_file({tensor["name"]: stored(tensor) for tensor in tensors}, path)
    write_files(folder, config, files, more)
    return tensors


def write_files(folder: Path, config: dict[str, Any], files: dict[str, Any], more: list[str]) -> None:
    """All but the weights."""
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


def open_in_llama_cpp(path: Path, metadata: dict[str, Any], tensors: dict[str, Any], embeds: bool = False) -> Any:
    """Returns the model and a context."""
    write_gguf(path, {"tokenizer.ggml.model": "no_vocab"} | metadata, tensors)
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise SystemExit("llama.cpp refuses the GGUF file")
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch, options.embeddings = 1024, 1, 1, embeds
    # An F16 cache now and then changes which experts are chosen.
    options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
    options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return model, llama_cpp.llama_init_from_model(model, options)


def decode(context: Any, tokens: list[int]) -> None:
    ids = (llama_cpp.llama_token * len(tokens))(*tokens)
    llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(tokens)))


def llama_cpp_logits(metadata: dict[str, Any], tensors: dict[str, Any], tokens: list[int]) -> NDArray[Any]:
    with tempfile.TemporaryDirectory() as folder:
        (_, context), rows = open_in_llama_cpp(Path(folder) / "tiny.gguf", metadata, tensors), []
        for token in tokens:
            decode(context, [token])
            rows.append(llama_cpp.llama_get_logits(context)[: DECODER["vocab_size"]])
    return np.array(rows)


def require_agreement(case: str, theirs: NDArray[Any], reference: NDArray[Any]) -> None:
    error = np.abs(theirs - reference).max()
    print(f"{case}: llama.cpp is within {error:.4f}, where the values' size is {np.abs(reference).mean():.2f}")
    if error > 0.05:
        raise SystemExit("llama.cpp reads the GGUF file as another model")
