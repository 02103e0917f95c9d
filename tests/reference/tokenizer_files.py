"""Small `tokenizer.model` and `tiktoken.model` files, with the ids that their own packages give."""

import base64
import io
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken

from common import save

TEXTS = [
    "  two\tgaps\nŋŋ and  more ",
    "It's 1234567 o'clock; we'LL pay<tag>$2000.50 for camelCaseNames/paths.\r\n\r\n   Then  stop.",
    "the ﬁrst tide 你好，世界。 tide<tag> 🦉",
]
CORPUS = [line.encode("ascii", "ignore").decode() for line in TEXTS] * 3
# As in Kimi K2's tokenization_kimi.py.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sentencepiece_case(name: str, **options: Any) -> dict[str, Any]:
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=trained,
        user_defined_symbols=["<tag>"],
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    file = base64.b64encode(trained.getvalue()).decode()
    return {"name": name, "file": file, "size": len(model), "ids": model.encode(TEXTS, add_bos=True)}


def sentencepiece_cases() -> list[dict[str, Any]]:
    verbatim = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder) / "rules.tsv"
        rules.write_text("FB01\t66 69\n9\t20\nA\t20\n")
        return [
            sentencepiece_case("like Llama", model_type="bpe", vocab_size=360, **verbatim),
            sentencepiece_case("like Gemma", model_type="bpe", vocab_size=360, add_dummy_prefix=False, **verbatim),
            sentencepiece_case("no bytes", model_type="bpe", vocab_size=100, normalization_rule_tsv=str(rules)),
            sentencepiece_case("unigram", model_type="unigram", vocab_size=100, normalization_rule_tsv=str(rules)),
        ]


def tiktoken_case() -> dict[str, Any]:
    # No merges lead to " camel", and "Case" is a word only by Kimi's pattern.
    words = ["ti", "de", "tide", " tide", "23", "123", "  ", "\r\n", "'s", " camel", "Case", "lC", "an", "and", "你"]
    tokens = [bytes([byte]) for byte in range(256)] + ["你".encode()[:2]] + [word.encode() for word in words]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    specials = {"<tag>": len(tokens) + 3}
    encoding = tiktoken.Encoding("small", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens=specials)
    file = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    return {"file": file, "tag": specials["<tag>"], "ids": [encoding.encode(t, allowed_special="all") for t in TEXTS]}


if __name__ == "__main__":
    save("tokenizer_files", {"texts": TEXTS, "sentencepiece": sentencepiece_cases(), "tiktoken": tiktoken_case()})
