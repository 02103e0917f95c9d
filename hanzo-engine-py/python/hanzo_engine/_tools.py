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
from ._reply import ToolCall, arguments_adapter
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
    """Gets each call first, those to MCP servers too. Unless it returns true, the call is vetoed."""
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
    """A function as a tool of OpenAI's API, from its signature and its docstring. A dict is already one."""
    if not callable(tool):
        return tool
    try:
        name = tool.__name__
        parameters = arguments_adapter(tool).json_schema()
    except (AttributeError, pydantic.PydanticUserError) as error:
        raise InvalidRequestError(f"cannot describe the tool {tool!r}: {error}", "tools") from error
    if parameters.get("type") != "object":
        raise InvalidRequestError(f"the tool `{name}` must take its arguments by keyword", "tools")
    return {
        "type": "function",
        "function": {"name": name, "description": inspect.getdoc(tool), "parameters": parameters},
    }


def native_toolbox(toolbox: Toolbox) -> _native.Toolbox:
    """The engine's side of a toolbox, for one request."""
    functions = []
    for function in toolbox.functions:
        description = describe_tool(function)["function"]
        functions.append({**description, "parameters": json.dumps(description["parameters"])})
    return _native.Toolbox(
        {
            "functions": functions,
            "has_approval": toolbox.approve is not None,
            "has_search": toolbox.search is not None,
            "max_rounds": toolbox.max_rounds,
            "timeout": timedelta(seconds=toolbox.timeout),
        }
    )


class ToolDispatcher:
    """Runs the calls that the engine queues for one request, each on a thread of its own, and returns their results."""

    def __init__(self, toolbox: Toolbox, native: _native.Toolbox, loop: asyncio.AbstractEventLoop | None) -> None:
        self._toolbox = toolbox
        self._native = native
        self._loop = loop
        self._functions = {function.__name__: function for function in toolbox.functions}

    def start(self) -> None:
        """Dispatches calls in the background until the request ends."""
        start_thread(self._dispatch)

    def _dispatch(self) -> None:
        for item in items(self._native.calls):
            number, call = json.loads(item)
            start_thread(self._respond, number, call)

    def _respond(self, number: int, call: Mapping[str, str]) -> None:
        try:
            self._native.respond(number, self._run(call), False)
        except BaseException as error:  # The engine waits for a response, so even `SystemExit` must give one.
            logger.debug("a tool failed", exc_info=True)
            # Rust's strings cannot hold a lone surrogate.
            message = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
            self._native.respond(number, message, True)

    def _run(self, call: Mapping[str, str]) -> str:
        if call["kind"] == "search" and self._toolbox.search is not None:
            pages = self._resolve(self._toolbox.search(call["query"]))
            return json.dumps([dict(page) for page in pages])
        tool_call = ToolCall(call.get("id", ""), call["name"], call["arguments"], self._functions.get(call["name"]))
        if call["kind"] == "approve" and self._toolbox.approve is not None:
            if not self._resolve(self._toolbox.approve(tool_call)):
                raise PermissionError("the user did not allow it")
            return ""
        return tool_call.result(self._resolve(tool_call.run()))["content"]

    def _resolve(self, value: Any) -> Any:
        """Waits for the result of an async function, on the caller's loop if there is one. Other values pass."""
        if not inspect.isawaitable(value):
            return value

        async def wait() -> Any:
            return await value

        if self._loop is None:
            return asyncio.run(wait())
        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()


def start_thread(work: Callable[..., None], *arguments: Any) -> None:
    """Runs `work` on a daemon thread, with the caller's context variables."""
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work, *arguments), name="hanzo-engine-tool", daemon=True).start()
