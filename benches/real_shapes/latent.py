"""Mixtures with latent attention: Mistral Small 4, and Kimi K2.5's decoder."""

from shapes import RandomModel, Shapes


def mixture(title: str, architecture: str, *, layers: int, vocabulary: int, **sizes: int) -> RandomModel:
    width, heads, query_rank, latent = sizes["width"], sizes["heads"], sizes["query_rank"], sizes["latent"]
    unrotated, experts, expert_width = sizes["unrotated"], sizes["experts"], 2048
    rotated, value = 64, 128
    settings = {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": 3 * width,
        "leading_dense_block_count": 0,
        "vocab_size": vocabulary,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": unrotated + rotated,
        "attention.value_length_mla": value,
        "rope.dimension_count": rotated,
        "expert_count": experts,
        "expert_used_count": sizes["chosen"],
        "expert_feed_forward_length": expert_width,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
    }
    layer: Shapes = {
        "attn_norm": (width,),
        "attn_q_a": (query_rank, width),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": (heads * (unrotated + rotated), query_rank),
        "attn_kv_a_mqa": (latent + rotated, width),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (heads, latent, unrotated),
        "attn_v_b": (heads, value, latent),
        "attn_output": (width, heads * value),
        "ffn_norm": (width,),
        "ffn_gate_inp": (experts, width),
        "ffn_gate_exps": (experts, expert_width, width),
        "ffn_up_exps": (experts, expert_width, width),
        "ffn_down_exps": (experts, width, expert_width),
        "ffn_gate_shexp": (expert_width, width),
        "ffn_up_shexp": (expert_width, width),
        "ffn_down_shexp": (width, expert_width),
    }
    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (vocabulary, width))
    shapes["output_norm.weight"] = (width,)
    shapes |= {f"blk.{index}.{name}.weight": shape for index in range(layers) for name, shape in layer.items()}
    return RandomModel(title, architecture, settings, shapes)


MODELS = {
    "mistral4": mixture(
        "Mistral Small 4: 3 layers, 32 of 128 experts, vocabulary cut",
        "mistral4",
        layers=3,
        vocabulary=49_152,
        width=4096,
        heads=32,
        query_rank=1024,
        latent=256,
        unrotated=64,
        experts=32,
        chosen=4,
    ),
    "kimi_k25": mixture(
        "Kimi K2.5: 2 layers, 24 of 384 experts, vocabulary cut",
        "deepseek2",
        layers=2,
        vocabulary=49_152,
        width=7168,
        heads=64,
        query_rank=1536,
        latent=512,
        unrotated=128,
        experts=24,
        chosen=8,
    ),
}
