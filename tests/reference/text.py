"""Expected token ids from llama.cpp, SentencePiece and tokenizers, and rendered templates from transformers."""

import io
import json
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from common import REAL_MODEL, save, write_gguf

TEXTS = [
    "  two\tgaps\nŋ",
    "It's 1234567 o'clock; we'LL pay $2000.50+tax (really?!) for camelCaseNames/paths.\r\n\r\n   Then  stop. ",
    "def f(x):\n\n    return x[0]**2 >= `y`|~z  # naïve café\n\t\t\n",
    "Привет, мир! 你好，世界。こんにちは 안녕 ٣٤ ½ 🦉🦉 \u00a0end\n ",
]
PRE_TOKENIZERS = [
    *["llama-bpe", "tekken", "dbrx", "qwen2", "qwen35", "gpt-4o", "gpt-2", "smollm", "command-r"],
    *["falcon", "default", "deepseek-v3", "deepseek-coder", "deepseek-llm", "kimi-k2"],
]
TEMPLATES = [
    "[{% generation %}ok{% endgeneration %}] [ {%- generation -%} ok {%- endgeneration -%} ]",
    "{{ 'xxbayxx'.strip('x') }}|{{ ' a '.lstrip() }}|{{ 'a\\n\\n'.rstrip('\\n') }}|{{ 'aBc'.title() }}",
    "{% for n in [4, 5, 6][::-1] %}{{ n }}{% endfor %} {{ 'harbour'[1:-2] }} {{ [1, 2, 3][-1] }}",
    "{{ ' a  b '.split() | join('/') }} {{ 'a,,b'.split(',') | length }} {{ 'a,b,c'.split(',', 1)[1] }}",
    "{% if 'tide'.startswith(('x', 'ti')) and not 'tide'.endswith('ti') %}yes{% endif %}",
    "{{ value | tojson }}",
    "{{ value | tojson(sort_keys=true, ensure_ascii=true) }} {{ value | tojson(separators=(',', ':')) }}",
    "{{ value | tojson(indent=2) }} {{ value | tojson(indent='\\t') }} {{ [[], {}] | tojson(indent=1) }}",
    "{{ [1.0, 0.00000012, 2.5e20, none, true, '\\n\"🦉'] | tojson(ensure_ascii=true) }}",
    "{{ true }} {{ none }} {{ 1.0 }} {{ 7 / 2 }} {{ 7 // 2 }} {{ missing }}{{ value.absent is defined }}",
    "{{ value }} {{ ['it\\'s', 'a\"b', none, false] }} {{ value.k | string }} {{ 'x' ~ value.k ~ none }}",
    "{% for key, item in value.items() %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ key }}\n{% endfor %}\n",
    "{% set state = namespace(n=0) %}{% for n in range(3) %}{% set state.n = state.n + n %}{% endfor %}{{ state.n }}",
]
FILTER_TEMPLATES = [
    "{{ 'a\\n\\nb\\n' | indent(2) }}|{{ '{\\n' | indent(4, first=true) }}|{{ 'a\\n\\nb' | indent('>', true, true) }}",
    "{{ value.z + '<+>'|safe + value | tojson }} {{- '<' | safe ~ value.z }} {{ value.z | e }} {{ '<' + value.z }}",
]


def llama_cpp_ids(vocabulary: dict[str, Any]) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        write_gguf(path, {"general.architecture": "llama"} | metadata, {})
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = True
        vocab = llama_cpp.llama_model_get_vocab(llama_cpp.llama_model_load_from_file(bytes(path), options))
    ids, room = [], (llama_cpp.llama_token * 1000)()
    for text in map(str.encode, TEXTS):
        ids.append(room[: llama_cpp.llama_tokenize(vocab, text, len(text), room, len(room), False, True)])
    return ids


def byte_level() -> list[dict[str, Any]]:
    """The real model's vocabulary, cut into words by each pre-tokenizer in turn."""
    model = json.loads(Path(hf_hub_download(REAL_MODEL, "tokenizer.json")).read_text(encoding="utf-8"))["model"]
    vocabulary = {"model": "gpt2", "tokens": sorted(model["vocab"], key=model["vocab"].get), "merges": model["merges"]}
    return [{"pre": pre, "ids": llama_cpp_ids(vocabulary | {"pre": pre})} for pre in PRE_TOKENIZERS]


def scored() -> dict[str, Any]:
    """A small vocabulary with scores and no merges, trained on the ASCII of the texts and templates."""
    lines = (line.encode("ascii", "ignore").decode() for line in (TEXTS + TEMPLATES) * 3)
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=trained,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(model))
    vocabulary = {
        "model": "llama",
        "tokens": [model.id_to_piece(id) for id in ids],
        "scores": [model.get_score(id) for id in ids],
        "token_type": [
            2 if model.is_unknown(id) else 3 if model.is_control(id) else 6 if model.is_byte(id) else 1 for id in ids
        ],
    }
    if llama_cpp_ids(vocabulary) != model.encode(TEXTS):
        raise SystemExit("llama.cpp and SentencePiece disagree")
    return {"vocabulary": vocabulary, "ids": model.encode(TEXTS)}


def templates() -> None:
    value = {"z": "a<b & ñ", "k": [7, 8]}
    cases = [
        {"source": source, "text": render_jinja_template([[]], chat_template=source, value=value)[0][0]}
        for source in TEMPLATES + FILTER_TEMPLATES
    ]
    save("templates", {"value": value, "cases": cases})


if __name__ == "__main__":
    # Not AutoTokenizer: since transformers 5 it drops the stage of this tokenizer.json that splits digits.
    real = [Tokenizer.from_pretrained(REAL_MODEL).encode(text, add_special_tokens=False).ids for text in TEXTS]
    save("tokens", {"texts": TEXTS, "real": real, "byte_level": byte_level(), "sentencepiece": scored()})
    templates()
