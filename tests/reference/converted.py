"""Tiny checkpoints as llama.cpp's own converter writes them, with what transformers computes from the originals.

converter.py says what this needs. Arguments name the only cases to make.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.numpy import save_file

import tiny
from cases import (
    DELTA_NET,
    LLAMA3,
    LOCAL_EXPERTS,
    NO_IDS,
    QWEN3_5,
    SHARED_EXPERT,
    WHOLE_HEADS,
    WINDOWS,
    YARN,
    Config,
    longrope,
)
from common import EXPECTED, rounded, save
from converter import recipe_of
from models import kept, rows_of

TEXTS = [
    "quiet harbour",
    "A",
    "The boats came in at dusk, one by one, low in the water, and the gulls came after them.",
]
FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}
GLM_ROPE = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5, "rope_theta": 5e5}
PHI_CONTEXT = {"original_max_position_embeddings": 4096}
PHI_ROPE = longrope(16, 0.5) | PHI_CONTEXT | dict.fromkeys(["short_mscale", "long_mscale"], 1.243163121016122)
MINISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3, "rope_theta": 1e6}
LLAMA4: Config = {"intermediate_size": 32, "intermediate_size_mlp": 160, "num_experts_per_tok": 1} | NO_IDS
GEMMA3N: Config = {
    "intermediate_size": [96, 64, 96, 64],
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention", "full_attention", "sliding_attention"],
    "activation_sparsity_pattern": [0.95, 0.3, 0.0, 0.0],
    "num_kv_shared_layers": 1,
    "sliding_window": 21,
    "vocab_size_per_layer_input": 263,
    "hidden_size_per_layer_input": 32,
    "laurel_rank": 8,
    "altup_num_inputs": 4,
    "altup_active_idx": 0,
    "tie_word_embeddings": True,
}

# For each: its class, how its config differs from `tiny.DECODER`, and the converter's options.
DECODERS: dict[str, tuple[str, Config, dict[str, bool]]] = {
    "qwen35": ("Qwen3_5ForCausalLM", QWEN3_5, {}),
    "qwen35moe-fused": ("Qwen3_5MoeForCausalLM", QWEN3_5 | SHARED_EXPERT | {"num_experts": 3}, FUSED),
    "qwen3next-fused": ("Qwen3NextForCausalLM", DELTA_NET | SHARED_EXPERT | {"num_experts": 3}, FUSED),
    "glm4-sections": ("Glm4ForCausalLM", {"rope_parameters": GLM_ROPE} | NO_IDS, {}),
    "phimoe": (
        "PhimoeForCausalLM",
        WHOLE_HEADS
        | LOCAL_EXPERTS
        | PHI_CONTEXT
        | {"num_local_experts": 3, "max_position_embeddings": 131072, "rope_scaling": PHI_ROPE},
        {},
    ),
    "mistral3": ("Ministral3ForCausalLM", {"rope_parameters": MINISTRAL_ROPE, "rope_theta": ...}, {}),
    "llama4-scout": (
        "Llama4ForCausalLM",
        LLAMA4
        | {"num_hidden_layers": 4, "num_local_experts": 4, "interleave_moe_layer_step": 2, "rope_scaling": LLAMA3},
        {},
    ),
    "llama4-maverick": (
        "Llama4ForCausalLM",
        LLAMA4 | {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False},
        {},
    ),
    "gemma3n": ("Gemma3nForCausalLM", GEMMA3N, {}),
    "smollm3-ropes": ("SmolLM3ForCausalLM", {"no_rope_layers": [0, 1]} | NO_IDS, {}),
    "llama-yarn-fused": (
        "LlamaForCausalLM",
        {"rope_scaling": YARN | {"attention_factor": 1.4, "truncate": False}},
        FUSED,
    ),
}
# Decoders whose tokens see each other. GGUF has no key for Qwen 2's window.
EMBEDDERS: dict[str, tuple[str, Config]] = {
    "qwen2-bidirectional": ("Qwen2ForCausalLM", {"is_causal": False}),
    "qwen2-bidirectional-window": ("Qwen2ForCausalLM", WINDOWS | {"sliding_window": 9, "is_causal": False}),
    "qwen3-bidirectional": ("Qwen3ForCausalLM", {"use_bidirectional_attention": True}),
    "qwen35-bidirectional": ("Qwen3_5ForCausalLM", QWEN3_5 | {"is_causal": False}),
}
# Checkpoints of vision_folders.py, with their classes.
VIEWERS = {"qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration", "mistral3": "Mistral3ForConditionalGeneration"}
# Publishers' spellings, where transformers has another.
PUBLISHED_CLASSES = {"PhimoeForCausalLM": "PhiMoEForCausalLM"}


def checkpoint(folder: Path, name: str, changes: Config) -> tuple[Config, tiny.Tensors, Any]:
    """Writes a tiny checkpoint, and returns its config, its tensors and the model."""
    maker = getattr(transformers, name)
    names = {"model_type": maker.config_class.model_type, "architectures": [PUBLISHED_CLASSES.get(name, name)]}
    fields = {key: value for key, value in (names | tiny.DECODER | changes).items() if value is not ...}
    blank = maker(transformers.AutoConfig.for_model(**copy.deepcopy(fields)))
    tensors = tiny.write_folder(folder, blank, fields, {}, [])
    if name.startswith("Gemma3n"):
        # Unlike other Gemmas', its norms are stored as they are used.
        tensors = [{key: value for key, value in tensor.items() if key != "offset"} for tensor in tensors]
        save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    return fields, tensors, maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def decoder(case: str, folder: Path) -> dict[str, Any]:
    name, changes, options = DECODERS[case]
    fields, tensors, model = checkpoint(folder, name, changes)
    rows = kept(rows_of(model))
    return {"config": fields, "gguf": recipe_of(folder, tensors, options), "tensors": tensors, "rows": rows}


def embedder(case: str, folder: Path) -> dict[str, Any]:
    fields, tensors, model = checkpoint(folder, *EMBEDDERS[case])
    model.config.is_causal = False  # The only spelling that transformers reads in these families.
    embeddings = []
    for text in TEXTS:
        mean = model.model(torch.tensor([list(text.encode())]), use_cache=False).last_hidden_state[0].mean(0)
        embeddings.append({"text": text, "prompt": None, "values": rounded((mean / mean.norm())[::4])})
    recipe = None if case.endswith("-window") else recipe_of(folder, tensors, {})
    return {"config": fields, "gguf": recipe, "tensors": tensors, "embeddings": embeddings}


def restored(base: str, folder: Path) -> dict[str, Any]:
    """Writes the folder of a checkpoint that another script has described."""
    saved: dict[str, Any] = json.loads((EXPECTED / f"{base}.json").read_text())
    dropped = ("gguf", "pieces", "in_projector")
    saved["tensors"] = [{key: each[key] for key in each if key not in dropped} for each in saved["tensors"]]
    tiny.write_files(folder, saved["config"], saved["files"], saved.get("more_tokens", []))
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in saved["tensors"]}, folder / "model.safetensors")
    return saved


def reranker(_: str, folder: Path) -> dict[str, Any]:
    """The converter drops BERT's pooler, and llama.cpp applies the classifier to the first token's state."""
    saved = restored("readers/bert-reranker", folder)
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    encode = transformers.AutoTokenizer.from_pretrained(folder)
    scores = []
    for case in saved["scores"]:
        states = model.bert(**encode(*case["texts"], truncation=True, return_tensors="pt")).last_hidden_state
        scores.append(case | {"values": rounded(model.classifier(states[0, 0]).sigmoid())})
    recipe = recipe_of(folder, saved["tensors"], FUSED)
    recipe["metadata"] |= {key: value for key, value in saved["gguf"]["metadata"].items() if "tokenizer" in key}
    return {"base": "readers/bert-reranker", "gguf": recipe, "tensors": saved["tensors"], "scores": scores}


def viewer(case: str, folder: Path) -> dict[str, Any]:
    name = case.removesuffix("-mmproj")
    saved = restored(f"vision/{name}", folder)
    # The converter wants a config that states all its defaults, as published ones do.
    config = transformers.AutoConfig.from_pretrained(folder)
    config.architectures = [VIEWERS[name]]
    config.save_pretrained(folder)
    recipe = recipe_of(folder, saved["tensors"], {}, has_projector=True)
    return {"base": f"vision/{name}", "gguf": recipe, "tensors": saved["tensors"]}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    makers = dict.fromkeys(DECODERS, decoder) | dict.fromkeys(EMBEDDERS, embedder) | {"bert-no-pooler": reranker}
    for case, make in (makers | {f"{name}-mmproj": viewer for name in VIEWERS}).items():
        if case in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                save(f"converted/{case}", make(case, Path(scratch)))
