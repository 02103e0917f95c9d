"""Expected embeddings and scores from sentence-transformers, for tiny checkpoints and for real models."""

import copy
import string
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import conversion
import tiny
from common import rounded, save

TEXTS = ["quiet harbour", "A", "The Boats came in at dusk,  one by one, low in the water."]
PAIRS = [("quiet harbour", TEXTS[2]), (TEXTS[2], "A"), ("tide " * 40, "moon " * 30)]
MODULES = "sentence_transformers.models."

ENCODER = {
    "vocab_size": 263,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 82,
    "layer_norm_eps": 0.02,
}
ROBERTA = ENCODER | {"type_vocab_size": 1, "pad_token_id": 257}
WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "quiet", "har", "##bour", "the", ",", "."]
WORD_PIECES += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
UNIGRAMS = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁quiet", "▁har", "bour", "▁the", *string.ascii_lowercase]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}


def framed(start: tuple[str, int], end: tuple[str, int], kind: str) -> dict[str, Any]:
    more = {"trim_offsets": True, "add_prefix_space": False} if kind == "RobertaProcessing" else {}
    return {"post_processor": {"type": kind, "cls": start, "sep": end} | more}


def marked(tokens: list[str], control: int) -> list[int]:
    return [2 if token.lower()[1:4] == "unk" else 3 if at < control else 1 for at, token in enumerate(tokens)]


FIRST, SECOND = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
END = {"SpecialToken": {"id": "end", "type_id": 0}}
ENDED = {
    "type": "TemplateProcessing",
    "single": [FIRST, END],
    "pair": [FIRST, SECOND, END],
    "special_tokens": {"end": {"id": "end", "ids": [258], "tokens": ["<|im_end|>"]}},
}
# For each: its tokenizer.json, its tokenizer_config.json, and its `tokenizer.ggml.` keys.
TOKENIZERS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "bert": (
        {
            "added_tokens": tiny.added_tokens(WORD_PIECES[:4], 0),
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "lowercase": True,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
                "vocab": {token: at for at, token in enumerate(WORD_PIECES)},
            },
        }
        | framed(("[CLS]", 2), ("[SEP]", 3), "BertProcessing"),
        {
            "bos_token": None,
            "pad_token": "[PAD]",
            "sep_token": "[SEP]",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        },
        {
            "model": "bert",
            "tokens": WORD_PIECES[:4] + [token[2:] if token[0] == "#" else "▁" + token for token in WORD_PIECES[4:]],
            "token_type": marked(WORD_PIECES, 4),
            "bos_token_id": 2,
            "seperator_token_id": 3,
            "unknown_token_id": 1,
        },
    ),
    "roberta": (framed(("<s>", 256), ("<|im_end|>", 258), "RobertaProcessing"), {}, {"pre": "roberta-bpe"}),
    "xlm-roberta": (
        {
            "added_tokens": tiny.added_tokens(UNIGRAMS[:4], 0),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
            "decoder": METASPACE,
            "model": {"type": "Unigram", "unk_id": 3, "vocab": [[token, -at / 4] for at, token in enumerate(UNIGRAMS)]},
        }
        | framed(("<s>", 0), ("</s>", 2), "RobertaProcessing"),
        {"pad_token": "<pad>"},
        {
            "model": "t5",
            "tokens": UNIGRAMS,
            "scores": [-at / 4 for at in range(len(UNIGRAMS))],
            "token_type": marked(UNIGRAMS, 4),
            "bos_token_id": 0,
            "eos_token_id": 2,
        },
    ),
    "qwen3": ({"post_processor": ENDED}, {}, {"add_eos_token": True}),
    "gemma3_text": ({"post_processor": ENDED}, {}, {"add_eos_token": True}),
}

