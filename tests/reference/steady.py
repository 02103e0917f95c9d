"""What transformers gives for the tiny mixtures of experts when every expert, and every earlier token, is chosen.

In so small a model one other choice changes everything, so the tests of rounding use these. Run it after the scripts
that describe the checkpoints. Arguments name the only cases to make.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.phimoe import modeling_phimoe

import conversion
import ternary
import tiny
from common import EXPECTED, rounded, save
from models import KEPT_LOGITS, logits_of, write_folder
from vision import inputs_of

EXPERT_COUNTS = ["n_routed_experts", "num_local_experts", "num_experts"]


def choose_all(config: dict[str, Any]) -> bool:
    """Changes the config as `Tiny::choosing_all` does, and says whether it has experts."""
    text = config.get("text_config", config)
    experts = next((text[key] for key in EXPERT_COUNTS if text.get(key)), 0)
    changes = {"num_experts_per_tok": experts, "n_group": 1, "topk_group": 1, "index_topk": 1024}
    text |= {key: value for key, value in changes.items() if key in text}
    if "indexer_budget" in text:
        text["indexer_budget"] = 1200
    if "top_k_experts" in text:
        text["top_k_experts"] = experts
    return experts > 0


def mix_all(scores: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers' sparsemixer always takes two experts. Without jitter, each has a weight of one."""
    return torch.ones_like(scores), torch.arange(scores.shape[-1]).expand_as(scores)


def unfolded_weights(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The F32 twin of a folded model whose converter reorders nothing, and whose signs are all one."""
    tensors = write_folder(folder, saved["config"])
    architecture = saved["gguf"]["metadata"]["general.architecture"]
    conversion.name_tensors(tensors, architecture, AutoConfig.for_model(**saved["config"]))
    weights = {}
    for tensor in tensors:
        name = tensor.get("gguf") or tensor["pieces"][0][0]
        values = tiny.stored(tensor)
        if shape := saved["ternary"].get(name):
            values = ternary.unfolded(ternary.ternary(name, shape), np.ones(shape[-1])).astype(np.float32)
            values = values[int(tensor["name"].split(".")[-3])] if len(shape) == 3 else values
        weights[tensor["name"]] = values
    return weights


def chat_logits(saved: dict[str, Any], folder: Path) -> list[Any]:
    """For each chat, the logits before each token of its recorded answer."""
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    chats = []
    for chat in saved["chats"]:
        ids = chat["prompt"] + chat["answer"]
        output = model.generate(
            **inputs_of(processor, chat["messages"]).to(torch.float32),
            max_new_tokens=len(chat["answer"]),
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, so_far, ids=ids: [ids[len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        chats.append([rounded(row[0, KEPT_LOGITS]) for row in output.logits])
    return chats


def expected_of(saved: dict[str, Any], folder: Path) -> list[Any]:
    for tensor in saved["tensors"]:
        if tensor["name"].endswith("tid2eid"):
            # This table has a column for each of a token's experts.
            tensor["shape"][1] = saved["config"]["num_experts_per_tok"]
    weights = {tensor["name"]: tiny.stored(tensor) for tensor in saved["tensors"]}
    weights = unfolded_weights(saved, folder) if "ternary" in saved else weights
    tiny.write_files(folder, saved["config"], saved.get("files", {}), saved.get("more_tokens", []))
    save_file(weights, folder / "model.safetensors")
    if "chats" in saved:
        return chat_logits(saved, folder)
    return [rounded(row[KEPT_LOGITS]) for row in logits_of(folder)[1]]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    modeling_phimoe.sparsemixer = mix_all
    for group in ("models", "vision", "folded"):
        for path in sorted((EXPECTED / group).glob("*.json")):
            saved = json.loads(path.read_text())
            if (path.stem in sys.argv or len(sys.argv) == 1) and choose_all(saved["config"]):
                with tempfile.TemporaryDirectory() as scratch:
                    save(f"steady/{group}-{path.stem}", {"logits": expected_of(saved, Path(scratch))})
