"""Tiny checkpoints of LFM and Nemotron-H, with their logits and what llama.cpp's converter makes of them.

converter.py says what this needs. Arguments name the only cases to make.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import adapters
from cases import NO_IDS, WHOLE_HEADS, Config
from common import save
from converted import checkpoint
from converter import recipe_of
from models import kept, rows_of

LFM: Config = {"rms_norm_eps": ..., "norm_eps": 0.02, "tie_word_embeddings": True, "conv_L_cache": 3} | NO_IDS
LFM2: Config = LFM | WHOLE_HEADS | {"layer_types": ["conv", "full_attention"]}
# These make a width of 160: two thirds of 200, times 1.1, rounded up.
ADJUSTED_WIDTH: Config = {
    "intermediate_size": ...,
    "block_ff_dim": 200,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.1,
    "block_multiple_of": 32,
}
LFM2_EXPERTS: Config = {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LFM3: Config = LFM | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "sliding_attention"],
    "conv_L_cache": 7,
    "sliding_window": 21,
    "rope_theta": ...,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 750000.0, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 5000.0},
    },
}
NEMOTRON: Config = NO_IDS | {
    "rms_norm_eps": ...,
    "layer_norm_epsilon": 0.02,
    "num_hidden_layers": 3,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 32,
    "mlp_hidden_act": "relu2",
}
NEMOTRON_EXPERTS: Config = {
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
LATENT_EXPERTS = NEMOTRON_EXPERTS | {"moe_latent_size": 32, "num_nextn_predict_layers": 1}

# For each file of expected values: the model's class, and how its config differs from `tiny.DECODER`.
CASES: dict[str, tuple[str, Config]] = {
    "models/lfm2": ("Lfm2ForCausalLM", LFM2 | ADJUSTED_WIDTH),
    "models/lfm2_moe": ("Lfm2MoeForCausalLM", LFM2 | LFM2_EXPERTS),
    "models/lfm3": ("Lfm3ForCausalLM", LFM3),
    "models/nemotron_h": ("NemotronHForCausalLM", NEMOTRON | LATENT_EXPERTS | {"hybrid_override_pattern": "M*E"}),
    "converted/nemotron_h-nano": (
        "NemotronHForCausalLM",
        NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*"},
    ),
    "converted/nemotron_h-dense": ("NemotronHForCausalLM", NEMOTRON | {"hybrid_override_pattern": "M*-"}),
}
NEMOTRON_TARGETS = ["q_proj", "k_proj", "o_proj", "in_proj", "fc1_latent_proj", "fc2_latent_proj"]
LORAS = {
    "lfm3-lora": ("lfm3", adapters.ALL),
    "nemotron_h-lora": ("nemotron_h", adapters.ALL | {"target_modules": NEMOTRON_TARGETS}),
}


def describe(case: str, folder: Path) -> dict[str, Any]:
    fields, tensors, model = checkpoint(folder, *CASES[case])
    rows = kept(rows_of(model))
    # The converter takes a config with transformers' defaults for that of a mixture, so it is given the file's own.
    options: dict[str, Any] = {"hparams": dict(fields)} if case.endswith("-dense") else {}
    recipe = recipe_of(folder, tensors, options)
    if "num_nextn_predict_layers" in fields:
        # transformers does not save the layers for multi-token prediction, which published checkpoints have.
        tensors.append({"name": "mtp.layers.0.mixer.q_proj.weight", "shape": [128, 96]})
    return {"config": fields, "gguf": recipe, "tensors": tensors, "rows": rows}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case in CASES:
        if Path(case).name in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                save(case, describe(case, Path(scratch)))
    adapters.LORAS.update(LORAS)
    for case in LORAS:
        if case in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                adapters.lora(case, Path(scratch))