PROMPTS = {"prompts": {"query": "find: ", "passage": "text: ", "topic": "about "}}
OTHER_MODES = ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"]
# For each: its class, its config, and for an embedder its pooling modes and what else it has.
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "bert-mean": ("BertModel", ENCODER, {"modes": ["mean_tokens"]}),
    "bert-modes": (
        "BertModel",
        ENCODER,
        {"modes": OTHER_MODES, "dense": [(96, "activation.Tanh", True)], "raw": True, "skips_prompt": True},
    ),
    "bert-reranker": ("BertForSequenceClassification", ENCODER | {"id2label": {"0": "LABEL_0"}}, {}),
    "roberta-cls": ("RobertaModel", ROBERTA | {"max_position_embeddings": 340}, {"modes": ["cls_token"]}),
    "xlmr-mean": ("XLMRobertaModel", ROBERTA | {"pad_token_id": 1}, {"modes": ["mean_tokens"]}),
    "xlmr-labels": (
        "XLMRobertaForSequenceClassification",
        ROBERTA | {"pad_token_id": 1, "id2label": {"0": "safe", "1": "rude", "2": "spam"}},
        {},
    ),
    "qwen3-last": ("Qwen3Model", tiny.DECODER, {"modes": ["lasttoken"]}),
    "qwen3-labels": (
        "Qwen3ForSequenceClassification",
        tiny.DECODER | {"pad_token_id": 257, "id2label": {"0": "safe", "1": "unsafe"}},
        {},
    ),
    "gemma-dense": (
        "Gemma3TextModel",
        tiny.DECODER | tiny.GEMMA | {"use_bidirectional_attention": True},
        {"modes": ["mean_tokens"], "dense": [(160, "linear.Identity", False), (96, "linear.Identity", False)]},
    ),
}


def module_files(options: dict[str, Any]) -> tuple[dict[str, Any], tiny.Tensors]:
    """The files of sentence-transformers, and the tensors of its dense layers."""
    switches = {f"pooling_mode_{mode}": mode in options["modes"] for mode in ["mean_tokens", *options["modes"]]}
    pooling = {"word_embedding_dimension": 96, "include_prompt": not options.get("skips_prompt")} | switches
    files: dict[str, Any] = {"1_Pooling/config.json": pooling, "config_sentence_transformers.json": PROMPTS}
    kinds, tensors, inputs = ["Transformer", "Pooling"], [], 96 * len(options["modes"])
    for outputs, activation, bias in options.get("dense", []):
        path, function = f"{len(kinds)}_Dense", f"torch.nn.modules.{activation}"
        sizes = {"in_features": inputs, "out_features": outputs}
        files[f"{path}/config.json"] = sizes | {"bias": bias, "activation_function": function}
        tensors.append({"name": f"{path}.linear.weight", "shape": [outputs, inputs]})
        tensors += [{"name": f"{path}.linear.bias", "shape": [outputs]}] * bias
        kinds, inputs = [*kinds, "Dense"], outputs
    kinds += [] if options.get("raw") else ["Normalize"]
    files["modules.json"] = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" if at else "", "type": MODULES + kind}
        for at, kind in enumerate(kinds)
    ]
    return files | {"sentence_bert_config.json": {"max_seq_length": 72}}, tensors


def as_gguf(config: Any, tensors: tiny.Tensors, options: dict[str, Any]) -> dict[str, Any]:
    name = {"qwen3": "qwen3", "gemma3_text": "gemma-embedding"}.get(config.model_type, "bert")
    conversion.name_tensors(tensors, name, config)
    own = {"pooling_type": {"mean_tokens": 1, "cls_token": 2, "lasttoken": 3}[options["modes"][0]] if options else 4}
    own |= {} if options else {"classifier.output_labels": list(config.id2label.values())}
    for tensor in tensors:
        if "_Dense" in tensor["name"]:
            layer = f"dense_{tensor['name'][0]}"
            tensor["gguf"] = f"{layer}.weight"
            own |= {f"{layer}_feat_out": tensor["shape"][0], f"{layer}_feat_in": tensor["shape"][1]}
        elif "pooler" in tensor["name"]:
            tensor["gguf"] = None if options else f"cls.{tensor['name'].split('.')[-1]}"
        elif tensor["name"] in ("classifier.weight", "classifier.bias", "score.weight"):
            tensor["gguf"] = f"cls.output.{tensor['name'].split('.')[-1]}"
        elif "position_embeddings" in tensor["name"]:
            unused = 0 if config.model_type == "bert" else config.pad_token_id + 1
            own["context_length"] = tensor["shape"][0] - unused
            rows = conversion.places(tensor)[unused:][: own["context_length"]]
            tensor["pieces"] = [conversion.piece(tensor.pop("gguf"), rows)]
    metadata = {"general.architecture": name} if name == "bert" else conversion.metadata(config, name)
    if name == "bert":
        own |= {
            "vocab_size": config.vocab_size,
            "block_count": config.num_hidden_layers,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.layer_norm_epsilon": config.layer_norm_eps,
            "attention.causal": False,
        }
        metadata["tokenizer.ggml.token_type_count"] = config.type_vocab_size
    return metadata | {f"{name}.{key}": value for key, value in own.items()}


