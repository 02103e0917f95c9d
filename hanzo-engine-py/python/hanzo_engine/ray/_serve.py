"""A Ray Serve application. Each replica runs the server on loopback, and relays to it."""

import collections
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Sequence

import aiohttp
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from .._loading import StrPath
from ..errors import EngineError, InvalidRequestError, ModelLoadError

LOG = logging.getLogger("ray.serve")
# The routes that are relayed. The others would change or describe one replica alone.
ROUTES = re.compile(
    r"/(health|tokenize|detokenize|apply-template|v1/(chat/completions|completions|embeddings|rerank|classify"
    r"|responses|messages|messages/count_tokens|audio/(transcriptions|translations|speech)))"
)
MODEL_ROUTES = re.compile(r"/v1/models(/[^?#]+)?")
RESERVED_FLAGS = ("--host", "--port", "--mcp-port", "--threads", "--log", "--quiet", "-q")
HOP_BY_HOP_HEADERS = {"connection", "date", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
# The server exits when its standard input closes, which happens however the replica ends. So it is never left behind.
SERVER_SCRIPT = """
import os, sys, threading
from hanzo_engine.__main__ import main
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
main()
"""


class Replica:
    """Starts `hanzo-engine serve` as a child process, and is a reverse proxy for it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        command = [sys.executable, "-c", SERVER_SCRIPT, "serve", "--host=127.0.0.1", "--port=0", *arguments]
        self.server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", errors="replace"
        )
        self.session: aiohttp.ClientSession | None = None
        self.last_lines = collections.deque[str](maxlen=20)
        if not (address := self.read_log()):
            raise ModelLoadError("".join(self.last_lines).strip())
        self.address = address
        threading.Thread(target=self.read_log, daemon=True).start()

    def read_log(self) -> str | None:
        """Passes on the server's messages until it ends, or says that it is ready at some address."""
        for line in self.server.stderr or []:
            LOG.info(line.rstrip())
            self.last_lines.append(line)
            if ready := re.search(r"^\S+ +INFO ready: the API is at (http://127\.0\.0\.1:\d+)/v1", line):
                return ready[1]
        return None

    def client(self) -> aiohttp.ClientSession:
        # The server closes idle connections, and a request on one that it is closing would fail.
        self.session = self.session or aiohttp.ClientSession(
            self.address,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
        )
        return self.session

    async def check_health(self) -> None:
        async with self.client().get("/health") as response:
            if not response.ok:
                raise EngineError(await response.text())

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "").rstrip("/"))
        is_model_query = request.method == "GET" and MODEL_ROUTES.fullmatch(path) and ".." not in path
        if not (is_model_query or ROUTES.fullmatch(path)):
            return error_response(404, "invalid_request_error", "there is no such route among replicas")
        headers = [(name, value) for name, value in request.headers.items() if name not in HOP_BY_HOP_HEADERS]
        body = request.stream() if request.method == "POST" else None
        try:
            upstream = await self.client().request(request.method, path, headers=headers, data=body)
        except aiohttp.ClientError as error:
            return error_response(503, "server_error", f"the replica's engine did not answer: {error}")

        async def pieces() -> AsyncIterator[bytes]:
            # Closing the connection is what cancels the engine's work.
            async with upstream:
                async for piece in upstream.content.iter_any():
                    yield piece

        kept = {name: value for name, value in upstream.headers.items() if name.lower() not in HOP_BY_HOP_HEADERS}
        return StreamingResponse(pieces(), upstream.status, kept)

    async def __del__(self) -> None:
        self.server.kill()
        if self.session:
            await self.session.close()


def error_response(status: int, kind: str, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)


def build_app(
    model: StrPath,
    *,
    flags: Sequence[str] = (),
    threads: int = 4,
    num_gpus: float = 0,
    min_replicas: int = 1,
    max_replicas: int | None = None,
    target_requests: int = 16,
) -> serve.Application:
    """An application for `serve.run`, with OpenAI's routes. `flags` are those of `hanzo-engine serve`.

    Each replica reserves `threads` CPUs and `num_gpus` GPUs. With `max_replicas`, their number follows the load, so
    that each has about `target_requests` under way.
    """
    if isinstance(flags, str):
        raise InvalidRequestError("invalid `flags`: it must be a list of arguments", "flags")
    if taken := [flag for flag in flags if flag.partition("=")[0] in RESERVED_FLAGS]:
        raise InvalidRequestError(f"invalid `flags`: a replica sets {taken[0]} itself", "flags")
    replicas = {
        "min_replicas": min_replicas,
        "max_replicas": max(min_replicas, 1) if max_replicas is None else max_replicas,
        "target_ongoing_requests": target_requests,
    }
    deployment = serve.deployment(
        name="hanzo-engine",
        autoscaling_config=replicas,
        max_ongoing_requests=4 * target_requests,
        ray_actor_options={"num_cpus": threads, "num_gpus": num_gpus},
    )(Replica)
    application: serve.Application = deployment.bind([f"--model={os.fspath(model)}", f"--threads={threads}", *flags])
    return application
