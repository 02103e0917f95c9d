"""What llama.cpp's converter makes of a tiny checkpoint: the keys, the tensors' names, and their rearrangement.

A rearranged tensor is kept as `pieces`: strided views of it, which are appended to the GGUF tensors that they name.
"""

import re
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import tiny

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "phi": "phi2",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "glm": "chatglm",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "glm_moe_dsa": "glm-dsa",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granitehybrid",
    "gpt_oss": "gpt-oss",
}
INTERLEAVING = ("llama", "smollm3", "granite")
DEEPSEEKS = ("deepseek", "glm-dsa", "glm4moe")

# Each GGUF key, and the settings that may give it.
KEYS = {
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "vocab_size": ["vocab_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps"],
    "attention.layer_norm_epsilon": ["layer_norm_eps", "norm_epsilon"],
    "attn_logit_softcapping": ["attn_logit_softcapping"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_experts", "num_local_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size", "shared_intermediate_size"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "leading_dense_block_count": ["first_k_dense_replace"],
    "attention.q_lora_rank": ["q_lora_rank"],
    "attention.kv_lora_rank": ["kv_lora_rank"],
    "attention.indexer.head_count": ["index_n_heads"],
    "attention.indexer.key_length": ["index_head_dim"],
    "attention.indexer.top_k": ["index_topk"],
    "attention.scale": ["attention_multiplier"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "ssm.conv_kernel": ["linear_conv_kernel_dim", "mamba_d_conv"],
    "ssm.state_size": ["linear_key_head_dim", "mamba_d_state"],
    "ssm.group_count": ["linear_num_key_heads", "mamba_n_groups"],
    "ssm.time_step_rank": ["linear_num_value_heads", "mamba_n_heads"],
}

Views = Iterator[tuple[str, NDArray[Any], list[int]]]


def architecture_of(config: Any) -> str:
    name: str = ARCHITECTURES.get(config.model_type, config.model_type)
    return "granite" if name == "granitehybrid" and "linear_attention" not in config.layer_types else name


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or int(config.hidden_size // config.num_attention_heads)


def metadata(config: Any, name: str) -> dict[str, Any]:
    stated = {key: next(filter(None, (getattr(config, each, None) for each in own)), None) for key, own in KEYS.items()}
    settings = {key: value for key, value in stated.items() if value is not None}
    settings |= dict.fromkeys(["attention.key_length", "attention.value_length"], head_dim_of(config))
    settings |= rope_settings(config) | own_settings(config, name)
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in settings.items()}


def rope_settings(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    turned = int(head_dim_of(config) * rope.get("partial_rotary_factor", 1))
    settings = {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": turned}
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = original = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        stretch = config.max_position_embeddings / original
        settings["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(original)))
    if "mscale_all_dim" in rope:
        settings["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if "mrope_section" in rope:
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    return settings


def own_settings(config: Any, name: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if name in ("gemma2", "gpt-oss", "phi3", "phimoe"):
        settings["attention.sliding_window"] = config.sliding_window or 0
    if name in ("gemma3", "gemma-embedding"):
        settings |= {f"attention.{key}": tiny.GEMMA[key] for key in ("sliding_window", "sliding_window_pattern")}
    if name == "gpt-oss":
        settings["expert_feed_forward_length"] = config.intermediate_size
    if name.startswith(DEEPSEEKS):
        settings["expert_gating_func"] = 1 if config.model_type == "deepseek_v2" else 2
        settings |= {"expert_weights_norm": True} if config.norm_topk_prob else {}
    if rank := getattr(config, "kv_lora_rank", None):
        lengths = {"key_length": rank + config.qk_rope_head_dim, "value_length": rank, "head_count_kv": 1}
        lengths |= {"key_length_mla": config.qk_head_dim, "value_length_mla": config.v_head_dim}
        settings |= {f"attention.{key}": value for key, value in lengths.items()}
    if config.model_type == "glm4_moe_lite":
        settings["leading_dense_block_count"] = 1
    if kinds := getattr(config, "indexer_types", None):
        settings["attention.indexer.types"] = [kind == "full" for kind in kinds]
    if heads := getattr(config, "linear_num_value_heads", None):
        settings["ssm.inner_size"] = heads * config.linear_value_head_dim
        settings["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    if name == "granitehybrid":
        counts = [config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types]
        settings |= {"attention.head_count_kv": counts, "ssm.inner_size": config.mamba_n_heads * config.mamba_d_head}
    if config.model_type == "granitemoehybrid":
        settings["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    return settings


def name_tensors(tensors: tiny.Tensors, architecture: str, config: Any) -> None:
    """Adds each tensor's GGUF name, or the pieces that it becomes."""
    known = "glm-dsa" if architecture == "deepseek32" else architecture
    names = gguf.get_tensor_name_map(next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known), 8)
    for tensor in tensors:
        name = tensor["name"].replace("language_model.", "").replace("text_model.", "")
        values = places(tensor)
        for part, view, shape in views(name, values, architecture, config):
            tried = [part, f"model.{part}", part.partition(".")[2]]
            found = next(filter(None, (names.get_name(each, [".weight", ".bias"]) for each in tried)), None)
            found = part if part.startswith("blk.") else found
            if found is None or (view is values and shape == tensor["shape"]):
                tensor["gguf"] = found
            else:
                tensor.setdefault("pieces", []).append(piece(found, view, shape))


def places(tensor: dict[str, Any]) -> NDArray[Any]:
    return np.arange(np.prod(tensor["shape"])).reshape(tensor["shape"])


def piece(name: str, view: NDArray[Any], shape: list[int] | None = None) -> list[Any]:
    """The GGUF tensor's name and shape, and then the view's start, sizes and strides. It is a view of `places`."""
    strides = [stride // view.itemsize for stride in view.strides]
    return [name, shape or list(view.shape), int(view.flat[0]), list(view.shape), strides]


def views(name: str, values: NDArray[Any], architecture: str, config: Any) -> Views:
    """Each has a name that the gguf package knows, and the shape of the whole tensor that it goes into."""
    shape, block = list(values.shape), "blk." + "".join(re.findall(r"layers\.(\d+)", name))
    name = name.replace("correction_bias", "correction.bias").replace("dt_bias", "dt_proj.bias")
    name = name.replace(".sinks", ".sinks.weight").replace("_proj_bias", "_proj.bias")
    if ".linear_attn." in name or ".mamba." in name:
        yield from recurrent_views(name, values, architecture, config)
    elif re.search(r"experts\.\d+\.", name):
        count = metadata(config, architecture)[f"{architecture}.expert_count"]
        name = re.sub(r"block_sparse_moe\.experts\.\d+", "feed_forward.experts", name)
        yield re.sub(r"experts\.\d+", "experts", name), values, [count, *shape]
    elif architecture == "gpt-oss" and ".experts." in name:
        kind = "bias" if name.endswith("bias") else "weight"
        rows = values if kind == "bias" else values.swapaxes(1, 2)
        for part, own in ({"gate": rows[:, ::2], "up": rows[:, 1::2]} if "gate_up" in name else {"down": rows}).items():
            yield f"{block}.ffn_{part}_exps.{kind}", own, list(own.shape)
    elif re.search(r"(input|output)_linear|experts\.(gate_up|down)_proj$", name):
        kind = "_exps" if values.ndim == 3 else "" if architecture == "granite" else "_shexp"
        parts = ["gate", "up"] if "input" in name or "gate_up" in name else ["down"]
        for part, own in zip(parts, np.split(values, len(parts), -2), strict=True):
            yield f"{block}.ffn_{part}{kind}.weight", own, list(own.shape)
    elif "kv_b_proj" in name:
        keys, outputs = np.split(values.reshape(config.num_attention_heads, -1, shape[1]), [config.qk_nope_head_dim], 1)
        for part, own in {"k": keys.swapaxes(1, 2), "v": outputs}.items():
            yield f"{block}.attn_{part}_b.weight", own, list(own.shape)
    elif architecture.startswith(INTERLEAVING) and re.search(r"\.[qk]_proj", name):
        yield (
            name,
            values.reshape(shape[0] // head_dim_of(config), 2, head_dim_of(config) // 2, -1).swapaxes(1, 2),
            shape,
        )
    elif architecture in ("glm4moe", "gpt-oss", "qwen3next", "qwen35", "qwen35moe") and "post_attention" in name:
        yield f"{block}.post_attention_norm.weight", values, shape
    elif "shared_expert_gate" in name:
        yield name, values[0], shape[1:]
    else:
        yield name, values, shape


def recurrent_views(name: str, values: NDArray[Any], architecture: str, config: Any) -> Views:
    values = values[:, 0] if values.ndim == 3 else values
    shape = list(values.shape)
    if architecture == "granitehybrid":
        groups = [config.mamba_n_groups, shape[0] // config.mamba_n_groups]
        yield name, values, [*shape, 1] if name.endswith(("A_log", ".D")) else groups if ".norm." in name else shape
        return
    keys, heads, dim = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim
    if "qkvz" in name:
        *qkv, gate = np.split(values.reshape(keys, -1, shape[1]), [dim, 2 * dim, (2 + heads // keys) * dim], 1)
        yield from ((name.replace("qkvz", "qkv"), own, [(2 * keys + heads) * dim, shape[1]]) for own in qkv)
        yield name.replace("qkvz", "z"), gate, [heads * dim, shape[1]]
    elif architecture == "qwen3next" or ".norm." in name:
        yield name, values, shape
    elif "out_proj" in name:
        yield name, values.reshape(shape[0], keys, heads // keys, dim).swapaxes(1, 2), shape
    else:
        # Qwen 3.5's value heads are spread out, and its queries and keys stay as they are.
        still = 2 * keys * dim if "qkv" in name or "conv1d" in name else 0
        if still:
            yield name, values[:still], shape
        yield name, values[still:].reshape(keys, heads // keys, -1).swapaxes(0, 1), shape


def converted(tensors: tiny.Tensors) -> dict[str, NDArray[np.float32]]:
    parts: dict[str, tuple[list[int], list[NDArray[np.float32]]]] = {}
    for tensor in tensors:
        values = tiny.weights(tensor["name"], tensor["shape"]).ravel()
        values = -np.exp(values) if tensor["name"].endswith("A_log") else values
        if tensor.get("gguf"):
            parts[tensor["gguf"]] = tensor["shape"], [values]
        for name, shape, start, sizes, strides in tensor.get("pieces", []):
            view = np.lib.stride_tricks.as_strided(values[start:], sizes, [4 * stride for stride in strides])
            parts.setdefault(name, (shape, []))[1].append(view.ravel())
    return {name: np.concatenate(own).reshape(shape) for name, (shape, own) in parts.items()}
