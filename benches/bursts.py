"""What the costliest requests take in memory and time, at a usual size and at ten times that. It needs Linux."""

import argparse
import base64
import contextlib
import http.client
import json
import re
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from server import Server, tokens_for

TEXT_MODEL = Path("HuggingFaceTB/SmolLM2-135M-Instruct")
VISION_MODEL = Path("HuggingFaceTB/SmolVLM-256M-Instruct")

Body = dict[str, Any]
# Sends work of some size to a server, and returns the seconds that matter for it and what became of it.
Case = Callable[[Server, int], tuple[float, str]]


def status_of(server: Server, path: str, body: Body, timeout: float | None = None) -> int:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=timeout)
    try:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        response.read()
        return response.status
    finally:
        connection.close()


def burst(server: Server, path: str, body: Body, clients: int = 1) -> tuple[float, str]:
    """Sends one request from many clients at once, and times them all."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        statuses = set(pool.map(lambda _: status_of(server, path, body), range(clients)))
    return time.perf_counter() - started, ", ".join(map(str, sorted(statuses)))


def grey_png(side: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress((b"\0" + b"\x80" * side) * side))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")


def many_tokenizers(server: Server, clients: int) -> tuple[float, str]:
    return burst(server, "/tokenize", {"content": "1234567890" * 26_000}, clients)


def long_text(server: Server, kilobytes: int) -> tuple[float, str]:
    return burst(server, "/tokenize", {"content": "1234567890" * 100 * kilobytes})


def nested_schema(server: Server, levels: int) -> tuple[float, str]:
    """Each definition refers twice to the next, so that a compiler which expands them doubles its work each time."""
    definitions: Body = {f"d{levels}": {"type": "object"}}
    for level in range(levels):
        below = {"$ref": f"#/$defs/d{level + 1}", "type": "object"}
        definitions[f"d{level}"] = {"type": "object", "properties": {"a": below, "b": below}}
    schema = {"$defs": definitions, "$ref": "#/$defs/d0"}
    body = {
        "messages": [{"role": "user", "content": "Go."}],
        "max_tokens": 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "tree", "schema": schema}},
    }
    return burst(server, "/v1/chat/completions", body)


def counted_images(server: Server, images: int) -> tuple[float, str]:
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(grey_png(8)).decode()}
    content = [{"type": "image", "source": source}] * images
    return burst(server, "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": content}]})


def behind_long_prompt(server: Server, tokens: int) -> tuple[float, str]:
    """Times a two-token request that arrives while a long prompt is being computed."""
    long_request = server.complete(tokens_for(1, tokens), 1, stream=True)
    time.sleep(0.2)
    outcome = burst(server, "/v1/completions", {"prompt": tokens_for(2, 2), "max_tokens": 1})
    long_request.close()
    return outcome


def beside_grammar(server: Server, tokens: int) -> tuple[float, str]:
    """Gives the longest pause of a stream that runs beside an ambiguous grammar, whose masks grow ever slower."""
    body = {"prompt": "Go.", "max_tokens": tokens, "grammar": {"type": "lark", "value": "start: s\ns: s s | /[a-z ]/"}}
    with ThreadPoolExecutor() as pool:
        status = pool.submit(status_of, server, "/v1/completions", body)
        arrivals = server.arrivals(tokens_for(1, 1), 4 * tokens)
    return max(later - earlier for earlier, later in pairwise(arrivals)), str(status.result())


def everything_at_once(server: Server, clients: int) -> tuple[float, str]:
    """Sends each kind of costly request from `clients` clients at once, again and again for 20 seconds."""
    photo = {"url": "data:image/png;base64," + base64.b64encode(grey_png(8000)).decode()}
    regex = {"type": "regex", "value": "[a-z ]*[aeiou][a-z ]{30}"}
    requests: list[tuple[str, Body]] = [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": photo}]}]},
        ),
        ("/tokenize", {"content": "1234567890" * 800_000}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "word " * 12_000_000}]}),
        ("/v1/completions", {"prompt": "Go.", "max_tokens": 2000, "ignore_eos": True, "grammar": regex}),
        ("/v1/responses", {"input": "Go.", "max_output_tokens": 16, "metadata": {"a": "b" * 500}}),
    ]
    started = time.perf_counter()
    statuses: set[int] = set()

    def keep_sending(request: tuple[str, Body]) -> None:
        while (seconds_left := started + 20 - time.perf_counter()) > 0:
            # A client hangs up when the time is over, and the server does on one whose body it has no room for.
            with contextlib.suppress(TimeoutError, ConnectionError):
                statuses.add(status_of(server, *request, timeout=seconds_left))
            time.sleep(0.5)

    with ThreadPoolExecutor(clients * len(requests)) as pool:
        list(pool.map(keep_sending, requests * clients))
    return time.perf_counter() - started, ", ".join(map(str, sorted(statuses)))


CASES: list[tuple[str, Path, Case, int]] = [
    ("{} clients tokenize 260 kB each", TEXT_MODEL, many_tokenizers, 6),
    ("Tokenizing {} kB of digits", TEXT_MODEL, long_text, 800),
    ("A schema of {} levels, each naming the next twice", TEXT_MODEL, nested_schema, 4),
    ("Counting the tokens of {} images", VISION_MODEL, counted_images, 12),
    ("A short request behind a prompt of {} tokens", TEXT_MODEL, behind_long_prompt, 800),
    ("A stream's longest pause beside {} tokens of an ambiguous grammar", TEXT_MODEL, beside_grammar, 4),
    ("Five kinds of costly request at once, each from {} clients", VISION_MODEL, everything_at_once, 2),
]


def memory_mib(server: Server, field: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def measure(engine: Path, model: Path, case: Case, size: int) -> str:
    with Server(engine, model, "--isq=8") as server:
        # This resets the process's peak, which is still that of loading.
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        idle = memory_mib(server, "VmRSS")
        seconds, statuses = case(server, size)
        return f"{seconds:.2f} | {memory_mib(server, 'VmHWM') - idle:.0f} | {statuses}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", type=Path, required=True, help="the hanzo-engine binary")
    args = parser.parse_args()

    print("| Work | Seconds | MiB above idle | Status |\n|---|---|---|---|")
    for title, model, case, usual in CASES:
        for size in [usual, 10 * usual]:
            print(f"| {title.format(f'{size:,}')} | {measure(args.engine, model, case, size)} |", flush=True)


if __name__ == "__main__":
    main()
