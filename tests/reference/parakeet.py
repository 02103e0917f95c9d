"""What transformers' Parakeet decodes with tiny checkpoints: each step, and the timed words."""

import copy
import itertools
import json
import string
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import save_file

import tiny
from common import save
from hearing import BANDS, RATE, describe, recording, sound

FRAME_SECONDS = 0.08
PIECES = ["<unk>", "▁a", ".", "b", "▁c", "é", ",", "▁d", "▁", "e", "▁f", "?", "g", "▁h"]
BLANK = len(PIECES)
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_mel_bins": BANDS,
    "subsampling_conv_channels": 16,
}
# The switches of parakeet-ctc-0.6b are the defaults. The sizes are some with which the blank is chosen now and then.
CTC_ENCODER = ENCODER | {"hidden_size": 96, "intermediate_size": 64, "subsampling_conv_channels": 8}
# The switches of parakeet-tdt-0.6b-v3.
V3_ENCODER = ENCODER | {"attention_bias": False, "convolution_bias": False, "scale_input": False}
TRANSDUCER = {"blank_token_id": BLANK, "pad_token_id": 0, "decoder_hidden_size": 32, "num_decoder_layers": 2}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "ctc": ("ParakeetForCTC", {"encoder_config": CTC_ENCODER, "pad_token_id": BLANK}),
    "rnnt": ("ParakeetForRNNT", TRANSDUCER | {"encoder_config": ENCODER, "max_symbols_per_step": 2}),
    "tdt": (
        "ParakeetForTDT",
        TRANSDUCER | {"encoder_config": V3_ENCODER, "decoder_hidden_size": 96, "durations": [0, 1, 2, 3, 4]},
    ),
}
RECORDINGS = [recording("first", 57_123), recording("short", 700)]
# A recording of over a window, and the sample at which it has a tenth of a second of silence.
LONG, PAUSE = recording("long", 31 * RATE + 77), 27 * RATE

# These parts of names get other sizes, so that the sound and the earlier tokens both matter.
SHRINKS = {".bias": 8, "lstm.weight": 0.5, "embedding": 0.25}
SHRINKS |= {"subsampling.layers": 0.5, "bias_u": 0.25, "bias_v": 0.25, "decoder_projector.weight": 0.25}


def files_for(kind: str) -> dict[str, Any]:
    spelling = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    blank = "<pad>" if kind == "ctc" else "<blank>"
    files: dict[str, Any] = {
        "tokenizer.json": {
            "added_tokens": tiny.added_tokens(["<unk>"], 0) + tiny.added_tokens([blank], BLANK),
            "pre_tokenizer": spelling,
            "decoder": spelling,
            "model": {"type": "BPE", "vocab": {piece: at for at, piece in enumerate(PIECES)}, "merges": []},
        },
        "tokenizer_config.json": {"tokenizer_class": "ParakeetTokenizer", "bos_token": None, "pad_token": blank},
        "processor_config.json": {
            "processor_class": "ParakeetProcessor",
            "decoder_type": kind,
            "feature_extractor": {"feature_extractor_type": "ParakeetFeatureExtractor", "feature_size": BANDS},
        },
    }
    if kind != "ctc":
        durations = list(range(BLANK + 1, BLANK + 6)) if kind == "tdt" else None
        files["generation_config.json"] = {"decoder_start_token_id": BLANK, "suppress_tokens": durations}
    return files


def described(name: str, shape: list[int]) -> dict[str, Any]:
    tensor = describe(name, shape)
    shrink = next((own for part, own in SHRINKS.items() if part in name), None)
    return tensor if shrink is None else tensor | {"shrink": shrink * tensor.get("shrink", 1)}


