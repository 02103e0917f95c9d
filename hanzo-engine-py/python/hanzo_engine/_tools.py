"""Functions as tools, and the threads that run them for the engine."""

import asyncio
import contextvars
import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any

import pydantic

from . import _native
from ._reply import ToolCall, arguments_of
from ._waiting import items, logger
from .errors import InvalidRequestError

Tool = Callable[..., Any] | Mapping[str, Any]
Pages = Iterable[Mapping[str, str]]


@dataclass(frozen=True)
class Toolbox:
    """Functions that the engine calls for the model, giving it each result or exception until it answers.

    Calls run in order, each on a thread of its own. With `AsyncRunner`, async functions run on the caller's loop.
    """

    functions: Sequence[Callable[..., Any]] = ()
    """Described by their signatures and docstrings."""
    _: KW_ONLY
    approve: Callable[[ToolCall], bool | Awaitable[bool]] | None = None
    """Is shown each call first, those to MCP servers too. Unless it returns true, the call is vetoed."""
    search: Callable[[str], Pages | Awaitable[Pages]] | None = None
    """A provider of web search. A result has a `url`, and may have a `title`, a `snippet` and the page's `text`."""
    max_rounds: int = 8
    """How many times the model may call tools before it must answer without them."""
    timeout: float = 30
    """Seconds for a call. One that is late is left to finish, and its result dropped."""

    def __post_init__(self) -> None:
        if not all(map(callable, self.functions)):
            raise InvalidRequestError("a toolbox holds functions; other tools go in `tools`", "toolbox")
        if self.max_rounds < 0 or not 0 < self.timeout <= 86_400:
            raise InvalidRequestError("`max_rounds` must not be negative, and `timeout` must be up to a day", "toolbox")


def describe_tool(tool: Tool) -> Mapping[str, Any]:
    if not callable(tool):
        return tool
    try:
        name, parameters = tool.__name__, arguments_of(tool).json_schema()
    except (AttributeError, pydantic.PydanticUserError) as error:
        raise InvalidRequestError(f"cannot describe the tool {tool!r}: {error}", "tools") from error
    if parameters.get("type") != "object":
        raise InvalidRequestError(f"the tool `{name}` must take its arguments by keyword", "tools")
    return {
        "type": "function",
        "function": {"name": name, "description": inspect.getdoc(tool), "parameters": parameters},
    }


def native_toolbox(toolbox: Toolbox) -> _native.Toolbox:
    described = [describe_tool(function)["function"] for function in toolbox.functions]
    return _native.Toolbox(
        {
            "functions": [(each["name"], each["description"], json.dumps(each["parameters"])) for each in described],
            "approves": toolbox.approve is not None,
            "searches": toolbox.search is not None,
            "max_rounds": toolbox.max_rounds,
            "timeout": timedelta(seconds=toolbox.timeout),
        }
    )


class Attendant:
    """Answers the engine's questions for one request, from when it is made until that ends."""

    def __init__(self, toolbox: Toolbox, native: _native.Toolbox, loop: asyncio.AbstractEventLoop | None) -> None:
        self._toolbox, self._native, self._loop = toolbox, native, loop
        self._functions = {function.__name__: function for function in toolbox.functions}
        in_thread(self._attend)

    def _attend(self) -> None:
        for question in items(self._native.questions):
            in_thread(self._answer, *json.loads(question))

    def _answer(self, number: int, kind: str, call_id: str, name: str, text: str) -> None:
        try:
            self._native.answer(
                number, self._work(kind, ToolCall(call_id, name, text, self._functions.get(name))), False
            )
        except BaseException as error:  # The engine must hear, whatever it is.
            logger.debug("a tool failed", exc_info=True)
            self._native.answer(number, f"{type(error).__name__}: {error}".encode(errors="replace").decode(), True)

    def _work(self, kind: str, call: ToolCall) -> str:
        if kind == "approve" and self._toolbox.approve is not None:
            if not self._settled(self._toolbox.approve(call)):
                raise PermissionError("the user did not allow it")
            return ""
        if kind == "search" and self._toolbox.search is not None:
            return json.dumps([dict(page) for page in self._settled(self._toolbox.search(call.arguments_json))])
        return call.result(self._settled(call.run()))["content"]

    def _settled(self, value: Any) -> Any:
        async def wait() -> Any:
            return await value

        if not inspect.isawaitable(value):
            return value
        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result() if self._loop else asyncio.run(wait())


def in_thread(work: Callable[..., None], *arguments: Any) -> None:
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work, *arguments), name="hanzo-engine-tool", daemon=True).start()
