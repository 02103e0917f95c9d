"""Starts `hanzo-engine serve` on a free port, with no speculation, and talks to it."""

import http.client
import json
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def tokens_for(stream: int, count: int) -> list[int]:
    return [((at + 1) * 7919 + stream * 104_729) % 49_000 for at in range(count)]


class Server:
    def __init__(
        self, engine: Path, model: Path, *flags: str, device: str = "cpu", launcher: Sequence[str] = ()
    ) -> None:
        options = [f"--model-id={model}", "--port=0", f"--device={device}", "--speculative=off", *flags]
        command = [*launcher, str(engine), "serve", *options]
        self.process, log = subprocess.Popen(command, stderr=subprocess.PIPE, text=True), ""
        for line in self.process.stderr or []:
            log += line
            if "ready:" in line:
                break
        if "ready:" not in log:
            raise SystemExit(f"the server did not start:\n{log}")
        self.port = int(re.findall(r"listening on http://\S+:(\d+)", log)[0])
        # The model has its full speed once its weights are repacked.
        while re.search(r"bytes_to_repack\{.*\} [1-9]", self.send("/metrics").read().decode()):
            time.sleep(0.05)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()

    def send(self, path: str, body: dict[str, Any] | None = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path} failed: {response.read().decode()}")
        return response

    def complete(self, prompt: object, tokens: int, **fields: object) -> http.client.HTTPResponse:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "seed": 0}
        return self.send("/v1/completions", body | fields)

    def embed(self, texts: list[list[int]]) -> None:
        self.send("/v1/embeddings", {"input": texts, "model_token_ids": True}).read()

    def arrivals(self, prompt: list[int], tokens: int) -> list[float]:
        """When each piece of a streamed answer came."""
        lines = self.complete(prompt, tokens, stream=True)
        return [time.perf_counter() for line in lines if line.startswith(b"data: {")]

    def counter(self, name: str) -> float:
        return float(re.findall(rf"{name}_total\{{.*\}} (\S+)", self.send("/metrics").read().decode())[0])

    def step_seconds(self) -> dict[str, float]:
        """The engine's time so far, by phase."""
        found = re.findall(r'step_seconds_total\{.*phase="(\w+)"\} (\S+)', self.send("/metrics").read().decode())
        return {phase: float(seconds) for phase, seconds in found}
