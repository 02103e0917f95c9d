"""Expected embeddings and scores for BERT's descendants, with the GGUF files that llama.cpp's converter makes of them.

converter.py says what this needs. Arguments name the only cases to make.
"""

import copy
import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer

import tiny
from common import rounded, save
from configs import abridged
from converter import recipe_of
from readers import ENCODER, PAIRS, TEXTS, TOKENIZERS, framed, module_files

Json = dict[str, Any]
# A tokenizer.json, a tokenizer_config.json, and the `tokenizer.ggml.` keys.
TokenizerFiles = tuple[Json, Json, Json]


@dataclass(frozen=True)
class Case:
    maker: str
    config: Json
    tokenizer: TokenizerFiles
    # An embedder's pooling mode. A classifier has none.
    pooling: str | None = None
    has_gguf: bool = False
    # The config that the engine is given, if the publisher's own code has another than transformers.
    published: Json = field(default_factory=dict)


NO_TYPES = {"model_input_names": ["input_ids", "attention_mask"]}
WORD_PIECE, UNIGRAM = TOKENIZERS["bert"], TOKENIZERS["xlm-roberta"]
BYTES = (
    framed(("<s>", 256), ("<|im_end|>", 258), "BertProcessing"),
    NO_TYPES,
    {"pre": "modern-bert"} | dict.fromkeys(["add_bos_token", "add_eos_token", "add_sep_token"], True),
)
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
OWN_CODE = {"auto_map": {"AutoModel": "modeling.Model"}}

DISTILBERT = {
    "vocab_size": 263,
    "dim": 96,
    "hidden_dim": 160,
    "n_layers": 2,
    "n_heads": 4,
    "max_position_embeddings": 82,
    "activation": "gelu",
    "sinusoidal_pos_embds": False,
    "tie_weights_": True,
    "id2label": {"0": "NEGATIVE", "1": "POSITIVE"},
}
NOMIC = ENCODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
NOMIC_OFF = """causal mlp_fc1_bias mlp_fc2_bias parallel_block parallel_block_tied_norm prenorm qkv_proj_bias
    reorder_and_upcast_attn rotary_emb_interleaved scale_attn_by_inverse_layer_idx use_rms_norm"""
NOMIC_ON = """dense_seq_output fused_bias_fc fused_dropout_add_ln scale_attn_weights summary_proj_to_labels
    summary_use_proj use_flash_attn use_xentropy"""
NOMIC_OWN = {
    "vocab_size": 263,
    "n_embd": 96,
    "n_inner": 160,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 8192,
    "max_trained_positions": 2048,
    "layer_norm_epsilon": 0.02,
    "activation_function": "swiglu",
    "rotary_emb_base": 50,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": 2,
    "pad_vocab_size_multiple": 1,
    "summary_type": "cls_index",
    "type_vocab_size": 2,
    **dict.fromkeys(NOMIC_OFF.split(), False),
    **dict.fromkeys(NOMIC_ON.split(), True),
}
GTE_OWN = {
    "model_type": "new",
    "architectures": ["NewForSequenceClassification"],
    "layer_norm_type": "layer_norm",
    "position_embedding_type": "rope",
    "pack_qkv": True,
    "rope_theta": 200,
    "rope_scaling": {"type": "ntk", "factor": 8.0},
    "type_vocab_size": 1,
    **dict.fromkeys(["logn_attention_clip1", "logn_attention_scale", "unpad_inputs"], False),
}
# transformers lacks that scaling. This is vLLM's `NTKScalingRotaryEmbedding` for heads of 24, as a linear one.
GTE_NTK = {"rope_type": "linear", "rope_theta": 200.0 * 8, "factor": 8 ** (2 / 24)}
MODERNBERT = ENCODER | {
    "num_hidden_layers": 3,
    "norm_eps": 0.02,
    "local_attention": 12,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 5000.0,
    "local_rope_theta": 30.0,
    "position_embedding_type": "absolute",
    "pad_token_id": 257,
    **dict.fromkeys(["bos_token_id", "cls_token_id"], 256),
    **dict.fromkeys(["eos_token_id", "sep_token_id"], 258),
}
EMBEDDING_GEMMA2 = {
    "model_type": "embedding_gemma2_text",
    "vocab_size": 263,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "per_layer_config": {"1": {"head_dim": 32, "num_key_value_heads": 1}},
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {"rope_type": "default", "rope_theta": 5000.0},
    },
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.02,
    "hidden_size_per_layer_input": 32,
    "embedding_dim": 96,
}

