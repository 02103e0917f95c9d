"""Tiny FLUX pipelines, and the pictures that diffusers draws with them from the engine's starting noise.

schnell.json has a whole pipeline. Each of the others replaces some of its files, and adds to or replaces its tensors.
"""

import json
import string
import tempfile
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, FluxPipeline, FluxTransformer2DModel
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from common import save, split_mix
from tiny import Tensors, added_tokens, byte_tokens, stored

# One value in this many is kept.
KEPT_VALUES = 61
WIDTH, HEAD, LAYERS = 96, 32, 2
PROMPT = "The  cat's 12 red Hats, in a café!"
ODD_PROMPT = " A ﬁne café's\tsign:  “No. 42”\n{open} ＡＢ 7½ "
REAL_TOKENIZER = "google-t5/t5-small"

MERGES = ["t h", "th e</w>", "c a", "ca t</w>", "r e", "re d</w>", "' s</w>", "1 2</w>"]
LETTERS = [byte_tokens()[byte] for byte in sorted({*range(33, 127), *ODD_PROMPT.lower().encode()} - {9, 10, 32})]
CLIP_TOKENS = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), *(merge.replace(" ", "") for merge in MERGES)]
CLIP_ENDS, T5_CONTROLS = ["<|startoftext|>", "<|endoftext|>"], ["<pad>", "</s>", "<unk>"]
T5_TOKENS = [*T5_CONTROLS, "▁The", "▁cat", "▁red", "ats", "▁in", "▁", *string.ascii_letters, *"12,'!"]
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
TEXT, END = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}

