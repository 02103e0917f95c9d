"""Makes GGUF files with the shapes of real models and random weights, which take the same time as real ones."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import make_gguf

Shapes = dict[str, tuple[int, ...]]
# Gives the block type of a tensor from its name and shape, or None for F32.
TypeRule = Callable[[str, tuple[int, ...]], str | None]


@dataclass(frozen=True)
class RandomModel:
    """A real model's shapes, as llama.cpp's converter writes them, with few enough layers to make and time quickly."""

    title: str
    architecture: str
    # The file's keys, without the architecture's name before them. Those under `tokenizer.` are written as they are.
    settings: dict[str, Any]
    shapes: Shapes
    # The tensors that cannot be random, such as tables of indices.
    fixed: dict[str, NDArray[Any]] = field(default_factory=dict)
    embeds: bool = False


# For each type: its id, the weights and bytes of a block, and the bytes of its scales with their place.
SCALE = np.float16(0.02).tobytes()
BLOCKS = {
    "Q2_0": (42, 64, 18, SCALE, 0),
    "PQ2_0": (142, 128, 34, SCALE, 0),
    "PTQ1_0": (143, 128, 28, SCALE, 26),
    "Q5_0": (6, 32, 22, np.float16(0.002).tobytes(), 0),
    "Q4_K": (12, 256, 144, np.array([7e-5, 7.5 * 7e-5], np.float16).tobytes() + b"\xff" * 12, 0),
}
# The bytes whose four codes are all ternary.
TERNARY_BYTES = np.array([byte for byte in range(256) if not byte & byte >> 1 & 0x55], np.uint8)

NANO: dict[str, Any] = {
    "block_count": 24,
    "embedding_length": 2048,
    "feed_forward_length": 6144,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
    "full_attention_interval": 4,
}
# Eight of Qwen3-30B-A3B's 48 layers.
MIXTURE: dict[str, Any] = {
    "block_count": 8,
    "embedding_length": 2048,
    "feed_forward_length": 6144,
    "attention.head_count": 32,
    "attention.head_count_kv": 4,
    "attention.key_length": 128,
    "attention.value_length": 128,
    "expert_count": 128,
    "expert_used_count": 8,
    "expert_feed_forward_length": 768,
}


def nano(kind: str, is_folded: bool, work: Path) -> Path:
    """Zen 6 Nano 2B. Only an unfolded file in Q2_0 is of use to llama.cpp."""
    shared: Shapes = {"attn_norm": (2048,), "post_attention_norm": (2048,), "ffn_down": (2048, 6144)}
    shared |= dict.fromkeys(["ffn_gate", "ffn_up"], (6144, 2048))
    recurrent: Shapes = {"attn_qkv": (6144, 2048), "attn_gate": (2048, 2048), "ssm_out": (2048, 2048)}
    recurrent |= {"ssm_alpha": (16, 2048), "ssm_beta": (16, 2048), "ssm_conv1d": (6144, 4), "ssm_norm": (128,)}
    shapes: Shapes = {"token_embd.weight": (248_320, 2048), "output_norm.weight": (2048,)}
    for layer in range(24):
        own = attention(4096, 512, 2048, 256) if layer % 4 == 3 else recurrent
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in (shared | own).items()}
        shapes |= {} if layer % 4 == 3 else dict.fromkeys([f"blk.{layer}.ssm_a", f"blk.{layer}.ssm_dt.bias"], (16,))
    folding = {
        "version": 2,
        "tied_output": True,
        "block_size": 512,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": [2048, 6144],
        "sign_values": np.random.default_rng(0).choice([-1, 1], 8192).tolist(),
        "weight_names": [name for name, shape in shapes.items() if is_quantized(shape) and name.startswith("blk")],
        "inverse_weight_names": ["token_embd.weight"],
    }
    keys = {f"prism.hadamard.{key}": value for key, value in folding.items() if is_folded}
    model = RandomModel("Zen 6 Nano 2B", "qwen35", NANO, shapes)
    return write(work / f"nano-{'folded-' * is_folded}{kind}.gguf", model, large_matrices_as(kind), keys)


def mixture(work: Path) -> Path:
    """Its vocabulary is cut too, so that the head does not outweigh the layers."""
    own: Shapes = {"attn_norm": (2048,), "ffn_norm": (2048,), "ffn_gate_inp": (128, 2048)}
    own |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (128, 768, 2048)) | {"ffn_down_exps": (128, 2048, 768)}
    own |= attention(4096, 512, 4096, 128)
    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (49_152, 2048))
    shapes |= {f"blk.{layer}.{name}.weight": shape for layer in range(8) for name, shape in own.items()}
    model = RandomModel("Qwen3-30B-A3B, 8 layers", "qwen3moe", MIXTURE, shapes | {"output_norm.weight": (2048,)})
    return write(work / "mixture-Q4_K.gguf", model, large_matrices_as("Q4_K"), {})


def attention(queries: int, keys: int, outputs: int, head: int) -> Shapes:
    matrices = {"attn_q": (queries, 2048), "attn_k": (keys, 2048), "attn_v": (keys, 2048)}
    return {**matrices, "attn_output": (2048, outputs), "attn_q_norm": (head,), "attn_k_norm": (head,)}


def is_quantized(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and min(shape[-2:]) > 128


def large_matrices_as(kind: str) -> TypeRule:
    return lambda _name, shape: kind if is_quantized(shape) else None


def as_q4_k(name: str, shape: tuple[int, ...]) -> str | None:
    """As llama.cpp's quantizer does, this leaves routers and convolutions, and takes Q5_0 where Q4_K does not fit."""
    is_kept = any(part in name for part in ["_norm", "gate_inp", "conv", "position_embd", "token_types"])
    # The projections around a short convolution are ordinary matrices.
    is_kept = is_kept and not name.endswith(("shortconv.in_proj.weight", "shortconv.out_proj.weight"))
    if is_kept or not name.endswith("weight") or len(shape) < 2 or shape[-2] == 1 or shape[-1] % 32:
        return None
    return "Q5_0" if shape[-1] % 256 else "Q4_K"