def steps_of(model: Any, kind: str, inputs: Any) -> list[list[Any]]:
    """For each step: its token, that token's logit, and its first frame and the one after its last."""
    if kind == "ctc":
        output = model.generate(**inputs, return_dict_in_generate=True)
        count = int(model._get_subsampling_output_length(inputs["attention_mask"].sum()))
        runs = [list(run) for _, run in itertools.groupby(range(count), output.sequences[0].tolist().__getitem__)]
        best = output.logits[0].max(-1)
        return [[int(best.indices[run[0]]), round(float(best.values[run[0]]), 5), run[0], run[-1] + 1] for run in runs]

    rows = []
    hook = model.joint.register_forward_hook(lambda _module, _inputs, logits: rows.append(logits.ravel()))
    output = model.generate(**inputs, max_new_tokens=10_000)
    hook.remove()
    tokens, moves = output.sequences[0, 1:].tolist(), output.durations[0, 1:].tolist()
    starts = [0, *itertools.accumulate(moves)]
    if max(map(starts.count, starts)) > model.config.max_symbols_per_step:
        raise SystemExit("transformers stays on a frame for longer than NeMo would")
    spans = [int(row[BLANK + 1 :].argmax()) if kind == "tdt" else 1 for row in rows]
    return [
        [token, round(float(row[token]), 5), start, start + span]
        for token, row, start, span in zip(tokens, rows, starts, spans, strict=False)
    ]


def words_of(steps: list[list[Any]], seconds: float) -> list[list[Any]]:
    """A piece with a space starts a word, and punctuation takes no time, as in NeMo."""
    words: list[list[Any]] = []
    for token, _, *frames in (step for step in steps if step[0] not in (0, BLANK)):
        start, end = (round(min(frame * FRAME_SECONDS, seconds), 5) for frame in frames)
        piece = PIECES[token]
        if piece.startswith("▁") or not words:
            words.append([start, end, piece.removeprefix("▁")])
        else:
            words[-1][1] = words[-1][1] if piece in string.punctuation else end
            words[-1][2] += piece
    return [word for word in words if word[2]]


def decoded(model: Any, processor: Any, kind: str, samples: NDArray[np.float32]) -> dict[str, Any]:
    steps = steps_of(model, kind, processor(samples, sampling_rate=RATE))
    text = processor.decode([step[0] for step in steps], skip_special_tokens=True)
    return {"text": " ".join(text.split()), "steps": steps, "words": words_of(steps, len(samples) / RATE)}


def tiny_model(kind: str, folder: Path) -> dict[str, Any]:
    class_name, changes = CASES[kind]
    config = {"model_type": f"parakeet_{kind}", "vocab_size": BLANK + 1} | changes
    maker, files = getattr(transformers, class_name), files_for(kind)
    state = maker(transformers.AutoConfig.for_model(**copy.deepcopy(config))).state_dict()
    tensors = [described(name, list(values.shape)) for name, values in sorted(state.items()) if values.ndim]
    tiny.write_files(folder, config, files, [])
    save_file({tensor["name"]: tiny.stored(tensor) for tensor in tensors}, folder / "model.safetensors")
    model = maker.from_pretrained(folder, attn_implementation="eager")
    processor = transformers.AutoProcessor.from_pretrained(folder)

    cases = [
        {"audio": audio} | decoded(model, processor, kind, sound(audio["tune"], audio["samples"]))
        for audio in RECORDINGS
    ]
    tokens = [step[0] for step in cases[0]["steps"]]
    print(kind, json.dumps(cases[0]["text"]), f"{tokens.count(BLANK)} of {len(tokens)} steps are blank")
    if BLANK not in tokens or len(set(tokens)) < 6:
        raise SystemExit("the tiny model does not show enough")
    saved = {"config": config, "files": files, "tensors": tensors, "cases": cases}
    if kind == "tdt":
        samples = sound(LONG["tune"], LONG["samples"])
        samples[PAUSE : PAUSE + RATE // 10] = 0
        windows = [decoded(model, processor, kind, window) for window in np.split(samples, [PAUSE + RATE // 20])]
        saved["long"] = {"audio": LONG, "pause": PAUSE, "words": [window["words"] for window in windows]}
    return saved


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for kind in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            save(f"speech/parakeet_{kind}", tiny_model(kind, Path(scratch)))
