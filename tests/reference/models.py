"""Expected logits of tiny checkpoints from transformers, and logprobs of a real model.

Weights come from each tensor's name, so only a config and some logits are kept. Where a checkpoint can be
a GGUF file, its names there are kept too, once llama.cpp has run that file and agreed with transformers.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from common import REAL_MODEL, random_below, rounded, save, write_gguf

POSITIONS = [0, 1, 17, 40, 300, 900]
KEPT_LOGITS = slice(None, None, 11)

BASE: dict[str, Any] = {
    "vocab_size": 263,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.02,
    "rope_theta": 750000.0,
    "tie_word_embeddings": False,
}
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
}


def weights(name: str, shape: list[int]) -> NDArray[np.float32]:
    """Values of seven bits, which every float type holds exactly."""
    levels = (random_below(name, int(np.prod(shape)), 128) - 64).reshape(shape).astype(np.float32)
    if "norm" in name:
        return 1 + levels / 128
    return levels / np.float32(32 << (shape[-1].bit_length() - 1) // 2)


def gguf_metadata(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    name = "llama" if config.model_type == "mistral" else config.model_type
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in settings.items()}


def as_gguf(model: Any, tensors: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds each tensor's GGUF name, and returns what else the file holds."""
    config, metadata = model.config, gguf_metadata(model.config)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == metadata["general.architecture"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for tensor in tensors:
        tensor["gguf"] = names.get_name(tensor["name"], try_suffixes=[".weight", ".bias"])
        if architecture == gguf.MODEL_ARCH.LLAMA and tensor["name"].split(".")[-2] in ("q_proj", "k_proj"):
            tensor["interleave"] = config.head_dim
    vectors = {}
    if config.rope_parameters["rope_type"] == "llama3":
        unscaled = config.rope_parameters["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        vectors["rope_freqs.weight"] = (unscaled / model.model.rotary_emb.inv_freq.numpy()).round(6).tolist()
    return {"metadata": metadata, "vectors": vectors}


def llama_cpp_logits(recipe: dict[str, Any], tensors: list[dict[str, Any]], tokens: list[int]) -> NDArray[Any]:
    stored = {name: np.array(values, np.float32) for name, values in recipe["vectors"].items()}
    for tensor in tensors:
        values = weights(tensor["name"], tensor["shape"])
        if head := tensor.get("interleave"):
            values = values.reshape(len(values) // head, 2, head // 2, -1).swapaxes(1, 2).reshape(values.shape)
        stored[tensor["gguf"]] = values
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tiny.gguf"
        write_gguf(path, recipe["metadata"] | {"tokenizer.ggml.model": "no_vocab"}, stored)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads = 1024, 1
        context = llama_cpp.llama_init_from_model(model, options)
        rows = []
        for token in tokens:
            llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one((llama_cpp.llama_token * 1)(token), 1))
            rows.append(llama_cpp.llama_get_logits(context)[: BASE["vocab_size"]])
    return np.array(rows)


def tiny(case: str, changes: dict[str, Any]) -> None:
    fields = {"model_type": case.split("-")[0]} | BASE | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(fields))).float().eval()
    tensors: list[dict[str, Any]] = []
    for name, parameter in model.named_parameters():
        tensors.append({"name": name, "shape": list(parameter.shape)})
        parameter.copy_(torch.from_numpy(weights(name, list(parameter.shape))))
    tokens = random_below("tokens", POSITIONS[-1] + 1, BASE["vocab_size"]).tolist()
    logits = model(torch.tensor([tokens])).logits[0].numpy()

    recipe = None if fields.get("sliding_window") else as_gguf(model, tensors)
    if recipe:
        error = np.abs(llama_cpp_logits(recipe, tensors, tokens) - logits)[POSITIONS].max()
        print(f"{case}: llama.cpp is within {error:.4f}, where the logits' deviation is {logits.std():.2f}")
        if error > 0.05:
            raise SystemExit("llama.cpp reads the GGUF file as another model")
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
        tiny(case, changes)
    real()