FAMILIES = ["distilbert", "mpnet", "nomic_bert", "gte", "modernbert", "embedding_gemma2"]
CASES = {
    "distilbert-labels": Case(
        "DistilBertForSequenceClassification",
        DISTILBERT,
        (WORD_PIECE[0], WORD_PIECE[1] | NO_TYPES, WORD_PIECE[2]),
        has_gguf=True,
    ),
    "mpnet-mean": Case("MPNetModel", ENCODER | {"relative_attention_num_buckets": 32}, UNIGRAM, "mean_tokens"),
    "mpnet-reranker": Case("MPNetForSequenceClassification", ENCODER | ONE_LABEL, UNIGRAM),
    "nomic-mean": Case(
        "NomicBertModel", NOMIC | NOMIC_OWN, WORD_PIECE, "mean_tokens", has_gguf=True, published=NOMIC_OWN | OWN_CODE
    ),
    "nomic-reranker": Case("NomicBertForSequenceClassification", NOMIC | ONE_LABEL, WORD_PIECE),
    "gte-cls": Case("GteModel", NOMIC | {"type_vocab_size": 0}, UNIGRAM, "cls_token"),
    "gte-new-reranker": Case(
        "GteForSequenceClassification",
        ENCODER | ONE_LABEL | {"rope_parameters": GTE_NTK},
        UNIGRAM,
        published=ENCODER | ONE_LABEL | GTE_OWN | OWN_CODE,
    ),
    "modernbert-cls": Case("ModernBertModel", MODERNBERT, BYTES, "cls_token", has_gguf=True),
    "modernbert-reranker": Case(
        "ModernBertForSequenceClassification",
        MODERNBERT | ONE_LABEL | {"classifier_pooling": "mean", "hidden_activation": "silu"},
        BYTES,
        has_gguf=True,
    ),
    "embedding-gemma2": Case(
        "EmbeddingGemma2Model",
        {"text_config": EMBEDDING_GEMMA2},
        TOKENIZERS["gemma3_text"],
        "mean_tokens",
        has_gguf=True,
    ),
}


def write_checkpoint(folder: Path, maker: Any, config: Json, files: Json) -> tiny.Tensors:
    blank = maker(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    tensors = tiny.write_folder(folder, blank, config, files, [])
    for tensor in tensors:
        # These norms get the values of those that have `norm` in their names.
        if tensor["name"].endswith("_ln.weight"):
            tensor |= {"offset": -1, "shrink": 0.5}
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    return tensors


def embeddings(folder: Path) -> list[Json]:
    embedder = SentenceTransformer(str(folder))
    calls = [(text, None, embedder.encode(text)) for text in [*TEXTS, "tide " * 40]]
    calls += [(TEXTS[0], "query", embedder.encode_query(TEXTS[0]))]
    return [{"text": text, "prompt": prompt, "values": rounded(vector[::4])} for text, prompt, vector in calls]


def mean_embeddings(folder: Path, maker: Any) -> list[Json]:
    """For a multimodal model, which sentence-transformers loads only with the processors of its images and sound."""
    model, encode = maker.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    results = []
    for text in TEXTS:
        mean = model(torch.tensor([encode(text)["input_ids"]])).last_hidden_state[0].mean(0)
        results.append({"text": text, "prompt": None, "values": rounded((mean / mean.norm())[::4])})
    return results


def scores(folder: Path, maker: Any) -> list[Json]:
    model, report = maker.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    encode = transformers.AutoTokenizer.from_pretrained(folder)
    results = []
    for texts in [*([text] for text in TEXTS), *PAIRS]:
        logits = model(**encode(*texts, truncation=True, return_tensors="pt")).logits[0]
        results.append({"texts": texts, "values": rounded(logits.sigmoid() if len(logits) == 1 else logits.softmax(0))})
    return results


def describe(case: Case, folder: Path) -> Json:
    maker = getattr(transformers, case.maker)
    names = {"model_type": maker.config_class.model_type, "architectures": [case.maker]}
    tokenizer, tokenizer_config, vocabulary = case.tokenizer
    files = module_files({"modes": [case.pooling]})[0] if case.pooling else {}
    files |= {"tokenizer.json": tokenizer, "tokenizer_config.json": tokenizer_config | {"model_max_length": 80}}
    tensors = write_checkpoint(folder, maker, names | case.config, files)
    if not case.pooling:
        results = {"scores": scores(folder, maker)}
    elif "text_config" in case.config:
        results = {"embeddings": mean_embeddings(folder, maker)}
    else:
        results = {"embeddings": embeddings(folder)}

    recipe = None
    if case.has_gguf:
        recipe = recipe_of(folder, tensors, {})
        recipe["metadata"] |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    config = names | (case.published or case.config)
    return {"config": config, "files": files, "tensors": tensors, "gguf": recipe} | results


def saved_config(family: str) -> Any:
    """The config that transformers saves, with every key that its class has."""
    return abridged(json.loads(transformers.AutoConfig.for_model(family).to_json_string()))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    save("encoder_configs", {family: saved_config(family) for family in FAMILIES})
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            save(f"readers/{name}", describe(CASES[name], Path(scratch)))
