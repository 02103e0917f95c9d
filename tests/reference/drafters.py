"""Tiny checkpoints with MTP heads, and Gemma 4's assistant: the logits that transformers drafts from.

What llama.cpp's converter makes of an MTP head is kept too.
converter.py says what this needs. Arguments name the only cases to make.
"""

import copy
import ctypes
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, GenerationConfig
from transformers.generation.candidate_generator import (
    MTPCandidateGenerator,
    SinglePositionMultiTokenCandidateGenerator,
)

import conversion
import gemma4
import qwen4
import tiny
from cases import Config
from common import random_below, rounded, save, write_gguf
from converter import recipe_of
from models import KEPT_LOGITS, TOKENS, recorded, write_folder

# How many tokens are known at each draft. They lie on both sides of a block's edge.
LENGTHS = [41, 48, 49, 120]
WIDTH = tiny.DECODER["hidden_size"]

AFTER_LAST_LAYER: Config = {"num_nextn_predict_layers": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
OWN_MODULE: Config = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
OWN_MODULE |= {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
# How each differs from the checkpoint of its name in models/.
MTP_CASES: dict[str, Config] = {
    "deepseek_v3": AFTER_LAST_LAYER,
    "glm4_moe": AFTER_LAST_LAYER | {"architectures": ["Glm4MoeForCausalLM"]},
    "glm4_moe_lite": AFTER_LAST_LAYER | {"architectures": ["Glm4MoeLiteForCausalLM"]},
    "qwen3_5_text": OWN_MODULE | {"architectures": ["Qwen3_5ForCausalLM"]},
    "qwen4_exp_text": OWN_MODULE | {"ple_layer_ids": [1], "num_experts": 3},
    "qwen4_moe_text": OWN_MODULE | {"ple_layer_ids": [1]},
}

# The vocabulary must divide into clusters.
GEMMA4: Config = gemma4.DECODER | {"model_type": "gemma4_text", "vocab_size": 264, "hidden_size_per_layer_input": 0}
E_SERIES: Config = {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"] * 3, "num_kv_shared_layers": 2}
E_SERIES |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 264, "intermediate_size": 64}
CLUSTERS: Config = {"use_ordered_embeddings": True, "num_centroids": 33, "centroid_intermediate_top_k": 20}
# The settings of each model, and of its assistant.
ASSISTANTS: dict[str, tuple[Config, Config]] = {
    "gemma4-dense": (gemma4.VALUES_FROM_KEYS, {}),
    "gemma4-e_series": (E_SERIES, CLUSTERS),
}
# Stands for the logit of a token whose cluster was not chosen.
MASKED = -1000


def renamed(tensors: tiny.Tensors, old: str, new: str) -> tiny.Tensors:
    """Copies of the tensors whose names start with `old`."""
    return [each | {"name": new + each["name"][len(old) :]} for each in tensors if each["name"].startswith(old)]


def head_tensors(config: Config, tensors: tiny.Tensors) -> tiny.Tensors:
    """A head under its published names. Its layer has the shapes of the model's last."""
    last, streams = f"model.layers.{config['num_hidden_layers'] - 1}.", config.get("hc_count", 1)
    if "num_nextn_predict_layers" in config:
        layer = f"model.layers.{config['num_hidden_layers']}."
        shapes = {"eh_proj": [WIDTH, 2 * WIDTH], "enorm": [WIDTH], "hnorm": [WIDTH], "shared_head.norm": [WIDTH]}
        shapes |= {name: [config["vocab_size"], WIDTH] for name in ("embed_tokens", "shared_head.head")}
        own = [{"name": f"{layer}{name}.weight", "shape": shape} for name, shape in shapes.items()]
        return renamed(tensors, last, layer) + own
    shapes = {"pre_fc_norm_embedding": [WIDTH], "pre_fc_norm_hidden": [streams * WIDTH]}
    if streams > 1:
        shapes |= {"fc_embedding": [WIDTH, WIDTH], "fc_hidden": [WIDTH, WIDTH]}
    else:
        shapes |= {"fc": [WIDTH, 2 * WIDTH], "norm": [WIDTH]}
    own = [
        {"name": f"mtp.{name}.weight", "shape": shape} | ({"offset": 1} if "norm" in name else {})
        for name, shape in shapes.items()
    ]
    mixer = renamed(tensors, "model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    return renamed(tensors, last, "mtp.layers.0.") + own + mixer


def draft(num_tokens: int, rows: list[Any]) -> list[dict[str, Any]]:
    return [
        {"num_tokens": num_tokens, "num_drafted": depth, "logits": rounded(row[KEPT_LOGITS])}
        for depth, row in enumerate(rows)
    ]


def mtp_drafts(model: Any, num_tokens: int) -> list[dict[str, Any]]:
    """transformers drafts one token. The second comes from its layer's own state, as in llama.cpp."""
    generator = MTPCandidateGenerator(model, GenerationConfig(do_sample=False), {})
    head, states = generator.mtp_model, []
    if mixer := getattr(head.layers[0], "hyper_connection_mixer", None):
        mixer.register_forward_pre_hook(lambda _module, inputs: states.append(inputs[0]))
        # With its own cache the indexer counts rows from one and the keys from zero, so it selects the wrong keys.
        generator.mtp_cache = DynamicCache(config=model.config.get_mtp_config())
    else:
        head.layers[0].register_forward_hook(lambda _module, _inputs, output: states.append(output))

    tokens, positions = torch.tensor([TOKENS[:num_tokens]]), torch.arange(num_tokens)[None]
    outputs = model(tokens[:, :-1], **generator.model_kwargs_overrides)
    drafted, first = generator.get_candidates(tokens, {"position_ids": positions}, outputs, False, 0)
    _, second, _ = head(drafted[:, -1:], states[0][:, -1:], None, positions[:, -1:] + 1, generator.mtp_cache)
    return draft(num_tokens, [first[0, 0], second[0, 0]])


def check_in_llama_cpp(path: Path, model: Any, first_draft: dict[str, Any]) -> None:
    """llama.cpp's head must draft the same from the same hidden states."""
    model_options, options = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
    model_options.load_mtp = True
    options.ctx_type, options.n_threads, options.n_threads_batch = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, 1, 1
    loaded = llama_cpp.llama_model_load_from_file(bytes(path), model_options)
    context = loaded and llama_cpp.llama_init_from_model(loaded, options)
    if not context or not (batch := llama_cpp.llama_batch_ext_init(context)):
        raise SystemExit("llama.cpp refuses the GGUF file")
    tokens = TOKENS[: first_draft["num_tokens"]]
    states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0].numpy()
    for position, (token, state) in enumerate(zip(tokens[1:], states, strict=True)):
        index = llama_cpp.llama_batch_ext_add_token(batch, 0, token)
        row = llama_cpp.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, WIDTH)
        llama_cpp.llama_batch_ext_set_embd_state(batch, index, row)
        llama_cpp.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama_cpp.llama_pos(position)))
    llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
    llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
    theirs = np.array(llama_cpp.llama_get_logits(context)[: tiny.DECODER["vocab_size"]])
    tiny.require_agreement(path.stem, theirs[KEPT_LOGITS], np.array(first_draft["logits"]))


