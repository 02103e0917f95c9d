"""Expected prompts, logits and transcripts of a tiny Voxtral, from transformers and mistral_common."""

import base64
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from transformers import MistralCommonBackend, VoxtralForConditionalGeneration, VoxtralProcessor
from transformers import WhisperFeatureExtractor as Extractor

import tiny
from common import save
from hearing import BANDS, RATE, Chat, answered, chats_for, recording, sound, written

WINDOW_SECONDS = 2
WINDOW = {"pad_to_multiple_of": WINDOW_SECONDS * RATE, "max_source_positions": WINDOW_SECONDS * 100}
SPECIAL_COUNT = 40
SPECIAL = dict(enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]))
SPECIAL |= {7: "[TOOL_RESULTS]", 8: "[/TOOL_RESULTS]", 9: "[TOOL_CALLS]", 11: "<pad>", 14: "[PREFIX]", 16: "[SUFFIX]"}
SPECIAL |= {17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]", 19: "[TOOL_CONTENT]"}
SPECIAL |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
# No merges lead to " hear", and the last token is beyond the vocabulary's stated size.
MERGED = ["is", " t", "hi", " i", "his", " is", "at", "Wh", "\n\n", "aa", "aaa", "é", "ng", "la", "lang", " hear", "it"]
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{own}{LOWER}{other}" for own, other in ("*+", "+*")]
WORDS += [r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
VOCAB_SIZE = SPECIAL_COUNT + 256 + len(MERGED) - 1

# As in the real model, the encoder has more layers than the decoder.
CONFIG = {
    "model_type": "voxtral",
    "audio_token_id": 24,
    "text_config": tiny.DECODER | {"model_type": "llama", "vocab_size": VOCAB_SIZE},
    "audio_config": {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    | {"num_mel_bins": BANDS, "max_source_positions": WINDOW_SECONDS * 50},
}
MORE_CHATS: dict[str, Chat] = {
    "words": [("user", ["This café is aaaaa 1234 ThisThat\n\n  hearing, hear [INST] [AUDIO] 声!/\n"])],
    "system": [("system", ["Be brief."]), ("user", ["Hi"]), ("assistant", [" Hello  "]), ("user", ["Bye "])],
    "runs": [
        *(("user", parts) for parts in (["One"], ["Two", recording("short", 1500)], ["Three"])),
        *(("assistant", [text]) for text in ("Four ", "Five ")),
        ("user", ["Six"]),
    ],
}
# Each is a recording, a language, and where a tenth of a second of silence starts. The engine cuts in its middle.
TRANSCRIPTIONS = [
    (recording("first", 37_123), None, None),
    (recording("second", 20_000), "en", None),
    (recording("long", 33 * RATE), "fr", 27 * RATE),
]


def tekken() -> dict[str, Any]:
    tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in MERGED]
    sizes = {"default_vocab_size": VOCAB_SIZE, "default_num_special_tokens": SPECIAL_COUNT}
    spectrum = {"num_mel_bins": BANDS, "hop_length": 160, "window_size": 400}
    return {
        "config": {"pattern": "|".join(WORDS), "version": "v7"} | sizes,
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": SPECIAL.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(max(SPECIAL) + 1)
        ],
        "audio": {"sampling_rate": RATE, "frame_rate": 12.5, "chunk_length_s": WINDOW_SECONDS}
        | {"audio_encoding_config": spectrum},
    }


def wav(samples: NDArray[np.float32]) -> str:
    file = io.BytesIO()
    soundfile.write(file, (samples * 32768).astype(np.int16), RATE, format="WAV")
    return base64.b64encode(file.getvalue()).decode()


def inputs_of(processor: Any, chat: Chat) -> Any:
    def part(item: Any) -> dict[str, Any]:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "audio", "base64": wav(sound(item["tune"], item["samples"]))}

    messages = [{"role": role, "content": [part(item) for item in parts]} for role, parts in chat]
    return processor.apply_chat_template(messages, processor_kwargs={"audio_kwargs": dict(WINDOW)})


def transcription(
    model: Any, processor: Any, audio: dict[str, Any], language: str | None, pause: int | None
) -> dict[str, Any]:
    """A random model never ends its text, so the last token that is new in each piece is made an end token."""

    def said(samples: NDArray[np.float32]) -> list[int]:
        inputs = processor.apply_transcription_request(
            [samples], "tiny", language, RATE, ["WAV"], audio_kwargs=dict(WINDOW)
        )
        output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return list(output[0, inputs["input_ids"].shape[1] :].tolist())

    samples = sound(audio["tune"], audio["samples"])
    if pause:
        samples[pause : pause + RATE // 10] = 0
    pieces = [said(piece) for piece in np.split(samples, [pause + RATE // 20] if pause else [])]
    ends = [max(tokens, key=tokens.index) for tokens in pieces]

    def text(tokens: list[int]) -> str:
        end = next(at for at, token in enumerate(tokens) if token in ends)
        return str(processor.tokenizer.decode(tokens[:end], skip_special_tokens=True).strip())

    texts = [text(tokens) for tokens in pieces]
    return {"audio": audio, "language": language, "pause": pause, "end_tokens": ends, "texts": texts}


def tiny_model(folder: Path) -> None:
    files = {"tekken.json": tekken(), "preprocessor_config.json": {"feature_size": BANDS}}
    model, tensors = written(folder, VoxtralForConditionalGeneration, CONFIG, files, [])
    processor = VoxtralProcessor(Extractor(feature_size=BANDS), MistralCommonBackend(folder / "tekken.json", "test"))
    chats = [
        {"name": title, "messages": chat} | answered(model, inputs_of(processor, chat))
        for title, chat in (chats_for({"long": 3 * WINDOW_SECONDS * RATE}) | MORE_CHATS).items()
    ]
    saved = {"config": CONFIG, "files": files, "tensors": tensors, "chats": chats}
    save(
        "hearing/voxtral",
        saved | {"transcriptions": [transcription(model, processor, *each) for each in TRANSCRIPTIONS]},
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder))
