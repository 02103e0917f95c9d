"""The texts that llama.cpp's grammar engine accepts, of all the short ones over a few characters.

It needs any GGUF file with a vocabulary of bytes, such as llama.cpp's `models/ggml-vocab-gpt-2.gguf`.
"""

import ctypes
import itertools
import math
import sys
from typing import Any

import llama_cpp

from common import save

MAX_LEN = 5
# Each has a trap for a translation: a lexeme that takes too much, a literal that starts another, or an escape.
GRAMMARS = [
    ('root ::= [ab]+ "b"', "abc"),
    ('root ::= ("a" | "ab") "b" "c"?', "abc"),
    ('root ::= item{2,3}\nitem ::= "a" | "b"{2} | ""', "abc"),
    ('root ::= "a"{2,} "b"{0} [c]{0,1}', "abc"),
    ('root ::= "(" root ")" root | ""', "()"),
    ('root ::= [ab]+ "b" | "(" root ")"', "ab()"),
    ('root ::= ("a" | "ab") tail\ntail ::= "b" | "c" tail', "abc"),
    ('root ::= ws "a" ws "b"\nws ::= (" " ws)?', "ab "),
    ('# A comment.\r\nroot ::= ( # Another.\r\n  first-1\r\n  | "#"\r\n) |\r\n  "b"\r\nfirst-1 ::= "a"+', "ab#"),
    (r'root ::= [^\]a-] "\x61"? | "\"\\" | [\-/]', ']a-"\\/'),
    (r'root ::= [\u00e0-\u00ff]* . "\n"', "aé海\n"),
    ('root ::= "b"\nroot ::= "é" root? [海]\nunused ::= "a"', "bé海"),
]


def is_allowed(sampler: Any, token: int) -> bool:
    candidate = (llama_cpp.llama_token_data * 1)(llama_cpp.llama_token_data(id=token, logit=0, p=0))
    candidates = llama_cpp.llama_token_data_array(data=candidate, size=1, selected=-1, sorted=False)
    llama_cpp.llama_sampler_apply(sampler, ctypes.byref(candidates))
    return math.isfinite(candidate[0].logit)


def accepts(model: llama_cpp.Llama, grammar: str, text: str) -> bool:
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    sampler = llama_cpp.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")
    assert sampler, grammar
    try:
        for token in model.tokenize(text.encode(), add_bos=False):
            if not is_allowed(sampler, token):
                return False
            llama_cpp.llama_sampler_accept(sampler, token)
        return is_allowed(sampler, model.token_eos())
    finally:
        llama_cpp.llama_sampler_free(sampler)


def main() -> None:
    model = llama_cpp.Llama(sys.argv[1], vocab_only=True, verbose=False)
    cases = []
    for grammar, alphabet in GRAMMARS:
        lengths = range(MAX_LEN + 1)
        texts = ["".join(letters) for length in lengths for letters in itertools.product(alphabet, repeat=length)]
        accepted = sorted(text for text in texts if accepts(model, grammar, text))
        cases.append({"grammar": grammar, "alphabet": alphabet, "max_len": MAX_LEN, "accepted": accepted})
    save("gbnf", {"cases": cases})


if __name__ == "__main__":
    main()
