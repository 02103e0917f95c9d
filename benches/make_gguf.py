"""Makes GGUF files of Llama models: the gguf package writes BF16, and llama.cpp quantizes that."""

import ctypes
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from llama_peer import silence

# Two layers of Llama 3.2 3B.
RANDOM_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000,
    "rms_norm_eps": 1e-5,
}


def smollm(size: str, quantization: str, work: Path) -> Path:
    """Returns the file for a size such as 1.7B and a type such as Q4_K_M, making it if need be."""
    return ensure(work / f"SmolLM2-{size}-Instruct", quantization, lambda path: convert(download(size), path))


def random_llama(quantization: str, work: Path) -> Path:
    """The same for a model with random weights and SmolLM2's vocabulary."""
    return ensure(work / "random", quantization, lambda path: write(RANDOM_CONFIG, noise(), download("135M"), path))


def download(size: str) -> Path:
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=["*.json", "*.safetensors"]))


def ensure(stem: Path, quantization: str, make_bf16: Callable[[Path], None]) -> Path:
    path = Path(f"{stem}-{quantization}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        if quantization == "BF16":
            make_bf16(partial)
        else:
            quantize(ensure(stem, "BF16", make_bf16), quantization, partial)
        partial.rename(path)
    return path


def shapes(layers: int, vocab: int, hidden: int, keys: int, inner: int) -> dict[str, tuple[int, ...]]:
    """A Llama's tensors, where the head is the embedding table."""
    layer = {f"self_attn.{x}_proj": (keys if x in "kv" else hidden, hidden) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    found: dict[str, tuple[int, ...]] = {"embed_tokens": (vocab, hidden), "norm": (hidden,)}
    for index in range(layers):
        found |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        found |= {f"layers.{index}.{name}_layernorm": (hidden,) for name in ["input", "post_attention"]}
    return {f"model.{name}.weight": shape for name, shape in found.items()}


def noise() -> Iterator[tuple[str, NDArray[Any]]]:
    random = np.random.default_rng(0)
    for name, shape in shapes(2, 49_152, 3072, 1024, 8192).items():
        values = 0.02 * random.standard_normal(shape, np.float32) + np.float32(len(shape) == 1)
        yield name, (values.view(np.uint32) >> 16).astype(np.uint16)


def quantize(source: Path, quantization: str, target: Path) -> None:
    silence()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType["ALL_F32" if quantization == "F32" else f"MOSTLY_{quantization}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) != 0:
        raise SystemExit(f"llama.cpp could not make {quantization} of {source}")


def convert(folder: Path, target: Path) -> None:
    write(json.loads((folder / "config.json").read_text()), bf16_tensors(folder / "model.safetensors"), folder, target)


def write(config: dict[str, Any], tensors: Iterable[tuple[str, NDArray[Any]]], tokenizer: Path, target: Path) -> None:
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_vocabulary(writer, tokenizer, "smollm")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, bits in tensors:
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if renamed is None:
            raise SystemExit(f"{name} is not a tensor of Llama")
        if bits.ndim == 1:
            writer.add_tensor(renamed, (bits.astype(np.uint32) << 16).view(np.float32))
            continue
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows, where transformers rotates the two halves of a head.
            bits = bits.reshape(count, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        writer.add_tensor(renamed, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    finish(writer)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, pre_tokenizer: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(ids, key=ids.get)
    kinds = [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bf16_tensors(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each tensor of a safetensors file as raw bits, since NumPy has no BF16."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int(data[:8].view(np.uint64)[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            if entry["dtype"] != "BF16":
                raise SystemExit(f"{name} is {entry['dtype']}, and only BF16 models are converted")
            begin, end = entry["data_offsets"]
            yield name, data[start + begin : start + end].view(np.uint16).reshape(entry["shape"])
