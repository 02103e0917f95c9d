"""Expected prompts: with tools from mistral_common, and with a continued message from transformers."""

import base64
import json
import tempfile
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from common import save

SPECIAL = [
    *["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"],
    *["[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"],
    *["[ARGS]", "[CALL_ID]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[THINK]", "[/THINK]"],
]
PARAMETERS = {"type": "object", "properties": {"room": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "book", "description": "Books a café.", "parameters": PARAMETERS}}]
IDS = ["abcdefgh1", "abcdefgh2"]
CALLS = [{"id": id, "type": "function", "function": {"name": "book", "arguments": '{"room": "é"}'}} for id in IDS]
WITH_TOOLS = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "Two rooms"},
    {"role": "assistant", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": id, "name": "book", "content": "booked"} for id in IDS),
]

TURNS = "{% for m in messages %}<{{ m.role }}>{{ CONTENT }}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
TEMPLATES = [TURNS.replace("CONTENT", content) for content in ["m.content", "m.content | trim"]]
BEGINNINGS = ["The capital is Li", "1, 2, ", "Peru?"]


def tekken_prompt(version: str) -> str:
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 256 + len(SPECIAL)}
    sizes["default_num_special_tokens"] = len(SPECIAL)
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": version} | sizes,
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIAL)],
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tekken.json"
        path.write_text(json.dumps(tekken))
        tokenizer = MistralTokenizer.from_file(str(path))
    tokens = tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(WITH_TOOLS, tools=TOOLS)).tokens
    return str(tokenizer.decode(tokens, SpecialTokenPolicy.KEEP))


def continued(template: str, beginning: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Peru?"}, {"role": "assistant", "content": beginning}]
    prompt = render_jinja_template([messages], chat_template=template, continue_final_message=True)[0][0]
    return {"template": template, "messages": messages, "prompt": prompt}


if __name__ == "__main__":
    fields = {
        "chat": {"messages": WITH_TOOLS, "tools": TOOLS},
        "tekken": [{"version": version, "prompt": tekken_prompt(version)} for version in ["v3", "v7", "v11", "v13"]],
        "continued": [continued(template, beginning) for template in TEMPLATES for beginning in BEGINNINGS],
    }
    save("prompts", fields)
