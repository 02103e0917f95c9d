"""Expected logits of tiny checkpoints from transformers, and logprobs of a real model.

Weights come from each tensor's name, so only a config and some logits are kept. Where a checkpoint can be
a GGUF file, its names there are kept too, once llama.cpp has run that file and agreed with transformers.
Arguments name the only cases to make.
"""

import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Mistral4Config, Mistral4ForCausalLM

import conversion
import tiny
from cases import CASES, GPT_OSS, YARN
from common import EXPECTED, REAL_MODEL, random_below, rounded, save

POSITIONS = [0, 1, 17, 40, 300, 900]
TOKENS = random_below("tokens", POSITIONS[-1] + 1, tiny.DECODER["vocab_size"]).tolist()
KEPT_LOGITS = slice(None, None, 11)

# transformers lists it only as the decoder of a vision model. The library's own classes cannot be registered.
AutoModelForCausalLM._model_mapping._extra_content[Mistral4Config] = Mistral4ForCausalLM


def as_gguf(model: Any, tensors: tiny.Tensors) -> dict[str, Any]:
    """Adds each tensor's GGUF name, and returns what else the file holds."""
    config, architecture, rope = model.config, conversion.architecture_of(model.config), model.config.rope_parameters
    conversion.name_tensors(tensors, architecture, config)
    vectors = {
        f"rope_factors_{kind}.weight": rope[key] for kind in ("long", "short") if (key := f"{kind}_factor") in rope
    }
    if rope.get("rope_type") == "llama3":
        unscaled = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        vectors["rope_freqs.weight"] = (unscaled / model.model.rotary_emb.inv_freq.numpy()).round(6).tolist()
    return {"metadata": conversion.metadata(config, architecture), "vectors": vectors}


def check_in_llama_cpp(case: str, recipe: dict[str, Any], tensors: tiny.Tensors, rows: Any) -> None:
    stored = {name: np.array(values, np.float32) for name, values in recipe["vectors"].items()}
    theirs = tiny.llama_cpp_logits(recipe["metadata"], stored | conversion.converted(tensors), TOKENS)[POSITIONS]
    # llama.cpp chooses LongRoPE's factors by the size of its context, and transformers by that of the sequence.
    compared = slice(-2 if "rope_factors_long.weight" in stored else 0, None)
    if case == "phimoe":
        print(f"{case}: llama.cpp reads it, but has other norms and routing: {np.abs(theirs - rows).max():.2f} apart")
    else:
        tiny.require_agreement(case, theirs[compared], rows[compared])


def recorded(case: str) -> Any:
    return json.loads((EXPECTED / f"models/{case}.json").read_text())


def rows_of(model: Any) -> Any:
    """The logits after each prefix. A sequence's length can change its rope, so each is run alone."""
    return np.array([model(torch.tensor([TOKENS[: at + 1]])).logits[0, -1].numpy() for at in POSITIONS])


def logits_of(folder: Path) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").float()
    return model, rows_of(model)


def write_folder(folder: Path, fields: dict[str, Any], is_original: bool = True) -> tiny.Tensors:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(fields)))
    return tiny.write_folder(folder, model, fields, {}, [], is_original)


def kept(rows: Any) -> list[dict[str, Any]]:
    return [{"position": at, "logits": rounded(row[KEPT_LOGITS])} for at, row in zip(POSITIONS, rows, strict=True)]


def tiny_model(case: str, changes: dict[str, Any], folder: Path) -> None:
    fields = {"model_type": case.split("-")[0]} | tiny.DECODER | changes
    fields = {key: value for key, value in fields.items() if value is not ...}
    tensors = write_folder(folder, fields, is_original=not case.endswith("-stacked"))
    model, rows = logits_of(folder)
    recipe = None if case.endswith(("-window", "-only")) else as_gguf(model, tensors)
    if recipe and case == "gpt_oss":
        # llama.cpp rounds the range of YaRN's blend to whole pairs, which this model does not.
        (folder / "config.json").write_text(json.dumps(fields | {"rope_scaling": YARN}))
        check_in_llama_cpp(case, recipe, tensors, logits_of(folder)[1])
    elif recipe:
        check_in_llama_cpp(case, recipe, tensors, rows)
    save(f"models/{case}", {"config": fields, "tensors": tensors, "gguf": recipe, "rows": kept(rows)})


def mxfp4(folder: Path) -> None:
    """GPT-OSS as it is published, with its experts as codes and scales."""
    fields, tensors = {"model_type": "gpt_oss"} | tiny.DECODER | GPT_OSS, []
    for tensor in write_folder(folder, fields):
        if tensor["name"].endswith("_proj"):
            experts, inputs, outputs = tensor["shape"]
            blocks = [experts, outputs, inputs // 32]
            tensors.append({"name": tensor["name"] + "_blocks", "shape": [*blocks, 16], "bytes": [0, 256]})
            tensors.append({"name": tensor["name"] + "_scales", "shape": blocks, "bytes": [121, 3]})
        else:
            tensors.append(tensor)
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    fields["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    (folder / "config.json").write_text(json.dumps(fields))
    save("formats/mxfp4", {"config": fields, "tensors": tensors, "rows": kept(logits_of(folder)[1])})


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
    makers = {case: partial(tiny_model, case, changes) for case, changes in CASES.items()}
    for name, make in (makers | {"mxfp4": mxfp4, "real": lambda _: real()}).items():
        if name in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                make(Path(scratch))
