"""Decoders with grouped-query attention: Muse Glimmer, MiniMax M2, MiMo-V2-Flash, and those of GLM-4.6V."""

from typing import Any

from shapes import RandomModel, Shapes

VOCABULARY = 49_152
HEAD = 128
# The decoders of GLM-4.6V rotate half of each head, with M-RoPE.
GLM_ROPE: dict[str, Any] = {"rope.dimension_count": 64, "rope.dimension_sections": [8, 12, 12, 0]}


def decoder(title: str, architecture: str, width: int, settings: dict[str, Any], layers: list[Shapes]) -> RandomModel:
    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (VOCABULARY, width))
    shapes["output_norm.weight"] = (width,)
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name if '.' in name else f'{name}.weight'}": shape for name, shape in layer.items()}
    common = {"block_count": len(layers), "embedding_length": width}
    common |= dict.fromkeys(["attention.key_length", "attention.value_length"], HEAD)
    return RandomModel(f"{title}, vocabulary cut", architecture, common | settings, shapes)


def norms(width: int, *names: str) -> Shapes:
    return dict.fromkeys(names, (width,))


def attention(width: int, heads: int, kv_heads: int, key: int = HEAD) -> Shapes:
    return {
        "attn_norm": (width,),
        "attn_q": (heads * key, width),
        "attn_k": (kv_heads * key, width),
        "attn_v": (kv_heads * HEAD, width),
        "attn_output": (width, heads * HEAD),
    }


def attention_biases(heads: int, kv_heads: int) -> Shapes:
    return {"attn_q.bias": (heads * HEAD,), "attn_k.bias": (kv_heads * HEAD,), "attn_v.bias": (kv_heads * HEAD,)}


def mlp(width: int, inner: int, suffix: str = "", experts: tuple[int, ...] = ()) -> Shapes:
    return {
        f"ffn_gate{suffix}": (*experts, inner, width),
        f"ffn_up{suffix}": (*experts, inner, width),
        f"ffn_down{suffix}": (*experts, width, inner),
    }


def mixture(width: int, inner: int, experts: int) -> Shapes:
    router: Shapes = {"ffn_gate_inp": (experts, width), "exp_probs_b.bias": (experts,)}
    return router | mlp(width, inner, "_exps", (experts,))


def sigmoid_routing(inner: int, experts: int) -> dict[str, Any]:
    return {
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
        "expert_gating_func": 2,
    }


def muse_glimmer() -> RandomModel:
    width, inner = 6656, 19_968
    settings = {
        "feed_forward_length": inner,
        "attention.head_count": 32,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [True, True, True, False],
        "logit_scale": 0.196,
        "final_logit_softcapping": 20.0,
    }
    layer = attention(width, 32, 2) | {"attn_gate": (32 * HEAD, width)} | norms(HEAD, "attn_q_norm", "attn_k_norm")
    layer |= mlp(width, inner) | norms(width, "post_attention_norm", "ffn_norm", "post_ffw_norm")
    return decoder("Muse Glimmer 30B: 4 layers", "muse-glimmer", width, settings, [layer] * 4)


def minimax_m2() -> RandomModel:
    width, inner, experts = 3072, 1536, 64
    settings = sigmoid_routing(inner, experts) | {
        "feed_forward_length": inner,
        "attention.head_count": 48,
        "attention.head_count_kv": 8,
        "rope.dimension_count": 64,
    }
    layer = attention(width, 48, 8) | {"attn_q_norm": (48 * HEAD,), "attn_k_norm": (8 * HEAD,)}
    layer |= norms(width, "ffn_norm") | mixture(width, inner, experts)
    return decoder("MiniMax M2: 2 layers, 64 of 256 experts", "minimax-m2", width, settings, [layer] * 2)


def mimo_v2_flash() -> RandomModel:
    width, inner, experts, key = 4096, 2048, 24, 192
    settings = sigmoid_routing(inner, experts) | {
        "feed_forward_length": 16_384,
        "attention.head_count": 64,
        "attention.head_count_kv": [8, 8, 4],
        "attention.key_length": key,
        "attention.sliding_window": 128,
        "attention.sliding_window_pattern": [True, True, False],
        "attention.value_scale": 0.707,
        "rope.dimension_count": 64,
        "rope.freq_base_swa": 1e4,
    }
    feed_forward = norms(width, "ffn_norm") | mixture(width, inner, experts)
    sliding = attention(width, 64, 8, key) | {"attn_sinks": (64,)} | feed_forward
    full = attention(width, 64, 4, key) | feed_forward
    return decoder("MiMo-V2-Flash: 3 layers, 24 of 256 experts", "mimo2", width, settings, [sliding, sliding, full])


def glm4v() -> RandomModel:
    width, inner = 4096, 13_696
    settings = GLM_ROPE | {"feed_forward_length": inner, "attention.head_count": 32, "attention.head_count_kv": 2}
    layer = attention(width, 32, 2) | attention_biases(32, 2)
    layer |= {"ffn_up": (2 * inner, width), "ffn_down": (width, inner)}
    layer |= norms(width, "post_attention_norm", "ffn_norm", "post_ffw_norm")
    return decoder("GLM-4.6V-Flash: 8 layers", "glm4", width, settings, [layer] * 8)


def glm4v_moe() -> RandomModel:
    width, inner, experts = 4096, 1408, 40
    settings = GLM_ROPE | sigmoid_routing(inner, experts)
    settings |= {"feed_forward_length": 10_944, "attention.head_count": 96, "attention.head_count_kv": 8}
    settings |= {"expert_shared_count": 1, "expert_weights_norm": True, "leading_dense_block_count": 0}
    layer = attention(width, 96, 8) | attention_biases(96, 8) | norms(width, "post_attention_norm")
    layer |= mixture(width, inner, experts) | mlp(width, inner, "_shexp")
    return decoder("GLM-4.6V: 2 layers, 40 of 128 experts", "glm4moe", width, settings, [layer] * 2)


MODELS = {make.__name__: make() for make in (muse_glimmer, minimax_m2, mimo_v2_flash, glm4v, glm4v_moe)}
