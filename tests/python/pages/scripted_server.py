"""Serves the chat page from its source folder, with a model whose answers the test writes, word by word."""

import json
import queue
import socket
import threading
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from support import TESTS

PAGE = TESTS.parent / "hanzo-engine-server/src/http/ui"


class Reply:
    """The reply to one chat request. Nothing is sent, not even a status, until the test says so."""

    def __init__(self, handler, body):
        self.handler = handler
        self.messages = body["messages"]
        self.texts = [message["content"] for message in self.messages]
        self.has_begun = False
        self.ended = threading.Event()

    def event(self, data):
        if not self.has_begun:
            self.has_begun = True
            self.handler.send_response(200)
            self.handler.send_header("Transfer-Encoding", "chunked")
            self.handler.end_headers()
        line = f"data: {data}\n\n".encode()
        self.handler.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def say(self, text, finish_reason=None):
        delta = {"role": "assistant", "content": text}
        self.event(json.dumps({"choices": [{"delta": delta, "finish_reason": finish_reason}]}))

    def finish(self, text=""):
        self.say(text, "stop")
        self.event("[DONE]")
        self.handler.wfile.write(b"0\r\n\r\n")
        self.ended.set()

    def die(self):
        self.handler.connection.shutdown(socket.SHUT_RDWR)
        self.ended.set()

    def is_abandoned(self):
        """Waits for the browser to hang up."""
        self.handler.connection.settimeout(60)
        return self.handler.connection.recv(1) == b""


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def end_headers(self):
        # Chromium sends a request again if the connection that died was one that it had reused.
        self.send_header("Connection", "close")
        super().end_headers()

    def translate_path(self, path):
        return str(PAGE / (path.removeprefix("/ui/") or "index.html"))

    def do_GET(self):
        if self.path != "/v1/models":
            super().do_GET()
            return
        self.respond(json.dumps({"data": self.server.models}).encode())

    def respond(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/ui/markdown":
            with urllib.request.urlopen(self.server.real_url + self.path, body) as response:
                self.respond(response.read())
            return
        reply = Reply(self, json.loads(body))
        self.server.replies.append(reply)
        self.server.unclaimed.put(reply)
        reply.ended.wait()

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    # The page asks for all of its modules at once.
    request_queue_size = 64

    def __init__(self, real_url):
        """The real server at `real_url` renders Markdown."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.real_url = real_url
        self.models = [{"id": "scripted", "kind": "vision", "hears": True}]
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.page = f"{self.origin}/ui/"
        self.replies = []
        self.unclaimed = queue.Queue()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        for reply in self.replies:
            reply.ended.set()
        self.shutdown()
        self.server_close()
