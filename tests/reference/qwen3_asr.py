"""Expected prompts, logits and transcripts of a tiny Qwen3-ASR, from transformers.

The same weights are also saved in the layout that Qwen first published, which is the one that llama.cpp's converter
reads. converter.py says what that needs.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.numpy import save_file

import tiny
from common import save
from converter import import_converter, recipe_of
from hearing import BANDS, RATE, answered, chats_for, describe, inputs_of, recording, sound, written
from vision import TEXT

TOKENS = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
TOWER = {"d_model": 64, "encoder_ffn_dim": 96, "encoder_layers": 2, "encoder_attention_heads": 2, "output_dim": 96}
TOWER |= {"num_mel_bins": BANDS, "downsample_hidden_size": 16, "n_window": 50, "n_window_infer": 800}
DECODER = TEXT | {"model_type": "qwen3"}
CLASS = {"model_type": "qwen3_asr", "architectures": ["Qwen3ASRForConditionalGeneration"]}
CONFIG = CLASS | {
    "audio_config": TOWER | {"model_type": "qwen3_asr_encoder", "max_position_embeddings": 13, "conv_chunksize": 500},
    "text_config": DECODER,
    "audio_token_id": 260,
    "eos_token_id": 258,
    "pad_token_id": 257,
    "tie_word_embeddings": False,
    "token_classification_bias": False,
}
MROPE = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True, "interleaved": True}
ORIGINAL_CONFIG = CLASS | {
    "support_languages": ["Chinese", "English"],
    "thinker_config": {
        "audio_config": TOWER | {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500},
        "text_config": DECODER | {"rope_scaling": MROPE},
        "audio_token_id": 260,
    },
}
# The original layout's names for the starts of transformers' names.
ORIGINAL_NAMES = {
    "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
    "model.audio_tower.": "thinker.audio_tower.",
    "model.language_model.": "thinker.model.",
    "lm_head.": "thinker.lm_head.",
}
# Like the published template, this always has a system turn. Unlike that one, it shows the user's text.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<|audio_start|><|audio_pad|><|audio_end|>' if part.type == 'audio' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FILES = {
    "processor_config.json": {
        "processor_class": "Qwen3ASRProcessor",
        "feature_extractor": {"feature_extractor_type": "Qwen3ASRFeatureExtractor", "feature_size": BANDS}
        | {"n_window": 50, "min_length": 8000, "chunk_length": 30},
    },
    "tokenizer_config.json": {"extra_special_tokens": TOKENS},
    "chat_template.json": {"chat_template": TEMPLATE},
}
ORIGINAL_FILES = {
    "preprocessor_config.json": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": BANDS},
    "chat_template.json": FILES["chat_template.json"],
}
REQUESTS: list[dict[str, str]] = [{}, {"language": "de"}, {"language": "yue", "prompt": "Names: Zoë, Ng"}]
ANSWERS = [
    "language English<asr_text> Good morning. ",
    "language Cantonese<asr_text>早晨",
    "language None<asr_text>",
    "Only the words.",
    "language German<asr_text>N" + "e" * 30 + "in, " + "ja, " * 25 + "gut " + "ha" * 19,
    "",
]


def transcription(model: Any, processor: Any, request: dict[str, str]) -> dict[str, Any]:
    """A random model never ends its text, so the last token that is new is made an end token."""
    audio = recording("first", 37_123)
    inputs = processor.apply_transcription_request(sound(audio["tune"], audio["samples"]), **request)
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    end = max(tokens, key=tokens.index)
    said = tokens[: tokens.index(end)]
    text = processor.decode(said, return_format="transcription_only")
    return request | {"audio": audio, "tokens": said, "end_token": end, "text": text}


def original_name(name: str) -> str:
    start = next(start for start in ORIGINAL_NAMES if name.startswith(start))
    return ORIGINAL_NAMES[start] + name.removeprefix(start)


def original_layout(model: Any, processor: Any, folder: Path) -> dict[str, Any]:
    tensors = {name: describe(original_name(name), list(values.shape)) for name, values in model.state_dict().items()}
    model.load_state_dict({name: torch.from_numpy(tiny.stored(tensor)) for name, tensor in tensors.items()})
    chat = chats_for({"long": 0})["sound"]
    # Nine seconds are more than a window of the encoder's attention, whose length GGUF does not state.
    chat[0][1][0] = recording("first", 9 * RATE)
    chats = [{"name": "sound", "messages": chat} | answered(model, inputs_of(processor, chat))]

    tiny.write_files(folder, ORIGINAL_CONFIG, ORIGINAL_FILES, list(TOKENS.values()))
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors.values()}, folder / "model.safetensors")
    # Numbered weights would not survive F16, and the table of positions is none of them. The tests add that table.
    projector = import_converter().get_model_class(CLASS["architectures"][0], mmproj=True)
    projector.tensor_force_quant = lambda *_: False
    projector.generate_extra_tensors = lambda _: []
    described = list(tensors.values())
    recipe = recipe_of(folder, described, {}, has_projector=True)
    saved = {"config": ORIGINAL_CONFIG, "files": ORIGINAL_FILES, "more_tokens": list(TOKENS.values())}
    return saved | {"gguf": recipe, "tensors": described, "chats": chats}


def main(folder: Path) -> None:
    tokens = list(TOKENS.values())
    model, tensors = written(folder, transformers.Qwen3ASRForConditionalGeneration, CONFIG, FILES, tokens)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    chats = [
        {"name": title, "messages": chat} | answered(model, inputs_of(processor, chat))
        for title, chat in chats_for({"long": 17 * RATE + 77}).items()
        # The processor takes one recording for each prompt.
        if title != "two sounds"
    ]
    saved = {"config": CONFIG, "files": FILES, "more_tokens": tokens, "tensors": tensors, "chats": chats}
    saved["transcriptions"] = [transcription(model, processor, request) for request in REQUESTS]
    saved["answers"] = [{"answer": answer} | processor.parse_output(answer) for answer in ANSWERS]
    print(json.dumps(saved["transcriptions"]))
    save("hearing/qwen3_asr", saved)
    with tempfile.TemporaryDirectory() as scratch:
        save("converted/qwen3_asr-mmproj", original_layout(model, processor, Path(scratch)))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
