"""Expected scores from sentence-transformers for a tiny Qwen3-Reranker, with the GGUF file that the converter makes.

converter.py says what this needs.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from sentence_transformers import CrossEncoder

import tiny
from common import rounded, save
from converter import recipe_of

QUERY = "What causes the tides?"
DOCUMENTS = ["The pull of the moon.", "A", "Tide is a brand of detergent, and it is sold in 東京."]
ANSWERS = ["yes", "no"]
CONFIG = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]} | tiny.DECODER
TEMPLATE = """<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ messages | selectattr("role", "eq", "system") | map(attribute="content") | first \
| default("Given a web search query, retrieve relevant passages that answer the query") }}
<Query>: {{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}
<Document>: {{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}<|im_end|>
<|im_start|>assistant
<think>

</think>


"""
MODULES = [
    ("", "base.modules.transformer.Transformer"),
    ("1_LogitScore", "cross_encoder.modules.logit_score.LogitScore"),
]
LOGITS = {"method": "forward", "method_output_name": "logits"}
SENTENCE_CONFIG = {"model_type": "CrossEncoder"}
FILES: dict[str, Any] = {
    "modules.json": [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.{kind}"}
        for at, (path, kind) in enumerate(MODULES)
    ],
    "1_LogitScore/config.json": {"true_token_id": 260, "false_token_id": 261},
    "sentence_bert_config.json": {
        "transformer_task": "text-generation",
        "modality_config": {"text": LOGITS, "message": LOGITS | {"format": "flat"}},
        "module_output_name": "causal_logits",
    },
    "config_sentence_transformers.json": SENTENCE_CONFIG,
    "tokenizer_config.json": {"chat_template": TEMPLATE},
}
INSTRUCTED = SENTENCE_CONFIG | {
    "prompts": {"query": "Find the cause"},
    "default_prompt_name": "query",
    "activation_fn": "torch.nn.modules.linear.Identity",
}


def scores(folder: Path, is_tied: bool = False) -> list[float]:
    reranker = CrossEncoder(str(folder))
    if is_tied:
        reranker.model.lm_head.weight = reranker.model.model.embed_tokens.weight
    return rounded(reranker.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1))


def describe(folder: Path) -> dict[str, Any]:
    blank = transformers.Qwen3ForCausalLM(transformers.AutoConfig.for_model(**CONFIG))
    tensors = tiny.write_folder(folder, blank, CONFIG, FILES, ANSWERS)
    results = {"scores": scores(folder), "tied_scores": scores(folder, is_tied=True)}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(INSTRUCTED))
    results["instructed_scores"] = scores(folder)

    recipe = recipe_of(folder, tensors, {})
    key = "tokenizer.chat_template.rerank"
    recipe["metadata"][key] = gguf.GGUFReader(folder / "TEXT.gguf").fields[key].contents()
    checkpoint = {"config": CONFIG, "files": FILES, "more_tokens": ANSWERS, "tensors": tensors, "gguf": recipe}
    return checkpoint | {"query": QUERY, "documents": DOCUMENTS, "instructed_config": INSTRUCTED} | results


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    # The converter knows a reranker by its folder's name.
    with tempfile.TemporaryDirectory(suffix="Qwen3-Reranker") as scratch:
        save("converted/qwen3-reranker", describe(Path(scratch)))