def random_values(name: str, shape: tuple[int, ...], kind: str | None, random: np.random.Generator) -> NDArray[Any]:
    if kind is None:
        centre = -1 if name.endswith("ssm_a") else len(shape) == 1 and "exp_probs_b" not in name
        return centre + random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
    _, weights, size, scales, place = BLOCKS[kind]
    count = int(np.prod(shape)) // weights
    blocks = random.integers(0, len(TERNARY_BYTES) if kind.endswith("Q2_0") else 256, (count, size), np.uint8)
    if kind.endswith("Q2_0"):
        blocks = TERNARY_BYTES[blocks]
    blocks[:, place : place + len(scales)] = list(scales)
    return blocks


def add_vocabulary(writer: gguf.GGUFWriter, count: int) -> None:
    """SmolLM2's, made up to `count` with merges of its own tokens, since a tokenizer takes memory too."""
    model = json.loads((make_gguf.download("135M") / "tokenizer.json").read_text())["model"]
    tokens, merges = dict.fromkeys(sorted(model["vocab"], key=model["vocab"].get)), model["merges"]
    random, short = np.random.default_rng(0), list(tokens)[300:3000]
    while len(tokens) < count:
        first, second = (short[at] for at in random.integers(len(short), size=2))
        merges += [f"{first} {second}"] * (first + second not in tokens)
        tokens[first + second] = None
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(list(tokens))
    writer.add_token_merges(merges)
    writer.add_eos_token_id(2)


def write(
    path: Path, model: RandomModel, type_of: TypeRule, other_keys: dict[str, Any], is_hollow: bool = False
) -> Path:
    """A hollow file has holes in place of its quantized weights, so it takes no time or room."""
    if path.exists():
        return path
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), model.architecture)
    settings = {"context_length": 32_768, "rope.freq_base": 1e7} | model.settings
    if not any("layer_norm" in key for key in settings):
        settings["attention.layer_norm_rms_epsilon"] = 1e-6
    keys = {key if key.startswith("tokenizer.") else f"{model.architecture}.{key}": settings[key] for key in settings}
    add_vocabulary(writer, model.shapes["token_embd.weight"][0])
    for key, value in (keys | other_keys).items():
        if isinstance(value, np.ndarray):
            # An array's own type is kept, for numbers that do not fit the 32 bits of a list's.
            item_type = gguf.GGUFValueType[value.dtype.name.upper()]
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, item_type)
        else:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)

    random_shapes = {name: shape for name, shape in model.shapes.items() if name not in model.fixed}
    sizes = {}
    for name, values in model.fixed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for name, shape in random_shapes.items():
        type_id: Any
        type_id, weights, size, *_ = BLOCKS.get(type_of(name, shape) or "", (None, 1, 4))
        sizes[name] = int(np.prod(shape)) // weights * size
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    random = np.random.default_rng(0)
    with partial.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        for name in [*model.fixed, *random_shapes]:
            file.seek(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT, os.SEEK_CUR)
            if name in model.fixed:
                file.write(model.fixed[name].tobytes())
            elif is_hollow and type_of(name, random_shapes[name]):
                file.seek(sizes[name], os.SEEK_CUR)
            else:
                file.write(random_values(name, random_shapes[name], type_of(name, random_shapes[name]), random).data)
        file.truncate(file.tell() + -file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT)
    return partial.rename(path)
