"""The pieces that `chat_stream` and `complete_stream` yield, and how chunks become them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ._reply import Ending, Reply, ToolCall, new_reply
from ._responses import CompletionLogprobs, Logprobs, ResponseMessage, TokenLogprob, ToolRun, Usage


class Piece(str):
    """Some of an answer. It is a string of the new text, which is empty if the piece carries only something else."""

    reasoning: str = ""
    """More of the reasoning."""
    logprobs: Sequence[TokenLogprob] = ()
    """An entry for each token since the piece before, if they were asked for."""
    tool_runs: Sequence[ToolRun] = ()
    """Calls that the engine has just made itself."""
    tool_calls: Sequence[ToolCall] = ()
    """On the last piece, the model's calls, each whole."""
    finish_reason: str | None = None
    """On the last piece, one of stop, length and tool_calls."""
    usage: Usage | None = None
    """On the last piece."""
    reply: Reply[Any] | None = None
    """On the last piece, the whole answer, as `chat` or `complete` would have returned it."""


class PieceMaker:
    """Turns one request's chunks into pieces, and gathers them into its reply."""

    def __init__(self, response_format: object, tools: Iterable[Any]) -> None:
        self._response_format = response_format
        self._tools = tools
        self._pieces: list[Piece] = []
        self._calls: list[dict[str, Any]] = []
        self._annotations: list[Any] = []
        self._finish_reason = ""

    def parse(self, text: str) -> Piece | None:
        """None for a chunk that has nothing to show yet."""
        chunk = json.loads(text)
        if not chunk["choices"]:
            return self._last_piece(Usage.model_validate(chunk["usage"]))
        choice = chunk["choices"][0]
        piece = self._chat_piece(choice) if "delta" in choice else self._completion_piece(choice)
        self._pieces.append(piece)
        if choice["finish_reason"]:
            # This is the last piece. It waits for the usage, which comes right after it.
            self._finish_reason = choice["finish_reason"]
            return None
        return piece if piece or piece.reasoning or piece.logprobs or piece.tool_runs else None

    def _chat_piece(self, choice: dict[str, Any]) -> Piece:
        delta = choice["delta"]
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                self._calls.append(call)
            else:
                self._calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        self._annotations += delta.get("annotations", ())
        piece = Piece(delta.get("content", ""))
        piece.reasoning = delta.get("reasoning_content", "")
        piece.tool_runs = [ToolRun.model_validate(run) for run in delta.get("tool_runs", ())]
        if choice["logprobs"]:
            piece.logprobs = Logprobs.model_validate(choice["logprobs"]).content
        return piece

    def _completion_piece(self, choice: dict[str, Any]) -> Piece:
        piece = Piece(choice["text"])
        if choice["logprobs"]:
            piece.logprobs = CompletionLogprobs.model_validate(choice["logprobs"]).as_tokens()
        return piece

    def _last_piece(self, usage: Usage) -> Piece:
        content = "".join(self._pieces)
        message = {
            "role": "assistant",
            "content": None if self._calls and not content else content,
            "reasoning_content": "".join(piece.reasoning for piece in self._pieces) or None,
            "tool_calls": self._calls or None,
            "annotations": self._annotations or None,
            "tool_runs": [run for piece in self._pieces for run in piece.tool_runs] or None,
        }
        logprobs = [token for piece in self._pieces for token in piece.logprobs] or None
        ending = Ending(finish_reason=self._finish_reason, usage=usage, logprobs=logprobs)
        reply = new_reply(ResponseMessage.model_validate(message), ending, self._response_format, self._tools)
        last = self._pieces[-1]
        last.tool_calls = reply.tool_calls
        last.finish_reason = reply.finish_reason
        last.usage = usage
        last.reply = reply
        return last
