"""Gemma 4: the E-series, the mixture and a dense model."""

import numpy as np

from shapes import RandomModel, Shapes

VOCABULARY = 49_152
SLIDING_HEAD, FULL_HEAD = 256, 512


def attention(width: int, heads: int, kv_heads: int, is_sliding: bool) -> Shapes:
    head = SLIDING_HEAD if is_sliding else FULL_HEAD
    shapes: Shapes = {"attn_q": (heads * head, width), "attn_output": (width, heads * head)}
    shapes |= dict.fromkeys(["attn_k", "attn_v"], (kv_heads * head, width))
    return shapes | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head,))


def mixture(width: int, experts: int) -> Shapes:
    shapes: Shapes = dict.fromkeys(["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], (width,))
    shapes |= {"ffn_gate_inp": (experts, width), "ffn_gate_up_exps": (experts, 2 * 704, width)}
    return shapes | {"ffn_down_exps": (experts, width, 704)}


def gemma4(title: str, *, layers: int, period: int, kv_heads: tuple[int, int], **sizes: int) -> RandomModel:
    """One layer in `period` has full attention. `kv_heads` has a count for the sliding layers, then one for those."""
    width, heads, experts = sizes["width"], sizes["heads"], sizes.get("experts", 0)
    per_layer, shared = sizes.get("per_layer", 0), sizes.get("shared", 0)
    sliding = [(index + 1) % period != 0 for index in range(layers)]
    kv_heads_by_layer = [kv_heads[0] if is_sliding else kv_heads[1] for is_sliding in sliding]
    inner_by_layer = [sizes["inner"] * (2 if index >= layers - shared else 1) for index in range(layers)]
    settings = {
        "block_count": layers,
        "embedding_length": width,
        "embedding_length_per_layer_input": per_layer,
        "feed_forward_length": inner_by_layer,
        "final_logit_softcapping": 30.0,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads_by_layer,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": sizes["window"],
        "attention.sliding_window_pattern": sliding,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        settings |= {key: FULL_HEAD, f"{key}_swa": SLIDING_HEAD}
    if experts:
        settings |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": 704}

    shapes: Shapes = {"token_embd.weight": (VOCABULARY, width), "output_norm.weight": (width,)}
    if per_layer:
        shapes["per_layer_token_embd.weight"] = (VOCABULARY, layers * per_layer)
        shapes["per_layer_model_proj.weight"] = (layers * per_layer, width)
        shapes["per_layer_proj_norm.weight"] = (per_layer,)
    fixed = {"rope_freqs.weight": np.array([1.0] * 64 + [1e30] * 192, np.float32)}
    for index, inner in enumerate(inner_by_layer):
        layer = attention(width, heads, kv_heads_by_layer[index], sliding[index])
        layer |= dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (width,))
        layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        if per_layer:
            layer |= {"inp_gate": (per_layer, width), "proj": (width, per_layer), "post_norm": (width,)}
        elif not sliding[index]:
            del layer["attn_v"]
        if experts:
            layer |= mixture(width, experts)
            shapes |= {f"blk.{index}.ffn_gate_inp.scale": (width,), f"blk.{index}.ffn_down_exps.scale": (experts,)}
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
        fixed[f"blk.{index}.layer_output_scale.weight"] = np.array([0.75], np.float32)
    return RandomModel(title, "gemma4", settings, shapes, fixed)


MODELS = {
    "gemma4_e2b": gemma4(
        "Gemma 4 E2B: vocabulary cut",
        layers=35,
        period=5,
        kv_heads=(1, 1),
        width=1536,
        heads=8,
        inner=6144,
        window=512,
        per_layer=256,
        shared=20,
    ),
    "gemma4_26b": gemma4(
        "Gemma 4 26B-A4B: 6 layers, 48 of 128 experts, vocabulary cut",
        layers=6,
        period=6,
        kv_heads=(8, 2),
        width=2816,
        heads=16,
        inner=2112,
        window=1024,
        experts=48,
    ),
    "gemma4_12b": gemma4(
        "Gemma 4 12B: 6 layers, vocabulary cut",
        layers=6,
        period=6,
        kv_heads=(8, 1),
        width=3840,
        heads=16,
        inner=15_360,
        window=1024,
    ),
}
