"""Checks SmolLM3-3B's real weights: logprobs against transformers, thinking, and a tool call with its result.

It downloads 6 GB and needs 16 GB of memory, so CI does not run it.
"""

import argparse
import json
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM3-3B"
TOLERANCE = 1e-3
QUESTION = [{"role": "user", "content": "What is the capital of Peru?"}]
TIDE_TOOL = {
    "type": "function",
    "function": {
        "name": "high_tide",
        "description": "Gives the time of the next high tide in a port.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    },
}


@contextmanager
def serving(engine: Path, *flags: str) -> Iterator[str]:
    """Runs the server, and gives its URL."""
    command = [str(engine), "serve", MODEL, "--port=0", "--context-length=2048", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or []:
                log += line
                if "ready:" in line:
                    break
            else:
                sys.exit(f"the server did not start:\n{log}")
            yield re.findall(r"listening on (http://\S+:\d+)", log)[0]
        finally:
            process.kill()


def chat(url: str, messages: list[Any], **fields: Any) -> Any:
    body = json.dumps({"messages": messages, "temperature": 0} | fields).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def report(name: str, holds: bool, detail: object) -> bool:
    print(f"{'ok  ' if holds else 'FAIL'} {name}: {detail}", flush=True)
    return holds


def check_logprobs(engine: Path) -> bool:
    """Both sides answer greedily in F32, from the prompt that each renders for itself."""
    with serving(engine, "--dtype=f32") as url:
        response = chat(url, QUESTION, enable_thinking=False, max_tokens=6, logprobs=True, top_logprobs=5)
    ours = [
        [top["logprob"] for top in entry["top_logprobs"]] for entry in response["choices"][0]["logprobs"]["content"]
    ]

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, enable_thinking=False, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    generated = model.generate(
        **prompt, do_sample=False, max_new_tokens=len(ours), output_logits=True, return_dict_in_generate=True
    )
    theirs = torch.cat(generated.logits).log_softmax(-1).topk(5).values
    error = float((torch.tensor(ours) - theirs).abs().max())
    same_prompt = response["usage"]["prompt_tokens"] == prompt["input_ids"].shape[1]
    return report("logprobs", same_prompt and error < TOLERANCE, f"off by at most {error:.6f}")


def check_thinking(url: str) -> bool:
    message = chat(url, QUESTION, enable_thinking=True, max_tokens=800)["choices"][0]["message"]
    reasoning, answer = message.get("reasoning_content") or "", message["content"] or ""
    holds = bool(reasoning) and "Lima" in answer and "think>" not in reasoning + answer
    return report("thinking", holds, f"{len(reasoning)} characters, then {answer!r}")


def check_tool_call(url: str) -> bool:
    messages: list[Any] = [{"role": "user", "content": "When is the next high tide in Brest?"}]
    options = {"tools": [TIDE_TOOL], "enable_thinking": False, "max_tokens": 100}
    message = chat(url, messages, **options)["choices"][0]["message"]
    calls = message.get("tool_calls") or []
    made = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
    if not report("tool call", made == [("high_tide", {"port": "Brest"})], made or message):
        return False
    messages += [message, {"role": "tool", "tool_call_id": calls[0]["id"], "content": "16:40"}]
    answer = chat(url, messages, **options)["choices"][0]["message"]["content"] or ""
    return report("tool result", "16:40" in answer or "4:40" in answer, repr(answer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    engine = parser.parse_args().engine
    with serving(engine, "--isq=8") as url:
        results = [check_thinking(url), check_tool_call(url)]
    results.append(check_logprobs(engine))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
