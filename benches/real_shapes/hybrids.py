"""Hybrids of attention with short convolutions or with Mamba-2: LFM 2, 2.5 and 3, and Nemotron 3."""

from typing import Any

import numpy as np

from shapes import RandomModel, Shapes

LFM_WIDTH = 2048


def with_layers(outer: Shapes, layers: list[Shapes]) -> Shapes:
    return outer | {f"blk.{at}.{name}": shape for at, layer in enumerate(layers) for name, shape in layer.items()}


def as_weights(layer: Shapes) -> Shapes:
    return {f"{name}.weight": shape for name, shape in layer.items()}


def attention(width: int, heads: int, kv_heads: int, head_size: int) -> Shapes:
    keys_and_values: Shapes = dict.fromkeys(["attn_k", "attn_v"], (kv_heads * head_size, width))
    queries: Shapes = {"attn_q": (heads * head_size, width), "attn_output": (width, heads * head_size)}
    return as_weights(queries | keys_and_values)


def gated_mlp(inner: int) -> Shapes:
    return as_weights({"ffn_gate": (inner, LFM_WIDTH), "ffn_up": (inner, LFM_WIDTH), "ffn_down": (LFM_WIDTH, inner)})


def lfm_settings(pattern: str, heads: int, kv_heads: int, taps: int, inner: int) -> dict[str, Any]:
    """`pattern` has a letter for each layer: `c` for a convolution, `A` for attention, `S` for a sliding window."""
    return {
        "block_count": len(pattern),
        "embedding_length": LFM_WIDTH,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": [0 if kind == "c" else kv_heads for kind in pattern],
        "shortconv.l_cache": taps,
    }


def lfm_mixers(pattern: str, heads: int, kv_heads: int, taps: int) -> list[Shapes]:
    """Each layer's tensors, but for its feed-forward block."""
    head_size = LFM_WIDTH // heads
    norms = as_weights(dict.fromkeys(["attn_norm", "ffn_norm"], (LFM_WIDTH,)))
    head_norms = as_weights(dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size,)))
    convolution: Shapes = {
        "shortconv.in_proj.weight": (3 * LFM_WIDTH, LFM_WIDTH),
        "shortconv.conv.weight": (LFM_WIDTH, taps),
        "shortconv.out_proj.weight": (LFM_WIDTH, LFM_WIDTH),
    }
    attending = attention(LFM_WIDTH, heads, kv_heads, head_size) | head_norms
    return [norms | (convolution if kind == "c" else attending) for kind in pattern]


def lfm2() -> RandomModel:
    pattern, inner = "ccAccAccAcAcAcAc", 8192
    layers = [mixer | gated_mlp(inner) for mixer in lfm_mixers(pattern, heads=32, kv_heads=8, taps=3)]
    outer = as_weights({"token_embd": (65_536, LFM_WIDTH), "token_embd_norm": (LFM_WIDTH,)})
    settings = lfm_settings(pattern, heads=32, kv_heads=8, taps=3, inner=inner)
    return RandomModel("LFM2.5 1.2B", "lfm2", settings, with_layers(outer, layers))


def lfm2_moe() -> RandomModel:
    pattern, inner, experts, expert_width = "ccAcccA", 7168, 32, 1792
    mixture: Shapes = {
        "ffn_gate_inp.weight": (experts, LFM_WIDTH),
        "exp_probs_b.bias": (experts,),
        "ffn_gate_exps.weight": (experts, expert_width, LFM_WIDTH),
        "ffn_up_exps.weight": (experts, expert_width, LFM_WIDTH),
        "ffn_down_exps.weight": (experts, LFM_WIDTH, expert_width),
    }
    first, *later = lfm_mixers(pattern, heads=32, kv_heads=8, taps=3)
    layers = [first | gated_mlp(inner), *(mixer | mixture for mixer in later)]
    outer = as_weights({"token_embd": (65_536, LFM_WIDTH), "token_embd_norm": (LFM_WIDTH,)})
    settings = lfm_settings(pattern, heads=32, kv_heads=8, taps=3, inner=inner) | {
        "leading_dense_block_count": 1,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": expert_width,
        "expert_gating_func": 2,
    }
    return RandomModel("LFM2 8B-A1B: 7 layers", "lfm2moe", settings, with_layers(outer, layers))


