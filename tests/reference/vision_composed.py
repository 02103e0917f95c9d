"""Expected prompts and logits of the vision models that transformers has no class for.

Their towers and decoders are transformers' classes. What joins those, and the cutting of images, follow the code that
their makers publish with the weights.
"""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as vision_ops
from transformers import AutoConfig, AutoModelForCausalLM, CLIPVisionConfig, CLIPVisionModel
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer

import tiny
from cases import SHORT, longrope
from common import save
from vision import COLOURS, TEXT, TOWER, answers, noise
from vision_folders import centre_scales

SIDE, PATCH, PLACEHOLDER = 16, 4, 260
# Like these models' own, it takes only text.
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + ':' + message.content + '<|im_end|>' }}"
    "{% endfor %}<|im_start|>"
)
STARTED = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
ADDS_START = {
    "type": "TemplateProcessing",
    "single": STARTED,
    "pair": STARTED,
    "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
}


def tokenize(text: str, more: list[str]) -> list[int]:
    controls, ids = tiny.ADDED_TOKENS + more, []
    while text:
        word = next((token for token in controls if text.startswith(token)), text[0])
        ids.append(256 + controls.index(word) if word in controls else ord(word))
        text = text.removeprefix(word)
    return ids


def render(chat: list[tuple[str, list[Any]]]) -> tuple[list[str], list[Image.Image]]:
    """The texts around the images, and the images. A new line follows each, as in the makers' examples."""
    turns = (
        f"<|im_start|>{role}:{''.join(part if isinstance(part, str) else chr(0) + chr(10) for part in parts)}<|im_end|>"
        for role, parts in chat
    )
    images = [noise(*part) for _, parts in chat for part in parts if not isinstance(part, str)]
    return ("".join(turns) + "<|im_start|>").split(chr(0)), images


def resized(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    """The makers use Pillow. This is PyTorch's copy of its filters, which transformers uses and we match exactly."""
    result: Image.Image = vision_ops.to_pil_image(
        vision_ops.resize(vision_ops.pil_to_tensor(image), size[::-1], resample)
    )
    if np.abs(np.array(result, int) - np.array(image.resize(size, resample))).max() > 2:
        raise SystemExit("PyTorch and Pillow differ by more than a rounding in each pass")
    return result


def normalized(image: Image.Image) -> Tensor:
    values = (np.array(image) / 255 - COLOURS["image_mean"]) / COLOURS["image_std"]
    return torch.tensor(values, dtype=torch.float32).permute(2, 0, 1)[None]


def decoder(model_type: str, fields: dict[str, Any]) -> Any:
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))


