"""The shapes of a model of each family. The defaults are the real model's, and heads always have their real size."""

from typing import Any

from gpu_gguf import Model, Shapes


def assemble(architecture: str, settings: dict[str, Any], layers: list[Shapes], width: int, vocab: int) -> Model:
    """Adds what every decoder has. A layer's tensors are named in full only if they do not end in `.weight`."""
    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (vocab, width))
    shapes["output_norm.weight"] = (width,)
    for index, layer in enumerate(layers):
        for name, shape in ({"attn_norm": (width,)} | layer).items():
            suffix = "" if name == "ssm_a" or name.endswith(".bias") else ".weight"
            shapes[f"blk.{index}.{name}{suffix}"] = shape
    common = {
        "block_count": len(layers),
        "embedding_length": width,
        "feed_forward_length": 3 * width,
        "vocab_size": vocab,
        "context_length": 32_768,
        "rope.freq_base": 1e6,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    return Model(architecture, common | settings, shapes)


def head_settings(heads: int, kv_heads: int, key_size: int, value_size: int) -> dict[str, Any]:
    settings = {"head_count": heads, "head_count_kv": kv_heads, "key_length": key_size, "value_length": value_size}
    return {f"attention.{key}": value for key, value in settings.items()}


def attention(width: int, heads: int, kv_heads: int, head_size: int) -> Shapes:
    shapes: Shapes = {"attn_q": (heads * head_size, width), "attn_output": (width, heads * head_size)}
    shapes |= dict.fromkeys(["attn_k", "attn_v"], (kv_heads * head_size, width))
    return shapes | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size,))


def mlp(width: int, inner: int, suffix: str = "") -> Shapes:
    return {f"ffn_gate{suffix}": (inner, width), f"ffn_up{suffix}": (inner, width), f"ffn_down{suffix}": (width, inner)}


def routed_experts(width: int, inner: int, experts: int) -> Shapes:
    stacked: Shapes = {name: (experts, *shape) for name, shape in mlp(width, inner, "_exps").items()}
    return stacked | {"ffn_norm": (width,), "ffn_gate_inp": (experts, width)}


def dense(layers: int = 36, width: int = 4096, heads: int = 32, vocab: int = 151_936) -> Model:
    """Qwen3-8B."""
    layer = attention(width, heads, heads // 4, 128) | mlp(width, 3 * width) | {"ffn_norm": (width,)}
    return assemble("qwen3", head_settings(heads, heads // 4, 128, 128), [layer] * layers, width, vocab)


def mixture(
    layers: int = 48, width: int = 2048, heads: int = 32, vocab: int = 151_936, experts: int = 128, inner: int = 768
) -> Model:
    """Qwen3-30B-A3B."""
    settings = head_settings(heads, heads // 8, 128, 128)
    settings |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": inner}
    layer = attention(width, heads, heads // 8, 128) | routed_experts(width, inner, experts)
    return assemble("qwen3moe", settings, [layer] * layers, width, vocab)


def hybrid(layers: int = 32, width: int = 4096, heads: int = 16, vocab: int = 248_320, interval: int = 4) -> Model:
    """Qwen3.5-9B. One layer in every `interval` attends, and the others are Gated DeltaNets."""
    head_size, state_size, taps = 256, 128, 4
    value_heads = 2 * heads
    values = value_heads * state_size
    channels = 2 * heads * state_size + values
    settings = head_settings(heads, heads // 4, head_size, head_size) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_size,
        "ssm.group_count": heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
        "full_attention_interval": interval,
    }
    shared = mlp(width, 3 * width) | {"post_attention_norm": (width,)}
    # The queries' matrix also gives a gate for the output.
    attending = shared | attention(width, heads, heads // 4, head_size) | {"attn_q": (2 * heads * head_size, width)}
    recurrent = shared | {"attn_qkv": (channels, width), "attn_gate": (values, width), "ssm_out": (width, values)}
    recurrent |= {"ssm_conv1d": (channels, taps), "ssm_norm": (state_size,)}
    recurrent |= dict.fromkeys(["ssm_alpha", "ssm_beta"], (value_heads, width))
    recurrent |= dict.fromkeys(["ssm_a", "ssm_dt.bias"], (value_heads,))
    stack = [recurrent if (index + 1) % interval else attending for index in range(layers)]
    return assemble("qwen35", settings, stack, width, vocab)


def latent(
    layers: int = 61, width: int = 7168, heads: int = 128, vocab: int = 129_280, experts: int = 256, inner: int = 2048
) -> Model:
    """DeepSeek V3, without its leading dense layers."""
    query_rank, latent_rank, unrotated, rotated, value_size, sigmoid = 1536, 512, 128, 64, 128, 2
    settings = head_settings(heads, 1, latent_rank + rotated, latent_rank) | {
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": latent_rank,
        "attention.key_length_mla": unrotated + rotated,
        "attention.value_length_mla": value_size,
        "rope.dimension_count": rotated,
        "leading_dense_block_count": 0,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_group_count": 8,
        "expert_group_used_count": 4,
        "expert_shared_count": 1,
        "expert_feed_forward_length": inner,
        "expert_gating_func": sigmoid,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    layer: Shapes = {
        "attn_q_a": (query_rank, width),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": (heads * (unrotated + rotated), query_rank),
        "attn_kv_a_mqa": (latent_rank + rotated, width),
        "attn_kv_a_norm": (latent_rank,),
        "attn_k_b": (heads, latent_rank, unrotated),
        "attn_v_b": (heads, value_size, latent_rank),
        "attn_output": (width, heads * value_size),
        "exp_probs_b.bias": (experts,),
    }
    layer |= routed_experts(width, inner, experts) | mlp(width, inner, "_shexp")
    return assemble("deepseek2", settings, [layer] * layers, width, vocab)


def with_indexer(model: Model, top_k: int = 2048) -> Model:
    """DeepSeek V3.2, which is a `latent` model whose layers each attend to the `top_k` positions of their indexer."""
    heads, head_size = 64, 128
    width, query_rank = model.settings["embedding_length"], model.settings["attention.q_lora_rank"]
    indexer = {"top_k": top_k, "head_count": heads, "key_length": head_size}
    settings = model.settings | {f"attention.indexer.{key}": value for key, value in indexer.items()}
    tensors: Shapes = {
        "attn_q_b.weight": (heads * head_size, query_rank),
        "attn_k.weight": (head_size, width),
        "k_norm.weight": (head_size,),
        "k_norm.bias": (head_size,),
        "proj.weight": (heads, width),
    }
    layers = range(model.settings["block_count"])
    shapes = {f"blk.{layer}.indexer.{name}": shape for layer in layers for name, shape in tensors.items()}
    return Model("deepseek32", settings, model.shapes | shapes)


# The vocabulary is still large enough for a read of all the logits to stand out.
SMALL = {
    "dense": dense(layers=4, width=256, heads=4, vocab=49_152),
    "mixture": mixture(layers=4, width=256, heads=8, vocab=49_152, experts=16, inner=256),
    "hybrid": hybrid(layers=4, width=256, heads=4, vocab=49_152),
    "latent": latent(layers=4, width=256, heads=4, vocab=49_152, experts=32, inner=256),
}
# It keeps so few positions that it has to choose even in a short context.
SMALL["sparse"] = with_indexer(SMALL["latent"], top_k=16)