def lfm3() -> RandomModel:
    pattern, inner, heads = "ccAc" + 5 * "ScAc", 7680, 16
    shared = gated_mlp(inner) | as_weights(dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (LFM_WIDTH,)))
    head_gate = as_weights({"attn_gate": (heads, LFM_WIDTH)})
    mixers = zip(pattern, lfm_mixers(pattern, heads, kv_heads=4, taps=7), strict=True)
    layers = [mixer | shared | ({} if kind == "c" else head_gate) for kind, mixer in mixers]
    outer = as_weights({"token_embd": (128_000, LFM_WIDTH), "output_norm": (LFM_WIDTH,)})
    settings = lfm_settings(pattern, heads, kv_heads=4, taps=7, inner=inner) | {
        "attention.sliding_window": 256,
        "attention.sliding_window_pattern": [kind == "S" for kind in pattern],
        "rope.freq_base_swa": 1e4,
    }
    # Only the first half of a head's pairs rotate in the layers with full attention.
    divisors = np.repeat(np.array([1, 1e30], np.float32), 32)
    return RandomModel("LFM3 1.7B", "lfm3", settings, with_layers(outer, layers), {"rope_freqs.weight": divisors})


def nemotron(title: str, pattern: str, *, width: int, mamba_heads: int, **sizes: int) -> RandomModel:
    """`pattern` has a letter for each layer: `M` for Mamba-2, `*` for attention, `E` for experts."""
    experts, expert_width, latent = sizes["experts"], sizes["expert_width"], sizes.get("latent")
    inner, groups, state, taps = 64 * mamba_heads, 8, 128, 4
    channels = inner + 2 * groups * state
    mamba: Shapes = {
        "ssm_in.weight": (inner + channels + mamba_heads, width),
        "ssm_conv1d.weight": (channels, taps),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (mamba_heads,),
        "ssm_d": (mamba_heads, 1),
        "ssm_norm.weight": (groups, inner // groups),
        "ssm_out.weight": (width, inner),
    }
    mixture: Shapes = {
        "ffn_gate_inp.weight": (experts, width),
        "exp_probs_b.bias": (experts,),
        "ffn_up_exps.weight": (experts, expert_width, latent or width),
        "ffn_down_exps.weight": (experts, latent or width, expert_width),
        "ffn_up_shexp.weight": (2 * expert_width, width),
        "ffn_down_shexp.weight": (width, 2 * expert_width),
    }
    settings: dict[str, Any] = {
        "block_count": len(pattern),
        "embedding_length": width,
        "feed_forward_length": [expert_width if kind == "E" else 0 for kind in pattern],
        "attention.head_count": 32,
        "attention.head_count_kv": [2 if kind == "*" else 0 for kind in pattern],
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_epsilon": 1e-5,
        "ssm.conv_kernel": taps,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.time_step_rank": mamba_heads,
        "ssm.inner_size": inner,
        "expert_count": experts,
        "expert_used_count": sizes["chosen"],
        "expert_feed_forward_length": expert_width,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 2 * expert_width,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    if latent:
        mixture |= as_weights({"ffn_latent_down": (latent, width), "ffn_latent_up": (width, latent)})
        settings["moe_latent_size"] = latent
    blocks = {"M": mamba, "*": attention(width, 32, 2, 128), "E": mixture}
    layers = [blocks[kind] | as_weights({"attn_norm": (width,)}) for kind in pattern]
    outer = as_weights({"token_embd": (49_152, width), "output": (49_152, width), "output_norm": (width,)})
    # A state decays only if its rate is negative.
    rates = np.full((mamba_heads, 1), -1, np.float32)
    fixed = {f"blk.{at}.ssm_a": rates for at, kind in enumerate(pattern) if kind == "M"}
    return RandomModel(title, "nemotron_h_moe", settings, with_layers(outer, layers), fixed)


MODELS = {
    "lfm2": lfm2(),
    "lfm2_moe": lfm2_moe(),
    "lfm3": lfm3(),
    "nemotron3_nano": nemotron(
        "Nemotron 3 Nano: 7 layers, 48 of 128 experts, vocabulary cut",
        "MEMEM*E",
        width=2688,
        mamba_heads=64,
        experts=48,
        chosen=6,
        expert_width=1856,
    ),
    "nemotron3_super": nemotron(
        "Nemotron 3 Super: 7 layers, 80 of 512 experts, vocabulary cut",
        "MEMEM*E",
        width=4096,
        mamba_heads=128,
        experts=80,
        chosen=22,
        expert_width=2688,
        latent=1024,
    ),
}