def with_mtp(name: str, folder: Path) -> None:
    config = recorded(name)["config"] | MTP_CASES[name]
    config = {key: value for key, value in config.items() if key not in ("num_mtp_layers", "mtp_layer_types")}
    if name.startswith("qwen4"):
        blank = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
        tensors = qwen4.write_weights(folder, blank)
    else:
        tensors = write_folder(folder, config)
    tensors += head_tensors(config, tensors)
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    tiny.write_files(folder, config, {}, [])

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if name in ("glm4_moe_lite", "qwen3_5_text", "qwen4_exp_text"):
        # transformers does not switch its MTP module on for these, but has it, and knows their tensors' names.
        model.config.num_mtp_layers = 1
        model.config.mtp_layer_types = getattr(model.config, "layer_types", [None])[-1:]
        model.config.mtp_mlp_layer_types = ["sparse"]
    if "num_nextn_predict_layers" in config:
        # It looks for the head only at the published models' depth.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config['num_hidden_layers']}\..*"]
    drafts = [row for num_tokens in LENGTHS for row in mtp_drafts(model, num_tokens)]

    recipe = None
    # The converter drops DeepSeek V3's head, and does not know `qwen4_moe`.
    if name not in ("deepseek_v3", "qwen4_moe_text"):
        (folder / "config.json").write_text(json.dumps(config))
        integers = [tensor for tensor in tensors if "integers" in tensor]
        tensors = [tensor for tensor in tensors if "integers" not in tensor]
        save_file({tensor["name"]: tiny.stored(tensor) for tensor in integers}, folder / "model-hash.safetensors")
        recipe = recipe_of(folder, tensors, {}, keeps_mtp=True)
        tensors += integers
        for tensor in tensors:
            if tensor["name"].startswith(("mtp.fc_embedding", "mtp.fc_hidden")):
                # Their rows take turns in the file, which the test sees to.
                tensor["pieces"] = [[*tensor["pieces"][0][:2], 0, [WIDTH * WIDTH], [1]]]
    if recipe and name == "qwen3_5_text":
        metadata = recipe["metadata"] | {"tokenizer.ggml.model": "no_vocab", "qwen35.vocab_size": config["vocab_size"]}
        write_gguf(folder / f"{name}.gguf", metadata, conversion.converted(tensors))
        check_in_llama_cpp(folder / f"{name}.gguf", model, drafts[0])
    save(f"drafters/{name}", {"config": config, "tensors": tensors, "gguf": recipe, "drafts": drafts})