FILES: dict[str, Any] = {
    "model_index.json": {
        "_class_name": "FluxPipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "text_encoder_2": ["transformers", "T5EncoderModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "T5TokenizerFast"],
        "transformer": ["diffusers", "FluxTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    },
    "scheduler/scheduler_config.json": {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "shift": 1.0,
        "use_dynamic_shifting": False,
    },
    "text_encoder/config.json": {
        "model_type": "clip_text_model",
        "vocab_size": len(CLIP_TOKENS) + 2,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "max_position_embeddings": 77,
        "hidden_act": "quick_gelu",
        # The published config has these too, which are not the tokenizer's.
        "bos_token_id": 0,
        "eos_token_id": 2,
    },
    "text_encoder_2/config.json": {
        "model_type": "t5",
        "vocab_size": len(T5_TOKENS),
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": LAYERS,
        "num_heads": 2,
        "feed_forward_proj": "gated-gelu",
        "layer_norm_epsilon": 0.01,
    },
    "tokenizer/merges.txt": "\n".join(["#version: 0.2", *MERGES, ""]),
    "tokenizer/vocab.json": {token: at for at, token in enumerate(CLIP_TOKENS + CLIP_ENDS)},
    "tokenizer/tokenizer_config.json": {
        "tokenizer_class": "CLIPTokenizer",
        "model_max_length": 77,
        "added_tokens_decoder": {
            at: {"content": token, "special": True} for at, token in enumerate(CLIP_ENDS, len(CLIP_TOKENS))
        },
    },
    "tokenizer_2/tokenizer.json": {
        "added_tokens": added_tokens(T5_CONTROLS, 0),
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"},
        "pre_tokenizer": SPACES,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [TEXT, END],
            "pair": [TEXT, END, {"Sequence": {"id": "B", "type_id": 0}}, END],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
        "decoder": SPACES,
        "model": {"type": "Unigram", "unk_id": 2, "vocab": [[token, -1.0] for token in T5_TOKENS]},
    },
    "tokenizer_2/tokenizer_config.json": {"tokenizer_class": "T5Tokenizer", "model_max_length": 512, "extra_ids": 0},
    "transformer/config.json": {
        "_class_name": "FluxTransformer2DModel",
        "in_channels": 64,
        "num_layers": LAYERS,
        "num_single_layers": LAYERS,
        "attention_head_dim": HEAD,
        "num_attention_heads": WIDTH // HEAD,
        "joint_attention_dim": 64,
        "pooled_projection_dim": 48,
        "axes_dims_rope": [4, 12, 16],
        "guidance_embeds": False,
    },
    "vae/config.json": {
        "_class_name": "AutoencoderKL",
        "latent_channels": 16,
        "block_out_channels": [8, 16, 32, 32],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "sample_size": 64,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    },
}
CLIP, VAE = "text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors"
T5_SHARDS = [f"text_encoder_2/model-0000{number}-of-00002.safetensors" for number in (1, 2)]
TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"


def changed(name: str, **changes: Any) -> dict[str, Any]:
    return {name: FILES[name] | changes}


def describe(name: str, shape: list[int]) -> dict[str, Any]:
    """Keeps each layer's output about the size of its input, and the picture inside its range."""
    tensor = {"name": name, "shape": shape}
    if len(shape) == 4:
        shrink = 1 << int(np.prod(shape[1:])).bit_length() // 2
        return tensor | {"shrink": shrink * (4 if "conv_out" in name else 1)}
    # Unless attention is sharp, the prompt's padding drowns the image's tokens, and their places do not show.
    if name.endswith(("norm_q.weight", "norm_added_q.weight", "query_norm.scale")):
        return tensor | {"shrink": 0.125}
    if len(shape) == 2 and "norm" in name:
        return tensor | {"shrink": 4, "offset": 0.25}
    return tensor | ({"shrink": 4} if name.endswith(("SelfAttention.q.weight", "conv_out.bias")) else {})


def tensors_of(model: Any) -> Tensors:
    return [describe(name, list(values.shape)) for name, values in model.named_parameters()]


def original_tensors() -> Tensors:
    """Those of FLUX dev's transformer, as its makers name them."""
    layers = {"img_in": (WIDTH, 64), "txt_in": (WIDTH, 64), "final_layer.linear": (64, WIDTH)}
    layers["final_layer.adaLN_modulation.1"] = (2 * WIDTH, WIDTH)
    for name, inputs in [("time_in", 256), ("guidance_in", 256), ("vector_in", 48)]:
        layers |= {f"{name}.in_layer": (WIDTH, inputs), f"{name}.out_layer": (WIDTH, WIDTH)}
    stream = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    blocks = [("double_blocks.{}.img_", stream, "attn."), ("double_blocks.{}.txt_", stream, "attn.")]
    shapes: dict[str, list[int]] = {}
    for pattern, own, attention in [*blocks, ("single_blocks.{}.", single, "")]:
        for block in map(pattern.format, range(LAYERS)):
            layers |= {block + name: (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in own.items()}
            shapes |= {f"{block}{attention}norm.{kind}_norm.scale": [HEAD] for kind in ["query", "key"]}
    for name, (rows, columns) in layers.items():
        shapes |= {f"{name}.weight": [rows, columns], f"{name}.bias": [rows]}
    return [describe(name, shape) for name, shape in shapes.items()]


def converted(tensors: Tensors) -> Any:
    """Runs diffusers' converter, which has the real model's width as a constant."""
    real = convert_flux_transformer_checkpoint_to_diffusers
    constants = tuple(WIDTH if constant == 3072 else constant for constant in real.__code__.co_consts)
    checkpoint = {tensor["name"]: torch.from_numpy(stored(tensor)) for tensor in tensors}
    state = FunctionType(real.__code__.replace(co_consts=constants), real.__globals__)(checkpoint)
    assert not checkpoint, "the converter does not know all of these names"
    return state


def load(files: dict[str, Any], parts: dict[str, Tensors]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_text(contents if isinstance(contents, str) else json.dumps(contents), encoding="utf-8")
        for name, tensors in parts.items():
            save_file({tensor["name"]: stored(tensor) for tensor in tensors}, Path(folder, name), {"format": "pt"})
        pipeline = FluxPipeline.from_pretrained(folder, low_cpu_mem_usage=False)
    pipeline.vae.enable_tiling()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def noise(seed: int, tokens: int) -> Any:
    """What the engine starts from."""
    bits = split_mix(split_mix(np.array([seed], np.uint64)) + np.arange(2 * tokens * 64, dtype=np.uint64))
    radius, turn = (((bits >> np.uint64(11)) + np.uint64(1)) / 2**53).reshape(-1, 2).T
    return torch.tensor(np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)).float().reshape(1, tokens, 64)


def picture(pipeline: Any, name: str, padded_to: int, **changes: Any) -> dict[str, Any]:
    """Its values are from 0 to 255, and have not been rounded to bytes."""
    request = {"prompt": PROMPT, "size": [64, 48], "seed": 7} | changes
    (width, height), is_guided = request["size"], pipeline.transformer.config.guidance_embeds
    [image] = pipeline(
        request["prompt"] * request.get("repeats", 1),
        width=width,
        height=height,
        num_inference_steps=request.get("steps", 28 if is_guided else 4),
        guidance_scale=request.get("guidance", 3.5 if is_guided else 0),
        max_sequence_length=padded_to,
        latents=noise(request["seed"], width * height // 256),
        output_type="np",
    ).images
    print(f"{name}: deviation {255 * image.std():.0f}, {np.isin(image, [0, 1]).mean():.1%} clipped")
    return {"name": name} | request | {"values": [round(255 * float(value), 2) for value in image.flat[::KEPT_VALUES]]}


def main() -> None:
    clip = tensors_of(CLIPTextModel(CLIPTextConfig(**FILES["text_encoder/config.json"])))
    t5 = tensors_of(T5EncoderModel(T5Config(**FILES["text_encoder_2/config.json"])))
    vae = tensors_of(AutoencoderKL.from_config(FILES["vae/config.json"]))
    shards = dict(zip(T5_SHARDS, [t5[:1], t5[1:]], strict=True))
    index = {tensor["name"]: Path(file).name for file, tensors in shards.items() for tensor in tensors}
    files = FILES | {"text_encoder_2/model.safetensors.index.json": {"metadata": {}, "weight_map": index}}
    parts = shards | {
        CLIP: [tensor | {"name": "text_model." + tensor["name"].removeprefix("text_model.")} for tensor in clip],
        TRANSFORMER: tensors_of(FluxTransformer2DModel.from_config(FILES["transformer/config.json"])),
        VAE: [tensor for tensor in vae if tensor["name"].startswith(("decoder.", "encoder.conv_in."))],
    }
    schnell = load(files, parts)
    pictures = [
        picture(schnell, "usual", 256),
        picture(schnell, "next seed", 256, seed=8),
        picture(schnell, "tiled", 256, size=[112, 80], steps=1),
        picture(schnell, "long prompt", 512, repeats=14, size=[32, 48], steps=1),
        picture(schnell, "empty prompt", 256, prompt="", size=[16, 16], steps=1),
        picture(schnell, "one step", 256, size=[48, 32], steps=1),
    ]
    save("drawing/schnell", {"files": files, "parts": parts, "pictures": pictures})

    more_files = changed("transformer/config.json", guidance_embeds=True)
    more_files |= changed("scheduler/scheduler_config.json", shift=3.0, use_dynamic_shifting=True)
    guided = tensors_of(FluxTransformer2DModel.from_config(more_files["transformer/config.json"]))
    dev = load(files | more_files, parts | {TRANSFORMER: guided})
    pictures = [
        picture(dev, "usual", 512, size=[48, 64], steps=2),
        picture(dev, "guided", 512, size=[48, 32], steps=1, guidance=7.25),
    ]
    more_parts = {TRANSFORMER: [tensor for tensor in guided if tensor not in parts[TRANSFORMER]]}
    save("drawing/dev", {"files": more_files, "parts": more_parts, "pictures": pictures})

    dev.transformer.load_state_dict(converted(original := original_tensors()))
    save("drawing/gguf", {"tensors": original, "pictures": [picture(dev, "usual", 512, steps=1)]})

    more_files = changed("text_encoder_2/config.json", vocab_size=32128)
    more_parts = {T5_SHARDS[0]: [describe("shared.weight", [32128, 64])]}
    real = {"tokenizer_2/tokenizer.json": Path(hf_hub_download(REAL_TOKENIZER, "tokenizer.json")).read_text("utf-8")}
    real |= changed("tokenizer_2/tokenizer_config.json", extra_ids=100)
    pictures = [picture(load(files | more_files | real, parts | more_parts), "usual", 256, prompt=ODD_PROMPT, steps=1)]
    save("drawing/t5_tokenizer", {"files": more_files, "parts": more_parts, "pictures": pictures})


if __name__ == "__main__":
    main()