def check(case: str, folder: Path, metadata: dict[str, Any], tensors: tiny.Tensors, ids: list[int], ours: Any) -> None:
    _, context = tiny.open_in_llama_cpp(folder / "tiny.gguf", metadata, conversion.converted(tensors), embeds=True)
    tiny.decode(context, ids)
    theirs = np.array(llama_cpp.llama_get_embeddings_seq(context, 0)[: len(ours)])
    if len(ours) > 3:
        theirs, ours = 10 * theirs / np.linalg.norm(theirs), 10 * ours
    tiny.require_agreement(case, theirs, ours)


def reader(case: str, folder: Path) -> None:
    name, changes, options = CASES[case]
    model_class = getattr(transformers, name)
    fields = {"model_type": model_class.config_class.model_type, "architectures": [name]} | changes
    tokenizer, names, vocabulary = TOKENIZERS[fields["model_type"]]
    files, dense = module_files(options) if options else ({}, [])
    files |= {"tokenizer.json": tokenizer, "tokenizer_config.json": names | {"model_max_length": 80}}
    model = model_class(model_class.config_class(**copy.deepcopy(changes)))
    tensors = tiny.write_folder(folder, model, fields, files, []) + dense
    for path in {tensor["name"].split(".")[0] for tensor in dense}:
        own = {each["name"]: tiny.weights(each["name"], each["shape"]) for each in dense if path in each["name"]}
        save_file({key.partition(".")[2]: value for key, value in own.items()}, folder / path / "model.safetensors")

    results: dict[str, Any]
    if options:
        embedder = SentenceTransformer(str(folder))
        ids, sample = embedder.tokenizer(TEXTS[2])["input_ids"], embedder.encode(TEXTS[2])
        calls = [(text, None, embedder.encode(text)) for text in [*TEXTS, "tide " * 40]]
        calls += [(TEXTS[0], "query", embedder.encode_query(TEXTS[0]))]
        calls += [(TEXTS[0], "document", embedder.encode(TEXTS[0], prompt_name="passage"))]
        results = {
            "embeddings": [{"text": text, "prompt": key, "values": rounded(got[::4])} for text, key, got in calls]
        }
    else:
        model, encode = model_class.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
        ids, sample = encode(TEXTS[2])["input_ids"], model(**encode(TEXTS[2], return_tensors="pt")).logits[0].numpy()
        results = {"scores": []}
        for texts in [[text] for text in TEXTS] + PAIRS:
            logits = model(**encode(*texts, truncation=True, return_tensors="pt")).logits[0]
            values = logits.sigmoid() if len(logits) == 1 else logits.softmax(0)
            results["scores"].append({"texts": texts, "values": rounded(values)})
        sample = torch.tensor(sample).softmax(0).numpy() if name.startswith("Qwen3") else sample

    recipe = None
    if len(options.get("modes", [])) <= 1:
        metadata = as_gguf(model.config, tensors, options)
        check(case, folder, metadata, tensors, ids, sample)
        recipe = {"metadata": metadata | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}}
    save(f"readers/{case}", {"config": fields, "files": files, "tensors": tensors, "gguf": recipe} | results)


def real() -> None:
    texts = [*TEXTS, "Ünïcödé, 東京 and emoji 🌊 are [fine] too.", " ".join(f"shelf {number}" for number in range(300))]
    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    vectors = [{"text": text, "values": rounded(embedder.encode(text))} for text in texts]
    query = "What causes the tides?"
    documents = ["The moon's gravity pulls the sea towards it.", "Tide is a brand of detergent.", *texts]
    scores = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict([(query, text) for text in documents])
    save("minilm", {"embeddings": vectors, "query": query, "documents": documents, "scores": rounded(scores)})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            reader(case, Path(folder))
    real()
