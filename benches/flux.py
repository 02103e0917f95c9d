"""Times a step of FLUX with one double block and one single block of the real size, beside diffusers on PyTorch.

The weights are random, and the pipeline's other parts are tiny. A step is what a run with one more of them adds.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from alternate import alternate, lead, spread
from server import Server

TINY = json.loads((Path(__file__).parent.parent / "tests/expected/drawing/schnell.json").read_text("utf-8"))["files"]
REAL_BLOCKS = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 24,
    "attention_head_dim": 128,
    "axes_dims_rope": [16, 56, 56],
}
PROMPT, SIDE = "The red cat", 512
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16}


def write_pipeline(folder: Path) -> None:
    """In BF16, as FLUX is published."""
    for name, contents in TINY.items():
        if not name.endswith(".index.json"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")
    torch.manual_seed(0)
    parts: dict[str, Any] = {
        "text_encoder": CLIPTextModel(CLIPTextConfig(**TINY["text_encoder/config.json"])),
        "text_encoder_2": T5EncoderModel(T5Config(**TINY["text_encoder_2/config.json"])),
        "transformer": diffusers.FluxTransformer2DModel.from_config(TINY["transformer/config.json"] | REAL_BLOCKS),
        "vae": diffusers.AutoencoderKL.from_config(TINY["vae/config.json"] | {"sample_size": SIDE}),
    }
    for name, part in parts.items():
        part.to(torch.bfloat16).save_pretrained(folder / name)


def ours(server: Server, steps: int, seed: int) -> None:
    server.send(
        "/v1/images/generations", {"prompt": PROMPT, "size": f"{SIDE}x{SIDE}", "steps": steps, "seed": seed}
    ).read()


def theirs(pipeline: Any, steps: int, _seed: int) -> None:
    options = {"guidance_scale": 0, "max_sequence_length": 256, "output_type": "latent"}
    pipeline(PROMPT, width=SIDE, height=SIDE, num_inference_steps=steps, **options)


def faster_peer(folder: Path) -> tuple[str, Any]:
    """Which is faster depends on the processor's instructions."""
    peers = {name: diffusers.FluxPipeline.from_pretrained(folder, torch_dtype=kind) for name, kind in FLOATS.items()}
    for peer in peers.values():
        peer.set_progress_bar_config(disable=True)
    seconds, _ = alternate({name: partial(theirs, peer, 1) for name, peer in peers.items()}, 2)
    name = min(seconds, key=lambda name: min(seconds[name]))
    return f"diffusers, {name}", peers[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    parser.add_argument("--steps", type=int, default=2, help="that the longer run adds to the shorter one's")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each engine")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        write_pipeline(folder := Path(scratch))
        peer_name, peer = faster_peer(folder)
        start = partial(Server, args.engine, folder, f"--threads={args.threads}")
        with start() as whole, start("--isq=8") as eight:
            engines = {
                "Ours, BF16 weights": partial(ours, whole),
                "Ours, 8 bits": partial(ours, eight),
                peer_name: partial(theirs, peer),
            }
            for draw in engines.values():
                draw(1, 0)
            runs = {
                f"{name} {more}": partial(draw, 1 + more) for name, draw in engines.items() for more in (0, args.steps)
            }
            seconds, _ = alternate(runs, args.rounds)
    steps = {}
    for name in engines:
        pairs = zip(seconds[f"{name} 0"], seconds[f"{name} {args.steps}"], strict=True)
        steps[name] = [(longer - shorter) / args.steps for shorter, longer in pairs]
    print("| Engine | Seconds a step | Lead over diffusers |\n|---|---|---|")
    for name, own in steps.items():
        print(f"| {name} | {spread(own)} | {lead(own, steps[peer_name])} |")


if __name__ == "__main__":
    main()
