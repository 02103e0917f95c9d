"""Runs the installed command, and talks to its servers below the level of the SDK."""

import base64
import http.client
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import jsonschema
import numpy as np
import openai
import pytest
from PIL import Image
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from safetensors.numpy import save_file

PROGRAM = Path(sys.executable).with_name("hanzo-engine")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
TESTS = Path(__file__).parent.parent
MINILM = json.loads((TESTS / "expected/minilm.json").read_text(encoding="utf-8"))
TEXT = TESTS / "expected/importance/text.txt"
RECORDING = TESTS / "expected/speech/sentence.mp3"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Like many, it allows one system message, at the start. It opens the reasoning itself.
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.content }} {% endfor %}{{ reasoning_effort }}{{ mood }}{{ '<think>' if enable_thinking }}"
)

# A shell starts a background job with SIGINT ignored, and children inherit that, so no test could interrupt one. A
# handler that does nothing is the same to this process, but its children start with the default.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


def tool_call(name, /, **arguments):
    """What a model writes to call a tool."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def data_uri(image):
    return "data:image/png;base64," + base64.b64encode(image).decode()


def user(text):
    return [{"role": "user", "content": text}]


def png(colour, size=(64, 48)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_lora(folder, seed):
    """A random adapter for MODEL, strong enough to change what it says."""
    random, layer = np.random.default_rng(seed), "base_model.model.model.layers.{}.mlp.down_proj.lora_{}.weight"
    shapes = {layer.format(at, half): shape for at in range(30) for half, shape in [("A", (4, 1536)), ("B", (576, 4))]}
    tensors = {name: random.normal(0, 0.25, shape).astype(np.float32) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    return folder


def write_tiny(folder, name):
    """Random weights in the shape of one of the tiny checkpoints."""
    tiny, random = json.loads((TESTS / f"expected/{name}.json").read_text()), np.random.default_rng(0)
    files = tiny.get("files", {}) | ({"config.json": tiny["config"]} if "config" in tiny else {})
    for path, contents in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    for path, listed in (tiny.get("parts") or {"model.safetensors": tiny["tensors"]}).items():
        tensors = {each["name"]: random.normal(each.get("offset", 0), 0.1, each["shape"]) for each in listed}
        tensors = {name: values + ("norm" in name and "files" in tiny) for name, values in tensors.items()}
        save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / path)
    return folder


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def resident_mib(pid="self"):
    """Waits until the weights have been repacked, which is when their files are no longer mapped."""
    eventually(lambda: "models--" not in Path(f"/proc/{pid}/maps").read_text())
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def program(*names):
    """The first of these that is installed. Only CI must have them all."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {names[0]} on the PATH")


def run(*arguments, stdin="", **variables):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | variables, timeout=600)


class Server:
    def __init__(self, *arguments, key=None, launcher=(), **variables):
        self.key, self.folder = key, tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name) / "log"
        with self.log.open("w") as log:
            command = [*launcher, PROGRAM, *map(str, arguments)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, env=os.environ | variables)
        eventually(lambda: "ready:" in self.log.read_text() or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log.read_text()
        self.port = int(re.search(r"listening on http://\S+:(\d+)", self.log.read_text())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "EMPTY", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key or "EMPTY", max_retries=0, timeout=300)

    @classmethod
    def of_model(cls, *flags, **options):
        return cls("serve", "-m", MODEL, "--port=0", *flags, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log.read_text()
        self.folder.cleanup()

    def send(self, path, body=None, headers=None, method=None):
        """Returns the response with its body read, as `text`, and parsed if it is JSON, as `json`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        if headers is None:
            headers = {"x-api-key": self.key} if self.key else {}
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        response.json = json.loads(response.text) if response.getheader("content-type") == "application/json" else None
        connection.close()
        return response

    def chat(self, text="Hello", **fields):
        return self.send(CHAT, {"messages": user(text), "max_tokens": 8, "temperature": 0} | fields)

    def scripted(self, text):
        """Fields that make the model say exactly this. The bias keeps it from reasoning or calling a tool instead."""
        first = self.send("/tokenize", {"content": text}).json["tokens"][0]
        pattern = re.sub(r"[][\\.+*?(){}|^$]", r"\\\g<0>", text)
        return {"grammar": {"type": "regex", "value": pattern}, "logit_bias": {first: 100}}

    def events(self, path, body):
        lines = self.send(path, body | {"stream": True}).text.splitlines()
        *events, last = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
        assert last == "[DONE]"
        return [json.loads(event) for event in events]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def begin(self, path, body):
        """Sends a request, and returns the socket without waiting for an answer."""
        data, connection = json.dumps(body).encode(), self.connect()
        headers = f"Host: localhost\r\nContent-Length: {len(data)}\r\nX-Api-Key: {self.key}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.send("/metrics").text)
        values = [sample.value for family in families for sample in family.samples if sample.name == f"engine_{name}"]
        assert values, name
        return sum(values)

    def resident_mib(self):
        return resident_mib(self.process.pid)


def assert_fits_specification(server, path, answer):
    specification = server.send("/openapi.json").json
    schema = specification["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(answer, schema | {"components": specification["components"]})


def assert_error(response, status, words="", param=None):
    assert response.status == status, response.text
    error = response.json["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert words in error["message"], error
    assert param is None or error["param"] == param, error