class Phi3Vision(nn.Module):
    name, tokens, crops = "phi3_v", ["<|image|>"], 6
    tower = TOWER | {"image_size": SIDE, "patch_size": PATCH, "num_hidden_layers": 3}
    text = TEXT | SHORT | {"num_attention_heads": 3, "num_key_value_heads": 3}
    # The real model's tower is described only by its code.
    config = text | {"rope_scaling": longrope(16, 0.5) | {"type": "su"}, "vision_config": tower}
    files: ClassVar = {
        "preprocessor_config.json": COLOURS | {"num_crops": crops},
        "tokenizer.json": {"post_processor": ADDS_START},
    }
    exact: ClassVar = [48, 21]
    unused: ClassVar[dict[str, list[int]]] = {}

    def __init__(self) -> None:
        super().__init__()
        merged, width = 4 * TOWER["hidden_size"], TEXT["hidden_size"]
        self.llm = decoder("phi3", self.text | {"rope_scaling": longrope(16, 0.5)})
        self.img_processor = CLIPVisionModel(CLIPVisionConfig(**self.tower))
        self.glb_GN, self.sub_GN = nn.Parameter(torch.zeros(1, 1, merged)), nn.Parameter(torch.zeros(1, 1, 1, merged))
        self.img_projection = nn.Sequential(nn.Linear(merged, width), nn.GELU(), nn.Linear(width, width))

    @staticmethod
    def published(name: str) -> str:
        if name.startswith("llm."):
            return name.removeprefix("llm.")
        name = name.replace("vision_model.", "").replace("img_processor", "img_processor.vision_model")
        return f"model.vision_embed_tokens.{name}"

    def canvas(self, image: Image.Image) -> Image.Image:
        if image.width < image.height:
            return self.canvas(image.transpose(Image.Transpose.TRANSPOSE)).transpose(Image.Transpose.TRANSPOSE)
        ratio = image.width / image.height
        across = max(count for count in range(1, self.crops + 1) if count * math.ceil(count / ratio) <= self.crops)
        image = resized(image, (across * SIDE, int(across * SIDE / ratio)), Image.Resampling.BILINEAR)
        spare = -image.height % SIDE
        return ImageOps.expand(image, (0, spare // 2, 0, spare - spare // 2), "white")

    def lines(self, pixels: Tensor) -> Tensor:
        def merged(crop: Tensor) -> Tensor:
            patches = self.img_processor(crop, output_hidden_states=True).hidden_states[-2][0, 1:]
            return patches.reshape(SIDE // PATCH // 2, 2, SIDE // PATCH // 2, 2, -1).transpose(1, 2).flatten(2)

        grid = torch.cat([torch.cat(list(map(merged, band.split(SIDE, 3))), 1) for band in pixels.split(SIDE, 2)])
        return torch.cat([grid, self.sub_GN[0].expand(len(grid), 1, -1)], 1).flatten(0, 1)

    def read(self, texts: list[str], images: list[Image.Image]) -> tuple[list[int], list[Tensor]]:
        # Each text is tokenized alone, and so gets a start token.
        ids, features = tokenize("<s>" + texts[0], self.tokens), []
        for image, text in zip(images, texts[1:], strict=True):
            pixels = normalized(self.canvas(image))
            small = nn.functional.interpolate(pixels, (SIDE, SIDE), mode="bicubic")
            features.append(self.img_projection(torch.cat([self.lines(pixels), self.glb_GN[0], self.lines(small)])))
            ids += [PLACEHOLDER] * len(features[-1]) + tokenize("<s>" + text, self.tokens)
        return ids, features


class Resampler(nn.Module):
    def __init__(self, queries: int, inputs: int, width: int) -> None:
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.zeros(queries, width)), nn.Parameter(torch.zeros(width, width))
        self.kv_proj, self.attn = nn.Linear(inputs, width, bias=False), nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))

    def forward(self, patches: Tensor, columns: int) -> Tensor:
        x, at, quarter = self.ln_kv(self.kv_proj(patches)), torch.arange(len(patches)), len(self.proj) // 4
        rates = 1e4 ** -(torch.arange(quarter) / quarter)
        angles = [torch.outer(place, rates) for place in (at % columns, at // columns)]
        waves = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
        result: Tensor = self.ln_post(self.attn(self.ln_q(self.query), x + waves, x)[0]) @ self.proj
        return result


class MiniCpm(nn.Module):
    name, queries, slices = "minicpmo", 3, 6
    tokens: ClassVar = ["<unk>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"]
    tower = TOWER | {"image_size": 28, "patch_size": PATCH}
    # Wide enough for the resampler to have two heads.
    text = TEXT | {"hidden_size": 256, "intermediate_size": 64}
    config = text | {"vision_config": tower, "query_num": queries, "drop_vision_last_layer": False}
    files: ClassVar = {
        "preprocessor_config.json": {"norm_mean": COLOURS["image_mean"], "norm_std": COLOURS["image_std"]}
        | {"scale_resolution": SIDE, "max_slice_nums": slices, "use_image_id": True}
    }
    exact: ClassVar = [SIDE, SIDE]
    # Of the parts that hear and speak, with names like the decoder's.
    unused: ClassVar = {
        "tts.model.embed_tokens.weight": [4, 8],
        "tts.model.norm.weight": [8],
        "apm.layers.0.fc1.weight": [8, 8],
    }

    def __init__(self) -> None:
        super().__init__()
        self.llm = decoder("qwen2", self.text)
        # The makers' SigLIP for any shape is a copy of this class.
        self.vpm = Idefics2VisionTransformer(Idefics2VisionConfig(**self.tower))
        self.resampler = Resampler(self.queries, TOWER["hidden_size"], self.text["hidden_size"])

    @staticmethod
    def published(name: str) -> str:
        return name

    @staticmethod
    def size_like(width: float, height: float) -> tuple[int, int]:
        down = int(SIDE / math.sqrt(width / height))
        return PATCH * max(1, round(int(down * (width / height)) / PATCH)), PATCH * max(1, round(down / PATCH))

    def sliced(self, image: Image.Image) -> list[list[Image.Image]]:
        squares = min(math.ceil(image.width * image.height / SIDE**2), self.slices)
        if squares == 1:
            return []
        counts = [count for count in (squares - 1, squares, squares + 1) if 1 < count <= self.slices]
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if count % across == 0]
        shape = math.log(image.width / image.height)
        across, down = min(grids, key=lambda grid: abs(shape - math.log(grid[0] / grid[1])))
        width, height = self.size_like(max(1, round(image.width / across)), max(1, round(image.height / down)))
        whole = resized(image, (across * width, down * height), Image.Resampling.BICUBIC)
        return [
            [whole.crop((left, top, left + width, top + height)) for left in range(0, whole.width, width)]
            for top in range(0, whole.height, height)
        ]

    def read(self, texts: list[str], images: list[Image.Image]) -> tuple[list[int], list[Tensor]]:
        prompt, parts, run = texts[0], [], "<unk>" * self.queries
        for index, (image, text) in enumerate(zip(images, texts[1:], strict=True)):
            rows = self.sliced(image)
            parts.append(resized(image, self.size_like(*image.size), Image.Resampling.BICUBIC))
            parts += [part for row in rows for part in row]
            prompt += f"<image_id>{index}</image_id><image>{run}</image>"
            prompt += "\n".join(f"<slice>{run}</slice>" * len(row) for row in rows) + text
        features = [self.resampler(self.vpm(normalized(part))[0][0], part.width // PATCH) for part in parts]
        return tokenize(prompt, self.tokens), features


def inputs_of(model: Any, chat: list[tuple[str, list[Any]]]) -> dict[str, Tensor]:
    tokens, features = model.read(*render(chat))
    ids = torch.tensor([tokens])
    embeddings = model.llm.get_input_embeddings()(ids)
    if features:
        embeddings[ids == PLACEHOLDER] = torch.cat(features)
    return {"input_ids": ids, "inputs_embeds": embeddings, "attention_mask": torch.ones_like(ids)}


def tiny_model(model: Any) -> None:
    state = {model.published(name): values for name, values in model.state_dict().items()}
    shapes = {name: list(values.shape) for name, values in state.items()} | model.unused
    tensors = [tiny.describe(name, shape, model.name) for name, shape in shapes.items()]
    centre_scales(tensors)
    for tensor in tensors[: len(state)]:
        state[tensor["name"]].copy_(torch.from_numpy(tiny.stored(tensor)))
    files = model.files | {"chat_template.json": {"chat_template": TEMPLATE}}
    saved = {"config": {"model_type": model.name} | model.config, "files": files, "more_tokens": model.tokens}
    chats = answers(model.llm, partial(inputs_of, model), model.exact)
    save(f"vision/{model.name}", saved | {"tensors": tensors, "chats": chats})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    tiny_model(Phi3Vision().eval())
    tiny_model(MiniCpm().eval())
