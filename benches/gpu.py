"""Checks every kernel of a GPU, then times a dense model, a mixture and a hybrid on it, with random weights.

It needs a `hanzo-engine` binary and NumPy, and no network. PyTorch measures the card's limits if it is installed and
can use the card. Otherwise give them with --bandwidth and --tflops.
"""

import argparse
import importlib.util
import multiprocessing
import shlex
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import gpu_gguf
import gpu_models
from alternate import ratios, spread
from engines import output_of
from gpu_gguf import Model
from tables import header, row

# The weights of each take at most 18 GB in BF16, and about 5 GB in Q4_K.
MODELS = {
    "dense": ("Qwen3-8B", gpu_models.dense()),
    "mixture": ("Qwen3-30B-A3B, 12 of 48 layers", gpu_models.mixture(layers=12)),
    "hybrid": ("Qwen3.5-9B", gpu_models.hybrid()),
}
PROMPTS, STREAMS, DECODED = [512, 2048], [1, 8, 64], 128
# Our first run of a test compiles its kernels, and the median leaves that run out.
REPETITIONS = 3

# Tokens a second, by "prefill" and a prompt's length, or by "decode" and a number of streams.
Rates = dict[tuple[str, int], float]


@dataclass(frozen=True)
class Limits:
    """What the card can do in a second, where that is known."""

    gigabytes: float | None
    teraflops: float | None


def measure_with_torch(device: str, side: int) -> tuple[float, float] | None:
    import gpu_limits

    return gpu_limits.measure(device, side)


def find_limits(args: argparse.Namespace) -> Limits:
    # PyTorch has the engine's names for the CPU and for CUDA, and none for a wgpu adapter.
    device = args.torch_device or {"metal": "mps"}.get(args.device, args.device)
    measured = None
    if not (args.bandwidth and args.tflops) and not device.startswith("wgpu") and importlib.util.find_spec("torch"):
        # In a process of its own, PyTorch keeps none of the card's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured = process.submit(measure_with_torch, device, 512 if args.small else 8192).result()
    gigabytes, teraflops = measured or (None, None)
    return Limits(args.bandwidth or gigabytes, args.tflops or teraflops)


def time_ours(engine: str, device: str, path: Path) -> Rates:
    lists = {"prefill": PROMPTS, "concurrency": STREAMS, "decode": [DECODED], "repetitions": [REPETITIONS]}
    flags = [f"--{name}={','.join(map(str, values))}" for name, values in lists.items()]
    if device != "cpu":
        flags.append("--n-gpu-layers=-1")
    results = output_of(engine, "bench", path, f"--device={device}", "--json", *flags)["results"]
    size = {"prefill": "tokens", "decode": "concurrency"}
    return {(each["test"], each[size[each["test"]]]): each["tokens_per_second"] for each in results}


def time_llama_cpp(command: str, path: Path) -> Rates:
    """llama-bench decodes only one stream."""
    flags = ["-p", ",".join(map(str, PROMPTS)), "-n", DECODED, "-r", REPETITIONS, "-o", "json"]
    rates: Rates = {}
    for each in output_of(*shlex.split(command), "-m", path, *flags):
        test = ("prefill", each["n_prompt"]) if each["n_prompt"] else ("decode", 1)
        rates[test] = median(each["samples_ts"])
    return rates


def share_used(model: Model, tensor: gpu_gguf.Tensor, tokens: int) -> float:
    """The share of a tensor that a step of this many tokens uses, if they choose their experts evenly."""
    if tensor.name == "token_embd.weight":
        return 0
    if "_exps" not in tensor.name:
        return 1
    chosen: float = model.settings["expert_used_count"] / model.settings["expert_count"]
    return 1 - (1 - chosen) ** tokens


def share_of_limit(model: Model, type_name: str, test: tuple[str, int], rate: float, limits: Limits) -> str:
    """Only the weights count: their bytes in a decoding step, and the layers' multiply-adds for a prompt's token."""
    tensors = gpu_gguf.tensors(model, type_name)
    kind, size = test
    if kind == "decode" and limits.gigabytes:
        step_bytes = sum(each.size * share_used(model, each, size) for each in tensors)
        return f"{rate / size * step_bytes / (limits.gigabytes * 1e9):.0%} of bandwidth"
    if kind == "prefill" and limits.teraflops:
        weights = sum(each.weights * share_used(model, each, 1) for each in tensors if each.name.startswith("blk."))
        return f"{2 * weights * rate / (limits.teraflops * 1e12):.0%} of tensor cores"
    return ""


def print_rows(args: argparse.Namespace, title: str, model: Model, type_name: str, limits: Limits) -> None:
    ours: list[Rates] = []
    theirs: list[Rates] = []
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        path = gpu_gguf.write(Path(folder) / "model.gguf", model, type_name)
        for _ in range(args.rounds):
            ours.append(time_ours(args.engine, args.device, path))
            theirs.append(time_llama_cpp(args.llama_bench, path) if args.llama_bench else {})
    for test in ours[0]:
        kind, size = test
        work = f"prefill {size:,}" if kind == "prefill" else f"decode, {size} at once"
        rates = [each[test] for each in ours]
        cells = [f"{median(rates):,.1f}", share_of_limit(model, type_name, test, median(rates), limits)]
        if test in theirs[0]:
            peer_rates = [each[test] for each in theirs]
            cells += [f"{median(peer_rates):,.1f}", spread(ratios(rates, peer_rates))]
        else:
            cells += ["", ""]
        row(title, type_name, work, *cells)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("engine", help="a hanzo-engine binary that was built with a GPU feature")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, wgpu:N, metal or cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="the families to time")
    parser.add_argument("--types", nargs="+", choices=gpu_gguf.TYPES, default=["Q4_K", "BF16"], help="weight types")
    parser.add_argument("--llama-bench", metavar="COMMAND", help="llama.cpp's llama-bench, with any flags of its own")
    parser.add_argument("--rounds", type=int, default=3, help="alternating runs of each engine")
    parser.add_argument("--bandwidth", type=float, metavar="GB/S", help="the card's memory bandwidth")
    parser.add_argument("--tflops", type=float, help="the card's dense F16 rate, with F32 sums")
    parser.add_argument("--torch-device", help="PyTorch's name for the card, if the engine uses it through wgpu")
    parser.add_argument("--work", type=Path, help="a folder for one model at a time, of up to 18 GB")
    parser.add_argument("--no-check", action="store_true", help="do not check the kernels first")
    parser.add_argument("--small", action="store_true", help="use tiny models, only to see that everything runs")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    if args.device != "cpu" and not args.no_check:
        subprocess.run([args.engine, "doctor", "--check", args.device], check=True)

    limits = find_limits(args)
    bandwidth = f"{limits.gigabytes:,.0f} GB/s" if limits.gigabytes else "bandwidth unknown (give --bandwidth)"
    rate = f"{limits.teraflops:,.2f} TFLOP/s" if limits.teraflops else "tensor-core rate unknown (give --tflops)"
    print(f"{args.device}: {bandwidth}, {rate}")
    header("Model", "Type", "Work", "Tokens/s", "Share of the limit", "llama.cpp, tokens/s", "Over llama.cpp")
    for family in args.models:
        title, model = (f"A tiny {family} model", gpu_models.SMALL[family]) if args.small else MODELS[family]
        for type_name in args.types:
            print_rows(args, title, model, type_name, limits)


if __name__ == "__main__":
    main()
