"""Counts what cannot be timed without a GPU: the driver calls of each step, and the resources of each kernel.

It needs Linux, a C compiler, NumPy and the packages in tests/python/gpu/requirements.txt.
"""

import argparse
import shutil
import tempfile
from dataclasses import astuple
from pathlib import Path

import gpu_gguf
import gpu_models
from gpu_kernels import launched_kernels
from gpu_stand_in import StandIn
from gpu_steps import PROMPT_TOKENS, Counts, count_steps
from tables import header, row

# Real heads, widths and numbers of experts. The other sizes are cut, since no kernel is compiled for them. There are
# two layers because the last one computes only a prompt's last token.
WIDE = {
    "dense": gpu_models.dense(layers=2, vocab=4096),
    "mixture": gpu_models.mixture(layers=2, vocab=4096, inner=256),
    "hybrid": gpu_models.hybrid(layers=2, vocab=4096, interval=2),
    "latent": gpu_models.latent(layers=2, vocab=4096, inner=64),
}
WIDE["sparse"] = gpu_models.with_indexer(WIDE["latent"], top_k=128)
# The other families multiply their matrices with the same kernels as these.
FAMILIES_IN_EVERY_TYPE = ["dense", "mixture"]
# A length for each tiling of a matmul.
PROMPTS = [8, 16, 32, 128, 256, 1024]


def ranges(steps: list[Counts]) -> list[str]:
    """Each count, or its least and its most where the steps differ."""
    columns = zip(*map(astuple, steps), strict=True)
    return [f"{min(each):,}" if min(each) == max(each) else f"{min(each):,}-{max(each):,}" for each in columns]


def print_steps(engine: Path, folder: Path) -> None:
    counted = ["Launches", "Graphs", "Kernels in graphs", "Host waits", "Uploads", "Bytes up", "Reads", "Bytes read"]
    header("Model", "Step", *counted)
    for family, model in gpu_models.SMALL.items():
        path = gpu_gguf.write(folder / "model.gguf", model, "Q4_K")
        steps = count_steps(engine, path, StandIn(folder / family))
        row(family, f"prefill {PROMPT_TOKENS}", *ranges([steps.prefill]))
        for name, steady in steps.decoding.items():
            row(family, f"decode, {name}", *ranges(steady))


def launch_kernels(engine: Path, model: Path, gpu: StandIn) -> None:
    """Prefills each length, and decodes in a short context and in one that is long enough to split."""
    work = [f"--prefill={','.join(map(str, PROMPTS))}", "--decode=4", "--depth=0,256", "--repetitions=1"]
    flags = ["--device=cuda:0", "--n-gpu-layers=-1", f"--prefill-chunk={max(PROMPTS)}"]
    outcome = gpu.run(engine, "bench", model, *work, *flags)
    if outcome.returncode != 0:
        raise SystemExit(f"{engine} failed:\n{outcome.stderr[-2000:]}")


def print_kernels(engine: Path, folder: Path, archs: list[int], types: list[str]) -> None:
    runs = []
    for family, model in WIDE.items():
        for type_name in types if family in FAMILIES_IN_EVERY_TYPE else types[:1]:
            path = gpu_gguf.write(folder / "model.gguf", model, type_name)
            for arch in archs:
                gpu = StandIn(folder / f"{family}-{type_name}-{arch}", arch)
                launch_kernels(engine, path, gpu)
                runs.append(gpu)
    header("GPU", "Kernel", "Shape", "Registers", "Spill bytes", "Stack bytes", "Shared bytes", "Tensor cores")
    for kernel in launched_kernels(runs):
        resources = [kernel.registers, kernel.spill_bytes, kernel.stack_bytes, f"{kernel.shared_bytes:,}"]
        instructions = ", ".join(sorted(kernel.tensor_core_instructions()))
        row(f"sm_{kernel.arch}", kernel.name, kernel.shape, *resources, instructions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("engine", help="a hanzo-engine command that was built with the cuda feature")
    parser.add_argument("--only", choices=["steps", "kernels"], help="one of the tables")
    parser.add_argument("--archs", nargs="+", type=int, default=[86, 90], help="the kernels' compute capabilities")
    types = list(gpu_gguf.TYPES)
    parser.add_argument("--types", nargs="+", choices=types, default=types, help="the kernels' weight types")
    args = parser.parse_args()
    command = shutil.which(args.engine)
    if command is None:
        parser.error(f"{args.engine} is not a command")
    engine = Path(command).absolute()

    with tempfile.TemporaryDirectory() as folder:
        if args.only != "kernels":
            print_steps(engine, Path(folder))
        if args.only != "steps":
            print_kernels(engine, Path(folder), args.archs, args.types)


if __name__ == "__main__":
    main()
