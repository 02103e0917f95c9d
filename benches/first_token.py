"""Times SmolVLM from a photo-sized image to its first token, beside transformers on the CPU."""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from alternate import alternate, lead, spread
from hanzo_engine import Runner

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."


def picture(number: int) -> Any:
    """No two tiles are alike, in one round or across them, so nothing comes from a cache."""
    blotches = np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8)
    return Image.fromarray(blotches).resize((1024, 768))


def ours(runner: Runner, number: int) -> int:
    return runner.chat(QUESTION, images=picture(number), max_tokens=1, temperature=0).usage.prompt_tokens


def theirs(model: Any, processor: Any, number: int) -> int:
    parts = [{"type": "image", "image": picture(number)}, {"type": "text", "text": QUESTION}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(model.dtype)
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return len(inputs["input_ids"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--threads", type=int, default=2, help="for both engines")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    processor, ways = AutoProcessor.from_pretrained(MODEL), {}
    for dtype, own in [(torch.float32, "f32"), (torch.bfloat16, "bf16")]:
        ways[f"ours {own}"] = partial(ours, Runner(MODEL, dtype=own, threads=args.threads))
        ways[own] = partial(theirs, AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype), processor)
    ways["ours 8 bits"] = partial(ours, Runner(MODEL, in_situ_quant=8, threads=args.threads))
    seconds, tokens = alternate(ways, args.rounds)
    print(f"Prompt tokens: {set(tokens.values())}\n")
    print("| Ours | Seconds | transformers | Seconds | Our lead |\n|---|---|---|---|---|")
    for own, peer in [("f32", "f32"), ("bf16", "bf16"), ("8 bits", "f32"), ("8 bits", "bf16")]:
        first, second = seconds[f"ours {own}"], seconds[peer]
        print(f"| {own} | {spread(first)} | {peer} | {spread(second)} | {lead(first, second)} |")


if __name__ == "__main__":
    main()
