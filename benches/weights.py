"""What each way of getting weights costs on SmolLM2: quantizing, starting from UQFF, GPTQ and AWQ, and a LoRA."""

import argparse
import json
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import engines
import make_gguf
from alternate import ratios, spread
from compare import LLAMA_CPP, Engines, alternating, print_rates
from divergence import logprobs
from engines import Work
from tables import header, row

LARGE = make_gguf.shapes(24, 49_152, 2048, 2048, 8192)
LINEAR = {name.removesuffix(".weight"): shape for name, shape in LARGE.items() if "_proj" in name}
GROUP, RANK = 128, 16
RANDOM = np.random.default_rng(0)


def quantize(engine: Path, source: Path, output: Path, *flags: str) -> Path:
    subprocess.run([engine, "quantize", source, "--quiet", "-o", output, *flags], check=True)
    return output


def print_divergence(engine: Path, work: Path, scratch: Path) -> None:
    """llama.cpp runs every file, ours too."""
    (scratch / "text").write_text(" ".join((topics["objects"] + topics["execmodel"]).split()))
    header("Model", "llama-quantize", "MB", "Divergence", "Ours", "MB", "Divergence")
    for size in ["360M", "1.7B"]:
        tokens = engines.output_of(engine, "tokenize", make_gguf.download(size), "--file", scratch / "text")[:1024]
        base = logprobs(make_gguf.smollm(size, "BF16", work), tokens)
        for kind, bits in [("Q3_K_M", 3), ("Q4_K_M", 4)]:
            ours = quantize(engine, make_gguf.download(size), scratch / "ours.gguf", f"--isq={bits}")
            cells: list[str] = []
            for name, path in [(kind, make_gguf.smollm(size, kind, work)), (f"`--isq {bits}`", ours)]:
                divergence = (np.exp(base) * (base - logprobs(path, tokens))).sum(1).mean()
                cells += [name, f"{path.stat().st_size / 1e6:,.0f}", f"{divergence:.4f}"]
            row(size, *cells)


def print_start(engine: Path, work: Path, scratch: Path) -> None:
    header("1.7B", "From UQFF, s", f"{LLAMA_CPP}, s", "Ratio")
    for kind in ["Q4_K_M", "Q8_0"]:
        source = make_gguf.smollm("1.7B", kind, work)
        path, peer = quantize(engine, source, scratch / "model.uqff"), partial(engines.python_peer, "llama_peer.py")
        pairs = [(engines.launch(engine, path, 2), peer(Work(source, 2, 2, 1)).launch_seconds or 0) for _ in range(6)]
        ours, theirs = (list(each) for each in zip(*pairs[1:], strict=True))
        row(kind, spread(ours), spread(theirs), spread(ratios(ours, theirs)))


def packed(folder: Path, method: str, is_ordered: bool = False) -> Path:
    """The 1.7B's shape, with random codes of four bits."""

    def words(*shape: int) -> NDArray[Any]:
        return RANDOM.integers(-(2**31), 2**31, shape, np.int32)

    rest = {name: shape for name, shape in LARGE.items() if "_proj" not in name}
    tensors: dict[str, Any] = {name: RANDOM.normal(0, 0.1, shape).astype(np.float16) for name, shape in rest.items()}
    for name, (rows, columns) in LINEAR.items():
        tensors[f"{name}.qweight"] = words(columns, rows // 8) if method == "awq" else words(columns // 8, rows)
        tensors[f"{name}.qzeros"] = words(columns // GROUP, rows // 8)
        tensors[f"{name}.scales"] = np.full((columns // GROUP, rows), 0.002, np.float16)
        if is_ordered:
            # Layers that share an input get the same order, since it comes from that input.
            order = np.random.default_rng(int(name.split(".")[2])).permutation(columns)
            tensors[f"{name}.g_idx"] = (order // GROUP).astype(np.int32)
    shutil.copytree(make_gguf.download("1.7B"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def lora(folder: Path) -> Path:
    tensors = {}
    for name, (rows, columns) in LINEAR.items():
        for half, shape in [("A", (RANK, columns)), ("B", (rows, RANK))]:
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = RANDOM.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def print_speed(engine: Path, _work: Path, scratch: Path) -> None:
    base = quantize(engine, make_gguf.download("1.7B"), scratch / "base.gguf", "--isq=Q4K")
    ways: dict[str, tuple[Path, list[str]]] = {
        "Q4_K": (base, []),
        f"Q4_K with a LoRA of rank {RANK}": (base, [f"--lora={lora(scratch / 'lora')}"]),
        "AWQ": (packed(scratch / "awq", "awq"), []),
        "GPTQ": (packed(scratch / "gptq", "gptq"), []),
        "GPTQ, act-order": (packed(scratch / "ordered", "gptq", True), []),
    }
    chosen: Engines = {name: partial(engines.rates, engine, path, flags) for name, (path, flags) in ways.items()}
    work = Work(base, 2, 128, 48)
    print_rates(alternating(chosen, work, 3), work, "Q4_K")


def main() -> None:
    parts = {"divergence": print_divergence, "start": print_start, "speed": print_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--work", type=Path, required=True, help="where the GGUF files are kept")
    parser.add_argument("--only", choices=list(parts), help="one of the tables")
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        with tempfile.TemporaryDirectory(dir=args.work) as scratch:
            parts[name](args.engine, args.work, Path(scratch))


if __name__ == "__main__":
    main()
