"""The configs of the tiny text models, as their differences from `tiny.DECODER`. An ellipsis leaves a key out."""

from typing import Any

import tiny

Config = dict[str, Any]

SHORT = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
YARN = {"rope_type": "yarn", "factor": 4.0} | SHORT
WINDOWS = {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}
NO_IDS = {"pad_token_id": None}
WHOLE_HEADS: Config = {"head_dim": ..., "num_attention_heads": 3, "num_key_value_heads": 1} | NO_IDS
LAYER_NORMS: Config = WHOLE_HEADS | {"rms_norm_eps": ...}


def longrope(pairs: int, step: float) -> Config:
    factors = {
        "short_factor": [1 + at / 8 for at in range(pairs)],
        "long_factor": [1 + at * step for at in range(pairs)],
    }
    return {"type": "longrope"} | factors


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
GROUPED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "n_shared_experts": 1}
GROUPED_EXPERTS |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
SCALED_EXPERTS: Config = GROUPED_EXPERTS | {"routed_scaling_factor": 1.5, "norm_topk_prob": True}
# llama.cpp gives the norms of queries and keys the model's epsilon, and transformers gives them this.
DELTA_NET: Config = {
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
}
DELTA_NET |= {"linear_value_head_dim": 16, "full_attention_interval": 2, "partial_rotary_factor": 0.5}
QWEN3_5 = DELTA_NET | {"rope_scaling": {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
# The same is true of the latents' norms.
LATENT: Config = {
    "head_dim": ...,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24} | SCALED_EXPERTS
DEEPSEEK = LATENT | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
SPARSE = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 200}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 0.8}
MAMBA: Config = {
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_d_head": 32,
    "mamba_chunk_size": 32,
}
GPT_OSS = LOCAL_EXPERTS | {"sliding_window": 21, "rope_scaling": YARN | {"truncate": False}}

# The part of a name before any hyphen is the model type. `window` and `only` have settings that GGUF lacks.
CASES: dict[str, Config] = {
    "llama": {},
    "llama-biases": {"head_dim": None, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-llama3": {"rope_scaling": LLAMA3},
    "llama-yarn": {"rope_scaling": YARN},
    "mistral": {"sliding_window": None, "num_key_value_heads": 1},
    "mistral-window": {"sliding_window": 21},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": {"num_attention_heads": 6, "head_dim": 16, "tie_word_embeddings": True},
    "qwen2-window": WINDOWS,
    "qwen3": {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64},
    "qwen3-window": WINDOWS,
    "qwen3_moe": EXPERTS | {"rope_scaling": YARN},
    "qwen3_moe-only": EXPERTS | WINDOWS | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_next": DELTA_NET | SHARED_EXPERT | {"rope_scaling": YARN},
    "qwen3_5_text": QWEN3_5 | {"num_hidden_layers": 3, "tie_word_embeddings": True},
    "qwen3_5_moe_text-stacked": QWEN3_5 | SHARED_EXPERT | {"intermediate_size": ...},
    "gemma": {"hidden_act": "gelu", "tie_word_embeddings": True},
    "gemma2": tiny.GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0},
    "gemma3_text": tiny.GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "phi": LAYER_NORMS | {"num_key_value_heads": 3, "layer_norm_eps": 0.02, "partial_rotary_factor": 0.375},
    "phi3": WHOLE_HEADS | SHORT | {"partial_rotary_factor": 0.75, "rope_scaling": longrope(12, 0.5)},
    "phi3-window": WHOLE_HEADS | {"sliding_window": 21},
    # transformers never takes this model's long factors, as its makers' code does, so here they are the short ones.
    "phimoe": WHOLE_HEADS
    | LOCAL_EXPERTS
    | {"attention_bias": True, "lm_head_bias": True}
    | {"rope_scaling": longrope(16, 1 / 8) | SHORT | dict.fromkeys(["short_mscale", "long_mscale"], 1.25**0.5)},
    # GGUF has no key for the jitter.
    "phimoe-only": WHOLE_HEADS | LOCAL_EXPERTS | {"router_jitter_noise": 0.2},
    "starcoder2": LAYER_NORMS | {"norm_epsilon": 0.02, "tie_word_embeddings": True},
    "starcoder2-window": LAYER_NORMS | {"sliding_window": 21},
    "deepseek_v2": DEEPSEEK | {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "deepseek_v2-only": DEEPSEEK
    | {"norm_topk_prob": False, "topk_method": "group_limited_greedy", "q_lora_rank": None},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": LATENT | SPARSE | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm": WHOLE_HEADS | {"head_dim": 32, "partial_rotary_factor": 0.5},
    "glm4": {"partial_rotary_factor": 0.5, "rope_scaling": YARN} | NO_IDS,
    "glm4_moe": SCALED_EXPERTS | {"n_group": 1, "topk_group": 1, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": LATENT | {"n_group": 1, "topk_group": 1},
    "glm_moe_dsa": LATENT | SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "smollm3": {"num_hidden_layers": 4, "tie_word_embeddings": True, "rope_scaling": YARN} | NO_IDS,
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "granitemoeshared": GRANITE | LOCAL_EXPERTS | {"shared_intermediate_size": 32},
    "granitemoehybrid": GRANITE
    | LOCAL_EXPERTS
    | MAMBA
    | {"shared_intermediate_size": 32, "layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    "granitemoehybrid-dense": GRANITE
    | MAMBA
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 160}
    | {"layer_types": ["attention", "attention"], "position_embedding_type": "rope"},
    "gpt_oss": GPT_OSS,
}
