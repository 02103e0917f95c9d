"""Expected logits of tiny checkpoints from transformers, and logprobs of a real model.

Weights come from each tensor's name, so only a config and some logits are kept. Where a checkpoint can be
a GGUF file, its names there are kept too, once llama.cpp has run that file and agreed with transformers.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tiny
from common import REAL_MODEL, random_below, rounded, save

POSITIONS = [0, 1, 17, 40, 300, 900]
KEPT_LOGITS = slice(None, None, 11)

SHORT = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
WINDOWS = {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}

# The part of a name before any hyphen is the model type.
CASES: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama-biases": {"head_dim": None, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-llama3": {"rope_scaling": LLAMA3},
    "llama-yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SHORT},
    "mistral": {"sliding_window": None, "num_key_value_heads": 1},
    "mistral-window": {"sliding_window": 21},
    "qwen2": {"num_attention_heads": 6, "head_dim": 16, "tie_word_embeddings": True},
    "qwen2-window": WINDOWS,
    "qwen3": {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64},
    "qwen3-window": WINDOWS,
    "gemma3_text": tiny.GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
}


def as_gguf(model: Any, tensors: tiny.Tensors) -> dict[str, Any]:
    """Adds each tensor's GGUF name, and returns what else the file holds."""
    config, vectors = model.config, {}
    architecture = tiny.GGUF_NAMES.get(config.model_type, config.model_type)
    tiny.name_for_gguf(tensors, architecture, config.head_dim)
    if config.rope_parameters.get("rope_type") == "llama3":
        unscaled = config.rope_parameters["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        vectors["rope_freqs.weight"] = (unscaled / model.model.rotary_emb.inv_freq.numpy()).round(6).tolist()
    return {"metadata": tiny.decoder_metadata(config, architecture), "vectors": vectors}


def llama_cpp_logits(recipe: dict[str, Any], tensors: tiny.Tensors, tokens: list[int]) -> NDArray[Any]:
    stored = {name: np.array(values, np.float32) for name, values in recipe["vectors"].items()}
    with tempfile.TemporaryDirectory() as folder:
        path, rows = Path(folder) / "tiny.gguf", []
        _, context = tiny.open_in_llama_cpp(path, recipe["metadata"], stored | tiny.converted(tensors))
        for token in tokens:
            tiny.decode(context, [token])
            rows.append(llama_cpp.llama_get_logits(context)[: tiny.DECODER["vocab_size"]])
    return np.array(rows)


def tiny_model(case: str, changes: dict[str, Any]) -> None:
    fields = {"model_type": case.split("-")[0]} | tiny.DECODER | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(fields))).float().eval()
    tensors: list[dict[str, Any]] = []
    for name, parameter in model.named_parameters():
        tensors.append(tiny.describe(name, list(parameter.shape), fields["model_type"]))
        parameter.copy_(torch.from_numpy(tiny.stored(tensors[-1])))
    tokens = random_below("tokens", POSITIONS[-1] + 1, fields["vocab_size"]).tolist()
    logits = model(torch.tensor([tokens])).logits[0].numpy()

    recipe = None if case.endswith("-window") else as_gguf(model, tensors)
    if recipe:
        tiny.require_agreement(case, llama_cpp_logits(recipe, tensors, tokens)[POSITIONS], logits[POSITIONS])
    rows = [{"position": position, "logits": rounded(logits[position, KEPT_LOGITS])} for position in POSITIONS]
    save(f"models/{case}", {"config": fields, "tensors": tensors, "gguf": recipe, "rows": rows})


def real() -> None:
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    shelves = " ".join(f"Shelf {number} holds {number * 37 % 101} jars." for number in range(110))
    chats = []
    for message in ["What is the capital of France?", f"{shelves} How many jars does shelf 3 hold?"]:
        chat = [{"role": "user", "content": message}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(
            **prompt, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        tops = [logits[0].log_softmax(0).topk(3) for logits in output.logits]
        answer = output.sequences[0, prompt["input_ids"].shape[1] :]
        chats.append(
            {
                "message": message,
                "prompt_tokens": prompt["input_ids"].shape[1],
                "answer": tokenizer.decode(answer, skip_special_tokens=True),
                "tokens": [top.indices.tolist() for top in tops],
                "logprobs": [rounded(top.values) for top in tops],
            }
        )
    save("smollm2", {"model": REAL_MODEL, "chats": chats})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case, changes in CASES.items():
        tiny_model(case, changes)
    real()