def assistant_drafts(model: Any, assistant: Any, num_tokens: int) -> list[dict[str, Any]]:
    assistant.generation_config.num_assistant_tokens = 2
    embedding = model.get_input_embeddings()
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, embedding, GenerationConfig(max_length=1024))
    tokens = torch.tensor([TOKENS[:num_tokens]])
    outputs = model(tokens[:, :-1], **generator.model_kwargs_overrides)
    # transformers shows the assistant one or two keys beyond the model's window, depending on the step. llama.cpp
    # keeps to the window, and so does the engine, which has freed what lies outside it.
    in_window = model.config.sliding_window - 1
    shared = outputs.shared_kv_states
    shared["sliding_attention"] = tuple(states[:, :, -in_window:] for states in shared["sliding_attention"])
    rows = generator.get_candidates(tokens, {}, outputs, False, 0)[1][0]
    if assistant.config.use_ordered_embeddings:
        rows[rows == rows.min(-1, keepdim=True).values] = MASKED
    return draft(num_tokens, list(rows))


def with_assistant(name: str, folder: Path) -> None:
    changes, own = ASSISTANTS[name]
    config = GEMMA4 | changes
    tensors = write_folder(folder / "model", config)

    text = config | {"hidden_size": 64, "num_attention_heads": 2, "hidden_size_per_layer_input": 0}
    text |= {"num_hidden_layers": 2, "layer_types": GEMMA4["layer_types"], "num_kv_shared_layers": 2}
    text |= {"vocab_size_per_layer_input": 0}
    own_config = {"model_type": "gemma4_assistant", "backbone_hidden_size": WIDTH, "text_config": text} | own
    own_tensors = write_folder(folder / "assistant", own_config)
    for tensor in tensors + own_tensors:
        # Unlike the earlier Gemmas, these multiply by a norm's weights as they are.
        tensor.pop("offset", None)
        if tensor["name"].endswith("token_ordering"):
            tensor["integers"] = np.argsort(random_below("ordering", config["vocab_size"], 1 << 30)).tolist()
    for part, described in (("model", tensors), ("assistant", own_tensors)):
        save_file({tensor["name"]: tiny.stored(tensor) for tensor in described}, folder / part / "model.safetensors")

    model, assistant = (
        AutoModelForCausalLM.from_pretrained(folder / part, dtype=torch.float32, attn_implementation="eager")
        for part in ("model", "assistant")
    )
    drafts = [row for num_tokens in LENGTHS for row in assistant_drafts(model, assistant, num_tokens)]
    saved = {"config": own_config, "tensors": own_tensors, "drafts": drafts}
    save(f"assistants/{name}", saved | {"model_config": config, "model_tensors": tensors})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case, make in (dict.fromkeys(MTP_CASES, with_mtp) | dict.fromkeys(ASSISTANTS, with_assistant)).items():
        if case in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                make(case, Path(scratch))
