"""Tiny checkpoints of MiniMax M2 and MiMo-V2-Flash, with their publishers' keys, and their GGUF files.

converter.py says what this needs. Arguments name the only cases to make. Run steady.py for them afterwards.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from cases import LOCAL_EXPERTS, Config
from common import save
from converted import checkpoint
from converter import recipe_of
from models import kept, rows_of

MINIMAX_M2: Config = LOCAL_EXPERTS | {
    "rotary_dim": 16,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "attn_type_list": [1, 1],
}
# transformers does not read the ropes or the layers from these keys, so they have the values that it assumes.
MIMO_V2_FLASH: Config = {
    "head_dim": 48,
    "v_head_dim": 32,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 48,
    "swa_v_head_dim": 32,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
    "partial_rotary_factor": 0.334,
    "hybrid_layer_pattern": [0, 1],
    "sliding_window": 20,
    "sliding_window_size": 20,
    "attention_chunk_size": 20,
    "attention_value_scale": 0.6,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "layernorm_epsilon": 0.02,
    "moe_layer_freq": [0, 1],
    "moe_intermediate_size": 64,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": None,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
CASES = {
    "minimax_m2": ("MiniMaxM2ForCausalLM", MINIMAX_M2),
    "mimo_v2_flash": ("MiMoV2FlashForCausalLM", MIMO_V2_FLASH),
}


def tiny_model(case: str, folder: Path) -> None:
    fields, tensors, model = checkpoint(folder, *CASES[case])
    rows = kept(rows_of(model))
    if case == "mimo_v2_flash":
        # The converter fails on the ropes as transformers reads them, and reads a config of an unknown type by itself.
        # The window that it writes must count a token's own position, as transformers' does.
        changes = {"model_type": "unknown", "sliding_window": model.config.sliding_window}
        (folder / "config.json").write_text(json.dumps(fields | changes))
    recipe = recipe_of(folder, tensors, {})
    save(f"models/{case}", {"config": fields, "tensors": tensors, "gguf": recipe, "rows": rows})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            tiny_model(name, Path(scratch))
