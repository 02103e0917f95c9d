"""The codes and the samples that transformers gives for a tiny Dia with a tiny DAC."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file
from transformers import (
    DacConfig,
    DacModel,
    DiaConfig,
    DiaFeatureExtractor,
    DiaForConditionalGeneration,
    DiaProcessor,
    DiaTokenizer,
)

from common import random_below, rounded, save
from tiny import Tensors, stored, write_folder

DELAYS, KEPT_SAMPLES = [0, 2, 3], 13
CODES = {"eos_token_id": 64, "pad_token_id": 65, "bos_token_id": 66}
STACK = {"num_hidden_layers": 2, "norm_eps": 0.02, "head_dim": 32}
DIA: dict[str, Any] = {
    "model_type": "dia",
    "delay_pattern": DELAYS,
    "encoder_config": STACK
    | {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
    "decoder_config": STACK
    | CODES
    | {
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "cross_num_attention_heads": 3,
        "cross_num_key_value_heads": 3,
        "cross_head_dim": 16,
        "cross_hidden_size": 64,
        "vocab_size": 68,
        "num_channels": len(DELAYS),
        "max_position_embeddings": 160,
        "rope_parameters": {"rope_type": "default", "rope_theta": 2000.0},
    },
}
FILES = {"generation_config.json": CODES | {"do_sample": True, "temperature": 1.8, "top_k": 5, "guidance_scale": 3.0}}
DAC: dict[str, Any] = {
    "model_type": "dac",
    "encoder_hidden_size": 3,
    "downsampling_ratios": [4, 8],
    "decoder_hidden_size": 40,
    "n_codebooks": len(DELAYS),
    "codebook_size": 64,
    "codebook_dim": 8,
    "sampling_rate": 8000,
}
# Each takes the first of some texts for which the speech ends as `stops` says. The last is decoded in two pieces.
CASES: list[dict[str, Any]] = [
    {"guidance": 3.0, "top_k": 5, "most": 12, "stops": False},
    {"guidance": 2.0, "top_k": 0, "most": 20, "stops": True},
    {"guidance": 1.0, "top_k": 5, "most": 6, "stops": False},
    {"guidance": 3.0, "top_k": 5, "most": 155, "stops": False},
]


def scaling(tensor: dict[str, Any]) -> dict[str, Any]:
    """Keeps the attention soft, the samples inside tanh's slope, and the snakes' rates near one."""
    name, shape = tensor["name"], tensor["shape"]
    if name.endswith("alpha"):
        return {"shrink": 4, "offset": -1}
    if name.startswith("decoder.") and name.endswith("bias"):
        return {"shrink": 8}
    if len(shape) == 3:
        summed = shape[0] * 2 if "conv_t" in name else shape[1] * shape[2]
        spread = 1.15 / (1 << (shape[2].bit_length() - 1) // 2) * math.sqrt(summed)
        return {
            "shrink": 2 ** round(math.log2(spread)) * (8 if name == "decoder.conv2.weight" else 1 + ("conv2" in name))
        }
    if "embedding" in name:
        return {"shrink": 0.0625}
    return {"shrink": 4} if "q_proj" in name else {}


def tiny(kind: Any, config: Any, fields: dict[str, Any], files: dict[str, Any]) -> tuple[Any, Tensors]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tensors = [tensor | scaling(tensor) for tensor in write_folder(folder, kind(config), fields, files, [])]
        save_file({tensor["name"]: stored(tensor) for tensor in tensors}, folder / "model.safetensors")
        return kind.from_pretrained(folder), [tensor for tensor in tensors if not tensor["name"].startswith("encoder.")]


def speech(model: Any, processor: Any, case: dict[str, Any]) -> dict[str, Any]:
    layout = CODES | {"delay_pattern": DELAYS}
    for number in range(200):
        text = f"[S1] Café? [S2] {bytes((random_below(str(number), 3 + number % 30, 26) + 97).tolist()).decode()}"
        inputs = processor([text], audio_kwargs=dict(layout))
        options = {"do_sample": False, "top_k": case["top_k"] or None, "max_new_tokens": case["most"] + max(DELAYS) + 1}
        rows = model.generate(**inputs, **options, guidance_scale=case["guidance"])
        count = rows[0, :, 0].tolist().index(CODES["eos_token_id"]) - 1
        if count > 5 and (count < case["most"]) == case["stops"]:
            frames = torch.stack([rows[0, 1 + delay :, at][:count] for at, delay in enumerate(DELAYS)], 1)
            samples = processor.decode(rows, audio_kwargs=dict(layout))
            print(
                f"{text}: {count} frames, {len(frames.unique())} codes, {samples.std():.2f} {samples.abs().max():.2f}"
            )
            kept = rounded(samples[::KEPT_SAMPLES])
            return case | {"text": text, "frames": frames.tolist(), "len": len(samples), "samples": kept}
    raise SystemExit(f"no text ends as {case} needs")


def main() -> None:
    codec, tensors = tiny(DacModel, DacConfig(**DAC), DAC, {})
    save("speech/dac", {"config": DAC, "files": {}, "tensors": tensors})
    model, tensors = tiny(DiaForConditionalGeneration, DiaConfig(**DIA), DIA, FILES)
    processor = DiaProcessor(DiaFeatureExtractor(), DiaTokenizer(), codec)
    cases = [speech(model, processor, case) for case in CASES]
    save("speech/dia", {"config": DIA, "files": FILES, "tensors": tensors, "cases": cases})


if __name__ == "__main__":
    main()
