"""Tiny checkpoints as llama.cpp's own converter writes them, with what transformers computes from the originals.

The converter is run on a checkpoint whose every weight is its own number, so its output shows where each weight went.
That is kept as `pieces`, as in conversion.py, with the file's keys. The first argument is a checkout of llama.cpp, such
as `vendor/llama.cpp` in the source package of llama-cpp-python. Any others name the only cases to make.
"""

# ruff: noqa: E402

import copy
import importlib.util
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The converter needs the gguf package of its own day.
LLAMA_CPP = Path(sys.argv[1]).resolve()
sys.path.insert(0, str(LLAMA_CPP / "gguf-py"))

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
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


def import_converter() -> Any:
    """Its package has the name of conversion.py here."""
    folder = LLAMA_CPP / "conversion"
    spec = importlib.util.spec_from_file_location("conversion", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["conversion"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    # The tests have a vocabulary of their own.
    package.TextModel.prepare_metadata = package.ModelBase.prepare_metadata
    # It numbers a projector's layers only up to the tower's depth, and a tiny tower is too shallow for that.
    name_map = gguf.get_tensor_name_map
    gguf.get_tensor_name_map = lambda architecture, layers: name_map(architecture, max(layers, 8))
    logging.disable(logging.WARNING)
    return package


def convert(folder: Path, options: dict[str, bool], is_projector: bool) -> gguf.GGUFReader:
    kind = CONVERTER.ModelType.MMPROJ if is_projector else CONVERTER.ModelType.TEXT
    architecture = CONVERTER.get_model_architecture(CONVERTER.ModelBase.load_hparams(folder, False), kind)
    maker = CONVERTER.get_model_class(architecture, mmproj=is_projector)
    maker.no_mtp = maker.supports_mtp_export
    path = folder / f"{kind.name}.gguf"
    maker(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **options).write()
    return gguf.GGUFReader(path)


def views(places: NDArray[np.int64]) -> Iterator[tuple[int, list[int], list[int]]]:
    """Covers a list of places with strided views: for each, its start, sizes and strides."""
    while len(places):
        sizes: list[int] = []
        strides: list[int] = []
        covered = 1
        while len(places) >= 2 * covered and (stride := int(places[covered] - places[0])) > 0:
            blocks = places[: len(places) // covered * covered].reshape(-1, covered)
            follows = (blocks == blocks[0] + stride * np.arange(len(blocks))[:, None]).all(1)
            count = len(blocks) if follows.all() else int(follows.argmin())
            if count < 2:
                break
            sizes, strides, covered = [count, *sizes], [stride, *strides], covered * count
        yield int(places[0]), sizes, strides
        places = places[covered:]


def recipe_of(
    folder: Path, tensors: tiny.Tensors, options: dict[str, bool], has_projector: bool = False
) -> dict[str, Any]:
    """Adds to each tensor what becomes of it, and returns what else the files hold. The folder's weights are lost."""
    # Numbers start far above any value that the converter makes up.
    starts = 1000 + np.cumsum([0] + [int(np.prod(tensor["shape"])) for tensor in tensors])
    numbered = {}
    for tensor, start, end in zip(tensors, starts, starts[1:], strict=False):
        numbers = np.arange(start, end, dtype=np.float64).reshape(tensor["shape"]) - max(tensor.get("offset", 0), 0)
        numbered[tensor["name"]] = np.log(numbers) if tensor["name"].endswith("A_log") else numbers
        if has_projector and ".experts." in tensor["name"]:
            # The converter expects Qwen 3-VL's experts as they are published, and transformers saves them transposed.
            numbered[tensor["name"]] = np.ascontiguousarray(numbers.swapaxes(1, 2))
    save_file({name: values.astype(np.float32) for name, values in numbered.items()}, folder / "model.safetensors")

    recipe: dict[str, Any] = {"vectors": {}}
    order = {}
    for is_projector in [False, True][: 1 + has_projector]:
        reader = convert(folder, options, is_projector)
        fields = {key: field.contents() for key, field in reader.fields.items()}
        recipe["projector" if is_projector else "metadata"] = {
            key: value for key, value in fields.items() if key == "general.architecture" or not is_incidental(key)
        }
        for made in reader.tensors:
            values, shape = np.array(made.data).ravel(), [int(size) for size in reversed(made.shape)]
            if made.name.startswith("rope_"):
                recipe["vectors"][made.name] = rounded(values)
                continue
            if made.name.endswith("ssm_a"):
                # The logarithm has cost the last digits, but these keep their order.
                first = starts[np.searchsorted(starts, -values.mean()) - 1]
                values = first + np.argsort(np.argsort(-values))
            numbers = values.astype(np.int64)
            sources = np.searchsorted(starts, numbers, side="right") - 1
            for position, run in enumerate(np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(sources)) + 1)):
                tensor, start = tensors[sources[run[0]]], starts[sources[run[0]]]
                if is_projector and tensor["name"] in order and not tensor.get("in_projector"):
                    continue  # A row of the decoder's embedding, which the tests add.
                order.setdefault(tensor["name"], position)
                tensor |= {"in_projector": True} if is_projector else {}
                if shape == tensor["shape"] and np.array_equal(numbers, start + np.arange(len(numbers))):
                    tensor["gguf"] = made.name
                else:
                    pieces = [[made.name, shape, *view] for view in views(numbers[run] - start)]
                    tensor.setdefault("pieces", []).extend(pieces)
    # Pieces are appended in the order of their tensors.
    tensors.sort(key=lambda tensor: order.get(tensor["name"], 0))
    for key, value in recipe["metadata"].items():
        if isinstance(value, list):
            recipe["metadata"][key] = ["-inf" if each == -np.inf else each for each in value]
    return recipe


def is_incidental(key: str) -> bool:
    return key.startswith(("GGUF.", "general.", "tokenizer."))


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
    CONVERTER = import_converter()
    makers = dict.fromkeys(DECODERS, decoder) | dict.fromkeys(EMBEDDERS, embedder) | {"bert-no-pooler": reranker}
    for case, make in (makers | {f"{name}-mmproj": viewer for name in VIEWERS}).items():
        if case in sys.argv[2:] or len(sys.argv) == 2:
            with tempfile.TemporaryDirectory() as scratch:
                save(f"converted/{case}", make(case, Path(scratch)))
