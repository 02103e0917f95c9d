"""Qwen3.8-Flash-Next: gated residual streams, block-sparse attention and an n-gram table."""

import numpy as np

from shapes import RandomModel, Shapes

WIDTH, STREAMS, RANK = 2560, 4, 320
EXPERTS, EXPERT_WIDTH = 64, 640
VOCABULARY = 49_152
NGRAM_HEADS, ROWS_PER_HEAD, ROW = 16, 100_003, 160

SETTINGS = {
    "block_count": 4,
    "embedding_length": WIDTH,
    "attention.head_count": 24,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "attention.compress_ratios": [0, 0, 0, 4],
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
    "full_attention_interval": 4,
    "expert_count": EXPERTS,
    "expert_used_count": 10,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "expert_shared_feed_forward_length": EXPERT_WIDTH,
    "hyper_connection.count": STREAMS,
    "hyper_connection.low_rank": RANK,
    "embedding_length_per_layer_input": ROW,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 2,
    "ple.layer_multipliers": np.array([3**27, 5**19, 7**15], np.uint64),
    "ple.head_offsets": np.arange(NGRAM_HEADS, dtype=np.uint64) * np.uint64(ROWS_PER_HEAD),
    "ple.head_vocab_sizes": np.full(NGRAM_HEADS, ROWS_PER_HEAD, np.uint64),
}
RECURRENCE: Shapes = {
    "attn_qkv_gate": (10_240 + 6144, WIDTH),
    "ssm_beta_alpha": (2 * 48, WIDTH),
    "ssm_conv1d": (10_240, 4),
    "ssm_norm": (128,),
    "ssm_out": (WIDTH, 6144),
}
ATTENTION: Shapes = {
    "attn_q": (2 * 6144, WIDTH),
    "attn_k": (512, WIDTH),
    "attn_v": (512, WIDTH),
    "attn_output": (WIDTH, 6144),
    "attn_q_norm": (256,),
    "attn_k_norm": (256,),
    "indexer.q_proj": (512, WIDTH),
    "indexer.k_proj": (128, WIDTH),
    "indexer.q_norm": (128,),
    "indexer.k_norm": (128,),
}
MIXTURE: Shapes = {
    "ffn_gate_inp": (EXPERTS, WIDTH),
    "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
    "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
    "ffn_down_exps": (EXPERTS, WIDTH, EXPERT_WIDTH),
    "ffn_gate_inp_shexp": (WIDTH,),
    "ffn_gate_shexp": (EXPERT_WIDTH, WIDTH),
    "ffn_up_shexp": (EXPERT_WIDTH, WIDTH),
    "ffn_down_shexp": (WIDTH, EXPERT_WIDTH),
}
NGRAMS: Shapes = {
    "ple_key": (STREAMS * WIDTH, WIDTH),
    "ple_value": (WIDTH, WIDTH),
    "ple_norm_key": (STREAMS * WIDTH,),
    "ple_norm_query": (STREAMS * WIDTH,),
    "ple_norm_conv": (STREAMS * WIDTH,),
    "ple_conv1d": (STREAMS * WIDTH, 4),
}


def gated_residual(name: str) -> Shapes:
    return {
        f"{name}_norm": (STREAMS * WIDTH,),
        f"{name}_down_inject": (RANK + STREAMS, STREAMS * WIDTH),
        f"{name}_up": (STREAMS * WIDTH, RANK),
    }


def all_shapes() -> Shapes:
    weights: Shapes = dict.fromkeys(["token_embd", "output"], (VOCABULARY, WIDTH))
    weights["per_layer_token_embd"] = (NGRAM_HEADS * ROWS_PER_HEAD, ROW)
    weights["output_hc_norm"] = (STREAMS * WIDTH,)
    weights["output_hc_down"] = (RANK, STREAMS * WIDTH)
    weights["output_hc_up"] = (STREAMS * WIDTH, RANK)
    for index, mixer in enumerate([RECURRENCE, RECURRENCE | NGRAMS, RECURRENCE, ATTENTION]):
        layer = gated_residual("hc_attn") | mixer | gated_residual("hc_ffn") | MIXTURE
        weights |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    rates: Shapes = {f"blk.{index}.{name}": (48,) for index in range(3) for name in ["ssm_a", "ssm_dt.bias"]}
    return {f"{name}.weight": shape for name, shape in weights.items()} | rates


TITLE = "Qwen3.8-Flash-Next: 4 layers, 64 of 512 experts, vocabulary and n-gram table cut"
MODELS = {"qwen4_exp": RandomModel(TITLE, "qwen4exp", SETTINGS, all_shapes())}
