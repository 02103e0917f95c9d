"""DeepSeek V4 Flash, with a layer for each of its three kinds of attention. The first has hash routing."""

import numpy as np

from shapes import RandomModel, Shapes

WIDTH, HEADS, HEAD, QUERY_RANK, GROUPS, OUTPUT_RANK = 4096, 64, 512, 1024, 8, 1024
INDEX_HEADS, INDEX_HEAD, STREAMS = 64, 128, 4
EXPERTS, CHOSEN, EXPERT_WIDTH, VOCABULARY = 20, 6, 2048, 49_152
SPARSE_RATIO = 4
RATIOS = [0, SPARSE_RATIO, 128]

SETTINGS = {
    "block_count": len(RATIOS),
    "embedding_length": WIDTH,
    "vocab_size": VOCABULARY,
    "attention.head_count": HEADS,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.q_lora_rank": QUERY_RANK,
    "attention.output_group_count": GROUPS,
    "attention.output_lora_rank": OUTPUT_RANK,
    "attention.sliding_window": 128,
    "attention.compress_ratios": RATIOS,
    "attention.compress_rope_freq_base": 160_000.0,
    "attention.indexer.head_count": INDEX_HEADS,
    "attention.indexer.key_length": INDEX_HEAD,
    "attention.indexer.top_k": 512,
    "rope.dimension_count": 64,
    "hyper_connection.count": STREAMS,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "hash_layer_count": 1,
    "expert_count": EXPERTS,
    "expert_used_count": CHOSEN,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "expert_shared_count": 1,
    "expert_gating_func": 4,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
    "swiglu_clamp_exp": [10.0] * len(RATIOS),
}


def hyper_connection(name: str, outputs: int, scales: int) -> Shapes:
    return {f"{name}_fn": (outputs, STREAMS * WIDTH), f"{name}_base": (outputs,), f"{name}_scale": (scales,)}


def compressor(name: str, head: int, ratio: int) -> Shapes:
    outputs = 2 * head if ratio == SPARSE_RATIO else head
    projections: Shapes = dict.fromkeys([f"{name}_kv", f"{name}_gate"], (outputs, WIDTH))
    return projections | {f"{name}_ape": (ratio, outputs), f"{name}_norm": (head,)}


def layer(ratio: int) -> Shapes:
    shapes: Shapes = {
        "attn_norm": (WIDTH,),
        "attn_sinks": (HEADS,),
        "attn_q_a": (QUERY_RANK, WIDTH),
        "attn_q_a_norm": (QUERY_RANK,),
        "attn_q_b": (HEADS * HEAD, QUERY_RANK),
        "attn_kv": (HEAD, WIDTH),
        "attn_kv_a_norm": (HEAD,),
        "attn_output_a": (GROUPS * OUTPUT_RANK, HEADS // GROUPS * HEAD),
        "attn_output_b": (WIDTH, GROUPS * OUTPUT_RANK),
        "ffn_norm": (WIDTH,),
        "ffn_gate_inp": (EXPERTS, WIDTH),
        "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
        "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
        "ffn_down_exps": (EXPERTS, WIDTH, EXPERT_WIDTH),
        "ffn_gate_shexp": (EXPERT_WIDTH, WIDTH),
        "ffn_up_shexp": (EXPERT_WIDTH, WIDTH),
        "ffn_down_shexp": (WIDTH, EXPERT_WIDTH),
    }
    for name in ["hc_attn", "hc_ffn"]:
        shapes |= hyper_connection(name, (2 + STREAMS) * STREAMS, 3)
    if ratio:
        shapes |= compressor("attn_compressor", HEAD, ratio)
    if ratio == SPARSE_RATIO:
        shapes |= compressor("indexer_compressor", INDEX_HEAD, ratio)
        shapes |= {"indexer.proj": (INDEX_HEADS, WIDTH), "indexer.attn_q_b": (INDEX_HEADS * INDEX_HEAD, QUERY_RANK)}
    return shapes


def model() -> RandomModel:
    matrices: Shapes = dict.fromkeys(["token_embd", "output"], (VOCABULARY, WIDTH))
    matrices |= {"output_norm": (WIDTH,)} | hyper_connection("output_hc", STREAMS, 1)
    for index, ratio in enumerate(RATIOS):
        matrices |= {f"blk.{index}.{name}": shape for name, shape in layer(ratio).items()}
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"blk.{index}.exp_probs_b.bias": (EXPERTS,) for index in range(1, len(RATIOS))}

    random = np.random.default_rng(0)
    table = random.random((VOCABULARY, EXPERTS)).argsort()[:, :CHOSEN].astype(np.int32)
    title = f"DeepSeek V4 Flash: {len(RATIOS)} layers, {EXPERTS} of 256 experts, vocabulary cut"
    return RandomModel(title, "deepseek4", SETTINGS, shapes, {"blk.0.ffn_gate_tid2eid.weight": table})


MODELS = {"deepseek_v4": model()}
