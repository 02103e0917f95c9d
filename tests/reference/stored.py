"""A smaller Llama, for the files that the tests keep whole, and the UQFF folder that mistral.rs writes of it."""

import json
import shutil
import tempfile
from pathlib import Path

import mistralrs
import torch

import models
import tiny
from common import EXPECTED, save

CONFIG = tiny.DECODER | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
TYPES = {"q_proj": "Q4_0", "k_proj": "AFQ4", "v_proj": "FP8", "o_proj": "HQQ8", "gate_proj": "HQQ4", "up_proj": "F8Q8"}


def main(scratch: Path) -> None:
    folder, written = scratch / "model", EXPECTED / "stored/mistral.rs"
    tensors = models.write_folder(folder, CONFIG)
    model, rows = models.logits_of(folder)
    recipe = models.as_gguf(model, tensors)
    save("stored/model", {"config": CONFIG, "tensors": tensors, "gguf": recipe, "rows": models.kept(rows)})

    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "<|im_end|>"}))
    (folder / "generation_config.json").unlink()
    (scratch / "topology.yml").write_text(json.dumps({f"/{name}/": {"isq": kind} for name, kind in TYPES.items()}))
    shutil.rmtree(written, ignore_errors=True)
    which = mistralrs.Which.Plain(
        str(folder), topology=str(scratch / "topology.yml"), write_uqff=str(written / "tiny.uqff")
    )
    mistralrs.Runner(which, in_situ_quant="Q8_0")
    (written / "uqff_report.json").unlink()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
